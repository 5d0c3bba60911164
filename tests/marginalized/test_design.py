import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import twophase as tp
from tests.marginalized.helpers import PROBABILITIES, assert_same_fit, cohort, declare, model

draw = tp.ResponsePattern.draw


def test_patterns_and_weights_by_hand():
    data = pd.DataFrame(
        {
            "id": list("abcabdcc"),
            "y": [0, 1, 1, 0, 0, 1, np.nan, 1],
            "sampled": [1, 1, 0, 1, 1, 1, 0, 0],
        },
        index=list("stuvwxyz"),
    )
    design = declare(data, {"all": 0.5, "none": 0.25, "some": 1})
    assert " ".join(design.patterns) == "none some all none some all all all"
    pd.testing.assert_series_equal(
        design.weights, pd.Series([4.0, 1, 0, 4, 1, 2, 0, 0], data.index, name="weight")
    )
    assert design.to_frame()["visits"].tolist() == [2, 2, 2, 1]
    assert design.selection_variables == ["y"]
    assert_allclose(design.covariance(np.array([1.0, 2, 3])), [[16 + 4 + 36]])
    assert "some" in str(design.summary())


def test_a_draw_has_the_expected_sizes_in_any_order_of_rows():
    data = cohort()
    frames = [draw(data, "id", "y", (40, 100, 25), rng=seed).to_frame() for seed in range(40)]
    assert_allclose(frames[0].groupby("pattern")["probability"].sum(), [25, 40, 100])
    counts = pd.concat(frames).groupby("pattern")["sampled"].sum() / 40
    assert_allclose(counts, [25, 40, 100], atol=3)
    shuffled = draw(data.sample(frac=1, random_state=0), "id", "y", (40, 100, 25), rng=0)
    assert_array_equal(shuffled.to_frame().sort_values("id")["sampled"], frames[0]["sampled"])


def test_a_pattern_that_falls_a_little_short_is_taken_whole():
    available = (declare(cohort()).to_frame()["pattern"] == "all").sum()
    design = draw(cohort(), "id", "y", (40, 100, available + 3), rng=0)
    assert design.sampled[design.patterns == "all"].all()
    assert "all are taken" in str(design.summary())
    with pytest.raises(ValueError, match=f"300 with the pattern 'all'.* only {available}"):
        draw(cohort(), "id", "y", (40, 100, 300))


def test_probabilities_by_stratum_equal_probabilities_by_column(tmp_path):
    data = cohort()
    drawn = draw(data, "id", "y", {1: (30, 40, 10), 0: (20, 60, 20)}, strata="female", rng=0)
    expected = drawn.to_frame().groupby(["female", "pattern"])["probability"].sum()
    assert_allclose(expected, [20, 20, 60, 10, 30, 40])
    data[["p0", "p1", "p2"]] = drawn.pattern_probabilities[data["id"] - 1]
    data["sampled"] = drawn.sampled
    data.loc[~data["sampled"], "p1"] = np.nan
    by_column = declare(data, ("p0", data["p1"][::-1], "p2"))
    by_column.save(tmp_path / "design.json")
    fit = model(data, drawn).fit()
    assert_same_fit(model(data, tp.load_design(tmp_path / "design.json")).fit(), fit)
    assert "vary by subject" in str(fit.summary())


@pytest.mark.parametrize(
    ("probabilities", "message"),
    [
        ((0.3, 0.9), "three values"),
        ({"none": 0.3, "some": 0.9, "every": 0.6}, "three values"),
        ((0.3, 90, 0.6), "'some' is 90"),
        ((0.3, 0.9, np.nan), "'all' is nan"),
        ((0, 0.9, 0.6), "above 0 for a sampled subject"),
        (("visit", 0.9, 0.6), "'visit' must be the same in all the rows"),
    ],
)
def test_bad_probabilities(probabilities, message):
    with pytest.raises(ValueError, match=message):
        declare(cohort(), probabilities)


def test_bad_arguments():
    data = cohort()
    with pytest.raises(ValueError, match="not negative"):
        draw(data, "id", "y", (10, -1, 10))
    with pytest.raises(TypeError, match="either sizes or probabilities"):
        draw(data, "id", "y")
    with pytest.raises(TypeError, match="map each stratum"):
        draw(data, "id", "y", (10, 10, 10), strata="female")
    with pytest.raises(ValueError, match="y == 2"):
        declare(data.assign(y=data["y"] + 1))
    with pytest.raises(ValueError, match=r"missing at every visit for 1 subject \(id 7\)"):
        declare(data.assign(y=data["y"].mask(data["id"] == 7)))


@pytest.mark.parametrize("probabilities", [(0.9, 0.3, 0.6), (0.3, 0.6, 0.9)])
def test_probabilities_in_another_order_are_noticed(probabilities):
    with pytest.warns(tp.WeightWarning):
        design = declare(cohort(), probabilities)
    assert "Check" in str(design.summary())


@pytest.mark.parametrize("only_sampled", [False, True])
def test_a_zero_probability_refuses_weighting(only_sampled):
    data = cohort()
    data["sampled"] &= declare(data).patterns != "none"
    data = data[data["sampled"]] if only_sampled else data
    design = declare(data, (0, *PROBABILITIES[1:]))
    with pytest.raises(ValueError, match=r"'none' no chance.*estimator='acml'"):
        model(data, design, estimator="wl")
    assert "no chance of selection" in str(model(data, design).fit("robust").summary())


def test_a_pattern_with_nobody_sampled_refuses_weighting():
    data = cohort()
    data["sampled"] &= declare(data).patterns != "all"
    with pytest.raises(ValueError, match="nobody sampled from pattern = 'all'"):
        model(data, declare(data, (0.3, 0.9, 0.01)), estimator="wl")
