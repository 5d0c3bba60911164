"""Packing specimens into batches that keep matched sets whole and are balanced."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterator

import numpy as np

from twophase._numerics.arrays import Bools, Ints


def bundles(sets: list[list[int]], count: int, capacity: int) -> list[list[int]]:
    """Group ``count`` subjects into the bundles that must share a batch.

    Sets that share a subject form one bundle. Where that would not fit in a batch it is cut
    between sets, and the shared subjects are in more than one bundle.
    """
    sets_of: list[list[int]] = [[] for _ in range(count)]
    for number, members in enumerate(sets):
        for subject in members:
            sets_of[subject].append(number)
    found = [[subject] for subject, own in enumerate(sets_of) if not own]
    waiting = set(range(len(sets)))
    for number in range(len(sets)):
        if number in waiting:
            found.append(list(_grow(number, sets, sets_of, waiting, capacity)))
    return found


def _grow(
    first: int, sets: list[list[int]], sets_of: list[list[int]], waiting: set[int], capacity: int
) -> Iterator[int]:
    """Yield the members of a set, and of the linked ones that still fit."""
    members: set[int] = set()
    queue = deque([first])
    while queue:
        number = queue.popleft()
        new = (
            [subject for subject in sets[number] if subject not in members]
            if number in waiting
            else None
        )
        if new is None or len(members) + len(new) > capacity:
            continue
        waiting.remove(number)
        members.update(new)
        yield from new
        queue.extend(linked for subject in new for linked in sets_of[subject] if linked in waiting)


def pack(
    groups: list[list[int]], is_case: Bools, cells: Ints, capacity: int, rng: np.random.Generator
) -> Ints:
    """Return each bundle's batch, with sizes, cases and cells as even as the bundles allow."""
    sizes = np.array([len(members) for members in groups])
    firsts = np.array([members[0] for members in groups])
    cases = np.add.reduceat(
        is_case[np.concatenate(groups)].astype(np.intp), np.cumsum(sizes) - sizes
    )
    # Like bundles are dealt one after another, so each batch gets its share of them.
    order = np.lexsort((rng.random(len(groups)), cells[firsts], -cases, -sizes))
    count = -(-sizes.sum() // capacity)
    batch = np.empty(len(groups), dtype=np.intp)
    while True:
        loads, left_over = [(0, number) for number in range(count)], 0
        for bundle, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            load, number = loads[0]
            if load + size > capacity:
                left_over += size
            else:
                batch[bundle] = number
                heapq.heapreplace(loads, (load + size, number))
        if not left_over:
            return rng.permutation(count)[batch]
        count += -(-left_over // capacity)
