"""What the distribution of the expensive variables is conditioned on, by the sieve and by imputation.

That is the model's cheap covariates, and whatever selection depended on. A selection variable that
depends on the outcome, such as a residual or a stratum of cases, must not be conditioned on. The
fit tests it instead, for any trace of a variable that has been left out.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit
from scipy.stats import rankdata

from twophase._inputs.columns import (
    as_groups,
    as_numbers,
    holds_numbers,
    refuse_dates,
    refuse_numbers_as_text,
    refuse_rows,
)
from twophase._inputs.formulas.limits import check_cells
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.scaling import set_apart
from twophase._numerics.sieve.hazard import HazardGrid
from twophase._support.messages import some
from twophase.designs.base import Design
from twophase.designs.chance import BEYOND_CHANCE
from twophase.diagnostics.findings import Finding
from twophase.protocols.selection import WORKING_RISK, Selection

_MOST_LEVELS = 12  # a column of numbers with more values than this is taken as continuous
FEWEST_IN_LEVEL = 5
_NEW_SHARE = 0.05  # of a variable's spread, below which it repeats the others
_FEWEST_IN_BAND = 10
_OUT_OF_BAND = 0.02  # the mean distance of a level's subjects from its band, in quantiles
_OWN_RESIDUAL = 0.7  # its correlation with the outcome, below which it may be of another one
_NEGLIGIBLE = 1e-6
_IMPOSSIBLE = np.log(1e-9)


@dataclass(frozen=True)
class Variable:
    """A cheap variable that the marker may depend on: columns by subjects, or a category's codes."""

    name: str
    sources: tuple[str, ...]  # the columns of the data that it comes from
    values: Floats | None = None
    codes: Ints | None = None


@dataclass(frozen=True)
class Observed:
    """The outcome: a response, or follow-up whose events are the response."""

    response: Floats
    follow_up: FollowUp | None

    @property
    def is_binary(self) -> bool:
        """Whether the response is 0 or 1."""
        return bool(((self.response == 0) | (self.response == 1)).all())


def as_variable(column: pd.Series) -> Variable:
    """Read a column as numbers if it has many values, and otherwise as categories."""
    name = str(column.name)
    if holds_numbers(column) and column.nunique() > _MOST_LEVELS:
        values = as_numbers(column)
        refuse_rows(np.isinf(values), column, "is infinite")
        return Variable(name, (name,), values[None])
    refuse_dates(column)
    groups = as_groups(column)
    if pd.api.types.is_string_dtype(column) and len(groups) > _MOST_LEVELS:
        refuse_numbers_as_text(name, groups)
    return Variable(name, (name,), codes=groups.codes)


class Conditioning(NamedTuple):
    """The variables as rows, each row's name, those with merged levels, and what is to be tested."""

    values: Floats
    names: list[str]
    merged: list[str]
    outcome_dependent: dict[str, Floats]


@dataclass(frozen=True)
class Selected:
    """How the analysed subjects, who have ``numbers`` in the design, were selected."""

    design: Design | None
    numbers: Ints
    observed: Observed
    outcome_columns: list[str]

    @property
    def selection(self) -> Selection:
        """What the design declares."""
        return Selection() if self.design is None else self.design.selection

    def levels(self, codes: Ints) -> Floats:
        """Return indicators of the levels that the sample has."""
        assert self.design is not None
        return _indicators(codes, self.design.is_sampled[self.numbers])[0]

    def other_endpoint(self) -> OtherEndpoint | None:
        """Set the outcome that the sample was drawn on beside the model's; None if they are one."""
        selection, observed = self.selection, self.observed
        if not selection.outcome_names or selection.cells is None:
            return None
        is_case, name = selection.is_case, selection.outcome_names[0]
        codes = (selection.cells.codes if is_case is None else is_case.astype(np.intp))[
            self.numbers
        ]
        if np.array_equal(codes, observed.response) or np.ptp(codes) == 0:
            return None
        if is_case is None or not observed.is_binary:
            is_own = name in self.outcome_columns or _splits_outcome(codes, observed)
            return OtherEndpoint(name, codes, "within" if is_own else "overlaps")
        theirs, own = codes == 1, observed.response == 1
        if not (theirs & ~own).any():
            return OtherEndpoint(name, codes, "within")
        if not (own & ~theirs).any():  # only their other cases are news
            return OtherEndpoint(name, (theirs & ~own).astype(np.intp), "contains")
        return OtherEndpoint(name, codes, "overlaps" if (theirs & own).any() else "excludes")

    def variables(self) -> tuple[list[Variable], dict[str, Floats]]:
        """Return the design's variables that are free of the model's outcome, and the others."""
        selection, response = self.selection, self.observed.response
        variables, dependent = [], {}
        for name, values in selection.baseline.items():
            if name in self.outcome_columns:
                continue
            column = pd.Series(values, name=name).take(self.numbers)
            if column.dtype.kind in "mM":
                column = (column - column.min()).dt.total_seconds()
            variable = as_variable(column)
            # A design cannot know that one of its strata is made of this model's outcome.
            if variable.codes is not None and _splits_outcome(variable.codes, self.observed):
                dependent[repr(name)] = self.levels(variable.codes)
            else:
                variables.append(variable)
        for name, chances in selection.outcome_dependent.items():
            assert self.design is not None
            logs = np.log(np.where(self.design.is_sampled, chances, 1.0)[self.numbers])
            dependent[repr(name)] = np.vstack([logs, logs * response])
        if selection.working_score is not None:
            score = selection.working_score[self.numbers][None]
            variables.append(Variable(WORKING_RISK, (WORKING_RISK,), score))
        return variables, dependent


