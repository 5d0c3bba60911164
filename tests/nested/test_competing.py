"""Risks under competing events, and weighted curves: against R and numerical influence values."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.nested.cohorts import REFERENCE, cohort, draw, split_rows

pytestmark = pytest.mark.filterwarnings("ignore::twophase.WeightWarning")
ONSET, DEATH = "Surv(entry, time, event) ~ x + z", "Surv(entry, time, death) ~ z + strata(sex)"
PROFILES = pd.DataFrame({"x": [0.5, -1], "z": [1, 0], "sex": ["m", "f"], "from": [1, 2.5]})
TIMES = [5, 8]


def cox(formula, data, design=None, estimator="ipw", **options):
    return tp.CoxPH.from_formula(formula, data, design, estimator=estimator, **options).fit()


def weighted(data, weights):
    """A design with these weights, times a constant that no estimate depends on."""
    return tp.Bernoulli(data, weights > 0, 0.5 / np.maximum(weights, 0.9), id="id")


def numerical_influence(estimate, weights, step=1e-6):
    base, values = estimate(weights), {}
    for row in np.flatnonzero(weights):
        values[row] = (estimate(weights + step * (np.arange(len(weights)) == row)) - base) / step
    return pd.DataFrame(values).T.reindex(range(len(weights)), fill_value=0).to_numpy()


def with_two_causes(wilms):
    odd = wilms["id"] % 2
    return wilms.assign(first=wilms["event"] * (1 - odd), second=wilms["event"] * odd)


def test_risk_agrees_with_r(wilms):
    data = with_two_causes(wilms)
    first, second = (
        cox(f"Surv(time, {name}) ~ unfavorable + age", data, ties="breslow")
        for name in ("first", "second")
    )
    risk = first.absolute_risk({"unfavorable": 1, "age": 3}, [365, 1826], competing=second)
    assert_allclose(risk["risk"], REFERENCE["competing"], rtol=1e-6)


@pytest.mark.parametrize("shared", [True, False])
def test_the_variance_is_that_of_numerical_influence_values(shared):
    data = cohort(70, rate=0.08)
    design = draw(data, entry="entry", also_sampled="death" if shared else None)
    weights, ones = design.weights.to_numpy(), np.ones(len(data))

    def risk(onset, death):
        return onset.absolute_risk(PROFILES, TIMES, "from", death, intervals=False)[
            "risk"
        ].to_numpy()

    onset, death = cox(ONSET, data, design), cox(DEATH, data, design if shared else None)
    own = numerical_influence(lambda w: risk(cox(ONSET, data, weighted(data, w)), death), weights)
    other = numerical_influence(
        lambda w: risk(onset, cox(DEATH, data, weighted(data, w))), weights if shared else ones
    )
    if shared:
        expected = design.covariance(own + other).diagonal()
    else:
        expected = design.covariance(own).diagonal() + (
            other * (other + 2 * weights[:, None] * own)
        ).sum(0)
    assert_allclose(
        onset.absolute_risk(PROFILES, TIMES, "from", death)["se"] ** 2, expected, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("model", "options", "rtol"),
    [(tp.CoxPH, {"estimator": "ipw"}, 1e-7), (tp.CoxPH, {}, 1e-3), (tp.ConditionalLogit, {}, 1e-7)],
)
def test_a_negligible_competitor_changes_nothing(model, options, rtol):
    data = cohort().assign(o=0.0)
    fit = model.from_formula(ONSET, data, draw(data, entry="entry", match="sex"), **options).fit()
    death, profiles = cox(f"{DEATH} + offset(o)", data), PROFILES.assign(o=-60)
    assert_allclose(*(fit.absolute_risk(profiles, TIMES, "from", c) for c in (death, None)), rtol)


@pytest.mark.parametrize("model", [tp.CoxPH, tp.ConditionalLogit])
@pytest.mark.parametrize("rate", [0.03, 1.0])
@pytest.mark.parametrize("competitor", ["z + strata(sex)", "1"])
def test_many_profiles_at_once_are_each_as_if_alone(model, rate, competitor):
    data, profiles = cohort(rate=rate).assign(entry=0), cohort(3000, seed=1).assign(start=0.2)
    onset = model.from_formula(ONSET, data, draw(data, entry="entry")).fit()
    death = cox(f"Surv(entry, time, death) ~ {competitor}", data)
    chosen = profiles.sort_values("x").iloc[[*range(0, 3000, 100), -1]]
    together, apart = (
        onset.absolute_risk(each, [0.2, 1, 3], "start", death, extend=True)
        for each in (profiles, chosen)
    )
    assert_allclose(together.loc[chosen.index], apart, rtol=1e-7)


def test_the_causes_risks_add_up():
    data = cohort()
    data["lost"] = (data["event"] + data["death"] == 0) & (data["site"] == 0)
    fits = [cox(f, data) for f in (ONSET, DEATH, "Surv(entry, time, lost) ~ 1")]
    risks = [
        f.absolute_risk(PROFILES, TIMES, 1, [g for g in fits if g is not f])["risk"] for f in fits
    ]
    hazards = [f.cumulative_hazard(PROFILES, TIMES, 1)["hazard"] for f in fits]
    assert_allclose(sum(risks), -np.expm1(-sum(hazards)))


def test_subjects_are_matched_however_each_fit_knows_them(axes):
    data = cohort()
    onset = cox(ONSET, data, draw(data, entry="entry"))
    expected = onset.absolute_risk(PROFILES, TIMES, 1, cox(DEATH, data))
    shuffled = data.sample(frac=1, random_state=0).reset_index(drop=True)
    for death in (cox(DEATH, shuffled), cox(DEATH, split_rows(shuffled), id="id")):
        assert_allclose(onset.absolute_risk(PROFILES, TIMES, 1, death), expected)
    assert len(onset.plot_risk(PROFILES, TIMES, 1, death, ax=axes).lines) == 2


def test_awkward_profiles():
    data = cohort()
    design = draw(data, entry="entry", also_sampled="death")
    onset, death = cox(ONSET, data, design), pickle.loads(pickle.dumps(cox(DEATH, data, design)))
    extreme = 700 / onset.params["x"]
    profiles = pd.DataFrame(
        {"x": [extreme, -extreme, np.nan, 0, 0], "z": 0, "sex": [*"fff", None, "m"]}
    )
    risks = onset.absolute_risk(profiles, 8, 1, death)
    assert risks["risk"].isna().tolist() == [False, False, True, True, False]
    assert risks["risk"].iloc[0] > 0.95
    assert 0 < risks["risk"].iloc[1] < 1e-290
    assert np.isfinite(risks.iloc[[0, 1, 4]]).all(axis=None)
    assert_allclose(onset.absolute_risk(profiles[4:], [1, 8], 1, death).iloc[0], [1, 0, 0, 0, 0])
    for fit in (onset, death):
        fit.remove_data()
    assert_allclose(
        onset.absolute_risk(profiles, 8, 1, death, intervals=False)["risk"], risks["risk"]
    )


def test_fits_that_do_not_compete_are_refused():
    data = cohort()
    onset = cox(ONSET, data, draw(data, entry="entry"))
    for competitor, message in [
        (onset, "other events"),
        (cox("Surv(entry, time, event + death) ~ z", data), "have the event of two"),
        (cox("Surv(time - entry, death) ~ z", data), "different times"),
        (
            cox(DEATH, data, tp.CaseCohort.draw(data, "death", 80, id="id", rng=1)),
            "share one design",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            onset.absolute_risk(PROFILES, 5, 1, competitor)
    with pytest.raises(TypeError, match="fitted survival models"):
        onset.absolute_risk(PROFILES, 5, 1, "death")


def test_curves_agree_with_r(wilms):
    data = with_two_causes(wilms).assign(entry=np.floor(wilms["time"] * (wilms["id"] % 3) / 4))
    design = tp.Bernoulli(data, data["id"] > 0, 1 / (1 + data["id"] % 4))
    survival = tp.kaplan_meier(
        data, "time", "event", entry="entry", by="unfavorable", design=design
    )
    incidence = tp.cumulative_incidence(data, "time", "first", "second", design=design)
    for curves, name in ((survival, "kaplan_meier"), (incidence, "incidence")):
        for column, expected in REFERENCE[name].items():
            assert_allclose(curves.to_frame([365, 1826])[column], expected, rtol=1e-8)


@pytest.mark.parametrize("kind", ["nested", "case-cohort"])
def test_a_curves_variance_follows_the_design(kind):
    data = cohort(70, rate=0.08)
    design = draw(data, entry="entry")
    if kind == "case-cohort":
        design = tp.CaseCohort.draw(data, "event", 30, id="id", rng=1)

    def table(design, data=data):
        options = {"entry": "entry", "by": "sex", "start": 1, "design": design}
        return tp.cumulative_incidence(data, "time", "event", "death", **options).to_frame(TIMES)

    influence = numerical_influence(
        lambda w: table(weighted(data, w))["risk"].to_numpy(), design.weights.to_numpy()
    )
    assert_allclose(table(design)["se"] ** 2, design.covariance(influence).diagonal(), rtol=1e-4)
    assert_allclose(table(design, data[design.sampled][::-1]), table(design))


def test_kaplan_meier_by_hand():
    data = pd.DataFrame({"t": [3, 0, 0.1 * 3 * 10, 3, 5, 1], "e": [1, 1, 1, 0, 0, 0]})
    table = tp.kaplan_meier(data, "t", "e").to_frame([0, 2.9, 3, 5, 6])
    assert_allclose(table["survival"], [5 / 6, 5 / 6, 5 / 12, 5 / 12, np.nan])
    assert_allclose(table["se"][2], 5 / 12 * np.sqrt(1 / 30 + 2 / 8))  # Greenwood's
    assert_allclose(table["at_risk"], [6, 4, 4, 1, 0])
    assert_allclose(tp.kaplan_meier(data, "t", "e", start=2).to_frame()["survival"], [0.5])


@pytest.mark.parametrize("competing", [None, "death"])
@pytest.mark.parametrize("rate", [0.03, 3.0])
@pytest.mark.filterwarnings("ignore::twophase.ExtrapolationWarning")
def test_split_rows_and_a_design_of_everyone_give_the_same_curve(competing, rate):
    data = cohort(rate=rate)

    def table(data, **options):
        options |= {"entry": "entry", "by": "sex", "start": 1}
        return tp.cumulative_incidence(data, "time", "event", competing, **options).to_frame()

    everyone = tp.Stratified(data, data["id"] > 0, cohort_size=len(data))
    assert_allclose(table(split_rows(data), id="id"), table(data), atol=1e-12)
    assert_allclose(table(data, design=everyone), table(data), atol=1e-12)


def test_bands_plots_and_summaries(axes):
    data = cohort(600)
    data["label"] = data["sex"].map({"f": "<b>$x$", "m": "m"}).mask(data.index == 0, "no events")
    data.loc[0, "event"] = 0
    curves = tp.kaplan_meier(data, "time", "event", by="label")
    pointwise, band = curves.to_frame(TIMES), curves.to_frame(TIMES, simultaneous=True, rng=1)
    assert (band.loc["m", "lower"] < pointwise.loc["m", "lower"]).all()
    assert (band.loc["m", "upper"] > pointwise.loc["m", "upper"]).all()
    curves.plot(axes, simultaneous=True, rng=1).figure.savefig(io.BytesIO())
    assert [len(axes.lines), len(axes.collections)] == [3, 3]
    assert "&lt;b&gt;$x$" in curves.summary().as_html()
    assert str(pickle.loads(pickle.dumps(curves)).summary()) == str(curves.summary())


def test_a_curve_begins_at_the_first_entry(axes):
    data = pd.DataFrame({"entry": [40, 41, 42], "t": [43, 44, 45], "e": [1, 0, 0]})
    curve = tp.kaplan_meier(data, "t", "e", entry="entry")
    assert_allclose(curve.to_frame([30, 40, 43])["survival"], [np.nan, 1, 2 / 3])
    assert curve.plot(axes).get_xlim() == (40, 45)


def test_a_curve_that_ends_before_others_enter_is_reported():
    data = pd.DataFrame({"entry": [0, 2, 2], "t": [1, 3, 4], "e": [1, 1, 0]})
    with pytest.warns(tp.ExtrapolationWarning, match="start="):
        tp.kaplan_meier(data, "t", "e", entry="entry")
    later = tp.kaplan_meier(data, "t", "e", entry="entry", start=2).to_frame([1, 3])
    assert_allclose(later["survival"], [np.nan, 0.5])
