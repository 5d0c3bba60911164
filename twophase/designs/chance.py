"""Whether chance can explain what a declared sample looks like."""

from __future__ import annotations

import numpy as np
from scipy.special import logit, rel_entr

from twophase._numerics.arrays import Bools, Floats

BEYOND_CHANCE = 1e-6  # evidence short of this is no ground for a refusal
_SLIGHT = np.log(1.5)  # a log odds ratio that only a huge study shows, and that no slip gives


def is_beyond_chance(drawn: Bools, chances: Floats) -> bool:
    """Say whether far too many or too few of some subjects were drawn, given each one's chance.

    Hoeffding's bound on each tail is exp(-n KL(share drawn, mean chance)). It holds for unequal
    chances, and for drawing with or without replacement.
    """
    uncertain = (chances > 0) & (chances < 1)
    if not uncertain.any():
        return False
    share, chance = drawn[uncertain].mean(), chances[uncertain].mean()
    divergence = rel_entr(share, chance) + rel_entr(1 - share, 1 - chance)
    is_slight = abs(logit(share) - logit(chance)) < _SLIGHT
    return bool(2 * np.exp(-uncertain.sum() * divergence) < BEYOND_CHANCE and not is_slight)
