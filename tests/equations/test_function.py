"""An estimator from one function."""

import doctest
import io
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import twophase as tp
from tests.contract.case import cohort
from tests.matrix.cells import DESIGNS, make_study

DATA = cohort().assign(proxy=lambda d: d["x"] + np.sin(d["id"]), name="Patient")
DESIGN = tp.CaseCohort.draw(DATA, "event", size=200, id="id", rng=1)
STUDY = DATA.assign(x=DATA["x"].where(DESIGN.sampled))
START = {"a": 0.0, "b": 0.0, "c": 0.0}


def logistic(params, rows):
    x = np.column_stack([np.ones(len(rows)), rows["x"], rows["z"]])
    return x * (rows["event"].to_numpy() - expit(x @ params))[:, None]


def mean(params, rows):
    return rows["x"] - params["mean"]


def fit_of(function, start, data=STUDY, design=DESIGN, **options):
    return tp.EstimatingEquation(function, data, design, start=start, **options).fit()


def glm(data=STUDY, design=DESIGN, **options):
    options |= {"family": "binomial", "estimator": "ipw"}
    return tp.GLM.from_formula("event ~ x + z", data, design, **options)


@pytest.mark.filterwarnings("ignore::twophase.WeightWarning")
@pytest.mark.parametrize("name", DESIGNS)
def test_the_logistic_score_gives_the_logistic_fit_under_every_design(name):
    whole = make_study(600, np.random.default_rng(1))
    design = DESIGNS[name](whole, np.random.default_rng(2))
    data = whole.under(design).data
    if not design.has_weights:
        with pytest.raises(ValueError, match="chance of selection"):
            fit_of(logistic, START, data, design)
        return
    own, built_in = fit_of(logistic, START, data, design), glm(data, design).fit()
    assert_allclose(own.params, built_in.params, rtol=1e-8)
    assert_allclose(own.cov_params(), built_in.cov_params(), rtol=1e-6)


@pytest.mark.parametrize("options", [{"cov_type": "robust"}, {"cov_type": "bootstrap", "rng": 1}])
@pytest.mark.parametrize("design", [None, DESIGN])
def test_so_do_the_other_variances(design, options):
    options = options | {"replicates": 20} if "rng" in options else options
    own = tp.EstimatingEquation(logistic, DATA, design, start=START).fit(**options)
    assert_allclose(own.bse, glm(DATA, design).fit(**options).bse, rtol=1e-6)


