"""The rows of a user's data that enter an analysis, matched to the design's subjects."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, as_indicator
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.rows import Rows
from twophase._inputs.subjects import Subjects, retyped_ids
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some
from twophase._support.warnings import MissingDataWarning, WeightWarning, warn
from twophase.designs.base import Design, draw_multiplicity
from twophase.designs.reach import Analysis
from twophase.protocols.estimator import Replicate

_ROUNDING = 1e-5  # a file may have stored the column with few digits
_WORTH_SAVING = 2**19  # cells, above which a reordering is done in place


@dataclass(frozen=True, eq=False)
class Sample(Stored, tag="sample"):
    """The analysed rows, and the subjects that influence values are given for.

    Under a design those subjects are all of ``design.sample``, in that order. One who has no row
    here, as after ``subset=``, has no influence and still counts in the variance.

    Attributes
    ----------
    index : the index of the user's whole frame.
    rows : the positions of the analysed rows in it.
    subjects : each analysed row's subject, as a position in ``ids``.
    """

    _transient = ("given_weights",)

    design: Design | None
    index: pd.Index
    rows: Ints
    subjects: Ints
    ids: pd.Index
    notes: list[str] = field(default_factory=list)
    given_weights: Floats | None = None

    @classmethod
    def select(
        cls,
        data: pd.DataFrame,
        design: Design | None,
        *,
        id: Column | None = None,
        subset: Column | None = None,
        several_rows: bool = False,
    ) -> Sample:
        """Find the sampled rows. Unless ``several_rows``, a subject with two is an error."""
        check_design(design)
        if design is None:
            found = Subjects.read(data, id)
            sample = cls(None, found.index, found.rows, found.codes, found.ids)
        else:
            found, numbers = design.cohort.locate(data, design.is_sampled)
            sample = cls._of_subjects(design, found.index, found.rows, numbers[found.codes])
            if id is not None:
                sample._check_same_subjects(Subjects.read(data, id))
        if not several_rows:
            found.refuse_several_rows(data, "this analysis takes one a subject")
        if subset is None:
            return sample
        kept = as_indicator(Rows(data, sample.rows).column(subset, "subset"))
        sample.require_trait(kept, "subset=")
        return sample.keep(kept)

    @classmethod
    def of_arrays(
        cls, outcome: pd.Series, design: Design | None, id: Any, labelled: bool
    ) -> Sample:
        """Match the rows of arrays to a design: by ``id``, by index if ``labelled``, or in order."""
        check_design(design)
        index = outcome.index.copy(deep=True)
        every_row = np.arange(len(index))
        if id is not None:
            name = "id" if design is None else design.subjects.id_name
            frame = pd.DataFrame({name or "id": np.asarray(id)}, index)
            if design is not None and name is not None:
                _refuse_group_ids(design, Subjects.read(frame, name))
            return cls.select(frame, design, id=name or "id", several_rows=True)
        if design is None:
            return cls(None, index, every_row, every_row, index)
        known = design.subjects
        if labelled and not index.equals(known.index):
            _, numbers = design.cohort.by_index().locate(
                pd.DataFrame({"row": every_row}, index), design.is_sampled
            )
        elif len(index) == len(known.index):
            every_row, numbers = known.rows, known.codes
        else:
            numbers = known.codes[design.is_sampled[known.codes]]
            if len(numbers) != len(index):
                raise ValueError(
                    f"The arrays have {counted(len(index), 'row')}; the design's data has "
                    f"{len(known.index):,}, of which {len(numbers):,} are sampled. Give id=."
                )
        _refuse_moved_events(design, outcome.to_numpy()[every_row], numbers)
        return cls._of_subjects(design, index, every_row, numbers)

    @classmethod
    def of_weights(cls, weights: Floats) -> Sample:
        """Take each row as a subject with a given weight, for a fit that is a step in another."""
        index, rows = pd.RangeIndex(len(weights)), np.arange(len(weights))
        return cls(None, index, rows, rows, index, given_weights=weights)

    @classmethod
    def _of_subjects(cls, design: Design, index: pd.Index, rows: Ints, numbers: Ints) -> Sample:
        ids = design.subjects.ids
        if design.sample_size < len(ids):
            sampled = np.flatnonzero(design.is_sampled[numbers])
            places = np.empty(len(ids), dtype=np.intp)
            places[design.sample] = np.arange(design.sample_size)
            rows, numbers, ids = rows[sampled], places[numbers[sampled]], ids.take(design.sample)
        return cls(design, index, rows, numbers, ids)

    def _check_same_subjects(self, own: Subjects) -> None:
        theirs = own.of_row[self.rows]
        pairs = len(pd.unique(theirs * self.count + self.subjects))
        if not pairs == self.count == len(pd.unique(theirs)):
            raise ValueError(
                f"id={own.id_name!r} groups the rows into other subjects than the design's. "
                "Leave it out, or give the column that identifies the design's subjects. It cannot "
                "name a family, clinic or other group, since the design sampled subjects one by "
                "one. If the design's own subjects are wrong, declare it again with their id=."
            )

    def keep(self, kept: Bools) -> Sample:
        """Keep some of the rows."""
        if not kept.any():
            raise ValueError("No rows are left to analyse.")
        rows, subjects, ids = self.rows[kept], self.subjects[kept], self.ids
        if self.design is None:
            subjects, present = pd.factorize(subjects)
            ids = ids.take(present)
        return replace(self, rows=rows, subjects=subjects, ids=ids)

    def complete(self, missing: dict[str, Bools]) -> tuple[Sample, Bools]:
        """Deal with the rows that lack a variable, and also return which rows are kept.

        With no design they are dropped with a warning. Under one they are an error, since the
        weights count on every sampled subject.
        """
        if not missing:
            return self, np.ones(len(self.rows), dtype=bool)
        lacking = np.logical_or.reduce(list(missing.values()))
        columns = ", ".join(
            f"{name!r} in {counted(flags.sum(), 'row')}" for name, flags in missing.items()
        )
        if self.design is not None:
            raise ValueError(
                self._failed_assays(self.design, np.unique(self.subjects[lacking]), columns)
            )
        kept = self.keep(~lacking)
        message = (
            f"Dropped {counted(lacking.sum(), 'row')} with missing values: {columns}. If only a "
            "sample was measured, give design=."
        )
        return replace(kept, notes=[*self.notes, warn(MissingDataWarning, message)]), ~lacking

    def complete_rows(self, data: pd.DataFrame, formula: Formula) -> tuple[Sample, Rows]:
        """Apply ``complete`` to a formula's columns, and return the frame's rows for reading."""
        required = formula.required()
        if self.design is not None:
            self.design.cohort.refuse_draw_flag(required)
        rows = Rows(data, self.rows)
        sample, kept = self.complete(formula.missing(rows))
        if self.design is not None and (notes := self.design.report_columns(data, required)):
            sample = replace(sample, notes=[*sample.notes, *notes])
        return sample._report_hidden_failures(data, required), rows.keep(kept)

    def _report_hidden_failures(self, data: pd.DataFrame, required: list[str]) -> Sample:
        """Warn of a ``subset=`` that leaves out only sampled rows that lack a variable."""
        if self.design is None or len(self.present) == self.count:
            return self
        sampled = Sample.select(data, self.design, several_rows=True).rows
        left_out = Rows(data, np.setdiff1d(sampled, self.rows, assume_unique=True))
        lacking = [left_out.column(name, "formula").isna().to_numpy() for name in required]
        if not (len(left_out) and np.logical_or.reduce(lacking).all()):
            return self
        message = (
            f"subset= leaves out just the {counted(len(left_out), 'sampled row')} with missing "
            "values. If those are failed assays, this biases the estimates, risks most of all: use "
            "design.adjust_for_nonresponse(data, observed=...) instead."
        )
        return replace(self, notes=[*self.notes, warn(WeightWarning, message)])

    def _failed_assays(self, design: Design, subjects: Ints, columns: str) -> str:
        cells = design.selection.cells
        where = ""
        if cells is not None and len(cells) > 1:
            counts = cells.take(design.sample[subjects]).counts()
            shown = [f"{cells.labels[h]!r}: {counts[h]:,}" for h in np.flatnonzero(counts)[:12]]
            where = f" Counts by stratum ({', '.join(cells.names)}): {'; '.join(shown)}."
        padded = np.flatnonzero([str(id).startswith("0") for id in self.ids])
        hint = ""
        if len(subjects) > 1 and np.array_equal(np.intersect1d(padded, self.present), subjects):
            hint = (
                " These are just the ids with leading zeros, so first check that the merged file "
                "has not lost its zeros."
            )
        return (
            f"Values are missing for {counted(len(subjects), 'sampled subject')} "
            f"({some(self.ids[subjects])}): {columns}.{where}{hint} Leaving them out would bias the "
            "estimates. Use design.adjust_for_nonresponse(data, observed=...) or MultipleImputation."
        )

    @property
    def count(self) -> int:
        """The number of subjects that influence values are given for."""
        return len(self.ids)

    @cached_property
    def present(self) -> Ints:
        """The subjects that have rows."""
        return np.flatnonzero(np.bincount(self.subjects, minlength=self.count))

    @property
    def one_row_each(self) -> bool:
        """Whether no subject has several rows."""
        return len(self.present) == len(self.rows)

    @property
    def weights(self) -> Floats:
        """Each subject's weight; refuses a design under which weighting is not valid."""
        if self.design is None:
            return np.ones(self.count) if self.given_weights is None else self.given_weights
        self.design.require_weights()
        return self.design.sample_weights

    def require_trait(self, flags: Bools, what: str) -> None:
        """Refuse an outcome or a group, flagged by analysed row, that follows the design's draw."""
        if self.design is not None:
            flagged = np.bincount(self.subjects[flags], minlength=self.count) > 0
            self.design.unadjusted.require_trait(self.design.sample[flagged], what)

    def require_valid_weights(
        self, estimator: str, outcome: FollowUp | np.ndarray, covariates: Covariates | None = None
    ) -> None:
        """Apply ``require_reach``; the textbook ``"ipw"`` has only its outcome checked."""
        if estimator == "ipw":
            self._require_outcome(outcome)
        else:
            self.require_reach(outcome, covariates)

    def _require_outcome(self, outcome: FollowUp | np.ndarray) -> None:
        """Apply ``require_trait`` to the analysed rows' follow-up or response."""
        self.require_trait(
            outcome.event if isinstance(outcome, FollowUp) else outcome == 1, "The outcome"
        )

    def require_reach(
        self, outcome: FollowUp | np.ndarray | None = None, covariates: Covariates | None = None
    ) -> None:
        """Refuse a new weighted analysis that rests on subjects whom matching could not reach.

        ``outcome`` is the analysed rows' follow-up or response. ``covariates`` holds the terms
        and strata that the analysis conditions on.
        """
        if outcome is not None:
            self._require_outcome(outcome)
        design = self.design
        if design is None or design.reach is None or not len(design.reach.unreached):
            return
        if isinstance(outcome, np.ndarray):
            outcome = outcome == 1 if ((outcome == 0) | (outcome == 1)).all() else None
        design.require_reach(Analysis(design.sample[self.subjects], outcome, covariates))

    def by_subject(
        self, values: Floats, subjects: Ints | None = None, *, overwrite: bool = False
    ) -> Floats:
        """Add up n-by-q values, a row for each analysed row or each of ``subjects``, by subject."""
        subjects = self.subjects if subjects is None else subjects
        if len(subjects) == len(self.rows) == len(self.present) == self.count:
            places = np.full(self.count, -1)
            places[subjects] = np.arange(self.count)
            if places.min() >= 0:  # a reordering, which is faster fetched than scattered
                if not overwrite or values.size < _WORTH_SAVING:
                    return values.T.take(places, axis=-1).T
                for column in values.T:
                    column[:] = column.take(places)
                return values
        return group_sums(subjects, values, self.count)

    def subject_means(self, values: Floats) -> Floats:
        """Average a value of each row over each subject's rows."""
        if self.one_row_each:
            return values
        means = self.by_subject(values) / np.bincount(self.subjects)
        # What is left of deviations from the subject's mean is only rounding.
        return np.asarray(means * (means.std() > _ROUNDING * values.std()))

    def both_phases(self, influence: Floats) -> Floats:
        """Return M u, where u' M u is the design's variance, or the sandwich with no design."""
        return influence if self.design is None else self.design.both_phases(influence)

    def sandwich(self, influence: Floats) -> Floats:
        """Return M u, where u' M u is the plain sandwich, which takes the weights as known."""
        return influence if self.design is None else self.weights[:, None] ** 2 * influence

    def variance_operator(self, cov_type: str) -> Callable[[Floats], Floats]:
        """Return ``sandwich`` for ``"robust"``, and otherwise ``both_phases``."""
        return self.sandwich if cov_type == "robust" else self.both_phases

    def standard_error(self, influence: Floats) -> float:
        """Return the error over both phases, given one column of influence values by subject."""
        return float(np.sqrt(np.maximum(influence[:, 0] @ self.both_phases(influence)[:, 0], 0.0)))

    def replicate(self, rng: np.random.Generator) -> Replicate:
        """Draw a bootstrap replicate, with a weight for each subject."""
        if self.design is not None:
            return self.design.replicate(rng)
        multiplicity = draw_multiplicity(self.count, rng)
        return Replicate(multiplicity, multiplicity)

    def like_data(self, values: Floats, names: Any = None, rows: Ints | None = None) -> Any:
        """Index values of the analysed rows, or of some ``rows`` of those, like the user's frame."""
        every = np.full((len(self.index), *values.shape[1:]), np.nan)
        every[self.rows if rows is None else self.rows[rows]] = values
        if every.ndim == 1:
            return pd.Series(every, self.index, name=names)
        return pd.DataFrame(every, self.index, names)


