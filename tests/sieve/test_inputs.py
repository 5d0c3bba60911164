"""Data as users bring it to a sieve fit."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.sieve import cohorts

FORMULAS = {"cox": "Surv(time, event) ~ x + z1 + C(site)", "logistic": "event ~ x + z1 + C(site)"}
both = pytest.mark.parametrize("kind", FORMULAS)


def clean():
    data = cohorts.cohort(5, 1, size=400)
    data["event"] = 1 * (data["y"] > 1.8)
    data["time"] = np.random.default_rng(1).integers(0, 12, 400) * 1.0  # ties, and events at 0
    data["site"] = np.resize(["north", "south"], 400)
    data["sampled"] = (data["event"] == 1) | (data["id"] % 3 == 0)
    return data.assign(x=data["x"].round(1), sub=data["id"] % 3 == 0)


def design(data=None):
    return tp.CaseCohort(clean() if data is None else data, "event", "sub", id="id")


def model(kind, data, design=None, formula=None, **options):
    options = {"expensive": "x"} | options
    if kind == "cox":
        return tp.SieveCoxPH.from_formula(formula or FORMULAS[kind], data, design, **options)
    return tp.SieveGLM.from_formula(
        formula or FORMULAS[kind], data, design, family="binomial", **options
    )


@cache
def expected(kind):
    return model(kind, clean(), design()).fit()


SAME = {
    "shuffled": lambda d: d.sample(frac=1, random_state=1).reset_index(drop=True),
    "date index": lambda d: d.set_axis(pd.date_range("2020", periods=len(d))),
    "multi-level index": lambda d: d.set_index(["site", "id"]),
    "yes and no": lambda d: d.assign(event=d["event"].map({1: " YES", 0: "no "})),
    "nullable": lambda d: d.assign(x=d["x"].where(d["sampled"])).convert_dtypes(),
    "arrow": lambda d: d.assign(x=d["x"].where(d["sampled"])).convert_dtypes(
        dtype_backend="pyarrow"
    ),
    "rounding": lambda d: d.assign(time=d["time"] * (1 + 1e-12 * (d["id"] % 5))),
    "days": lambda d: d.assign(time=d["time"] * 365.25),
    "unused level": lambda d: d.assign(site=pd.Categorical(d["site"], ["north", "west", "south"])),
    "empty rows": lambda d: d.drop(columns=["sampled", "sub"]).reindex(range(len(d) + 3)),
    "empty outside": lambda d: d.assign(x=d["x"].where(d["sampled"])),
    "wrong outside": lambda d: d.assign(x=d["x"].astype(object).where(d["sampled"], "not done")),
    "merged": lambda d: d.drop(columns="x").merge(d.loc[d["sampled"], ["id", "x"]], how="left"),
}


@both
@pytest.mark.parametrize("change", SAME)
def test_same_result(kind, change):
    fit = model(kind, SAME[change](clean()), design()).fit()
    assert_allclose(fit.params, expected(kind).params, atol=1e-6)
    assert_allclose(fit.bse, expected(kind).bse, rtol=1e-5)


@both
@pytest.mark.parametrize("format", ["csv", "excel", "stata", "parquet"])
def test_frames_read_from_files(kind, format, tmp_path):
    data = clean().drop(columns="case").assign(x=lambda d: d["x"].where(d["sampled"]))
    path = tmp_path / ("cohort.xlsx" if format == "excel" else "cohort")
    getattr(data, f"to_{format}")(path)
    fit = model(kind, getattr(pd, f"read_{format}")(path), design()).fit()
    assert_allclose(fit.params, expected(kind).params, atol=1e-6)


@both
def test_names_scales_and_arrays(kind):
    data = clean().rename(columns={"x": "é marker"})
    data = data.assign(**{"é marker": 2000 + data["é marker"], "z1": data["z1"] * 1e-6})
    formula = FORMULAS[kind].replace("x +", "`é marker` +")
    fit = model(kind, data, design(), formula, expensive="é marker").fit()
    assert_allclose(fit.tvalues.iloc[-3:], expected(kind).tvalues.iloc[-3:], rtol=1e-4)

    data, exog = clean(), np.nan_to_num(expected(kind).model.exog)
    position = expected(kind).model.param_names.index("x")
    if kind == "cox":
        arrays = tp.SieveCoxPH(
            data["time"].to_numpy(),
            exog,
            data["event"].to_numpy(),
            expensive=position,
            design=design(),
        )
    else:
        shuffled = pd.DataFrame(exog)[::-1]
        arrays = tp.SieveGLM(
            data["event"], shuffled, "binomial", expensive=position, design=design()
        )
    assert_allclose(arrays.fit().params, expected(kind).params, atol=1e-6)


def test_a_year_in_an_interaction():
    formula = "Surv(time, event) ~ x * z1"
    fits = [
        model("cox", clean().assign(z1=lambda d, s=s: d["z1"] + s), design(), formula).fit()
        for s in (0, 2000)
    ]
    assert fits[1].tvalues["x:z1"] == pytest.approx(fits[0].tvalues["x:z1"], rel=1e-4)


@both
def test_a_failed_assay_counts_as_unmeasured(kind):
    data = clean()
    data["x"] = data["x"].where(data["sampled"] & (data["id"] % 10 != 0))
    fit = model(kind, data, design()).fit()
    assert_allclose(fit.params, model(kind, data).fit().params)
    assert any("Counted as unmeasured" in note for note in fit.notes)
    with pytest.raises(ValueError, match="adjust_for_nonresponse"):
        fit.compare_with_weighted()
    adjusted = design().adjust_for_nonresponse(data, observed=data["x"].notna())
    assert np.isfinite(fit.compare_with_weighted(adjusted)).all(axis=None)
    assert_allclose(model(kind, data, adjusted).fit().params, fit.params)


ERRORS = {
    "event == 2": lambda d: d.assign(event=d["event"] + 1),
    "'<0.5'": lambda d: d.assign(x=d["x"].astype(str).where(d["id"] != 0, "<0.5")),
    "whole cohort": lambda d: d[d["sampled"]],
    "several rows": lambda d: pd.concat([d, d.head(2)], ignore_index=True),
    "does not know": lambda d: d.assign(id=d["id"] + 1),
    "not what the design was made from": lambda d: d.assign(event=1 - d["event"]),
    "'z1' for 1 subject": lambda d: d.assign(z1=d["z1"].where(d["id"] != 4)),
    "collinear": lambda d: d.assign(z1=2.0 * (d["site"] == "south")),
    "'x' is constant": lambda d: d.assign(x=1.0),
    "known for 0 sampled": lambda d: d.assign(x=np.nan),
    "infinite": lambda d: d.assign(x=d["x"].where(d["id"] != 0, np.inf)),
}


@both
@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_the_cause(kind, message):
    with pytest.raises(ValueError, match=message):
        model(kind, ERRORS[message](clean()), design()).fit()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expensive": "y"}, "not a covariate"),
        ({"expensive": "xx"}, "no column 'xx'"),
        ({"formula": "Surv(time, event) ~ I(x / z1)"}, "mixes an expensive"),
        ({"formula": "Surv(time, event) ~ z1 + offset(x)"}, "cannot use an expensive"),
        ({"formula": "Surv(time, time, event) ~ x"}, "is not before"),
        ({"formula": "Surv(time - 1, event) ~ x"}, "negative"),
        ({"formula": "Surv(time, event) ~ x + site + strata(site)"}, "within strata"),
        ({"formula": "Surv(time, event) ~ x + bs(z1, df=20)"}, "independent="),
        ({"formula": "Surv(time, event) ~ x + C(id)"}, "limit"),
        ({"sieve": "z1"}, "neither categories nor B-splines"),
        ({"sieve": "C(event)"}, "never given the outcome"),
        ({"sieve": "C(id) + bs(z1, df=5)"}, "limit"),
        ({"sieve": "C(site)", "independent": "z1"}, "default sieve"),
        ({"auxiliary": "x"}, "cannot condition on 'x'"),
        ({"independent": "y"}, "independent lists 'y'"),
    ],
)
def test_errors_in_the_request(options, message):
    with pytest.raises(ValueError, match=message):
        model("cox", clean(), design(), **options)


def test_other_refusals():
    data = clean()
    with pytest.raises(TypeError, match="Subtract a start date"):
        model("cox", data.assign(time=pd.Timestamp("2020-01-01")), design())
    sample = data[data["sampled"]]
    with pytest.raises(ValueError, match="whole cohort"):
        model("cox", sample, tp.CaseCohort(sample, "event", "sub", cohort_size=400))
    only_sample = {name: data[name].where(data["sampled"]) for name in ("x", "z1")}
    with pytest.raises(ValueError, match="whole cohort"):
        model("cox", data.assign(**only_sample))
    with pytest.raises(ValueError, match="profile information"):
        model("cox", data, design()).fit(cov_type="robust")
    with pytest.raises(ValueError, match="logistic and linear"):
        tp.SieveGLM.from_formula("event ~ x", data, expensive="x", family="poisson")
    with pytest.raises(ValueError, match="family='binomial'"):
        tp.SieveGLM.from_formula("event ~ x", data, expensive="x").fit()
    extremes = tp.ResidualExtremes.draw(data, "y", 150, rng=1)
    with pytest.raises(ValueError, match="SieveCoxPH"):
        tp.SieveGLM.from_formula(
            "y ~ x", data, extremes, expensive="x"
        ).fit().compare_with_weighted()


@both
@pytest.mark.parametrize("who", ["measured", "unmeasured", "marker"])
def test_separation_is_named(kind, who):
    data = clean()
    cases = data["event"] == 1
    rare = {"measured": cases & (data["time"] == 0), "unmeasured": ~cases & (data["id"] < 30)}
    data["rare"] = 1.0 * rare.get(who, ~cases & (data["id"] % 5 == 0))
    data["time"] += 1 - data["rare"] * cases
    expensive = ["x", "rare"] if who == "marker" else "x"
    with pytest.warns(tp.SeparationWarning, match="'rare'"):
        fit = model(kind, data, design(), FORMULAS[kind] + " + rare", expensive=expensive).fit()
    assert np.isnan(fit.bse["rare"])
    assert np.isfinite(fit.bse.drop("rare")).all()


@both
def test_warnings_reach_the_summary(kind):
    data = clean()
    with pytest.warns(tp.ConvergenceWarning):
        assert "did not converge" in str(model(kind, data, design()).fit(maxiter=1).summary())
    data = data.assign(x=data["x"].where(data["sampled"]), z1=data["z1"].where(data["id"] > 4))
    with pytest.warns(tp.MissingDataWarning, match="5 rows"):
        assert "Dropped 5 rows" in str(model(kind, data).fit().summary())


def test_extreme_predictions():
    far = pd.DataFrame({"x": np.array([-700, 700]), "z1": 0.0, "site": "north"})
    for kind in FORMULAS:
        fit = expected(kind)
        profiles = far.assign(x=far["x"] / fit.params["x"])
        risk = fit.absolute_risk(profiles, 5)["risk"] if kind == "cox" else fit.predict(profiles)
        assert 0 < risk.iloc[0] < 1e-290
        assert risk.iloc[1] == 1


@both
def test_a_subset_defined_by_the_marker_is_refused(kind):
    data = clean()
    for each in (design(), tp.ResidualExtremes.draw(data, "y", 200, id="id")):
        high = data["x"].where(each.sampled) > 0
        for subset in (high, ~high):
            with pytest.raises(ValueError, match="defined by cheap variables"):
                model(kind, data, each, subset=subset)


def test_resorted_arrays_are_refused():
    moved = clean().sort_values("z1")
    arrays = (moved[name].to_numpy() for name in ("time", ["x", "z1"], "event"))
    with pytest.raises(ValueError, match="no longer line up"):
        tp.SieveCoxPH(*arrays, expensive=0, design=design())
