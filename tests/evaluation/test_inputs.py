"""What users bring: the same result as clean input, or a clear refusal."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import twophase as tp
from tests.evaluation.cohorts import SURVIVAL, bernoulli, cox, every_measure, small
from tests.inputs.test_real_data import READERS

DATA = small()
DESIGN = bernoulli(DATA)
CLEAN = every_measure(DATA, DESIGN)
EXPENSIVE = ["x", "risk", "other"]


def outside(value):
    return lambda d: d.assign(**{name: d[name].where(d["sampled"], value) for name in EXPENSIVE})


HARMLESS = {
    "shuffled": lambda d: d.sample(frac=1, random_state=1),
    "string index": lambda d: d.set_axis("row " + d["id"].astype(str).rename(None)),
    "two-level index": lambda d: d.set_axis(pd.MultiIndex.from_arrays([d.index % 3, d.index])),
    "string ids": lambda d: d.assign(id="P" + (999 - d["id"]).astype(str)),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "unused level": lambda d: d.assign(group=pd.Categorical(d["group"], ["a", "b", "c"])),
    "empty outside": outside(np.nan),
    "coded outside": outside(-99),
    "empty rows": lambda d: d.reindex(range(len(d) + 3)),
    "rounding": lambda d: d.assign(time=d["time"] * (1 + 1e-12 * (d["id"] % 3 - 1))),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_differences(name):
    data = HARMLESS[name](DATA)
    untouched = data.copy()
    assert_allclose(every_measure(data, bernoulli(data)), CLEAN, rtol=1e-7)
    assert_frame_equal(data, untouched)


@pytest.mark.parametrize("kind", READERS)
def test_files(kind, tmp_path):
    (write, read), path = READERS[kind], tmp_path / f"cohort.{kind.split()[-1]}"
    write(outside(np.nan)(DATA), path)
    assert_allclose(every_measure(read(path), DESIGN), CLEAN, rtol=1e-7)


def test_only_the_sampled_rows():
    assert_allclose(every_measure(DATA[DATA["sampled"]].reset_index(drop=True), DESIGN), CLEAN)


@pytest.mark.parametrize("unit", [365.25, 1e-3])
def test_the_unit_of_time(unit):
    data = DATA.assign(time=DATA["time"] * unit, entry=DATA["entry"] * unit)
    assert_allclose(every_measure(data, DESIGN, at=6 * unit), CLEAN, rtol=1e-7)


def test_sampling_everyone_is_having_no_design():
    everyone = bernoulli(DATA.assign(sampled=True, chance=1.0))
    data = DATA.drop(columns=["sampled", "chance"])
    assert_allclose(every_measure(data, everyone, estimator="ipw"), every_measure(data, None))


def test_entry_at_zero_is_no_entry():
    assert_allclose(
        every_measure(DATA.assign(entry=0), DESIGN), every_measure(DATA, DESIGN, entry=None)
    )


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (1, 2000), (250, 0)])
def test_the_scale_of_a_score(scale, shift):
    score, shared = (
        (DATA["x"] * scale + shift)[::-1],
        {"design": DESIGN, "entry": "entry", **SURVIVAL},
    )
    assert tp.concordance(DATA, score=score, **shared).estimate == pytest.approx(CLEAN[0, 0])
    slope = tp.calibration_slope(DATA, score=score, **shared)
    assert_allclose([slope.estimate * scale, slope.bse * scale], CLEAN[4], rtol=1e-7)


@pytest.mark.parametrize(
    "event",
    [
        DATA["event"] == 1,
        DATA["event"].astype("category"),
        DATA["event"].map({0: " No", 1: "YES "}),
    ],
)
def test_indicators(event):
    data = DATA.assign(**{"rechute à 5 ans": event})
    index = tp.concordance(data, "time", "rechute à 5 ans", "x", DESIGN, entry="entry")
    assert index.estimate == CLEAN[0, 0]
    assert tp.roc(data, event, "x").auc.estimate == tp.roc(DATA, "event", "x").auc.estimate


def test_ordered_categories_are_a_score():
    grade = pd.cut(DATA["x"], [-9, -0.5, 0.5, 9], labels=["low", "middle", "high"])
    assert (
        tp.roc(DATA, "event", grade).auc.estimate
        == tp.roc(DATA, "event", grade.cat.codes).auc.estimate
    )


def test_an_event_at_time_zero_counts():
    earlier = DATA.assign(time=DATA["time"] - 1)
    found = tp.brier_score(earlier, risk="risk", at=5, **SURVIVAL).estimate
    assert found == pytest.approx(tp.brier_score(DATA, risk="risk", at=6, **SURVIVAL).estimate)


def test_follow_up_that_ends_at_the_time_of_the_risks():
    closed = DATA.assign(
        time=DATA["time"].clip(upper=6.5), event=DATA["event"] * (DATA["time"] < 7)
    )
    for censoring in ("km", "~ z"):
        found, expected = (
            tp.brier_score(data, risk="risk", at=6.5, censoring=censoring, **SURVIVAL).estimate
            for data in (closed, DATA)
        )
        assert found == pytest.approx(expected, rel=1e-10 if censoring == "km" else 0.03)


def test_extreme_linear_predictors():
    extreme = DATA.assign(x=np.where(DATA.index < 4, 900 * (-1) ** DATA.index, DATA["x"]))
    assert np.isfinite(tp.evaluate(cox(DATA, None), 6, data=extreme).to_frame()).all(axis=None)


CALLS = {
    "concordance": lambda d, g: tp.concordance(
        d, score="risk", design=g, entry="entry", **SURVIVAL
    ),
    "brier": lambda d, g: tp.brier_score(d, risk="risk", at=6, design=g, entry="entry", **SURVIVAL),
    "roc": lambda d, g: tp.roc(d, score="risk", at=6, design=g, entry="entry", **SURVIVAL),
    "added": lambda d, g: tp.added_value("z", "risk", data=d, design=g, entry="entry", **SURVIVAL),
    "evaluate": lambda d, g: tp.evaluate(cox(DATA, None, "risk", entry=True), data=d, design=g),
}
FIRST = DATA.index == DATA["sampled"].idxmax()
FAULTS = {
    "== 2": lambda d: d.assign(event=d["event"] + 1),
    "adjust_for_nonresponse": lambda d: d.assign(risk=d["risk"].mask(FIRST)),
    "<0.5": lambda d: d.assign(risk=d["risk"].astype(object).mask(FIRST, "<0.5")),
    "several rows|overlap": lambda d: pd.concat([d, d[FIRST]], ignore_index=True),
    "lacks 1 subject": lambda d: d[~FIRST],
    "(?i)subtract": lambda d: d.assign(time=pd.Timestamp("2020") + pd.to_timedelta(d["time"], "D")),
    "entry": lambda d: d.assign(entry=d["time"]),
    "negative": lambda d: d.assign(time=d["time"].mask(FIRST, -1)),
    "infinite|between 0 and 1": lambda d: d.assign(risk=d["risk"].mask(FIRST, np.inf)),
    "no events": lambda d: d.assign(event=0),
}


@pytest.mark.parametrize("call", CALLS)
def test_faults_are_refused(call):
    for message, spoil in FAULTS.items():
        with pytest.raises((ValueError, TypeError), match=message):
            CALLS[call](spoil(DATA), DESIGN)


@pytest.mark.parametrize("call", CALLS)
def test_a_design_without_weights_is_refused(call):
    with pytest.raises(ValueError, match="Sieve"):
        CALLS[call](DATA, tp.ResidualExtremes(DATA, "sampled"))


@pytest.mark.parametrize("call", CALLS)
def test_rows_dropped_with_no_design_are_counted(call):
    with pytest.warns(tp.MissingDataWarning, match="Dropped 1 row"):
        result = CALLS[call](DATA.assign(risk=DATA["risk"].mask(FIRST)), None)
    assert "Dropped 1 row" in str(result.summary())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"risk": 100 * DATA["risk"]}, "divide percentages"),
        ({"at": 1826}, "follow-up ends"),
        ({"at": None}, "Give at="),
        ({"at": [3, 6]}, "a column of risks for each time"),
        ({"start": 6}, "after 6"),
        ({"censoring": "cox"}, "~ age"),
        ({"censoring": "~ z + I(2 * z)"}, "collinear"),
        ({"outcome": "event"}, "outcome= alone"),
        ({"weights": "chance"}, "weights"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tp.brier_score(DATA, **{"risk": "risk", "at": 6, **SURVIVAL} | options)


def test_a_thin_early_risk_set_is_refused_until_start_is_given():
    data = DATA.assign(time=DATA["time"] + 40, entry=DATA["entry"] + 40)
    data.loc[0, ["entry", "time", "event"]] = 30, 35, 1
    shared = {"risk": "risk", "entry": "entry", **SURVIVAL}
    with pytest.raises(ValueError, match="start="):
        tp.brier_score(data, at=46, **shared)
    found = tp.brier_score(data, at=46, start=40, **shared)
    assert found.estimate == pytest.approx(tp.brier_score(DATA[1:], at=6, **shared).estimate)


def test_a_score_that_separates_has_no_slope():
    with pytest.warns(tp.SeparationWarning):
        slope = tp.calibration_slope(DATA, outcome="event", score=DATA["event"] + DATA["risk"] / 2)
    assert np.isnan(slope.estimate)
    assert "withheld" in str(slope.summary())


def test_cases_with_no_control_in_their_group_are_refused():
    with pytest.raises(ValueError, match="wider groups"):
        tp.roc(DATA, "event", "x", adjust="id")


def test_size_limits():
    with pytest.raises(ValueError, match="limit is 1,000"):
        tp.calibration(DATA, outcome="event", risk="risk", groups=10**9)
    with pytest.raises(ValueError, match="limit is 100"):
        tp.baseline_table(DATA, "id", categorical="id")
