"""A pull list and a conditional fit keep what they were given, and explain ids that changed."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import twophase as tp
from tests.nested.cohorts import cohort, draw

pytestmark = pytest.mark.filterwarnings("ignore::twophase.WeightWarning")


def scramble(frame):
    """Write into every column, which with pandas 2 also changes whatever shares its memory."""
    for name in frame:
        frame.loc[:, name] = frame[name].to_numpy()[::-1].copy()


def test_a_list_does_not_change_with_the_frame():
    data = cohort()
    original = data.copy()
    pulls = tp.pull_list(draw(data), 20, data, specimen="bmi", case="death", rng=1)
    key, results = pulls.key, pulls.to_frame().assign(marker=pulls.key["id"])
    for frame in (data, pulls.key, pulls.to_frame()):
        scramble(frame)
    pd.testing.assert_frame_equal(pulls.key, key)
    merged = pulls.merge(original, results).dropna()
    assert_array_equal(merged["marker"], merged["id"])


@pytest.mark.parametrize("route", ["design", "groups", "arrays"])
def test_a_conditional_fit_does_not_change_with_the_frame(route):
    def fit(edit):
        data = cohort()
        design = draw(data, controls_per_case=3)
        pulls = tp.pull_list(design, 8, rng=1)
        marker = np.random.default_rng(1).normal(size=len(pulls.key))
        data = pulls.merge(data, pulls.to_frame().assign(marker=marker))
        sets, options = design.sets.merge(data), {"time": "set_time", "at_risk": "at_risk"}
        if route == "design":
            formula = "Surv(time / 12, event) ~ marker + offset(z)"
            model = tp.ConditionalLogit.from_formula(formula, data, design)
        elif route == "groups":
            formula = "case ~ marker + offset(z)"
            model = tp.ConditionalLogit.from_formula(formula, sets, groups=sets["set"], **options)
        else:
            arrays = (sets[name].to_numpy() for name in ("case", "marker", "set"))
            model = tp.ConditionalLogit(*arrays, **{k: sets[v] for k, v in options.items()})
        results = model.fit()
        if edit:
            scramble(data)
            scramble(sets)
        again = model if route == "arrays" else model.rebuild()
        parts = results.predict(), results.baseline_cumulative_hazard(), results.influence.index
        return np.concatenate([*parts, again.fit().params])

    assert_array_equal(fit(edit=True), fit(edit=False))


def test_ids_that_lost_their_leading_zeros():
    data = cohort()
    padded = data.assign(id=data["id"].astype(str).str.zfill(5))
    design = draw(padded)
    pulls = tp.pull_list(design, 20, rng=1)
    for call in (
        lambda: pulls.merge(data, pulls.to_frame().assign(marker=1.0)),
        lambda: tp.pull_list(design, 20, data, specimen="bmi"),
        lambda: tp.ConditionalLogit.from_formula("Surv(time, event) ~ x", data, design),
    ):
        with pytest.raises(ValueError, match=r"[Ll]eading zeros"):
            call()
