import itertools

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from twophase.planning.allocation import neyman_sizes

STRATA = ["event", "local_unfavorable"]
FORMULA = "Surv(time, event) ~ unfavorable + age"


@pytest.mark.parametrize("seed", range(40))
def test_sizes_are_the_best_of_all_whole_numbers(seed):
    rng = np.random.default_rng(seed)
    available, deviations = rng.integers(1, 14, 4), rng.lognormal(size=4) * (rng.random(4) < 0.9)
    fewest = np.minimum(available, 2)
    total = rng.integers(fewest.sum(), available.sum() + 1)
    every = np.array(list(itertools.product(*map(range, fewest, available + 1))))
    variances = ((available * deviations) ** 2 / every[every.sum(axis=1) == total]).sum(axis=1)
    sizes = neyman_sizes(total, deviations, available)
    assert sizes.sum() == total
    assert ((fewest <= sizes) & (sizes <= available)).all()
    assert ((available * deviations) ** 2 / sizes).sum() == pytest.approx(variances.min())


def test_by_hand():
    data = pd.DataFrame({"h": ["a"] * 300 + ["b"] * 100, "u": [1, -1] * 150 + [106, 94] * 50})
    assert tp.optimal_allocation(data, "u", 90, "h").to_dict() == {"a": 30, "b": 60}
    assert tp.optimal_allocation(data, data["u"].iloc[::-1], 240, "h").to_dict() == {
        "a": 140,
        "b": 100,
    }


def test_sizes_can_be_drawn_and_beat_other_allocations(wilms):
    fit = tp.CoxPH.from_formula(FORMULA, wilms).fit()
    sizes = tp.optimal_allocation(wilms, fit, 600, STRATA, term="unfavorable")
    design = tp.Stratified.draw(wilms, sizes, STRATA, rng=1)
    pd.testing.assert_series_equal(
        design.sampled.groupby([wilms[s] for s in STRATA]).sum(), sizes, check_names=False
    )
    cells = fit.influence["unfavorable"].groupby([wilms[s] for s in STRATA])
    weights = cells.size() ** 2 * cells.var()
    assert (weights / sizes).sum() < min(
        (weights / 150).sum(), (weights / (600 * cells.size() / 4028)).sum()
    )


def test_a_pilot_is_weighted_up_and_matched_by_id(wilms):
    pilot = tp.CaseCohort.draw(wilms, "event", 1200, id="id", rng=2)
    fit = tp.CoxPH.from_formula(FORMULA, wilms, pilot).fit()
    shuffled = wilms.sample(frac=1, random_state=0).reset_index(drop=True)
    sizes = tp.optimal_allocation(shuffled, fit, 500, "advanced", term="age")
    sample = wilms.assign(w=pilot.weights).join(fit.influence["age"].rename("u"), on="id").dropna()
    spread = [
        np.cov(h["u"], aweights=h["w"], bias=True) ** 0.5 for _, h in sample.groupby("advanced")
    ]
    shares = wilms.groupby("advanced").size() * spread
    np.testing.assert_allclose(sizes, 500 * shares / shares.sum(), atol=1)


def test_several_terms_do_not_depend_on_their_units(wilms):
    terms = ["unfavorable", "age"]
    influence = tp.CoxPH.from_formula(FORMULA, wilms).fit().influence
    both = tp.optimal_allocation(wilms, influence, 600, STRATA, term=terms)
    assert both.equals(tp.optimal_allocation(wilms, influence * [1, 1e6], 600, STRATA, term=terms))
    assert not both.equals(tp.optimal_allocation(wilms, influence, 600, STRATA, term="age"))


def test_refusals(wilms):
    fit = tp.CoxPH.from_formula(FORMULA, wilms).fit()
    for arguments, message in [
        ((wilms, fit, 600, STRATA), "Say with term="),
        ((wilms, "age", 5000, STRATA), "the cohort has 4,028"),
        ((wilms, "age", 7, STRATA), "cannot give two subjects"),
        ((wilms, "event", 600, STRATA), "do not vary within strata"),
        ((wilms, wilms["age"].mask(wilms["id"] == 1), 600, STRATA), "is missing in 1 row"),
    ]:
        with pytest.raises(ValueError, match=message):
            tp.optimal_allocation(*arguments)
    with pytest.raises(ValueError, match=r"28 subjects .* whom the data lacks"):
        tp.optimal_allocation(wilms.iloc[:4000], fit, 600, STRATA, term="age")
