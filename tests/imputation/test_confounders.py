"""Several variables with gaps: the chain, in the whole cohort and within the sample."""

import json
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import twophase as tp
from tests.imputation.cohorts import CONFOUNDED, CONFOUNDERS, complete, imputing, repeated, single
from tests.imputation.test_pooling import COUNT, rubin

DATA = Path(__file__).parent / "data"
SURVIVAL = "Surv(time, event) ~ x + z + grade"
PROFILES = pd.DataFrame({"x": [0.0, 1.0], "z": 0.0, "grade": "ii"})


@pytest.mark.parametrize(
    ("name", "options"),
    [("whole", {}), ("within", {"within_sample": True, "estimator": "prentice"})],
)
def test_the_estimates_agree_with_smcfcs(name, options):
    data = pd.read_csv(DATA / "confounded.csv")
    theirs = json.loads((DATA / "reference.json").read_text())[name]
    design = tp.CaseCohort(data, "event", "sub")
    model = imputing("cox", CONFOUNDED, data, design, ["x ~ 1", *CONFOUNDERS], **options)
    fit = model.fit(50, rng=1, progress=False)
    assert (abs(fit.params - theirs["coef"]) < 3 * np.hypot(fit.mcse, theirs["mcse"])).all()
    assert_allclose(fit.bse, theirs["se"], rtol=0.15)


def with_gaps(data, names=("z", "grade"), share=0.1):
    """Cases lack each variable twice as often."""
    rng = np.random.default_rng(3)
    chance = share * (1 + data["event"])
    return data.assign(**{n: data[n].mask(rng.random(len(data)) < chance) for n in names})


@cache
def chained():
    data = with_gaps(single(800))
    design = tp.CaseCohort(data, "event", "sub", id="id")
    return imputing("cox", "x * z + grade", data, design, ["x ~ w", "z", "grade"]).fit(4, rng=1)


def test_convergence_is_reported_and_plotted():
    fit = chained()
    table = fit.convergence.to_frame()
    assert table["imputed"].to_dict() == {name: own.shape[1] for name, own in fit.imputed.items()}
    assert (table["memory"] <= 0.01).all()
    assert fit.facts["Cycles"] in str(fit.convergence.summary())
    assert "chain" in fit.diagnose().to_frame().index
    axes = pickle.loads(pickle.dumps(fit)).convergence.plot()
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list(table.index)
    assert len(axes.lines) == 3 * (1 + 4)


def test_any_number_of_workers_gives_the_same_chains():
    shared = chained().model.fit(4, rng=1, n_jobs=2)
    pd.testing.assert_frame_equal(shared.estimates, chained().estimates, check_exact=True)


def test_markers_that_follow_each_other_get_more_cycles():
    data = single(1500)
    data["v"] = data["x"] + 0.5 * np.random.default_rng(2).normal(size=1500)
    model = imputing("cox", "x + v", data, tp.CaseCohort(data, "event", "sub"), ["x ~ 1", "v ~ 1"])
    fit = model.fit(3, rng=1, progress=False)
    assert 5 < fit.convergence.means.shape[1] < 30
    assert_allclose(*(d["x"].corr(d["v"]) for d in (fit.completed(0), data)), atol=0.03)
    with pytest.warns(tp.ConvergenceWarning, match="After 1 cycle.*Give more cycles="):
        assert not model.fit(3, rng=1, cycles=1).converged


@pytest.mark.parametrize(
    "terms", ["x * z * grade", "I(x * z) + x + z + I(x * (grade == 'ii')) + grade"]
)
def test_terms_that_mix_imputed_variables_are_rebuilt_from_all_of_them(terms):
    data = with_gaps(single(800))
    design = tp.CaseCohort(data, "event", "sub")
    fit = imputing("logistic", terms, data, design, ["x ~ w", "z", "grade"]).fit(2, rng=1)
    again = complete("logistic", terms, fit.completed(1)).fit()
    assert_allclose(fit.estimates.loc[1], again.params, atol=1e-5)


