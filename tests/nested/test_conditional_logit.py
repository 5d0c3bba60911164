"""Conditional logistic regression and its baseline, against R and against enumeration."""

import io
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logsumexp
from statsmodels.tools.numdiff import approx_fprime

import twophase as tp
from tests.nested.cohorts import DATA, REFERENCE, cohort, declare, draw, split_rows

pytestmark = pytest.mark.filterwarnings("ignore::twophase.WeightWarning")
FORMULA = "Surv(entry, time, event) ~ x + z"
conditional = tp.ConditionalLogit.from_formula


def agrees_with_r(fit, name):
    for statistic, expected in REFERENCE[name].items():
        assert_allclose(getattr(fit, statistic), expected, rtol=1e-7)


@pytest.mark.parametrize("sets", ["stratum", "pooled.stratum", "education"])
def test_infert(sets):
    data = pd.read_csv(DATA / "infert.csv")
    agrees_with_r(conditional("case ~ spontaneous + induced", data, groups=sets).fit(), sets)
    arrays = (
        data["case"].to_numpy(),
        data[["spontaneous", "induced"]].to_numpy(),
        data[sets].to_numpy(),
    )
    agrees_with_r(tp.ConditionalLogit(*arrays).fit(), sets)


def test_robust_errors():
    model = conditional(
        "case ~ spontaneous + induced", pd.read_csv(DATA / "infert.csv"), groups="stratum"
    )
    agrees_with_r(model.fit("robust"), "robust")
    assert "odds ratio" in str(model.fit().summary())


def test_wilms(wilms):
    sets, terms = pd.read_csv(DATA / "wilms_sets.csv"), "unfavorable + advanced + age"
    design = declare(wilms, match="study", sets=sets)
    fit = conditional(f"Surv(time, event) ~ {terms}", wilms[design.sampled], design).fit()
    alone = conditional(
        f"case ~ {terms} + strata(study)",
        sets.merge(wilms),
        groups="set",
        time="time",
        at_risk="at_risk",
    ).fit()
    arrays = tp.ConditionalLogit(wilms["event"], wilms[terms.split(" + ")], design=design).fit()
    patients = wilms.iloc[[0, -1]]
    for each in (fit, alone, arrays):
        agrees_with_r(each, "wilms")
        assert_allclose(
            each.baseline_cumulative_hazard(1826), [[0.05826582813468, 0.06113508170023]]
        )
        assert_allclose(each.absolute_risk(patients, 1826), fit.absolute_risk(patients, 1826))


@pytest.mark.parametrize("params", [[0.5, -1.0], [60.0, 200.0]])
def test_several_cases_against_enumeration(params):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(90, 3)), columns=["x", "z", "o"])
    data = data.assign(set=rng.integers(14, size=90), case=rng.random(90) < 0.5)
    model = conditional("case ~ x + z + offset(o)", data, groups="set")
    value, score, information = 0, 0, 0
    for _, rows in data.groupby("set"):
        x, cases = rows[["x", "z", "o"]].to_numpy(), rows["case"].to_numpy()
        sums = np.array([x[list(c)].sum(axis=0) for c in combinations(range(len(x)), cases.sum())])
        eta = sums @ [*params, 1]
        chances = np.exp(eta - logsumexp(eta))
        value += x[cases].sum(axis=0) @ [*params, 1] - logsumexp(eta)
        score += x[cases].sum(axis=0) - chances @ sums
        information += np.cov(sums.T, aweights=chances, ddof=0)
    assert_allclose(model.loglike(params), value)
    assert_allclose(model.score(params), score[:2])
    assert_allclose(model.score_obs(params).sum(axis=0), score[:2])
    assert_allclose(-model.hessian(params), information[:2, :2], atol=1e-9)


def test_a_set_of_two_thousand_is_a_noncentral_hypergeometric():
    rng = np.random.default_rng(2)
    x = rng.random(2000) < 0.3
    case = rng.random(2000) < expit(x - 0.5)
    fit = tp.ConditionalLogit(case, x, np.zeros(2000)).fit()
    law = stats.nchypergeom_fisher(2000, x.sum(), case.sum(), np.exp(fit.params[0]))
    assert_allclose(law.mean(), (x & case).sum(), rtol=1e-7)
    assert_allclose(law.var(), fit.bse[0] ** -2, rtol=1e-5)


