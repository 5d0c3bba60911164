"""Operators, logicals and names mean what they do in R, wherever a formula is read."""

import math
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import twophase as tp
from tests.formulas.studies import MODELS, case_cohort, cohort, fit, measured

S = "Surv(time, event)"


def cox(formula, data):
    return tp.CoxPH.from_formula(formula, data).fit()


@pytest.mark.parametrize(
    ("formula", "in_r"),
    [
        ("Surv(time, (event == 1) & time < 365) ~ unfavorable", 1.776),
        ("Surv(time, event == 1 & time < 365) ~ unfavorable", 1.776),
        (f"{S} ~ I(age > 2 & (stage == 4))", 0.589),
        (f"{S} ~ I((age > 2) & (stage == 4))", 0.589),
        (f"{S} ~ (age > 2 & stage == 4)", 0.589),
        (f"{S} ~ I(!(age <= 2 | stage != 4))", 0.589),
        (f"{S} ~ I(~(age <= 2) & (stage == 4))", 0.589),
        (f"{S} ~ I((age > 2) + (stage > 2) + (unfavorable == 1))", 0.761),
    ],
)
def test_rs_estimates_in_wilms(wilms, formula, in_r):
    assert cox(formula, wilms).params.item() == pytest.approx(in_r, abs=5e-4)


@pytest.mark.parametrize("dtype", [bool, object, "boolean", "bool[pyarrow]"])
def test_columns_of_flags_add_as_numbers(wilms, dtype):
    flags = {"a": wilms["age"] > 2, "b": wilms["stage"] > 2, "c": wilms["unfavorable"] == 1}
    data = wilms.assign(**{name: own.astype(dtype) for name, own in flags.items()})
    assert cox(f"{S} ~ I(a + b + c)", data).params.item() == pytest.approx(0.761, abs=5e-4)


BY_HAND = {
    "I(age > 50 & (stage == 4))": lambda d: (d["age"] > 50) & (d["stage"] == 4),
    "I((age > 50) + (stage > 2))": lambda d: 1 * (d["age"] > 50) + (d["stage"] > 2),
    "I(age / stage.size)": lambda d: d["age"] / d["stage.size"],
    "I(since^2 + stage %in% c(1, 3))": lambda d: d["since"] ** 2 + d["stage"].isin([1, 3]),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_model_reads_them_alike(name):
    data = cohort().assign(**{"stage.size": 1 + cohort()["id"] % 3})
    data = data.assign(**{f"t{i}": own(data) for i, own in enumerate(BY_HAND.values())})
    written, by_hand = (
        fit(name, f"x + {t}", data) for t in (" + ".join(BY_HAND), "t0 + t1 + t2 + t3")
    )
    assert_allclose(written.params, by_hand.params, rtol=1e-6)


@pytest.mark.parametrize("term", BY_HAND)
def test_so_do_the_formulas_of_designs_and_measures(term):
    data = measured(case_cohort()).assign(**{"stage.size": 1 + cohort()["id"] % 3})
    data = data.assign(own=BY_HAND[term](data), assayed=data["id"] % 7 > 0)
    design, weights = case_cohort(), attrgetter("sample_weights")
    fitted = tp.CoxPH.from_formula(f"{S} ~ x", data, design).fit()
    for use in (
        lambda t: weights(design.calibrate(f"~ {t}", data)),
        lambda t: weights(design.adjust_for_nonresponse(data, "assayed", model=f"~ event + {t}")),
        lambda t: tp.rake(fitted, impute=f"x ~ {t}").params,
        lambda t: tp.PublishedModel({t: 0.3, "Intercept": -2}).linear_predictor(data),
    ):
        assert_allclose(use(term), use("own"), rtol=1e-7)


def test_a_response_is_one_expression(wilms):
    fits = [
        tp.GLM.from_formula(f"{outcome} ~ age", wilms, family="binomial").fit().params
        for outcome in ("stage > 2", "(stage > 2)", "I(stage > 2)", "stage %in% 3:4", "advanced")
    ]
    assert_allclose(fits[:-1], [fits[-1]] * 4)


def test_the_users_own_functions_come_first(wilms):
    def scale(x):
        return x / 10

    def center(x):
        return x - 1000

    log = np.log2  # noqa: F841
    formula = f"{S} ~ scale(age) + I(center(stage)**2) + log(stage)"
    own = tp.CoxPH.from_formula(formula, wilms).exog
    by_hand = [wilms["age"] / 10, (wilms["stage"] - 1000) ** 2, np.log2(wilms["stage"])]
    assert_allclose(own.T, by_hand)


def test_a_variable_or_an_import_of_the_same_name_hides_no_function(wilms):
    from patsy import bs, center  # noqa: F401

    cut, c, log = 3, "red", math.log  # noqa: F841
    own = tp.CoxPH.from_formula(f"{S} ~ cut(age, c(-1, cut, 99)) + center(log(stage))", wilms).exog
    logs = np.log(wilms["stage"])
    assert_allclose(own.T, [wilms["age"] > 3, logs - logs.mean()])


def test_a_gap_is_handled_as_in_r(wilms):
    data = wilms.assign(a=wilms["age"].where(wilms["id"] % 3 > 0))
    own = tp.CoxPH.from_formula(f"{S} ~ ifelse(is.na(a), 0, a) + I(is.na(a) | a > 3)", data).exog
    assert_allclose(own.T, [data["a"].fillna(0), ~(data["a"] <= 3)])


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (".", "a dot would bring in every column, ids and sampling flags"),
        (". - id", "a dot would bring in"),
        ("I(1 < age < 3)", "Join conditions with &"),
        ("age > 2", r"inside I\(\)"),
        ("age + (1 | study)", "random effects"),
        ("age | stage", "one right-hand side"),
        ("I(age > 2 & )", "nothing on one side"),
        ("I(age", r"a \( is not closed"),
        ("I(log(age - 1) > 0)", "infinite or undefined"),
        ("I(stage == '2' | age > 3)", "compares numbers with text"),
        ("I(age > quantile(age)[2])", "R would count from 1"),
        ("cut(age, c(0, 5, 20))", r"no interval holds.*include.lowest=TRUE"),
        ("factor(stage, c(1, 2))", "does not list stage = 3, 4"),
        ("relevel(factor(stage + 1), 2)", "Put the label in quotes"),
        ("relevel(factor(stage), '7')", "no row has the level '7'"),
        ("rcs(stage)", "the knots must be given"),
        ("ns(advanced, 3)", "not distinct"),
        ("age:advanced + age:C(stage)", r"without age.*Add age"),
        ("I(age + 1:3)", "Cannot evaluate"),
        ("I(age %in% 1:1e9)", "the limit is 1,000,000"),
        ("I(" + "(" * 60 + "age" + ")" * 61, "limit of 50"),
    ],
)
def test_what_would_be_another_model_is_an_error(wilms, terms, message):
    with pytest.raises(ValueError, match=message):
        tp.CoxPH.from_formula(f"{S} ~ {terms}", wilms)


