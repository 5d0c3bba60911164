"""Fits of a simulated cohort against R's MMLB 1.0, run with 100 quadrature nodes."""

import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp

DATA = Path(__file__).parent / "data"
REFERENCE = json.loads((DATA / "lung.json").read_text())
OPTIONS = {
    "ml": {},
    "acml": {},
    "wl": {"estimator": "wl"},
    "transition_only": {"latent": None},
    "latent_only": {"transition": None},
}


@pytest.mark.parametrize("key", OPTIONS)
def test_matches_mmlb(key):
    data, design, expected = pd.read_csv(DATA / "lung.csv.gz"), None, REFERENCE[key]
    if key in ("acml", "wl"):
        data["snp"] = data["snp"].where(data["sampled"] == 1)
        design = tp.ResponsePattern(data, "id", "y", "sampled", REFERENCE["probabilities"])
    fit = tp.MarginalizedTransition.from_formula(
        REFERENCE["formula"], data, design, id="id", visit="visit", **OPTIONS[key]
    ).fit()
    assert list(fit.params.index) == list(expected["params"])
    assert_allclose(fit.params, list(expected["params"].values()), atol=1e-5)
    assert_allclose(fit.bse, list(expected["bse"].values()), rtol=1e-3)
    if "llf" in expected:
        assert_allclose(fit.llf, expected["llf"], atol=1e-4, rtol=0)
