"""diagnose() finds what is wrong, and a column that no call names changes nothing."""

import doctest
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import twophase as tp
from tests.contract.case import cohort
from tests.contract.test_contract import CASES, fitted
from tests.matrix.cells import DESIGNS, make_study

SURVIVAL = "Surv(time, event) ~ x + z"


def concerns(diagnosis):
    frame = diagnosis.to_frame()
    return list(frame.index[frame["concern"]])


@pytest.mark.parametrize("name", CASES)
def test_a_right_model_raises_no_concern_and_says_the_same_when_reopened(name):
    fit = fitted(name, "default")
    diagnosis = fit.diagnose()
    assert diagnosis.concerns == []
    assert {"convergence", "separation"} < set(diagnosis.to_frame().index)
    assert str(pickle.loads(pickle.dumps(fit)).diagnose()) == str(diagnosis)


@pytest.mark.filterwarnings("ignore::twophase.WeightWarning")
@pytest.mark.parametrize("name", DESIGNS)
def test_a_design_that_was_drawn_raises_no_concern(name):
    rng = np.random.default_rng(1)
    whole = make_study(1500, rng)
    design = DESIGNS[name](whole, rng)
    assert design.diagnose(whole.data).concerns == []
    assert list(design.diagnose().to_frame().index) == ["weights"]


def test_selection_on_a_variable_that_was_not_declared():
    data = cohort(3000)
    drawn = tp.CaseCohort.draw(data, "event", {"a": 300, "b": 100, "c": 100}, strata="group", rng=1)
    data["subcohort"] = drawn.to_frame()["subcohort"].to_numpy()
    [concern] = tp.CaseCohort(data, "event", "subcohort").diagnose(data).concerns
    assert "differs from the cohort in 'group'" in concern
    assert tp.CaseCohort(data, "event", "subcohort", "group").diagnose(data).concerns == []
    assert tp.CaseCohort(data, "event", "subcohort").diagnose(data, "z").concerns == []


def test_failure_that_the_adjustment_leaves_out():
    data = cohort(3000)
    data["worked"] = np.random.default_rng(1).random(3000) > np.where(
        data["group"] == "a", 0.4, 0.1
    )
    design = tp.CaseCohort.draw(data, "event", 600, rng=1)
    assert "failed assays" in concerns(design.adjust_for_nonresponse(data, "worked").diagnose(data))
    mended = design.adjust_for_nonresponse(data, "worked", strata=["event", "group"])
    assert mended.diagnose(data).concerns == []


def test_an_effect_that_changes_with_time():
    data = cohort(3000)
    data["early"] = (data["time"] < 2) + np.random.default_rng(1).normal(size=3000)
    diagnosis = tp.CoxPH.from_formula(f"{SURVIVAL} + early", data).fit().diagnose()
    assert concerns(diagnosis) == ["proportional hazards"]
    assert "that of early most clearly" in diagnosis.concerns[0]


def test_separation_is_a_concern():
    data = cohort().assign(z=lambda d: (d["event"] == 1) & (d["z"] > 1))
    with pytest.warns(tp.SeparationWarning):
        fit = tp.GLM.from_formula("event ~ x + z", data, family="binomial").fit()
    assert "separation" in concerns(fit.diagnose())


def test_a_column_that_is_not_named_changes_nothing():
    data = cohort(2000)
    data["worked"] = data["id"] % 7 > 0
    sets = tp.NestedCaseControl.draw(data, "time", "event", id="id", rng=1).sets
    first_set = data["id"].map(sets.groupby("id")["set"].first()).fillna(0)
    busy = data.assign(
        thawed=~data["worked"] | (data["id"] % 11 == 0), box=first_set, note=[[]] * 2000
    )

    def analyse(frame):
        nested = tp.NestedCaseControl(frame, "time", "event", sets=sets, id="id")
        drawn = tp.Stratified.draw(frame, 500, "group", id="id", rng=1)
        adjusted = drawn.adjust_for_nonresponse(frame, "worked", strata="event")
        return [
            str(tp.CoxPH.from_formula(SURVIVAL, frame, d).fit().summary())
            for d in (nested, adjusted)
        ]

    assert_array_equal(analyse(busy), analyse(data))


def test_columns_that_cannot_be_compared_are_passed_over():
    data = cohort().assign(lists=[[1]] * 700, raw=[b"\xff", b"\xfe"] * 350)
    data["arrow"] = data["lists"].astype(pd.ArrowDtype(pa.list_(pa.int64())))
    design = tp.NestedCaseControl.draw(data, "time", "event", id="id", rng=1)
    assert design.diagnose(data).concerns == []


def test_users_text_stays_text():
    data = cohort().rename(columns={"z": "<b>z</b>"})
    diagnosis = tp.CaseCohort.draw(data, "event", 200, rng=1).diagnose(data, "<b>z</b>")
    assert "&lt;b&gt;z" in diagnosis.summary().as_html()
    with pytest.raises(ValueError, match="without data="):
        tp.CaseCohort.draw(data, "event", 200, rng=1).diagnose(columns="x")


@pytest.mark.parametrize("item", [tp.Diagnosis, tp.Design.diagnose, tp.Results.diagnose])
def test_the_docstrings_example(item):
    [test] = doctest.DocTestFinder(recurse=False).find(item, globs={"tp": tp, "pd": pd})
    outcome = doctest.DocTestRunner().run(test)
    assert (outcome.failed, outcome.attempted > 1) == (0, True)
