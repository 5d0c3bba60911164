"""What the default sieve conditions on.

It takes the model's cheap covariates and whatever selection depended on. A selection variable that
involves the outcome, such as a residual or a stratum of cases, must not be conditioned on: it
becomes a *suspect*, which the fit tests for any trace of a variable that the sieve lacks.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd
from scipy.special import logit
from scipy.stats import rankdata

from twophase._inputs.columns import (
    Groups,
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
from twophase._numerics.sieve.growth import independent_rows
from twophase._numerics.sieve.hazard import HazardGrid
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some
from twophase.missing.sieve.members import Members, Variable
from twophase.protocols.selection import WORKING_RISK

MEASURED_PER_CONDITION = 15
_ALWAYS_ALLOWED = 3
_MOST_LEVELS = 12  # a column of numbers with more values than this is taken as continuous
_FEWEST_IN_LEVEL = 5
_NEW_SHARE = 0.05  # of a variable's spread, below which it repeats the others
_FEWEST_IN_BAND = 10
_OUT_OF_BAND = 0.02  # the mean distance of a level's subjects from its band, in quantiles
_OWN_RESIDUAL = 0.7  # its correlation with the outcome, below which it may be of another one
_IMPOSSIBLE = np.log(1e-9)


@dataclass(frozen=True, eq=False)
class Conditions(Stored, tag="sieve conditions"):
    """The default sieve's variables (by subjects), and the outcome_dependent by name."""

    values: Floats
    sources: list[str]  # the name of each row's variable
    outside: list[str]  # those that are not in the model
    merged: list[str]  # those with levels that have too few measured subjects
    outcome_dependent: dict[str, Floats]

    @property
    def names(self) -> list[str]:
        """The variables' names, each once."""
        return list(dict.fromkeys(self.sources))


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


def gather_conditions(
    modelled: list[Variable],
    auxiliary: list[Variable] | None,
    independent: list[str],
    members: Members,
    observed: Observed,
    outcome_columns: list[str],
    measured: Bools,
) -> tuple[Floats, list[str], list[str], dict[str, Floats]]:
    """Return the variables as rows, their names, those with merged levels, and the outcome_dependent."""
    selection, outcome_dependent = _selection_variables(members, observed, outcome_columns)
    candidates = [*modelled, *(auxiliary or ()), *selection]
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
    selected = {id(each) for each in selection}
    has_score = False
    for variable in candidates:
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
            if _unexplained(values[0], known).std() <= _NEW_SHARE * values.std():
                continue
        elif id(variable) in selected and _is_banding(variable, [*rows, *unrelated], scores):
            continue
        merged += [variable.name] * pooled
        rows.append(values)
        names += [variable.name] * len(values)

    residual = None if members.design is None else members.design.selection.working_residual
    if residual is not None:
        residual, known = residual[members.numbers], np.vstack([*rows, *unrelated])
        if (
            not has_score
            or _partial_correlation(residual, observed.response, known) < _OWN_RESIDUAL
        ):
            outcome_dependent["the working model's residual"] = residual[None]
        score = None if has_score else _working_score(residual, known, observed)
        if score is not None and auxiliary is None:
            rows.append(score[None])
            names.append(WORKING_RISK)
    return set_apart(np.vstack(rows)), names, merged, outcome_dependent


def choose_conditions(
    modelled: list[Variable],
    auxiliary: list[Variable] | None,
    independent: list[str],
    members: Members,
    observed: Observed,
    outcome_columns: list[str],
    measured: Bools,
) -> Conditions:
    """Choose the variables. With ``auxiliary``, the user vouches that selection used no others."""
    for variable in (*modelled, *(auxiliary or ())):  # before any indicators are allocated
        if variable.codes is not None and not set(variable.sources) & set(independent):
            levels = np.count_nonzero(np.bincount(variable.codes[measured]) >= _FEWEST_IN_LEVEL)
            _check_count(int(levels) - 1, int(measured.sum()), [variable.name])
    endpoint, doubted = _other_endpoint(members, observed, vouched=auxiliary is not None)
    every, names, merged, outcome_dependent = gather_conditions(
        [*modelled, *endpoint], auxiliary, independent, members, observed, outcome_columns, measured
    )
    kept = independent_rows(every[:, measured])
    if len(kept) < len(independent_rows(every)):
        merged += [names[row] for row in np.setdiff1d(independent_rows(every), kept)]
    used = list(dict.fromkeys(names[row] for row in kept))
    _check_count(len(kept), int(measured.sum()), used)
    in_model = {name for each in modelled for name in (each.name, *each.sources)}
    return Conditions(
        every[kept],
        [names[row] for row in kept],
        outside=[name for name in used if name not in in_model],
        merged=list(dict.fromkeys(merged)),
        outcome_dependent=outcome_dependent | doubted if auxiliary is None else {},
    )


def _other_endpoint(
    members: Members, observed: Observed, vouched: bool
) -> tuple[list[Variable], dict[str, Floats]]:
    """Return the design's case status, if it is not the model's: as a condition or as a suspect."""
    design = None if members.design is None else members.design.unadjusted
    is_case, cells = (design.selection.is_case, design.selection.cells) if design else (None, None)
    if design is None or not design.outcome_names or (is_case is None and cells is None):
        return [], {}
    name = design.outcome_names[0]
    codes = (cast(Groups, cells).codes if is_case is None else is_case.astype(np.intp))[
        members.numbers
    ]
    if np.array_equal(codes, observed.response) or np.ptp(codes) == 0:
        return [], {}
    if is_case is None or not observed.is_binary:
        involves_outcome = splits_outcome(codes, observed)
    else:
        theirs, own = codes == 1, observed.response == 1
        others = int((theirs & ~own).sum())
        involves_outcome = not (others and (theirs & own).any() and (own & ~theirs).any())
        if involves_outcome and others and not vouched:
            raise ValueError(
                f"The sample was drawn on {name!r}, whose cases include "
                f"{counted(others, 'subject')} without this model's event. The sieve cannot allow "
                "for an endpoint that contains or excludes the model's. Use a weighted estimator; "
                "or, if those subjects' events are unrelated to the expensive covariates, pass "
                "auxiliary=[]."
            )
    if involves_outcome:
        return [], {repr(name): _indicators(codes, members.is_sampled)[0]}
    return [Variable(name, (name,), codes=codes)], {}


