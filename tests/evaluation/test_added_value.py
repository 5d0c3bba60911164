"""Paired differences, their bootstrap, and the test that a marker adds nothing."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import twophase as tp
from tests.evaluation.cohorts import bernoulli, cox, logistic, small

DATA = small(600)
DESIGN = bernoulli(DATA)
BASE, EXTENDED = cox(DATA, DESIGN, "z"), cox(DATA, DESIGN)


@pytest.mark.parametrize("cv", [None, 3])
def test_changes_are_differences_of_evaluations(cv):
    added = tp.added_value(BASE, EXTENDED, 6, cv=cv, rng=1)
    base, extended = (tp.evaluate(fit, 6, cv=cv, rng=1) for fit in (BASE, EXTENDED))
    for name in ("concordance", "uno_concordance at 6", "auc at 6", "tpr(0.2) at 6", "brier at 6"):
        old, new = base[name].estimate, extended[name].estimate
        assert_allclose(added.to_frame().loc[name].iloc[:3], [old, new, new - old])


def test_errors_are_paired():
    base, extended = (tp.evaluate(fit, 6)["auc at 6"] for fit in (BASE, EXTENDED))
    variance = DESIGN.covariance(extended.influence - base.influence).item()
    assert tp.added_value(BASE, EXTENDED, 6)["auc at 6"].bse ** 2 == pytest.approx(variance)


def test_swapping_the_models_changes_the_sign():
    forward, backward = (tp.added_value(*p, 6) for p in [(BASE, EXTENDED), (EXTENDED, BASE)])
    assert_allclose(forward.estimate, -backward.estimate)
    assert_allclose(forward.bse, backward.bse)
    assert forward.test.pvalue == pytest.approx(backward.test.pvalue)


def test_cross_validation_still_allows_for_the_fit_in_the_idi():
    plain, validated = (tp.added_value(BASE, EXTENDED, 6, cv=cv, rng=1) for cv in (None, 5))
    assert validated["idi at 6"].bse == pytest.approx(plain["idi at 6"].bse, rel=0.05)


@pytest.mark.parametrize("fit", [cox, logistic])
def test_nested_models_get_the_wald_test_and_no_other_p_value(fit):
    extended = fit(DATA, DESIGN, "z + x + group")
    added = tp.added_value(fit(DATA, DESIGN, "I(1000 * z + 2000)"), extended)
    expected = extended.wald_test(
        np.eye(len(extended.params))[~extended.params.index.isin(["z", "Intercept"])]
    )
    assert added.test.df == 2
    assert added.test.statistic == pytest.approx(float(expected.statistic))
    assert "pvalue" not in added.to_frame()
    assert "The valid test of 'the marker adds nothing'" in " ".join(added.notes)


def test_nesting_is_judged_by_the_columns():
    assert tp.added_value(BASE, cox(DATA, DESIGN, "bs(z, df=4)")).test.df == 3
    assert tp.added_value(cox(DATA, DESIGN, "1"), BASE).test.pvalue == pytest.approx(
        BASE.pvalues["z"]
    )
    assert tp.added_value(BASE, BASE).test.df == 0
    for terms in ("x", "z + x + strata(group)"):
        rivals = tp.added_value(BASE, cox(DATA, DESIGN, terms))
        assert rivals.test is None
        assert "pvalue" in rivals.to_frame()


@pytest.mark.parametrize(("fit", "times"), [(cox, 6), (logistic, None)])
def test_the_bootstrap_refits_and_agrees_with_influence_values(fit, times):
    fits = fit(DATA, DESIGN, "z"), fit(DATA, DESIGN)
    plain = tp.added_value(*fits, times)
    resampled = tp.added_value(*fits, times, method="bootstrap", replicates=120, rng=1)
    assert_allclose(resampled.estimate, plain.estimate)
    assert_allclose(resampled.bse, plain.bse, rtol=0.3)  # of which 0.2 is three Monte Carlo errors


def test_a_binary_marker_does_not_shrink_the_error_of_the_nri(wilms):
    """Every patient with the marker moves up, so the fit's error moves nobody."""
    base, extended = (logistic(wilms, None, terms) for terms in ("age", "age + unfavorable"))
    cases = wilms.loc[wilms["event"] == 1, "unfavorable"]
    found = tp.added_value(base, extended)["nri_events"]
    assert found.estimate == pytest.approx(2 * cases.mean() - 1)
    assert found.bse == pytest.approx(2 * cases.sem(), rel=0.01)


def test_the_bootstrap_is_the_same_for_any_workers_and_shows_progress(capsys):
    options = {"method": "bootstrap", "replicates": 6, "rng": 1}
    one = tp.added_value(BASE, EXTENDED, 6, progress=True, **options)
    assert "bootstrap" in capsys.readouterr().err
    assert_frame_equal(
        tp.added_value(BASE, EXTENDED, 6, n_jobs=2, **options).to_frame(), one.to_frame()
    )


def test_fits_with_no_influence_values_withhold_the_errors_that_need_them():
    data = DATA.assign(event=DATA["event"] * (DATA["time"] <= 3))
    design = tp.NestedCaseControl.draw(data, "time", "event", rng=1)
    fits = [
        tp.ConditionalLogit.from_formula(f"Surv(time, event) ~ {terms}", data, design).fit()
        for terms in ("z", "z + x")
    ]
    added = tp.added_value(*fits, 3)
    assert added.bse.isna().equals(pd.Series(added.bse.index.str.match("idi|nri"), added.bse.index))
    assert added.test.pvalue == pytest.approx(fits[1].pvalues["x"])
    with pytest.raises(ValueError, match="cannot refit"):
        tp.added_value(*fits, method="bootstrap")


def test_fits_that_cannot_be_paired_are_refused():
    other_event = DATA.assign(event=DATA["event"] * (DATA["time"] < 9))
    for base, options, message in [
        (cox(DATA, None, "z"), {}, "different designs"),
        (cox(DATA, DESIGN, "z", subset=DATA["z"] > -1), {}, "different rows"),
        (cox(other_event, DESIGN, "z"), {}, "different outcomes"),
        (logistic(DATA, DESIGN, "z"), {}, "different outcomes"),
        (BASE, {"thresholds": 0.1}, "need risks"),
        (BASE, {"cv": 3, "method": "bootstrap"}, "cv="),
        (BASE, {"method": "bootstrap", "replicates": 10**8}, "limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            tp.added_value(base, EXTENDED, **options)
