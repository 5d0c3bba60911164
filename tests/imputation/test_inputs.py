"""Data as users and laboratories bring it to imputation."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import twophase as tp
from tests.imputation.cohorts import imputing, single, study

TERMS, IMPUTE = "x * z + carrier + site", ["x ~ w", "carrier ~ w"]


def clean():
    data = single(400).drop(columns=["grade", "y"])
    data["time"] = np.floor(data["time"] * 2)  # ties, and events at 0
    return data.round(3)


def design():
    return tp.CaseCohort(clean(), "event", "sub", id="id")


def blank(data):
    sampled = data["sub"] | (data["event"] == 1)
    return data.assign(x=data["x"].where(sampled), carrier=data["carrier"].where(sampled))


def through(write, read):
    def change(data):
        buffer = io.BytesIO()
        write(blank(data), buffer)
        return read(io.BytesIO(buffer.getvalue()))

    return change


def fitted(data, terms=TERMS, impute=IMPUTE, **options):
    return imputing("cox", terms, data, design(), impute, **options).fit(2, rng=1)


@cache
def expected():
    return fitted(clean())


SAME = {
    "shuffled": lambda d: d.sample(frac=1, random_state=1).reset_index(drop=True),
    "date index": lambda d: d.set_axis(pd.date_range("2020", periods=len(d))),
    "repeated index": lambda d: d.set_axis(d["site"].to_numpy()),
    "multi-level index": lambda d: d.set_index(["site", "id"]),
    "yes and no": lambda d: d.assign(
        event=d["event"].map({1: " YES", 0: "no "}), carrier=d["carrier"].map({1: "yes ", 0: "no"})
    ),
    "flags": lambda d: d.assign(carrier=blank(d)["carrier"].astype("boolean")),
    "nullable": lambda d: blank(d).convert_dtypes(),
    "arrow": lambda d: blank(d).convert_dtypes(dtype_backend="pyarrow"),
    "rounding": lambda d: d.assign(time=d["time"] * (1 + 1e-12 * (d["id"] % 5))),
    "days": lambda d: d.assign(time=d["time"] * 365.25),
    "a year": lambda d: d.assign(w=d["w"] * 1e-3 + 2000),
    "unused levels": lambda d: d.assign(
        site=pd.Categorical(d["site"], ["north", "west", "south"]),
        carrier=pd.Categorical(d["carrier"].map({0: "CC", 1: "TT"}), ["CC", "CT", "TT"]),
    ),
    "empty rows": lambda d: d.drop(columns="sub").reindex(range(len(d) + 3)),
    "empty outside": blank,
    "codes outside": lambda d: blank(d).fillna(-99),
    "text outside": lambda d: d.assign(x=blank(d)["x"].astype(object).fillna("not done")),
    "merged": lambda d: d.drop(columns="x").merge(blank(d)[["id", "x"]].dropna(), how="left"),
    "csv": through(lambda d, file: d.to_csv(file, index=False), pd.read_csv),
    "excel": through(lambda d, file: d.to_excel(file, index=False), pd.read_excel),
    "stata": through(lambda d, file: d.to_stata(file, write_index=False), pd.read_stata),
    "parquet": through(lambda d, file: d.to_parquet(file), pd.read_parquet),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_result_as_clean_input(name):
    data = SAME[name](clean())
    before = data.copy()
    fit = fitted(data)
    pd.testing.assert_frame_equal(data, before)
    assert_allclose(np.sort(fit.params), np.sort(expected().params), rtol=1e-5)
    assert_allclose(np.sort(fit.bse), np.sort(expected().bse), rtol=1e-5)
    assert fit.completed(0).index.equals(data.index)


def test_names_with_spaces_and_accents():
    data = clean().rename(columns={"x": "β carotène", "w": "diet score"})
    fit = fitted(
        data, "`β carotène` * z + carrier + site", ["`β carotène` ~ `diet score`", "carrier ~ 1"]
    )
    assert_allclose(fit.params, expected().params)


def test_the_origin_and_unit_of_an_interacting_pair_make_no_difference():
    data = clean()
    fit = fitted(data.assign(x=data["x"] * 1e3 - 500, z=data["z"] + 2000))
    assert_allclose(fit.tvalues["x:z"], expected().tvalues["x:z"], rtol=1e-2)


def test_unsorted_visits_and_string_ids():
    data, by_pattern = study("visits")
    fit = imputing("visits", "carrier * dose", data, by_pattern, "carrier ~ w").fit(2, rng=1)
    data["carrier"] = data["carrier"].where(by_pattern.sampled & (data["visit"] == 0))
    mixed = data.assign(id="s" + data["id"].astype(str)).sample(frac=1, random_state=1)
    other = imputing("visits", "carrier * dose", mixed, None, "carrier ~ w").fit(2, rng=1)
    assert_allclose(other.params, fit.params, rtol=1e-5)


def test_missed_visits_are_dropped_with_the_count():
    data, _ = study("visits")
    data["carrier"] = data["carrier"].where(data["sub"])
    missed = (data["id"] % 7 == 0) & (data["visit"] == 1) | (data["id"] == 105)
    with pytest.warns(tp.MissingDataWarning, match=f"{missed.sum()} "):
        model = imputing(
            "visits", "carrier", data.assign(y=data["y"].mask(missed)), None, "carrier ~ w"
        )
    without = imputing("visits", "carrier", data[~missed], None, "carrier ~ w")
    assert_allclose(model.fit(2, rng=1).params, without.fit(2, rng=1).params, rtol=1e-6)


def test_a_subset_is_the_same_as_a_smaller_cohort():
    data = blank(clean())
    north = data["site"] == "north"
    fit = fitted(data, "x + z", "x ~ w", subset=north)
    smaller = imputing("cox", "x + z", data[north]).fit(2, rng=1)
    # The two searches start apart, and stop within a hundredth of a standard error.
    assert_allclose(fit.params, smaller.params, atol=1e-3)
    assert fit.completed(0)["x"].notna().equals(north)
    with pytest.raises(ValueError, match="defined by cheap variables"):
        fitted(data, "x + z", "x ~ w", subset=data["x"] > 0)


def test_a_cheap_covariate_with_gaps_keeps_its_unsampled_values():
    data = clean()
    data["z"] = data["z"].mask(data["id"] % 9 == 0)
    with pytest.raises(ValueError, match=r"'z' in 44 rows.*cheap="):
        fitted(data, "x + z", "x ~ w")
    filled = fitted(data, "x + z", ["x ~ w", "z ~ 1"], cheap="z").completed(0)["z"]
    assert filled.notna().all()
    assert filled[data["z"].notna()].equals(data["z"].dropna())
    for impute, options in [(["z", "x ~ w"], {}), ("x ~ w", {"cheap": "z"})]:
        assert fitted(data, "x + z", impute, **options).completed(0)["z"].equals(filled)


LIMIT = 0.4


def assayed(below):
    data = clean()
    level = np.exp(data["x"]).round(4)
    return data.assign(x=level.astype(object).where(level > LIMIT, below), low=level <= LIMIT)


@pytest.mark.parametrize(
    ("below", "options"),
    [
        (0.0, {}),
        (LIMIT / 2, {}),
        ("<0.4", {}),
        (" < LOD", {}),
        (np.nan, {"below_limit": "low"}),
        (0.0, {"detection_limit": "limit"}),
        (0.0, {"detection_limit": {"x": LIMIT}}),
    ],
)
def test_every_way_of_reporting_a_value_below_the_limit(below, options):
    def fit(data, **options):
        return fitted(data, "log(x) + z", "x ~ w", **{"detection_limit": LIMIT} | options)

    found = fit(assayed(below).assign(limit=LIMIT).infer_objects(), **options)
    assert_allclose(found.params, fit(assayed(LIMIT)).params)
    low = assayed(below)["low"] & design().sampled
    assert f"{low.sum()} below the limit" in found.facts["Imputed, x"]
    assert found.completed(1)["x"][low].between(0, LIMIT, inclusive="neither").all()


def test_limits_that_differ_by_batch_need_no_design():
    data = clean().assign(limit=lambda d: np.where(d["site"] == "north", -1.0, 0.0))
    data["x"] = np.maximum(data["x"], data["limit"])
    filled = imputing("cox", "x + z", data, detection_limit="limit").fit(2, rng=1).completed(0)
    assert (filled["x"] < data["limit"]).equals(data["x"] == data["limit"])


def one_row(column, value):
    return lambda d: d.assign(
        **{column: d[column].astype(object).mask(d["event"].cumsum() == 1, value)}
    )


REFUSED = {
    "only the sample": (lambda d: blank(d).dropna(), {}, "needs the whole cohort"),
    "doubled": (lambda d: pd.concat([d, d[:3]]), {}, "100, 101"),
    "changed events": (lambda d: d.assign(event=d["event"][::-1].to_numpy()), {}, "'event'"),
    "dates": (lambda d: d.assign(time=pd.Timestamp("2020")), {}, "start date"),
    "negative times": (lambda d: d.assign(time=d["time"] - 1), {}, "negative"),
    "text": (one_row("x", "1,5"), {}, "'1,5'"),
    "below a limit": (one_row("x", "<0.5"), {}, r"'<0.5'.*detection_limit="),
    "another limit": (one_row("x", "<0.5"), {"detection_limit": {"x": 0.1}}, "another limit"),
    "infinite": (lambda d: one_row("x", np.inf)(d).infer_objects(), {}, "infinite"),
    "not merged": (lambda d: d.assign(x=np.nan), {}, "Merge the measurements"),
    "constant": (lambda d: d.assign(x=1.0), {}, "same value"),
    "a gap in an auxiliary": (one_row("w", np.nan), {}, "Values are missing: 'w'"),
    "collinear": (lambda d: d, {"terms": "x + z + I(2 * z)"}, "collinear"),
    "the outcome": (lambda d: d, {"impute": "x ~ time"}, "part of the outcome"),
    "unused": (lambda d: d, {"terms": "z"}, "does not use"),
    "twice": (lambda d: d, {"impute": ["x ~ z", "x ~ w"]}, "two formulas"),
    "no left side": (lambda d: d, {"impute": "~ z"}, "left of the ~"),
    "no such column": (lambda d: d, {"impute": "marker ~ z"}, "marker"),
    "a product": (lambda d: d, {"impute": ["x ~ carrier:z", "carrier ~ 1"]}, "main effects"),
    "strata": (lambda d: d, {"terms": "x + strata(carrier)"}, "cannot use the imputed"),
    "log of a negative": (lambda d: d, {"terms": "log(x)"}, "not positive"),
    "flag with no limit": (lambda d: d, {"below_limit": {"x": "sub"}}, "needs a detection_limit"),
    "limit of another": (lambda d: d, {"detection_limit": {"z": 0}}, "impute= does not"),
    "independent": (lambda d: d, {"independent": "height"}, "'height'"),
    "too many parameters": (
        lambda d: d.assign(a=d["id"] * 7 % 47, b=d["id"] * 7 % 53),
        {"terms": "z + I(a > 9) + I(b > 9)", "impute": ["C(a) ~ 1", "C(b) ~ 1"]},
        "the limit is 2,000",
    ),
    "a name that is no column": (lambda d: d, {"impute": ["x ~ w", "height"]}, "'height'"),
    "nothing named": (lambda d: d, {"impute": None}, "must name each variable"),
    "a code outside the sample": (
        lambda d: blank(d).fillna(-99),
        {"impute": ["x", "carrier ~ w"]},
        "'x' is -99.* for everyone outside the sample.*impute='x ~ 1'",
    ),
    "only cases measured": (
        lambda d: d.assign(x=d["x"].where(d["event"] == 1)),
        {"terms": "x + z", "impute": "x ~ 1"},
        "same outcome",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_clear_error(name):
    change, options, message = REFUSED[name]
    with pytest.raises((ValueError, TypeError), match=message):
        fitted(change(clean()), **options)


def test_what_is_not_a_likelihood_for_each_subject_is_refused():
    data, by_pattern = study("visits")
    with pytest.raises(ValueError, match="model=MarginalizedTransition"):
        imputing("linear", "x", data, by_pattern)
    with pytest.raises(ValueError, match="varies between the rows"):
        imputing("visits", "dose", data, by_pattern, "dose ~ z")
    with pytest.raises(ValueError, match="Tweedie"):
        imputing("logistic", "x", clean(), design(), family=sm.families.Tweedie())
    with pytest.raises(TypeError, match="no estimator="):
        fitted(clean(), estimator="prentice")
    with pytest.raises(TypeError, match="model must be the class"):
        tp.MultipleImputation("event ~ x", clean(), model=tp.ConditionalLogit, impute="x ~ z")


def test_the_cohort_and_the_request_are_checked():
    data = clean()
    sample = data[design().sampled]
    partial = tp.CaseCohort(sample, "event", "sub", cohort_size=len(data))
    with pytest.raises(ValueError, match="whole cohort"):
        imputing("cox", "x", sample, partial)
    with pytest.raises(ValueError, match="nothing to impute"):
        imputing("cox", "x", data)
    with pytest.raises(ValueError, match="== 2"):
        imputing("cox", "x", blank(data).assign(event=data["event"] + 1))
    model = expected().model
    with pytest.raises(ValueError, match="the limit is 200,000,000"):
        model.fit(900_000)
    with pytest.raises(ValueError, match="imputations"):
        model.fit(1)
    with pytest.raises(ValueError, match="cov_type"):
        model.fit(cov_type="design")


@pytest.mark.parametrize("kind", ["cox", "logistic"])
@pytest.mark.parametrize("term", ["carrier", "flag"])
def test_separation_is_named_and_withheld(kind, term):
    data = clean()
    data[term] = 1.0 * ((data["event"] == 0) & (data["id"] % 3 == 0))
    model = imputing(kind, f"x + z + {term}", data, design(), IMPUTE[: 1 + (term == "carrier")])
    with pytest.warns(tp.SeparationWarning, match=term):
        fit = model.fit(3, rng=1)
    assert np.isnan([fit.bse[term], fit.pvalues[term], fit.fmi[term]]).all()
    assert np.isfinite(fit.bse[["x", "z"]]).all()
    assert "separation" in str(fit.summary())


def test_sigma_on_the_boundary_is_reported():
    data, _ = study("visits")
    data["y"] = 1.0 * ((data["id"] + data["visit"] + (data["dose"] > 1)) % 3 == 0)
    data["carrier"] = data["carrier"].where(data["sub"])
    model = imputing("visits", "carrier", data, None, "carrier ~ 1", transition=None, latent="~ 1")
    with pytest.warns(tp.BoundaryWarning):
        fit = model.fit(3, rng=1)
    assert np.isnan(fit.bse["log_sigma"])
    assert np.isfinite(fit.bse["carrier"])
