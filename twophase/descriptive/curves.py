"""Design-weighted Kaplan-Meier and cumulative incidence curves."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri

from twophase._inputs.columns import Column, Columns, as_groups, as_indicator, as_list, cross
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.rows import Rows
from twophase._inputs.times import FollowUp, requested_times, rounding_margin
from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._numerics.incidence import Incidence
from twophase._storage.stored import Stored
from twophase._support.messages import check_alpha, counted, refuse_unused, some
from twophase._support.parallel import Seed
from twophase._support.plotting import draw_band, get_axes
from twophase._support.report import Contents, Report
from twophase._support.warnings import ExtrapolationWarning, warn
from twophase.designs.base import Design
from twophase.designs.sample import Sample
from twophase.models.survival.baseline import risk_limits

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_GROUPS = 1_000
MAX_WORK = 20_000_000_000  # estimates times subjects
_CHUNK_CELLS = 2**17
_PLOTTED_TIMES = 200
_BAND_TIMES = 100
_BAND_DRAWS = 10_000
_BAND_TRIM = 0.05  # the share of the events, at each end, where a band would be too wide or wrong


def kaplan_meier(
    data: pd.DataFrame,
    time: Column,
    event: Column,
    *,
    entry: Column | None = None,
    by: Columns | None = None,
    design: Design | None = None,
    start: float | None = None,
    id: Column | None = None,
    subset: Column | None = None,
) -> SurvivalCurves:
    """Estimate the cohort's survival curve, by group, from the measured subjects.

    Parameters
    ----------
    data : DataFrame
        The cohort, or its sampled rows.
    time, event, entry : str or Series
        The follow-up. A row is at risk at t when ``entry < t <= time``.
    by : str, Series or list of them, optional
        The groups, which need be known only for the sampled subjects.
    design : design, optional
        How the measured subjects were chosen. None means that everyone was measured.
    start : float, optional
        Estimate the curve for those who are event-free at this time. With delayed entry it avoids
        the early times at which few are at risk.
    id : str or Series, optional
        The subject of each row, where subjects have several. The default is the design's.
    subset : str or Series, optional
        An indicator of the rows to analyse. The variance still follows the whole design.
    """
    return SurvivalCurves(data, time, event, None, entry, by, design, start, id, subset)


def cumulative_incidence(
    data: pd.DataFrame,
    time: Column,
    event: Column,
    competing: Columns | None = None,
    *,
    entry: Column | None = None,
    by: Columns | None = None,
    design: Design | None = None,
    start: float | None = None,
    id: Column | None = None,
    subset: Column | None = None,
) -> SurvivalCurves:
    """Estimate the risk of an event over time (Aalen-Johansen), where others can prevent it.

    ``competing`` is an indicator, or a list of them, of the other events that end follow-up. The
    remaining arguments are those of ``kaplan_meier``.
    """
    return SurvivalCurves(
        data, time, event, as_list(competing), entry, by, design, start, id, subset
    )


class SurvivalCurves(Stored, tag="survival curves"):
    """What ``kaplan_meier`` and ``cumulative_incidence`` return: a step function for each group.

    Attributes
    ----------
    name : {"survival", "risk"}
        The column of the estimates.
    notes : list of str
    """

    def __init__(
        self,
        data: pd.DataFrame,
        time: Column,
        event: Column,
        competing: list[Column] | None,
        entry: Column | None,
        by: Columns | None,
        design: Design | None,
        start: float | None,
        id: Column | None,
        subset: Column | None,
    ) -> None:
        sample = Sample.select(data, design, id=id, subset=subset, several_rows=entry is not None)
        roles = {"time": [time], "event": [event], "entry": as_list(entry)}
        roles |= {"competing": competing or [], "by": as_list(by)}
        sample, columns = _complete_columns(data, sample, roles)
        follow_up = FollowUp.read(*columns["entry"] or [None], *columns["time"], *columns["event"])
        others = _read_competing(columns["competing"], follow_up.event)
        if not sample.one_row_each:
            follow_up.refuse_overlap(sample.subjects, sample.ids)
            _refuse_repeated_events(sample, follow_up.event | others)
        groups = cross([as_groups(column) for column in columns["by"]], len(sample.rows))
        if len(groups) > MAX_GROUPS:
            raise ValueError(
                f"by= has {len(groups):,} groups; the limit is {MAX_GROUPS:,}. Group a continuous "
                "variable first."
            )
        sample.require_reach(follow_up, Covariates(np.zeros((len(sample.rows), 0)), strata=groups))
        self.name = "survival" if competing is None else "risk"
        self.sample, self.follow_up, self.competing, self.groups = sample, follow_up, others, groups
        if start is not None and np.ndim(start):
            raise TypeError("start must be one time, the same for everyone.")
        self.start = float(requested_times(start or 0.0, "start")[0])
        self.notes = [*(design.notes if design else ()), *sample.notes]
        self._report_empty_risk_sets()

    def __repr__(self) -> str:
        return f"<SurvivalCurves: {self.name}, {counted(len(self.groups), 'group')}>"

    def _margin(self, times: Any) -> Floats:
        return rounding_margin(times, float(self.follow_up.exit.mean()))

    @cached_property
    def _curves(self) -> list[tuple[Ints, Incidence]]:
        """Each group's rows, in the order that its curve has them, and the curve."""
        follow_up, weights = self.follow_up, self.sample.weights[self.sample.subjects]
        counts = (follow_up.exit > self.start + self._margin(self.start)) | (self.start == 0)
        order = np.argsort(self.groups.codes, kind="stable")
        curves = []
        for rows in np.split(order, np.cumsum(self.groups.counts())[:-1]):
            own, competing = follow_up.take(rows), (self.competing & counts)[rows]
            curve = Incidence(
                own.entry, own.exit, own.event & counts[rows], competing, weights[rows]
            )
            curves.append((rows[curve.sets.order], curve))
        return curves

    def _beginning(self, rows: Ints | slice) -> float:
        """Return the time from which a curve runs: ``start``, or the first entry if that is later."""
        entry = self.follow_up.entry
        return self.start if entry is None else max(self.start, float(entry[rows].min()))

    def _report_empty_risk_sets(self) -> None:
        """With delayed entry, one early event can end a curve that later entrants contradict."""
        cut_short = np.array([(curve.staying[:-1] == 0).any() for _, curve in self._curves])
        if cut_short.any():
            where = f" for {self.groups.describe(cut_short)}" if self.groups.names else ""
            message = (
                f"Everyone at risk{where} had an event before others entered, so the curve ends "
                "there. Give start=, a time by which more have entered."
            )
            self.notes.append(warn(ExtrapolationWarning, message))

    def _influence(self, group: int, counts: Ints) -> Floats:
        rows, curve = self._curves[group]
        return group_sums(self.sample.subjects[rows], curve.influence(counts).T, self.sample.count)

    @cached_property
    def _rows_are_independent(self) -> bool:
        return self.sample.design is None and self.sample.one_row_each

    def _errors(self, group: int, counts: Ints) -> Floats:
        if self._rows_are_independent:
            return np.sqrt(np.maximum(self._curves[group][1].sums_of_squares()[counts], 0.0))
        distinct, which = np.unique(counts, return_inverse=True)
        variance = np.empty(len(distinct))
        step = max(1, _CHUNK_CELLS // len(self.sample.rows))
        for first in range(0, len(distinct), step):
            influence = self._influence(group, distinct[first : first + step])
            applied = self.sample.both_phases(influence)
            variance[first : first + step] = np.einsum("ij,ij->j", influence, applied)
        return np.sqrt(np.maximum(variance, 0.0))[which]

    def _band(self, group: int, alpha: float, rng: np.random.Generator) -> tuple[float, int, int]:
        """Return the critical value of an equal-precision band, and the counts that it spans."""
        curve = self._curves[group][1]
        steps = curve.sets.event_slots[curve.of_interest] + 1
        steps = steps[(curve.risk[steps] < 1) & (curve.survival[steps - 1] > 0)]
        if not len(steps):
            return np.nan, 0, 0
        shares = np.linspace(_BAND_TRIM, 1 - _BAND_TRIM, _BAND_TIMES)
        counts = np.unique(steps[(shares * len(steps)).astype(np.intp)])
        influence = self._influence(group, counts)
        covariance = influence.T @ self.sample.both_phases(influence)
        scale = np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
        variances, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
        root = (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T
        paths = rng.standard_normal((_BAND_DRAWS, len(counts))) @ root
        return float(np.quantile(np.abs(paths).max(axis=1), 1 - alpha)), counts[0], counts[-1]

    def _table(
        self, group: int, times: Floats, alpha: float, rng: np.random.Generator | None
    ) -> dict[str, Floats]:
        rows, curve = self._curves[group]
        follow_up, margin = self.follow_up.take(rows), self._margin(times)
        counts = np.searchsorted(curve.times, times + margin, side="right")
        risk = curve.risk[counts]
        se = np.where(risk < 1, self._errors(group, counts), np.nan)
        critical: Any = ndtri(1 - alpha / 2)
        if rng is not None:
            value, first, last = self._band(group, alpha, rng)
            critical = np.where((counts >= first) & (counts <= last), value, np.nan)
        lower, upper = risk_limits(risk, se, critical)
        if self.name == "survival":
            risk, lower, upper = 1 - risk, 1 - upper, 1 - lower
        # After the last exit a curve is known only if nobody was left.
        unknown = (times - margin > follow_up.exit[-1]) & (curve.survival[-1] > 0)
        unknown |= (times + margin < self._beginning(rows)) | (follow_up.exit[-1] < self.start)
        estimates = {self.name: risk, "se": se, "lower": lower, "upper": upper}
        weights = self.sample.weights[self.sample.subjects[rows]]
        at_risk = _weight_from(follow_up.exit, weights, times - margin)
        if follow_up.entry is not None:
            at_risk -= _weight_from(follow_up.entry, weights, times - margin)
        table = {name: np.where(unknown, np.nan, values) for name, values in estimates.items()}
        return {"time": times, **table, "at_risk": at_risk.round(8)}

    def _tables(
        self, times: list[Floats], alpha: float, simultaneous: bool, rng: Seed
    ) -> list[dict[str, Floats]]:
        steps = (len(curve.times) + 1 for _, curve in self._curves)
        work = sum(map(min, map(len, times), steps)) * self.sample.count
        if work > MAX_WORK and not self._rows_are_independent:
            raise ValueError(
                f"These errors take {work:,} terms; the limit is {MAX_WORK:,}. Ask for fewer times."
            )
        if not simultaneous:
            refuse_unused("simultaneous=True", rng=rng)
        generator = np.random.default_rng(rng) if simultaneous else None
        return [self._table(g, own, check_alpha(alpha), generator) for g, own in enumerate(times)]

    def to_frame(
        self,
        times: ArrayLike | None = None,
        *,
        alpha: float = 0.05,
        simultaneous: bool = False,
        rng: Seed = None,
    ) -> pd.DataFrame:
        """Return the curves with design-based errors, indexed by group.

        Parameters
        ----------
        times : float or list of float, optional
            The default is every time at which the group's curve steps.
        alpha : float
            The limits are at level ``1 - alpha``, and are formed on log(-log(1 - risk)).
        simultaneous : bool
            Give limits that hold at all times at once, from the 5th to the 95th percentile of the
            group's event times. They are NaN outside that range.
        rng : int or Generator, optional
            For the simulation of a simultaneous band's critical value.

        Returns
        -------
        DataFrame
            ``time``, ``survival`` or ``risk``, ``se``, ``lower``, ``upper``, and the cohort's
            estimated number ``at_risk``. Estimates are NaN outside a group's follow-up. Once
            everyone has had the event, the error and the limits are NaN.
        """
        wanted = [
            curve.times[curve.own > 0] if times is None else requested_times(times)
            for _, curve in self._curves
        ]
        tables = self._tables(wanted, alpha, simultaneous, rng)
        columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        if not self.groups.names:
            return pd.DataFrame(columns)
        return pd.DataFrame(columns, self.groups.to_index().repeat([len(own) for own in wanted]))

    def summary(self, times: ArrayLike | None = None, *, alpha: float = 0.05) -> Report:
        """Return the counts, and the estimates at ``times``: by default the events' quartiles."""
        follow_up, sample = self.follow_up, self.sample
        if times is None:
            ends = follow_up.exit[follow_up.event & (follow_up.exit >= self.start)]
            ends = ends if len(ends) else follow_up.exit
            times = np.unique(np.quantile(ends, [0.25, 0.5, 0.75], method="lower"))
        facts: dict[str, Any] = {
            "Design": sample.design.description if sample.design else "none (full cohort)",
            "Subjects analysed": len(sample.present),
            "Events": follow_up.event.sum(),
        }
        if self.name == "risk":
            facts["Competing events"] = self.competing.sum()
        if beginning := self._beginning(slice(None)):
            facts["Event-free at"] = f"{beginning:g}"
        table = self.to_frame(times, alpha=alpha).set_index("time", append=bool(self.groups.names))
        title = "Kaplan-Meier survival" if self.name == "survival" else "Cumulative incidence"
        return Report(Contents(title, facts, [table], self.notes))

    def plot(
        self,
        ax: Axes | None = None,
        *,
        alpha: float = 0.05,
        simultaneous: bool = False,
        rng: Seed = None,
    ) -> Axes:
        """Draw each group's curve with its band. See ``to_frame`` for the arguments."""
        times = []
        for rows, curve in self._curves:
            steps = curve.times[curve.own > 0]
            chosen = np.linspace(0, len(steps) - 1, min(len(steps), _PLOTTED_TIMES)).round()
            ends = [self._beginning(rows), self.follow_up.exit[rows[-1]]]
            times.append(np.unique(np.append(steps[chosen.astype(np.intp)], ends)))
        ax = get_axes(ax)
        tables = self._tables(times, alpha, simultaneous, rng)
        for label, table in zip(self.groups.labels, tables, strict=True):
            values = zip(
                self.groups.names, label if len(self.groups.names) > 1 else [label], strict=False
            )
            text = ", ".join(f"{name} = {value}" for name, value in values)
            limits = table["lower"], table["upper"]
            draw_band(ax, table["time"], table[self.name], *limits, label=text)
        ax.set(
            xlabel="Time", ylabel="Survival" if self.name == "survival" else "Cumulative incidence"
        )
        ax.margins(x=0)
        if self.groups.names:
            ax.legend(frameon=False)
        return ax


def _weight_from(times: Floats, weights: Floats, thresholds: Floats) -> Floats:
    """Add up the weights of the rows whose time is at or after each threshold."""
    order = np.argsort(times)
    return np.append(np.cumsum(weights[order][::-1])[::-1], 0.0)[
        np.searchsorted(times[order], thresholds)
    ]


def _complete_columns(
    data: pd.DataFrame, sample: Sample, roles: dict[str, list[Column]]
) -> tuple[Sample, dict[str, list[pd.Series]]]:
    rows = Rows(data, sample.rows)
    columns = {role: [rows.column(spec, role) for spec in specs] for role, specs in roles.items()}
    flags = {str(c.name): c.isna().to_numpy() for own in columns.values() for c in own}
    flags |= {str(c.name): as_groups(c, allow_missing=True).codes < 0 for c in columns["by"]}
    sample, kept = sample.complete({name: own for name, own in flags.items() if own.any()})
    if kept.all():
        return sample, columns
    return sample, {role: [column[kept] for column in own] for role, own in columns.items()}


def _read_competing(columns: list[pd.Series], event: Bools) -> Bools:
    others = np.zeros(len(event), dtype=bool)
    for column in columns:
        others |= as_indicator(column)
        if (both := others & event).any():
            raise ValueError(
                f"{column.name!r} and the event both hold in {counted(both.sum(), 'row')} "
                f"({some(column.index[both])}). Mark only the event that came first."
            )
    return others


def _refuse_repeated_events(sample: Sample, event: Bools) -> None:
    repeated = np.bincount(sample.subjects[event], minlength=sample.count) > 1
    if repeated.any():
        raise ValueError(
            f"{counted(repeated.sum(), 'subject')} ({some(sample.ids[repeated])}) have several "
            "events, and a curve is of the time to the first. End follow-up there."
        )
