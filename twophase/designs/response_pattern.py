"""Sampling subjects by whether they responded at none, some or all of their visits."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, Columns, Groups, as_indicator, cross, has_column
from twophase._inputs.rows import Rows
from twophase._inputs.subjects import Subjects, column_name
from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._numerics.marginalized.series import response_patterns
from twophase._support.messages import some
from twophase._support.parallel import Seed
from twophase._support.warnings import WeightWarning, warn
from twophase.designs.bernoulli import IndependentDesign
from twophase.designs.cells import by_stratum
from twophase.designs.cohort import Cohort, CohortReader
from twophase.protocols.selection import Selection

PATTERNS = ("none", "some", "all")
ByPattern = Sequence[Any] | Mapping[Any, Any]
_SURPRISING = 5.0  # standard errors between a count and what was expected of it


@dataclass(frozen=True, eq=False)
class RepeatedResponses(Cohort, tag="cohort with visits"):
    """A cohort with each subject's numbers of observed visits and of responses."""

    outcome: Hashable | None
    visits: Ints
    events: Floats

    def locate(self, data: pd.DataFrame, required: Bools) -> tuple[Subjects, Ints]:
        """Also refuse a frame whose copy of the outcome has changed."""
        found, numbers = super().locate(data, required)
        if self.outcome is not None and has_column(data, self.outcome):
            visits, events = _count_responses(data, found, self.outcome)
            # A frame with only some of the visits is valid for weighting, and cannot be compared.
            changed = (visits == self.visits[numbers]) & (events != self.events[numbers])
            if changed.any():
                raise ValueError(
                    f"{self.outcome!r} is not what the design was made from, for "
                    f"{found.describe(changed)}. Keep that column as it was, and put any update "
                    "in a new one."
                )
        return found, numbers


