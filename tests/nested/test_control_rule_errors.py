"""What contradicts ``reuse=`` and ``future_cases=``, and which estimators they rule out."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.nested import cohorts
from tests.nested.cohorts import CONTROL_RULES, common_outcome, declare, draw

pytestmark = pytest.mark.filterwarnings("ignore::twophase.WeightWarning")
FORMULA = "Surv(entry, time, event) ~ x + z"
REFUSAL = "needs controls who stand for everyone at risk"


def test_sets_that_contradict_a_rule():
    data = common_outcome(0)
    sets = draw(data).sets
    with pytest.raises(ValueError, match=r"In \d+ sets .* more than once, against reuse=False"):
        declare(data, sets=sets, reuse=False)
    with pytest.raises(ValueError, match=r"In \d+ sets .* against future_cases=False"):
        declare(data, sets=sets, future_cases=False)


@pytest.mark.parametrize(
    ("drawn", "declared", "advice"),
    [
        ("once", {}, "give reuse=False, since"),
        ("non-cases", {}, "give future_cases=False, since"),
        ("both", {}, "give reuse=False and future_cases=False, since"),
        ("both", {"reuse": False}, "give future_cases=False, since"),
        ("both", {"future_cases": False}, "give reuse=False, since"),
    ],
)
@pytest.mark.parametrize("matching", [{}, {"match": "z", "caliper": {"age": 2}}])
def test_sets_that_keep_to_an_undeclared_rule(drawn, declared, advice, matching):
    data = common_outcome(0)
    sets = draw(data, **CONTROL_RULES[drawn], **matching).sets
    with pytest.raises(ValueError, match=advice):
        declare(data, sets=sets, **declared, **matching)


@pytest.mark.parametrize("rule", CONTROL_RULES)
def test_a_sample_with_too_many_controls_for_the_declared_rules(rule):
    data = common_outcome(0, 6000)
    sampled = draw(data, **CONTROL_RULES[rule]).sampled
    with pytest.raises(ValueError, match="Give reuse=False or future_cases=False"):
        declare(data, sampled=sampled, controls_per_case=1)
    assert not declare(data, sampled=sampled, controls_per_case=1, **CONTROL_RULES[rule]).notes


@pytest.mark.parametrize("rule", CONTROL_RULES)
@pytest.mark.parametrize("match", [None, "z"])
def test_only_the_sampled_rows_do_not_pass_for_a_cohort(rule, match):
    data, options = common_outcome(0), CONTROL_RULES[rule] | {"match": match}
    data["time"] = data["time"].where(data["event"] == 1, 10)
    drawn = draw(data, **options)
    rows = data[drawn.sampled].assign(sampled=True)
    for source in ({"sets": drawn.sets}, {"sampled": "sampled", "controls_per_case": 1}):
        with pytest.raises(ValueError, match="only the sampled rows"):
            declare(rows, **source, **options)


def test_earlier_controls_who_got_no_set_as_cases():
    data = common_outcome(0)
    used, kept = set(), []
    for _, members in draw(data, reuse=False).sets.groupby("set"):
        if members["id"].iloc[0] not in used:
            used.update(members["id"])
            kept.append(members)
    options = {"sets": pd.concat(kept), "reuse": False}
    for random_cases in (True, False):
        with pytest.raises(ValueError, match="give the event column as also_sampled="):
            declare(data, random_cases=random_cases, **options)
    design = declare(data, random_cases=False, also_sampled="event", **options)
    assert (design.weights[data["event"] == 1] == 1).all()
    assert_allclose(design.weights @ data["time"], data["time"].sum(), rtol=0.06)


def test_the_limit_is_one_in_a_million():
    """In each family the second case misses the first one's control half the time."""

    def study(pairs):
        data = pd.DataFrame({"time": [1, 2, 3, 3] * pairs, "event": [1, 1, 0, 0] * pairs})
        data = data.assign(id=data.index, family=data.index // 4)
        sets = data.assign(set=2 * data["family"] + data["id"] % 2, case=data["event"])
        return declare(data, match="family", sets=sets, future_cases=False)

    assert study(19).sample_size == 76
    with pytest.raises(ValueError, match="no control is in two sets"):
        study(20)


def test_chance_may_keep_to_a_rule_in_a_rare_disease():
    data = common_outcome(0, rate=0.002)
    drawn = draw(data, **CONTROL_RULES["both"])
    assert_allclose(declare(data, sets=drawn.sets).weights, drawn.weights, rtol=0.05)


@pytest.mark.parametrize("name", ["reuse", "future_cases"])
def test_a_rule_is_true_or_false(name):
    with pytest.raises(TypeError, match=f"{name} must be True or False; got 'no'"):
        draw(cohorts.cohort(), **{name: "no"})


def test_cases_who_could_not_be_sampled_at_all():
    data = cohorts.cohort()
    with pytest.raises(ValueError, match="have no set, and future_cases=False bars them"):
        draw(data, cases=data["sex"] == "f", future_cases=False)
    measured = draw(data, cases=data["sex"] == "f", future_cases=False, also_sampled="event")
    at_random = draw(data, cases=0.5, future_cases=False)
    assert (measured.probabilities[data["event"] == 1] == 1).all()
    assert_allclose(at_random.probabilities[data["event"] == 1], at_random.case_fraction)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"future_cases": False}, "stay free of the event"),
        ({"reuse": False, "entry": "entry", "controls_per_case": 2}, "could bias a coefficient by"),
        ({"reuse": False, "counter_match": "z"}, "uses up the scarce levels"),
    ],
)
def test_a_biased_conditional_fit_is_refused(options, reason):
    data = common_outcome(0, staggered="entry" in options)
    design = draw(data, **options)
    assert list(design.sets) == ["set", "id", "case", "set_time"]
    for each in (design, design.smooth()):
        with pytest.raises(ValueError, match=f"{REFUSAL}.*{reason}.*Valid.*CoxPH") as error:
            tp.ConditionalLogit.from_formula(FORMULA, data, each)
        assert "ConditionalLogit" not in str(error.value).split("Valid")[1]
        with pytest.raises(ValueError, match=REFUSAL):
            tp.ConditionalLogit(data["event"], data[["x"]], design=each, id=data["id"])


