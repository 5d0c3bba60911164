"""A nested case-control sample whose probabilities come from a logistic model."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from statsmodels.genmod.families import Binomial

from twophase._inputs.columns import as_groups, holds_numbers
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.limits import check_cells
from twophase._inputs.formulas.terms import Terms
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._numerics.glm import QuasiLikelihood
from twophase._numerics.newton import maximize, solve_information
from twophase._numerics.omission import heterogeneity, relative_rates
from twophase._numerics.scaling import standardize
from twophase._support.messages import counted, some
from twophase._support.warnings import WeightWarning, warn
from twophase.designs.alignment import align_cohort
from twophase.designs.base import Design
from twophase.designs.chance import BEYOND_CHANCE
from twophase.designs.nested.checks import find_reach, name_conditional_fit
from twophase.designs.nested.risk_set_design import RiskSetDesign
from twophase.designs.nested.samuelsen import control_hazards
from twophase.designs.nested.sets import SampledRiskSets, plan_sets
from twophase.designs.reach import MOST_BIAS, Analysis, Reach
from twophase.diagnostics.findings import Finding
from twophase.protocols.selection import Selection

_CATEGORIES = 6  # a matched number with more values than this gets a curve, not a term for each
_NEGLIGIBLE = 1e-8  # what is left of a probability that the fit drives to zero
_TRIED_LEVELS = 50  # a model with a term for more would make a refusal slow


class SmoothedNestedCaseControl(Design, tag="smoothed nested design"):
    """What ``NestedCaseControl.smooth`` returns.

    The non-cases are taken as sampled independently, and the variance allows for the estimation
    of their probabilities. Cases keep Samuelsen's.
    """

    def __init__(
        self, source: RiskSetDesign, formula: str | None, data: pd.DataFrame | None
    ) -> None:
        self.source = source
        hazards = _unmatched_hazards(source)
        self.modelled: Ints = np.flatnonzero((source.outright == 0) & (hazards > 0))
        if not source.is_sampled[self.modelled].any():
            raise ValueError("No non-case is sampled as a control, so there is nothing to smooth.")
        selected_on = source.selected_on
        if formula is None:
            _refuse_codes(source)
            columns = _default_columns(source, self.modelled, hazards)
        elif data is None:
            raise ValueError("smooth() needs data= with a formula: the whole cohort.")
        else:
            columns = _formula_columns(source, self.modelled, formula, data)
        self.basis = _orthogonal_basis(columns)
        inclusion = source.inclusion.copy()
        self.coefficients = np.zeros(len(self.basis))
        self.coefficients = self._fit(np.ones(len(self.modelled)))
        fitted = expit(self.coefficients @ self.basis)
        lost = (fitted < _NEGLIGIBLE) & ~source.is_sampled[self.modelled]
        inclusion[self.modelled] = np.where(lost, 0.0, fitted)
        super().__init__(
            source.cohort,
            source.is_sampled,
            inclusion,
            selected_on=selected_on,
            outcome_names=source.outcome_names,
        )
        terms = formula or "the follow-up and the matched variables"
        self.notes.append(f"The non-cases' probabilities are from a logistic model of {terms}.")
        if lost.any():
            message = (
                f"The model gives {counted(lost.sum(), 'subject')} "
                f"({lost.sum() / self.cohort_size:.1%}) no chance of selection, since nobody like "
                "them is sampled. Merge sparse categories in a formula for smooth()."
            )
            self.notes.append(warn(WeightWarning, message))

    def _fit(self, counts: Floats) -> Floats:
        chosen = self.source.is_sampled[self.modelled].astype(np.float64)
        likelihood = QuasiLikelihood(Binomial(), chosen, self.basis, counts)
        return maximize(likelihood, self.coefficients).params

    def _declare(self, known: Selection) -> Selection:
        return self.source.selection

    @property
    def as_drawn(self) -> Design:
        """The design that was smoothed."""
        return self.source

    @property
    def baseline_strata(self) -> Ints:
        """Each subject's matching stratum, crossed with its level of counter-matching."""
        return self.source.baseline_strata

    @property
    def description(self) -> str:
        """The design in a few words."""
        return f"{self.source.description}, with smoothed probabilities"

    def require_matched_sets(self, who: str) -> RiskSetDesign:
        """Return the design that was smoothed; the sets do not depend on the weights."""
        return self.source.require_matched_sets(who)

    def require_weights(self) -> None:
        """Allow weighting: each analysis asks ``reach`` about those who had no chance."""

    @cached_property
    def reach(self) -> Reach:
        """The subjects to whom the model gives no chance either."""
        return find_reach(self, self.source.risk_sets, self.source.outright)

    def _valid_without_reach(self, analysis: Analysis) -> list[str]:
        return name_conditional_fit(self.source.risk_sets, self.reach, analysis)

    @cached_property
    def _sampled_basis(self) -> tuple[Bools, Floats]:
        controls = np.isin(self.sample, self.modelled)
        return controls, self.basis[:, self.is_sampled[self.modelled]]

    def phase_two(self, influence: Floats) -> Floats:
        """Apply independent sampling's variance to what the model's scores do not explain."""
        controls, basis = self._sampled_basis
        weights = self.sample_weights
        residuals = weights[:, None] * influence
        weighted = basis * (1 - 1 / weights[controls])
        slopes = solve_information(weighted @ basis.T, weighted @ residuals[controls])
        residuals[controls] -= basis.T @ slopes
        applied = (weights - 1)[:, None] * residuals
        if self.source.case_fraction < 1:
            cases = ~controls[:, None]
            applied = np.where(cases, self.source.phase_two(influence * cases), applied)
        return applied

    def reweight(self, multiplicity: Floats) -> Floats:
        """Fit the model again to the resampled cohort."""
        controls, basis = self._sampled_basis
        weights, source = self.sample_weights.copy(), self.source
        eta = self._fit(multiplicity[self.modelled]) @ basis
        weights[controls] = 1 / np.maximum(expit(eta), _NEGLIGIBLE)
        weights *= multiplicity[self.sample]
        raffled = (source.outright > 0) & (source.outright < 1)
        drawn = weights[raffled[self.sample]].sum()
        if drawn:
            weights[raffled[self.sample]] *= multiplicity[raffled].sum() / drawn
        return weights

    def _own_columns(self) -> dict[str, Any]:
        return self.source._own_columns()

    def _own_facts(self) -> dict[str, Any]:
        never = self.inclusion == 0
        own = {"No chance of selection": f"{never.sum():,} ({never.mean():.1%})"}
        return self.source._own_facts() | own

    def _check_own_rules(self, values: pd.DataFrame) -> list[Finding]:
        return self.source._check_own_rules(values)

    def report_columns(self, data: pd.DataFrame, names: list[str]) -> list[str]:
        """Warn as the design that was smoothed does."""
        return self.source.report_columns(data, names)


