"""A finished design or measure shares no memory with what its user can edit."""

import pickle

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from tests.evaluation.cohorts import SURVIVAL, cox, logistic, small


def case_cohort(c, data, id):
    return tp.CaseCohort(data, c("event"), c("sampled"), c("band"), id=id)


def shared(c, data, id):
    return {"time": c("time"), "event": c("event"), "design": case_cohort(c, data, id)}


MAKERS = {
    "Stratified": lambda c, d, id: tp.Stratified(d, c("sampled"), c("band"), id=id),
    "Stratified.draw": lambda c, d, id: tp.Stratified.draw(d, 50, c("band"), id=id),
    "Bernoulli": lambda c, d, id: tp.Bernoulli(d, c("sampled"), c("chance"), id=id),
    "weights": lambda c, d, id: tp.Bernoulli(d, c("sampled"), weights=c("wt"), id=id),
    "Bernoulli.draw": lambda c, d, id: tp.Bernoulli.draw(d, c("chance"), id=id),
    "CaseCohort": case_cohort,
    "CaseControl": lambda c, d, id: tp.CaseControl(d, c("event"), c("sampled"), c("band"), id=id),
    "GoodnessOfFit": lambda c, d, id: tp.GoodnessOfFit(d, c("sampled"), c("chance"), id=id),
    "GoodnessOfFit.draw": lambda c, d, id: tp.GoodnessOfFit.draw(
        d, c("event"), c("risk"), c("time"), 0.5, id=id
    ),
    "ResidualExtremes": lambda c, d, id: tp.ResidualExtremes.draw(
        d, c("x"), 40, spread=c("chance"), id=id
    ),
    "ResponsePattern": lambda c, d, id: tp.ResponsePattern(
        d, c("id"), c("event"), c("sampled"), [c("chance")] * 3
    ),
    "calibrated": lambda c, d, id: case_cohort(c, d, id).calibrate("~ z", d),
    "nonresponse": lambda c, d, id: case_cohort(c, d, id).adjust_for_nonresponse(
        d, c("observed"), c("site")
    ),
    "response model": lambda c, d, id: case_cohort(c, d, id).adjust_for_nonresponse(
        d, c("observed"), model="~ z"
    ),
    "roc": lambda c, d, id: tp.roc(d, c("event"), c("x"), adjust=c("band"), id=id),
    "roc at a time": lambda c, d, id: tp.roc(
        d, score=c("x"), time=c("time"), event=c("event"), at=6, censoring="~ z", id=id
    ),
    "calibration": lambda c, d, id: tp.calibration(d, outcome=c("event"), risk=c("risk"), id=id),
    "decision curve": lambda c, d, id: tp.decision_curve(
        d, risk=c("risk"), at=6, entry=c("entry"), thresholds=d["chance"][:3], **shared(c, d, id)
    ),
    "concordance": lambda c, d, id: tp.concordance(d, score=c("x"), **shared(c, d, id)),
    "table": lambda c, d, id: tp.baseline_table(d, c("x"), by=c("band")),
    "added columns": lambda c, d, id: tp.added_value(c("x"), c("z"), 6, data=d, **SURVIVAL, id=id),
    "evaluate": lambda c, d, id: tp.evaluate(cox(d, None, "x + offset(z)", id=id), 6),
    "other data": lambda c, d, id: tp.evaluate(logistic(small(), None), data=d, id=id),
    "added fits": lambda c, d, id: tp.added_value(*(logistic(d, None, t) for t in ("x", "x + z"))),
}


@pytest.mark.parametrize("id", ["id", None])
@pytest.mark.parametrize("given", ["names", "series", "arrays"])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_editing_the_data_in_place_changes_nothing(make, given, id):
    frame = small().drop(columns="group")
    frame = frame.assign(band=frame["id"] % 2, site=frame["id"] % 3, wt=1 / frame["chance"])
    frame = frame.assign(observed=frame["id"] % 7 > 0, label=frame["id"] * 2)
    arrays = {name: column.to_numpy(copy=True) for name, column in frame.items()}
    data = pd.DataFrame(arrays, pd.Index(arrays["label"], copy=False), copy=False)
    column = {"names": str, "series": data.get, "arrays": arrays.get}[given]
    finished = make(column, data, id and column(id))
    before = pickle.dumps(finished)
    for values in arrays.values():
        values[:] = np.roll(values, 1)
    data.index.name = "renamed"
    assert (data["x"].to_numpy() != frame["x"].to_numpy()).any()
    assert pickle.dumps(finished) == before


def test_a_published_model_keeps_its_coefficients():
    coefficients = pd.Series({"Intercept": -2.0, "age": 0.1})
    model = tp.PublishedModel(coefficients)
    coefficients.iloc[1] = 5.0
    assert list(model.coefficients) == [-2.0, 0.1]
