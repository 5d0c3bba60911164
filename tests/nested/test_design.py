"""Drawing, Samuelsen's probabilities and his variance, against the definitions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import twophase as tp
from tests.nested import cohorts
from tests.nested.cohorts import DATA, RULES, cohort, declare, draw
from twophase.designs.nested.sets import fill_sets

pytestmark = pytest.mark.filterwarnings("ignore::twophase.WeightWarning")
FORMULA = "Surv(entry, time, event) ~ x + z"


@pytest.fixture(params=RULES)
def rules(request):
    return RULES[request.param]


@pytest.mark.parametrize("controls", [1, 3, 41])
def test_sets_and_probabilities_follow_the_definition(rules, controls):
    data = cohort()
    design = draw(data, controls_per_case=controls, **rules)
    eligible, drawn = cohorts.pools(data, controls, **rules)
    assert_allclose(design.probabilities, cohorts.probabilities(data, eligible, drawn), atol=1e-12)
    cases = data["id"][data["event"] == 1]
    sets = design.sets
    own = sets[sets["case"] == 1].set_index("id").loc[cases, "set"]
    chosen = pd.crosstab(sets["set"], sets["id"], 1 - sets["case"], aggfunc="sum")
    chosen = chosen.reindex(index=own, columns=data["id"]).fillna(0).to_numpy()
    by_set = eligible.reshape(len(cases), -1, len(data))
    assert (chosen <= by_set.any(axis=1)).all()
    assert_array_equal((by_set * chosen[:, None]).sum(axis=2).ravel(), drawn)
    assert set(data["id"][design.sampled]) == set(sets["id"])


def test_frequencies_agree_with_probabilities(rules):
    draws = 600
    design = draw(cohort(120), controls_per_case=3, **rules)
    plan, rng, counts = design.risk_sets, np.random.default_rng(2), np.zeros(120)
    eligibility = plan.rules.eligibility(plan.cases)
    for _ in range(draws):
        counts[
            np.union1d(fill_sets(plan, eligibility, np.arange(120), rng).controls, plan.cases)
        ] += 1
    lower, upper = stats.binom.interval(1 - 1e-3 / 120, draws, design.inclusion)
    assert ((lower <= counts) & (counts <= upper)).all()


def test_a_tiny_cohort_by_hand():
    data = pd.DataFrame(
        {
            "id": list("abcdef"),
            "entry": [0, 0, 0, 2, 0, 0],
            "time": [2, 0.1 * 3 / 0.15, 5, 6, 1, 5],
            "event": [1, 0, 1, 0, 0, 0],
        }
    )
    design = draw(data, entry="entry")
    # At 2, b (leaving), c and f are eligible, and d (entering) is not. At 5, d and f are.
    assert_allclose(design.probabilities, [1, 1 / 3, 1, 1 / 2, 0, 1 - 2 / 3 / 2])
    assert design.sets["at_risk"].tolist() == [4, 4, 3, 3]


def test_declaring_gives_the_drawn_design(rules):
    data = cohort()
    drawn = draw(data, controls_per_case=3, **rules)
    expected = tp.CoxPH.from_formula(FORMULA, data, drawn).fit()
    for source in (
        {"sets": drawn.sets.sample(frac=1, random_state=0)},
        {"sampled": drawn.sampled, "controls_per_case": 3},
    ):
        design = declare(data, **rules, **source)
        assert_allclose(design.weights, drawn.weights)
        assert_allclose(tp.CoxPH.from_formula(FORMULA, data, design).fit().bse, expected.bse)


def test_unequal_set_sizes():
    data = cohort()
    data["wanted"] = (data["site"] + 1).where(data["event"] == 1)
    design = draw(data, controls_per_case="wanted")
    eligible, _ = cohorts.pools(data, 1)
    wanted = np.minimum(data["wanted"].dropna().to_numpy(), eligible.sum(axis=1))
    expected = cohorts.probabilities(data, eligible, wanted)
    assert_allclose(design.probabilities, expected)
    assert_allclose(declare(data, sets=design.sets).probabilities, expected)
    by_indicator = declare(data, sampled=design.sampled, controls_per_case="wanted")
    assert_allclose(by_indicator.probabilities, expected)


def test_counter_matching_by_level():
    data = cohort()
    sets = draw(data, counter_match="site", per_level={2: 3, 0: 1, 1: 2}).sets.merge(data)
    early = sets[sets["set_time"] < 8]
    assert (pd.crosstab(early["set"], early["site"]) == [1, 2, 3]).all(axis=None)
    assert_allclose(early["offset"], np.log(early["at_risk"] / (early["site"] + 1)))


def test_the_order_of_rows_and_their_splitting_do_not_change_a_draw(rules):
    data = cohort()
    options = rules | {"entry": "entry"}
    clean = draw(data, **options)
    pd.testing.assert_frame_equal(
        draw(data.sample(frac=1, random_state=1), **options).sets, clean.sets
    )
    if "entry" not in options.get("caliper", {}):
        halves = cohorts.split_rows(data)
        design = declare(halves, sets=clean.sets, **options)
        assert_allclose(design.probabilities[: len(data)], clean.probabilities)
        fits = (
            tp.CoxPH.from_formula(FORMULA, *pair).fit()
            for pair in [(halves, design), (data, clean)]
        )
        assert_allclose(*(fit.bse for fit in fits))
        redrawn = draw(halves, **options).sets
        assert_allclose(declare(data, sets=redrawn, **options).probabilities, clean.probabilities)


def test_a_gap_in_follow_up_is_not_at_risk():
    rows = [("a", 0, 3, 1), ("b", 0, 2, 0), ("b", 4, 9, 0), ("c", 0, 9, 0)]
    data = pd.DataFrame(rows, columns=["id", "entry", "time", "event"])
    assert draw(data, entry="entry").probabilities.tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("name", ["plain", "matched", "caliper", "counter-matched"])
def test_standard_errors_are_those_of_the_pairwise_sum(name):
    data = cohort(3000, rate=0.015)
    design = draw(data, **RULES[name])
    fit = tp.CoxPH.from_formula(FORMULA, data, design).fit()
    influence = fit.influence.reindex(data["id"]).to_numpy()
    sampled = design.sampled.to_numpy()
    variance = cohorts.pairwise_variance(
        data, *cohorts.pools(data, 1, **RULES[name]), sampled, influence
    )
    variance += influence[sampled].T * design.weights[sampled].to_numpy() @ influence[sampled]
    assert_allclose(fit.bse, np.sqrt(variance.diagonal()), rtol=0.005)


def test_the_variance_of_a_total_over_draws():
    """The weights' own sum gains most from the fixed number of controls."""
    data = cohort(400, rate=0.1)
    # The few who leave after the first cases have huge weights, which would swamp that gain.
    data["time"] += 5 * (1 - data["event"])
    totals, variances, independent = [], [], []
    for seed in range(400):
        design = draw(data, seed, match="sex", cases=0.6)
        weights = design.sample_weights
        totals.append(weights.sum())
        variances.append(design.covariance_by_phase(np.ones(len(data))).phase_two.item())
        independent.append(weights @ (weights - 1))
    assert np.mean(variances) < 0.6 * np.mean(independent)
    assert abs(np.mean(totals) - len(data)) < 4 * np.std(totals) / 20
    assert_allclose(np.mean(variances), np.var(totals), rtol=0.25)