class ResponsePattern(IndependentDesign, tag="response-pattern design"):
    """Subjects sampled independently, by the pattern of their repeated binary responses.

    The three strata are the subjects who responded at none, some and all of their visits.

    Parameters
    ----------
    data : DataFrame
        The cohort, or only its sampled subjects, with a row for each visit.
    id : str
        The column of subjects' ids.
    outcome : str or Series
        The binary response. A row where it is empty is a missed visit.
    sampled : str or Series
        Whether the subject was sampled.
    probabilities : (none, some, all), or a mapping by those names
        The probability of being sampled with each pattern. Each is a number, or a column that
        holds what the subject's probability would have been with that pattern. With ``strata``,
        a mapping from each stratum to its three numbers.
    strata : str or list of str, optional
        Covariates on which sampling was also stratified.
    cohort_size : int, optional
        The size of the cohort, as in ``Bernoulli``.

    Attributes
    ----------
    pattern_probabilities : ndarray
        Each subject's three probabilities.
    """

    valid_estimators = "MarginalizedTransition, and any weighted fit if no probability is zero"
    cohort: RepeatedResponses

    def __init__(
        self,
        data: pd.DataFrame,
        id: Column,
        outcome: Column,
        sampled: Column,
        probabilities: ByPattern,
        *,
        strata: Columns | None = None,
        cohort_size: int | None = None,
    ) -> None:
        given = _Arguments(data, id, outcome, strata)
        self._set_up(
            given, given.reader.indicator(sampled, "sampled"), given.probabilities(probabilities)
        )
        self._set_cohort_size(cohort_size)

    @classmethod
    def draw(
        cls,
        data: pd.DataFrame,
        id: Column,
        outcome: Column,
        sizes: ByPattern | None = None,
        *,
        probabilities: ByPattern | None = None,
        strata: Columns | None = None,
        rng: Seed = None,
    ) -> Self:
        """Draw a sample from the cohort. The same seed draws the same ids in any order of rows.

        Parameters
        ----------
        sizes : (none, some, all), or a mapping by those names
            The expected number sampled with each pattern; with ``strata``, a mapping from each
            stratum to its three. A pattern that falls a little short is taken whole.
        probabilities : optional
            The probabilities, in place of ``sizes``.
        """
        if (sizes is None) == (probabilities is None):
            raise TypeError("Give either sizes or probabilities.")
        given = _Arguments(data, id, outcome, strata)
        table = given.probabilities(probabilities) if sizes is None else given.from_sizes(sizes)
        subjects = given.reader.subjects
        _check_probabilities(table, subjects, np.ones(len(subjects), dtype=bool))
        uniforms = subjects.uniforms(np.random.default_rng(rng))
        design = cls.__new__(cls)
        design._set_up(given, uniforms < table[np.arange(len(table)), given.pattern], table)
        return design

    def _set_up(self, given: _Arguments, is_sampled: Bools, table: Floats) -> None:
        _check_probabilities(table, given.cohort.subjects, is_sampled)
        self.pattern_probabilities = np.minimum(table, 1.0)
        self.cells = given.cells
        super().__init__(
            given.cohort,
            is_sampled,
            table[np.arange(len(table)), given.pattern],
            name="probabilities",
            selected_on=given.selected_on,
            outcome_names=(given.outcome,),
        )
        self.notes += given.notes

    def _declare(self, known: Selection) -> Selection:
        return replace(known, cells=self.cells, pattern_probabilities=self.pattern_probabilities)

    def _compare_weights_with_cohort(self) -> None:
        """Also compare each cell's count, which shows probabilities given in another order."""
        super()._compare_weights_with_cohort()
        if self.notes or len(self.subjects) < self.cohort_size:
            return
        counts, expected = self.cells.counts(self.is_sampled), self._by_cell(self.inclusion)
        sd = np.sqrt(self._by_cell(self.inclusion * (1 - self.inclusion)))
        far = np.abs(counts - expected) > _SURPRISING * sd + 2
        if far.any():
            message = (
                f"{some(counts[far])} subjects are sampled from {self.cells.describe(far)}, where "
                f"the probabilities lead one to expect {some(expected[far].round(1))}. Check "
                "them, and that their order is (none, some, all)."
            )
            self.notes.append(warn(WeightWarning, message))

    def _by_cell(self, values: Floats) -> Floats:
        return group_sums(self.cells.codes, values, len(self.cells))

    @property
    def description(self) -> str:
        """The design in a few words."""
        return "response-pattern sample"

    @property
    def patterns(self) -> pd.Series:
        """Each row's subject's pattern, "none", "some" or "all", indexed like the data."""
        return self.subjects.expand(self._own_columns()["pattern"], None, "pattern")

    def require_weights(self) -> None:
        """Refuse weighting if a pattern had no chance of selection, or nobody with it was drawn."""
        excluded = (self.pattern_probabilities == 0).any(axis=0)
        empty = self.cells.counts(self.is_sampled) == 0
        if excluded.any():
            problem = (
                f"gives the pattern {some(np.array(PATTERNS)[excluded])} no chance of selection"
            )
        elif empty.any():
            problem = f"has nobody sampled from {self.cells.describe(empty)}"
        else:
            return
        raise ValueError(
            f"Weights cannot represent the cohort: the design {problem}. Use "
            "MarginalizedTransition with estimator='acml', or MultipleImputation."
        )

    def sampling_of(self, members: Ints, visits: Ints, events: Floats) -> Floats:
        """Return some subjects' three probabilities, given the responses that they were drawn on."""
        differs = (visits != self.cohort.visits[members]) | (events != self.cohort.events[members])
        if differs.any():
            raise ValueError(
                "Ascertainment-corrected likelihood needs the very responses and visits that "
                f"defined the patterns of {self.outcome_names[0]!r}, and they differ for "
                f"{self.subjects.describe(members[differs])}. For another outcome, or for some of "
                "the visits, use estimator='wl'."
            )
        return self.pattern_probabilities[members]

    def _own_columns(self) -> dict[str, Any]:
        visits, events = self.cohort.visits, self.cohort.events
        pattern = np.array(PATTERNS, dtype=object)[response_patterns(events, visits)]
        return {"visits": visits, "responses": events.astype(np.intp), "pattern": pattern}

    def _own_facts(self) -> dict[str, Any]:
        return {"Outcome": self.outcome_names[0], "Visits": int(self.cohort.visits.sum())}

    def _own_tables(self) -> list[pd.DataFrame]:
        listed = self.cells.counts()
        table = {
            "in the data": listed,
            "sampled": self.cells.counts(self.is_sampled),
            "mean probability": self._by_cell(self.inclusion) / listed,
        }
        return [pd.DataFrame(table, self.cells.to_index())]


