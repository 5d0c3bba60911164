"""Weighted counts of concordant pairs, for every row, in O(n log D) for D events.

The events are put in order of time, so those that a row is compared with are a run of them. They
are then partitioned by each binary digit of their score's rank in turn, from the highest (a wavelet
matrix). A row follows its own digits, and its run stays a run. Where its digit is 1, the events it
leaves behind have a lower score; those that remain at the end have the same rank.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.intervals import Intervals
from twophase._numerics.risk_sets import RiskSets


@dataclass(frozen=True)
class PairSums:
    """Sums over each row's partners; a tied score counts as half concordant.

    Attributes
    ----------
    comparable, concordant : 2-by-n. The first line sums the weights of those whom the row's event
        is compared with. The second sums the weights of the events that the row outlives.
    """

    comparable: Floats
    concordant: Floats


def pair_sums(sets: RiskSets, ranks: Ints, weights: Floats, event_weights: Floats) -> PairSums:
    """Compare each event with the rows at risk that have no event at that time.

    Arguments and results have a value per row, in the original order.
    """
    order, events = sets.order, sets.events
    ranks, weights, event_weights = ranks[order], weights[order], event_weights[order[events]]
    last = sets.intervals.last.copy()
    last[events] -= 1
    bounds = np.append(sets.tie_starts, len(events))
    runs = Intervals(bounds[sets.intervals.first], bounds[last], len(events))
    comparable, concordant = np.zeros((2, 2, len(order)))
    comparable[0, order[events]] = outlived_by = runs.totals(weights)
    comparable[1, order] = outlives = runs.integrals(event_weights)
    below_row, above_event = _discordant(runs, ranks, events, weights, event_weights)
    concordant[0, order[events]] = outlived_by - above_event
    concordant[1, order] = outlives - below_row
    return PairSums(comparable, concordant)


def _discordant(
    runs: Intervals, ranks: Ints, events: Ints, weights: Floats, event_weights: Floats
) -> tuple[Floats, Floats]:
    """Sum the events that score below each row, and the rows that score above each event."""
    count = len(events)
    of_an_event = np.zeros(len(ranks), dtype=bool)
    of_an_event[ranks[events]] = True
    keys = (np.cumsum(of_an_event) - of_an_event)[ranks]
    event_keys, places = keys[events], np.arange(count)
    first, last = runs.first, runs.last
    below_row, above_event = np.zeros(len(ranks)), np.zeros(count)
    zeros, moves = np.zeros(count + 1, dtype=np.intp), np.empty(2 * count + 2, dtype=np.intp)
    running, positions = np.zeros(2 * count + 2), np.arange(count + 1)
    for digit in reversed(range(int(keys.max()).bit_length())):
        is_zero = event_keys & (1 << digit) == 0
        np.cumsum(is_zero, out=zeros[1:])
        # Tables have two halves: for rows whose digit is 0, and for those whose digit is 1.
        half = (keys >> digit & 1) * (count + 1)
        first, last = first + half, last + half
        np.cumsum(event_weights * is_zero, out=running[count + 2 :])
        below_row += running.take(last) - running.take(first)
        changes = np.bincount(first, weights, len(moves)) - np.bincount(last, weights, len(moves))
        above_event += np.cumsum(changes[count + 1 : -1]) * is_zero
        moves[: count + 1], moves[count + 1 :] = zeros, zeros[-1] + positions - zeros
        first, last = moves.take(first), moves.take(last)
        parted = np.concatenate([np.flatnonzero(is_zero), np.flatnonzero(~is_zero)])
        event_keys, event_weights = event_keys[parted], event_weights[parted]
        places, above_event = places[parted], above_event[parted]
    same_key, tie_share = Intervals(first, last, count), 0.5 * of_an_event[ranks]
    below_row += tie_share * same_key.integrals(event_weights)
    by_event = np.empty(count)
    by_event[places] = above_event + same_key.totals(tie_share * weights)
    return below_row, by_event
