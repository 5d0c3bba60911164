"""Nothing that users do to their own objects afterwards changes a model or a fit."""

import gc
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import twophase as tp
from tests.contract.case import cohort
from tests.contract.cases.cox import case_cohort
from tests.contract.cases.marginalized import visits
from tests.contract.cases.nested import matched_sets
from tests.contract.test_contract import CASES

SURVIVAL = "Surv(time, event) ~ x + z"


def overwrite(*values):
    """Reverse frames, Series and arrays in place, and empty lists."""
    for value in values:
        if isinstance(value, pd.DataFrame):
            for name in value.columns:
                value.loc[:, name] = value[name].to_numpy()[::-1].copy()
        elif isinstance(value, pd.Series):
            value.iloc[:] = value.to_numpy()[::-1].copy()
        elif isinstance(value, np.ndarray):
            value[:] = value[::-1].copy()
        elif isinstance(value, list):
            value.clear()


def assert_untouched(result, *values):
    """Everything that a result computes comes from the state that it saves."""
    before = pickle.dumps(result)
    overwrite(*values)
    assert pickle.dumps(result) == before


@pytest.mark.parametrize("name", CASES)
def test_edits_to_the_frame(name):
    case = CASES[name]
    data = case.data().assign(w=lambda frame: np.cos(frame["id"]) / 10)
    assert_untouched(case.fit("x + z + C(group) + offset(w)", data, case.design(data)), data)


@pytest.mark.parametrize("name", CASES)
def test_edits_to_the_index(name):
    case = CASES[name]
    data = case.data()
    labels = np.arange(len(data)) * 2
    data.index = pd.Index(labels, copy=False)
    assert_untouched(case.fit("x + z", data, case.design(data)), labels)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kind", [pd.Series, np.array])
def test_edits_to_a_subset(name, kind):
    case = CASES[name]
    data = case.data()
    subset = kind(data["group"] != "c")
    options = case.options | {"subset": subset}
    model = case.model.from_formula(f"{case.response} ~ x + z", data, case.design(data), **options)
    assert_untouched(model, subset)


@pytest.mark.parametrize("name", CASES)
def test_edits_to_what_a_fit_returns(name):
    fit = CASES[name].fit("x + z")

    def outputs():
        tables = [fit.params, fit.bse, fit.tvalues, fit.pvalues, fit.cov_params(), fit.conf_int()]
        tables += [fit.df, fit.summary_frame(), fit.predict()]
        return [*tables, fit.estimates if name.startswith("imputed") else fit.influence]

    before = [table.copy() for table in outputs()]
    for table in outputs():
        table.iloc[:] = 0.0
    for table, expected in zip(outputs(), before, strict=True):
        assert table.equals(expected)


def of_arrays(name, convert):
    data = {"conditional": matched_sets, "marginalized": visits}.get(name, cohort)()
    data["w"] = data["z"] ** 2 / 10
    if name.startswith("sieve"):
        data["x"] = data["x"].where(data.index % 2 == 0)
    model, columns = {
        "cox": (tp.CoxPH, {"endog": "time", "status": "event", "strata": "group"}),
        "glm": (tp.GLM, {"endog": "y"}),
        "conditional": (
            tp.ConditionalLogit,
            {"endog": "case", "groups": "set", "time": "set_time", "at_risk": "at_risk"},
        ),
        "sieve-cox": (tp.SieveCoxPH, {"endog": "time", "status": "event", "sieve": "group"}),
        "sieve-glm": (tp.SieveGLM, {"endog": "y"}),
        "marginalized": (tp.MarginalizedTransition, {"endog": "y", "visit": "visit"}),
    }[name]
    columns |= {"exog": ["x", "z"], "offset": "w"}
    given = {role: convert(data[column]) for role, column in columns.items()}
    fixed = {"expensive": 0} if name.startswith("sieve") else {}
    if name == "marginalized":
        fixed["id"] = data["id"]
    return model(**given, **fixed), given


@pytest.mark.parametrize(
    "name", ["cox", "glm", "conditional", "sieve-cox", "sieve-glm", "marginalized"]
)
@pytest.mark.parametrize(
    "convert", [np.array, lambda values: values.copy()], ids=["numpy", "pandas"]
)
def test_edits_to_arrays(name, convert):
    model, given = of_arrays(name, convert)
    assert_untouched(model, *given.values())


def test_edits_to_other_arguments():
    data, sets = cohort(), matched_sets()
    start = np.array([0.4, 0.3])
    assert_untouched(tp.CoxPH.from_formula(SURVIVAL, data).fit(start_params=start), start)
    groups, time = ["set"], sets["set_time"].copy()
    model = tp.ConditionalLogit.from_formula(
        "case ~ x", sets, groups=groups, time=time, at_risk="at_risk"
    )
    assert_untouched(model, groups, time)
    expensive, auxiliary = ["x"], data["y"].copy()
    model = tp.SieveCoxPH.from_formula(
        SURVIVAL, data, case_cohort(data), expensive=expensive, auxiliary=auxiliary
    )
    assert_untouched(model, expensive, auxiliary)


def test_edits_after_a_curve():
    data = cohort().assign(entry=lambda frame: frame["time"] / 9 - 1e-3).query("entry > 0").copy()
    data["other"] = (data["event"] == 0) & (data["z"] > 1)
    curves = tp.cumulative_incidence(data, "time", "event", "other", entry="entry", by="group")
    assert_untouched(curves, data)


def test_later_analyses_read_the_data_as_it_was():
    data = cohort()
    fit = tp.GLM.from_formula("event ~ x + z", data, case_cohort(data), family="binomial").fit()

    def analyses():
        return [
            fit.get_margeff().summary_frame(),
            tp.rake(fit, "x ~ y").summary_frame(),
            tp.evaluate(fit).to_frame(),
            fit.model.rebuild().fit().summary_frame(),
        ]

    before = analyses()
    data["z"] *= 12
    overwrite(data)
    for table, expected in zip(analyses(), before, strict=True):
        assert_frame_equal(table, expected)


def wide_cohort():
    markers = pd.DataFrame(np.random.default_rng(1).normal(size=(700, 2000))).add_prefix("m")
    return pd.concat([cohort().astype({"group": "category"}), markers], axis=1)


def test_fits_of_a_wide_frame_share_one_copy():
    data = wide_cohort()
    tracemalloc.start()
    fits = [tp.GLM.from_formula(f"y ~ m{number}", data).fit() for number in range(10)]
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(fits) == 10
    assert held < 2 * data.memory_usage().sum()


def test_a_fit_of_an_edited_wide_frame_holds_the_edits():
    data = wide_cohort()
    fits = [tp.GLM.from_formula("y ~ x + group", data).fit()]
    data["x"] *= 12
    fits.append(tp.GLM.from_formula("y ~ x + group", data).fit())
    data["group"] = data["group"].cat.reorder_categories(["c", "b", "a"])
    fits.append(tp.GLM.from_formula("y ~ x + group", data).fit())
    for fit in fits:
        assert_allclose(fit.model.rebuild().fit().params, fit.params)
