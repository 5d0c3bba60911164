"""Sums over rows that each cover a run of consecutive slots: the risk-set kernel's core."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Floats, Ints, group_sums

# Subtracting running sums costs as many digits as the sums span; past this span it is avoided.
_SAFE_SPAN = 1e7
_ROWS_PER_SLOT = 12  # with more, adding up each slot first beats a running sum over the rows


class Intervals:
    """Rows that cover the slots ``first <= k < last`` of ``count``.

    Values have the rows, or the slots, on their last axis. Both operations take running sums and
    subtract. With ``exact=True`` they split each run at a power of two and only ever add, which
    costs O(n + K log K) and keeps full precision however the values differ in size.
    """

    def __init__(self, first: Ints, last: Ints, count: int) -> None:
        self.first, self.last, self.count = first, last, count
        self.subtracts = bool(first.any())

    def needs_exact(self, totals: Floats) -> bool:
        """Say whether positive ``totals`` span too many digits for subtraction to be trusted."""
        return self.subtracts and not totals.max(initial=0) < _SAFE_SPAN * totals.min(
            initial=np.inf
        )

    def totals(self, values: Floats, *, exact: bool = False) -> Floats:
        """For each slot, sum the values of the rows that cover it."""
        if exact:
            return self._exact_totals(values)
        if self._suffix_ends is not None:
            return np.add.accumulate(values[..., ::-1], -1).take(self._suffix_ends, -1)
        changes = self._by_last(values)
        if self.subtracts:
            changes -= self._by_first(values)
        return np.add.accumulate(changes[..., :0:-1], -1)[..., ::-1]

    def integrals(self, values: Floats, *, exact: bool = False) -> Floats:
        """For each row, sum the values of the slots that it covers."""
        if exact:
            return self._exact_integrals(values)
        running = np.zeros((*values.shape[:-1], self.count + 1))
        np.add.accumulate(values, -1, out=running[..., 1:])
        sums = running.take(self.last, axis=-1)
        if self.subtracts:
            sums -= running.take(self.first, axis=-1)
        return sums

    @cached_property
    def _suffix_ends(self) -> Ints | None:
        """Where each slot is covered by the last few rows and slots are many, how many less one."""
        last = self.last
        if self.subtracts or not 0 < len(last) < _ROWS_PER_SLOT * self.count:
            return None
        if last[-1] < self.count or (last[1:] < last[:-1]).any():
            return None
        return len(last) - 1 - np.add.accumulate(np.bincount(last)[:-1])

    @cached_property
    def _by_last(self) -> _SlotSums:
        return _SlotSums(self.last, self.count + 1)

    @cached_property
    def _by_first(self) -> _SlotSums:
        return _SlotSums(self.first, self.count + 1)

    @cached_property
    def _levels(self) -> list[tuple[int, Ints]]:
        """Group the runs by the size of the two aligned blocks whose border they straddle."""
        level = np.frexp(self.first ^ (self.last - 1))[1]
        level[self.first >= self.last] = -1
        present = np.unique(level[level >= 0]).tolist()
        return [(2**k // 2, np.flatnonzero(level == k)) for k in present]

    def _straddles(self) -> Iterator[tuple[int, int, Ints, Ints, Ints]]:
        """Yield block size (0 for one-slot runs), padded length, rows, and their end slots."""
        for size, rows in self._levels:
            padded = -(-self.count // size) * size if size else self.count
            yield size, padded, rows, self.first[rows], self.last[rows] - 1

    def _exact_totals(self, values: Floats) -> Floats:
        totals = np.zeros((*values.shape[:-1], self.count))
        for size, padded, rows, start, end in self._straddles():
            own = values.take(rows, axis=-1).T
            sums = group_sums(start, own, padded).T
            if size:
                sums = _block_sums(sums, size, 1) + _block_sums(
                    group_sums(end, own, padded).T, size, -1
                )
            totals += sums[..., : self.count]
        return totals

    def _exact_integrals(self, values: Floats) -> Floats:
        sums = np.zeros((*values.shape[:-1], len(self.first)))
        for size, padded, rows, start, end in self._straddles():
            if not size:
                sums[..., rows] = values[..., start]
                continue
            full = np.zeros((*values.shape[:-1], padded))
            full[..., : self.count] = values
            sums[..., rows] = (
                _block_sums(full, size, -1)[..., start] + _block_sums(full, size, 1)[..., end]
            )
        return sums


def _block_sums(values: Floats, size: int, direction: int) -> Floats:
    """Take running sums, forwards or backwards, that restart in each block of ``size``."""
    blocks = values.reshape(*values.shape[:-1], values.shape[-1] // size, size)[..., ::direction]
    return np.cumsum(blocks, axis=-1)[..., ::direction].reshape(values.shape)


class _SlotSums:
    """Adds up rows by slot; in one contiguous pass where the rows are sorted by it."""

    def __init__(self, slots: Ints, count: int) -> None:
        self.slots, self.count = slots, count
        steps = slots[1:] - slots[:-1]
        self.starts = None
        if len(slots) and steps.min(initial=0) >= 0:
            self.starts = np.concatenate([[0], np.flatnonzero(steps) + 1])
            self.filled = slots[self.starts]

    def __call__(self, values: Floats) -> Floats:
        if self.starts is None:
            return group_sums(self.slots, values.T, self.count).T
        sums = np.zeros((*values.shape[:-1], self.count))
        sums[..., self.filled] = np.add.reduceat(values, self.starts, axis=-1)
        return sums
