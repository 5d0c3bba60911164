import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm, t

import twophase as tp

SURVIVAL, BINARY = "Surv(time, event) ~ x + advanced + age", "event ~ x + advanced + age"
MARKER = tp.AssumedMarker("x", 0.3, correlation={"age": 0.2})
QUICK = {"designs": "case-control", "estimators": "weighted"}


@pytest.fixture
def cohort(wilms):
    return wilms.iloc[::4][["id", "time", "event", "advanced", "age", "study"]].copy()


def compare(cohort, formula=SURVIVAL, marker=MARKER, budget=250, **options):
    options = {"replicates": 2, "rng": 1, "progress": False} | options
    return tp.compare_designs(cohort, formula, marker, budget, **options)


def rows(comparison):
    return comparison.to_frame().set_index(["design", "estimator"])


def test_errors_and_power_agree_with_formulas():
    cohort = pd.DataFrame({"y": np.arange(2000) < 200})
    marker, options = tp.AssumedMarker("x", 0.1), {"estimators": "weighted", "replicates": 40}
    comparison = compare(
        cohort, "y ~ x", marker, 400, designs=["random", "case-control"], **options
    )
    table = comparison.to_frame()
    assert table["design"].tolist() == ["case-control", "random", "full cohort"]
    se = np.sqrt([1 / 200 + 1 / 200, 1 / 40 + 1 / 360, 1 / 200 + 1 / 1800])
    assert table["se"].to_numpy() == pytest.approx(se, rel=0.04)
    assert table["efficiency"].to_numpy() == pytest.approx((se[2] / se) ** 2, rel=0.08)
    critical = t.isf(
        0.025, [2 / 3 * 400, 2 / 3 * 50, np.inf]
    )  # 40 cases and 360 others count as 50
    assert table["detectable"].to_numpy() == pytest.approx((critical + 0.84) * se, rel=0.07)
    power = norm.cdf(0.1 / se - critical) + norm.cdf(-0.1 / se - critical)
    assert table["power"].to_numpy() == pytest.approx(power, abs=0.015)


@pytest.mark.parametrize(("formula", "count"), [(SURVIVAL, 26), (BINARY, 17)])
def test_every_pair_spends_the_budget(cohort, formula, count):
    estimators = ["weighted", "conditional", "sieve", "raked", "imputation"]
    table = compare(cohort, formula, estimators=estimators).to_frame()
    assert (len(table), table["failed"].sum()) == (count, 0)
    designs = table.iloc[:-1]
    assert designs["assays"].to_numpy() == pytest.approx(250, abs=3)
    assert designs["power"].round(4).is_monotonic_decreasing
    assert designs["efficiency"].between(0.15, 1).all()


def test_a_longitudinal_outcome():
    cohort, marker = tp.datasets.lung_cohort(400, rng=1), tp.AssumedMarker("snp", 0.5, 0.3)
    options = {"id": "id", "visit": "visit", "options": {"latent": None}}
    table = rows(compare(cohort, "y ~ snp + smk", marker, 150, **options))
    assert (len(table), table["failed"].sum()) == (10, 0)
    assert table["assays"].iloc[:-1].to_numpy() == pytest.approx(150)
    # A subject's own level is best seen in those who never, or always, respond.
    assert table["se"]["patterns 1:1:1", "ACML"] < table["se"]["patterns 1:14:1", "ACML"]
    related = tp.AssumedMarker("snp", 0.5, 0.3, {"smk": 0.2})
    options |= {"designs": "random", "estimators": "imputation"}
    assert not rows(compare(cohort, "y ~ snp + smk", related, 150, **options))["failed"].any()


def test_a_budget_below_the_number_of_cases(cohort):
    comparison = compare(cohort, budget=100, estimators="weighted")
    assert "case-cohort" not in set(comparison.to_frame()["design"])
    assert f"at least {cohort['event'].sum() + 20} assays" in comparison.notes[0]
    assert rows(comparison)["assays"].iloc[:-1].to_numpy() == pytest.approx(100, abs=2)
    with pytest.raises(ValueError, match="Try 'case-control'"):
        compare(cohort, budget=100, designs="case-cohort")