@pytest.mark.parametrize("source", ["sets", "sampled", "some cases", "smoothed"])
def test_the_perturbation_has_the_designs_variance(source):
    data = cohort(2000, rate=0.08).assign(entry=0)
    rules = {"match": "sex", "caliper": {"bmi": 6}}
    design = draw(data, cases=0.5 if source == "some cases" else None, **rules)
    if source == "sampled":
        design = declare(data, sampled=design.sampled, controls_per_case=1, **rules)
    if source == "smoothed":
        design = design.smooth()
    values = np.column_stack([(1 - data["event"]) * (data["time"] > 3), data["x"]])
    rng = np.random.default_rng(3)
    weights = np.array([design.replicate(rng).weights for _ in range(500)])
    assert weights.min() > 0 or source == "smoothed"
    expected = np.sqrt(design.covariance(values).diagonal())
    assert_allclose((weights @ values[design.sample]).std(axis=0), expected, rtol=0.12)


@pytest.mark.parametrize("sets_known", [True, False])
def test_the_perturbation_holds_with_few_sets_in_a_stratum(sets_known):
    data = cohort(2000).assign(cell=lambda d: d["id"] % 150)
    design = draw(data, match="cell")
    if not sets_known:
        design = declare(data, match="cell", sampled=design.sampled, controls_per_case=1)
    rng = np.random.default_rng(3)
    weights = np.array([design.replicate(rng).weights for _ in range(500)])
    assert_allclose((weights / design.sample_weights).var(axis=0).mean(), 1, rtol=0.1)
    spread = (weights @ data["z"].to_numpy()[design.sample]).std()
    assert_allclose(spread, np.sqrt(design.covariance(data["z"]).item()), rtol=0.12)