def test_whole_risk_sets_give_the_cohorts_cox_fit():
    data = cohort()
    design = draw(data, entry="entry", match="sex", controls_per_case=len(data))
    fit = conditional(FORMULA, data, design).fit()
    cox = tp.CoxPH.from_formula(f"{FORMULA} + strata(sex)", data, ties="breslow").fit()
    assert_allclose(fit.params, cox.params)
    assert_allclose(fit.cov_params(), cox.cov_params())
    assert_allclose(*(f.absolute_risk(data.head(), [4, 9], start=2) for f in (fit, cox)))
    young = data["bmi"] < 27
    pair = [model.rebuild(subset=young).fit() for model in (fit.model, cox.model)]
    assert_allclose(*(f.absolute_risk(data.head(), 9, 2, intervals=False) for f in pair))


def test_counter_matching_by_the_definition():
    data = cohort(600)
    design = draw(data, entry="entry", counter_match="high", controls_per_case=3)
    fit, sets = conditional(FORMULA, data, design).fit(), design.sets.merge(data)
    by_offset = conditional("case ~ x + z + offset(offset)", sets, groups="set").fit()
    assert_allclose(fit.params, by_offset.params)

    def jumps(params):
        risk = np.exp(sets[["x", "z"]] @ params + sets["offset"])[sets["set_time"] <= 7]
        return 1 / risk.groupby(sets["set"]).sum()

    slope = approx_fprime(fit.params, lambda params: jumps(params).sum(), centered=True)
    variance = (jumps(fit.params) ** 2).sum() + slope @ fit.cov_params() @ slope
    options = {"groups": "set", "time": "time", "at_risk": "at_risk", "counter_match": "high"}
    for each in (fit, conditional("case ~ x + z", sets, **options).fit()):
        found = each.cumulative_hazard({"x": 0, "z": 0}, 7, start=0).iloc[0]
        assert_allclose(found[["hazard", "se"]], [jumps(fit.params).sum(), variance**0.5], 1e-6)


def test_the_jump_of_a_set_with_several_cases_is_unbiased():
    rng = np.random.default_rng(4)
    sets, members, cases, at_risk = 4000, 8, 4, 10_000
    # Half the cohort has three times the risk, so three quarters of the cases are from that half.
    case = np.tile(np.arange(members) < cases, sets)
    data = pd.DataFrame({"case": case, "set": np.repeat(np.arange(sets), members), "n": at_risk})
    data["o"] = np.log(3) * (rng.random(len(data)) < np.where(case, 0.75, 0.5))
    fit = conditional("case ~ offset(o)", data, groups="set", time="set", at_risk="n").fit()
    found = fit.cumulative_hazard({"o": 0}, sets - 1).iloc[0]
    assert_allclose(found["hazard"], sets * cases / (2 * at_risk), rtol=0.015)
    # With a Poisson number of cases, the jumps' own scatter adds to a variance of mean^2 / d.
    jumps = np.diff(fit.baseline_cumulative_hazard(), prepend=0)
    assert_allclose(found["se"] ** 2, sets * (jumps.var() + jumps.mean() ** 2 / cases), rtol=0.03)


def test_covariates_are_those_at_the_sets_time():
    data = cohort()
    halves = split_rows(data)
    halves["x"] += np.random.default_rng(0).normal(size=len(halves))
    design = draw(halves, entry="entry", controls_per_case=2)
    current = design.sets.merge(halves).query("entry < set_time <= time + 1e-9")
    expected = conditional("case ~ x + z", current, groups="set").fit()
    assert_allclose(conditional(FORMULA, halves, design).fit().params, expected.params)


