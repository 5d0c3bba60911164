"""The joint model of the outcome and the imputed variables: its fit, and draws from it.

The parameters are estimated first. Each imputation then draws them around that estimate, and the
variables given the parameters. So imputations are independent, and no chain has to find its way
from a crude start.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.candidates import choose, normalize
from twophase._numerics.newton import Maximum, collapsed, invert_information, maximize
from twophase.imputation.markers import Markers
from twophase.imputation.objective import Mixture, Nodes, Objective, ObjectiveAt
from twophase.imputation.scores import Location, nodes_per_variable, standard_nodes
from twophase.models.candidates import CandidateLikelihood, Draw

MAX_CANDIDATES = 1024
MAX_CANDIDATE_ROWS = 50_000_000
_ROUNDS = 25
_SETTLED = 0.25  # the squared distance that a round moves the estimates, in standard errors
_MAX_STEP = 10.0
_FLAT = 1e-4
_PROPOSALS = 3
_MAX_BATCHES = 40
_UNMOVED = 0.01
_EVEN_SHARE = 0.05  # of the proposals of cells, so that none is out of reach


class Joint:
    """The joint model at its estimates. Its parameters are the outcome's and then the markers'.

    Attributes
    ----------
    converged, iterations, diverging : how the search ended; ``diverging`` is in the model's terms.
    missing_fraction : the fraction of missing information about each of the model's parameters.
    """

    def __init__(
        self,
        outcome: CandidateLikelihood,
        markers: Markers,
        start: Floats,
        ranks: Ints,
        smooth: bool,
    ) -> None:
        """``start`` is in the model's own terms, and ``ranks`` numbers the subjects by id."""
        self.outcome, self.markers, self.ranks = outcome, markers, ranks
        self._in_order = bool((np.diff(ranks) > 0).all())
        self.split = outcome.basis.shape[1]
        self.count = nodes_per_variable(markers.continuous, smooth)
        self._check_size()
        self.location = Location.standard(markers.continuous, markers.cells, len(ranks))
        self.iterations = 0
        found, first = self._search(np.append(outcome.start(start), markers.start()))
        self.params, at = found.params, found.at.with_own_metric()
        flags = (found.diverging | collapsed(at.information, first))[: self.split]
        # Of the anchored terms the completed fits can tell, and better: these are centred.
        self.diverging: Bools = (flags & ~outcome.anchored)[np.argsort(outcome.order)]
        values, vectors = np.linalg.eigh(at.information)
        curved = np.abs(values) > _FLAT * flags.any()  # an infinite estimate stays where it is
        self.converged &= bool(values[curved].min() > 0)
        values, vectors = np.abs(values[curved]), vectors[:, curved]
        # The symmetric root does not depend on the signs that the eigenvectors happen to have.
        self._root = (vectors / np.sqrt(values)) @ vectors.T
        self.missing_fraction = np.where(self.diverging, 0, self._missing_fraction(at.seen))
        self._enumerated = None if markers.continuous else at.objective.seen.prepared
        shares = at.seen.weights.reshape(markers.cells, -1, len(ranks)).sum(axis=1)
        self._cell_shares = (1 - _EVEN_SHARE) * shares + _EVEN_SHARE / markers.cells

    def _missing_fraction(self, seen: Mixture) -> Floats:
        """Estimates vary with the values that are drawn, and with the parameters behind them."""
        own, basis = slice(self.split), self.outcome.basis
        bread = basis @ invert_information(seen.complete_information[own, own])
        lost = bread @ seen.missing_information[own]
        between = (lost[:, own] * bread).sum(axis=1) + ((lost @ self._root) ** 2).sum(axis=1)
        return np.asarray(between / (between + (bread * basis).sum(axis=1)))

    def _check_size(self) -> None:
        candidates = self.markers.cells * self.count**self.markers.continuous
        rows = len(self.outcome.model.sample.rows)
        if candidates > MAX_CANDIDATES or candidates * rows > MAX_CANDIDATE_ROWS:
            raise ValueError(
                f"The imputed variables have {candidates:,} combinations of values, for each of "
                f"{rows:,} rows; the limits are {MAX_CANDIDATES:,} combinations and "
                f"{MAX_CANDIDATE_ROWS:,} in all. Impute fewer variables or a score made of them, "
                "merge categories, or use weighting."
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
        return Nodes(scores, placed, self._prepare(markers.values(placed.working)), log_base)

    def _prepare(self, values: dict[str, Floats]) -> Any:
        try:
            return self.outcome.prepare(values)
        except ValueError as error:
            raise ValueError(
                f"The model's terms cannot be evaluated at every value that may be imputed "
                f"({error}) For a positive variable, write impute='log(x) ~ ...'; otherwise put "
                "the transformed value in a column, and impute that."
            ) from error

    def _search(self, params: Floats) -> tuple[Maximum[ObjectiveAt], Floats]:
        """Alternate between maximising and moving the nodes to where each subject's weight is."""
        markers, unmeasured = self.markers, self.markers.unmeasured()
        if_hidden, first, objective = self.location, None, None
        self.converged = False
        for number in range(_ROUNDS):
            if objective is None or markers.continuous:
                seen = self.nodes(markers, self.location, params, self.count)
                hidden = self.nodes(unmeasured, if_hidden, params, self.count)
                objective = Objective(self.outcome, markers, seen, hidden)
            if number:
                params = self._refresh(objective.seen, params)
            with np.errstate(all="ignore"):
                begun = objective(params)
            first = begun.seen.complete_information if first is None else first
            found = self._maximize(begun, tol=1.0 if number else 10.0, maxiter=30)
            at, before = begun if number else found.at, if_hidden
            self.location = self.location.updated(objective.seen.scores, at.seen.weights)
            if_hidden = if_hidden.updated(objective.hidden.scores, at.hidden.weights)
            moved, params = found.params - params, found.params
            settled = abs(moved @ found.at.information @ moved) < _SETTLED
            if number and settled and found.converged and before.is_near(if_hidden):
                self.converged = True
                break
        assert first is not None
        if np.abs(found.remaining_step).max() > 1e-3:  # to tell a slow finish from separation
            found = self._maximize(found.at, tol=1e-9, maxiter=60)
        return found, first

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
        markers, subjects = self.markers, len(self.ranks)
        if markers.continuous:
            return Draw(self._metropolis(own, theirs, rng), own)
        placed = markers.place(np.arange(markers.cells)[:, None], np.empty((0, 1, 1)), theirs)
        weights = normalize(placed.log_mass + self.outcome.loglike(self._enumerated, own))[0]
        chosen = choose(weights, self._by_id(rng.random((1, subjects))))
        values = markers.values([np.take_along_axis(each, chosen, 0) for each in placed.working])
        return Draw(values, own, self._enumerated, chosen)

    def _by_id(self, numbers: Floats) -> Floats:
        """Deal random numbers out by id, so that the order of the rows makes no difference."""
        return numbers if self._in_order else numbers.take(self.ranks, axis=-1)

    def _propose(
        self, own: Floats, theirs: Floats, rng: np.random.Generator
    ) -> tuple[dict[str, Floats], Floats]:
        """Return independent proposals, and the log of the target's density over theirs."""
        markers, shape = self.markers, (_PROPOSALS, len(self.ranks))
        standard = self._by_id(rng.standard_normal((markers.continuous, *shape)))
        cells, log_ratio = np.zeros((1, 1), dtype=np.intp), (standard**2).sum(axis=0) / 2
        if markers.cells > 1:
            cells = choose(self._cell_shares, self._by_id(rng.random(shape)))
            log_ratio -= np.log(np.take_along_axis(self._cell_shares, cells, 0))
        scores, log_density = self.location.take(cells).scores(standard)
        placed = markers.place(cells, scores, theirs)
        values = markers.values(placed.working)
        log_ratio += log_density
        log_ratio += placed.log_mass
        log_ratio += self.outcome.loglike(self._prepare(values), own)
        return values, log_ratio

    def _metropolis(
        self, own: Floats, theirs: Floats, rng: np.random.Generator
    ) -> dict[str, Floats]:
        """Correct near-exact proposals, until hardly anyone is still at the first of them."""
        current: dict[str, Floats] = {}
        held = np.full(len(self.ranks), -np.inf)
        moves = np.zeros(len(held), dtype=np.intp)
        for _ in range(_MAX_BATCHES):
            values, log_ratio = self._propose(own, theirs, rng)
            current = current or {name: each[:1].copy() for name, each in values.items()}
            slack = self._by_id(rng.standard_exponential(log_ratio.shape))
            for number, ratio in enumerate(log_ratio):
                accepted = ratio + slack[number] > held
                moves += accepted
                held = np.where(accepted, ratio, held)
                for name, each in current.items():
                    np.copyto(each[0], values[name][number], where=accepted)
            if np.count_nonzero(moves < 2) <= _UNMOVED * len(moves):
                break
        return current
