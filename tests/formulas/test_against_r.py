"""Formulas give R's columns. reference.R draws the formulas and writes R's answers."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from twophase._inputs.rows import Rows

HERE = Path(__file__).parent
DATA = pd.read_csv(HERE / "reference.csv")
R = json.loads((HERE / "reference.json").read_text("utf-8"))
# Each names its cause: R's model would depend on the order of the levels, or a factor is constant.
CLEAR = "R would then hold an effect at zero|has the single value"


def model(terms):
    return tp.GLM.from_formula(f"y ~ {terms}", DATA)


@cache
def refusal(terms):
    try:
        return None, model(terms)
    except ValueError as error:
        return error, None


@pytest.mark.parametrize("part", range(6))
def test_drawn_formulas_have_rs_column_space_or_a_clear_error(part):
    probes = DATA.filter(like="probe").to_numpy()
    for space in R["spaces"][part::6]:
        error, made = refusal(space["terms"])
        if error:
            with pytest.raises(ValueError, match=CLEAR):
                raise error
            continue
        x = made.exog[:, made.exog.any(axis=0)]
        basis, sizes, _ = np.linalg.svd(x / np.linalg.norm(x, axis=0), full_matrices=False)
        basis = basis[:, sizes > 1e-9]
        assert basis.shape[1] == space["rank"], space["terms"]
        held = ((basis.T @ probes) ** 2).sum(axis=0)
        assert_allclose(held, space["held"], rtol=1e-6, err_msg=space["terms"])
        if "rank(" not in space["terms"]:
            assert_allclose(rebuilt(made, DATA[5:7]), made.exog[5:7], atol=1e-9)


def rebuilt(made, rows):
    return made.terms.covariates(Rows(rows)).exog


def test_nearly_all_drawn_formulas_are_accepted():
    refused = [refusal(space["terms"])[0] is not None for space in R["spaces"]]
    assert len(refused) >= 500
    assert np.mean(refused) <= 0.05


@pytest.mark.parametrize("terms", R["columns"])
def test_everyday_functions_give_rs_very_columns(terms):
    made, shown = model(terms), np.array(R["shown"]) - 1
    assert_allclose(made.exog[shown, 1:], R["columns"][terms], rtol=1e-8, atol=1e-10)
    for row in shown:
        assert_allclose(rebuilt(made, DATA.iloc[[row]]), made.exog[[row]], atol=1e-10)