class OtherEndpoint(NamedTuple):
    """The outcome that the sample was drawn on, and how its cases stand to the model's."""

    name: str
    codes: Ints
    relation: Literal["within", "overlaps", "contains", "excludes"]

    @property
    def variable(self) -> Variable:
        """The endpoint as something to condition on."""
        return Variable(self.name, (self.name,), codes=self.codes)


def gather_conditions(
    named: list[Variable],
    independent: list[str],
    selected: Selected,
    measured: Bools,
    how_to_declare: str | None,
) -> Conditioning:
    """Add the design's variables to those that the call has ``named``.

    ``how_to_declare`` is None if the user has vouched that those are all that selection used.
    """
    selection, dependent = selected.variables()
    candidates, observed = [*named, *selection], selected.observed
    unknown = set(independent) - {name for each in candidates for name in each.sources}
    if unknown:
        raise ValueError(
            f"independent lists {some(sorted(unknown))}, which is neither a cheap covariate of "
            "the model nor a variable of the design."
        )
    rows, names, merged = [np.empty((0, len(measured)))], [], []
    # A function of these and of the conditions says nothing more about the expensive covariates.
    unrelated: list[Floats] = []
    scores = [v.values[0] for v in selection if v.name == WORKING_RISK and v.values is not None]
    has_score = WORKING_RISK in independent
    for place, variable in enumerate(candidates):
        is_unrelated = bool(set(variable.sources) & set(independent))
        values, pooled = variable.values, False
        if values is None:
            assert variable.codes is not None
            if is_unrelated and variable.codes.max() >= _MOST_LEVELS:
                continue  # its indicators would cost more than they could explain
            values, pooled = _indicators(variable.codes, measured)
        if is_unrelated:
            unrelated.append(values)
            continue
        if variable.name == WORKING_RISK:
            known = np.vstack([*rows, *unrelated])
            if _follows_outcome(values[0], known, observed):
                continue
            has_score = True
            if unexplained(values[0], known).std() <= _NEW_SHARE * values.std():
                continue
        elif place >= len(named) and _is_banding(variable, [*rows, *unrelated], scores):
            continue
        merged += [variable.name] * pooled
        rows.append(values)
        names += [variable.name] * len(values)
    residual = selected.selection.working_residual
    if residual is not None:
        residual, known = residual[selected.numbers], np.vstack([*rows, *unrelated])
        if how_to_declare and not (has_score or _accounts_for(residual, known, observed)):
            raise ValueError(
                "Selection used residuals or risks that the outcome and this model's variables do "
                "not account for, and the design does not know what else they were computed from. "
                f"{how_to_declare} Or give the design the working model itself, in place of a column."
            )
        if _partial_correlation(residual, observed.response, known) < _OWN_RESIDUAL:
            dependent["the working model's residual"] = residual[None]
    return Conditioning(set_apart(np.vstack(rows)), names, merged, dependent)


def check_selection(
    name: str, pvalue: float, marker: str, model: str, where: str, otherwise: str
) -> Finding:
    """Judge the test of whether a selection variable still predicts the marker."""
    message = (
        f"Selection used {name}, which still predicts {marker} given the outcome and the {model} "
        f"(p = {pvalue:.1g}). It seems to depend on a variable that is left out, and that biases "
        f"the fit. Name the variables behind it {where}; if there are no others, pass {otherwise} "
        "and check the model."
    )
    if pvalue < BEYOND_CHANCE:
        raise ValueError(message)
    return Finding.of_test(
        "selection", pvalue, message, f"{name} does not predict {marker} further."
    )


