"""Predictions of the expensive variables for everyone, and the cohort's model on them.

Raking stays valid however poor these are, provided that they depend on nothing but cheap variables.
So a sampled subject gets a prediction like anyone else, and never its own measurement.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import as_groups
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats, Ints, group_representatives
from twophase._numerics.raking import independent_columns
from twophase._numerics.scaling import standardize
from twophase._support.messages import counted, some
from twophase.designs.base import Design
from twophase.designs.sample import Sample
from twophase.models.base import Model
from twophase.models.glm.model import GLM
from twophase.protocols.estimator import Replicate

MAX_COMBINATIONS = 64


@dataclass(frozen=True)
class CohortRows:
    """The rows of a frame that holds every subject of a design, and each row's subject."""

    design: Design
    rows: Rows
    subjects: Ints

    def subjects_of(self, positions: Ints) -> Ints:
        """Return the subjects of some of the frame's rows."""
        return self.subjects[np.searchsorted(self.rows.positions, positions)]

    def fill(self, values: dict[str, Any]) -> pd.DataFrame:
        """Return the frame with other values of these rows in some columns."""
        data = self.rows.data.copy(deep=False)
        places = np.zeros(len(data), dtype=np.intp)
        places[self.rows.positions] = np.arange(len(self.rows))
        blank = np.bincount(self.rows.positions, minlength=len(data)) == 0
        for name, column in values.items():
            whole = pd.Series(column.take(places), data.index)
            data[name] = whole.mask(blank) if blank.any() else whole
        return data


@dataclass(frozen=True)
class Predicted:
    """A value for each row; for a category also its ``levels`` and their k-by-n ``chances``."""

    name: str
    values: Any
    levels: Any = None
    chances: Any = None


def predict(formula: Formula, cohort: CohortRows, categories: set[str]) -> Predicted:
    """Fit ``x ~ z + w`` to the weighted sample, and predict x in every row."""
    response, rows, design = formula.parsed.response, cohort.rows, cohort.design
    names = formula.columns_of([response] if response else [])
    if response is None or len(names) != 1:
        raise ValueError(
            f"impute needs one expensive column left of the ~, as in 'x ~ z + w'; got {formula.text!r}."
        )
    name = names[0]
    for predictor, lacking in formula.missing(rows, response=False).items():
        raise ValueError(
            f"{predictor!r} is missing in {counted(lacking.sum(), 'row')} "
            f"({some(rows.index[lacking])}). What predicts {name!r} must be known for the whole cohort."
        )
    exog = Terms.learn(formula, rows)[1].exog
    known = design.is_sampled[cohort.subjects] & ~rows.missing([name]).get(name, np.False_)
    sampled = rows.keep(known)
    weights = design.sample_weights[np.searchsorted(design.sample, cohort.subjects[known])]
    x = np.vstack([np.ones(len(exog)), standardize(exog.T)[0]])
    own = x[:, known]
    kept = independent_columns(own @ own.T)
    x, own = x[kept], own[kept]

    def fitted(family: str, y: Floats) -> Floats:
        model = GLM.of_sample(Sample.of_weights(weights), y, Covariates(own.T), family)
        # Not solve(): separation, or a flat direction, does a prediction no harm.
        params, _ = model.refit(Replicate(weights, weights), None)
        return model.predict(params, x.T)

    raw = sampled.numbers(name)
    if raw is not None and name not in categories and len(np.unique(raw)) > 2:
        scale = np.asarray(formula.response(sampled), dtype=np.float64)
        order = np.argsort(scale)
        if not np.isfinite(scale).all():
            raise ValueError(f"{response.text} is infinite or undefined for some sampled subjects.")
        # Reading back through the sample undoes a transform, and keeps x within its range.
        return Predicted(name, np.interp(fitted("gaussian", scale), scale[order], raw[order]))
    column = sampled.cleaned(name)
    groups = as_groups(column)
    _check_combinations(len(groups), [name])
    levels = column.array.take(group_representatives(groups.codes, len(groups)))
    chances = np.ones((len(groups), len(rows)))
    for level in range(len(groups) <= 2, len(groups)):
        chances[level] = fitted("binomial", (groups.codes == level).astype(np.float64))
    if len(groups) == 2:
        chances[0] = 1 - chances[1]
    # The values are stand-ins that show the model every level; the chances replace them.
    stand_ins = levels.take(cohort.subjects % len(groups))
    return Predicted(name, stand_ins, levels, chances / chances.sum(axis=0))


def _check_combinations(count: int, names: list[str]) -> None:
    if count > MAX_COMBINATIONS:
        raise ValueError(
            f"Raking would average over {count:,} categories of {some(names)}; the limit is "
            f"{MAX_COMBINATIONS}."
        )


def scenarios(
    model: Model, cohort: CohortRows, predictions: list[Predicted]
) -> Iterator[tuple[pd.DataFrame, Floats]]:
    """Yield the cohort at each combination of predicted categories, with its rows' chances."""
    categorical = [own for own in predictions if own.levels is not None]
    sizes = [len(own.levels) for own in categorical]
    _check_combinations(math.prod(sizes), [own.name for own in categorical])
    values = {own.name: own.values for own in predictions}
    analysed = np.searchsorted(cohort.rows.positions, model.sample.rows)
    for levels in product(*map(range, sizes)):
        chance = np.ones(len(analysed))
        for own, level in zip(categorical, levels, strict=True):
            values[own.name] = own.levels.take(np.full(len(cohort.rows), level))
            chance *= own.chances[level, analysed]
        yield cohort.fill(values), chance


def expected_model(model: Model, cohort: CohortRows, predictions: list[Predicted]) -> Model:
    """Average a cohort model's covariates over the predicted categories, and drop aliased ones.

    A marker that is predicted from the model's own covariates is collinear with them.
    """
    matrices: dict[str, Any] = {"exog": model.exog}
    if any(own.levels is not None for own in predictions):
        matrices = {}
        for data, chance in scenarios(model, cohort, predictions):
            for key, matrix in model.matrices_of(data).items():
                matrices[key] = matrices.get(key, 0.0) + matrix * chance[:, None]
    exog, names = matrices["exog"], model.param_names
    x = standardize(exog.T, center=model.has_baseline)[0]
    kept = independent_columns(x @ x.T)
    names = [*(names[place] for place in kept), *names[exog.shape[1] :]]
    return model._replace(
        **matrices | {"exog": np.asfortranarray(exog[:, kept]), "param_names": names}
    )
