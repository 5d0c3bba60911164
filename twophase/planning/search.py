"""The reverse question: the budget at which each pair of a design and an estimator has a given power."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from twophase.planning.trial import FULL_COHORT, Figures, Pair, Trial

_ROUNDS = 8
_CLOSE_ENOUGH = 0.005  # in power
_SCOUTING_REPLICATES = 10


@dataclass
class _Search:
    """One pair's search. Phase-two variance is about a power of 1 / assays - 1 / cohort size."""

    smallest: int
    size: int
    too_few: int = 0
    best: Figures | None = None
    last: Figures | None = None
    points: list[tuple[float, float]] = field(default_factory=list)

    def record(self, figures: Figures, power: float) -> bool:
        """Take a full run's figures, and say whether the search is over."""
        self.last, excess = figures, figures.power[0] - power
        if excess >= -_CLOSE_ENOUGH:
            self.best = figures
        else:
            self.too_few = figures.budget
        enough = self.size + 1 if self.best is None else self.best.budget
        closed = enough - max(self.too_few, self.smallest - 1) <= (
            1 if self.best is None else max(1, 0.01 * enough)
        )
        return abs(excess) <= _CLOSE_ENOUGH or closed

    def propose(self, budget: int, phase_two: float, wanted: float) -> int:
        """Return the next budget, given the phase-two variance at the last and the one wanted."""
        low = max(self.too_few + 1, self.smallest)
        high = self.size if self.best is None else self.best.budget - 1
        proposal = np.nan
        if phase_two > 0 and budget < self.size:
            self.points.append((np.log(1 / budget - 1 / self.size), np.log(phase_two)))
            (x0, y0), (x, y) = self.points[-2:][0], self.points[-1]
            slope = np.clip((y - y0) / (x - x0), 0.5, 4.0) if abs(x - x0) > 0.05 else 1.0
            proposal = 1 / (np.exp(x + (np.log(wanted) - y) / slope) + 1 / self.size)
        bracketed = self.too_few and self.best is not None
        if np.isnan(proposal) or (bracketed and not low <= proposal <= high):
            proposal = (low * high) ** 0.5
        return int(np.clip(round(proposal), low, high))


def find_budgets(
    trial: Trial, smallest: dict[Pair, int], full_se: float, power: float, replicates: int
) -> dict[Pair, Figures]:
    """Return each pair's figures at the smallest budget found to give the power, or at its last."""
    size = len(trial.markers.model.subjects)
    target = trial.standard_error_for(power) ** 2
    wanted = max(target - full_se**2, 1e-3 * target)
    searches = {pair: _Search(fewest, size) for pair, fewest in smallest.items()}
    start = round(size * full_se**2 / target / 2)  # half of what a random sample would need
    budgets = {pair: min(max(start, fewest), size) for pair, fewest in smallest.items()}
    for round_ in range(_ROUNDS + 1):
        scouting = round_ == 0
        found = trial.run(
            budgets, min(replicates, _SCOUTING_REPLICATES) if scouting else replicates
        )
        del found[FULL_COHORT]
        budgets = {}
        for pair, figures in found.items():
            if scouting or not searches[pair].record(figures, power):
                own = figures.power[0]
                # Near the target, steer by the power itself, which counts the failures too.
                se = trial.standard_error_for(own) if 0.2 < own < 0.99 else figures.se[0]
                budgets[pair] = searches[pair].propose(figures.budget, se**2 - full_se**2, wanted)
        if not budgets:
            break
    return {
        pair: search.best or _unreached(pair, search, power) for pair, search in searches.items()
    }


def _unreached(pair: Pair, search: _Search, power: float) -> Figures:
    assert search.last is not None
    note = f"{str(pair)!r} did not reach a power of {power:g} with up to {search.too_few:,} assays."
    return replace(search.last, assays=np.nan, notes=[*search.last.notes, note])
