"""How a statistic that uses a fitted Cox model moves with the weights that the model was fitted to."""

from __future__ import annotations

from twophase._numerics.arrays import Floats
from twophase._numerics.newton import solve_information
from twophase._numerics.partial_likelihood import PartialLikelihoodAt


class HazardInfluence:
    """The chain rule through a Cox model's coefficients and baseline, at its maximum ``at``."""

    def __init__(self, at: PartialLikelihoodAt) -> None:
        self.at = at
        self.score_parts = at.score_parts()

    def parts(self, on_predictor: Floats, on_jumps: Floats) -> tuple[Floats, Floats]:
        """Return a statistic's derivatives in the event weights (1-by-D) and risk weights (1-by-n).

        The arguments are its derivatives in each row's linear predictor, in the rows' original
        order, and in the baseline hazard's jump at each slot.
        """
        at = self.at
        per_event = at.sets.by_event(on_jumps)
        gradient = at.likelihood.x @ on_predictor[at.sets.order] - at.means @ (at.jumps * per_event)
        direction = solve_information(at.information, gradient)
        event_part, risk_part = at.hazard_parts(per_event[None])
        return (
            event_part + direction @ self.score_parts[0],
            risk_part + direction @ self.score_parts[1],
        )
