"""Average marginal effects: how the cohort's mean outcome changes with each variable."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr

from twophase._inputs.columns import as_groups
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats, group_representatives
from twophase._numerics.degrees import column_degrees, critical_value
from twophase._support.messages import check_alpha, some
from twophase._support.report import Contents, Report
from twophase.models.glm.data import GLMData
from twophase.models.results import Results

_STEP = 1e-4  # of a variable's spread, or of its value where that is smaller
Scenario = tuple[
    Floats, Floats
]  # a value for each row, and the gradient in params of their average


@dataclass(frozen=True)
class MarginalEffects:
    """Effects on the scale of the mean: risk differences, for a binomial model."""

    names: list[str]
    margeff: Floats
    margeff_cov: Floats
    df: Floats | float = np.inf

    @property
    def margeff_se(self) -> Floats:
        """The standard errors."""
        return np.sqrt(self.margeff_cov.diagonal())

    @property
    def tvalues(self) -> Floats:
        """The Wald statistics."""
        return self.margeff / self.margeff_se

    @property
    def pvalues(self) -> Floats:
        """The two-sided p-values."""
        return 2 * stdtr(self.df, -np.abs(self.tvalues))

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the lower and upper limits of each effect."""
        margin = critical_value(check_alpha(alpha), self.df) * self.margeff_se
        return np.column_stack([self.margeff - margin, self.margeff + margin])

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a row for each variable, or for each of its levels after the first."""
        letter = "z" if np.isinf(self.df).all() else "t"
        columns = ["dy/dx", "std err", letter, f"P>|{letter}|"]
        columns += [f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
        table = [self.margeff, self.margeff_se, self.tvalues, self.pvalues, self.conf_int(alpha)]
        return pd.DataFrame(np.column_stack(table), self.names, columns)

    def summary(self, alpha: float = 0.05) -> Report:
        """Return the same table as a report."""
        facts = {"Averaged over": "the cohort", "Categories": "change from the first level"}
        return Report(Contents("Marginal effects", facts, [self.summary_frame(alpha)]))


def marginal_effects(
    results: Results, model: GLMData, variables: Sequence[str] | None, dummy: bool
) -> MarginalEffects:
    """Average each row's effects, with a variance that also allows for the averaging."""
    sample = model.sample
    if results.withheld.any():
        raise ValueError("Marginal effects need finite coefficients, and this fit has separation.")
    changes = _Changes(results, model)
    variables = changes.variables if variables is None else variables
    wanted = [variables] if isinstance(variables, str) else list(variables)
    unknown = [name for name in wanted if name not in changes.variables]
    if unknown or not wanted:
        raise ValueError(f"The model's variables are [{some(changes.variables)}]; got {wanted}.")
    names, effects, slopes = [], [], []
    for variable in wanted:
        for name, (effect, slope) in changes.of(variable, dummy):
            names.append(name)
            effects.append(effect)
            slopes.append(slope)
    rows, gradient = np.array(effects).T, np.array(slopes).T
    estimates = changes.shares @ rows
    covariance = gradient.T @ results.covariance @ gradient
    if results.cov_type != "nonrobust":
        own = sample.by_subject((rows - estimates) / model.row_weights.sum())
        through_params, applied = (
            results.solution.influence @ gradient,
            sample.variance_operator(results.cov_type)(own),
        )
        cross = through_params.T @ applied
        covariance += own.T @ applied + cross + cross.T
        if results.degrees is not None:
            degrees = column_degrees((own + through_params) * sample.weights[:, None])
            return MarginalEffects(names, estimates, covariance, degrees)
    return MarginalEffects(names, estimates, covariance)


