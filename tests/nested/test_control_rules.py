"""``reuse=False`` and ``future_cases=False``: the draw, its probabilities and its variance."""

from collections import defaultdict
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import twophase as tp
from tests.nested import cohorts
from tests.nested.cohorts import CONTROL_RULES, RULES, cohort, common_outcome, declare, draw
from twophase._numerics import successive_sampling

pytestmark = pytest.mark.filterwarnings("ignore::twophase.WeightWarning")
FORMULA = "Surv(entry, time, event) ~ x + z"


@pytest.fixture(params=CONTROL_RULES)
def rule(request):
    return CONTROL_RULES[request.param]


def pools_in_turn(data, controls, rule, **rules):
    """List the pools by the definition, in the order of their times."""
    eligible, wanted = cohorts.pools(data, controls, **rules)
    times = data["time"][data["event"] == 1].to_numpy()
    order = np.argsort(times.repeat(len(wanted) // len(times)), kind="stable")
    eligible = eligible[order] & (rule.get("future_cases", True) | (data["event"] == 0).to_numpy())
    return eligible, np.minimum(wanted[order], eligible.sum(axis=1))


def simulate_draws(eligible, wanted, reuse, rng, draws):
    """Return who is a control in each of many draws, with the pools written out."""
    taken = np.zeros((draws, eligible.shape[1]), dtype=bool)
    for pool, count in zip(eligible, wanted, strict=True):
        if count:
            keys = np.where(pool & (reuse | ~taken), rng.random(taken.shape), np.inf)
            taken |= (keys <= np.partition(keys, count - 1)[:, [count - 1]]) & (keys < 1)
    return taken


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("controls", [1, 5])
def test_the_sets_keep_to_the_rules_and_are_as_full_as_they_can_be(rule, name, controls):
    data = cohort()
    design = draw(data, controls_per_case=controls, **RULES[name], **rule)
    sets, unused = design.sets, np.ones(len(data), dtype=bool)
    eligible, wanted = pools_in_turn(data, controls, rule, **RULES[name])
    levels, short = len(wanted) // sets["set"].nunique(), set()
    for number, (pool, count) in enumerate(zip(eligible, wanted, strict=True)):
        own = sets["id"][(sets["set"] == 1 + number // levels) & (sets["case"] == 0)]
        chosen = data["id"].isin(own).to_numpy() & pool
        assert unused[chosen].all()
        assert chosen.sum() == min(count, (pool & unused).sum())
        if len(own) < controls:
            short.add(number // levels)
        unused &= rule.get("reuse", True) | ~chosen
    assert (sets["case"] == 0).sum() == design.risk_sets.drawn.sum()
    assert_array_equal(np.flatnonzero(design.risk_sets.short), sorted(short))
    assert set(data["id"][design.sampled]) == set(sets["id"])


def test_probabilities_by_enumeration(rule):
    """With a common entry and no pool that runs out, they are exact."""
    data = pd.DataFrame({"id": range(10), "time": [1, 1.5, 2, 2.5, 3, 4, 4, 4, 4, 4]})
    data["event"] = data["time"].isin([1, 2, 3])
    chances = {frozenset(): 1.0}
    for pool, count in zip(*pools_in_turn(data, 1, rule), strict=True):
        earlier, chances = chances, defaultdict(float)
        for taken, chance in earlier.items():
            free = set(np.flatnonzero(pool)) - (set() if rule.get("reuse", True) else taken)
            choices = list(combinations(free, count))
            for choice in choices:
                chances[taken.union(choice)] += chance / len(choices)
    expected = [sum(p for taken, p in chances.items() if each in taken) for each in range(10)]
    assert_allclose(draw(data, **rule).probabilities, np.maximum(expected, data["event"]))


@pytest.mark.parametrize("name", RULES)
def test_probabilities_agree_with_the_frequencies_of_a_listed_sampler(rule, name):
    data, draws = cohort(), 1000
    design = draw(data, **RULES[name], **rule)
    pools = pools_in_turn(data, 1, rule, **RULES[name])
    taken = simulate_draws(*pools, rule.get("reuse", True), np.random.default_rng(0), draws)
    counts, chances = (each[data["event"] == 0] for each in (taken.sum(axis=0), design.inclusion))
    lower, upper = stats.binom.interval(1 - 1e-4 / len(data), draws, chances)
    # The formula overstates the chances in a pool that may run out.
    lower = np.where(chances > 0.8, 0.85 * lower, lower)
    assert ((lower <= counts) & (counts <= upper)).all()
    assert_allclose(counts.sum() / draws, chances.sum(), rtol=0.01)


def test_the_sampler_has_the_stated_frequencies():
    data, draws = cohort(60, rate=0.06), 300
    designs = [draw(data, seed, entry="entry", reuse=False) for seed in range(draws)]
    counts = np.sum([design.is_sampled for design in designs], axis=0)
    lower, upper = stats.binom.interval(1 - 1e-4 / len(data), draws, designs[0].inclusion)
    assert ((lower <= counts) & (counts <= upper)).all()
    assert_array_equal(designs[0].inclusion, designs[1].inclusion)


@pytest.mark.parametrize("name", ["plain", "entry", "caliper"])
def test_the_variance_is_that_of_the_pairs_covariances(rule, name):
    data = cohort(400, rate=0.08)
    designs = [draw(data, seed, **RULES[name], **rule) for seed in range(25)]
    chances = designs[0].inclusion
    controls = (data["event"] == 0) & (chances > 0.1)
    values = np.column_stack([controls, controls * data["entry"], controls * data["x"]])
    pools = pools_in_turn(data, 1, rule, **RULES[name])
    taken = simulate_draws(*pools, rule.get("reuse", True), np.random.default_rng(0), 1500)
    scaled = values / np.maximum(chances, 0.1)[:, None]
    expected = (scaled.T @ np.cov(taken.T) @ scaled).diagonal()
    independent = (chances * (1 - chances)) @ scaled**2
    found = np.mean([each.covariance_by_phase(values).phase_two for each in designs], axis=0)
    assert (np.abs(found.diagonal() - expected) < 0.2 * independent).all()
    assert expected[0] < 0.5 * independent[0]
    if "reuse" in rule:  # the operator itself, given the whole cohort in place of a sample
        sets = designs[0].risk_sets
        turns = sets.turns(sets.rules.eligibility(sets.leaders))
        whole = successive_sampling.Displacement(turns, sets.depletion.shares, np.ones(len(data)))
        assert_allclose((scaled * whole.variance(scaled)).sum(axis=0), expected, rtol=0.12)


@pytest.mark.parametrize("options", [RULES["caliper"], {"cases": 0.5}, {"controls_per_case": 9}])
def test_the_variance_is_symmetric_and_does_not_depend_on_the_blocks(options, monkeypatch):
    def operator():
        design = draw(cohort(400, rate=0.06), reuse=False, **options)
        return design.phase_two(np.eye(design.sample_size))

    matrix = operator()
    assert_allclose(matrix, matrix.T, atol=1e-9)
    assert np.linalg.eigvalsh(matrix).min() > -1e-9
    monkeypatch.setattr(successive_sampling, "_MOST_POOLS", 7)
    monkeypatch.setattr(successive_sampling, "_KEPT_CELLS", 2000)
    assert_allclose(operator(), matrix, atol=1e-9)


@pytest.mark.parametrize("source", ["entry", "some cases", "calibrated"])
def test_the_bootstrap_has_the_designs_variance(rule, source):
    data = cohort(800, rate=0.06)
    data["time"] += 2 * (1 - data["event"])  # calibration inflates the part of one huge weight
    design = draw(data, entry="entry", cases=0.5 if source == "some cases" else None, **rule)
    if source == "calibrated":
        design = design.calibrate("~ z", data)
    values = np.column_stack([(1 - data["event"]) * (data["time"] > 5), data["x"]])
    values -= values.mean(axis=0) * (source == "calibrated")  # the size is fixed
    rng = np.random.default_rng(3)
    weights = np.array([design.replicate(rng).weights for _ in range(400)])
    expected = np.sqrt(design.covariance(values).diagonal())
    assert_allclose((weights @ values[design.sample]).std(axis=0), expected, rtol=0.15)


@pytest.mark.parametrize("name", RULES)
def test_declaring_gives_the_drawn_design(rule, name):
    """Many of these pools run out, and the sets that got nobody are not listed."""
    data, options = cohort(rate=0.08), RULES[name] | rule
    drawn = draw(data, controls_per_case=3, **options)
    sets = drawn.sets[drawn.sets.groupby("set")["id"].transform("size") > 1]
    values = data[["x", "time"]]
    for source in (
        {"sets": drawn.sets.sample(frac=1, random_state=0)},
        {"sampled": drawn.sampled, "controls_per_case": 3},
    ):
        design = declare(data.sample(frac=1, random_state=1), **options, **source)
        assert_allclose(design.probabilities.sort_index(), drawn.probabilities)
        assert_allclose(design.covariance(values), drawn.covariance(values))
    assert_allclose(declare(data, sets=sets, **options).weights, drawn.weights, rtol=0.01)


def test_the_order_of_rows_and_their_splitting_change_nothing(rule):
    data, options = cohort(), RULES["caliper"] | rule
    clean, halves = draw(data, **options), cohorts.split_rows(data)
    pd.testing.assert_frame_equal(
        draw(data.sample(frac=1, random_state=1), **options).sets, clean.sets
    )
    design = declare(halves, sets=clean.sets, **options)
    assert_allclose(design.probabilities[: len(data)], clean.probabilities)
    pairs = [(halves, design), (data, clean)]
    assert_allclose(*(tp.CoxPH.from_formula(FORMULA, *pair).fit().bse for pair in pairs))
    redrawn = declare(data, sets=draw(halves, **options).sets, **options)
    assert_allclose(redrawn.probabilities, clean.probabilities)


def test_when_the_pool_runs_out():
    data = pd.DataFrame({"id": list("abcde"), "time": [1, 2, 3, 4, 4], "event": [1, 1, 1, 0, 0]})
    design = draw(data, **CONTROL_RULES["both"])
    assert design.sets.groupby("set").size().tolist() == [2, 2, 1]
    assert (design.weights == 1).all()
    assert not design.covariance_by_phase(data["time"]).phase_two.any()
    assert np.isfinite(design.resample(1)).all()
    assert "1, of which 1 have no control" in str(design.summary())
    assert (declare(data, sets=design.sets[:4], **CONTROL_RULES["both"]).weights == 1).all()


def test_absolute_risks_are_unbiased(rule):
    """With the usual probabilities, such samples give about 0.16."""
    profile, errors = pd.DataFrame({"x": [0.0], "z": 0.0}), []
    for seed in range(20):
        data = common_outcome(seed)
        design = declare(data, sets=draw(data, seed, **rule).sets, **rule)
        fits = (tp.CoxPH.from_formula(FORMULA, data, each).fit() for each in (design, None))
        errors.append(np.subtract(*(f.absolute_risk(profile, 9.9).iloc[0, 1] for f in fits)))
    assert abs(np.mean(errors)) < 0.005


def test_saving(rule, tmp_path):
    data = cohort()
    drawn = draw(data, controls_per_case=3, **RULES["caliper"], **rule)
    for design in (drawn, drawn.smooth(), drawn.calibrate("~ z", data)):
        design.save(tmp_path / "design.json")
        loaded = tp.load_design(tmp_path / "design.json")
        assert str(loaded.summary()) == str(design.summary())
        assert_allclose(loaded.resample(1), design.resample(1))
        assert_allclose(loaded.covariance(data["x"]), design.covariance(data["x"]))
        with pytest.raises(ValueError, match="ConditionalLogit needs"):
            tp.ConditionalLogit.from_formula(FORMULA, data, loaded)
