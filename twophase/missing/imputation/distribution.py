"""The cohort's distribution of the imputed variables, for a formula's centres and quantiles."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.memory import FITTED, Represented
from twophase._inputs.rows import Rows
from twophase.designs.population import first_model, told_apart
from twophase.missing.imputation.data import ImputationData

_ROWS = 200_000  # which leaves an SD a Monte Carlo error of about 0.2%
_MOST_COPIES = 100


def fitted_distribution(
    build: Callable[..., ImputationData], data: pd.DataFrame, formula: Formula
) -> Represented:
    """Return copies of the cohort, completed at the estimates of a first model that ``build`` makes."""
    model = first_model(build, formula)
    stand_ins = Rows(model.cohort.template.frame, model.sample.rows)
    assert model.terms is not None
    continuous = [own.name for own in model.cohort.variables if own.labels is None]
    finer = told_apart(formula, model.terms, stand_ins, continuous)
    model = model if finer.text == formula.text else first_model(build, finer)
    cohort, joint = model.cohort, model.joint
    # The terms are fixed before the fit is given its seed, and must be the same for every seed.
    rng, template = np.random.default_rng(0), cohort.template
    used = data[data.columns.intersection(formula.columns)]
    copies = []
    for _ in range(min(-(-_ROWS // len(data)), _MOST_COPIES)):
        draw = joint.draw_given(joint.params[: joint.split], joint.params[joint.split :], rng)
        values = {name: own[0] for name, own in draw.values.items()}
        copies.append(cohort.fill(used, values).take(template.sample.rows))
    return Represented(Rows(pd.concat(copies)), source=FITTED)