def recommend_smoothing(design: RiskSetDesign, analysis: Analysis) -> list[str]:
    """Name ``smooth()`` in a refusal, if it can be made and would let the analysis through."""
    matched = design.risk_sets.rules.variables().values()
    if sum(pd.Series(own).nunique() for own in matched if not _is_curved(own)) > _TRIED_LEVELS:
        return []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", WeightWarning)
            smoothed = SmoothedNestedCaseControl(design, None, None)
    except ValueError:
        return []
    if smoothed.reach.shift(analysis, smoothed).matters:
        return []
    advice, sets = "the weights of design.smooth(), before any adjustment", design.risk_sets
    curved = {name: values for name, values in sets.rules.variables().items() if _is_curved(values)}
    if curved:
        advice += f", if risk changes smoothly with {some(list(curved))} (as with age, not a code)"
    pulled = [name for name, values in curved.items() if _lone_pull(sets, values) > MOST_BIAS]
    if pulled and analysis.covariates is not None and analysis.covariates.exog.size:
        advice += f", but not for the effect of {some(pulled)} or risks at its extremes"
    return [advice]


def _lone_pull(sets: SampledRiskSets, values: Any) -> float:
    """Return the standard errors by which cases with no control move a matched number's effect.

    They lie where the cohort is thin, and no curve gives them a control to be compared with.
    """
    lone = ~sets.by_set(sets.drawn).any(axis=1)[sets.case_sets]
    centred = np.asarray(values, dtype=np.float64)[sets.cases]
    centred -= centred.mean()
    return float(abs(centred @ lone) / (np.linalg.norm(centred) or 1.0))


