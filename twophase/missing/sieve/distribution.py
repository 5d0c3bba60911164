"""The cohort's distribution of the expensive covariates, as a sieve fit estimates it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.memory import FITTED, Represented
from twophase._inputs.rows import Rows
from twophase.designs.population import first_model, told_apart

if TYPE_CHECKING:
    from twophase.missing.sieve.base import SieveModel


def fitted_distribution(
    build: Callable[..., SieveModel], formula: Formula, data: pd.DataFrame
) -> Represented:
    """Return the measured subjects, each weighted by the number in the cohort with its values.

    ``build`` makes a first model of a formula, which is fitted for this.
    """
    model = first_model(build, formula)
    rows = Rows(data, model.sample.rows[model.columns.measured])
    assert model.terms is not None
    finer = told_apart(formula, model.terms, rows, model.expensive)
    model = model if finer.text == formula.text else first_model(build, finer)
    point = model.columns.point[model.columns.measured]
    fit = model._fitted.fit
    counts = fit.sieve.likelihood.expected_counts(fit.maximum.params)
    return Represented(rows, (counts / np.bincount(point))[point], FITTED)
