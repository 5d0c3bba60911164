"""What a design declares about how it chose its subjects."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from twophase._inputs.columns import Groups
from twophase._numerics.arrays import Bools, Floats, Ints

WORKING_RISK = "working risk"  # the name under which a design records its working model's score


@dataclass(frozen=True)
class Selection:
    """What selection depended on. Each array has a value for each of the design's subjects.

    Attributes
    ----------
    outcome_names : the columns of the outcome, the event's first; none if the design does not know.
    is_case : who has that outcome, where it is yes or no.
    cells : the groups that were sampled from separately, by outcome where there is one.
    baseline : by name, the other variables that selection used, such as strata.
    outcome_dependent : by name, probabilities that were given, and so may involve any variable.
    working_score, working_residual : a working model's linear predictor, which is free of the
        outcome, and the outcome less what that model expects.
    has_sets, set_members : whether controls were matched to cases one by one; and, where the sets
        are known, each member's set and subject.
    pattern_probabilities : each subject's chance had it responded at no, some and all visits.
    """

    outcome_names: tuple[str, ...] = ()
    is_case: Bools | None = None
    cells: Groups | None = None
    baseline: dict[str, Any] = field(default_factory=dict)
    outcome_dependent: dict[str, Floats] = field(default_factory=dict)
    working_score: Floats | None = None
    working_residual: Floats | None = None
    has_sets: bool = False
    set_members: tuple[Ints, Ints] | None = None
    pattern_probabilities: Floats | None = None