def test_a_named_variable_with_no_gaps_is_only_a_predictor():
    data = single(500)
    design = tp.CaseCohort(data, "event", "sub")
    fit = imputing("cox", "x + z", data, design, ["x ~ w", "z"]).fit(3, rng=1)
    assert fit.convergence.names == ["x"]
    assert_allclose(fit.completed(0)["z"], data["z"])


def test_a_covariate_of_repeated_responses():
    data = repeated(400)
    gappy = data.assign(
        z=data["z"].mask(data["id"] % 8 == 0), carrier=data["carrier"].where(data["sub"])
    )
    fit = imputing("visits", "carrier + z", gappy, None, ["carrier ~ w", "z"]).fit(3, rng=1)
    full = complete("visits", "carrier + z", data).fit()
    assert ((fit.params - full.params).abs() < 3 * fit.bse).all()


@pytest.mark.parametrize("within_sample", [False, True])
def test_per_sd_of_a_covariate_with_gaps_is_the_cohorts(within_sample):
    data = single(4000, rate=0.01)
    data["z"] += data["event"]
    arguments = with_gaps(data, ["z"]), tp.CaseCohort(data, "event", "sub"), ["x ~ 1", "z"]
    plain, scaled = (
        imputing("cox", terms, *arguments, within_sample=within_sample).fit(2, rng=1)
        for terms in ("x + z", "x + scale(z)")
    )
    assert_allclose(scaled.params.iloc[1] / plain.params["z"], data["z"].std(), rtol=0.04)


def nested(data):
    return tp.NestedCaseControl.draw(data, "time", "event", controls_per_case=2, id="id", rng=1)


def case_cohort(data):
    return tp.CaseCohort(data, "event", "sub", id="id")


BINARY = "event ~ x + z + grade", case_cohort, tp.GLM
WITHIN = {
    "weighted": (SURVIVAL, case_cohort, tp.CoxPH, {}),
    "ipw": (SURVIVAL, nested, tp.CoxPH, {"estimator": "ipw"}),
    "prentice": (SURVIVAL, case_cohort, tp.CoxPH, {"estimator": "prentice"}),
    "conditional": (SURVIVAL, nested, tp.ConditionalLogit, {}),
    "logistic": (*BINARY, {"family": "binomial"}),
    "offset": (*BINARY, {"family": "binomial", "estimator": "offset"}),
}


def within(name, data, design, impute=("x", "z", "grade")):
    formula, _, model, options = WITHIN[name]
    return tp.MultipleImputation(
        formula, data, design, model=model, impute=list(impute), within_sample=True, **options
    )


@pytest.mark.parametrize("name", WITHIN)
def test_within_the_sample_each_completed_set_has_the_designs_own_fit(name):
    (formula, draw, model, options), whole = WITHIN[name], single(1500)
    design = draw(whole)
    data = with_gaps(whole, ["x", "z", "grade"])[design.sampled]
    fit = pickle.loads(pickle.dumps(within(name, data, design).fit(COUNT, rng=1)))
    completed = [data.assign(**fit.completed(n)[["x", "z", "grade"]]) for n in range(COUNT)]
    each = [model.from_formula(formula, own, design, **options).fit() for own in completed]
    mean, error, *_ = rubin([own.params for own in each], [own.bse**2 for own in each], 100)
    assert_allclose([fit.params, fit.bse], [mean, error], rtol=1e-5)
    assert_allclose(fit.df, tp.pool(each).df, rtol=1e-4)
    assert_allclose([own.params for own in fit.fits()], fit.estimates, atol=1e-5)
    assert fit.ratio_name == each[0].ratio_name
    with_everything = model.from_formula(formula, whole, design, **options).fit()
    assert ((fit.params - with_everything.params).abs() < 2 * fit.bse).all()
    if model is not tp.GLM:
        tables = [own.cumulative_hazard(PROFILES, 5) for own in each]
        logs = [np.log(table["hazard"]) for table in tables]
        mean, error, *_ = rubin(logs, [(t["se"] / t["hazard"]) ** 2 for t in tables], 100)
        found = fit.cumulative_hazard(PROFILES, 5)
        assert_allclose(np.log(found["hazard"]), mean, atol=0.1 * error.min())
        assert_allclose(found["se"] / found["hazard"], error, rtol=1e-4)


