import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose

import twophase as tp

SAME_AS_PATSY = [
    'C(kind, Treatment("b")) + age',
    "C(stage, Treatment(reference=3))",
    "C(stage, Sum) + C(kind, Helmert)",
    "C(stage, levels=[4, 3, 2, 1])",
    "C(stage) * age",
    "kind + kind:C(advanced)",
    "kind:C(advanced)",
    "kind / age",
    "(age + advanced + unfavorable) ** 2",
    "bs(age, df=5)",
    "bs(age, knots=(2, 4), degree=2):advanced",
    'cr(age, df=4, constraints="center")',
    "center(age) + standardize(stage) + I(age**2)",
    "np.log(age + 1) + I(age > 3)",
    'Q("age") + center(center(age) ** 2)',
]


@pytest.fixture
def data(wilms):
    return wilms.assign(kind=np.array(list("abc"))[wilms["id"] % 3]).head(1500)


def fit(terms, data):
    return tp.CoxPH.from_formula(f"Surv(time, event) ~ {terms}", data).fit()


@pytest.mark.parametrize("terms", SAME_AS_PATSY)
def test_patsy_spellings_give_patsys_columns(data, terms):
    theirs = patsy.dmatrix(terms, data, return_type="dataframe")
    result = pickle.loads(pickle.dumps(fit(terms, data)))
    ours = pd.DataFrame(result.model.exog, columns=result.model.exog_names)
    pd.testing.assert_frame_equal(ours, theirs.drop(columns="Intercept"), check_like=True)
    assert_allclose(result.predict(data[7:9]), result.predict()[7:9])


def test_a_basis_that_spans_the_baseline_loses_a_column(data):
    assert_allclose(
        fit("cr(age, df=4)", data).llf, fit('cr(age, df=3, constraints="center")', data).llf
    )
    assert_allclose(fit("poly(age, 2)", data).llf, fit("age + I(age**2) - 1", data).llf)


def test_the_callers_functions_and_constants(data):
    cut = 3  # noqa: F841

    def halve(values):
        return values / 2

    result = tp.CoxPH.from_formula("Surv(time, event) ~ halve(age) + I(age > cut)", data).fit()
    assert_allclose(result.params * [0.5, 1], fit("age + I(age > 3)", data).params)


def test_a_stratum_specific_effect(data):
    within = fit("age:strata(kind)", data).params.iloc[1]
    assert_allclose(within, fit("age", data[data["kind"] == "b"]).params.item())


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("agee", "no column 'agee'. Did you mean 'age'"),
        ("spline(age)", r"spline\(\), which is not defined"),
        ("np.log(age)", "infinite or undefined in"),
        ("age +* 2", "Cannot read the formula"),
        ("age:offset(stage)", "cannot be in an interaction"),
        ("C(study > 0)", "single value"),
        ("stage + strata(stage)", "'stage' is constant within strata"),
        ("age:np.log(time)", "'time' is on both sides.*split_follow_up"),
        ("C(id):C(age)", "columns; the limit is 2,000"),
        ("bs(age, df=50000)", "limit is 2,000"),
        ("*".join(f"I(age + {i})" for i in range(30)), "limit is 2,000"),
    ],
)
def test_clear_errors(data, terms, message):
    with pytest.raises(ValueError, match=message):
        fit(terms, data)


def test_a_spline_refuses_values_beyond_its_range(data):
    with pytest.raises(ValueError, match="the spline covers 0 to"):
        fit("bs(age, df=4)", data).predict({"age": 40})


def test_centring_by_hand_leaves_a_marginal_effect_as_it_is(wilms):
    plain, centred = (
        tp.GLM.from_formula(f"event ~ {term}", wilms, family="binomial").fit().get_margeff()
        for term in ("age", "I(age - age.mean())")
    )
    assert_allclose(centred.margeff, plain.margeff, rtol=1e-3)


def test_entry_may_be_a_keyword_of_surv(wilms):
    by_place, by_name = (
        tp.CoxPH.from_formula(f"Surv({outcome}) ~ stage", wilms).fit()
        for outcome in ("age, age + time, event", "age + time, event, entry=age")
    )
    assert_allclose(by_name.params, by_place.params)


@pytest.mark.parametrize("formula", ["Surv(entry, time, again) ~ age", "again ~ age"])
def test_no_likelihood_ratio_test_on_dependent_rows(wilms, formula):
    rows = tp.split_follow_up(wilms, "time", "event", 365).assign(again=lambda d: d["advanced"])
    model = tp.CoxPH if "Surv" in formula else tp.GLM
    with pytest.raises(ValueError, match="not independent"):
        _ = model.from_formula(formula, rows, id="id").fit().llr_pvalue