LABELLED = [
    "C(stage, Diff) + C(kind, Helmert)",
    "C(stage, Poly) + C(kind, Sum)",
    "C(kind, Treatment('b')) * age",
    "0 + C(stage, Diff)",
    "bs(age, df=4)",
    "0 + bs(age, df=5, include_intercept=True)",
    "cr(age, df=3, constraints='center')",
    "np.column_stack([age, age**2])",
    "I((age > 2) & (stage > 2)) + I(age**2)",
]
ONLY_FORMULAIC = ["poly(age, 2, raw=True)", "poly(age, 3)", "C(stage, contr.diff(backward=False))"]


@pytest.mark.parametrize(
    ("engine", "terms"),
    [("patsy", own) for own in LABELLED]
    + [("formulaic", own) for own in LABELLED + ONLY_FORMULAIC],
)
def test_the_same_label_is_the_same_column_as_in_statsmodels(wilms, engine, terms, monkeypatch):
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", engine)
    data = wilms.assign(kind=np.array(list("abc"))[wilms["id"] % 3])
    ours, theirs = (
        pd.DataFrame(made.exog, columns=made.exog_names)
        for made in (tp.GLM.from_formula(f"time ~ {terms}", data), smf.ols(f"time ~ {terms}", data))
    )
    pd.testing.assert_frame_equal(ours, theirs, check_like=True)


def test_so_does_planning():
    data = cohort().assign(**{"age.1": cohort()["age"], "old": cohort()["age"] > 50})
    marker = tp.AssumedMarker("marker", effect=0.3)
    written, by_hand = (
        tp.compare_designs(
            data, f"{S} ~ marker + {term}", marker, 400, designs="case-cohort", rng=1
        )
        for term in ("(!age.1 <= 50)", "old")
    )
    assert_allclose(*(own.to_frame().select_dtypes("number") for own in (written, by_hand)))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "term", ["ifelse(smoker, V, 0)", "I(smoker & V > 50)", "scale(ifelse(!smoker, 0, V))"]
)
def test_a_row_may_lack_what_its_value_does_not_rest_on(name, term):
    data = cohort().assign(smoker=cohort()["id"] % 2 == 0)
    data["packs"] = data["age"].where(data["smoker"])
    gaps, filled = (fit(name, f"x + {term.replace('V', own)}", data) for own in ("packs", "age"))
    slopes = slice(int(gaps.model.terms.has_intercept), None)
    assert_allclose(gaps.tvalues.iloc[slopes], filled.tvalues.iloc[slopes], rtol=1e-5)
    rows = data[:4].assign(visit=0, packs=np.nan)
    assert list(gaps.predict(rows).isna()) == list(rows["smoker"])


def test_levels_keep_their_numbers_when_some_are_unused(wilms):
    data = wilms.assign(grade=pd.Categorical(wilms["stage"], [0, 1, 2, 3, 4]))
    terms = "as.numeric(factor(stage)) + as.numeric(grade) + factor(stage, labels=c('a', 'b', 'c', 'd'))"
    made = tp.CoxPH.from_formula(f"{S} ~ {terms}", data, subset=data["stage"] != 2)
    stage = data["stage"][data["stage"] != 2]
    assert_allclose(made.exog.T, [stage, stage + 1, stage == 3, stage == 4])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("factor(event, levels=c(1, 0)) ~ age", "first level.*as the failure"),
        ("event ~ factor(site, labels=c('E', 'N', 'W'))", "depends on the computer's language"),
        ("event ~ as.numeric(factor(site))", "depends on the computer's language"),
        ("event ~ I(age - median(age, TRUE))", "takes one column"),
        ("event ~ I(age / var(age, stage))", "takes one column"),
        ("event ~ C(site, 'contr.sum')", "Cannot code"),
    ],
)
def test_what_r_takes_by_position_is_not_guessed(wilms, formula, message):
    data = wilms.assign(site=np.array(["east", "North", "west"])[wilms["id"] % 3])
    with pytest.raises(ValueError, match=message):
        tp.GLM.from_formula(formula, data, family="binomial")
    stated = "event ~ as.numeric(factor(site, c('North', 'east', 'west')))"
    assert tp.GLM.from_formula(stated, data).exog[:, 1].max() == 3
