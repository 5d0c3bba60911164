import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import twophase as tp
from tests.planning.toy import first_ten, normal_cohort, sample_mean, sometimes_fails
from twophase.planning.performance import performance, relative_efficiency

FORMULA = "Surv(time, event) ~ unfavorable + age"
TOYS = {"all": sample_mean, "ten": first_ten}


def run(analyses=TOYS, replicates=20, cohort=normal_cohort, **options):
    options = {"truth": {"mu": 0.4}, "rng": 1, "progress": False} | options
    return tp.simulate(cohort, analyses, replicates=replicates, **options)


def full(cohort, rng):
    return tp.CoxPH.from_formula(FORMULA, cohort).fit()


def case_cohort(cohort, rng):
    design = tp.CaseCohort.draw(cohort, "event", 600, id="id", rng=rng)
    return {
        e: tp.CoxPH.from_formula(FORMULA, cohort, design, estimator=e).fit()
        for e in ("ipw", "prentice")
    }


def test_figures_agree_with_theory():
    table = run(replicates=600).to_frame().set_index("analysis")
    for name, size in (("all", 25), ("ten", 10)):
        row, shift = table.loc[name], 0.4 * size**0.5
        power = stats.norm.cdf(shift - 1.96) + stats.norm.cdf(-shift - 1.96)
        exact = {
            "bias": 0,
            "sd": size**-0.5,
            "coverage": 0.95,
            "power": power,
            "efficiency": size / 25,
        }
        for measure, value in exact.items():
            assert abs(row[measure] - value) <= 3.5 * row[f"{measure}_mcse"], measure
        assert row["mean_se"] == pytest.approx(size**-0.5)


def test_monte_carlo_errors_are_the_scatter_between_runs():
    rng, runs = np.random.default_rng(0), []
    for _ in range(600):
        shared, se = rng.standard_t(12, 300), rng.uniform(0.8, 1.4, 300)
        estimate = 1 + shared + 0.5 * rng.standard_normal(300)
        figures = performance(
            np.c_[estimate, se, estimate - 2 * se, estimate + 2 * se], 1.1, 0, 0.05
        )
        runs.append([*figures.values(), relative_efficiency(estimate, shared)])
    values, errors = np.transpose(runs, (2, 0, 1))
    np.testing.assert_allclose(errors.mean(axis=0), values.std(axis=0), rtol=0.1)


def test_table_follows_from_the_estimates():
    simulation = run(null=0.2, alpha=0.2)
    rows = simulation.estimates.query("analysis == 'ten'")
    row = simulation.to_frame().iloc[1]
    np.testing.assert_allclose(rows["upper"] - rows["estimate"], stats.norm.isf(0.1) * rows["se"])
    assert row["bias"] == pytest.approx(rows["estimate"].mean() - 0.4)
    assert row["sd"] == pytest.approx(rows["estimate"].std())
    assert row["coverage"] == ((rows["lower"] <= 0.4) & (rows["upper"] >= 0.4)).mean()
    assert row["power"] == ((rows["lower"] > 0.2) | (rows["upper"] < 0.2)).mean()
    assert simulation.to_frame("ten")["efficiency"].tolist() == pytest.approx(
        [1 / row["efficiency"], 1]
    )


def test_an_analysis_does_not_depend_on_the_others():
    def vandal(cohort, rng):
        cohort["y"] = rng.random()
        return 1.0

    def noisy(cohort, rng):
        return cohort["y"].mean() + rng.random()

    alone = run({"noisy": noisy}, truth=None).estimates["estimate"]
    together = run({"vandal": vandal, "noisy": noisy}, truth=None).estimates.query(
        "analysis == 'noisy'"
    )
    np.testing.assert_array_equal(alone, together["estimate"])


