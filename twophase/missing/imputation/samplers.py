"""Draws of the imputed variables given the outcome, at given parameters."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.candidate_scores import choose, normalize
from twophase.missing.imputation.objective import ObjectiveAt
from twophase.missing.imputation.scores import Location
from twophase.protocols.outcome_likelihood import Draw, OutcomeLikelihood

_PROPOSALS = 2
_MAX_BATCHES = 60
_UNMOVED = 0.025  # after one batch; each further batch lowers it
_EVEN_SHARE = 0.05  # of the proposals of cells, so that none is out of reach


def prepare(outcome: OutcomeLikelihood, values: dict[str, Floats]) -> Any:
    """Rebuild the model's terms at some candidates, or say what to do if that fails."""
    try:
        return outcome.prepare(values)
    except ValueError as error:
        raise ValueError(
            f"The model's terms cannot be evaluated at every value that may be imputed "
            f"({error}) For a positive variable, write impute='log(x) ~ ...'; otherwise put "
            "the transformed value in a column, and impute that."
        ) from error


class _Sampler:
    def __init__(self, at: ObjectiveAt, ranks: Ints) -> None:
        self._outcome, self._markers = at.objective.outcome, at.objective.markers
        self._ranks, self._in_order = ranks, bool((np.diff(ranks) > 0).all())

    def _by_id(self, numbers: Floats) -> Floats:
        """Deal random numbers out by id, so that the order of the rows makes no difference."""
        return numbers if self._in_order else numbers.take(self._ranks, axis=-1)


class Enumeration(_Sampler):
    """Exact draws of categories, from every combination of their levels."""

    def __init__(self, at: ObjectiveAt, ranks: Ints) -> None:
        super().__init__(at, ranks)
        self._nodes = at.objective.seen

    def draw(self, own: Floats, theirs: Floats, rng: np.random.Generator) -> Draw:
        """Draw at the outcome's ``own`` parameters, and the markers'."""
        nodes, markers = self._nodes, self._markers
        log_weights = self._outcome.loglike(nodes.prepared, own) + nodes.log_base
        log_weights += markers.loglike(nodes.placed, theirs)
        uniforms = self._by_id(rng.random((1, len(self._ranks))))
        chosen = choose(normalize(log_weights)[0], uniforms)
        working = [np.take_along_axis(each, chosen, 0) for each in nodes.placed.working]
        return Draw(markers.values(working), own, nodes.prepared, chosen)


class Metropolis(_Sampler):
    """Independent proposals that are nearly exact, and Metropolis steps that correct them.

    A proposal is normal, with the moments that the subject's scores have given the outcome. Its
    mean follows the outcome's parameters, by the covariance of the scores with theirs.
    """

    def __init__(self, at: ObjectiveAt, location: Location, ranks: Ints) -> None:
        super().__init__(at, ranks)
        scores, weights, cells = at.objective.seen.scores, at.seen.weights, self._markers.cells
        self._location, self._estimate = location.updated(scores, weights), at.params
        parts = [part for part in at.seen.factors[0].parts if part.residuals.ndim > 1]
        slopes = self._location.covariances(scores, weights, [part.residuals for part in parts])
        self._slopes = [
            replace(part, residuals=slope) for part, slope in zip(parts, slopes, strict=True)
        ]
        shares = weights.reshape(cells, -1, len(ranks)).sum(axis=1)
        self._cell_shares = (1 - _EVEN_SHARE) * shares + _EVEN_SHARE / cells

    def _location_at(self, own: Floats) -> Location:
        deviation, mean = own - self._estimate[: len(own)], self._location.mean.copy()
        for part in self._slopes:
            mean += part.residuals * np.dot(deviation[part.positions], part.columns)
        return replace(self._location, mean=mean)

    def _propose(
        self, location: Location, own: Floats, theirs: Floats, rng: np.random.Generator
    ) -> tuple[dict[str, Floats], Floats]:
        """Return independent proposals, and the log of the target's density over theirs."""
        markers, shape = self._markers, (_PROPOSALS, len(self._ranks))
        standard = self._by_id(rng.standard_normal((markers.continuous, *shape)))
        cells, log_ratio = np.zeros((1, 1), dtype=np.intp), (standard**2).sum(axis=0) / 2
        if markers.cells > 1:
            cells = choose(self._cell_shares, self._by_id(rng.random(shape)))
            log_ratio -= np.log(np.take_along_axis(self._cell_shares, cells, 0))
        scores, log_density = location.take(cells).scores(standard)
        placed = markers.place(cells, scores, theirs)
        values = markers.values(placed.working)
        log_ratio += log_density
        log_ratio += placed.log_mass
        log_ratio += self._outcome.loglike(prepare(self._outcome, values), own)
        return values, log_ratio

    def draw(self, own: Floats, theirs: Floats, rng: np.random.Generator) -> Draw:
        """Take steps until hardly anyone is still at the first proposal."""
        location, count = self._location_at(own), len(self._ranks)
        values, log_ratio = self._propose(location, own, theirs, rng)
        current = {name: each[0] for name, each in values.items()}
        held, unmoved = log_ratio[0], np.ones(count, dtype=bool)
        for batch in range(1, _MAX_BATCHES):
            for number in range(batch == 1, _PROPOSALS):
                slack = self._by_id(rng.standard_exponential(count))
                accepted = log_ratio[number] + slack > held
                unmoved &= ~accepted
                held = np.where(accepted, log_ratio[number], held)
                current = {n: np.where(accepted, values[n][number], v) for n, v in current.items()}
            if np.count_nonzero(unmoved) <= _UNMOVED / min(batch, 5) * count:
                break
            values, log_ratio = self._propose(location, own, theirs, rng)
        return Draw({name: each[None] for name, each in current.items()}, own)
