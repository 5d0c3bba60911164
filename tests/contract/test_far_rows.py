"""A few far values are named by every model, and honest data is left in peace."""

import warnings

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import twophase as tp
from tests.contract.case import cohort
from tests.contract.test_contract import CASES
from twophase._numerics.leverage import find_far_rows


def measured_ids(case, count):
    """Some subjects who are in the fit, and in a matched set if it has those."""
    data = case.data()
    design = case.design(data)
    ids = data["id"] if design is None else data.loc[design.sampled.astype(bool), "id"]
    return np.random.default_rng(4).choice(ids.unique(), count, replace=False)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("code", "count"), [(9, 5), (999, 1)])
def test_every_model_names_the_rows(name, code, count):
    case = CASES[name]
    data, ids = case.data(), measured_ids(case, count)
    if code == 9:
        data["x"] = (data["x"] > 0.3).astype(float)
    wrong = data["id"].isin(ids)
    data.loc[wrong, "x"] = code
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = case.fit("x + z", data)
    (message,) = (str(each.message) for each in caught if each.category is tp.InfluenceWarning)
    assert f"'x' is {code} in {wrong.sum()} row" in message
    assert f"(index {data.index[wrong][0]}" in message
    assert "'z'" not in message
    assert message in fit.notes
    assert "A few rows can decide" in str(fit.summary())


def test_the_fit_is_of_the_data_given():
    data = cohort()
    data.loc[[3, 40], "x"] = 999
    with pytest.warns(tp.InfluenceWarning, match=r"index 3, 40; id 7000003, 7000040") as caught:
        fit = tp.GLM.from_formula("y ~ x * z", data, id="id").fit()
    assert "100% of the information on 'x', 'x:z'" in str(caught[0].message)
    assert_allclose(fit.params, smf.ols("y ~ x * z", data).fit().params)
    with pytest.warns(tp.InfluenceWarning, match="'x1' is 999 in 2 rows"):
        tp.CoxPH(*(data[name].to_numpy() for name in ("time", "x", "event"))).fit()


def test_five_codes_in_the_wilms_study():
    data = tp.datasets.wilms()
    design = tp.CaseCohort(data, "event", "subcohort", strata="local_unfavorable", id="id")
    data.loc[data.index[design.sampled][:5], "unfavorable"] = 9
    message = "'unfavorable' is 9 in 5 rows .* against 0 to 1 elsewhere"
    for sampling in (None, design):
        model = tp.CoxPH.from_formula("Surv(time, event) ~ unfavorable + age", data, sampling)
        with pytest.warns(tp.InfluenceWarning, match=message):
            fit = model.fit()
    with pytest.warns(tp.InfluenceWarning, match=message):
        tp.rake(fit, "unfavorable ~ local_unfavorable")


def test_a_code_in_a_continuous_outcome():
    data = cohort()
    data.loc[3, "y"] = -99
    with pytest.warns(tp.InfluenceWarning, match="'y' is -99 in 1 row .* outcome's variation"):
        fit = tp.GLM.from_formula("y ~ x", data).fit()
    assert fit.llr > 0  # which fits the null model, and does not warn again


def test_a_small_share_of_the_spread_counts_when_its_relative_risk_is_large():
    x = np.r_[9.0, np.arange(20_000) % 4 == 0][:, None]
    subjects = np.arange(len(x))
    assert find_far_rows(x, subjects, np.zeros(1)) == []
    assert find_far_rows(x, subjects, np.ones(1))[0].rows.tolist() == [0]


def basis(formula, x):
    return np.asarray(patsy.dmatrix(f"0 + {formula}", {"x": x}))


HONEST = {
    "normal": lambda rng, n: rng.normal(size=n),
    "log-normal": lambda rng, n: rng.lognormal(0, 1, n),
    "log-normal, sigma 2": lambda rng, n: rng.lognormal(0, 2, n),
    "square of a log-normal": lambda rng, n: rng.lognormal(0, 1, n) ** 2,
    "rounded log-normal": lambda rng, n: rng.lognormal(0, 1, n).round(),
    "log-normal by area": lambda rng, n: rng.lognormal(0, 1, n // 10).repeat(10),
    "t on 3 degrees": lambda rng, n: rng.standard_t(3, n),
    "rare exposure": lambda rng, n: (np.arange(n) < rng.integers(1, 12)) * 1.0,
    "rare allele": lambda rng, n: rng.binomial(2, 0.03, n) * 1.0,
    "sparse counts": lambda rng, n: rng.negative_binomial(0.2, 0.5, n) * 1.0,
    "dose of the few exposed": lambda rng, n: rng.lognormal(0, 1, n) * (rng.random(n) < 0.05),
    "product of normals": lambda rng, n: rng.normal(size=n) * rng.normal(size=n),
    "spline of a normal": lambda rng, n: basis("bs(x, df=5)", rng.normal(size=n)),
    "spline of a log-normal": lambda rng, n: basis("bs(x, df=5)", rng.lognormal(0, 1, n)),
    "natural spline of a log-normal": lambda rng, n: basis("cr(x, df=4)", rng.lognormal(0, 1, n)),
}


def alarm_rate(draw, size, repeats, rng):
    """How often a term is flagged, where each of its columns has a log ratio of 0.5 per SD."""
    alarms = 0
    for _ in range(repeats):
        x = draw(rng, size).reshape(size, -1)
        alarms += bool(find_far_rows(x, np.arange(size), 0.5 / (x.std(axis=0) + 1e-9)))
    return alarms / repeats


def alarm_rates(sizes, repeats, rng):
    rates = {
        n: [alarm_rate(draw, size, repeats, rng) for size in sizes] for n, draw in HONEST.items()
    }
    return pd.DataFrame(rates, sizes).T


def test_honest_columns_are_quiet():
    assert alarm_rates((30, 200, 1000), 40, np.random.default_rng(1)).mean(axis=None) < 0.005


def test_few_means_few_of_the_measured():
    x = np.full((20_000, 1), np.nan)
    x[:1000, 0] = np.repeat([0, 1, 9], [600, 300, 100])
    assert find_far_rows(x, np.arange(len(x)), np.zeros(1)) == []


def test_the_visits_of_a_subject_count_once():
    rng = np.random.default_rng(1)
    subjects = np.arange(600).repeat(8)
    columns = rng.negative_binomial(0.2, 0.5, (600, 300))[subjects] * 1.0
    assert find_far_rows(columns, subjects, np.zeros(300)) == []


@pytest.mark.slow
def test_false_alarms():
    table = alarm_rates((30, 100, 1000, 5000), 2000, np.random.default_rng(2))
    print(table)
    assert table.drop(columns=30).max(axis=None) < 0.01
    assert table[30].mean() < 0.01
