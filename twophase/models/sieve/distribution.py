"""The cohort's distribution of the expensive covariates, as a sieve fit estimates it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.memory import OwnRows, Represented
from twophase._inputs.rows import Rows
from twophase.designs.population import FITTED

if TYPE_CHECKING:
    from twophase.models.sieve.base import SieveModel


def fitted_distribution(
    build: Callable[[Formula], SieveModel], formula: Formula, data: pd.DataFrame
) -> Represented:
    """Return the measured subjects, each weighted by the number in the cohort with its values.

    A first model is fitted, with the measured subjects' own centres and quantiles. If its terms put
    different values in one group, the values are added as they stand, so that it tells them apart.
    """
    first = replace(formula, population=OwnRows())
    model = build(first)
    rows = Rows(data, model.sample.rows[model.columns.measured])
    values = pd.DataFrame({name: rows.cleaned(name).array for name in model.expensive})
    point = model.columns.point[model.columns.measured]
    merged = [name for name, own in values.groupby(point).nunique().items() if own.max() > 1]
    if merged:
        model = build(replace(first, text=" + ".join([first.text, *map("`{}`".format, merged)])))
        point = model.columns.point[model.columns.measured]
    fit = model._fitted.fit
    counts = fit.sieve.likelihood.expected_counts(fit.maximum.params)
    return Represented(rows, (counts / np.bincount(point))[point], FITTED)