def test_some_of_the_cases():
    data = cohort()
    assert draw(data, cases=10).sets["case"].sum() == 10
    at_random = draw(data, cases=0.5)
    assert (at_random.probabilities[data["event"] == 1] >= at_random.case_fraction).all()
    assert_allclose(
        declare(data, sets=at_random.sets, random_cases=True).weights, at_random.weights
    )
    by_rule = draw(data, cases=data["sex"] == "f")
    as_endpoint = draw(data.assign(event=data["event"] * (data["sex"] == "f")))
    assert_allclose(by_rule.probabilities, as_endpoint.probabilities)
    with pytest.raises(ValueError, match="random_cases=True"):
        declare(data, sets=by_rule.sets)


def test_short_and_empty_sets_are_kept_and_counted():
    data = cohort()
    data.loc[data.index[data["event"] == 1][0], "site"] = 9
    design = draw(data, match="site", controls_per_case=30)
    _, drawn = cohorts.pools(data, 30, match="site")
    counts = f"{(drawn < 30).sum()}, of which {(drawn == 0).sum()} have no control"
    assert counts in str(design.summary())
    sets = design.sets
    listed = sets[sets.groupby("set")["id"].transform("size") > 1]
    assert_allclose(declare(data, match="site", sets=listed).weights, design.weights)
    fit = tp.ConditionalLogit.from_formula("Surv(time, event) ~ x", data, design).fit()
    assert fit.facts["Sets with no control"] == (drawn == 0).sum() > 0


def test_controls_serve_a_second_endpoint():
    data = cohort()
    design, first = draw(data, also_sampled="death"), draw(data)
    assert_allclose(design.weights, first.weights.mask(data["death"] == 1, 1.0))
    pair = (
        tp.ConditionalLogit.from_formula(FORMULA.replace("entry, ", ""), data, d)
        for d in (design, first)
    )
    assert_allclose(*(model.fit().params for model in pair))


def test_smoothed_probabilities_are_a_logistic_fit():
    data = cohort(1500).assign(entry=0, band=lambda d: d["bmi"].round())
    design = draw(data, match=["band", "site"])
    smoothed = design.smooth("~ time + bmi", data[::-1])
    first = data["time"][data["event"] == 1].min()
    others = data.assign(sampled=1 * design.sampled).query(f"event == 0 and time >= {first}")
    expected = smf.logit("sampled ~ time + bmi", others).fit(disp=0).predict()
    assert_allclose(smoothed.probabilities[others.index], expected, rtol=1e-6)
    assert (design.probabilities[others.index] == 0).any()
    assert (design.smooth().probabilities[others.index] > 0).all()
    assert (smoothed.weights[data["event"] == 1] == 1).all()


def test_saving(rules, tmp_path):
    data = cohort()
    for design in (draw(data, **rules), draw(data, **rules).smooth()):
        design.save(tmp_path / "design.json")
        loaded = tp.load_design(tmp_path / "design.json")
        assert str(loaded.summary()) == str(design.summary())
        assert_allclose(loaded.resample(1), design.resample(1))
        pd.testing.assert_frame_equal(loaded.to_frame(), design.to_frame())
        for model in (tp.CoxPH, tp.ConditionalLogit):
            formula = FORMULA if "entry" in rules else FORMULA.replace("entry, ", "")
            assert_allclose(
                *(model.from_formula(formula, data, d).fit().bse for d in (design, loaded))
            )


def test_the_wilms_sets_against_r(wilms):
    design = declare(wilms, match="study", sets=pd.read_csv(DATA / "wilms_sets.csv"))
    formula = "Surv(time, event) ~ unfavorable + advanced + age"
    fit = tp.CoxPH.from_formula(formula, wilms, design, estimator="ipw").fit("robust")
    assert_allclose(design.weights.sum(), 4042.6922009973)
    assert_allclose(fit.params, [1.5369245344, 0.63415838216, 0.10085692136], atol=1e-6)
    assert_allclose(fit.bse, [0.12295662447, 0.11044636447, 0.01996590222], atol=1e-6)