class _Changes:
    """Evaluates a fit's rows with one variable changed, through every term that uses it."""

    def __init__(self, results: Results, model: GLMData) -> None:
        self.results, self.model, self.terms = results, model, model.terms
        self.shares = model.row_weights / model.row_weights.sum()
        self.categories: set[str] = set()
        if self.terms is None:
            self.frame = pd.DataFrame(model.exog, columns=model.param_names)
            constant = model.standardized.intercept
            self.variables = [n for place, n in enumerate(model.param_names) if place != constant]
            self.linear = {name: place for place, name in enumerate(model.param_names)}
            return
        formula, rows = self.terms.formula, Rows(model.frame, model.sample.rows)
        self.frame = pd.DataFrame({name: rows.cleaned(name).array for name in formula.columns})
        factors = [f for f in formula.parsed.factors if not f.is_call_of("offset")]
        self.variables = formula.columns_of(factors)
        self.categories = set(formula.columns_of(f for f in factors if f.text in self.terms.levels))
        self.categories |= {name for name in self.variables if rows.numbers(name) is None}
        positions = self.terms.positions  # labelled as typed, or as formulaic writes them
        uses = Counter(name for term in formula.parsed.terms for name in formula.columns_of(term))
        # The variables that are a column of the model, and appear nowhere else in it.
        self.linear = {
            name: (positions.get(formula.parsed.typed[factor.text]) or positions[factor.text])[0]
            for factor, *others in filter(None, formula.parsed.terms)
            for name in formula.columns_of([factor])
            if factor.is_name and not others and uses[name] == 1 and name not in self.categories
        }
        self.plain = {
            name
            for factor in factors
            if factor.is_name or factor.categorized
            for name in formula.columns_of([factor])
            if factor.text in self.terms.levels
        }

    def _at(self, name: str, values: Any, per: Floats | float = 1.0) -> Scenario:
        """Return the rows' means at other ``values`` of a variable, divided by ``per``."""
        frame = self.frame.copy(deep=False)
        frame[name] = values
        if self.terms is None:
            covariates = Covariates(frame.to_numpy(), self.model.offset)
        else:
            covariates = self.terms.covariates(Rows(frame))
        eta, kind = self.results.linear_predictor(covariates), self.model.kind
        return kind.mean(eta) / per, (self.shares * kind.slope(eta) / per) @ covariates.exog

    def of(self, name: str, dummy: bool) -> Iterator[tuple[str, Scenario]]:
        """Yield each row's derivative, or its change from the first level to each of the others."""
        column = self.frame[name]
        is_number, values = column.dtype == np.float64, column.to_numpy()
        is_binary = is_number and ((values == 0) | (values == 1)).all()
        if name not in self.categories and not (dummy and is_binary):
            yield name, self._exact(name) if name in self.linear else self._derivative(name, values)
            return
        if is_number and not is_binary and name not in self.plain:
            raise _steps(name)
        groups = as_groups(column)
        scenarios = (
            self._at(name, column.array.take(np.full(len(column), row)))
            for row in group_representatives(groups.codes, len(groups))
        )
        mean, slope = next(scenarios)
        for label, (own_mean, own_slope) in zip(groups.labels[1:], scenarios, strict=True):
            text = f"{name}: {label} vs {groups.labels[0]}" if name in self.categories else name
            yield text, (own_mean - mean, own_slope - slope)

    @cached_property
    def _slopes(self) -> Scenario:
        """The derivative of each row's mean in its linear predictor."""
        eta, kind = self.model.predict(self.results.params, which="linear"), self.model.kind
        return kind.slope(eta), (self.shares * kind.bend(eta)) @ self.model.exog

    def _exact(self, name: str) -> Scenario:
        place, (slopes, gradient) = self.linear[name], self._slopes
        coefficient = self.results.params[place]
        gradient = coefficient * gradient
        gradient[place] += self.shares @ slopes
        return coefficient * slopes, gradient

    def _derivative(self, name: str, values: Floats) -> Scenario:
        size = np.where(values == 0, np.inf, np.abs(values))
        step = _STEP * np.minimum(size, values.std())
        # A spline is not defined beyond its range; elsewhere the difference can stay central.
        has_range = self.terms is not None and self.terms.has_b_spline
        low, high = (values.min(), values.max()) if has_range else (-np.inf, np.inf)

        def difference(step: Floats) -> Scenario:
            up, down = np.minimum(values + step, high), np.maximum(values - step, low)
            above, below = self._at(name, up, up - down), self._at(name, down, up - down)
            return above[0] - below[0], above[1] - below[1]

        fine, coarse = difference(step), difference(2 * step)[0]
        if np.abs(fine[0] - coarse).sum() > 0.01 * np.abs(fine[0]).sum():
            raise _steps(name)
        return fine


def _steps(name: str) -> ValueError:
    return ValueError(
        f"The model changes in steps with {name!r}, which therefore has no marginal effect. Make "
        "its categories a column of the data, or leave it out of variables=."
    )
