"""Goodness-of-fit and extreme-residual sampling, against their definitions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import twophase as tp
from tests.sieve import cohorts

SURV = "Surv(time, event) ~ "
BASELINE = pd.DataFrame({"time": [5, 10], "survival": np.exp([-0.035, -0.07])})
PUBLISHED = tp.PublishedModel({"z1": 0.5, "z4 == 1": 0.4}, BASELINE)


def true_risk(data, times):
    return -np.expm1(-0.007 * times * np.exp(0.5 * data["z1"] + 0.4 * data["z4"]))


@pytest.fixture
def data():
    data = cohorts.cohort(1, 6, size=1200)
    return data.assign(risk=true_risk(data, data["time"]))


def draw(data, risk="risk", time="time", **options):
    return tp.GoodnessOfFit.draw(data, "event", risk, time, **{"id": "id", "rng": 1} | options)


def ids(design):
    return set(design.to_frame().query("sampled")["id"])


def test_probabilities_are_proportional_to_the_misfit(data):
    chance = draw(data, cases=60, controls_per_case=8, floor=0).probabilities
    misfit = (data["event"] - data["risk"]).abs()
    for status, size in ((0, 480), (1, 60)):
        own, distance = chance[data["event"] == status], misfit[data["event"] == status]
        assert own.sum() == pytest.approx(size)
        assert_allclose(own, np.minimum(1, (own / distance).max() * distance))
    assert (chance == 1).any()


def test_every_case_is_taken_and_the_floor_bounds_the_weights(data):
    design, cases = draw(data), data["event"] == 1
    assert design.sampled[cases].all()
    controls = design.probabilities[~cases]
    assert controls.sum() == pytest.approx(cases.sum())
    assert controls.min() == pytest.approx(0.3 * controls.mean())
    assert "0.3 of the mean probability" in str(design.summary())


def test_the_balanced_form_gives_each_stratum_the_same_numbers(data):
    design = draw(data, cases=40, controls_per_case=3, strata="z4", fixed_size=True)
    for column in (design.probabilities, design.sampled):
        assert_allclose(column.groupby([data["z4"], data["event"]]).sum(), [60, 20, 60, 20])


def test_a_fixed_size_keeps_the_probabilities():
    few = pd.DataFrame({"event": [1] * 4 + [0] * 8, "risk": np.linspace(0.05, 0.9, 12)})
    designs = [
        tp.GoodnessOfFit.draw(
            few, "event", "risk", cases=2, controls_per_case=2, fixed_size=True, rng=seed
        )
        for seed in range(500)
    ]
    drawn, chance = np.array([each.is_sampled for each in designs]), designs[0].inclusion
    assert (drawn.sum(axis=1) == 6).all()
    assert (np.abs(drawn.mean(axis=0) - chance) <= 3.5 * np.sqrt(chance * (1 - chance) / 500)).all()


@pytest.mark.parametrize("risk", [PUBLISHED, true_risk, lambda d: true_risk(d, d["time"])])
def test_every_form_of_a_known_model_gives_the_same_probabilities(data, risk):
    assert_allclose(draw(data, risk).probabilities, draw(data).probabilities)


def test_fitted_models_are_ours_or_statsmodels(data):
    ours = tp.CoxPH.from_formula(SURV + "z1 + z4", data, ties="breslow").fit()
    expected = draw(data, -np.expm1(ours.resid_martingale - data["event"])).probabilities
    assert_allclose(draw(data, ours).probabilities, expected, rtol=1e-8)
    theirs = smf.phreg("time ~ z1 + z4", data, status=data["event"]).fit()
    hazards = theirs.predict(pred_type="cumhaz").predicted_values  # one jump behind Breslow's
    assert_allclose(draw(data, theirs).probabilities, draw(data, -np.expm1(-hazards)).probabilities)

    logit = smf.logit("event ~ z1 + z4", data).fit(disp=False)
    expected = draw(data, logit.predict(data), None).probabilities
    for risk in (
        logit,
        sm.Logit(data["event"], sm.add_constant(data[["z1", "z4"]])).fit(disp=False),
        tp.GLM.from_formula("event ~ z1 + z4", data, family="binomial").fit(),
        tp.PublishedModel(logit.params),
    ):
        assert_allclose(draw(data, risk, None).probabilities, expected, rtol=1e-6)


def test_risk_counts_from_entry_and_over_a_subjects_rows(data):
    late = data.assign(entry=data["time"] / 2)
    expected = draw(data, true_risk(data, data["time"] / 2)).probabilities
    assert_allclose(draw(late, PUBLISHED, entry="entry").probabilities, expected)
    episodes = tp.split_follow_up(data, time="time", event="event", at=[3])
    assert ids(draw(episodes, PUBLISHED, entry="entry")) == ids(draw(data))


def test_the_weighted_fit_is_the_bernoulli_one_and_can_be_declared(data):
    design = draw(data)
    columns = (data, design.sampled, design.probabilities)
    first, *others = (
        tp.CoxPH.from_formula(SURV + "x + z1", data, each).fit()
        for each in (design, tp.GoodnessOfFit(*columns), tp.Bernoulli(*columns))
    )
    for other in others:
        assert_allclose([other.params, other.bse], [first.params, first.bse])


def test_a_fixed_size_with_equal_probabilities_has_the_stratified_variance(data):
    design = draw(data, floor=1, fixed_size=True)
    stratified = tp.Stratified(data, design.sampled, "event", id="id")
    assert_allclose(design.covariance(data[["x", "y"]]), stratified.covariance(data[["x", "y"]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"risk": "z1"}, "not percentages"),
        ({"risk": pd.Series([0.1])}, "does not line up"),
        ({"risk": lambda d: d["risk"].where(d["id"] > 0)}, "missing or infinite"),
        ({"risk": PUBLISHED, "time": None}, "time="),
        ({"cases": 500}, "the cohort has"),
        ({"controls_per_case": 50}, "Lower it"),
        ({"controls_per_case": 0}, "positive number"),
        ({"floor": 2}, "between 0 and 1"),
        ({"risk": PUBLISHED, "entry": "time"}, "is not before"),
    ],
)
def test_goodness_of_fit_refusals(data, options, message):
    with pytest.raises(ValueError, match=message):
        draw(data, **options)


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        (None, "Intercept"),
        (pd.DataFrame({"time": [5], "S0": [0.9]}), "needs the column"),
        (pd.DataFrame({"time": [5], "survival": [95]}), "percentages"),
        (pd.DataFrame({"time": [5, 10], "risk": [0.2, 0.1]}), "never falls"),
    ],
)
def test_published_model_refusals(baseline, message):
    with pytest.raises(ValueError, match=message):
        tp.PublishedModel({"z1": 0.5}, baseline)


def tails(values, upper, lower):
    return {*values.nlargest(upper).index, *values.nsmallest(lower).index}


def test_extremes_are_the_two_tails_of_each_stratum(data):
    assert ids(tp.ResidualExtremes.draw(data, "y", 101, id="id")) == tails(data["y"], 51, 50)
    design = tp.ResidualExtremes.draw(data, "y", {1: 30, 0: 10}, "z4", id="id")
    first, second = (rows for _, rows in data.groupby("z4")["y"])
    assert ids(design) == tails(first, 5, 5) | tails(second, 15, 15)
    spread = np.exp(data["z2"])
    design = tp.ResidualExtremes.draw(data, "z1", 100, spread=spread, id="id")
    assert ids(design) == tails(data["z1"] * spread, 50, 50)


def test_a_total_goes_where_the_residuals_are_furthest_apart(data):
    residual = data["z1"] * np.where(data["z4"], 100, 1)
    design = tp.ResidualExtremes.draw(data, residual, 60, "z4")
    assert list(design.sampled.groupby(data["z4"]).sum()) == [2, 58]


def test_a_null_model_gives_the_earliest_cases_and_the_longest_followed_controls(data):
    null = tp.CoxPH.from_formula(SURV + "1", data).fit()
    design = tp.ResidualExtremes.draw(data, null, 80, rng=1)
    sample, cases = data[design.sampled], data[data["event"] == 1]
    assert set(sample.query("event == 1").index) == set(cases["time"].nsmallest(40).index)
    assert (sample.query("event == 0")["time"] >= cases["time"].max()).sum() == 40


@pytest.mark.parametrize("kind", ["cox", "logistic", "linear"])
def test_residuals_come_from_our_fits_or_statsmodels(data, kind):
    ours, theirs = {
        "cox": lambda: (
            tp.CoxPH.from_formula(SURV + "z1", data, ties="breslow").fit(),
            smf.phreg("time ~ z1", data, status=data["event"]).fit(),
        ),
        "logistic": lambda: (
            tp.GLM.from_formula("case ~ z1", data, family="binomial").fit(),
            smf.logit("case ~ z1", data).fit(disp=False),
        ),
        "linear": lambda: (
            tp.GLM.from_formula("y ~ z1", data).fit(),
            smf.ols("y ~ z1", data).fit(),
        ),
    }[kind]()
    first, second = (tp.ResidualExtremes.draw(data, fit, 120, rng=1) for fit in (ours, theirs))
    assert_allclose(first.to_frame()["residual"], second.to_frame()["residual"], atol=0.02)
    assert first.bands == second.bands == (1 if kind == "linear" else 15)


def test_bands_set_cases_against_controls_of_the_same_risk(data):
    working = tp.GLM.from_formula("case ~ z1 + z2", data, family="binomial").fit()
    gaps = {}
    for bands in (None, 1):
        design = tp.ResidualExtremes.draw(data, working, 120, bands=bands, rng=1)
        assert data["case"][design.sampled].sum() == 60
        controls, cases = working.predict()[design.sampled].rank().groupby(data["case"]).mean()
        gaps[bands] = (controls - cases) / 60
    assert gaps[None] < 0.3 < 0.9 < gaps[1]
    design = tp.ResidualExtremes.draw(data, working, {0: 81, 1: 40}, "z4", bands=4, id="id")
    cells = (
        working.predict().groupby(data["z4"]).transform(lambda r: 4 * (r.rank() - 0.5) // len(r))
    )
    assert list(design.sampled.groupby(data["z4"]).sum()) == [81, 40]
    for _, residuals in working.resid_response.groupby([data["z4"], cells]):
        count = design.sampled[residuals.index].sum()
        assert tails(residuals, count - count // 2, count // 2) <= ids(design)


DRAWS = {
    "independent": lambda d: draw(d, PUBLISHED, strata="z4"),
    "fixed size": lambda d: draw(d, PUBLISHED, fixed_size=True),
    "tied extremes": lambda d: tp.ResidualExtremes.draw(
        d, tp.GLM.from_formula("event ~ z4 + z5", d, family="binomial").fit(), 101, id="id", rng=1
    ),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_the_draw_survives_shuffling_storage_and_other_dtypes(data, kind, tmp_path):
    design = DRAWS[kind](data)
    untidy = data.assign(event=data["event"].map({0: "no", 1: " Yes"})).sample(
        frac=1, random_state=1
    )
    untidy = untidy.set_axis([f"row {n}" for n in range(len(data))]).convert_dtypes()
    assert ids(DRAWS[kind](untidy)) == ids(design)
    design.save(tmp_path / "design.json")
    again = tp.load_design(tmp_path / "design.json")
    assert str(again.summary()) == str(design.summary())
    fits = [
        tp.SieveCoxPH.from_formula(SURV + "x + z1", data, each, expensive="x").fit()
        for each in (design, again)
    ]
    assert_allclose(fits[0].params, fits[1].params, rtol=1e-12)


def test_extremes_refusals(data):
    design = tp.ResidualExtremes.draw(data, "y", 200, rng=1)
    for weighted in (
        lambda: tp.CoxPH.from_formula(SURV + "x", data, design),
        lambda: tp.GLM.from_formula("y ~ x", data, design),
        lambda: tp.concordance(data, time="time", event="event", score="x", design=design),
        lambda: design.covariance(data["x"]),
        lambda: design.resample(1),
    ):
        with pytest.raises(ValueError, match="SieveCoxPH, SieveGLM and MultipleImputation"):
            weighted()
    for options, message in (
        ({"size": 5000}, "the cohort has 1,200"),
        ({"bands": 5}, "fitted results"),
        ({"spread": "z1"}, "must be positive"),
        ({"residual": 0 * data["y"]}, "all equal"),
        ({"residual": data["y"].where(data["id"] > 0)}, "missing or infinite"),
    ):
        with pytest.raises(ValueError, match=message):
            tp.ResidualExtremes.draw(data, **{"residual": "y", "size": 100} | options)
    with pytest.raises(ValueError, match="whole cohort"):
        tp.ResidualExtremes(data[design.sampled], design.sampled)
