"""Small cohorts whose marker x follows z and a surrogate w, and the three models of them."""

import numpy as np
import pandas as pd
from scipy.special import expit

import twophase as tp

LAYOUT = {"id": "id", "visit": "visit"}
MODELS = {
    "cox": ("Surv(time, event)", tp.CoxPH, {}),
    "logistic": ("event", tp.GLM, {"family": "binomial"}),
    "linear": ("y", tp.GLM, {}),
    "visits": ("y", tp.MarginalizedTransition, LAYOUT | {"latent": None}),
}


def single(size=500, seed=1, rate=0.03):
    rng = np.random.default_rng(seed)
    z, w, noise = rng.standard_normal((3, size))
    x = 0.4 * z + 0.6 * w + 0.7 * noise
    eta = 0.5 * x + 0.4 * z
    onset, censoring = rng.exponential(np.exp(-eta) / rate), rng.uniform(2, 10, size)
    return pd.DataFrame(
        {
            "id": 100 + np.arange(size),
            "time": np.minimum(onset, censoring),
            "event": 1 * (onset <= censoring),
            "y": eta + rng.standard_normal(size),
            "x": x,
            "z": z,
            "w": w,
            "carrier": 1.0 * (rng.random(size) < expit(x)),
            "grade": np.array(["i", "ii", "iii"])[np.digitize(x + rng.normal(size=size), [-1, 1])],
            "site": rng.choice(["north", "south"], size),
            "sub": rng.random(size) < 0.3,
        }
    )


def repeated(size=300, seed=1):
    """Three visits, some of them missed; ``dose`` changes between them."""
    rng = np.random.default_rng([seed, 1])
    data = single(size, seed).merge(pd.DataFrame({"visit": range(3)}), how="cross")
    data = data[(data["visit"] == 0) | (rng.random(len(data)) < 0.9)].reset_index(drop=True)
    data["dose"] = rng.standard_normal(len(data))
    truth = tp.MarginalizedTransition.from_formula("~ x + z", data, **LAYOUT)
    return data.assign(y=truth.simulate([-0.5, 0.5, 0.4, 0.8, 0.0], rng=rng))


def study(kind, size=None):
    """Return a cohort for the model, and a design for it."""
    if kind == "visits":
        data = repeated(size or 300)
        return data, tp.ResponsePattern.draw(data, "id", "y", probabilities=(0.3, 0.7, 0.5), rng=1)
    data = single(size or 500)
    if kind == "linear":
        return data, tp.Bernoulli(data, "sub", 0.3, id="id")
    return data, tp.CaseCohort(data, "event", "sub", id="id")


def complete(kind, terms, data, **options):
    response, model, own = MODELS[kind]
    return model.from_formula(f"{response} ~ {terms}", data, **own | options)


def imputing(kind, terms, data, design=None, impute="x ~ w", **options):
    response, model, own = MODELS[kind]
    return tp.MultipleImputation.from_formula(
        f"{response} ~ {terms}", data, design, model=model, impute=impute, **own | options
    )
