"""A simulated breast cancer cohort, like the younger women of the NYU Women's Health Study."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri

from twophase._numerics.arrays import Floats
from twophase._support.messages import check_count
from twophase._support.parallel import Seed

MAX_SIZE = 10_000_000
_EFFECTS = {
    "age": 0.028,
    "menarche": -0.034,
    "biopsy": 0.431,
    "pregnancy": -0.105,
    "relative": 0.541,
    "white": 0.347,
}
_SHARES = {"biopsy": 0.162, "pregnancy": 0.591, "relative": 0.164, "white": 0.632}
_RATE, _SHAPE = 0.002, 0.929


def breast_cohort_effects(marker_effect: float = 0.2) -> pd.Series:
    """Return the true log hazard ratios of ``breast_cohort``."""
    return pd.Series(_EFFECTS | {"marker": marker_effect})


def breast_cohort_risk(
    profiles: pd.DataFrame, time: ArrayLike, marker_effect: float = 0.2
) -> Floats:
    """Return the true risk by ``time`` of women with the covariates of ``breast_cohort``."""
    effects = breast_cohort_effects(marker_effect)
    eta = profiles[effects.index].to_numpy(np.float64) @ effects.to_numpy()
    return -np.expm1(-((_RATE * np.asarray(time)) ** _SHAPE) * np.exp(eta))


def breast_cohort(
    size: int = 6550,
    marker_effect: float = 0.2,
    *,
    censoring_rate: float = 0.044,
    correlation: float = 0.0,
    rng: Seed = None,
) -> pd.DataFrame:
    """Simulate a cohort in which about 11% develop breast cancer. No row is a real person.

    The covariates have the means and spreads published for the study, and by default are
    independent. The baseline cumulative hazard is (0.002 t)^0.929, at uncentred covariates.

    Parameters
    ----------
    size : int
        The number of women.
    marker_effect : float
        The log hazard ratio of the marker, which is standard normal.
    censoring_rate : float
        The yearly rate of loss to follow-up, which in any case ends at 25 years.
    correlation : float
        The latent correlation of ``biopsy``, ``relative`` and ``white``. At 0.15 their shares
        among the cases are the study's too.
    rng : int or Generator, optional

    Returns
    -------
    DataFrame
        ``id``, ``time`` (years), ``event``, ``age`` at enrolment, age at ``menarche``, a benign
        ``biopsy``, a full-term ``pregnancy``, a ``relative`` with breast cancer, ``white``, and
        the expensive ``marker``.
    """
    size, generator = check_count("size", size, limit=MAX_SIZE), np.random.default_rng(rng)
    if not 0 <= correlation <= 1:
        raise ValueError(f"correlation must be from 0 to 1; got {correlation!r}.")
    covariates = {
        "age": generator.normal(42.8, 4.11, size),
        "menarche": generator.normal(12.5, 1.53, size),
        **{name: (generator.random(size) < p).astype(np.int64) for name, p in _SHARES.items()},
        "marker": generator.standard_normal(size),
    }
    if correlation:
        common = np.sqrt(correlation) * generator.standard_normal(size)
        for name in ("biopsy", "relative", "white"):
            latent = common + np.sqrt(1 - correlation) * generator.standard_normal(size)
            covariates[name] = (latent < ndtri(_SHARES[name])).astype(np.int64)
    effects = _EFFECTS | {"marker": marker_effect}
    eta = np.sum([effect * covariates[name] for name, effect in effects.items()], axis=0)
    onset = (generator.standard_exponential(size) * np.exp(-eta)) ** (1 / _SHAPE) / _RATE
    censoring = np.minimum(generator.exponential(1 / censoring_rate, size), 25.0)
    outcome = {"time": np.minimum(onset, censoring), "event": (onset <= censoring).astype(np.int64)}
    return pd.DataFrame({"id": np.arange(1, size + 1), **outcome, **covariates})