def test_within_the_sample_the_other_rows_make_no_difference():
    data = with_gaps(single(800))
    design = case_cohort(data)
    sample = data[design.sampled].sample(frac=1, random_state=1)
    alone = tp.CaseCohort(sample, "event", "sub", id="id", cohort_size=800)
    first = within("weighted", data, design).fit(3, rng=1)
    for own in (design, alone):
        found = within("weighted", sample, own).fit(3, rng=1, n_jobs=2)
        assert_allclose(found.params, first.params, rtol=1e-5)
    with pytest.raises(ValueError, match="within_sample=True needs the whole cohort"):
        imputing("cox", "x + z", sample, alone, ["x ~ 1", "z"])
    with pytest.raises(ValueError, match=r"'grade' in \d+ rows.*add its name to impute="):
        within("weighted", data, design, ["z"])
    with pytest.raises(ValueError, match="Fit the model to the sample as it is"):
        within("weighted", single(800), design)


@pytest.mark.parametrize(("terms", "options"), [("z", {"groups": "set"}), ("z + strata(set)", {})])
def test_members_of_a_matched_set_predict_each_other(terms, options):
    """Most of z is shared within a pair, so that values drawn without the partner would be noise."""
    rng, pairs = np.random.default_rng(1), 1500
    z = 2 * rng.normal(size=(pairs, 1)) + 0.7 * rng.normal(size=(pairs, 2))
    first = rng.random(pairs) < expit(z[:, 0] - z[:, 1])
    case, sets = np.c_[first, ~first].ravel(), np.arange(pairs).repeat(2)
    data = pd.DataFrame({"z": z.ravel(), "case": case, "set": sets})
    full = tp.ConditionalLogit.from_formula("case ~ z", data, groups="set").fit()
    gappy = data.assign(z=data["z"].mask(rng.random(len(data)) < 0.15))
    options = options | {"model": tp.ConditionalLogit, "impute": "z", "within_sample": True}
    fit = tp.MultipleImputation(f"case ~ {terms}", gappy, **options).fit(10, rng=1, progress=False)
    assert abs(fit.params["z"] - full.params["z"]) < 3 * np.sqrt(
        fit.bse["z"] ** 2 - full.bse["z"] ** 2
    )
    assert fit.ratio_name == "odds ratio"


@pytest.mark.parametrize("within_sample", [False, True])
def test_the_measures_are_pooled_over_the_completed_samples(within_sample):
    data = with_gaps(single(800))
    design = case_cohort(data)
    base, fit = (
        imputing("cox", terms, data, design, impute, within_sample=within_sample).fit(COUNT, rng=1)
        for terms, impute in [
            ("z + grade", ["z", "grade"]),
            ("x + z + grade", ["x ~ 1", "z", "grade"]),
        ]
    )
    completed = [{"data": fit.completed(n), "design": design} for n in range(COUNT)]
    for found, each in [
        (tp.evaluate(fit, 5), [tp.evaluate(fit, 5, **own) for own in completed]),
        (tp.added_value(base, fit, 5), [tp.added_value(base, fit, 5, **own) for own in completed]),
    ]:
        estimates, errors = zip(
            *((own["auc at 5"].estimate, own["auc at 5"].bse) for own in each), strict=True
        )
        mean, error, *_ = rubin(estimates, np.square(errors), 100)
        assert_allclose([found["auc at 5"].estimate, found["auc at 5"].bse], [mean, error])
        assert "pooled over 5 completed samples" in str(pickle.loads(pickle.dumps(found)).summary())
    assert_allclose(found.test.pvalue, fit.pvalues["x"])
    table = found.to_frame().dropna(subset="base")
    assert_allclose(table["extended"] - table["base"], table["estimate"], atol=1e-12)
    held_out = tp.evaluate(fit, 5, cv=2, rng=1)
    assert abs(held_out["auc at 5"].estimate - tp.evaluate(fit, 5)["auc at 5"].estimate) < 0.08
    with pytest.raises(ValueError, match="holds no data"):
        tp.evaluate(tp.pool(fit.fits()), 5)
