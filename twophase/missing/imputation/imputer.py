"""One variable's turn in a cycle: fit its model with the others as they stand, and draw it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.candidate_scores import choose, normalize
from twophase._numerics.tilt.growth import MAX_ROUNDS, ScoreTests
from twophase.missing.imputation.joint import Joint, Ridge
from twophase.missing.imputation.marker import Marker
from twophase.missing.imputation.objective import Block, Objective
from twophase.missing.imputation.support import Support
from twophase.missing.imputation.variables import ImputedVariable
from twophase.models.base import Model
from twophase.protocols.outcome_likelihood import OutcomeLikelihood

MAX_PARAMETERS = 2000
MAX_CANDIDATE_CELLS = 300_000_000  # rows times their ``row_width``, at about 13 bytes each
_BLOCK_CELLS = 2**16  # so that a block's arrays stay in the processor's cache
_MOST_BLOCKS = 100  # each has a cost that grows with the cohort, as a Cox model's baseline does
_MOST_TESTED = 4000


@dataclass(frozen=True)
class Given:
    """The rest of the data as it stands: the outcome's likelihood, and standardised conditions."""

    outcome: OutcomeLikelihood[Model]
    conditions: Floats


@dataclass(frozen=True)
class Imputer:
    """A variable and its model. ``order`` sorts the subjects by id.

    Every sum and draw follows that order, so that the order of the rows makes no difference.
    """

    variable: ImputedVariable
    order: Ints
    response: Floats
    joint: Joint

    @classmethod
    def begin(
        cls,
        variable: ImputedVariable,
        support: Support,
        given: Given,
        order: Ints,
        response: Floats,
        start: tuple[OutcomeLikelihood[Model], Ridge],
        weights: Floats | None,
    ) -> Imputer:
        """Set up the model, with starting values."""
        (outcome, ridge), some = start, _some(order[variable.measured[order]])
        size = len(given.conditions) * len(support.features)
        if size > MAX_PARAMETERS:
            raise ValueError(
                f"The imputation model of {variable.name!r} has {size:,} parameters; the limit is "
                f"{MAX_PARAMETERS:,}. Merge categories, or use fewer variables."
            )
        places = support.places(variable.values[some])
        # Those below a limit start spread over the tail.
        below = variable.below[some]
        places[below] = np.linspace(0, max(support.tail_size - 1, 0), below.sum())
        marker, own = Marker.begin(
            support, places, given.conditions[:, some], response[some], 1 - variable.known.mean()
        )
        objective, is_cheap = Objective(outcome, marker, weights), outcome.is_cheap(variable.name)
        joint = Joint(objective, is_cheap, ridge, np.append(ridge.center, own))
        check_size(outcome, variable.name, len(marker.bins.counts), len(given.conditions))
        return cls(variable, order, response, joint)

    @property
    def marker(self) -> Marker:
        """The variable's distribution given the others."""
        return self.joint.objective.marker

    @cached_property
    def _groups(self) -> list[Ints]:
        """The subjects who are known, who are below a limit, and who are unmeasured."""
        variable, order = self.variable, self.order
        return [order[own[order]] for own in (variable.known, variable.below, ~variable.measured)]

    @cached_property
    def unknown(self) -> Ints:
        """The subjects that are drawn for, in the order of the draws."""
        return np.concatenate(self._groups[1:])

    @cached_property
    def _bins(self) -> Ints:
        return self.marker.bins.of_value[self.marker.support.places(self.variable.values)]

    @cached_property
    def _reach(self) -> Ints:
        """The number of donors that each subject can have."""
        variable, donors = self.variable, self.marker.bins.donors
        reach = np.full(len(variable.values), len(donors))
        limits = variable.limit[variable.below]
        reach[variable.below] = np.searchsorted(self.marker.support.values[donors], limits)
        return reach

    def blocks(self, given: Given, groups: list[Ints] | None = None) -> list[Block]:
        """Lay out every bin for some ``groups`` of subjects, by default everyone."""
        size = len(self.order)
        if given.outcome.is_divisible:
            size = max(_BLOCK_CELLS // len(self.marker.bins.counts), size // _MOST_BLOCKS)
        return [
            self._block(given, subjects)
            for group in (self._groups if groups is None else groups)
            if len(group)
            for subjects in np.array_split(group, -(-len(group) // size))
        ]

    def _block(self, given: Given, subjects: Ints) -> Block:
        marker, variable = self.marker, self.variable
        block = Block(
            subjects,
            given.outcome.prepare(variable.name, marker.nodes, subjects),
            marker.parts(given.conditions.take(subjects, axis=1), self.joint.objective.split),
        )
        if variable.below[subjects[0]]:
            with np.errstate(divide="ignore"):
                return replace(
                    block, log_reach=np.log(marker.bins.shares_of(self._reach[subjects]))
                )
        return replace(block, bins=self._bins[subjects]) if variable.known[subjects[0]] else block

    def fitted(self, given: Given, is_final: bool) -> tuple[Imputer, list[Block]]:
        """Fit the model. A final fit is precise, and lets the tilt grow."""
        blocks = self.blocks(given)
        own = replace(self, joint=self.joint.fitted(blocks, is_rough=True))
        if not is_final:
            return own, blocks
        for _ in range(MAX_ROUNDS if len(given.conditions) else 0):
            joint, (tests, subjects) = own.joint, own.tests(given)
            conditions, theirs = (
                given.conditions[:, subjects],
                joint.params[joint.objective.split :],
            )
            marker = own.marker.grow(tests, conditions, self.response[subjects], theirs)
            if not (added := len(marker.grown) - len(own.marker.grown)):
                break
            params = np.pad(joint.params, (0, added))
            joint = replace(joint, objective=replace(joint.objective, marker=marker), params=params)
            blocks = replace(own, joint=joint).blocks(given)
            own = replace(own, joint=joint.fitted(blocks, is_rough=True))
        return replace(own, joint=own.joint.fitted(blocks)), blocks

    def tests(self, given: Given) -> tuple[ScoreTests, Ints]:
        """Return the score tests of further terms, and the measured subjects that they use."""
        chosen = np.zeros(len(self.order), dtype=bool)
        chosen[_some(np.concatenate(self._groups[:2]))] = True
        blocks = self.blocks(given, [group[chosen[group]] for group in self._groups[:2]])
        before, after = [], []
        for block in blocks:
            logs = self.joint.objective.log_weights(block, self.joint.params)
            before.append(normalize(logs)[0])
            if block.bins is None:
                after.append(normalize(block.given_seen(logs))[0])
            else:
                after.append(np.eye(len(logs))[:, block.bins])
        subjects = np.concatenate([block.subjects for block in blocks])
        conditions, response = given.conditions[:, subjects], self.response[subjects]
        return self.marker.tests(
            conditions, response, np.hstack(before), np.hstack(after)
        ), subjects

    def chances(
        self, joint: Joint, blocks: list[Block], params: Floats, drawn: bool
    ) -> list[Floats]:
        """Return the chance of each bin, for each block of the unknown subjects."""
        shift = self.marker.skew_of_draws if drawn else None
        return [
            normalize(block.given_seen(joint.objective.log_weights(block, params, shift)))[0]
            for block in blocks
            if block.bins is None
        ]

    def draw(self, chances: list[Floats], uniforms: Floats) -> Ints:
        """Return a place in the support for each of the ``unknown``, which rises with its uniform."""
        ends = np.cumsum([own.shape[1] for own in chances])
        drawn = map(choose, chances, np.split(uniforms, ends[:-1]))
        bins, fractions = map(np.concatenate, zip(*drawn, strict=True))
        return self.marker.bins.donor(bins, fractions, self._reach[self.unknown])


def row_width(outcome: OutcomeLikelihood[Model], name: str, bins: int, conditions: int) -> float:
    """Return what a row costs: the columns that each bin changes, and the row's own."""
    is_cheap = outcome.is_cheap(name)
    each = 1 + (~is_cheap).sum() / 2 if outcome.is_divisible else 10 + 3 * len(is_cheap)
    return float(bins * each + 4 * (len(is_cheap) + conditions) + 10)


def check_size(outcome: OutcomeLikelihood[Model], name: str, bins: int, conditions: int) -> None:
    """Refuse more rows than memory could hold."""
    limit = int(MAX_CANDIDATE_CELLS / row_width(outcome, name, bins, conditions))
    if outcome.model.nobs > limit:
        raise ValueError(
            f"The data has {outcome.model.nobs:,} rows; the limit for imputing {name!r} in this model "
            f"is at most {limit:,}. Use a smaller model, or within_sample=True."
        )


def _some(subjects: Ints) -> Ints:
    """Thin a very large sample evenly."""
    return subjects[:: -(-len(subjects) // _MOST_TESTED)]