def _refuse_group_ids(design: Design, given: Subjects) -> None:
    """Refuse ids that repeat where the design's do not, and that leave out some of its sample."""
    known = design.subjects
    if known.one_row_each and not given.one_row_each:
        lacking = design.is_sampled & ~known.ids.isin(given.ids)
        if lacking.any():
            raise ValueError(
                f"id has {counted(len(given), 'value')} in {counted(len(given.rows), 'row')}, and "
                f"lacks the design's sampled {known.describe(lacking)}."
                f"{retyped_ids(known.ids[lacking], given.ids)} {given.group_advice}"
            )


def _refuse_moved_events(design: Design, outcome: np.ndarray, numbers: Ints) -> None:
    """Refuse rows that have as many events as the design has cases among them, in other places."""
    if outcome.dtype.kind not in "biuf":
        return
    drawn_on = [design.selection.is_case] + [
        groups.codes == 1
        for kind, groups in design.cohort.recorded.values()
        if kind == "labels" and groups.labels == [0, 1]
    ]
    known = [own for own in drawn_on if own is not None]
    if not known:
        return
    size, events = len(design.subjects), outcome == 1
    listed = np.bincount(numbers, minlength=size) > 0
    alike = [own & listed for own in known if own[listed].sum() == events.sum()]
    moved = [own != (np.bincount(numbers[events], minlength=size) > 0) for own in alike]
    if moved and all(own.any() for own in moved):
        raise ValueError(
            "The rows no longer line up with the design: its events have moved for "
            f"{design.subjects.describe(moved[0])}, as after sorting or merging. Give id= both "
            "to the design and here."
        )


def check_design(design: object) -> None:
    """Refuse anything but a design or None."""
    if design is not None and not isinstance(design, Design):
        raise TypeError(f"design must be a twophase design or None; got {type(design).__name__}.")


def allows_several_rows(design: Design | None, id: object) -> bool:
    """Say whether a subject's repeated rows are meant, and are not the work of a bad merge."""
    return not design.subjects.one_row_each if isinstance(design, Design) else id is not None