def test_a_subset_and_several_rows():
    subset = STUDY["z"] > 0
    assert_allclose(fit_of(logistic, START, subset=subset).bse, glm(subset=subset).fit().bse, 1e-6)
    families = DATA.assign(family=np.arange(700) // 4)
    own = fit_of(logistic, START, families, None, id="family")
    assert_allclose(own.bse, glm(families, None, id="family").fit().bse, 1e-6)


def test_a_ratio_of_means_has_the_delta_methods_error():
    def ratio(params, rows):
        events, time, rate = params
        return [rows["event"] - events, rows["time"] - time, rate - events / time]

    fit, weights = fit_of(ratio, {"events": 0, "time": 1, "rate": 0}), DESIGN.weights
    rate = weights @ DATA["event"] / (weights @ DATA["time"])
    influence = (DATA["event"] - rate * DATA["time"]) / (weights @ DATA["time"])
    assert fit.params["rate"] == pytest.approx(rate, rel=1e-10)
    assert fit.bse["rate"] ** 2 == pytest.approx(DESIGN.covariance(influence)[0, 0], rel=1e-7)


def test_equations_that_are_no_gradient():
    def instrumented(params, rows):
        residual = rows["y"] - params[0] - params[1] * rows["x"]
        return pd.concat([residual, residual * rows["proxy"]], axis=1)

    fit = fit_of(instrumented, {"a": 0, "b": 0}, DATA, None)
    x, z = (np.column_stack([np.ones(700), DATA[name]]) for name in ("x", "proxy"))
    bread = np.linalg.inv(z.T @ x)
    estimates = bread @ z.T @ DATA["y"]
    influence = (z * (DATA["y"].to_numpy() - x @ estimates)[:, None]) @ bread.T
    assert_allclose(fit.params, estimates)
    assert_allclose(fit.cov_params(), influence.T @ influence, rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_units_do_not_matter(unit):
    moved = fit_of(logistic, START, STUDY.assign(x=STUDY["x"] * unit, z=STUDY["z"] + 100))
    assert_allclose(moved.tvalues[1:], fit_of(logistic, START).tvalues[1:], rtol=1e-5)
    scaled = fit_of(mean, {"mean": 0}, STUDY.assign(x=STUDY["x"] * unit))
    assert_allclose(scaled.tvalues, fit_of(mean, {"mean": 0}).tvalues, rtol=1e-7)


def test_data_as_it_is_typed():
    typed = STUDY.astype({"x": object, "event": "int8"}).fillna({"x": "not done"})
    typed["lists"] = [[1]] * len(typed)
    typed["arrow"] = typed["lists"].astype(pd.ArrowDtype(pa.list_(pa.int64())))
    assert_allclose(fit_of(logistic, START, typed).bse, fit_of(logistic, START).bse)


@pytest.mark.parametrize("marker", ["x", "high"])
def test_raking_a_mean_gains_from_its_prediction(marker):
    data = STUDY.assign(high=(STUDY["x"] > 0).astype(float).where(DESIGN.sampled))
    fit = fit_of(lambda params, rows: rows[marker] - params["mean"], {"mean": 0}, data)
    raked = tp.rake(fit, f"{marker} ~ proxy + z")
    assert raked.bse["mean"] < fit.bse["mean"]
    rows = DESIGN.sampled
    expected = np.average(data[marker][rows], weights=raked.design.weights[rows])
    assert raked.params["mean"] == pytest.approx(expected)


def test_raking_gives_what_it_gives_the_built_in_model():
    own, built_in = (tp.rake(f, "x ~ proxy + z") for f in (fit_of(logistic, START), glm().fit()))
    assert_allclose(own.params, built_in.params, rtol=1e-5)
    assert_allclose(own.bse, built_in.bse, rtol=1e-5)


def test_a_gap_is_seen_even_where_the_function_hides_it():
    def share(params, rows):
        return (rows["x"] > 0) - params["share"]

    failed = STUDY.assign(x=STUDY["x"].mask(STUDY.index == DESIGN.sample[0]))
    with pytest.raises(ValueError, match=r"missing for 1 sampled subject.*'x'"):
        fit_of(share, {"share": 0.5}, failed)
    with pytest.warns(tp.MissingDataWarning, match="'x'"):
        assert fit_of(share, {"share": 0.5}, STUDY, None).nobs == DESIGN.sample_size


def median(params, rows):
    return (rows["x"] < params["m"]) - 0.5


def above_the_mean(params, rows):
    return [rows["x"] - params["m"], (rows["x"] > params["m"]) - params["share"]]


@pytest.mark.parametrize(
    ("function", "start", "message"),
    [
        (median, {"m": 0}, "do not determine 'm'"),
        (above_the_mean, {"m": 0, "share": 0}, "far from linear"),
        (lambda p, r: [r["x"] - p[0] - p[1]] * 2, {"a": 0, "b": 0}, "do not determine 'a', 'b'"),
        (lambda p, r: (r["x"] - r["x"].mean()) ** 2 - p[0], {"v": 1}, "other subjects' rows"),
        (lambda p, r: (r["x"] - p[0]).sum(), {"m": 0}, "not their sum"),
        (lambda p, r: (r["x"] - p[0]).sort_values(), {"m": 0}, "their order"),
        (lambda p, r: r["x"] / p[0] - 1, {"m": 0}, "not finite at the starting"),
        (lambda p, r: np.ones(len(r)) - p[0], {"m": 0}, "from the columns of rows"),
    ],
)
def test_what_would_give_a_wrong_error_is_refused(function, start, message):
    with pytest.raises(ValueError, match=message):
        fit_of(function, start)


@pytest.mark.parametrize("summary", ["mean", "median"])
@pytest.mark.parametrize("seed", range(10))
def test_an_unweighted_summary_is_refused_though_the_start_hides_it(seed, summary):
    def standardized(params, rows):
        high = rows["z"] > 0
        risks = expit(params["a"] + params["b"] * high)
        residual = rows["event"] - risks
        pooled = risks.mean() if summary == "mean" else risks * (rows["x"] > rows["x"].median())
        return [residual, residual * high, pooled - params["c"]]

    with pytest.raises(ValueError, match="other subjects' rows"):
        fit_of(standardized, START, DATA, tp.CaseControl.draw(DATA, "event", rng=seed))


def test_a_function_whose_variables_have_changed_is_not_used_again():
    cut = 0.0
    fit = fit_of(lambda params, rows: (rows["z"] > cut) * (rows["x"] - params["m"]), {"m": 0})
    summary, cut = str(fit.summary()), 1.0
    for again in (fit.model.fit, fit.model.rebuild, lambda: tp.rake(fit, "x ~ proxy")):
        with pytest.raises(ValueError, match="is not what this fit used"):
            again()
    assert str(fit.summary()) == summary
    with pytest.raises(ValueError, match="no predictions"):
        fit.predict(STUDY)


@pytest.mark.parametrize("flip", [False, True])
def test_separation_gives_no_standard_error(flip):
    data = DATA.assign(x=((DATA["event"] == 1) & (DATA["z"] > 1)) ^ flip).astype({"x": float})
    with pytest.raises((ValueError, tp.ConvergenceWarning), match=r"infinite|did not converge"):
        fit_of(logistic, START, data)


def test_an_unfinished_fit_withholds_its_errors():
    with pytest.warns(tp.ConvergenceWarning):
        fit = tp.EstimatingEquation(logistic, STUDY, DESIGN, start=START).fit(maxiter=1)
    assert fit.bse.isna().all()
    assert "did not converge" in str(fit.summary())


def test_a_saved_fit_holds_its_columns_and_asks_for_its_function():
    fit, stream = fit_of(lambda params, rows: rows.x - params["mean"], {"mean": 0}), io.BytesIO()
    fit.save(stream)
    assert b"Patient" not in stream.getvalue()
    again = pickle.loads(stream.getvalue())
    assert list(again.model.frame) == ["id", "x"]
    assert str(again.summary()) == str(fit.summary())
    with pytest.raises(ValueError, match="needs your own 'function'"):
        tp.rake(again, "x ~ 1")
    function = median
    with pytest.raises(ValueError, match="is not what this fit used"):
        tp.rake(again, "x ~ 1")
    function = mean  # noqa: F841 (the fit finds it here)
    assert_allclose(tp.rake(again, "x ~ proxy", data=STUDY).bse, tp.rake(fit, "x ~ proxy").bse)


def test_it_is_a_statsmodels_result(axes):
    fit = fit_of(logistic, START)
    assert fit.wald_test("b = 0, c = 0").pvalue < 0.01
    assert_allclose(fit.model.score(fit.params), 0, atol=1e-8)
    assert_allclose(fit.model.hessian(fit.params), glm().hessian(fit.params.to_numpy()), 1e-7)
    assert len(fit.plot(axes).get_yticklabels()) == 3
    assert not hasattr(fit, "aic")


@pytest.mark.parametrize("cls", [tp.EstimatingEquation, tp.RegressionModel])
def test_the_docstrings_example(cls):
    [test] = doctest.DocTestFinder(recurse=False).find(cls, globs={"tp": tp, "np": np})
    assert doctest.DocTestRunner().run(test).failed == 0
