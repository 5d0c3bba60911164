"""Centres, scales and quantiles are the cohort's, under every estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import twophase as tp
from tests.formulas.studies import (
    MODELS,
    SURVIVAL,
    case_cohort,
    cohort,
    design_of,
    fit,
    measured,
    model,
)
from twophase._inputs.rows import Rows

EVERY_MODEL = pytest.mark.parametrize("name", MODELS)


def columns(made, **values):
    """Return what a model makes of some values, without the intercept."""
    rows = cohort().head(len(next(iter(values.values())))).assign(**values)
    return made.terms.covariates(Rows(rows)).exog[:, made.terms.has_intercept :]


def centre_and_scale(made, name):
    at_zero, at_one = columns(made, **{name: [0.0, 1.0]})[:, 0]
    return at_zero / (at_zero - at_one), 1 / (at_one - at_zero)


def weighted(design):
    x, weights = cohort()["x"].to_numpy()[design.sample], design.sample_weights
    mean = np.average(x, weights=weights)
    return mean, np.sqrt(weights @ (x - mean) ** 2 / weights.sum())


def cox(terms, data, design, **options):
    return tp.CoxPH.from_formula(f"{SURVIVAL} ~ {terms}", data, design, **options)


PER_SD = [
    "standardize(V)",
    "I((V - V.mean()) / V.std(ddof=0))",
    "I((V - np.mean(V)) / np.std(V, axis=0))",
    "I(center(V) / sqrt(mean(center(V)^2)))",
]


@EVERY_MODEL
@pytest.mark.parametrize("term", PER_SD)
def test_a_column_known_for_everyone_gives_the_whole_cohorts(name, term):
    age = cohort()["age"]
    made = model(name, term.replace("V", "age") + " + x")
    assert_allclose(centre_and_scale(made, "age"), [age.mean(), age.std(ddof=0)])


@EVERY_MODEL
@pytest.mark.parametrize("term", PER_SD)
def test_a_marker_gives_the_weighted_samples(name, term):
    made = model(name, term.replace("V", "x") + " + age")
    assert_allclose(centre_and_scale(made, "x"), weighted(design_of(name)))


def test_the_sample_alone_would_mislead():
    sampled = cohort().iloc[case_cohort().sample]
    assert sampled["x"].mean() > 1.05 * weighted(case_cohort())[0]


@EVERY_MODEL
@pytest.mark.parametrize(
    "term",
    [
        "pd.qcut(V, 5, labels=False)",
        "cut(V, c(-Inf, quantile(V, 1:4 / 5), Inf), labels=FALSE)",
        "np.searchsorted(np.percentile(V, [20, 40, 60, 80]), V)",
    ],
)
def test_a_quintile_holds_a_fifth_of_the_cohort(name, term):
    design = design_of(name)
    of_age = columns(model(name, term.replace("V", "age") + " + x"), age=cohort()["age"])[:, 0]
    assert_allclose(of_age - of_age.min(), pd.qcut(cohort()["age"], 5, labels=False))
    of_x = columns(model(name, term.replace("V", "x")), x=cohort()["x"])[design.sample, 0]
    weights = design.sample_weights
    shares = np.bincount((of_x - of_x.min()).astype(int), weights) / weights.sum()
    assert_allclose(shares, 0.2, atol=weights.max() / weights.sum())


def test_per_sd_is_the_coefficient_times_the_sd_in_wilms(wilms):
    design = tp.CaseCohort(wilms, "event", "subcohort", strata="local_unfavorable")
    plain, scaled = (cox(term, wilms, design).fit() for term in ("age", "scale(age)"))
    assert wilms["age"].std() == pytest.approx(2.60, abs=0.01)
    assert_allclose(scaled.params, plain.params * wilms["age"].std())
    assert_allclose(scaled.bse, plain.bse * wilms["age"].std())
    assert "scale 2.59" in " ".join(scaled.notes)


@pytest.mark.parametrize("fill", [-99, 0, 1.1, "not measured", "noise"])
def test_what_fills_a_marker_outside_the_sample_is_not_taken_for_it(fill):
    fill = np.random.default_rng(1).normal(0, 5, len(cohort())) if fill == "noise" else fill
    design = case_cohort()
    made = cox("standardize(x)", measured(design, cohort().astype({"x": object}), fill), design)
    assert_allclose(centre_and_scale(made, "x"), weighted(design))


def test_a_frame_of_only_the_sampled_rows_gives_the_weighted_samples():
    design = case_cohort()
    made = cox("standardize(x)", cohort().iloc[design.sample], design)
    assert_allclose(centre_and_scale(made, "x"), weighted(design))


def test_each_statistic_of_a_term_has_its_own_source():
    made = cox("I((x - x.mean()) * age.std())", measured(case_cohort()), case_cohort())
    expected = weighted(case_cohort())[0], 1 / cohort()["age"].std()
    assert_allclose(centre_and_scale(made, "x"), expected)


def test_a_statistic_of_the_controls():
    design, data = case_cohort(), cohort().assign(control=lambda d: d["event"] == 0)
    controls = data.iloc[design.sample].query("control")["x"]
    made = cox("I(x - median(x[control]))", measured(design, data), design)
    assert_allclose(controls.median(), data["x"][design.sample] - made.exog[:, 0])


@pytest.mark.parametrize("design", [None, case_cohort()])
def test_a_subgroup_keeps_the_cohorts_scale_as_in_r(design):
    made = cox("scale(age)", cohort(), design, subset=cohort()["age"] > 50)
    assert_allclose(centre_and_scale(made, "age"), cohort()["age"].agg(["mean", "std"]))


def test_a_response_is_cut_at_the_cohorts_median():
    design, data = case_cohort(), cohort()
    made = tp.GLM.from_formula("age > median(age) ~ x", measured(design), design, family="binomial")
    assert_allclose(made.endog, (data["age"] > data["age"].median())[design.sample])
    as_column = measured(design).assign(old=data["age"] > data["age"].median())
    same = tp.GLM.from_formula("old ~ x", as_column, design, family="binomial").fit()
    own = tp.evaluate(made.fit(), data=measured(design), design=design)
    pd.testing.assert_frame_equal(
        own.to_frame(), tp.evaluate(same, data=as_column, design=design).to_frame()
    )


@pytest.mark.parametrize("name", ["Cox", "GLM", "conditional", "sieve Cox", "imputed Cox"])
def test_any_function_of_a_known_column_is_the_cohorts(name):
    data = cohort().assign(by_hand=stats.zscore(cohort()["age"].rank()))
    own, by_hand = fit(name, "stats.zscore(age.rank()) + x"), fit(name, "by_hand + x", data)
    assert_allclose(own.params, by_hand.params, rtol=1e-6)


@pytest.mark.parametrize("name", ["Cox", "sieve Cox", "imputed Cox"])
@pytest.mark.parametrize(
    "term", ["rank(x)", "stats.zscore(x)", "I(x / stats.iqr(x))", "I(x / sum(x))"]
)
def test_what_weights_cannot_compute_asks_for_numbers(name, term):
    with pytest.raises(ValueError, match="Give the numbers"):
        model(name, term)


def test_a_minimum_needs_no_weights():
    made = model("Cox", "log(x + min(x[x > 0]) / 2)")
    x = cohort()["x"][case_cohort().sample]
    assert_allclose(made.exog[:, 0], np.log(x + x.min() / 2))


def test_knots_stay_those_of_the_sampled_rows():
    sampled = cohort().iloc[case_cohort().sample]
    for term in ("bs(age, df=5)", "ns(age, 3)", "cr(age, df=4)", "poly(age, 2)", "rcs(age, 4)"):
        assert_allclose(model("Cox", term).exog, cox(term, sampled, None).exog)


def test_raking_and_reopening_keep_the_scale():
    raked = pickle.loads(pickle.dumps(tp.rake(fit("Cox", "standardize(x)"), impute="x ~ age")))
    assert_allclose(centre_and_scale(raked.model, "x"), weighted(raked.design))


def test_with_many_out_of_reach_the_weights_cannot_give_them():
    data = cohort().assign(block=cohort()["id"] % 400)
    with pytest.warns(tp.WeightWarning):
        design = tp.NestedCaseControl.draw(data, "time", "event", match="block", id="id", rng=1)
    build = tp.ConditionalLogit.from_formula
    with pytest.raises(ValueError, match=r"no chance of selection.*scale\(x, center="):
        build(f"{SURVIVAL} ~ scale(x)", measured(design, data), design)
    given = build(
        f"{SURVIVAL} ~ scale(x, center=1, scale=2) + scale(age)", measured(design, data), design
    )
    assert_allclose(centre_and_scale(given, "x"), [1, 2])


@pytest.fixture(scope="module")
def extremes():
    """A sample of the extreme residuals, for which there are no weights, and whose SD is far too large."""
    rng = np.random.default_rng(11)
    data = pd.DataFrame({"id": np.arange(4000), "z": rng.normal(size=4000)})
    data["x"] = 0.5 * data["z"] + rng.normal(size=4000)
    data["y"] = data["x"] + data["z"] + rng.normal(size=4000)
    design = tp.ResidualExtremes.draw(data, data["y"] - 1.5 * data["z"], 1000, id="id")
    assert data["x"][design.is_sampled].std() > 1.2 * data["x"].std()
    return data, design


FITTED = {
    "sieve": (tp.SieveGLM, {"expensive": "x"}),
    "imputation": (tp.MultipleImputation, {"model": tp.GLM, "impute": "x ~ z"}),
}


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("name", FITTED)
def test_with_no_weights_they_are_the_fitted_distributions(extremes, name, declared):
    (data, design), (kind, options) = extremes, FITTED[name]

    def values(terms):
        frame = measured(design, data)
        made = kind.from_formula(f"y ~ {terms} + z", frame, design if declared else None, **options)
        assert "the fitted distribution" in made.term_notes[0]
        return made.terms.covariates(Rows(data)).exog[:, 1]

    # Three standard errors of a quarter of the cohort.
    assert_allclose([values("scale(x)").mean(), values("scale(x)").std()], [0, 1], atol=0.07)
    groups = values("pd.qcut(x, 5, labels=False)").astype(int)
    assert_allclose(np.bincount(groups) / len(groups), 0.2, atol=0.04)


def test_below_a_detection_limit_they_are_the_fitted_distributions():
    data = measured(case_cohort())
    data = data.assign(low=data["x"] < 0.8, x=data["x"].where(data["x"] >= 0.8))
    options = {
        "model": tp.CoxPH,
        "impute": "log(x) ~ age",
        "detection_limit": 0.8,
        "below_limit": "low",
    }
    formula = f"{SURVIVAL} ~ scale(log(x)) + age"
    made = tp.MultipleImputation.from_formula(formula, data, case_cohort(), **options)
    scaled = columns(made, x=cohort()["x"])[:, 0]
    assert_allclose(
        [scaled.mean(), scaled.std()], [0, 1], atol=0.15
    )  # 0.7 if those below were left out


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("term", ["scale(V)", "pd.qcut(V, 4)", "I(V > median(V))"])
@pytest.mark.parametrize("column", ["age", "x"])
def test_splitting_follow_up_changes_nothing(column, term, declared):
    design = case_cohort() if declared else None
    data, term = measured(design) if declared else cohort(), term.replace("V", column)
    rows = tp.split_follow_up(data, "time", "event", [0.3, 0.6, 1])
    options = {"estimator": "ipw", "id": "id"}
    split = tp.CoxPH.from_formula(f"Surv(entry, time, event) ~ {term}", rows, design, **options)
    assert_allclose(split.fit().params, cox(term, data, design, **options).fit().params, rtol=1e-7)


@pytest.mark.parametrize("name", FITTED)
def test_a_subgroup_keeps_the_scale_of_the_cohorts_fitted_distribution(extremes, name):
    (data, design), (kind, options) = extremes, FITTED[name]
    everyone, part = (
        kind.from_formula("y ~ scale(x) + z", measured(design, data), design, **options, subset=own)
        for own in (None, data["z"] > 0)
    )
    assert part.term_notes == everyone.term_notes


@pytest.mark.parametrize(
    "term", ["I(age.rank() / len(age) > 0.5 | stage == 4)", "pd.qcut(age.rank(method='first'), 4)"]
)
def test_ranks_and_their_cut_points_are_both_the_cohorts(term):
    whole = cox(term, cohort(), None).exog
    assert_allclose(cox(term, cohort(), case_cohort()).exog, whole[case_cohort().sample])


@pytest.mark.parametrize(
    "term", ["I(x / sd(x[event == 0]))", "I(x / np.std(a=x[event == 0], ddof=1))"]
)
def test_the_sd_among_non_cases_needs_no_outcome_in_new_rows(term):
    fitted, sampled = fit("Cox", term), cohort().iloc[case_cohort().sample]
    per_unit = fitted.predict({"x": 1.0}).item() / fitted.params.item()
    assert 1 / per_unit == pytest.approx(sampled.query("event == 0")["x"].std(), rel=0.003)