def test_failures_are_counted_shown_and_replayed():
    def broken(cohort, rng):
        return cohort["typo"]

    with pytest.warns(tp.ConvergenceWarning, match="'broken' failed in 40 of 40 replicates"):
        simulation = run({"some": sometimes_fails, "broken": broken}, 40)
    table, failures = simulation.to_frame(), simulation.failures.query("analysis == 'some'")
    assert table["failed"].tolist() == [len(failures), 40]
    assert (table["failed"] + table["replicates"] == 40).all()
    assert (
        0
        < len(failures)
        == simulation.estimates.query("analysis == 'some'")["estimate"].isna().sum()
    )
    assert "ArithmeticError: no luck" in simulation.summary().as_text()
    with pytest.raises(ArithmeticError):
        simulation.replay(failures["replicate"].iloc[0], "some")
    fine = simulation.estimates.dropna().iloc[-1]
    assert simulation.replay(fine["replicate"], "some")["estimate"].item() == fine["estimate"]


def test_unconverged_and_infinite_estimates_are_failures(wilms):
    small = wilms.iloc[:300].assign(cured=lambda d: (d["event"] == 0) & (d["id"] % 9 == 0))
    analyses = {
        "stopped": lambda c, rng: tp.CoxPH.from_formula(FORMULA, c).fit(maxiter=1),
        "separated": lambda c, rng: tp.CoxPH.from_formula(f"{FORMULA} + cured", c).fit(),
    }
    with pytest.warns(tp.ConvergenceWarning, match="did not converge"):
        simulation = run(analyses, 3, small, truth=None)
    failed = simulation.to_frame().groupby("analysis", sort=False)["failed"].agg(list)
    assert failed.tolist() == [[3, 3, 3], [0, 0, 3]]
    assert "'separated' warned in 3 of 3 replicates" in " ".join(
        simulation.describe_problems("warning")
    )


def test_a_failure_to_make_the_cohort_is_counted():
    with pytest.warns(tp.ConvergenceWarning, match="Making the cohort: ZeroDivisionError"):
        table = run(cohort=lambda rng: 1 / 0).to_frame()
    assert table[["term", "failed"]].to_numpy().tolist() == [["mu", 20], ["mu", 20]]


def test_warnings_are_collected_whatever_the_filters():
    def grumbles(cohort, rng):
        warnings.warn("hmm", RuntimeWarning, stacklevel=1)
        return sample_mean(cohort, rng)

    before = list(warnings.filters), warnings.showwarning
    simulation = run({"a": grumbles}, 4)
    assert simulation.warnings["message"].tolist() == ["RuntimeWarning: hmm"] * 4
    assert simulation.failures.empty
    assert (warnings.filters, warnings.showwarning) == before


def test_every_kind_of_outcome_is_read(wilms):
    def everything(cohort, rng):
        fit = full(cohort, rng)
        return {
            "cox": fit,
            "ols": smf.ols("age ~ unfavorable", cohort).fit(),
            "C": tp.concordance(cohort, time="time", event="event", score="age"),
            "events": cohort["event"].sum(),
            "means": cohort[["age"]].mean(),
            "risk": fit.absolute_risk(cohort.iloc[:1], times=[1000]),
        }

    simulation = run(
        {"a": everything}, 2, wilms.iloc[:400], truth={"C": 0.5, ("a: cox", "age"): 0.1}
    )
    outcome, first = simulation.replay(0, "a"), simulation.estimates.query("replicate == 0")
    first = first.set_index(["analysis", "term"]).drop(columns="replicate")
    cox, ols, measure = outcome["cox"], outcome["ols"], outcome["C"]
    np.testing.assert_allclose(
        first.loc[("a: cox", "age")],
        [cox.params["age"], cox.bse["age"], *cox.conf_int().loc["age"]],
    )
    np.testing.assert_allclose(first.loc[("a: ols", "Intercept")].iloc[2:], ols.conf_int().iloc[0])
    np.testing.assert_allclose(
        first.loc[("a", "C")], [measure.estimate, measure.bse, *measure.conf_int()]
    )
    assert first.loc[("a", "events"), "estimate"] == outcome["events"]
    assert first.loc[("a: risk", "0"), "upper"] == outcome["risk"]["upper"].item()
    table = simulation.to_frame().set_index(["analysis", "term"])
    assert table["truth"].dropna().to_dict() == {("a: cox", "age"): 0.1, ("a", "C"): 0.5}
    assert table.loc[("a", "events"), ["mean_se", "coverage", "power"]].isna().all()


