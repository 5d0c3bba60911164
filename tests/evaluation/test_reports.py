"""The table of characteristics, summaries and plots."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.evaluation.cohorts import bernoulli, cox, small

DATA = small(300)
DESIGN = bernoulli(DATA)


def test_characteristics_with_no_design_are_the_plain_ones():
    table = tp.baseline_table(DATA, ["x", "group", "sampled"], by="event").to_frame()
    cases = DATA[DATA["event"] == 1]
    quartiles = np.quantile(cases["x"], [0.25, 0.5, 0.75], method="averaged_inverted_cdf")
    found = table.loc[("x", "", "event = 1"), ["estimate", "sd", "q1", "median", "q3"]]
    assert_allclose(found, [cases["x"].mean(), cases["x"].std(), *quartiles])
    assert table.loc[("group", "b", "event = 1"), "count"] == (cases["group"] == "b").sum()
    assert table.loc[("sampled", "yes", "Overall"), "estimate"] == DATA["sampled"].mean()


def test_whole_weights_are_repeated_rows():
    data = DATA.assign(sampled=(DATA["event"] == 1) | (DATA["id"] % 2 == 0))
    data["chance"] = np.where(data["event"], 1, 0.5)
    repeated = data.loc[data.index.repeat(data["sampled"] * (2 - data["event"]))].reset_index()
    columns = ["count", "estimate", "q1", "median", "q3"]
    found, expected = (
        tp.baseline_table(frame, ["x", "group"], design).to_frame()[columns]
        for frame, design in [(data, bernoulli(data)), (repeated, None)]
    )
    assert_allclose(found, expected)


def test_missing_values_and_codes_get_their_own_lines():
    data = DATA.assign(x=DATA["x"].mask(DATA["z"] > 1), stage=DATA["id"] % 3 + 1)
    table = tp.baseline_table(data, ["x", "stage"], categorical="stage").to_frame()["estimate"]
    assert list(table.index.get_level_values("level")) == ["", "(missing)", "1", "2", "3"]
    assert_allclose(table.iloc[:2], [data["x"].mean(), (DATA["z"] > 1).mean()])


def test_numbers_that_arrived_as_text_are_refused():
    with pytest.raises(ValueError, match=r"<0\.5.*categorical="):
        tp.baseline_table(DATA.assign(x=DATA["x"].astype(str).mask(DATA["x"] < 0, "<0.5")), "x")


def test_labels_stay_text():
    name = "=<b>50% & more_"
    data = DATA.assign(**{name: DATA["risk"]})
    for result in (
        tp.baseline_table(data, name),
        tp.roc(data, "event", name),
        tp.calibration(data, outcome="event", risk=name),
        tp.decision_curve(data, outcome="event", risk=name, thresholds=0.3),
        tp.added_value("x", name, data=data, outcome="event"),
    ):
        summary = result.summary()
        assert "&lt;b&gt;50% &amp; more" in summary.as_html()
        assert r"50\% \& more\_" in summary.as_latex()
        assert "'=<b>" in summary.as_csv()


def test_intervals_stay_in_range_and_widen():
    area = tp.roc(DATA[:25], "event", "x").auc
    (lower, upper), (wide_lower, wide_upper) = area.conf_int(), area.conf_int(0.001)
    assert 0 < wide_lower < lower < area.estimate < upper < wide_upper < 1


@pytest.fixture(scope="module")
def evaluation():
    return tp.evaluate(cox(DATA, DESIGN), 6, cv=3, rng=1)


def drawn(line):
    return pd.DataFrame(line.get_xydata())


def test_roc_plot(evaluation, axes):
    curve = evaluation.roc()
    assert_allclose(drawn(curve.plot(axes).lines[-1]), curve.curve)
    assert f"{evaluation['auc at 6'].estimate:.3f}" in axes.get_legend().get_texts()[0].get_text()


def test_calibration_plot(evaluation, axes):
    curve = evaluation.calibration(groups=4)
    assert_allclose(drawn(curve.plot(axes).lines[-1]), curve.curve[["predicted", "observed"]])


def test_decision_plots_share_their_reference_lines(axes):
    added = tp.added_value(cox(DATA, DESIGN, "z"), cox(DATA, DESIGN), 6, thresholds=0.3)
    added.plot_decision_curves(ax=axes, thresholds=[0.2, 0.3])
    names = [text.get_text() for text in axes.get_legend().get_texts()]
    assert names == ["Treat all", "Treat none", "Base", "Extended"]
    expected = added.to_frame().loc["net_benefit(0.3) at 6", "extended"]
    assert axes.lines[-1].get_ydata()[-1] == pytest.approx(expected)
