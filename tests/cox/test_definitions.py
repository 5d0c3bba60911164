"""CoxPH against hand calculation, numerical derivatives and its invariances."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.tools.numdiff import approx_fprime

import twophase as tp
from tests.cox.test_against_r import DATA, NAMED, NEW
from twophase._numerics.intervals import Intervals

TINY = pd.DataFrame({"time": [2, 1, 3, 1], "event": [1, 1, 0, 1], "x": [0, 1, 1, 0]})
DELAYED = "Surv(entry, time, event) ~ x + z + strata(s)"


def fit(formula, data, design=None, cov_type=None, **options):
    return tp.CoxPH.from_formula(formula, data, design, **options).fit(cov_type)


def test_tiny_tied_data_by_hand_breslow():
    # With r = exp(b), L = r / (2 + 2r)^2 * 1 / (1 + r), so the score is 1 - 3r / (1 + r).
    result = fit("Surv(time, event) ~ x", TINY, ties="breslow")
    assert_allclose(result.params, np.log(1 / 2))
    assert_allclose(result.bse, (3 * (1 / 3) * (2 / 3)) ** -0.5)
    assert_allclose(result.llf, np.log(0.5 / 9 / 1.5))
    assert_allclose(result.baseline_cumulative_hazard([0.5, 1, 1.9, 2]), [0, 2 / 3, 2 / 3, 4 / 3])
    assert_allclose(result.resid_martingale, [-1 / 3, 2 / 3, -2 / 3, 1 / 3])
    assert_allclose(result.resid_schoenfeld["x"], [-1 / 3, 2 / 3, np.nan, -1 / 3])


def test_tiny_tied_data_by_hand_efron():
    # The second tied event's total is (2 + 2r) - (1 + r) / 2, which leaves the score as it was.
    result = fit("Surv(time, event) ~ x", TINY)
    assert_allclose(result.params, np.log(1 / 2))
    assert_allclose(result.llf, np.log(0.5 / 3 / 2.25 / 1.5))
    first = 1 / 3 + 1 / 2.25
    assert_allclose(result.baseline_cumulative_hazard(), [first, first + 2 / 3])
    risk = result.absolute_risk({"x": 1}, [1, 2], start=1)["risk"]
    assert_allclose(risk, [0, 1 - np.exp(-1 / 3)])


def test_no_covariates_gives_nelson_aalen():
    result = fit("Surv(time, event) ~ 1", TINY, ties="breslow")
    hazard = result.cumulative_hazard(pd.DataFrame(index=[0]), [1, 2])
    assert_allclose(hazard["hazard"], [2 / 4, 2 / 4 + 1 / 2])
    assert_allclose(hazard["se"] ** 2, [2 / 16, 2 / 16 + 1 / 4])
    assert result.params.empty
    assert result.conf_int().shape == (0, 2)
    assert "Events" in str(result.summary())


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.filterwarnings("ignore:The strata have so few")
def test_influence_is_the_derivative_in_a_weight(ties):
    data = DATA.head(50)

    def estimates(weights):
        design = tp.Bernoulli(data, data["id"] > 0, pd.Series(1 / weights, data.index))
        result = fit(DELAYED, data, design, ties=ties, estimator="ipw")
        return result, result.absolute_risk(NEW, 9, start=2)

    def values(weights):
        result, risk = estimates(weights)
        return np.r_[result.params, risk["risk"]]

    weights = 1.1 / data["p"].to_numpy()
    derivatives = approx_fprime(weights, values, 1e-6).T
    result, risk = estimates(weights)
    assert_allclose(result.influence, derivatives[:, :2], atol=1e-6)
    assert_allclose(risk["se"], np.linalg.norm(weights * derivatives[:, 2]), rtol=1e-5)


@pytest.mark.parametrize("estimator", ["ipw", *NAMED])
def test_score_and_hessian_are_the_derivatives(estimator):
    design = tp.CaseCohort(DATA, "event", "subcohort")
    model = tp.CoxPH.from_formula(DELAYED, DATA, design, estimator=estimator)
    point = np.array([0.3, -0.2])
    assert_allclose(model.score(point), approx_fprime(point, model.loglike, centered=True), 1e-6)
    assert_allclose(model.hessian(point), approx_fprime(point, model.score, centered=True), 1e-6)


@pytest.mark.parametrize("estimator", NAMED)
def test_a_subcohort_of_everyone_is_the_full_cohort(estimator):
    design = tp.CaseCohort(DATA, "event", DATA["id"] > 0, cohort_size=len(DATA))
    formula = DELAYED.replace(" + strata(s)", "") if estimator == "prentice" else DELAYED
    named = fit(formula, DATA, design, estimator=estimator, ties="breslow")
    full = fit(formula, DATA, ties="breslow")
    assert_allclose(named.bse, full.bse)
    assert_allclose(named.absolute_risk(NEW, [5, 9], 1), full.absolute_risk(NEW, [5, 9], 1))


def test_sampling_everyone_is_no_design_with_robust_errors():
    census = tp.Stratified(DATA, DATA["id"] > 0, "s", cohort_size=len(DATA))
    sampled = fit(DELAYED, DATA, census, estimator="ipw")
    robust = fit(DELAYED, DATA, cov_type="robust")
    assert_allclose(sampled.cov_params(), robust.cov_params())
    assert_allclose(sampled.absolute_risk(NEW, 9, 1), robust.absolute_risk(NEW, 9, 1))


@pytest.mark.parametrize("scale", [1e-9, 365.25, 1e9])
def test_the_unit_of_time_does_not_matter(scale):
    scaled = fit(DELAYED, DATA.assign(entry=DATA["entry"] * scale, time=DATA["time"] * scale))
    risks = (
        scaled.absolute_risk(NEW, 9 * scale, 2 * scale),
        fit(DELAYED, DATA).absolute_risk(NEW, 9, 2),
    )
    assert_allclose(*(risk.drop(columns="time") for risk in risks))


def test_delayed_entry_does_not_cancel():
    # Late entrants have e^60 times the early rows' hazard, and share no risk set with them.
    late = DATA.assign(entry=DATA["entry"] + 100, time=DATA["time"] + 100, o=60.0)
    both = pd.concat([DATA.assign(o=0.0), late], ignore_index=True)
    once = fit("Surv(entry, time, event) ~ x + z", DATA, cov_type="robust")
    twice = fit("Surv(entry, time, event) ~ x + z + offset(o)", both, cov_type="robust")
    assert_allclose(twice.params, once.params)
    assert_allclose(twice.bse * np.sqrt(2), once.bse)
    assert_allclose(
        twice.absolute_risk(NEW.assign(o=60), 109, 101)["risk"],
        once.absolute_risk(NEW, 9, 1)["risk"],
    )


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("count", [1, 8, 37])
def test_interval_sums(count, exact):
    rng = np.random.default_rng(count)
    first, last = np.sort(rng.integers(count + 1, size=(2, 90)), axis=0)
    covers = (first[:, None] <= np.arange(count)) & (np.arange(count) < last[:, None])
    rows, slots = rng.normal(size=(3, 90)), rng.normal(size=(3, count))
    intervals = Intervals(first, last, count)
    assert_allclose(intervals.totals(rows, exact=exact), rows @ covers, atol=1e-12)
    assert_allclose(intervals.integrals(slots, exact=exact), slots @ covers.T, atol=1e-12)


def test_skewed_covariates_converge():
    rng = np.random.default_rng(5)
    for _ in range(60):
        x = rng.lognormal(sigma=2, size=150)
        time = rng.exponential(np.exp(-0.5 * np.log(x)))
        result = tp.CoxPH(time, x).fit()
        assert result.converged
        assert abs(result.model.score(result.params) * result.bse) < 1e-5


def test_an_outlier_whose_hazard_underflows():
    censored = DATA.query("event == 0").index[0]
    with pytest.warns(tp.InfluenceWarning):
        far = fit(DELAYED, DATA.assign(x=DATA["x"].mask(DATA.index == censored, -9999)))
    assert_allclose(far.bse, fit(DELAYED, DATA.drop(index=censored)).bse, rtol=1e-6)


def test_arrays_give_the_formula_fit():
    design = tp.CaseCohort(DATA, "event", "subcohort", id="id")
    expected = fit(DELAYED + " + offset(o)", DATA, design)
    shuffled = DATA.sample(frac=1, random_state=1)
    sampled = DATA[design.sampled]
    for data, plain, extra in [
        (DATA, True, {}),
        (sampled, True, {}),
        (shuffled, True, {"id": shuffled["id"].to_numpy()}),
        (shuffled, False, {}),
    ]:
        time, x, event, entry, s, o = (
            data[name].to_numpy() if plain else data[name]
            for name in ("time", ["x", "z"], "event", "entry", "s", "o")
        )
        result = tp.CoxPH(
            time, x, event, entry=entry, strata=s, offset=o, design=design, **extra
        ).fit()
        assert isinstance(result.params, np.ndarray if plain else pd.Series)
        assert_allclose(result.bse, expected.bse)
    new = NEW.rename(columns={"s": "strata", "o": "offset"})
    assert_allclose(result.absolute_risk(new, 9, 1), expected.absolute_risk(NEW, 9, 1))


@pytest.mark.parametrize("estimator", ["ipw", "prentice", "borgan-i"])
def test_bootstrap_agrees_with_the_design_variance(wilms, estimator):
    design = tp.CaseCohort(wilms, "event", "subcohort")
    formula, patient = "Surv(time, event) ~ unfavorable + age", {"unfavorable": 1, "age": 4}
    model = tp.CoxPH.from_formula(formula, wilms, design, estimator=estimator)
    analytic, resampled = model.fit(), model.fit("bootstrap", replicates=300, rng=1, progress=False)
    assert_allclose(resampled.bse, analytic.bse, rtol=0.15)
    assert_allclose(*(f.absolute_risk(patient, 1826) for f in (resampled, analytic)), rtol=0.15)


def test_subset_keeps_the_whole_design_in_the_variance(wilms):
    design = tp.CaseCohort(wilms, "event", "subcohort")
    part = fit(
        "Surv(time, event) ~ age", wilms, design, subset=wilms["study"] == 3, estimator="ipw"
    )
    both = fit("Surv(time, event) ~ age:C(study) + strata(study)", wilms, design, estimator="ipw")
    assert_allclose([part.params["age"], part.bse["age"]], [both.params.iloc[0], both.bse.iloc[0]])


def test_repeated_events_default_to_robust_errors():
    again = DATA.assign(entry=DATA["time"], time=DATA["time"] * 2)
    result = fit(DELAYED, pd.concat([DATA, again]), id="id")
    assert result.cov_type == "robust"
    assert len(result.influence) == len(DATA)


def test_a_case_after_the_subcohort_has_left(wilms):
    outside = wilms.query("event == 1 and subcohort == 0").index[0]
    wilms.loc[outside, "time"] = 7000
    design = tp.CaseCohort(wilms, "event", "subcohort")
    late = fit("Surv(time, event) ~ age", wilms, design, estimator="self-prentice")
    rest = fit(
        "Surv(time, event) ~ age",
        wilms,
        design,
        estimator="self-prentice",
        subset=wilms["time"] < 7000,
    )
    assert_allclose([late.params, late.bse], [rest.params, rest.bse])


def test_split_follow_up():
    rows = tp.split_follow_up(TINY.rename_axis("id"), "time", "event", at=[1 + 1e-12, 2.5])
    assert rows[["id", "entry", "time", "event", "period"]].to_numpy().tolist() == [
        [0, 0, 1, 0, 1],
        [0, 1, 2, 1, 2],
        [1, 0, 1, 1, 1],
        [2, 0, 1, 0, 1],
        [2, 1, 2.5, 0, 2],
        [2, 2.5, 3, 0, 3],
        [3, 0, 1, 1, 1],
    ]


def test_thin_strata_under_weights_are_reported():
    cohort = tp.datasets.breast_cohort(rng=1)
    design = tp.CaseCohort.draw(cohort, "event", fraction=0.12, rng=2)
    formula = "Surv(time, event) ~ marker + strata(clinic)"
    thin = cohort.assign(clinic=cohort["id"] % 200)
    with pytest.warns(tp.WeightWarning, match="overstates"):
        fit = tp.CoxPH.from_formula(formula, thin, design, estimator="ipw").fit()
    assert "overstates" in str(fit.summary())
    for estimator in ("weighted", "prentice", "borgan-iii"):
        assert not tp.CoxPH.from_formula(formula, thin, design, estimator=estimator).fit().notes
    few = thin.assign(clinic=cohort["id"] % 8)
    assert not tp.CoxPH.from_formula(formula, few, design, estimator="ipw").fit().notes


def test_a_large_fit_reorders_its_influence_in_place_to_the_same_result(monkeypatch):
    model = tp.CoxPH.from_formula("Surv(time, event) ~ age + advanced", tp.datasets.wilms())
    expected = model.fit().influence
    monkeypatch.setattr("twophase.designs.sample._WORTH_SAVING", 0)
    pd.testing.assert_frame_equal(model.fit().influence, expected)
