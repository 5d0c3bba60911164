"""Overlapping pools that are drawn in turn, each from those whom no earlier pool took.

Pool k takes the *share* h_k of its unused subjects. Subject i is still unused at its turn with
probability q_ik, and is taken there with probability q_ik h_k. Pools are handled a block at a time,
so that memory does not grow with subjects times pools. ``docs/mathematics/nested.md`` has the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.eligibility import Eligibility

_BLOCK_CELLS = 2**21  # pools times subjects in a block
_KEPT_CELLS = 2**23  # the same in all blocks, up to which they are kept between calls
_MOST_POOLS = 64
_ROUNDING = 1e-9


class Block(NamedTuple):
    """Who is eligible for some consecutive pools, which are in rows."""

    pools: Ints
    subjects: Ints
    eligible: Bools

    def unused(self, start: Floats, shares: Floats) -> Floats:
        """Return q before each pool's turn, and after the last, given q before the first."""
        passed_over = 1 - shares[self.pools, None] * self.eligible
        return np.cumprod(np.vstack([start, passed_over]), axis=0)


class Turns:
    """The pools in the order of the last of the eligibility's conditions, which is time.

    ``rows`` are those that may be drawn, with each subject's together. ``own_pools`` has the pool of
    which each subject is a case, or -1.
    """

    def __init__(self, eligibility: Eligibility, rows: Ints, own_pools: Ints) -> None:
        self.eligibility, self.rows, self.own_pools = eligibility, rows, own_pools
        time = eligibility.conditions[-1]
        self.order, self.first, self.last = (
            np.argsort(time.places),
            time.first[rows],
            time.last[rows],
        )
        self.width = min(_BLOCK_CELLS // (len(rows) + 1) + 1, _MOST_POOLS)

    def __len__(self) -> int:
        return -(-len(self.order) // self.width)

    def __iter__(self) -> Iterator[Block]:
        return map(self.block, range(len(self)))

    def block(self, number: int) -> Block:
        """Return one block of the pools."""
        start, stop = number * self.width, (number + 1) * self.width
        pools, rows = self.order[start:stop], self.rows[(self.first < stop) & (self.last > start)]
        at_risk = self.eligibility.holds(rows, pools[:, None])
        owners = self.eligibility.owners[rows]
        leading = np.flatnonzero(np.diff(owners, prepend=-1))
        if len(leading) < len(rows):
            at_risk = np.logical_or.reduceat(at_risk, leading, axis=1)
        subjects = owners[leading]
        eligible = at_risk & (self.own_pools[subjects] != pools[:, None])
        return Block(pools, subjects, eligible)


def draw_in_turn(turns: Turns, wanted: Ints, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Draw ``wanted`` unused subjects from each pool, or all it has. Return pools and subjects."""
    taken_by = np.full(turns.eligibility.size, -1)
    for block in turns:
        unused = taken_by[block.subjects] < 0
        for pool, eligible in zip(block.pools, block.eligible, strict=True):
            chosen = (eligible & unused).nonzero()[0]
            if len(chosen) > wanted[pool]:
                chosen = chosen[rng.choice(len(chosen), wanted[pool], replace=False)]
            unused[chosen], taken_by[block.subjects[chosen]] = False, pool
    subjects = turns.eligibility.owners[turns.rows]
    subjects = subjects[(np.diff(subjects, prepend=-1) != 0) & (taken_by[subjects] >= 0)]
    return taken_by[subjects], subjects


class Depletion(NamedTuple):
    """What the pools leave.

    Attributes
    ----------
    shares : each pool's share.
    unevenness : the mean square of q over its squared mean, less 1, in each pool at its turn.
    unused : each subject's probability of never being drawn.
    """

    shares: Floats
    unevenness: Floats
    unused: Floats


def deplete(turns: Turns, wanted: Ints, available: Ints) -> Depletion:
    """Take each pool's share to be the number ``wanted`` over its expected number unused.

    The numbers really drawn would not do: a pool is short just when its subjects are all sampled.
    """
    (shares, unevenness), unused = np.zeros((2, len(wanted))), np.ones(turns.eligibility.size)
    for block in turns:
        chances = unused[block.subjects]
        for pool, eligible in zip(block.pools, block.eligible, strict=True):
            inside = chances * eligible
            expected, count = inside.sum(), wanted[pool]
            if count and expected > _ROUNDING:
                unevenness[pool] = available[pool] * (inside @ inside) / expected**2 - 1
            if count:
                shares[pool] = count / expected if expected > count + _ROUNDING else 1.0
            inside *= shares[pool]
            chances -= inside
        unused[block.subjects] = chances
    return Depletion(shares, np.maximum(unevenness, 0.0), unused)


@dataclass(frozen=True)
class _Step:
    """A block's weights of the eligible, chances of being taken, and part of the triangular system."""

    pools: Ints
    subjects: Ints
    weights: Floats
    chances: Floats
    system: Floats


class Displacement:
    """How a draw passes on to later pools, estimated from a sample with ``weights``.

    Whoever is taken is missing from later pools, which take others instead. For a total of values
    y over those drawn, g_k is what one more draw from pool k adds to it in the end. The total varies
    as if subjects were drawn independently, and each who is taken by pool k counted for y - g_k.

    Attributes
    ----------
    unused : each subject's probability of never being drawn.
    drawn : the sample's estimate of each pool's number of draws.
    own_part : what each subject's y^2 takes from the variance, through its own part in g.
    """

    def __init__(self, turns: Turns, shares: Floats, weights: Floats) -> None:
        self.turns, self.shares, self.weights = turns, shares, weights
        self.unused, self.drawn = np.ones(len(weights)), np.zeros(len(shares))
        self._starts: list[Floats] = []
        self._kept: list[_Step] = []
        own, cells = np.zeros(len(weights)), 0
        for block in turns:
            self._starts.append(self.unused[block.subjects])
            unused = block.unused(self._starts[-1], shares)
            step = self._build(block, unused)
            self.unused[block.subjects] = unused[-1]
            self.drawn[block.pools] = step.chances @ weights[block.subjects]
            sizes = np.maximum(block.eligible @ weights[block.subjects], 1.0)
            own[block.subjects] += (1 / sizes) @ (step.chances * (unused[:-1] + unused[1:] - 1))
            if (cells := cells + step.chances.size) <= _KEPT_CELLS:
                self._kept.append(step)
        self.own_part = weights**2 * np.maximum(own, 0.0)

    def _build(self, block: Block, unused: Floats) -> _Step:
        weights, chances = block.eligible * self.weights[block.subjects], -np.diff(unused, axis=0)
        left = np.einsum("ki,ki->k", weights, unused[1:])
        # A pool that leaves nobody takes whoever is there, and passes nothing on.
        weights[left < _ROUNDING], left[left < _ROUNDING] = 0.0, np.inf
        system = np.eye(len(left)) - np.triu(weights @ chances.T, 1) / left[:, None]
        return _Step(block.pools, block.subjects, weights / left[:, None], chances, system)

    def _steps(self, *, backwards: bool = False) -> Iterator[_Step]:
        for number in range(len(self.turns))[:: -1 if backwards else 1]:
            if number < len(self._kept):
                yield self._kept[number]
            else:
                block = self.turns.block(number)
                yield self._build(block, block.unused(self._starts[number], self.shares))

    def variance(self, values: Floats) -> Floats:
        """Return M y, where y' M y is the variance of a total of y. Subjects are in rows."""
        unused, weights = self.unused[:, None], self.weights[:, None]
        means, gains = unused * values, np.zeros((len(self.shares), values.shape[1]))
        for step in self._steps(backwards=True):
            gains[step.pools] = solve_triangular(
                step.system, step.weights @ means[step.subjects], check_finite=False
            )
            means[step.subjects] += step.chances.T @ gains[step.pools]
        means *= weights
        return weights * unused * values + self._forward(self.drawn[:, None] * gains, -means)

    def response(self, draws: Floats) -> Floats:
        """Return what further ``draws`` from each pool add to each subject's probability."""
        start = np.zeros((len(self.weights), draws.shape[1]))
        return self._forward(draws, start) / self.weights[:, None]

    def _forward(self, draws: Floats, carried: Floats) -> Floats:
        for step in self._steps():
            passed_on = draws[step.pools] + step.chances @ carried[step.subjects]
            passed_on = solve_triangular(step.system, passed_on, trans="T", check_finite=False)
            carried[step.subjects] += step.weights.T @ passed_on
        return self.unused[:, None] * carried

    def pools_reached(self, levels: Floats) -> Ints:
        """Return the pool at which each subject's chance of being taken passes its level, or -1."""
        pools, levels = np.full(len(levels), -1), levels.copy()
        for step in self._steps():
            total, own = step.chances.sum(axis=0), levels[step.subjects]
            here = np.flatnonzero((own >= 0) & (own < total))
            passed = np.cumsum(step.chances[:, here], axis=0) > own[here]
            pools[step.subjects[here]] = step.pools[passed.argmax(axis=0)]
            levels[step.subjects] -= total
        return pools
