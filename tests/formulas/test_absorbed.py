"""Columns that matching or strata absorb are dropped and reported."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.formulas.studies import SURVIVAL, cohort, fit, measured
from tests.formulas.test_against_r import DATA, R


def cox(terms, data=DATA, outcome=SURVIVAL):
    return tp.CoxPH.from_formula(f"{outcome} ~ {terms}", data).fit()


def as_in_r(fitted):
    """Label the estimates as R does."""
    return {
        n.replace("[T.", "").replace("[", "").replace("]", ""): b for n, b in fitted.params.items()
    }


@pytest.mark.parametrize("terms", ["x * sex + strata(sex)", "site * sex + z + strata(sex)"])
def test_rs_estimates_with_strata(terms):
    fitted = cox(terms)
    assert as_in_r(fitted) == pytest.approx(R["absorbed"]["cox"][terms], rel=1e-6)
    assert "Dropped, since the strata absorb them: 'sex[T.m]'" in str(fitted.summary())


def test_a_category_by_strata_has_rs_contrasts():
    """R measures from the last level; here, as everywhere, it is from the first."""
    in_r, own = R["absorbed"]["cox"]["site:strata(sex)"], cox("site:strata(sex)").params
    for sex in "fm":
        north, south = (in_r[f"site{site}:strata(sex){sex}"] for site in ("north", "south"))
        ours = [own[f"site[T.{site}]:strata(sex)[{sex}]"] for site in ("south", "west")]
        assert_allclose(ours, [south - north, -north], rtol=1e-6)


@pytest.mark.parametrize("terms", R["absorbed"]["conditional"])
@pytest.mark.parametrize(("added", "groups"), [("", "set"), (" + strata(set)", None)])
def test_rs_estimates_in_matched_sets(terms, added, groups):
    fitted = tp.ConditionalLogit.from_formula(f"case ~ {terms}{added}", DATA, groups=groups).fit()
    assert as_in_r(fitted) == pytest.approx(R["absorbed"]["conditional"][terms], rel=1e-6)
    assert "absorb them" in str(fitted.summary())


@pytest.mark.parametrize("crossed", ["C(stage):strata(period)", "C(stage):C(period)"])
def test_an_effect_for_each_period(wilms, crossed):
    rows = tp.split_follow_up(wilms, "time", "event", 365)
    both = cox(crossed, rows, "Surv(entry, time, event)")
    each = [cox("C(stage)", own, "Surv(entry, time, event)") for _, own in rows.groupby("period")]
    assert_allclose(both.params, np.concatenate([own.params for own in each]), rtol=1e-6)


@pytest.mark.parametrize("name", ["Cox", "Prentice", "sieve Cox", "imputed Cox"])
@pytest.mark.parametrize(
    ("terms", "by_hand"),
    [("x * sex", "x + x:male"), ("C(stage) * sex + x", "C(stage) + x + two + three + four")],
)
def test_every_stratified_model_gives_the_fit_without_them(name, terms, by_hand):
    data = cohort().assign(male=1 * (cohort()["sex"] == "m"))
    data = data.assign(
        **{
            n: data["male"] * (data["stage"] == s)
            for s, n in enumerate(["two", "three", "four"], 2)
        }
    )
    dropped, written = (fit(name, f"{own} + strata(sex)", data) for own in (terms, by_hand))
    assert_allclose(dropped.params, written.params, rtol=1e-4)
    assert sum("absorb them: 'sex[T.m]'" in note for note in dropped.notes) == 1
    reopened = pickle.loads(pickle.dumps(dropped))
    assert_allclose(
        reopened.absolute_risk(data[:4], 1)["risk"],
        written.absolute_risk(data[:4], 1)["risk"],
        rtol=1e-4,
    )


@pytest.mark.parametrize("name", ["Cox", "sieve Cox", "imputed Cox"])
def test_a_block_that_loses_one_level(name):
    """The columns of C(x > 1):since add up to since, which the strata absorb."""
    data = cohort().assign(x=1 * (cohort()["x"] > 1))
    own = fit(name, "C(x) + C(x):since + strata(year)", data)
    assert list(own.params.index) == ["C(x)[T.1]", "C(x)[0]:since"]
    assert any("differences from 'C(x)[1]:since'" in note for note in own.notes)
    same = fit(name, "C(x) * since + strata(year)", data)
    assert_allclose(own.params * [1, -1], same.params, atol=0.02 if "imputed" in name else 1e-5)


def test_a_nested_design_matched_on_the_modifier():
    design = tp.NestedCaseControl.draw(cohort(), "time", "event", match="sex", id="id", rng=1)
    data = measured(design).assign(male=lambda d: 1 * (d["sex"] == "m"))
    dropped, written = (
        tp.ConditionalLogit.from_formula(f"{SURVIVAL} ~ {terms}", data, design).fit()
        for terms in ("x * sex", "x + x:male")
    )
    assert_allclose(dropped.params, written.params)
    rows = data.dropna()[:6]
    assert_allclose(dropped.absolute_risk(rows, 1)["risk"], written.absolute_risk(rows, 1)["risk"])


@pytest.mark.parametrize("terms", ["x + sex + strata(sex)", "x * z + sex + strata(sex)"])
def test_a_lone_absorbed_term_is_an_error(terms):
    with pytest.raises(ValueError, match=r"'sex\[T.m\]' is constant within strata"):
        cox(terms)


def test_risks_from_labelled_sets_need_the_strata_that_absorb_a_term():
    design = tp.NestedCaseControl.draw(cohort(), "time", "event", match="sex", id="id", rng=1)
    sets = design.sets.merge(cohort()[["id", "x", "sex"]], on="id")
    options = {"groups": "set", "time": "set_time", "at_risk": "at_risk"}
    whole = tp.ConditionalLogit.from_formula(f"{SURVIVAL} ~ x * sex", cohort(), design).fit()
    declared = tp.ConditionalLogit.from_formula("case ~ x * sex + strata(sex)", sets, **options)
    risks = [own.absolute_risk(sets[:5], 1)["risk"] for own in (whole, declared.fit())]
    assert_allclose(*risks)
    with pytest.raises(ValueError, match=r"Add strata\(\)"):
        tp.ConditionalLogit.from_formula("case ~ x * sex", sets, **options).fit().absolute_risk(
            sets, 1
        )


@pytest.mark.parametrize(
    "terms",
    [
        "marker * sex + strata(sex)",
        "marker + C(stage):strata(sex)",
        "marker + strata(sex):C(stage)",
    ],
)
def test_planning_takes_them(terms):
    marker = tp.AssumedMarker("marker", effect=0.3)
    designs = ["case-cohort", "nested case-control"]
    table = tp.compare_designs(
        cohort(), f"{SURVIVAL} ~ {terms}", marker, 400, designs=designs, rng=1
    )
    assert table.to_frame()["power"].between(0.2, 1).all()
