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
    cohort, sample = model.cohort, model.sample
    used = data[data.columns.intersection(formula.columns)]
    copies = [
        cohort.fill(used, cohort.with_gaps_filled(own.values)).take(sample.rows)
        for own in model.chain.at_estimates(min(-(-_ROWS // len(data)), _MOST_COPIES))
    ]
    weights = None if sample.design is None else np.tile(cohort.template.row_weights, len(copies))
    return Represented(Rows(pd.concat(copies)), weights, FITTED)