def test_the_assays_needed_give_that_power(cohort):
    options = {"marker": tp.AssumedMarker("x", 0.4), "estimators": "weighted", "replicates": 20}
    needed = compare(cohort, budget=None, power=0.8, designs=["random", "case-control"], **options)
    table = needed.to_frame()
    assert table["design"].tolist() == ["case-control", "random", "full cohort"]
    assert table["power"][:2].to_numpy() == pytest.approx(0.8, abs=0.015)
    again = compare(cohort, budget=table["assays"][0].round(), designs="case-control", **options)
    assert again.to_frame()["power"][0] == table["power"][0]
    assert needed.draw("random", rng=1).sampled.sum() == round(table["assays"][1])
    with pytest.raises(ValueError, match="whole cohort gives a power of only"):
        compare(cohort, marker=tp.AssumedMarker("x", 0.1), budget=None, power=0.8)


def test_a_surrogate_helps_the_estimators_that_use_it(wilms):
    marker = tp.AssumedMarker("x", 1.9, 0.11, {"local_unfavorable": 0.75})
    options = {"designs": ["case-control", "optimal allocation"], "replicates": 3}
    se = rows(compare(wilms, "event ~ x", marker, 400, **options))["se"]
    assert se["case-control", "sieve"] < 0.75 * se["case-control", "weighted"]
    assert se["optimal allocation", "weighted"] < 0.75 * se["case-control", "weighted"]


def test_a_marker_that_the_cohort_contradicts_is_reported(wilms):
    marker = tp.AssumedMarker("x", 0.2, 0.11, {"local_unfavorable": 0.75})
    with pytest.warns(tp.TwoPhaseWarning, match="at odds with the cohort"):
        compare(wilms, BINARY, marker, 400, **QUICK)


@pytest.mark.filterwarnings("ignore::twophase.WeightWarning")
def test_strata_delayed_entry_and_several_rows(cohort):
    episodes = tp.split_follow_up(cohort, time="time", event="event", at=[365])
    formula = "Surv(entry, time, event) ~ x + strata(study) + age"
    split = compare(episodes, formula, id="id", estimators=["weighted", "conditional"])
    whole = compare(
        cohort, formula.replace("entry, ", ""), id="id", estimators=["weighted", "conditional"]
    )
    # Other rows give other matched sets, and the same samples of every other design.
    first, second = (rows(each).sort_index() for each in (split, whole))
    assert first["se"].to_numpy() == pytest.approx(second["se"].to_numpy(), rel=0.15)
    pd.testing.assert_frame_equal(*(table.drop("nested case-control") for table in (first, second)))
    design = whole.draw("nested case-control", rng=1)
    studies = design.sets.merge(cohort, on="id").groupby("set")["study"].nunique()
    assert studies.max() == 1


def read_back(frame, kind, folder):
    path = folder / {"excel": "cohort.xlsx"}.get(kind, "cohort")
    getattr(frame, f"to_{kind}")(path, **{"write_index" if kind == "stata" else "index": False})
    return getattr(pd, f"read_{kind}")(path)


def by_id(cohort):
    designs = ["nested case-control", "optimal allocation", "goodness-of-fit"]
    return compare(cohort, id="id", designs=designs, estimators="weighted").to_frame()


@pytest.fixture(scope="module")
def clean():
    return by_id(tp.datasets.wilms().iloc[::4])


CHANGES = {
    "shuffled": lambda d: d.sample(frac=1, random_state=1),
    "text index": lambda d: d.set_axis([f"row {i}" for i in range(len(d))]),
    "yes and no": lambda d: d.assign(event=d["event"].map({0: " no", 1: "Yes"})),
    "nullable": lambda d: d.convert_dtypes(),
    "rescaled": lambda d: d.assign(age=2000 + 1e3 * d["age"], time=d["time"] / 365.25),
    "marker filled": lambda d: d.assign(x="<0.5"),
    "empty row": lambda d: d.reindex([*d.index, -1]),
}


@pytest.mark.parametrize("change", [*CHANGES, "csv", "excel", "stata", "parquet"])
def test_the_form_of_the_data_makes_no_difference(cohort, clean, change, tmp_path):
    changed = CHANGES[change](cohort) if change in CHANGES else read_back(cohort, change, tmp_path)
    before = changed.copy()
    pd.testing.assert_frame_equal(by_id(changed), clean, rtol=1e-5)
    pd.testing.assert_frame_equal(changed, before)


