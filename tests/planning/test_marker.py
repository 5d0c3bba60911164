import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import twophase as tp

SURVIVAL = "Surv(time, event) ~ x + age + biopsy"


def test_a_normal_marker_has_the_assumed_effect_and_moments():
    cohort = tp.datasets.breast_cohort(20_000, 0.0, rng=1)
    marker = tp.AssumedMarker("x", 0.25, correlation={"age": 0.4, "biopsy": -0.2}, sd=2)
    cohort["x"] = marker.simulate(cohort, SURVIVAL, rng=2)
    fit = tp.CoxPH.from_formula(SURVIVAL, cohort).fit()
    assert abs(fit.params["x"] - 0.25) < 3 * fit.bse["x"]
    assert_allclose([cohort["x"].mean(), cohort["x"].std()], [0, 2], atol=0.04)
    assert_allclose(cohort[["age", "biopsy"]].corrwith(cohort["x"]), [0.4, -0.2], atol=0.02)


def test_a_binary_marker_follows_bayes_rule():
    rng = np.random.default_rng(1)
    z = rng.integers(2, size=100_000)
    x = rng.random(len(z)) < 0.1 + 0.3 * z
    cohort = pd.DataFrame({"z": z, "y": rng.random(len(z)) < expit(-2 + 1.5 * x - z)})
    marker = tp.AssumedMarker("x", 1.5, x.mean(), {"z": np.corrcoef(x, z)[0, 1]})
    drawn = marker.simulate(cohort, "y ~ x + z", rng=2).groupby([z, cohort["y"]]).mean()
    for (level, y), share in drawn.items():
        risks = expit(-2 + 1.5 * np.arange(2) - level)
        joint = np.array([0.9 - 0.3 * level, 0.1 + 0.3 * level]) * (risks if y else 1 - risks)
        assert share == pytest.approx(joint[1] / joint.sum(), abs=0.02)


def test_a_longitudinal_marker_is_constant_and_has_its_interaction():
    cohort = tp.datasets.lung_cohort(1500, rng=1)
    formula, options = "y ~ x * visit + smk", {"id": "id", "visit": "visit"}
    marker = tp.AssumedMarker("x", {"x": 0.6, "x:visit": -0.25}, prevalence=0.4)
    cohort["x"] = marker.simulate(cohort, formula, rng=2, **options)
    assert cohort.groupby("id")["x"].nunique().max() == 1
    fit = tp.MarginalizedTransition.from_formula(formula, cohort, **options).fit()
    terms = ["x", "x:visit"]
    assert ((fit.params[terms] - [0.6, -0.25]).abs() < 3 * fit.bse[terms]).all()


def test_a_design_with_the_same_seed_does_not_select_on_the_marker(wilms):
    drawn = tp.AssumedMarker("x", 0.0).simulate(wilms, "event ~ x", rng=1)
    assert abs(drawn[tp.Stratified.draw(wilms, 400, rng=1).sampled].mean()) < 0.2


def test_incomplete_rows_get_no_marker(wilms):
    wilms.loc[[3, 9], "age"] = np.nan
    with pytest.warns(tp.MissingDataWarning):
        drawn = tp.AssumedMarker("x", 0.3).simulate(wilms, "event ~ x + age", rng=1)
    assert drawn.index[drawn.isna()].tolist() == [3, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effect": np.nan}, "effect must be a number"),
        ({"effect": "0.3"}, "effect must be a number"),
        ({"effect": {"x:age": 1}}, "the marker's terms are 'x'"),
        ({"prevalence": 20}, "prevalence must be between"),
        ({"prevalence": 0.2, "sd": 2}, "not for a binary marker"),
        ({"correlation": 0.3}, "correlation must map"),
        ({"correlation": {"event": 0.3}}, "names the outcome"),
        ({"correlation": {"height": 0.3}}, "height"),
        ({"correlation": {"stage": 0.9, "advanced": -0.9}}, "No normal marker"),
        ({"correlation": {"age": 0.9}, "prevalence": 0.02}, "No marker of prevalence 0.02"),
    ],
)
def test_impossible_assumptions(wilms, options, message):
    with pytest.raises(ValueError, match=message):
        tp.AssumedMarker("x", **{"effect": 0.3} | options).simulate(wilms, "event ~ x + age")
