"""The cohort's distribution of the imputed variables, for a formula's centres and quantiles."""

from __future__ import annotations

import numpy as np
import pandas as pd

from twophase._inputs.formulas.memory import Represented
from twophase._inputs.rows import Rows
from twophase.designs.population import FITTED
from twophase.imputation.cohort import ImputedCohort
from twophase.imputation.joint import Joint

_ROWS = 200_000  # which leaves an SD a Monte Carlo error of about 0.2%
_MOST_COPIES = 100


def completed_cohort(cohort: ImputedCohort, joint: Joint, data: pd.DataFrame) -> Represented:
    """Return copies of the cohort, each completed at the model's estimates."""
    # The terms are fixed before the fit is given its seed, and must be the same for every seed.
    rng, template = np.random.default_rng(0), cohort.template
    used = data[data.columns.intersection(template.terms.formula.columns)]
    copies = []
    for _ in range(min(-(-_ROWS // len(data)), _MOST_COPIES)):
        draw = joint.draw_given(joint.params[: joint.split], joint.params[joint.split :], rng)
        values = {name: own[0] for name, own in draw.values.items()}
        copies.append(cohort.fill(used, values).take(template.sample.rows))
    return Represented(Rows(pd.concat(copies)), source=FITTED)
