"""The outcomes and weights that predictions are judged against."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.times import FollowUp, requested_times, rounding_margin
from twophase._numerics.arrays import Bools, Floats, group_representatives
from twophase._numerics.degrees import column_degrees
from twophase._numerics.measures.censoring import CensoringModel
from twophase._numerics.measures.linearized import Linearized
from twophase._numerics.measures.status import ProductLimit, Status, Window, Windows
from twophase._storage.stored import Stored
from twophase._support.messages import check_choice, counted, some
from twophase._support.warnings import WeightWarning, warn
from twophase.designs.sample import Sample
from twophase.evaluation.results import Measure, MeasureHeading, Scale
from twophase.models.base import CollinearError
from twophase.models.cox.model import CoxPH

_HEAVY_SHARE, _HEAVY_RATIO = 0.25, 10.0  # one case's share of the risk, and its ratio to the mean


@dataclass(frozen=True, eq=False)
class EvaluatedStudy(Stored, tag="evaluated study"):
    """The analysed rows' outcomes.

    Attributes
    ----------
    event : whether each row is a case, or ends in an event.
    follow_up : None for a binary outcome.
    start : the time from which risks run; None for the beginning of follow-up.
    censoring : the formula of a Cox model of censoring, and its covariates.
    replicate : each subject's weight in a bootstrap replicate, in place of the design's.
    overlap : the factor by which cross-validation widens the errors of measures of a score.
    corrected : whether intervals and regressions have the weighted fit's small-sample corrections.
    """

    sample: Sample
    outcome: str
    event: Bools
    follow_up: FollowUp | None = None
    start: float | None = None
    censoring: tuple[str, Floats] | None = None
    replicate: Floats | None = None
    overlap: float = 1.0
    notes: list[str] = field(default_factory=list)
    corrected: bool = False

    @cached_property
    def weights(self) -> Floats:
        """Each row's weight."""
        by_subject = self.sample.weights if self.replicate is None else self.replicate
        return by_subject[self.sample.subjects]

    def reweighted(self, weights: Floats) -> EvaluatedStudy:
        """Return the study with other weights by subject."""
        return replace(self, replicate=weights, notes=[])

    @property
    def times(self) -> FollowUp:
        """The rows' entry and exit times."""
        assert self.follow_up is not None
        return self.follow_up

    @cached_property
    def origin(self) -> float:
        """The time from which risks run: ``start``, but not before anyone has entered."""
        entry = self.times.entry
        return max(self.snap(self.start or 0.0), 0.0 if entry is None else float(entry.min()))

    @property
    def opening(self) -> float:
        """The time after which events count; negative where one at time 0 does."""
        return self.origin or -1.0

    @cached_property
    def at_origin(self) -> Bools | None:
        """The rows of the subjects at risk at ``origin``, or None if some subjects enter later."""
        if self.follow_up is None:
            return np.ones(len(self.event), dtype=bool)
        entry, present = self.times.entry, self.times.exit > self.opening
        if entry is None:
            return present
        subjects, rows = self.sample.subjects, present & (entry <= self.origin)
        return rows if np.isin(subjects[present], subjects[rows]).all() else None

    def snap(self, time: float) -> float:
        """Return the exit time that equals a time up to rounding, or else the time."""
        exit = self.times.exit
        nearest = exit[np.abs(exit - time).argmin()]
        same = abs(nearest - time) <= rounding_margin(np.array(time), float(exit.mean()))
        return float(nearest) if same else time

    def read_times(self, times: Any, name: str) -> list[float | None]:
        """Read the times at which risks are judged; ``[None]`` for a binary outcome."""
        if self.follow_up is None:
            if times is not None:
                raise ValueError(f"{name}= is for survival outcomes; {self.outcome} is binary.")
            return [None]
        if times is None or not np.size(times):
            raise ValueError(f"Give {name}=, the time by which the event is predicted.")
        wanted = requested_times(times, name).tolist()
        if len(set(wanted)) < len(wanted):
            raise ValueError(f"{name} repeats a time.")
        if self.snap(min(wanted)) <= self.opening:
            raise ValueError(
                f"{name} must be after {self.origin:g}, the time from which risks run; got "
                f"{min(wanted):g}. Give the end of the period on the time scale, not its length."
            )
        last = self.times.exit.max()
        if self.snap(max(wanted)) > last:
            raise ValueError(
                f"{name} is {max(wanted):g}, but follow-up ends at {last:g}. Choose an earlier "
                "time, in the units of the data."
            )
        return wanted

    def read_time(self, time: Any, name: str = "at") -> float | None:
        """Read one time, as ``read_times`` does."""
        first, *others = self.read_times(time, name)
        if others:
            raise ValueError(f"{name} must be one time; got {len(others) + 1}.")
        return first

    def events_by(self, time: float | None) -> Bools:
        """Flag the events after ``origin`` and up to a time, or to the end of follow-up."""
        if self.follow_up is None:
            return self.event
        exit = self.times.exit
        counts = self.event & (exit > self.opening)
        return counts if time is None else counts & (exit <= self.snap(time))

    def require_cases(self, time: float | None) -> None:
        """Refuse a period with no events."""
        if not (self.weights @ self.events_by(time)) > 0:
            when = "in the rows analysed" if time is None else f"by {time:g}; choose a later time"
            raise ValueError(f"{self.outcome} has no events {when}.")

    def window(self, time: float) -> Window:
        """Place the rows in the period from ``origin`` to a time."""
        return self._windows.until(self.snap(time))

    @cached_property
    def _windows(self) -> Windows:
        return Windows(self.times.entry, self.times.exit, self.event, self.opening)

    def status(self, time: float | None) -> Status:
        """Return what is known of each row's outcome at a time, and how much the row counts for."""
        if time is None:
            return Status(self.event, self.weights)
        window, model = self.window(time), self._censoring_model
        status = (
            ProductLimit(window, self.weights)
            if model is None
            else model.status(window, self.weights)
        )
        self.check_risk_sets(status, len(window.times))
        if not status.mass @ ~status.is_case > 0:
            raise ValueError(
                f"Nobody is under observation and event-free at {time:g}. Choose another time."
            )
        return status

    def check_risk_sets(self, status: Status, needed: int) -> None:
        """Refuse, or warn of, early risk sets so small that the first ``needed`` slots mislead."""
        if not isinstance(status, ProductLimit) or self.at_origin is not None:
            return
        times, advice = status.window.times, "Give start=, a time by which more have entered."
        if (status.exhausted < needed).any():
            raise ValueError(
                f"Everyone at risk at {times[status.exhausted[0]]:g} has an event then, so those "
                f"who enter later cannot be weighted. {advice}"
            )
        masses = status.mass[status.is_case]
        heavy = max(_HEAVY_SHARE * masses.sum(), _HEAVY_RATIO * masses.sum() / max(len(masses), 1))
        if self.replicate is None and masses.max(initial=0) > heavy:
            message = (
                f"The event at {self.times.exit[status.is_case][masses.argmax()]:g} stands for a "
                f"large share of all events, because few were at risk then. {advice}"
            )
            if message not in self.notes:
                self.notes.append(warn(WeightWarning, message))

    @cached_property
    def _censoring_model(self) -> CensoringModel | None:
        rows = self.times
        if self.censoring is None or rows.event.all():
            return None
        text, exog = self.censoring
        censored = replace(rows, event=~rows.event)
        model = CoxPH.of_sample(Sample.of_weights(self.weights), censored, Covariates(exog))
        try:
            solution = model.solve()
        except CollinearError:
            raise ValueError(
                f"censoring={text!r} has a constant or collinear term; remove it."
            ) from None
        if not solution.converged:
            raise ValueError(f"The model censoring={text!r} did not converge; use a smaller one.")
        return CensoringModel(solution.maximum, rows.entry, rows.exit)

    def require_one_prediction(self, values: Floats, name: str) -> None:
        """Refuse rows that do not give each subject one prediction of one event."""
        sample = self.sample
        if sample.one_row_each:
            return
        subjects = sample.subjects
        first = group_representatives(subjects, sample.count)[subjects]
        varies = np.unique(subjects[~np.isclose(values, values[first], rtol=1e-12, atol=0)])
        latest = np.zeros(sample.count)
        np.maximum.at(latest, subjects, self.times.exit)
        goes_on = np.unique(subjects[self.event & (self.times.exit < latest[subjects])])
        for who, problem in ((varies, f"{name} changes"), (goes_on, "Follow-up outlasts an event")):
            if len(who):
                raise ValueError(
                    f"{problem} for {counted(len(who), 'subject')} ({some(sample.ids[who])}). A "
                    "measure at a fixed time needs one prediction of a first event for each subject. "
                    "Harrell's concordance and the calibration slope are valid here."
                )

    @cached_property
    def _facts(self) -> dict[str, Any]:
        design = self.sample.design
        facts: dict[str, Any] = {"Outcome": self.outcome, "Design": "none (full cohort)"}
        if design is not None:
            facts |= {"Design": design.description, "Cohort": design.cohort_size}
        facts |= {"Subjects analysed": len(self.sample.present), "Events": int(self.event.sum())}
        if self.follow_up is not None and self.origin:
            earliest = "" if self.start is not None else " (the earliest entry)"
            facts["Measured from"] = f"{self.origin:g}{earliest}"
        if self.censoring is not None:
            facts["Censoring"] = f"Cox model, {self.censoring[0]}"
        return facts

    def heading(self, facts: dict[str, Any] | None = None, *notes: str) -> MeasureHeading:
        """Return the facts and notes of a summary, followed by further ones."""
        design = self.sample.design
        every = [*(design.notes if design else ()), *self.sample.notes, *self.notes, *notes]
        return MeasureHeading(self._facts | (facts or {}), list(dict.fromkeys(every)))

    def measure(self, name: str, estimate: Linearized, scale: Scale = "linear") -> Measure:
        """Give an estimate the design's standard error."""
        sample = self.sample
        influence = sample.by_subject(estimate.influence[:, None])
        value, error = float(estimate.value), sample.standard_error(influence)
        df = column_degrees(influence * sample.weights[:, None])[0] if self.corrected else np.inf
        return Measure(
            name, value, error, scale, influence[:, 0], sample.design, self.heading(), float(df)
        )

    def under(self, estimator: str) -> EvaluatedStudy:
        """Return the study as ``estimator="weighted"`` or ``"ipw"`` would analyse it."""
        check_choice("estimator", estimator, ("weighted", "ipw"))
        return replace(self, corrected=estimator == "weighted" and self.sample.design is not None)

    def score_measure(self, name: str, estimate: Linearized, scale: Scale = "logit") -> Measure:
        """Do the same for a measure of how well a score tells subjects apart."""
        return self.measure(
            name, Linearized(estimate.value, estimate.influence * self.overlap), scale
        )
