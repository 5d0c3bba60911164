"""A simple random sample from each of many overlapping pools, without listing the pools.

The rows that are eligible for a pool lie in one stretch of a sorted list. Candidates are drawn
from the stretch, and the first distinct eligible ones are kept.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from twophase._numerics.arrays import Ints
from twophase._numerics.eligibility import Eligibility

_BATCH = 2**20  # candidates held at once


def draw_controls(
    eligibility: Eligibility,
    row_order: Ints,
    cases: Ints,
    wanted: Ints,
    available: Ints,
    rng: np.random.Generator,
) -> tuple[Ints, Ints]:
    """Draw ``wanted`` of the ``available`` subjects of each pool, leaving out its own case.

    Returns each control's pool and subject. The sample depends on the rows' positions only through
    ``row_order``.
    """
    sampler = _Sampler(eligibility, row_order, cases, wanted, available)
    active = np.flatnonzero(wanted)
    batches = np.cumsum(sampler.tries(active, wanted[active])) // _BATCH
    parts = [
        part
        for pools in np.split(active, np.flatnonzero(np.diff(batches)) + 1)
        for part in sampler.fill(pools, rng)
    ]
    pools, subjects = np.concatenate([np.zeros((2, 0), dtype=np.intp), *parts], axis=1)
    return pools, subjects


def positions_in_runs(lengths: Ints) -> Ints:
    """Count from zero within each of consecutive runs."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


class _Sampler:
    def __init__(
        self, eligibility: Eligibility, row_order: Ints, cases: Ints, wanted: Ints, available: Ints
    ) -> None:
        self.eligibility, self.cases = eligibility, cases
        self.wanted, self.available = wanted, available
        self.listed = 2 * wanted > available  # random tries would mostly repeat themselves
        self.rows = row_order[:0]
        self.start, self.length = np.zeros_like(wanted), np.full_like(wanted, len(row_order) + 1)
        for condition in eligibility.conditions:
            rows = row_order[(condition.first < condition.last)[row_order]]
            # A stable sort of small integers is a radix sort.
            last = condition.last[rows].astype(np.min_scalar_type(len(wanted)))
            rows = rows[np.argsort(last, kind="stable")]
            lowest_to_come = np.minimum.accumulate(condition.first[rows][::-1])[::-1]
            start = np.searchsorted(condition.last[rows], condition.places, side="right")
            length = np.searchsorted(lowest_to_come, condition.places, side="right") - start
            shorter = length < self.length
            self.start[shorter] = len(self.rows) + start[shorter]
            self.length[shorter] = length[shorter]
            self.rows = np.concatenate([self.rows, rows])

    def tries(self, pools: Ints, missing: Ints) -> Ints:
        """Return about how many candidates it takes to find the ``missing`` controls."""
        length, spare = self.length[pools], (self.available - self.wanted)[pools] + 1
        return np.where(self.listed[pools], length, -(-missing * length // spare))

    def fill(self, pools: Ints, rng: np.random.Generator) -> Iterator[Ints]:
        """Yield the pools and subjects of the controls, as their pools become full."""
        size = self.eligibility.size
        kept, missing = pools[:0], self.wanted[pools]
        while len(pools):
            keys = np.concatenate([kept, self._candidates(pools, missing, rng)])
            keys = keys[np.sort(np.unique(keys, return_index=True)[1])]
            keys = keys[np.argsort(keys // size, kind="stable")]
            found = np.bincount(np.searchsorted(pools, keys // size), minlength=len(pools))
            missing = self.wanted[pools] - found
            needed = positions_in_runs(found) < self.wanted[keys // size]
            full = np.repeat(missing <= 0, found)
            yield np.array(np.divmod(keys[needed & full], size))
            kept, pools, missing = keys[~full], pools[missing > 0], missing[missing > 0]

    def _candidates(self, pools: Ints, missing: Ints, rng: np.random.Generator) -> Ints:
        """Return eligible pairs of a pool and a subject, as one number each, in random order."""
        tries = self.tries(pools, missing)
        pools = np.repeat(pools, tries)
        steps = np.where(
            self.listed[pools], positions_in_runs(tries), rng.integers(self.length[pools])
        )
        rows = self.rows[self.start[pools] + steps]
        subjects = self.eligibility.owners[rows]
        eligible = self.eligibility.holds(rows, pools) & (subjects != self.cases[pools])
        return rng.permutation((pools * self.eligibility.size + subjects)[eligible])
