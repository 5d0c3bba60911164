"""Declaring and drawing case-control samples."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.glm.wilms import TERMS, assert_matches_r, assert_same, measured


def fit(data, design, **options):
    return tp.GLM.from_formula(f"event ~ {TERMS}", data, design, family="binomial", **options).fit()


def counts(data, design, by="stage"):
    sample = data[design.sampled]
    return pd.crosstab(sample["event"], sample[by]).to_numpy().tolist()


def test_declared_matches_survey(wilms):
    data, same = measured(wilms)
    design = tp.CaseControl(data, "event", same.sampled[::-1], "local_unfavorable")
    assert_matches_r(fit(data, design, estimator="ipw"), "logistic")
    assert design.selection_variables == ["event", "local_unfavorable"]
    assert "583 of 3,457" in str(design.summary())


def test_numbers_drawn(wilms):
    def draw(**options):
        return counts(wilms, tp.CaseControl.draw(wilms, "event", rng=1, **options))

    cases = [117, 166, 175, 113]
    assert np.sum(draw(controls_per_case=2), axis=1).tolist() == [1142, 571]
    assert np.sum(draw(cases=100, controls_per_case=1.5), axis=1).tolist() == [150, 100]
    assert draw(match="stage") == [cases, cases]
    assert draw(match="stage", controls_per_case=4) == [[468, 664, 700, 347], cases]
    assert draw(match="stage", cases=200, balanced=True) == [[50] * 4] * 2
    assert draw(match="stage", cases=530, balanced=True)[1] == [117, 150, 150, 113]
    assert draw(match="stage", cases={4: 5, 3: 6, 2: 7, 1: 8}) == [[8, 7, 6, 5]] * 2
    short = tp.CaseControl.draw(wilms, "event", 4, match="stage", rng=1)
    assert short.notes == ["Short of controls, so all are sampled: stage = 4."]
    assert_allclose(short.weights.groupby(wilms["stage"]).sum(), wilms.groupby("stage").size())


def test_a_seed_draws_the_same_ids_in_any_order(wilms):
    drawn = [
        set(data["id"][tp.CaseControl.draw(data, "event", match="stage", id="id", rng=5).sampled])
        for data in (wilms, wilms.sample(frac=1, random_state=1))
    ]
    assert drawn[0] == drawn[1]


@pytest.mark.parametrize("match", [[], ["stage"], ["stage", "study"]])
@pytest.mark.parametrize("cases", [None, 300])
def test_only_the_sampled_rows(wilms, match, cases, tmp_path):
    design = tp.CaseControl.draw(wilms, "event", cases=cases, match=match, id="id", rng=1)
    sample = wilms[design.sampled].assign(sampled=True)
    keys = [*match, "event"] if cases else match
    sizes = wilms.groupby(keys).size()[::-1].to_dict() if keys else len(wilms)
    tp.CaseControl(sample, "event", "sampled", match, cohort_size=sizes, id="id").save(
        tmp_path / "d"
    )
    for estimator in ("ipw", "offset"):
        own = fit(sample, tp.load_design(tmp_path / "d"), estimator=estimator)
        assert_same(own, fit(wilms, design, estimator=estimator))
    with pytest.raises(ValueError, match="cohort_size="):
        tp.CaseControl(sample, "event", "sampled", match)


def with_small_stratum(wilms, cases):
    chosen = [*wilms.index[wilms["event"] == 0][:40], *wilms.index[wilms["event"] == 1][:cases]]
    return wilms.assign(site=np.where(wilms.index.isin(chosen), "small", "large"))


def test_a_stratum_with_no_case(wilms):
    data = with_small_stratum(wilms, 0)
    with pytest.warns(tp.WeightWarning, match=r"40 subjects \(1.0% .*site = 'small'"):
        design = tp.CaseControl.draw(data, "event", match="site", id="id", rng=1)
    rest = data[data["site"] == "large"]
    result = fit(data, design)
    assert_same(result, fit(rest, tp.CaseControl(rest, "event", design.sampled)))
    assert "no chance of selection" in " ".join(result.notes)
    balanced = tp.CaseControl.draw(data, "event", match="site", balanced=True, rng=1)
    assert_allclose(balanced.weights.sum(), len(data))
    assert np.isfinite(fit(data, balanced, estimator="offset").bse).all()


def test_a_lone_control_has_the_variance_of_an_independent_draw(wilms):
    data = with_small_stratum(wilms, 1)
    design = tp.CaseControl.draw(data, "event", match="site", rng=1)
    lone = (design.weights == 40).astype(float)
    assert lone.sum() == 1
    assert_allclose(design.covariance(lone), 40**2)
    rng = np.random.default_rng(1)
    assert_allclose(np.std([design.resample(rng) @ lone for _ in range(600)]), 40, rtol=0.12)


def test_cells_that_cannot_be_weighted(wilms):
    data = with_small_stratum(wilms, 3)
    sampled = tp.CaseControl.draw(data, "event", match="site", rng=1).sampled
    controls = data.index[sampled & (data["site"] == "small") & (data["event"] == 0)]
    with pytest.raises(ValueError, match=r"Nobody is sampled from .*'small', 'non-cases'"):
        tp.CaseControl(data, "event", sampled & ~data.index.isin(controls), "site")
    with pytest.raises(ValueError, match=r"Only one subject .*'small'"):
        fit(data, tp.CaseControl(data, "event", sampled & ~data.index.isin(controls[1:]), "site"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"controls_per_case": 0}, "above 0"),
        ({"cases": 600}, "the cohort has 571"),
        ({"cases": {3: 500, 4: 2}, "match": "study"}, "study = 3"),
        ({"balanced": True}, "needs match="),
        ({"outcome": "stage"}, "must be 0/1"),
        ({"outcome": np.zeros(4028)}, "no cases"),
    ],
)
def test_errors(wilms, options, message):
    with pytest.raises(ValueError, match=message):
        tp.CaseControl.draw(wilms, **{"outcome": "event"} | options)
