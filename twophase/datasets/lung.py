"""A simulated cohort shaped like the Lung Health Study's."""

from __future__ import annotations

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Floats, Ints, group_sums
from twophase._numerics.marginalized.intercepts import Predictors
from twophase._numerics.marginalized.series import Series
from twophase._support.messages import check_count

LUNG_FORMULA = (
    "y ~ snp + within(smk) + between(smk) + visit + female + cigs + packyears + age + bmi"
    " + snp:within(smk)"
)

# The published full-cohort estimates. The intercept was not published; this one gives the
# published prevalence.
LUNG_PARAMS = {
    "Intercept": -2.51,
    "snp": -0.08,
    "within(smk)": 1.25,
    "between(smk)": 2.05,
    "visit": 0.0,
    "female": -0.15,
    "cigs": 0.16,
    "packyears": 0.11,
    "age": 0.08,
    "bmi": 0.0,
    "snp:within(smk)": -0.57,
    "gamma": 0.53,
    "log_sigma": 0.82,
}

_STUDY_SIZE = 3932
_MAX_SIZE = 5_000_000
_ATTENDANCE = np.array([3932, 3859, 3845, 3930]) / _STUDY_SIZE
_NEVER_SOMETIMES_ALWAYS_SMOKING = np.array([750, 623, 2559]) / _STUDY_SIZE
_SMOKING_IF_SOMETIMES = np.array([0.68, 0.56, 0.44, 0.37])
_LEVELS = (0.0, 0.05, 0.25, 0.5, 0.75, 0.95, 1.0)
# Published percentiles between an assumed minimum and maximum, then the centre and the unit.
_BASELINE = {
    "cigs": ((3, 10, 20, 30, 40, 55, 80), 30, 10),
    "packyears": ((6, 17, 28, 37, 50, 76, 120), 40, 10),
    "age": ((35, 37, 43, 49, 54, 58, 60), 50, 10),
    "bmi": ((17, 20, 23, 25, 28, 33, 40), 25, 5),
}


def lung_cohort(
    size: int = _STUDY_SIZE, *, rng: int | np.random.Generator | None = None
) -> pd.DataFrame:
    """Simulate smokers seen at up to four annual visits, as in the Lung Health Study.

    No row is a real person's. The covariates follow the study's published summaries, and are
    independent of each other. The responses follow a marginalized transition model with the
    mean ``LUNG_FORMULA`` and the parameters ``LUNG_PARAMS``.

    Parameters
    ----------
    size : int
        The number of subjects.
    rng : int or numpy.random.Generator, optional
        The source of randomness.

    Returns
    -------
    pandas.DataFrame
        One row a visit, with ``id``; ``visit`` (the year, 0 to 3); ``y`` (chronic bronchitis);
        ``snp`` (a T allele, the expensive variable); ``smk`` (smoking at this visit); ``female``;
        ``cigs`` (tens a day, from 30); ``packyears`` (tens, from 40); ``age`` (decades, from 50)
        and ``bmi`` (units of 5 kg/m2, from 25).
    """
    size, generator = check_count("size", size, limit=_MAX_SIZE), np.random.default_rng(rng)
    subject, visit = np.nonzero(generator.random((size, len(_ATTENDANCE))) < _ATTENDANCE)
    columns = {
        "snp": (generator.random(size) < 0.76).astype(np.int64)[subject],
        "smk": _smoking(size, generator)[subject, visit],
        "female": (generator.random(size) < 0.37).astype(np.int64)[subject],
    }
    baseline = {
        name: ((np.interp(generator.random(size), _LEVELS, percentiles) - centre) / unit)[subject]
        for name, (percentiles, centre, unit) in _BASELINE.items()
    }
    visits = np.bincount(subject)
    between = (group_sums(subject, columns["smk"].astype(np.float64), size) / visits)[subject]
    within = columns["smk"] - between
    terms: dict[str, Floats | Ints | float] = {
        **columns,
        **baseline,
        "Intercept": 1.0,
        "visit": visit,
        "within(smk)": within,
        "between(smk)": between,
        "snp:within(smk)": columns["snp"] * within,
    }
    eta = np.zeros(len(subject))
    for name in list(LUNG_PARAMS)[:-2]:
        eta += LUNG_PARAMS[name] * terms[name]
    gamma, sigma = np.full(len(eta), LUNG_PARAMS["gamma"]), np.exp([LUNG_PARAMS["log_sigma"]])
    response = Series(visits, latent=True).simulate(Predictors(eta, gamma, sigma), generator)
    return pd.DataFrame(
        {"id": subject + 1, "visit": visit, "y": response.astype(np.int64), **columns, **baseline}
    )


def _smoking(size: int, generator: np.random.Generator) -> Ints:
    """Draw each subject's smoking at every visit, redrawing until the switchers do switch."""
    habit = generator.choice(3, size, p=_NEVER_SOMETIMES_ALWAYS_SMOKING)
    smoking = np.repeat((habit == 2)[:, None], len(_ATTENDANCE), axis=1)
    pending = np.flatnonzero(habit == 1)
    while pending.size:
        drawn = generator.random((len(pending), len(_ATTENDANCE))) < _SMOKING_IF_SOMETIMES
        smoking[pending] = drawn
        pending = pending[drawn.all(axis=1) | ~drawn.any(axis=1)]
    return smoking.astype(np.intp)