def _check_count(count: int, measured: int, names: list[str]) -> None:
    most = max(measured // MEASURED_PER_CONDITION, _ALWAYS_ALLOWED)
    if count > most:
        raise ValueError(
            f"The default sieve would condition on {count:,} columns ({some(names)}), and with "
            f"{measured:,} measured subjects it is valid for at most {most:,}. List in "
            "independent= those that are unrelated to the expensive covariates, give a sieve=, or "
            "use a weighted estimator."
        )


def _selection_variables(
    members: Members, observed: Observed, outcome_columns: list[str]
) -> tuple[list[Variable], dict[str, Floats]]:
    """Split the design's variables into those that are free of the outcome, and the outcome_dependent."""
    design, variables, outcome_dependent = members.design, [], {}
    if design is None:
        return [], {}
    for name, values in design.selected_on.items():
        if name in outcome_columns:
            continue
        column = pd.Series(values, name=name).take(members.numbers)
        if column.dtype.kind in "mM":
            column = (column - column.min()).dt.total_seconds()
        is_probability = column.dtype.kind == "f" and np.allclose(
            column, design.unadjusted.inclusion[members.numbers], equal_nan=True
        )
        if is_probability:
            logs = np.log(np.where(members.is_sampled, column, 1.0))
            outcome_dependent[repr(name)] = np.vstack([logs, logs * observed.response])
        elif name == WORKING_RISK:
            variables.append(Variable(name, (name,), column.to_numpy()[None]))
        else:
            variable = as_variable(column)
            if variable.codes is not None and splits_outcome(variable.codes, observed):
                outcome_dependent[repr(name)] = _indicators(variable.codes, members.is_sampled)[0]
            else:
                variables.append(variable)
    return variables, outcome_dependent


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
    projection = codes - _unexplained(codes.astype(np.float64), known)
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
    rare = counts < _FEWEST_IN_LEVEL
    common = np.flatnonzero(~rare)
    in_pool, pooled = counts[rare].sum(), np.isin(codes, np.flatnonzero(rare))
    if in_pool < 2 and common.size:  # the pool joins the largest level
        common = np.delete(common, counts[common].argmax())
    check_cells(len(codes), len(common))
    is_merged = pooled.any() and (in_pool < 2 or np.ptp(codes[pooled]) > 0)
    return 1.0 * (codes == common[:, None]), bool(is_merged)


def splits_outcome(codes: Ints, observed: Observed) -> bool:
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


def _working_score(residual: Floats, known: Floats, observed: Observed) -> Floats | None:
    """Recover the linear predictor of a model that was fitted to this cohort and this outcome.

    Returns None if the residuals are of another kind, or the predictor adds nothing to ``known``.
    """
    expected, follow_up = observed.response - residual, observed.follow_up
    informative = np.ones(len(expected), dtype=bool)
    if abs(residual.mean()) > 1e-5 * residual.std():
        return None
    if follow_up is not None:
        if follow_up.entry is not None or expected.min() < -1e-6:
            return None
        grid = HazardGrid.build(follow_up.exit, follow_up.event)
        informative = (grid.intervals.last > 0) & (expected > 1e-6)
        if grid.events.mean() > 2 or not (informative & ~follow_up.event).any():
            return None  # with many ties, the way that they were handled matters
        score = _cox_predictor(expected, grid, informative)
        informative &= ~follow_up.event
    elif observed.is_binary:
        if not ((expected > 0) & (expected < 1)).all():
            return None
        score = logit(expected)
    elif abs(residual @ (expected - expected.mean())) <= 1e-5 * (residual @ residual):
        score = expected / residual.std()
    else:
        return None
    new = _unexplained(score[informative], known[:, informative]).std()
    return score if new > _NEW_SHARE else None


def _cox_predictor(expected: Floats, grid: HazardGrid, informative: Bools) -> Floats:
    """Split expected counts into a baseline and relative risks, by Breslow's formula backwards."""
    last = grid.intervals.last
    leaving = np.bincount(last, expected, len(grid.events) + 1)
    cumulative, at_risk = np.ones(len(leaving)), 0.0
    for time in range(len(grid.events), 1, -1):
        at_risk += leaving[time] / cumulative[time]
        lower = cumulative[time] - grid.events[time - 1] / max(at_risk, 1e-300)
        cumulative[time - 1] = max(lower, cumulative[time] / 10)
    score = np.log(expected[informative] / cumulative[last[informative]])
    spread = np.full(len(expected), np.median(score))
    spread[informative] = score
    return spread


def _unexplained(values: Floats, known: Floats) -> Floats:
    centred = known - known.mean(axis=1, keepdims=True)
    columns = (centred / np.maximum(centred.std(axis=1, keepdims=True), 1e-300)).T
    values = values - values.mean()
    return np.asarray(values - columns @ np.linalg.lstsq(columns, values)[0])


def _partial_correlation(first: Floats, second: Floats, known: Floats) -> float:
    own, other = _unexplained(first, known), _unexplained(second, known)
    size = np.sqrt((own @ own) * (other @ other))
    return float(own @ other / size) if own.std() > 1e-6 * first.std() and size > 0 else 0.0