def test_a_refused_weighted_fit_does_not_advise_a_biased_one():
    data = common_outcome(0).assign(clinic=lambda d: (d["id"] % 300).astype(str))
    design = draw(data, match="clinic", future_cases=False)
    with pytest.raises(ValueError, match="no chance of selection") as error:
        tp.CoxPH.from_formula(FORMULA, data, design)
    assert "ConditionalLogit" not in " ".join([str(error.value), *design.notes])


@pytest.mark.parametrize(
    ("setting", "options"),
    [({}, {}), ({"staggered": True, "rate": 0.002}, {"caliper": {"age": 2}})],
)
def test_a_valid_conditional_fit_counts_the_used_among_those_at_risk(setting, options):
    data = common_outcome(0, **setting)
    design = draw(data, entry="entry", reuse=False, **options)
    assert_allclose(design.sets["at_risk"], draw(data, entry="entry", **options).sets["at_risk"])
    alone = tp.ConditionalLogit.from_formula("case ~ x + z", design.sets.merge(data), groups="set")
    fit = tp.ConditionalLogit.from_formula(FORMULA, data, design).fit()
    assert_allclose(fit.params, alone.fit().params)


def test_rows_that_only_split_the_follow_up_are_no_late_entry():
    halves = cohorts.split_rows(common_outcome(0, 300).round({"time": 0}).query("time > 0"))
    rules = draw(halves, entry="entry", reuse=False).risk_sets.rules
    assert not rules.has_late_entry
    gaps = halves.assign(entry=1.1 * halves["entry"])
    assert draw(gaps, entry="entry", reuse=False).risk_sets.rules.has_late_entry


def test_a_comparison_of_designs_leaves_out_the_biased_estimator():
    def own(rule):
        return lambda data, budget, rng: draw(data, rng, **rule)

    found = tp.compare_designs(
        common_outcome(0, 600).drop(columns="x"),
        "Surv(time, event) ~ x + z",
        tp.AssumedMarker("x", effect=0.4),
        250,
        designs=[],
        estimators=["weighted", "conditional"],
        own_designs={name: own(rule) for name, rule in CONTROL_RULES.items()},
        id="id",
        replicates=4,
        rng=1,
    ).to_frame()
    by_estimator = found.groupby("estimator")["design"].agg(set)
    assert by_estimator["conditional"] == {"once"}
    assert by_estimator["weighted"] >= set(CONTROL_RULES)
    assert not found["failed"].any()


def test_what_is_assigned_to_a_column_gives_values_or_an_error():
    data = cohorts.cohort()
    design = draw(data, reuse=False)
    for values in (design.sampled, design.is_case, design.in_sets, design.weights):
        assert data.assign(new=values)["new"].dtype in (bool, np.float64)
    for table in (design.sets, design.risk_sets):
        with pytest.raises((TypeError, ValueError)):
            data["new"] = table