def test_tied_cases_may_share_a_declared_set():
    data = cohort()
    sets = draw(data).sets.sort_values("case", ascending=False)
    merged = sets.assign(set=sets["set_time"]).drop_duplicates(["set", "id"])
    design = declare(data, sets=merged)
    assert_allclose(design.sets["at_risk"], [(data["time"] >= t).sum() for t in design.sets["set"]])
    expected = conditional("case ~ x", merged.merge(data), groups="set").fit()
    assert_allclose(conditional("Surv(time, event) ~ x", data, design).fit().bse, expected.bse)


def test_a_held_out_subject_is_in_no_set_and_the_baseline_is_unbiased():
    data = cohort(60_000, rate=0.05)
    design, training = draw(data, entry="entry"), data["id"] % 2 == 0
    whole = conditional(FORMULA, data, design)
    fit = whole.rebuild(data.assign(x=data["x"].where(training)), subset=training).fit()
    expected = conditional("case ~ x + z", design.sets.merge(data[training]), groups="set").fit()
    assert_allclose(fit.params, expected.params)
    # Left uncorrected for the sets that hold nobody in training, it would be a quarter too low.
    assert_allclose(*(f.baseline_cumulative_hazard(8) for f in (fit, whole.fit())), rtol=0.06)
    with pytest.raises(ValueError, match="intervals=False"):
        fit.absolute_risk(data.head(1), 8, 0)


def test_a_subset_of_whole_strata_keeps_its_intervals():
    data = cohort()
    design, women = draw(data, entry="entry", match="sex"), data[data["sex"] == "f"]
    fit = conditional(FORMULA, data, design, subset=data["sex"] == "f").fit()
    sets = design.sets[design.sets["id"].isin(women["id"])]
    alone = conditional(FORMULA, women, declare(women, entry="entry", sets=sets)).fit()
    assert_allclose(*(f.absolute_risk(women.head(), 8, 1) for f in (fit, alone)))


@pytest.mark.parametrize("cases", [None, 0.5])
def test_every_kind_of_variance_agrees(cases):
    data = cohort(3000)
    model = conditional(FORMULA, data, draw(data, entry="entry", cases=cases, controls_per_case=2))
    fits = [
        model.fit(),
        model.fit("robust"),
        model.fit("bootstrap", replicates=300, rng=1, progress=False),
    ]
    errors = [[*fit.bse, *fit.absolute_risk(data.head(2), 8, 1)["se"]] for fit in fits]
    assert_allclose(errors[1], errors[0], rtol=0.2)
    assert_allclose(errors[2], errors[1], rtol=0.15)


@pytest.mark.parametrize("sets", ["stratum", "education"])
def test_separation_is_reported(sets):
    data = pd.read_csv(DATA / "infert.csv")
    data["rare"] = data["case"] * (data.index < 3)
    with pytest.warns(tp.SeparationWarning, match="'rare'"):
        fit = conditional("case ~ induced + rare", data, groups=sets).fit()
    assert np.isnan(fit.bse["rare"])
    assert np.isfinite(fit.bse["induced"])


def test_under_calipers_there_are_predictions_and_no_baseline():
    data = cohort()
    fit = conditional(
        FORMULA, data, draw(data, entry="entry", match="sex", caliper={"bmi": 2})
    ).fit()
    with pytest.raises(ValueError, match=r"calipers.*CoxPH"):
        fit.absolute_risk(data.head(), 5, 0)
    file = io.BytesIO()
    fit.save(file, remove_data=True)
    bare = tp.load_results(io.BytesIO(file.getvalue()))
    assert_allclose(bare.predict(data[["x", "z"]]), data[["x", "z"]] @ fit.params)


def test_an_argument_that_could_have_no_effect_is_refused():
    data = cohort()
    sets = draw(data).sets.merge(data)
    for options, message in [
        ({"groups": "set", "time": "set_time"}, "needs at_risk= too"),
        ({"groups": []}, "needs matched sets"),
    ]:
        with pytest.raises(ValueError, match=message):
            conditional("case ~ x", sets, **options)
    for name, column in {"time": "set_time", "strata": "set", "id": "id"}.items():
        with pytest.raises(ValueError, match=f"{name}= "):
            tp.ConditionalLogit(sets["case"], sets["x"], sets["set"], **{name: sets[column]})
