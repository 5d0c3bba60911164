"""Whether the numbers at risk that came with labelled sets are those of one population."""

from __future__ import annotations

import numpy as np

from twophase._inputs.columns import Groups
from twophase._numerics.arrays import Floats, Ints
from twophase.diagnostics.findings import Finding
from twophase.models.conditional_logit.sets import LabelledSets, MatchedRows

_ZIGZAG = 0.2  # how negatively successive steps must correlate; a mixture's reach 0.5
_SURPRISING = 3.5  # standard errors
_TIE_BREAKING, _FEW_TIES = 0.02, 5  # what other software's breaking of ties can explain
SEVERAL_POPULATIONS = Finding(
    "numbers at risk",
    "at_risk jumps up and down from one set's time to the next, as if the sets were matched. Name "
    "the matched variables in strata(), or absolute risks will count the hazard once for each "
    "stratum. Under calipers, use CoxPH with a design.",
    is_concern=True,
)


def _zigzags(at_risk: Floats, times: Floats, strata: Ints) -> bool:
    """Say whether a stratum's number differs at tied times, or its steps tend to undo each other.

    One population's number does neither: it drifts.
    """
    order = np.lexsort((times, strata))
    within = np.diff(strata[order]) == 0
    steps, tied = np.diff(at_risk[order]), np.diff(times[order]) == 0
    if (within & tied & (np.abs(steps) > _TIE_BREAKING * at_risk[order[1:]])).sum() > _FEW_TIES:
        return True
    steps = steps[within & (steps != 0)]
    if not len(steps):
        return False
    steps -= steps.mean()
    threshold = max(_ZIGZAG, _SURPRISING / np.sqrt(len(steps)))
    return bool(-(steps[1:] @ steps[:-1]) > threshold * (steps @ steps))


def check_at_risk(sets: MatchedRows) -> list[Finding]:
    """Look for numbers at risk that are of several matching strata, which only risks depend on."""
    if not isinstance(sets, LabelledSets) or sets.times is None or sets.log_weights is None:
        return []
    strata = (sets.strata or Groups.single(len(sets.times))).codes
    at_risk = np.add.reduceat(np.exp(sets.log_weights), sets.starts).round()
    if _zigzags(at_risk, sets.times, strata):
        return [SEVERAL_POPULATIONS]
    return [Finding("numbers at risk", "The numbers at risk change as one population's would.")]