class _Arguments:
    """What declaring and drawing both read: the patterns, the strata, and values by pattern."""

    def __init__(
        self, data: pd.DataFrame, id: Column, outcome: Column, strata: Columns | None
    ) -> None:
        if id is None:
            raise ValueError("id must name the column that says whose visit each row is.")
        self.reader = reader = CohortReader(data, id)
        subjects = reader.subjects
        self.outcome = str(subjects.column(data, outcome, "outcome").name)
        visits, events = _count_responses(data, subjects, outcome)
        if not visits.all():
            raise ValueError(
                f"{self.outcome!r} is missing at every visit for {subjects.describe(visits == 0)}, "
                "who therefore have no pattern. Remove them from the cohort."
            )
        plain = reader.cohort
        self.cohort = RepeatedResponses(
            subjects, plain.recorded, plain.order_checks, column_name(data, outcome), visits, events
        )
        self.pattern = response_patterns(events, visits)
        self.strata = reader.groups(strata, "strata")
        self.selected_on = self.strata.to_columns()
        seen, codes = np.unique(self.pattern, return_inverse=True)
        patterns = Groups(codes, [PATTERNS[number] for number in seen], ["pattern"])
        self.cells = cross([self.strata, patterns], len(subjects))
        self.notes: list[str] = []

    def probabilities(self, given: Any) -> Floats:
        """Return each subject's three probabilities."""
        if self.strata.names:
            return self._by_stratum(given, "probabilities")[self.strata.codes]
        table = np.empty((len(self.pattern), len(PATTERNS)))
        for column, value in zip(table.T, _three(given, "probabilities"), strict=True):
            if isinstance(value, (Real, float)):
                column[:] = value
            else:
                column[:] = self.reader.numbers(value, "probabilities")
                self.selected_on[self.reader.names["probabilities"]] = column.copy()
        return table

    def from_sizes(self, given: Any) -> Floats:
        """Return each subject's three probabilities, given the expected sizes."""
        sizes = self._by_stratum(given, "sizes")
        if not (np.isfinite(sizes) & (sizes >= 0)).all():
            raise ValueError(f"sizes must be finite and not negative; got {given!r}.")
        cells = self.strata.codes * len(PATTERNS) + self.pattern
        available = np.bincount(cells, minlength=sizes.size).reshape(sizes.shape)
        for stratum, pattern in zip(*np.nonzero(sizes > available), strict=True):
            size, count = sizes[stratum, pattern], available[stratum, pattern]
            where = self.strata.describe(np.arange(len(sizes)) == stratum)
            shortage = (
                f"sizes asks for {size:,.0f} with the pattern {PATTERNS[pattern]!r}"
                f"{f' from {where}' if self.strata.names else ''}, and there are only {count:,}"
            )
            # A design planned on expected counts must survive a cohort's chance variation.
            if size - count > _SURPRISING * np.sqrt(size):
                raise ValueError(f"{shortage}. The order is (none, some, all).")
            self.notes.append(f"The argument {shortage}, so all are taken.")
        chances = np.where(available > 0, sizes / np.maximum(available, 1), sizes > 0)
        return np.minimum(chances, 1.0)[self.strata.codes]

    def _by_stratum(self, given: Any, name: str) -> Floats:
        if self.strata.names and not isinstance(given, Mapping):
            raise TypeError(f"With strata, {name} must map each stratum to (none, some, all).")
        triples = by_stratum(given, self.strata, name) if self.strata.names else [given]
        table = [_three(triple, name) for triple in triples]
        if not all(isinstance(value, Real) for triple in table for value in triple):
            raise TypeError(f"{name} must hold numbers; got {given!r}.")
        return np.array(table, dtype=np.float64)


def _three(given: Any, name: str) -> list[Any]:
    """Return the values for the three patterns, which are given in order or by name."""
    if isinstance(given, (Mapping, pd.Series)):
        for keys in (PATTERNS, range(len(PATTERNS))):
            if set(given.keys()) == set(keys):
                return [given[key] for key in keys]
    elif isinstance(given, (list, tuple, np.ndarray)) and len(given) == len(PATTERNS):
        return list(given)
    raise ValueError(
        f"{name} must give three values, for the patterns (none, some, all): in that order, or "
        "in a mapping by those names."
    )


def _check_probabilities(table: Floats, subjects: Subjects, required: Bools) -> None:
    invalid = ~((table >= 0) & (table <= 1 + 1e-9)) & (required[:, None] | ~np.isnan(table))
    for name, values, bad in zip(PATTERNS, table.T, invalid.T, strict=True):
        if bad.any():
            raise ValueError(
                f"probabilities must be from 0 to 1, but that of the pattern {name!r} is "
                f"{some(np.unique(values[bad]))} for {subjects.describe(bad)}."
            )


def _count_responses(data: pd.DataFrame, subjects: Subjects, outcome: Any) -> tuple[Ints, Floats]:
    """Count each subject's observed visits, and its responses."""
    column = subjects.column(data, outcome, "outcome")
    observed = filled_rows(column)
    codes = subjects.codes[observed]
    responses = as_indicator(column if observed.all() else column[observed])
    events = group_sums(codes, responses.astype(np.float64), len(subjects))
    return np.bincount(codes, minlength=len(subjects)), events


def filled_rows(column: pd.Series) -> Bools:
    """Flag the rows of a column that are not empty."""
    lacking = Rows(column.to_frame("outcome")).missing(["outcome"])
    return ~lacking["outcome"] if lacking else np.ones(len(column), dtype=bool)
