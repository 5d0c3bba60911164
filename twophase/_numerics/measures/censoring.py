"""Masses of known outcomes where censoring follows a Cox model.

A row with relative hazard c of censoring, observed since s, counts exp(c (L(t) - L(s))) times at t,
L being the baseline cumulative hazard. With delayed entry, the product-limit estimate is then taken
of rows that count so.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._numerics.intervals import Intervals
from twophase._numerics.measures.hazard_influence import HazardInfluence
from twophase._numerics.measures.status import ProductLimit, Status, Window
from twophase._numerics.partial_likelihood import PartialLikelihoodAt

_LARGEST_HAZARD = 500.0  # its exponential must be finite


class CensoringModel:
    """A Cox model of censoring, fitted to rows with these entry and exit times."""

    def __init__(self, at: PartialLikelihoodAt, entry: Floats | None, exit: Floats) -> None:
        self.at, self.chain = at, HazardInfluence(at)
        self.entry, self.exit = np.full(len(exit), -1.0) if entry is None else entry, exit
        self.times = at.sets.slots.times
        self.cumulative = np.append(0.0, np.cumsum(at.sets.sum_events(at.jumps)))
        self.relative = np.empty(len(exit))
        self.relative[at.sets.order] = at.relative_risk

    def status(self, window: Window, weights: Floats) -> Status:
        """Return the masses of the outcomes that are known in a period."""
        delayed = (self.entry > max(window.start, 0.0)).any()
        return (_Truncated if delayed else _Censored)(self, window, weights)

    def influence(self, on_log_relative: Floats, *uses: tuple[Ints, Floats]) -> Floats:
        """Return derivatives in the weights, given those in some places of ``cumulative``."""
        on_cumulative = np.sum([group_sums(*use, len(self.cumulative)) for use in uses], axis=0)
        on_jumps = np.cumsum(on_cumulative[:0:-1])[::-1]
        (event_part,), (risk_part,) = self.chain.parts(on_log_relative, on_jumps)
        risk_part[self.at.sets.events] += event_part
        influence = np.empty(len(risk_part))
        influence[self.at.sets.order] = risk_part
        return influence


class _Exposure:
    """Each known row's cumulative hazard of censoring, from the place ``since`` to ``until``."""

    def __init__(self, model: CensoringModel, window: Window) -> None:
        self.model = model
        # At a tie, events come before censoring.
        end = np.searchsorted(
            model.times, window.stop, "left" if window.ends_follow_up else "right"
        )
        self.places = np.append(np.searchsorted(model.times, window.times), end)
        self.since = np.searchsorted(model.times, np.maximum(model.entry, window.start), "right")
        self.known: Bools = window.slot <= len(window.times)
        self.until = np.where(self.known, np.append(self.places, 0)[window.slot], self.since)
        self.hazard = model.relative * (model.cumulative[self.until] - model.cumulative[self.since])

    def uses(self, on_hazard: Floats) -> tuple[tuple[Ints, Floats], ...]:
        scaled = on_hazard * self.model.relative
        return (self.until, scaled), (self.since, -scaled)


class _Censored(Status):
    def __init__(self, model: CensoringModel, window: Window, weights: Floats) -> None:
        self.model, self.exposure = model, _Exposure(model, window)
        present = model.exit > window.start
        self.share = present / (weights @ present)
        unit = np.exp(self.exposure.hazard) * self.exposure.known * self.share
        super().__init__(window.is_case, weights, unit)

    def through_unit(self, on_log_unit: Floats) -> Floats:
        exposure = self.exposure
        fitted = self.model.influence(on_log_unit * exposure.hazard, *exposure.uses(on_log_unit))
        return fitted - on_log_unit.sum() * self.share


class _GrowingCover:
    """Risk sets in which row i counts ``scale[i] * exp(rate[i] * level[k])`` times at slot k.

    The exponential's series separates rows from slots, and all its terms are positive.
    """

    def __init__(self, cover: Intervals, scale: Floats, rate: Floats, level: Floats) -> None:
        top = level[-1] or 1.0
        self.cover, self.scale, self.rate, self.level = cover, scale, rate * top, level / top
        largest = self.rate.max()
        if largest > _LARGEST_HAZARD:
            raise ValueError(
                "The censoring model gives some subjects no chance of staying under observation. "
                "Use a smaller censoring model, or an earlier time."
            )
        self.terms = int(largest + 8 * np.sqrt(largest)) + 15

    def _series(self) -> Iterator[tuple[Floats, Floats]]:
        of_rows, of_slots = self.scale, np.ones(len(self.level))
        for power in range(1, self.terms + 1):
            yield of_rows, of_slots
            of_rows, of_slots = of_rows * self.rate / power, of_slots * self.level

    def totals(self, values: Floats) -> Floats:
        total = np.zeros(len(self.level))
        for of_rows, of_slots in self._series():
            total += of_slots * self.cover.totals(values * of_rows)
        return total

    def integrals(self, values: Floats) -> Floats:
        total = np.zeros(len(self.rate))
        for of_rows, of_slots in self._series():
            total += of_rows * self.cover.integrals(values * of_slots)
        return total


class _Truncated(ProductLimit):
    def __init__(self, model: CensoringModel, window: Window, weights: Floats) -> None:
        self.model, self.exposure = model, _Exposure(model, window)
        self.level = model.cumulative[self.exposure.places]
        self.initial = model.cumulative[self.exposure.since]
        scale = np.exp(-model.relative * self.initial)
        cover = _GrowingCover(window.cover, scale, model.relative, self.level)
        super().__init__(window, weights, cover, np.exp(self.exposure.hazard))

    def through_unit(self, on_log_unit: Floats) -> Floats:
        exposure, rates = self.exposure, self.weights * self.model.relative
        on_events, on_totals = self.through_counts(on_log_unit)
        in_risk_sets = self.cover.integrals(on_totals)
        on_hazard = on_log_unit + on_events * self.weights
        growth = self.cover.integrals(on_totals * self.level) - self.initial * in_risk_sets
        fitted = self.model.influence(
            on_hazard * exposure.hazard + rates * growth,
            *exposure.uses(on_hazard),
            (exposure.since, -rates * in_risk_sets),
            (exposure.places, on_totals * self.cover.totals(rates)),
        )
        return on_events + in_risk_sets + fitted
