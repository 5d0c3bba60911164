"""The joint model of the outcome and the imputed variables: its fit, and draws from it.

The parameters are estimated first. Each imputation then draws them around that estimate, and the
variables given the parameters. So imputations are independent, and no chain has to find its way
from a crude start.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.candidate_scores import normalize
from twophase._numerics.newton import Maximum, collapsed, invert_information, maximize
from twophase.missing.imputation.boundary import FLAT, Held
from twophase.missing.imputation.markers import Markers
from twophase.missing.imputation.objective import Mixture, Nodes, Objective, ObjectiveAt
from twophase.missing.imputation.samplers import Enumeration, Metropolis, prepare
from twophase.missing.imputation.scores import Location, nodes_per_variable, standard_nodes
from twophase.protocols.outcome_likelihood import Draw, OutcomeLikelihood

MAX_CANDIDATES = 1024
MAX_CANDIDATE_CELLS = 11_000_000  # rows times their ``width``, at about 450 bytes each
_ROUNDS = 25
_SETTLED = 0.25  # the squared distance that a round moves the estimates, in standard errors
_MAX_STEP = 10.0
_FINISHED = 1e-3  # a remaining step, in standardized parameters
_FINISHING_STEPS = 8  # in a round, since its nodes, metric and baseline serve only nearby
_FADED = 100.0  # the growth in a variance that suggests that a parameter runs to infinity


class Joint:
    """The joint model at its estimates. Its parameters are the outcome's and then the markers'.

    Attributes
    ----------
    converged, iterations, diverging : how the search ended; ``diverging`` is in the model's terms.
    missing_fraction : the fraction of missing information about each of the model's parameters.
    """

    def __init__(
        self,
        outcome: OutcomeLikelihood,
        markers: Markers,
        start: Floats,
        infinite: Bools,
        ranks: Ints,
        smooth: bool,
    ) -> None:
        """``start`` is a fit in the model's own terms, in which some parameters may be ``infinite``.

        ``ranks`` numbers the subjects by id.
        """
        self.outcome, self.markers, self.ranks = outcome, markers, ranks
        self.split = outcome.basis.shape[1]
        self.count = nodes_per_variable(markers.continuous, smooth)
        self._check_size()
        self.location = Location.standard(markers.continuous, markers.cells, len(ranks))
        self.iterations = 0
        self._held = Held.nothing()
        found, first = self._search(np.append(outcome.start(start), markers.start()), infinite)
        self.params, at = found.params, found.at.holding(self._held)
        lost = collapsed(self._held.stiffened(at.information), self._held.stiffened(first))
        flags, back = (found.diverging | lost)[: self.split], np.argsort(outcome.order)
        held = self._held.involves(outcome.basis)
        # Of the cheap terms the completed fits can tell, and better: these are centred.
        self.diverging: Bools = (flags[back] | held) & ~outcome.is_cheap[back]
        free = self._held.free(len(self.params))
        values, vectors = np.linalg.eigh(free.T @ at.information @ free)
        curved = np.abs(values) > FLAT * flags.any()  # an infinite estimate stays where it is
        self.converged &= bool((values[curved] > 0).all())
        values, vectors = np.abs(values[curved]), free @ vectors[:, curved]
        # The symmetric root does not depend on the signs that the eigenvectors happen to have.
        self._root = (vectors / np.sqrt(values)) @ vectors.T
        self.missing_fraction = np.where(self.diverging | held, 0, self._missing_fraction(at.seen))
        self._sampler: Enumeration | Metropolis = (
            Metropolis(at, self.location, ranks) if markers.continuous else Enumeration(at, ranks)
        )

    def _missing_fraction(self, seen: Mixture) -> Floats:
        """Estimates vary with the values that are drawn, and with the parameters behind them."""
        own, basis = slice(self.split), self.outcome.basis
        bread = basis @ self._held.invert(seen.complete_information[own, own])
        lost = bread @ seen.missing_information[own]
        between = (lost[:, own] * bread).sum(axis=1) + ((lost @ self._root) ** 2).sum(axis=1)
        total = between + (bread * basis).sum(axis=1)
        return np.asarray(between / np.where(total > 0, total, 1.0))

    @property
    def combinations(self) -> int:
        """The number of candidates that each subject has."""
        return int(self.markers.cells * self.count**self.markers.continuous)

    @property
    def width(self) -> float:
        """What a row costs: each candidate's outcome, variables and columns, and its own columns."""
        return self.combinations * (1 + len(self.markers.chain) + self.split / 8) + self.split / 4

    def _check_size(self) -> None:
        rows, limit = len(self.outcome.model.sample.rows), int(MAX_CANDIDATE_CELLS / self.width)
        if self.combinations > MAX_CANDIDATES or rows > limit:
            raise ValueError(
                f"The imputed variables have {self.combinations:,} combinations of values, for each "
                f"of {rows:,} rows; the limits are {MAX_CANDIDATES:,} combinations and, for this "
                f"model, {limit:,} rows. Impute fewer variables or a score made of them, merge "
                "categories, or use weighting."
            )

    def nodes(self, markers: Markers, location: Location, params: Floats, count: int) -> Nodes:
        """Lay out every cell, with ``count`` nodes of each continuous variable around ``location``."""
        standard, log_weights = standard_nodes(markers.continuous, count, self.ranks)
        cells = np.repeat(np.arange(markers.cells), len(log_weights))[:, None]
        standard = np.tile(standard, (1, markers.cells, 1))
        scores, log_density = location.take(cells).scores(standard)
        placed = markers.place(cells, scores, params[self.split :])
        log_base = log_density + np.tile(log_weights, (markers.cells, 1)) + placed.log_mass
        log_base -= markers.loglike(placed, params[self.split :])
        return Nodes(
            scores, placed, prepare(self.outcome, markers.values(placed.working)), log_base
        )

    def _search(self, params: Floats, infinite: Bools) -> tuple[Maximum[ObjectiveAt], Floats]:
        """Alternate between maximising and moving the nodes to where each subject's weight is."""
        markers, unmeasured = self.markers, self.markers.unmeasured()
        if_hidden, first, objective = self.location, None, None
        for number in range(_ROUNDS):
            if objective is None or markers.continuous:
                hidden = self.nodes(unmeasured, if_hidden, params, self.count)
                if markers.continuous:
                    seen = self.nodes(markers, self.location, params, self.count)
                else:  # the same candidates, of which those that contradict a value are ruled out
                    possible = markers.agrees(hidden.placed)
                    seen = replace(hidden, log_base=np.where(possible, hidden.log_base, -np.inf))
                objective = Objective(self.outcome, markers, seen, hidden, self._held)
            if number:
                params = self._refresh(objective.seen, params)
            with np.errstate(all="ignore"):
                begun = objective(params)
            if first is None:
                first = begun.seen.complete_information
            begun = self._hold_flat(begun, first, infinite)
            objective = begun.objective
            found = self._maximize(begun, tol=1.0 if number else 10.0, maxiter=30)
            at, before = begun if number else found.at, if_hidden
            self.location = self.location.updated(objective.seen.scores, at.seen.weights)
            if_hidden = if_hidden.updated(objective.hidden.scores, at.hidden.weights)
            moved, params = found.params - params, found.params
            settled = abs(moved @ found.at.information @ moved) < _SETTLED
            self.converged = bool(
                number and settled and found.converged and before.is_near(if_hidden)
            )
            if (self.converged or number == _ROUNDS - 1) and not _is_finished(found):
                # To tell a slow finish from separation, which a later round will hold.
                found = self._maximize(found.at, tol=1e-9, maxiter=_FINISHING_STEPS)
                params = found.params
            if self.converged and _is_finished(found):
                break
        assert first is not None
        return found, first

    def _hold_flat(self, at: ObjectiveAt, first: Floats, infinite: Bools) -> ObjectiveAt:
        """Hold what is flat among the parameters that began as infinite, or have faded since."""
        own, basis = slice(self.split), self.outcome.basis
        information = at.seen.complete_information[own, own]
        now, before = (
            (basis @ invert_information(self._held.stiffened(matrix)) * basis).sum(axis=1)
            for matrix in (information, first[own, own])
        )
        may_be_infinite = infinite | self._held.involves(basis) | (now > _FADED * before)
        if not may_be_infinite.any():
            return at
        self._held = Held.flat_among(basis, may_be_infinite, information)
        return at.holding(self._held)

    def _refresh(self, nodes: Nodes, params: Floats) -> Floats:
        own, theirs = np.split(params, [self.split])
        log_prior = nodes.log_base + self.markers.loglike(nodes.placed, theirs)
        own = self.outcome.refresh(nodes.prepared, own, lambda each: normalize(each + log_prior)[0])
        return np.append(own, theirs)

    def _maximize(self, start: ObjectiveAt, tol: float, maxiter: int) -> Maximum[ObjectiveAt]:
        def objective(params: Floats) -> ObjectiveAt:
            is_start = np.array_equal(params, start.params)
            return start if is_start else start.objective(params, start.metric)

        found = maximize(objective, start.params, tol=tol, maxiter=maxiter, max_step=_MAX_STEP)
        self.iterations += found.iterations
        return found

    def draw(self, rng: np.random.Generator) -> Draw:
        """Draw the parameters, and then one imputation of every subject."""
        deviation = self._root @ rng.standard_normal(len(self.params))
        own = self.outcome.perturb(self.params[: self.split], deviation[: self.split])
        return self.draw_given(own, (self.params + deviation)[self.split :], rng)

    def draw_given(self, own: Floats, theirs: Floats, rng: np.random.Generator) -> Draw:
        """Draw the variables at given parameters of the outcome and of the markers."""
        return self._sampler.draw(own, theirs, rng)


def _is_finished(found: Maximum[ObjectiveAt]) -> bool:
    return bool(np.abs(found.remaining_step).max() <= _FINISHED)
