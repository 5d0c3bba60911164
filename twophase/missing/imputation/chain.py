"""Chained draws: each variable in turn, given the outcome and the others as they stand.

A turn estimates its parameters from the subjects who have the variable, and never from its own
earlier draws. So a marker that most subjects lack does not slow the chain, and a single variable
needs no chain at all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._numerics.tilt.terms import standardise
from twophase._support.messages import some
from twophase.missing.imputation.convergence import TOLERABLE, Convergence
from twophase.missing.imputation.imputer import Given, Imputer, check_size
from twophase.missing.imputation.joint import Ridge
from twophase.missing.imputation.objective import Block
from twophase.missing.imputation.support import FEWEST_BINS, Support
from twophase.missing.imputation.tail import Tail
from twophase.missing.imputation.variables import ImputedVariable
from twophase.models.base import Model
from twophase.protocols.outcome_likelihood import OutcomeLikelihood

MAX_CYCLES = 200
FORGOTTEN = 0.01  # the share of a draw's variance that an earlier state may still decide
_FEWEST_CYCLES = 3
_MOST_TURNS = 4  # within a matched set; in a larger one, a few other members matter little


@dataclass(frozen=True)
class State:
    """A completed data set.

    Attributes
    ----------
    conditions : the predictors, and then each variable's features; by subjects.
    places : for each variable, the places in its support that were last drawn.
    params : the outcome's parameters, as last drawn for the variable with most gaps.
    """

    outcome: OutcomeLikelihood[Model]
    conditions: Floats
    places: tuple[Ints, ...]
    params: Floats


@dataclass(frozen=True)
class Imputation:
    """The values of each variable's unknown subjects, in their own order, and how they came about."""

    values: dict[str, Floats]
    outcome: OutcomeLikelihood[Model]
    params: Floats
    means: Floats  # cycles by variables


