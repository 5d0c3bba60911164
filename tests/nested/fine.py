"""A cohort that can be matched as finely as one likes, with known effects."""

import numpy as np
import pandas as pd

EFFECTS = {"marker": 0.4, "age": 0.04, "smoker": 0.5}
DEATH_EFFECT = 0.4
RATE = 0.012
CLINICS = [f"c{number:03}" for number in range(400)]


def cohort(rng, size=4000):
    """Age is skewed, and the marker goes with age and with each of 400 clinics."""
    rng = np.random.default_rng(rng)
    age, clinic = 30 + rng.gamma(9, 20 / 9, size), rng.integers(400, size=size)
    smoker = 1 * (rng.random(size) < 0.3)
    marker = 0.06 * (age - 50) + 0.6 * rng.normal(size=400)[clinic] + 0.7 * rng.normal(size=size)
    eta = EFFECTS["marker"] * marker + EFFECTS["age"] * (age - 50) + EFFECTS["smoker"] * smoker
    ends = [
        rng.exponential(np.exp(-eta) / RATE),
        rng.exponential(np.exp(-DEATH_EFFECT * marker) / 0.01),
        np.minimum(rng.exponential(50, size), 10),
    ]
    first = np.argmin(ends, axis=0)
    return pd.DataFrame(
        {
            "id": np.arange(size),
            "time": np.min(ends, axis=0),
            "event": 1 * (first == 0),
            "death": 1 * (first == 1),
            "marker": marker,
            "age": age,
            "smoker": smoker,
            "band": np.digitize(age, [45, 50, 55]),
            "year": age.round(),
            "month": (12 * age).round(),
            "clinic": pd.Categorical.from_codes(clinic, CLINICS),
            "region": pd.Categorical.from_codes(clinic // 10, CLINICS[:40]),
        }
    )