def test_a_real_cohort_is_resampled_by_subject():
    visits = pd.DataFrame({"who": list("aabbbc"), "y": [1, 2, 3, 4, 5, 6]})
    simulation = run({"it": lambda c, rng: c["y"].sum()}, 3, visits, truth=None, id="who", size=50)
    shuffled = run(
        {"it": lambda c, rng: c["y"].sum()}, 3, visits.iloc[::-1], truth=None, id="who", size=50
    )
    pd.testing.assert_frame_equal(simulation.estimates, shuffled.estimates)
    cohort = simulation.study.make_cohort(np.random.default_rng(0))
    subjects = cohort.groupby("who")["y"].agg(tuple)
    assert subjects.index.tolist() == list(range(1, 51))
    assert set(subjects) == {(1, 2), (3, 4, 5), (6,)}


@pytest.mark.parametrize("resample", [True, False])
def test_a_real_cohort_is_judged_by_the_variance_that_varies(wilms, resample):
    truth = full(wilms, None)
    simulation = run({"full": full, "cc": case_cohort}, 80, wilms, truth=truth, resample=resample)
    table = simulation.to_frame().query("term == 'unfavorable'").set_index("analysis")
    sampled = table.loc[["cc: ipw", "cc: prentice"]]
    assert (abs(sampled["sd"] - sampled["mean_se"]) < 3 * sampled["sd_mcse"]).all()
    total = simulation.estimates.query("term == 'unfavorable' and analysis == 'cc: ipw'")["se"]
    phase_two = np.sqrt(total**2 - truth.bse["unfavorable"] ** 2)
    expected = total if resample else phase_two
    assert table.loc["cc: ipw", "mean_se"] == pytest.approx(expected.mean(), rel=0.03)
    assert simulation.reference == ("full" if resample else "cc: ipw")


def test_summary_plot_and_pickle(axes):
    simulation = run({"<b>$x$</b>": sample_mean, "ten": first_ten})
    assert "&lt;b&gt;" in simulation.summary().as_html()
    simulation.plot("sd", ax=axes)
    np.testing.assert_allclose(
        axes.containers[0][0].get_xdata().astype(float), simulation.to_frame()["sd"]
    )
    reopened = pickle.loads(pickle.dumps(simulation))
    pd.testing.assert_frame_equal(reopened.to_frame(), simulation.to_frame())


def test_progress_is_shown_once(capsys, wilms):
    def bootstrapped(cohort, rng):
        return tp.CoxPH.from_formula(FORMULA, cohort).fit(
            "bootstrap", replicates=5, rng=rng, progress=True
        )

    run({"a": bootstrapped}, 2, wilms.iloc[:300], truth=None, progress=True)
    shown = capsys.readouterr().err
    assert "2/2" in shown
    assert "bootstrap" not in shown


def test_a_truth_that_matches_no_term_is_reported():
    with pytest.warns(
        tp.TwoPhaseWarning, match="truth names 'mean', but the analyses' terms are 'mu'"
    ):
        run(truth={"mean": 0.4})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"analyses": [sample_mean]}, "must map names to functions"),
        ({"analyses": {"a": 3}}, "'a' maps to int"),
        ({"replicates": 1}, "replicates must be a whole number"),
        ({"replicates": 10**9}, "the limit is"),
        ({"cohort": [1, 2]}, "must be a pandas DataFrame"),
        ({"resample": False}, "apply to a real cohort"),
        ({"cohort": pd.DataFrame({"y": [1.0]}), "size": 10**10}, "the limit is"),
        ({"truth": [0.4]}, "truth must be a number"),
        ({"reference": "other"}, "reference must be one of"),
        ({"alpha": 5}, "alpha must be between"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(**options)
