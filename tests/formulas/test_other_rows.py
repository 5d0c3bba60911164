"""A prediction for a few rows has the fit's values, or is refused."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import twophase as tp
from tests.formulas.studies import MODELS, cohort, fit


def per_range(values):
    return values / np.ptp(values)


def winsorized(values):
    return values.clip(upper=values.quantile(0.99))


def box_cox(values):
    return stats.boxcox(values + 1)[0]


def halved(values):
    return values / 2


def logistic(term, data):
    return tp.GLM.from_formula(f"event ~ {term}", data, family="binomial").fit()


REMEMBERED = [
    "I(age / age.std())",
    "I(age / age.std(axis=0))",
    "I(age / np.ptp(age))",
    "I(age / stats.iqr(age))",
    "I(age - np.mean(age))",
    "I(age / len(age))",
    "center(age - age.min())",
    "I(age > age.median())",
    "I(age - age[stage == 1].mean())",
    "I(age - stage.map(age.groupby(stage).mean()))",
    "np.clip(age, *np.quantile(age, [0.1, 0.8]))",
    "pd.cut(age, age.quantile([0, 0.5, 1]), labels=False, include_lowest=True)",
    "pd.cut(age, 2)",
    "pd.cut(age, bins=1 + 2, right=False)",
    "pd.qcut(age, 3)",
    "pd.qcut(age, 4, labels=False)",
    "as.numeric(factor(stage))",
    "factor(stage, labels=c('a', 'b', 'c', 'd'))",
    "I(age.apply(lambda years: max(years, 2)))",
    "I(np.max([age, stage], axis=0))",
    "np.where(age > 2, age, 0)",
    "halved(age)",
    "I(stage.astype('category'))",
]
OF_OTHER_ROWS = [
    "I(age.rank(pct=True))",
    "rank(age)",
    "per_range(age)",
    "winsorized(age)",
    "box_cox(age)",
    "I(stats.boxcox(age + 1)[0])",
    "stats.zscore(age)",
    "I(age - age.groupby(stage).transform('mean'))",
    "I(age / age.size)",
    "I(age.cumsum())",
    "I(stage.astype('category').cat.codes)",
    "pd.get_dummies(stage, drop_first=True)",
    "bs(rank(age), df=3)",
]


@pytest.mark.parametrize("term", REMEMBERED)
def test_a_prediction_does_not_depend_on_the_other_new_rows(wilms, term):
    fitted = logistic(term, wilms)
    older = wilms[wilms["age"] > 6].head(9)
    for own in (fitted, pickle.loads(pickle.dumps(fitted))):
        for rows in (older, older[:1]):
            assert_allclose(own.predict(rows), fitted.predict()[rows.index])


@pytest.mark.parametrize("term", OF_OTHER_ROWS)
def test_a_term_that_depends_on_other_rows_predicts_only_for_the_fitted_ones(wilms, term):
    fitted = logistic(term, wilms)
    for own in (fitted, pickle.loads(pickle.dumps(fitted))):
        assert_allclose(own.predict(wilms), fitted.predict())
        for rows in (wilms[wilms["stage"] < 3].head(20), wilms[:1], wilms.assign(age=1.0, stage=2)):
            with pytest.raises(ValueError, match=r"depends on the other rows.*Make it a column"):
                own.predict(rows)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_remembers_or_refuses(name):
    few = cohort().head(3).assign(visit=0)
    remembered = fit(name, "I(age / np.ptp(age)) + x")
    assert_allclose(remembered.predict(few), remembered.predict(cohort())[:3])
    ranked = fit(name, "rank(age) + x")
    with pytest.raises(ValueError, match="depends on the other rows"):
        ranked.predict(few)
    if "Cox" in name or name in ("Prentice", "conditional"):
        with pytest.raises(ValueError, match="depends on the other rows"):
            ranked.absolute_risk(few, 1)


def test_a_fit_with_ranks_can_be_evaluated_and_raked():
    ranked, by_hand = (
        fit("Cox", "rank(age) + x"),
        fit("Cox", "place + x", cohort().eval("place = age.rank()")),
    )
    for use in (
        lambda own: tp.evaluate(own, times=1).to_frame(),
        lambda own: tp.rake(own, impute="x ~ age").bse,
    ):
        assert_allclose(use(ranked), use(by_hand), rtol=1e-6)


@pytest.mark.parametrize("term", ["pd.qcut(age, 4)", "pd.cut(age, 3)", "cut(age, 3)"])
def test_the_outer_groups_hold_what_is_beyond_the_cohort(wilms, term):
    fitted, ends = logistic(term, wilms), wilms["age"].agg(["min", "max"]).to_numpy()
    assert_allclose(*(fitted.predict(pd.DataFrame({"age": ends + more})) for more in (0, [-5, 5])))


@pytest.mark.parametrize("name", ["Cox", "conditional", "sieve Cox", "imputed Cox"])
def test_a_fit_with_group_means_is_evaluated_on_its_own_frame(name):
    data = cohort().assign(own=cohort()["age"] - cohort().groupby("sex")["age"].transform("mean"))
    options = {"cv": 3, "rng": 1} if name == "Cox" else {}
    tables = (
        tp.evaluate(fit(name, f"x + {term}", data), times=1, **options).to_frame()
        for term in ("I(age - age.groupby(sex).transform('mean'))", "own")
    )
    assert_allclose(*tables, rtol=1e-5)


@pytest.mark.parametrize("term", ["as.numeric(dose)", "I(grade >= 'medium')", "I(grade.cat.codes)"])
def test_new_rows_take_the_fitted_categories_however_they_are_stored(wilms, term):
    grades = pd.Categorical.from_codes(
        wilms["stage"].clip(upper=3) - 1, ["low", "medium", "high"], True
    )
    data = wilms.assign(dose=pd.Categorical(10 * wilms["stage"]), grade=grades)
    fitted, rows = logistic(term, data), data[data["stage"] == 4].head(3)
    plain = rows.astype({"dose": int, "grade": str})
    for new in (rows, plain, plain.astype({"dose": "category", "grade": "category"})):
        assert_allclose(fitted.predict(new), fitted.predict()[rows.index])


def capped(values):
    values[values > 5] = 5
    return values


def test_a_function_that_writes_into_its_argument_changes_nothing_else(wilms):
    data = wilms.copy()
    fitted = logistic("capped(age) + I(age**2)", data)
    assert_allclose(fitted.params, logistic("pmin(age, 5) + I(age**2)", wilms).params)
    fitted.predict(data)
    pd.testing.assert_frame_equal(data, wilms)


def test_a_constant_that_is_edited_later_changes_no_prediction(wilms):
    scores = {1: 0, 2: 1, 3: 1, 4: 3}
    fitted = tp.CoxPH.from_formula("Surv(time, event) ~ stage.map(scores)", wilms).fit()
    scores[4] = 50
    assert_allclose(fitted.predict(wilms), fitted.predict())
