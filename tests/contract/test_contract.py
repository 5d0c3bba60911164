"""What every model's results promise, under both of statsmodels' formula engines."""

import copy
import importlib
import io
import pickle
import pickletools
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.base.model import LikelihoodModel, LikelihoodModelResults
from statsmodels.imputation import mice
from statsmodels.iolib import summary, summary2

import twophase as tp

TERMS = "x + C(group) + bs(z, df=4)"
MODULES = sorted(path.stem for path in (Path(__file__).parent / "cases").glob("*.py"))
CASES = {
    case.name: case
    for module in MODULES
    for case in importlib.import_module(f"tests.contract.cases.{module}").CASES
}


@pytest.fixture(params=["patsy", "formulaic"])
def engine(request):
    before = statsmodels.formula.options.formula_engine
    statsmodels.formula.options.formula_engine = request.param
    yield request.param
    statsmodels.formula.options.formula_engine = before


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@cache
def fitted(name, engine):
    return CASES[name].fit(TERMS)


@pytest.fixture
def fit(case, engine):
    return fitted(case.name, engine)


@pytest.fixture
def newdata(case):
    data = case.data().dropna()
    return data[data["z"].abs() < 0.8].head(12)


def test_is_a_statsmodels_result(fit):
    assert isinstance(fit._results, LikelihoodModelResults)
    assert isinstance(fit.model, LikelihoodModel)
    names = list(fit.params.index)
    assert names == fit.model.exog_names
    for labelled in (fit.bse, fit.tvalues, fit.pvalues, fit.conf_int(), fit.cov_params()):
        assert list(labelled.index) == names
        assert np.isfinite(labelled.to_numpy()).all()
    assert_allclose(np.diag(fit.cov_params()), fit.bse**2)
    assert fit.nobs > fit.df_model > 0


def test_intervals_agree_with_p_values(fit):
    alpha = fit.pvalues["C(group)[T.c]"]
    assert np.abs(fit.conf_int(alpha).loc["C(group)[T.c]"]).min() < 1e-8


def test_t_test(fit):
    test = fit.t_test("C(group)[T.b] - C(group)[T.c] = 0")
    pair = ["C(group)[T.b]", "C(group)[T.c]"]
    contrast = np.array([1, -1])
    assert_allclose(test.effect, contrast @ fit.params[pair])
    assert_allclose(test.sd**2, contrast @ fit.cov_params().loc[pair, pair] @ contrast)


def test_wald_tests(fit):
    pair = ["C(group)[T.b]", "C(group)[T.c]"]
    expected = fit.params[pair] @ np.linalg.solve(
        fit.cov_params().loc[pair, pair], fit.params[pair]
    )
    if fit.use_t:  # an F test, with Hotelling's factor
        rows = np.eye(len(fit.params))[fit.params.index.get_indexer(pair)]
        expected *= fit.degrees.hotelling(rows)[1] / 2
    assert_allclose(fit.wald_test("C(group)[T.b] = 0, C(group)[T.c] = 0").statistic, expected)
    table = fit.wald_test_terms().table
    assert_allclose(table.loc["C(group)", "statistic"], expected)
    assert table.loc["bs(z, df=4)", "df_constraint"] == 4
    assert "x" not in fit.wald_test_terms(skip_single=True).table.index


def test_t_test_pairwise(fit):
    frame = fit.t_test_pairwise("C(group)").result_frame
    b, c = fit.params[["C(group)[T.b]", "C(group)[T.c]"]]
    assert list(frame.index) == ["b-a", "c-a", "c-b"]
    assert_allclose(frame["coef"], [b, c, c - b])


def test_summaries(fit):
    assert isinstance(fit.summary(), summary.Summary)
    assert isinstance(fit.summary2(), summary2.Summary)
    assert_allclose(fit.summary2().tables[1]["coef"], fit.params)
    for report in (fit.summary(), fit.summary2()):
        for text in (str(report), report.as_html(), report.as_latex(), report.as_csv()):
            assert f"{fit.params['x']:.4f}" in text
            assert "Variance" in text


def test_labels_stay_text(case):
    data = case.data()
    data["label"] = data["group"].map({"a": "(none)", "b": "<b>50% & $_x$\\", "c": "c"})
    data["=cmd"] = data["z"]
    fit = case.fit("x + `=cmd` + label", data)
    for report in (fit.summary(), fit.summary2()):
        assert "&lt;b&gt;50% &amp; $_x$" in report.as_html()
        assert r"\textless{}b\textgreater{}50\% \& \$\_x\$\textbackslash{}" in report.as_latex()
        assert "\n'=cmd," in report.as_csv()


def test_summary_col_lines_up_with_statsmodels(case, fit):
    plain = smf.ols(f"id ~ {TERMS}", case.data()).fit()
    assert set(plain.params.index) - {"Intercept"} <= set(fit.params.index)
    table = summary2.summary_col([fit, plain], include_r2=False).tables[0]
    assert table.loc["x"].iloc[0] == f"{fit.params['x']:.4f}"
    assert (table.loc["bs(z, df=4)[1]"] != "").all()