def test_the_drawn_design_analyses_the_real_study(cohort):
    cohort.loc[cohort.index[:5], "age"] = np.nan
    with pytest.warns(tp.MissingDataWarning):
        comparison = compare(cohort, id="id", estimators="weighted")
    assert "Left out for missing values: 5 rows." in comparison.notes
    study = cohort.dropna().assign(x=np.random.default_rng(1).normal(size=len(cohort) - 5))
    for name in comparison.to_frame()["design"][:-1]:
        design = comparison.draw(name, rng=2)
        assert design.sampled.sum() == pytest.approx(250, abs=20)
        assert tp.CoxPH.from_formula(SURVIVAL, study, design).fit().bse["x"] < 0.3


def test_own_designs_get_the_estimators_that_suit_them(cohort):
    def matched(data, budget, rng):
        return tp.NestedCaseControl.draw(data, "time", "event", cases=budget // 2, rng=rng)

    def tails(data, budget, rng):
        return tp.ResidualExtremes.draw(
            data,
            tp.CoxPH(data["time"], data[["age"]], data["event"]).fit().resid_martingale,
            budget,
            rng=rng,
        )

    table = rows(compare(cohort, designs=[], own_designs={"matched": matched, "tails": tails}))
    assert set(table.loc["matched"].index) == {"conditional", "weighted", "sieve"}
    assert set(table.loc["tails"].index) == {"sieve"}


def test_failures_cost_power_and_invalid_intervals_rank_last(cohort):
    def biased(data, budget, rng):
        everyone = tp.Bernoulli(data.assign(all=True, p=1.0), "all", "p")
        everyone.phase_one = everyone.both_phases = lambda influence: 0.01 * influence
        return everyone

    comparison = compare(cohort, own_designs={"too sure": biased}, replicates=10, **QUICK)
    assert comparison.to_frame()["design"].tolist() == ["case-control", "too sure", "full cohort"]
    assert "Do not rely on 'too sure, weighted': its estimates lie" in comparison.notes[-1]
    with pytest.warns(tp.TwoPhaseWarning, match="count as not detecting"):
        rare = compare(
            cohort, marker=tp.AssumedMarker("x", 2, 0.02), budget=40, replicates=10, **QUICK
        )
    first = rare.to_frame().iloc[0]
    assert 0 < first["failed"] < 10
    assert first["power"] <= 1 - first["failed"] / 10


def test_a_sandwich_that_is_too_small_is_reported(cohort, monkeypatch):
    # A strong marker's few high values decide the variance, and a small subcohort lacks them.
    options = {"designs": "case-cohort", "estimators": "weighted", "replicates": 50}
    formula, marker = "Surv(time, event) ~ x", tp.AssumedMarker("x", 1.0)
    assert not compare(cohort, formula, marker, 160, **options).notes
    monkeypatch.setattr(tp.CoxPH, "is_corrected", False)
    small, large = (compare(cohort, formula, marker, n, **options) for n in (160, 800))
    assert "Do not rely on 'case-cohort, weighted'" in small.notes[-1]
    assert not large.notes


def test_summary_plot_and_pickle(cohort, axes):
    cohort["<b>"] = cohort["age"]
    comparison = compare(cohort, "event ~ x + `<b>`", **QUICK)
    assert "case-control, weighted" in str(comparison.summary())
    assert "<b>" not in comparison.summary().as_html()
    comparison.plot("efficiency", ax=axes)
    assert [label.get_text() for label in axes.get_yticklabels()] == ["case-control", "full cohort"]
    reopened = pickle.loads(pickle.dumps(comparison))
    assert str(reopened.summary()) == str(comparison.summary())
    with pytest.raises(ValueError, match="not saved"):
        reopened.draw()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": None}, "Give budget="),
        ({"budget": 5}, "30 or more"),
        ({"budget": 5000}, "the cohort has 1,007"),
        ({"power": 80}, "between alpha and 1"),
        ({"replicates": 10**9}, "the limit is"),
        ({"designs": "nested"}, "each of designs must be one of"),
        ({"estimators": "ACML"}, "None of the estimators"),
        ({"options": {"family": "poisson"}}, "may not set"),
        ({"formula": "event ~ age"}, "does not have the marker"),
        ({"formula": "event ~ np.log(x)"}, "Write the marker bare"),
        ({"formula": "study ~ x"}, "must be 0/1"),
        ({"formula": "Surv(time, study) ~ x"}, "study == 4"),
        ({"formula": "event ~ x * age", "term": "age"}, "term must be one of 'x', 'x:age'"),
        ({"formula": "event ~ x", "id": "study"}, "several rows|give visit="),
    ],
)
def test_refusals(cohort, options, message):
    with pytest.raises(ValueError, match=message):
        compare(cohort, **options)