def _is_curved(values: Any) -> bool:
    """Say whether the default model gives a matched variable a curve, and not a term a value."""
    column = pd.Series(values)
    return holds_numbers(column) and column.nunique() > _CATEGORIES


def _refuse_codes(design: RiskSetDesign) -> None:
    """Refuse to put a curve through matched numbers whose groups each have a risk of their own.

    The weights would then overrepresent the groups with many cases, and whatever goes with them.
    """
    sets, size = design.risk_sets, len(design.subjects)
    exact = sets.rules.strata.to_columns()
    curved = [name for name, values in exact.items() if _is_curved(values)]
    if not curved:
        return
    events = group_sums(sets.cases, np.ones(len(sets.cases)), size)
    at_risk = sets.rules.unmatched().eligibility(sets.cases)
    exposure = at_risk.integrals(1 / at_risk.totals(np.ones(size)))
    basis = _orthogonal_basis(np.array(_matched_columns(design, np.arange(size))))
    expected = exposure * relative_rates(basis[1:], events, exposure)
    for name in curved:
        codes = pd.factorize(exact[name])[0]
        totals = group_sums(codes, np.column_stack([events, expected]), codes.max() + 1)
        if heterogeneity(*totals.T) > -np.log(BEYOND_CHANCE):
            raise ValueError(
                f"smooth() fits a curve in {name!r}, but the numbers of cases at its "
                f"{codes.max() + 1:,} values are far from any such curve, so the weights would be "
                "biased. If the values are codes, such as a centre's, store them as text. "
                "If they are a quantity, give smooth() a formula with a spline."
            )


def _unmatched_hazards(design: RiskSetDesign) -> Floats:
    """Return ``control_hazards`` as if the same sets had been drawn with no matching."""
    sets = design.risk_sets
    controls = sets.by_set(sets.planned).sum(axis=1)
    return control_hazards(*plan_sets(sets.rules.unmatched(), sets.leaders, controls))


def _default_columns(design: RiskSetDesign, modelled: Ints, hazards: Floats) -> Floats:
    rules = design.risk_sets.rules
    exits = np.zeros(len(hazards))
    np.maximum.at(exits, rules.owners, rules.spells.exit)
    log_odds = np.log(np.expm1(np.minimum(hazards[modelled], 5.0)))
    follow_up = [log_odds, exits[modelled], rules.entries[modelled]]
    return np.array(follow_up + _matched_columns(design, modelled))


def _matched_columns(design: RiskSetDesign, modelled: Ints) -> list[Floats]:
    columns: list[Floats] = []
    for name, values in design.risk_sets.rules.variables().items():
        column = pd.Series(values, name=name).take(modelled)
        if _is_curved(column):
            centred = column.to_numpy(np.float64) - column.mean()
            columns += [centred, centred**2]
        else:
            groups = as_groups(column)
            check_cells(len(modelled), len(columns) + len(groups))
            columns += [1.0 * (groups.codes == level) for level in range(1, len(groups))]
    return columns


def _formula_columns(design: Design, modelled: Ints, text: str, data: pd.DataFrame) -> Floats:
    formula = Formula.read(text, data)
    found, numbers = align_cohort(design, data, "smooth()")
    if not found.one_row_each or formula.outcome:
        raise ValueError(
            "smooth() takes a right-hand side, such as '~ time + age', and one row a subject."
        )
    rows = Rows(data, found.rows[np.argsort(numbers)[modelled]])
    missing = formula.missing(rows)
    if missing:
        raise ValueError(f"smooth() needs {some(missing)} for the whole cohort; some are missing.")
    return Terms.learn(formula, rows)[1].exog.T


def _orthogonal_basis(columns: Floats) -> Floats:
    """Return a constant, and uncorrelated rows of unit spread that span the ``columns``."""
    scaled, _ = standardize(columns)
    variances, axes = np.linalg.eigh(scaled @ scaled.T / scaled.shape[1])
    kept = variances > 1e-10
    rotated = (axes[:, kept] / np.sqrt(variances[kept])).T @ scaled
    return np.vstack([np.ones(scaled.shape[1]), rotated])