def test_predict_uses_the_fitted_knots_and_levels(fit, newdata):
    together = fit.predict(newdata)
    assert together.index.equals(newdata.index)
    assert together.nunique() > 3
    assert_allclose(fit.predict(newdata.iloc[[5]]), together.iloc[[5]])
    assert_allclose(fit.predict(newdata[::-1]), together[::-1])
    with pytest.raises(ValueError, match="'unheard of'"):
        fit.predict(newdata.assign(group="unheard of"))


def test_save_and_load(fit, newdata, tmp_path):
    fit.save(tmp_path / "fit.pickle")
    for loaded in (tp.load_results(tmp_path / "fit.pickle"), copy.deepcopy(fit)):
        pd.testing.assert_frame_equal(loaded.cov_params(), fit.cov_params())
        pd.testing.assert_frame_equal(loaded.wald_test_terms().table, fit.wald_test_terms().table)
        assert_allclose(loaded.predict(newdata), fit.predict(newdata))
        assert str(loaded.summary()) == str(fit.summary())
        if hasattr(fit, "absolute_risk"):
            assert_allclose(loaded.absolute_risk(newdata, 5), fit.absolute_risk(newdata, 5), 1e-6)


def test_a_saved_fit_names_no_module_but_the_package_and_numpy(fit):
    operations = pickletools.genops(pickle.dumps(fit, protocol=2))
    names = {argument for operation, argument, _ in operations if operation.name == "GLOBAL"}
    ours = {name for name in names if not name.startswith(("numpy", "_codecs", "__builtin__"))}
    assert ours == {"twophase restore"}


def test_remove_data(case, fit, newdata):
    whole, small = io.BytesIO(), io.BytesIO()
    fit.save(whole)
    fit.save(small, remove_data=True)
    assert small.tell() < whole.tell() / 3
    for value in case.data()["x"].dropna().sort_values().iloc[40:60]:
        assert np.float64(value).tobytes() not in small.getvalue()
    bare = pickle.loads(small.getvalue())
    assert bare.model.exog is None
    assert fit.model.exog is not None
    assert str(bare.summary()) == str(fit.summary())
    assert_allclose(bare.predict(newdata), fit.predict(newdata))
    assert_allclose(bare.t_test("x").sd, fit.bse["x"])


def test_likelihood_statistics_are_valid_or_refused(case):
    large, small = case.fit("x + z + C(group)"), case.fit("x + z")
    if case.is_likelihood:
        statistic, pvalue, degrees = large.compare_lr_test(small)
        assert_allclose(pvalue, stats.chi2.sf(statistic, 2))
        assert degrees == 2
        if case.llf_is_comparable:
            assert_allclose(statistic, 2 * (large.llf - small.llf))
            assert_allclose(small.aic - large.aic, statistic - 4)
        else:
            assert not hasattr(large, "aic")
        with pytest.raises(ValueError, match="nested"):
            small.compare_lr_test(large)
    else:
        for name in ("llf", "aic", "bic"):
            with pytest.raises(ValueError, match="wald_test"):
                getattr(large, name)
        with pytest.raises(ValueError, match="wald_test"):
            large.compare_lr_test(small)


def test_unknown_keywords_are_errors(case):
    formula, data = f"{case.response} ~ x + z", case.data()
    with pytest.raises(TypeError, match="weights"):
        case.model.from_formula(formula, data, case.design(data), weights="z", **case.options)
    model = case.model.from_formula(formula, data, case.design(data), **case.options)
    with pytest.raises(TypeError, match="cov_typ"):
        model.fit(cov_typ="robust")


def test_the_frame_is_not_changed_and_its_order_does_not_matter(case):
    shuffled = case.data().sample(frac=1, random_state=3).reset_index(drop=True)
    before = shuffled.copy()
    fit, clean = case.fit("x + z + C(group)", shuffled), case.fit("x + z + C(group)")
    pd.testing.assert_frame_equal(shuffled, before)
    assert_allclose(fit.params, clean.params, rtol=1e-5, atol=1e-7)
    assert_allclose(fit.bse, clean.bse, rtol=1e-5)


def test_the_scale_of_a_covariate_does_not_matter(case):
    data = case.data()
    moved = case.fit("x + z", data.assign(x=data["x"] * 1e-6, z=2000 + data["z"] * 1e6))
    clean = case.fit("x + z")
    assert_allclose(moved.tvalues[["x", "z"]], clean.tvalues[["x", "z"]], rtol=1e-4)
    joint = [fit.wald_test("x = 0, z = 0").statistic for fit in (moved, clean)]
    assert_allclose(*joint, rtol=1e-4)


def test_forest_plot(fit, axes):
    labels = [label.get_text() for label in fit.plot(axes).get_yticklabels()]
    assert "C(group)[T.b]" in labels
    assert "Intercept" not in labels


@pytest.mark.filterwarnings("ignore:::statsmodels")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.works_in_mice])
def test_inside_mice(name, engine):
    case = CASES[name]
    data = case.data().select_dtypes("number")
    complete = case.fit("x + z", data)
    data.loc[::5, "x"] = np.nan
    imputer = mice.MICEData(data, rng=np.random.default_rng(1))
    formula = f"{case.response} ~ x + z"
    pooled = mice.MICE(formula, case.model, imputer, n_skip=0, init_kwds=case.options).fit(2, 4)
    assert pooled.exog_names == list(complete.params.index)
    assert (np.abs(pooled.params - complete.params) < 2 * complete.bse).all()
    assert "FMI" in str(pooled.summary())
