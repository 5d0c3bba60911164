"""Calibration and nonresponse: R's values, the definitions, and every design as the parent."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import twophase as tp
from tests.glm.wilms import COX, assert_matches_r, assert_same, case_cohort, measured
from twophase.designs.adjusted.response import ResponseModel

AUXILIARIES = "~ local_unfavorable + advanced + age + event"
TOTALS = ["local_unfavorable", "advanced", "age", "event"]


@pytest.fixture
def wilms(wilms):
    return wilms.assign(worked=wilms["id"] % np.where(wilms["event"], 4, 20) != 0)


def cox(data, design, *arguments, estimator="weighted", **options):
    return tp.CoxPH.from_formula(COX, data, design, estimator=estimator).fit(*arguments, **options)


def risk(data):
    return tp.GLM.from_formula("event ~ age + advanced", data, family="binomial").fit().predict()


DESIGNS = {
    "case-cohort": case_cohort,
    "stratified": lambda d: tp.Stratified.draw(d, {0: 600, 1: 400}, "event", id="id", rng=1),
    "bernoulli": lambda d: tp.Bernoulli.draw(
        d, (0.1 + d["age"] / 40).mask(d["event"] == 1, 0.8), id="id", rng=1
    ),
    "case-control": lambda d: tp.CaseControl.draw(d, "event", match="stage", id="id", rng=1),
    "nested": lambda d: tp.NestedCaseControl.draw(d, "time", "event", id="id", rng=1),
    "goodness of fit": lambda d: tp.GoodnessOfFit.draw(d, "event", risk(d), id="id", rng=1),
}
STEPS = {
    "c": lambda design, data: design.calibrate(AUXILIARIES, data),
    "s": lambda design, data: design.adjust_for_nonresponse(
        data, "worked", strata=None if design.outcome_names else "event"
    ),
    "m": lambda design, data: design.adjust_for_nonresponse(data, "worked", model="~ event + age"),
}


def adjusted(name, steps, data):
    design = DESIGNS[name](data)
    for step in steps:
        design = STEPS[step](design, data)
    return design


@pytest.mark.usefixtures("surveys_residuals")
def test_calibration_matches_survey(wilms):
    data, design = measured(wilms)
    assert_matches_r(
        cox(data, design.calibrate(AUXILIARIES, data), estimator="ipw"), "calibrated", errors=2e-4
    )


def test_the_default_errors_stay_near_surveys(wilms):
    data, design = measured(wilms)
    fit = cox(data, design.calibrate(AUXILIARIES, data), estimator="ipw")
    assert_matches_r(fit, "calibrated", errors=0.03)


def test_each_residual_is_from_a_regression_without_its_subject(wilms):
    design = tp.Stratified.draw(wilms, 60, rng=1).calibrate("~ age + time", wilms)
    sample, weights = wilms[design.sampled], design.sample_weights
    x, u = np.column_stack([np.ones(60), sample[["age", "time"]]]), sample["stage"].to_numpy(float)
    residuals = np.empty(60)
    for left_out in range(60):
        root = np.sqrt(weights) * (np.arange(60) != left_out)
        slopes = np.linalg.lstsq(x * root[:, None], u * root)[0]
        residuals[left_out] = u[left_out] - x[left_out] @ slopes
    # The parent's variance already allows for the mean, so that part of the leverage is put back.
    leverage = weights * np.einsum("ij,ji->i", x, np.linalg.solve((x.T * weights) @ x, x.T))
    residuals *= (1 - leverage) / (1 - leverage + weights / weights.sum())
    expected = design.parent.covariance_by_phase(design.factors * residuals).phase_two
    assert_allclose(design.covariance_by_phase(u).phase_two, expected)


def test_nonresponse_matches_survey(wilms):
    data, design = measured(wilms)
    data["unfavorable"] = data["unfavorable"].where(data["worked"])
    design = design.adjust_for_nonresponse(data, observed=data["unfavorable"].notna())
    fit = cox(data, design, estimator="ipw")
    assert_matches_r(fit, "failed")
    smaller = tp.Stratified(data, design.sampled, ["event", "local_unfavorable"])
    assert_same(fit, cox(data, smaller, estimator="ipw"))
    assert_allclose(design.probabilities, smaller.probabilities)
    assert "missing at random, given local_unfavorable, event" in fit.notes[0]


@pytest.mark.parametrize("steps", ["c", "s", "m", "cs", "sc", "mc", "cm"])
@pytest.mark.parametrize("name", DESIGNS)
def test_every_design_composes_and_saves(wilms, name, steps, tmp_path):
    design = adjusted(name, steps, wilms)
    if steps[-1] == "c":
        assert_allclose(design.weights @ wilms[TOTALS], wilms[TOTALS].sum())
    if steps[-1] == "s":
        assert_allclose(design.weights.sum(), design.parent.weights.sum())
    assert design.sampled.equals(design.unadjusted.sampled & (wilms["worked"] | (steps == "c")))
    u = np.random.default_rng(1).normal(size=(design.sample_size, 3))
    for covariance in design.covariance_by_phase(u):
        assert_allclose(covariance, covariance.T)
        assert np.linalg.eigvalsh(covariance).min() > 0
    design.save(tmp_path / "design.json")
    loaded = tp.load_design(tmp_path / "design.json")
    assert_allclose(loaded.covariance(u), design.covariance(u))
    assert_allclose(loaded.resample(1), design.resample(1))
    assert str(loaded.summary()) == str(design.summary())
    pd.testing.assert_frame_equal(loaded.to_frame(), design.to_frame())


@pytest.mark.parametrize(
    ("name", "steps"),
    [("case-cohort", "sc"), ("bernoulli", "cm"), ("nested", "cs"), ("goodness of fit", "mc")],
)
def test_bootstrap_agrees_with_the_variance(wilms, name, steps):
    design, rng = adjusted(name, steps, wilms), np.random.default_rng(1)
    u = wilms[["unfavorable", "age", "event"]][design.sampled].to_numpy()
    u = u - design.sample_weights @ u / design.sample_weights.sum()
    totals = [design.replicate(rng).weights @ u for _ in range(500)]
    assert_allclose(np.std(totals, axis=0), np.diag(design.covariance(u)) ** 0.5, rtol=0.12)


def test_a_calibrated_total_has_no_second_phase(wilms):
    design = adjusted("case-cohort", "sc", wilms)
    assert_allclose(design.covariance_by_phase(wilms[TOTALS]).phase_two, 0, atol=1e-6)
    drawn = design.replicate(np.random.default_rng(1))
    assert_allclose(
        drawn.weights @ wilms[TOTALS][design.sampled], drawn.multiplicity @ wilms[TOTALS]
    )


def test_adjustments_that_add_nothing_change_nothing(wilms):
    design, everyone = case_cohort(wilms), wilms["id"] > 0
    for same in (
        design.calibrate("~ event * local_unfavorable", wilms),
        design.adjust_for_nonresponse(wilms, everyone),
        design.adjust_for_nonresponse(wilms, everyone, model="~ age"),
    ):
        assert_same(cox(wilms, same), cox(wilms, design), rtol=1e-6)


def test_calibrating_twice_keeps_both_totals(wilms):
    design = case_cohort(wilms)
    twice = design.calibrate("~ age + event", wilms).calibrate(AUXILIARIES, wilms)
    assert_same(cox(wilms, twice), cox(wilms, design.calibrate(AUXILIARIES, wilms)))


def test_response_model_is_a_logistic_regression_with_its_influence(wilms):
    design = adjusted("bernoulli", "m", wilms)
    sample, weights = wilms[design.parent.sampled], design.parent.sample_weights
    chances = smf.logit("I(1 * worked) ~ event + age", sample).fit(disp=0).predict()
    assert_allclose(design.sample_weights, (weights / chances)[sample["worked"]])
    response, u = design.response, sample["time"][sample["worked"]].to_numpy(float)
    assert isinstance(response, ResponseModel)
    linear = weights * response.linearize(u[:, None])[:, 0]
    for subject in (0, int(np.argmin(response.observed))):
        change = 1e-3 * (np.arange(len(sample)) == subject)
        up, down = (response.reweight(m, m * weights) @ u for m in (1 + change, 1 - change))
        assert_allclose((up - down) / 2e-3, linear[subject], rtol=1e-4)


def test_a_group_with_no_failure_is_no_trouble_to_the_model(wilms):
    design, worked = case_cohort(wilms), wilms["worked"] | (wilms["event"] == 0)
    model = design.adjust_for_nonresponse(wilms, worked, model="~ event")
    assert_same(
        cox(wilms, model), cox(wilms, design.adjust_for_nonresponse(wilms, worked, "event")), 1e-3
    )


def test_the_offset_fit_follows_the_adjustment(wilms):
    design = adjusted("case-control", "sc", wilms).calibrate("~ event * C(stage)", wilms)
    model = tp.GLM.from_formula(
        "event ~ C(stage)", wilms, design, family="binomial", estimator="offset"
    )
    assert_allclose(model.fit().predict(wilms), wilms.groupby("stage")["event"].transform("mean"))


SAME = {
    "shuffled": lambda d: d.sample(frac=1, random_state=1).reset_index(drop=True),
    "empty rows": lambda d: d.reindex(range(-2, len(d) + 2)),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "yes and no": lambda d: d.assign(worked=d["worked"].map({True: " Yes", False: "NO"})),
    "empty outside": lambda d: d.assign(worked=d["worked"].where(case_cohort(d).sampled)),
    "other units": lambda d: d.assign(age=2000 + d["age"] * 1e6),
}


@pytest.mark.parametrize("step", ["s", "m"])
@pytest.mark.parametrize("change", SAME)
def test_same_weights(wilms, change, step):
    data = SAME[change](wilms)
    before = data.copy()
    design = STEPS["c"](STEPS[step](case_cohort(wilms), data), data)
    assert_allclose(design.weights, adjusted("case-cohort", step + "c", wilms).weights)
    pd.testing.assert_frame_equal(data, before)


def test_several_rows_a_subject(wilms):
    rows = pd.concat([wilms.assign(event=0), wilms], ignore_index=True)
    design = adjusted("case-cohort", "mc", rows)
    assert_allclose(design.weights, np.tile(adjusted("case-cohort", "mc", wilms).weights, 2))
    with pytest.raises(ValueError, match="'visit' must be the same"):
        design.calibrate("~ visit", rows.assign(visit=rows.index))
    with pytest.raises(ValueError, match="merge has doubled"):
        case_cohort(wilms).calibrate("~ age", rows.assign(event=np.tile(wilms["event"], 2)))


def test_only_the_sampled_rows(wilms):
    whole = case_cohort(wilms)
    sample = wilms[whole.sampled]
    own = case_cohort(sample, cohort_size=wilms["local_unfavorable"].value_counts())
    expected = cox(wilms, STEPS["s"](whole, wilms))
    for design in (whole, own):
        assert_same(cox(sample[sample["worked"]], STEPS["s"](design, sample)), expected)
        with pytest.raises(ValueError, match="needs the whole cohort"):
            design.calibrate("~ age", sample)


def test_calibration_errors(wilms):
    data, design = measured(wilms)
    data["outside"] = ~design.sampled & (data["id"] < 20)
    data["beyond"] = data["age"] + 100 * ~design.sampled
    data["coded"] = data["unfavorable"].fillna(0)
    data["age2"] = data["age"] + 3 * ~design.sampled + np.sin(data["id"]) / 10
    for formula, message in {
        "~ unfavorable": "'unfavorable' is missing for 2,874 subjects",
        "~ age + outside": "cannot be met.*'outside.*is constant",
        "~ event + beyond": "cannot be met.*'beyond'",
        "~ event + age + age2": "cannot be met.*'age",
        "~ age + coded": "'coded' is 0.0 for everyone outside the sample",
        "event ~ age": "nothing left of the ~",
        "~ agee": "Did you mean 'age'",
    }.items():
        with pytest.raises(ValueError, match=message):
            design.calibrate(formula, data)
    with pytest.warns(tp.WeightWarning, match="effective sample size"):
        design.calibrate("~ shifted", data.assign(shifted=data["age"] + 4 * ~design.sampled))


def test_a_variable_that_only_cases_have_is_no_placeholder(wilms):
    data = wilms.assign(relapse_stage=wilms["stage"] * wilms["event"])
    design = case_cohort(data).calibrate("~ relapse_stage + age", data)
    assert_allclose(design.weights @ data["relapse_stage"], data["relapse_stage"].sum())


def test_nonresponse_errors(wilms):
    data, design = measured(wilms)
    data["marker"] = data["unfavorable"].where(data["worked"])
    first = data["id"] == data.query("event == 1 and stage == 4")["id"].min()
    for arguments, message in [
        ({"observed": "marker"}, r"data\['marker'\].notna\(\)"),
        ({"observed": data["id"] < 0}, "no sampled subject was observed"),
        ({"observed": data["event"] == 0}, "None of the 571 sampled from"),
        ({"observed": (data["stage"] < 4) | first, "strata": "stage"}, "Only one .* stage = 4"),
        ({"observed": data["stage"] < 4, "model": "~ C(stage)"}, "no chance of a result"),
        ({"observed": "worked", "strata": "marker"}, "'marker' is missing"),
        ({"observed": "worked", "strata": "event", "model": "~ age"}, "not both"),
    ]:
        with pytest.raises(ValueError, match=message):
            design.adjust_for_nonresponse(data, **arguments)
    with pytest.warns(tp.WeightWarning, match="below 5%"):
        design.adjust_for_nonresponse(data, (data["event"] == 0) | (data["id"] % 40 == 0), "event")
    continuous = tp.Bernoulli.draw(data, 0.2 + data["age"] / 40, rng=1)
    with pytest.raises(ValueError, match="Give strata= or model="):
        continuous.adjust_for_nonresponse(data, "worked")


def test_a_design_that_does_not_know_the_outcome(wilms):
    for design in (tp.Stratified.draw(wilms, 900, rng=1), tp.Bernoulli.draw(wilms, 0.3, rng=1)):
        with pytest.raises(ValueError, match="does not know the outcome"):
            design.adjust_for_nonresponse(wilms, "worked")
        alike = design.adjust_for_nonresponse(wilms, "worked", strata=[])
        assert "completely at random" in alike.notes[0]
        assert_allclose(alike.sample_weights, design.weights.sum() / alike.sample_size)
    by_study = tp.Stratified.draw(wilms, 900, "study", rng=1)
    for worked in ("worked", wilms["id"] % 9 > 0):
        with pytest.raises(ValueError, match="does not know the outcome"):
            by_study.adjust_for_nonresponse(wilms, worked)
    assert by_study.adjust_for_nonresponse(wilms, wilms["id"] > 0).sample_size == 900


@pytest.mark.parametrize("step", ["c", "s"])
def test_estimators_that_need_the_original_design_refuse(wilms, step):
    with pytest.raises(ValueError, match="weighted estimator"):
        tp.CoxPH.from_formula(
            COX, wilms, adjusted("case-cohort", step, wilms), estimator="borgan-ii"
        )
    with pytest.raises(ValueError, match="weighted estimator"):
        tp.ConditionalLogit.from_formula(COX, wilms, adjusted("nested", step, wilms))
    extremes = tp.ResidualExtremes.draw(wilms, wilms["event"] - risk(wilms), 400)
    with pytest.raises(ValueError, match="Sieve"):
        STEPS[step](extremes, wilms)


def test_response_strata_are_what_selection_depended_on(wilms):
    design = case_cohort(wilms).adjust_for_nonresponse(wilms[::-1], "worked", ["event", "study"])
    assert set(design.selection_variables) == {"event", "local_unfavorable", "study"}
    assert_allclose(design.to_frame()["study"], wilms["study"])
