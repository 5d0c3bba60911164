"""Fits at a boundary end in the same way whatever the last bits of their arithmetic.

Processors round sums and exponentials differently. Moving each number by a few units in its last
place, and shuffling the subjects, does the same on any one of them.
"""

import warnings
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.imputation.cohorts import MODELS, complete, imputing, repeated, single


def perturbed(data, rng):
    """Shuffle the subjects, and move the continuous covariates by up to two units of rounding."""
    ids = data["id"].unique()
    place = dict(zip(ids, rng.permutation(len(ids)), strict=True))
    data = data.sort_values("id", key=lambda id: id.map(place), kind="stable")
    factor = 1 + np.finfo(float).eps * rng.integers(-2, 3, len(ids))[data["id"].map(place)]
    return data.assign(**{name: data[name] * factor for name in ("x", "z", "w")})


def separated(seed, rng):
    """No case has ``flag`` or is a ``carrier``, and only cases have ``sign``."""
    data = single(400, seed).drop(columns="y").round(3)
    data["time"] = np.floor(data["time"] * 2)
    data["flag"] = data["carrier"] = 1.0 * ((data["event"] == 0) & (data["id"] % 3 == 0))
    data["sign"] = 1.0 * ((data["event"] == 1) & (data["id"] % 3 == 0))
    data["count"] = data["event"] * (1 + data["id"] % 2)
    return perturbed(data, rng)


def separated_visits(seed, rng):
    data = repeated(200, seed)
    never = data.groupby("id")["y"].transform("max") == 0
    return perturbed(data.assign(flag=1.0 * (never & (data["id"] % 3 == 0))), rng)


def unclustered_visits(seed, rng):
    """A subject's responses are less alike than chance would make them, so sigma is zero."""
    data = repeated(300, seed)
    data["y"] = 1.0 * ((data["id"] + data["visit"] + (data["dose"] > 1)) % 3 == 0)
    return perturbed(data, rng)


def explained_visits(seed, rng):
    """Only the marker makes a subject's responses alike, so sigma vanishes once it is imputed."""
    data = repeated(300, seed)
    phase = data["id"] + data["visit"] + (data["dose"] > 1)
    data["y"] = 1.0 * ((phase % 6 == 0) ^ (data["carrier"] == 1))
    return perturbed(data, rng)


def with_failed_assays(seed, rng):
    """The measured values separate, but not those that stand in for the others at the start."""
    data = separated(seed, rng)
    return data.assign(carrier=data["carrier"].mask(data["id"] % 4 == 0))


def case_cohort(data):
    return tp.CaseCohort(data, "event", "sub", id="id")


def imputed(kind, term, data):
    impute = ["x ~ w", "carrier ~ w"][: 1 + (term == "carrier")]
    return imputing(kind, f"x + z + {term}", data, case_cohort(data), impute).fit(3, rng=1)


def imputed_visits(terms, name, data, **options):
    data = data.assign(**{name: data[name].where(data["sub"])})
    return imputing("visits", terms, data, None, f"{name} ~ 1", **options).fit(
        3, rng=1, progress=False
    )


def plain(kind, terms, data, **options):
    return complete(kind, terms, data, **options).fit()


def weighted(kind, term, data, **options):
    return plain(kind, f"x + z + {term}", data, design=case_cohort(data), **options)


def poisson(data):
    return tp.GLM.from_formula("count ~ x + z + flag", data, family="poisson").fit()


def conditional(data):
    design = tp.NestedCaseControl.draw(data, "time", "event", controls_per_case=2, id="id", rng=1)
    return tp.ConditionalLogit.from_formula("Surv(time, event) ~ x + z + flag", data, design).fit()


def sieve(kind, term, data):
    response, _, options = MODELS[kind]
    model = tp.SieveCoxPH if kind == "cox" else tp.SieveGLM
    expensive = "carrier" if term == "carrier" else "x"
    formula = f"{response} ~ {expensive} + z" + f" + {term}" * (term != expensive)
    return model.from_formula(
        formula, data, case_cohort(data), expensive=expensive, **options
    ).fit()


LATENT = {"transition": None, "latent": "~ 1"}
ENDLESS = [
    *((kind, term) for kind in ("cox", "logistic") for term in ("flag", "carrier")),
    ("logistic", "sign"),
]
# The data, its analysis, and the parameter that has no finite estimate.
CASES = {
    **{
        f"{analysis.__name__} {kind} {term}": (separated, partial(analysis, kind, term), term)
        for analysis in (imputed, sieve, weighted)
        for kind, term in ENDLESS
        if (analysis, term) != (weighted, "carrier")
    },
    **{
        f"imputed {kind}, failed assays": (
            with_failed_assays,
            partial(imputed, kind, "carrier"),
            "carrier",
        )
        for kind in ("cox", "logistic")
    },
    "imputed visits sigma, explained": (
        explained_visits,
        partial(imputed_visits, "carrier", "carrier", **LATENT),
        "log_sigma",
    ),
    "cox": (separated, partial(plain, "cox", "x + z + flag"), "flag"),
    "prentice": (separated, partial(weighted, "cox", "flag", estimator="prentice"), "flag"),
    "logistic": (separated, partial(plain, "logistic", "x + z + flag"), "flag"),
    "poisson": (separated, poisson, "flag"),
    "conditional": (separated, conditional, "flag"),
    "visits flag": (separated_visits, partial(plain, "visits", "x + flag"), "flag"),
    "visits sigma": (unclustered_visits, partial(plain, "visits", "x", **LATENT), "log_sigma"),
    "imputed visits flag": (
        separated_visits,
        partial(imputed_visits, "carrier + flag", "carrier"),
        "flag",
    ),
    "imputed visits sigma": (
        unclustered_visits,
        partial(imputed_visits, "carrier", "carrier", **LATENT),
        "log_sigma",
    ),
    "imputed visits sigma, continuous": (
        unclustered_visits,
        partial(imputed_visits, "x", "x", **LATENT),
        "log_sigma",
    ),
}


def fit_perturbed(name, perturbation, cohort=1):
    make, analysis, _ = CASES[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tp.TwoPhaseWarning)
        return analysis(make(cohort, np.random.default_rng(perturbation)))


@pytest.mark.parametrize("name", CASES)
def test_rounding_does_not_change_how_a_fit_ends(name):
    endless = CASES[name][2]
    fits = [fit_perturbed(name, perturbation) for perturbation in range(5)]
    first = fits[0]
    finite = first.bse.index.drop(endless)
    for fit in fits:
        assert fit.converged
        assert list(fit.bse.index[fit.bse.isna()]) == [endless]
        assert abs(fit.params[endless]) < 100  # nothing was drawn or stepped along a flat direction
        assert_allclose(fit.params[finite], first.params[finite], atol=1e-4)
        assert_allclose(fit.bse[finite], first.bse[finite], rtol=1e-3)