def _is_banding(variable: Variable, rows: list[Floats], scores: list[Floats]) -> bool:
    """Say whether a variable's levels are merely bands of a known column, or of a score of them.

    Conditioning on such bands adds nothing, and lets any misfit of the outcome's model across them
    pass for an effect of the expensive covariates.
    """
    labels = variable.codes if variable.values is None else variable.values[0]
    codes, sizes = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)[1:]
    if sizes.mean() < _FEWEST_IN_BAND:  # the values of a continuous variable are bands of anything
        return False
    known = np.vstack(rows)
    projection = codes - unexplained(codes.astype(np.float64), known)
    for score in (*scores, projection.round(9), *known):
        ranks = (rankdata(score) - 0.5) / len(codes)
        order = np.argsort(np.bincount(codes, ranks) / sizes)
        top = np.empty(len(sizes))
        top[order] = np.cumsum(sizes[order]) / len(codes)
        outside = np.maximum(ranks - top[codes], (top - sizes / len(codes))[codes] - ranks)
        if (np.bincount(codes, outside.clip(min=0)) / sizes).max() < _OUT_OF_BAND:
            return True
    return False


def _indicators(codes: Ints, measured: Bools) -> tuple[Floats, bool]:
    """Return indicators of the levels, with those that have few measured subjects pooled."""
    counts = np.bincount(codes[measured], minlength=codes.max() + 1)
    rare = counts < FEWEST_IN_LEVEL
    common = np.flatnonzero(~rare)
    in_pool, pooled = counts[rare].sum(), np.isin(codes, np.flatnonzero(rare))
    if in_pool < 2 and common.size:  # the pool joins the largest level
        common = np.delete(common, counts[common].argmax())
    check_cells(len(codes), len(common))
    is_merged = pooled.any() and (in_pool < 2 or np.ptp(codes[pooled]) > 0)
    return 1.0 * (codes == common[:, None]), bool(is_merged)


def _splits_outcome(codes: Ints, observed: Observed) -> bool:
    """Say whether some level holds too narrow a range of outcomes to be a mere risk factor."""
    values = observed.response
    if observed.is_binary:
        sizes, cases, rate = np.bincount(codes), np.bincount(codes, values), values.mean()
        chances = np.where(cases == 0, np.log1p(-rate), np.where(cases == sizes, np.log(rate), 0))
        all_pure = ((cases == 0) | (cases == sizes)).all()
        if all_pure or (sizes * chances < _IMPOSSIBLE).any():
            return True
        if observed.follow_up is None:
            return False
        codes, values = codes[values == 1], observed.follow_up.exit[values == 1]
    ranks = pd.DataFrame({end: rankdata(values, end) for end in ("min", "max")}).groupby(codes)
    spans = (ranks["max"].max() - ranks["min"].min() + 1) / len(values)
    return bool(((spans < 0.6) & (ranks.size() * np.log(spans) < _IMPOSSIBLE)).any())


def _follows_outcome(score: Floats, known: Floats, observed: Observed) -> bool:
    """Say whether a risk is by the subject's own follow-up time, and so involves the outcome.

    Such a risk rises with the time of the event, and is lower for cases than their covariates
    suggest. A true risk factor does the opposite.
    """
    if not observed.is_binary:
        return False
    cases = observed.response == 1
    if _partial_correlation(score, observed.response, known) * np.sqrt(len(score)) < -4:
        return True
    if observed.follow_up is None:
        return False
    times = rankdata(observed.follow_up.exit[cases])
    correlation = _partial_correlation(score[cases], times, known[:, cases])
    return bool(correlation > max(0.3, 2 / np.sqrt(cases.sum())))


def _accounts_for(residual: Floats, known: Floats, observed: Observed) -> bool:
    """Say whether residuals are those of a model of this outcome on the ``known`` variables alone."""
    expected, follow_up = observed.response - residual, observed.follow_up
    rows = expected > _NEGLIGIBLE if observed.is_binary else np.ones(len(expected), dtype=bool)
    if follow_up is not None:
        grid = HazardGrid.build(follow_up.exit, follow_up.event, follow_up.entry)
        exposure = grid.exposure(grid.events / grid.at_risk(np.ones(len(expected))))
        rows &= (exposure > 0) & ~follow_up.event  # the handling of ties changes a case's
        time = np.log(np.maximum(exposure, _NEGLIGIBLE))
        known, score = np.vstack([known, time, time**2, time**3]), np.log(expected[rows])
    else:
        score = logit(expected[rows]) if observed.is_binary else expected / residual.std()
    is_comparable = rows.sum() > 2 * len(known) and np.isfinite(score).all()
    return bool(is_comparable and unexplained(score, known[:, rows]).std() <= _NEW_SHARE)


def unexplained(values: Floats, known: Floats) -> Floats:
    """Return the residuals of a regression on the rows of ``known``."""
    centred = known - known.mean(axis=1, keepdims=True)
    columns = (centred / np.maximum(centred.std(axis=1, keepdims=True), 1e-300)).T
    values = values - values.mean()
    return np.asarray(values - columns @ np.linalg.lstsq(columns, values)[0])


def _partial_correlation(first: Floats, second: Floats, known: Floats) -> float:
    own, other = unexplained(first, known), unexplained(second, known)
    size = np.sqrt((own @ own) * (other @ other))
    return float(own @ other / size) if own.std() > 1e-6 * first.std() and size > 0 else 0.0
