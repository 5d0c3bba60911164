"""Forward selection by score tests."""

from __future__ import annotations

import numpy as np

from twophase._numerics.arrays import Floats


def select_forward(
    score: Floats,
    variance: Floats,
    known: int,
    floor: Floats,
    threshold: float,
    most: int,
    inflation: Floats | float = 1.0,
) -> tuple[list[int], float]:
    """Choose candidates one at a time while the best has a statistic above the threshold.

    The first ``known`` scores are of parameters that are already estimated, and the rest are the
    candidates'. A score whose variance falls below its ``floor`` repeats the others. Returns the
    chosen candidates and the sum of their statistics; ``score`` and ``variance`` are overwritten.
    """

    def sweep(row: int) -> None:
        slope = variance[row] / variance[row, row]
        score[:] -= slope * score[row]
        variance[:] -= np.outer(slope, variance[row])

    for row in range(known):
        if variance[row, row] > floor[row]:
            sweep(row)
    chosen: list[int] = []
    total = 0.0
    while len(chosen) < most:
        left = np.diagonal(variance)
        statistics = np.where(left > floor, score**2 / np.maximum(left, floor) / inflation, 0)
        best = int(statistics.argmax())
        if not statistics[best] > threshold:
            break
        chosen.append(best - known)
        total += statistics[best]
        sweep(best)
    return chosen, total