class Chain:
    """The variables' models, and a state from which every imputation starts.

    Attributes
    ----------
    burn_in : the mean of each variable's draws (cycles by variables) on the way to that state.
    memory : the share of a draw's variance that the start decides, after each number of cycles.
    cycles : the number after which that is negligible.
    is_chained : whether any draw depends on others.
    """

    def __init__(
        self,
        outcome: OutcomeLikelihood[Model],
        variables: Sequence[ImputedVariable],
        predictors: Floats,
        order: Ints,
        weights: Floats | None = None,
        sets: Ints | None = None,
    ) -> None:
        """``order`` sorts the subjects by id; members of matched ``sets`` predict each other."""
        # Those with most gaps come first, since their stand-ins mislead the others most.
        self.variables = sorted(variables, key=lambda own: (own.known.sum(), own.name))
        self._sets, response = sets, standardise(outcome.response[None])[0]
        supports = [Support.of(own, outcome.terms) for own in self.variables]
        for own, support in zip(self.variables, supports, strict=True):  # before any long work
            check_size(outcome, own.name, min(len(support.values), FEWEST_BINS), len(predictors))
        start = outcome.start(outcome.model.solve().params)
        state = State(outcome, self._lay_out(predictors, supports, order), (), start)
        for number, own in enumerate(self.variables):
            if own.below.any():
                tail = Tail.fit(own, self._given(state, number).conditions, response)
                supports[number] = Support.of(own, outcome.terms, tail)
                state = replace(state, conditions=self._lay_out(predictors, supports, order))
        first, everyone = self.variables[0], np.arange(len(order))
        rows = outcome.prepare(first.name, first.stand_ins(order)[None], everyone)
        complete = outcome.derivatives(rows, start).information(np.ones((1, len(order))))
        begun = outcome, Ridge.of(outcome, start, complete)
        self.imputers = [
            Imputer.begin(own, support, self._given(state, n), order, response, begun, weights)
            for n, (own, support) in enumerate(zip(self.variables, supports, strict=True))
            if not own.known.all()
        ]
        self.state = replace(state, places=(order[:0],) * len(self.imputers))
        self._blocks: list[Block] | None = None
        self.burn_in, self.memory, self.cycles = np.empty((0, 1)), np.zeros((1, 1)), 1
        self.is_chained = len(self.imputers) > 1 or sets is not None
        if self.is_chained:
            self._settle()
        else:
            self.imputers[0], self._blocks = self.imputers[0].fitted(self._given(state, 0), True)

    def _lay_out(self, predictors: Floats, supports: list[Support], order: Ints) -> Floats:
        ends = np.cumsum([len(predictors), *(len(own.features) for own in supports)])
        self._rows = [slice(*pair) for pair in pairwise(ends)]
        features = [
            support.features[
                :, support.places(np.where(own.below, own.limit, own.stand_ins(order)))
            ]
            for own, support in zip(self.variables, supports, strict=True)
        ]
        return np.vstack([standardise(predictors), *features])

    def _given(self, state: State, number: int) -> Given:
        conditions = np.delete(state.conditions, self._rows[number], axis=0)
        if self._sets is not None:
            totals = group_sums(self._sets, state.conditions.T, self._sets.max() + 1).T
            others = np.maximum(np.bincount(self._sets) - 1, 1)[self._sets]
            conditions = np.vstack(
                [conditions, (totals[:, self._sets] - state.conditions) / others]
            )
        return Given(state.outcome, conditions)

    def given(self, number: int) -> Given:
        """Return what one of the imputers is given at the start of an imputation."""
        return self._given(self.state, number)

    def _settle(self) -> None:
        """Fit the models, leave the stand-ins behind, and find how soon the chain forgets."""
        # The models are fixed before the fit is given its seed, and must be the same for every seed.
        rng, means = np.random.default_rng(0), []

        def advance(count: int) -> None:
            for _ in range(count):
                self.state = self.cycle(self.state, rng)
                means.append(self._means(self.state))

        def refit(is_final: bool) -> None:
            for number, imputer in enumerate(self.imputers):
                self.imputers[number], blocks = imputer.fitted(self.given(number), is_final)
                self.state = self._turn(self.state, number, rng, True, blocks)[0]
            means.append(self._means(self.state))

        refit(is_final=False)
        refit(is_final=True)
        # Two unrelated states are given the same random numbers, until they draw alike.
        other, memory = self._shuffled(self.state), list[Floats]()
        advance(1)
        while len(memory) < MAX_CYCLES and (not memory or memory[-1].max() > FORGOTTEN):
            memory.append(np.empty(len(self.imputers)))
            for number in range(len(self.imputers)):
                seed = rng.integers(2**63)
                (self.state, one), (other, two) = (
                    self._turn(own, number, np.random.default_rng(seed))
                    for own in (self.state, other)
                )
                shared = sum(np.sqrt(a * b).sum() for a, b in zip(one, two, strict=True))
                memory[-1][number] = 4 * max(1 - shared / len(self.imputers[number].unknown), 0)
            means.append(self._means(self.state))
        if memory[-1].max() > TOLERABLE:
            names = [
                o.variable.name
                for o, m in zip(self.imputers, memory[-1], strict=True)
                if m > FORGOTTEN
            ]
            raise ValueError(
                f"The draws of {some(names)} still depend on their starting values after "
                f"{MAX_CYCLES} cycles, as when variables nearly determine each other. Impute only one "
                "of them, or one and their difference or ratio."
            )
        self.memory, self.cycles = np.array(memory), max(len(memory), _FEWEST_CYCLES)
        if self.cycles > _FEWEST_CYCLES:  # the stand-ins were much further off than two states are
            advance(self.cycles)
            refit(is_final=True)
        self.burn_in = np.array(means)

    def _shuffled(self, state: State) -> State:
        """Deal each variable's draws to other subjects, as no number of a stuck chain's cycles would."""
        rng, outcome, conditions = np.random.default_rng(1), state.outcome, state.conditions.copy()
        for imputer, rows, drawn in zip(self.imputers, self._rows, state.places, strict=False):
            support, places = imputer.marker.support, rng.permutation(drawn)
            conditions[rows, imputer.unknown] = support.features[:, places]
            outcome = outcome.holding(
                imputer.variable.name, support.values[places], imputer.unknown
            )
        return replace(state, outcome=outcome, conditions=conditions)

    def _turn(
        self,
        state: State,
        number: int,
        rng: np.random.Generator,
        is_uncertain: bool = True,
        blocks: list[Block] | None = None,
    ) -> tuple[State, list[Floats]]:
        """Draw one variable. Any ``blocks`` are those that its model was fitted to."""
        imputer, blocks = self.imputers[number], blocks or self._blocks
        joint, params = imputer.joint, imputer.joint.params
        if blocks is None:
            blocks = imputer.blocks(self._given(state, number))
            joint, params = joint.updated(blocks)
        if is_uncertain:
            params = joint.perturbed(params, blocks, rng)
        support, unknown = imputer.marker.support, imputer.unknown
        uniforms, places, turns = (
            rng.random(len(unknown)),
            np.empty_like(unknown),
            self._turns(unknown),
        )
        conditions = state.conditions.copy() if self.is_chained else state.conditions
        for turn in range(turns.max() + 1):
            if turn:
                blocks = imputer.blocks(self._given(replace(state, conditions=conditions), number))
            chances, own = imputer.chances(joint, blocks, params, is_uncertain), turns == turn
            places[own] = imputer.draw(chances, uniforms)[own]
            if self.is_chained:
                conditions[self._rows[number], unknown[own]] = support.features[:, places[own]]
        drawn = State(
            state.outcome.holding(imputer.variable.name, support.values[places], imputer.unknown),
            conditions,
            (*state.places[:number], places, *state.places[number + 1 :]),
            state.params if number else params[: joint.objective.split],
        )
        return drawn, chances

    def _turns(self, subjects: Ints) -> Ints:
        """Return turns within each set, since two who predict each other cannot be drawn at once."""
        if self._sets is None:
            return np.zeros_like(subjects)
        sets = pd.Series(self._sets[subjects])
        return np.asarray(sets.groupby(sets).cumcount() % _MOST_TURNS)

    def cycle(self, state: State, rng: np.random.Generator, is_uncertain: bool = True) -> State:
        """Give each variable a turn: at drawn parameters if ``is_uncertain``, or else at estimates."""
        for number in range(len(self.imputers)):
            state = self._turn(state, number, rng, is_uncertain)[0]
        return state

    def _means(self, state: State) -> Floats:
        """Return the mean of each variable's draws, in its first feature."""
        pairs = zip(self.imputers, state.places, strict=True)
        return np.array([own.marker.support.features[0, places].mean() for own, places in pairs])

    def impute(self, rng: np.random.Generator, cycles: int) -> Imputation:
        """Draw one imputation."""
        state, means = self.state, []
        for _ in range(cycles):
            state = self.cycle(state, rng)
            means.append(self._means(state))
        return self._imputation(state, rng.standard_normal(len(state.places)), np.array(means))

    def at_estimates(self, count: int) -> Iterator[Imputation]:
        """Yield imputations that leave out the parameters' uncertainty, always the same ones."""
        state, rng = self.state, np.random.default_rng(0)
        for _ in range(count):
            state = self.cycle(state, rng, is_uncertain=False)
            yield self._imputation(state, np.zeros(len(state.places)), np.empty(0))

    def describe(self, means: Floats) -> Convergence:
        """Return the record of some imputations' ``means``."""
        return Convergence(
            [own.variable.name for own in self.imputers],
            [len(own.unknown) for own in self.imputers],
            self.memory[min(means.shape[1], len(self.memory)) - 1],
            self.burn_in,
            means,
        )

    def _imputation(self, state: State, deviates: Floats, means: Floats) -> Imputation:
        values, outcome = {own.name: np.empty(0) for own in self.variables}, state.outcome
        for imputer, places, deviate in zip(self.imputers, state.places, deviates, strict=True):
            own, support, subjects = imputer.variable, imputer.marker.support, imputer.unknown
            drawn = support.values[places]
            if support.tail is not None:
                limits = np.where(own.below, own.limit, np.inf)[subjects]
                drawn = support.tail.stretch(drawn, limits, deviate)
                outcome = outcome.holding(own.name, drawn, subjects)
            every = own.values.copy()
            every[subjects] = drawn
            values[own.name] = every[~own.known]
        return Imputation(values, outcome, state.params, means)

    @property
    def infinite(self) -> Bools:
        """Flag the model's effects of imputed variables that have no finite estimate.

        Of the other terms the completed fits can tell, and better.
        """
        flags = [own.joint.infinite for own in self.imputers]
        costly = [~own.joint.is_cheap[: len(flags[0])] for own in self.imputers]
        return np.asarray((np.array(flags) & costly).any(axis=0))

    @property
    def missing_fraction(self) -> Floats:
        """The fraction of missing information about each of the model's parameters."""
        odds = np.sum([own.joint.missing_odds for own in self.imputers], axis=0)
        return np.asarray(odds / (1 + odds))
