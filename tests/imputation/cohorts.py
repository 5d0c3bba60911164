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


def outcomes(eta, rng, rate=0.011):
    """Return a censored time and a binary outcome, each with about a tenth as cases."""
    size = len(eta)
    onset, censoring = rng.exponential(np.exp(-eta) / rate), rng.uniform(4, 10, size)
    return {
        "time": np.minimum(onset, censoring),
        "event": 1 * (onset <= censoring),
        "y": 1 * (rng.random(size) < expit(eta + np.log(7.5 * rate))),
    }


# Each marker given z, its effect, and the term that is analysed.
SHAPES = {
    "normal": (lambda z, r: 0.4 * z + 0.92 * r.standard_normal(len(z)), 0.5, "x"),
    "heavy tails": (lambda z, r: 0.4 * z + 0.7 * r.standard_t(4, len(z)), 0.5, "x"),
    "changing spread": (lambda z, r: r.normal(0.4 * z, 0.8 * np.exp(0.4 * z)), 0.5, "x"),
    "count": (lambda z, r: r.poisson(r.gamma(1.5, np.exp(0.3 * z))), 0.25, "x"),
    "threshold": (lambda z, r: 0.4 * z + 0.92 * r.standard_normal(len(z)), 1.0, "I(x > 0)"),
    "many zeros": (
        lambda z, r: (r.random(len(z)) < expit(0.6 * z)) * r.lognormal(0.15 * z, 0.5),
        0.5,
        "x",
    ),
    "two humps": (lambda z, r: r.normal(2.0 * (r.random(len(z)) < expit(z - 1)), 0.5), 0.5, "x"),
    "a proportion": (
        lambda z, r: r.beta(2 * expit(0.6 * z - 0.5), 2 * expit(0.5 - 0.6 * z)),
        1.5,
        "x",
    ),
}


def shaped(shape, size, rng):
    draw, effect, _ = SHAPES[shape]
    z = rng.standard_normal(size)
    x = 1.0 * draw(z, rng)
    return pd.DataFrame({"x": x, "z": z} | outcomes(effect * (x - x.mean()) + 0.4 * z, rng))


# Each outcome, given its linear predictor. The errors that are added have a variance of one.
LINEAR_OUTCOMES = {
    "normal": lambda eta, r: r.normal(eta),
    "slightly skewed": lambda eta, r: eta + r.gamma(16, 1 / 4, len(eta)),
    "skewed": lambda eta, r: eta + r.gamma(4, 1 / 2, len(eta)),
    "very skewed": lambda eta, r: eta + r.lognormal(0, 0.6, len(eta)) / 0.79,
    "slightly heavy tails": lambda eta, r: eta + r.standard_t(12, len(eta)) / 1.1,
    "heavy tails": lambda eta, r: eta + r.standard_t(4, len(eta)) / 1.41,
    "log-normal": lambda eta, r: np.exp(0.5 * r.normal(eta)),
    "a ceiling": lambda eta, r: np.minimum(r.normal(eta), 1.4),
}


def linear_cohort(outcome, size, rng):
    cohort = shaped("normal", size, rng)
    return cohort.assign(y=LINEAR_OUTCOMES[outcome](0.25 * cohort["x"] + 0.4 * cohort["z"], rng))


CONFOUNDERS = ["age", "bmi", "pressure", "smoker", "diabetes", "school"]
CONFOUNDED = " + ".join(["x", *CONFOUNDERS])
CONFOUNDED_EFFECTS = {
    "x": 0.4,
    "age": 0.3,
    "bmi": 0.25,
    "pressure": 0.25,
    "smoker": 0.5,
    "diabetes": 0.5,
    "school[T.b]": -0.4,
    "school[T.c]": -0.6,
}


def confounded(size, rng, outcome="event"):
    """A marker and six confounders, each of which 16% of the cases lack and 8% of the others."""
    age, *noise = rng.standard_normal((4, size))
    school = np.digitize(rng.logistic(-0.4 * age), [-0.7, 0.7])
    smoker = 1.0 * (rng.random(size) < expit(-0.2 - 0.5 * school))
    bmi = 0.2 * age - 0.2 * (school - 1) + 0.95 * noise[0]
    pressure = 0.35 * age + 0.3 * bmi + 0.85 * noise[1]
    diabetes = 1.0 * (rng.random(size) < expit(-1.3 + 0.4 * age + 0.5 * bmi))
    x = 0.2 * age + 0.25 * bmi + 0.4 * (smoker - 0.3) + 0.3 * diabetes + 0.85 * noise[2]
    columns = [x, age, bmi, pressure, smoker, diabetes, school == 1, school == 2]
    eta = np.dot([*CONFOUNDED_EFFECTS.values()], columns)
    data = pd.DataFrame(dict(zip(["x", *CONFOUNDERS[:-1]], columns, strict=False)))
    data = data.assign(school=np.array(["a", "b", "c"])[school], **outcomes(eta, rng))
    for name in CONFOUNDERS:
        data[name] = data[name].mask(rng.random(size) < np.where(data[outcome], 0.16, 0.08))
    return data
