"""Messages name the real cause, and their advice is safe to follow."""

import re

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.contract.case import cohort
from tests.contract.test_contract import CASES, fitted

PolarsFrame = type("DataFrame", (), {"__module__": "polars.dataframe.frame", "to_pandas": None})
POLARS = r"must be a pandas DataFrame; got polars\.DataFrame\. Convert it with \.to_pandas\(\)"


@pytest.mark.parametrize("name", CASES)
def test_a_frame_of_another_library(name):
    case = CASES[name]
    with pytest.raises(TypeError, match=POLARS):
        case.fit("x + z", PolarsFrame())
    with pytest.raises(TypeError, match=POLARS):
        fitted(name, "default").predict(PolarsFrame())


def test_a_frame_of_another_library_outside_a_model():
    for read in (tp.kaplan_meier, tp.CaseCohort):
        with pytest.raises(TypeError, match=POLARS):
            read(PolarsFrame(), "time", "event")


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        (tp.GLM, "{} ~ x", {"family": "binomial"}),
        (tp.GLM, "{} ~ x", {}),
        (tp.CoxPH, "Surv(time, {}) ~ x", {}),
        (tp.ConditionalLogit, "{} ~ x", {"groups": "group"}),
    ],
)
def test_following_the_advice_on_cases_and_controls(model, formula, options):
    data = cohort().assign(status=lambda frame: frame["event"].map({0: "control", 1: "case"}))
    with pytest.raises(ValueError, match="which value counts") as error:
        model.from_formula(formula.format("status"), data, **options)
    advice = re.search("write (.*) in a formula", str(error.value))[1]
    advised, right = (
        model.from_formula(formula.format(outcome), data, **options).fit()
        for outcome in (advice, "event")
    )
    assert_allclose(advised.params, right.params)


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        (["Control", "Case"], "if it is 'Case', "),
        (["relapse", "well"], "status == <that value>"),
        (["alive", "dead"], "status == <that value>"),
        ([1, 2], "if it is 2, "),
        ([0, 1, 9], "if it is 1, .* make any code for unknown missing"),
    ],
)
def test_no_value_is_guessed_to_be_the_event(values, advice):
    data = pd.DataFrame({"status": values, "time": 1.0})
    with pytest.raises(ValueError, match=advice):
        tp.kaplan_meier(data, "time", "status")
