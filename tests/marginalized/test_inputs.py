"""Data as users bring it gives the clean result, or an error that names the cause."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.marginalized.helpers import FORMULA, assert_same_fit, cohort, declare, model

ESTIMATORS = pytest.mark.parametrize("estimator", [None, "acml", "wl"])


def fit_to(data, estimator, **options):
    return model(data, estimator and declare(data), estimator=estimator, **options).fit()


@cache
def clean(estimator):
    return fit_to(cohort(), estimator)


def as_words(column):
    return (
        column.astype(int)
        .map({0: " NO", 1: "yes "})
        .mask(column.index % 2 == 0, column.astype(int).map({0: "no", 1: "Yes"}))
    )


MESSY = {
    "shuffled": lambda d: d.sample(frac=1, random_state=0),
    "latest first": lambda d: d.sort_values("visit", ascending=False, ignore_index=True),
    "multi-level index": lambda d: d.set_index(["id", "visit"]),
    "repeated labels": lambda d: d.set_index(d["id"].rename(None)),
    "date index": lambda d: d.set_axis(pd.date_range("2001", periods=len(d))),
    "text ids": lambda d: d.assign(id="P" + d["id"].astype(str)),
    "words": lambda d: d.assign(y=as_words(d["y"]), sampled=as_words(d["sampled"])),
    "bool": lambda d: d.astype({"y": bool}),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda d: d.astype(dict.fromkeys(["y", "id", "visit", "sampled"], "category")),
    "visits as text": lambda d: d.assign(visit=(d["visit"] * 4).astype(str)),
    "numbers ordered as text": lambda d: d.assign(
        visit=pd.Categorical((d["visit"] * 4).astype(str), ordered=True)
    ),
    "visits before zero": lambda d: d.assign(visit=d["visit"] * 365.25 - 500),
    "named visits": lambda d: d.assign(
        visit=pd.Categorical.from_codes(d["visit"], ["start", "m6", "m12", "end", "unused"], True)
    ),
    "empty rows": lambda d: d.reindex(range(-2, len(d) + 2)),
}


@ESTIMATORS
@pytest.mark.parametrize("name", MESSY)
def test_same_result(name, estimator):
    data = MESSY[name](cohort())
    before = data.copy()
    fit = fit_to(data, estimator)
    assert_same_fit(fit, clean(estimator))
    assert fit.predict().index.equals(data.index)
    pd.testing.assert_frame_equal(data, before)


@pytest.mark.parametrize("estimator", ["acml", "wl"])
def test_only_the_sample_is_read(estimator):
    data, design = cohort(), declare(cohort())
    laboratory = data.loc[data["sampled"], ["id", "snp"]].drop_duplicates()[::-1]
    for how in ("left", "inner"):
        merged = data.drop(columns="snp").merge(laboratory, how=how)
        assert_same_fit(model(merged, design, estimator=estimator).fit(), clean(estimator))
        assert_same_fit(fit_to(merged, estimator), clean(estimator))


def test_series_arguments_and_awkward_names():
    data = cohort().rename(columns={"y": "toux chronique", "smk": "fumé"})
    fit = model(
        data,
        formula="`toux chronique` ~ snp + fumé + age",
        id=data["id"][::-1],
        visit=data["visit"][::-1],
    ).fit()
    assert_same_fit(fit, clean(None))


@pytest.mark.parametrize(("scale", "shift"), [(1, 2000), (1e-6, 0), (1e6, 0)])
def test_the_scale_of_a_covariate_in_any_formula(scale, shift):
    data, options = cohort(), {"transition": "~ age", "latent": "~ age"}
    moved = model(data.assign(age=data["age"] * scale + shift), **options).fit()
    terms = ["age", "gamma_age", "log_sigma_age"]
    assert_allclose(moved.tvalues[terms], model(**options).fit().tvalues[terms], rtol=1e-4)


@ESTIMATORS
def test_an_empty_response_is_a_missed_visit(estimator):
    data = cohort()
    missed = (data["id"] % 3 == 0) & (data["visit"] > 0) | (data["id"] % 3 == 1) & (
        data["visit"] == 0
    )
    design = tp.ResponsePattern.draw(data[~missed], "id", "y", probabilities=(0.3, 0.9, 0.6), rng=0)
    data["sampled"] = data["id"].isin(data["id"][~missed][design.sampled])
    expected = fit_to(data[~missed], estimator)
    data.loc[missed, ["y", "smk"]] = np.nan
    with pytest.warns(tp.MissingDataWarning, match=r"Dropped \d+ rows"):
        fit = fit_to(data, estimator)
    assert_same_fit(fit, expected)
    assert "1 to 4" in str(fit.summary())
    assert "Dropped" in str(fit.summary())


def test_a_missing_covariate():
    data = cohort()
    gone = data["id"] == data.loc[data["sampled"], "id"].iloc[0]
    data["snp"] = data["snp"].mask(gone)
    with pytest.raises(ValueError, match=r"1 sampled subject.*by stratum.*adjust_for_nonresponse"):
        fit_to(data, "acml")
    with pytest.warns(tp.MissingDataWarning, match=f"'snp' in {gone.sum()} rows"):
        assert_same_fit(fit_to(data, None), fit_to(data[~gone], None))


def test_the_correction_needs_the_responses_that_defined_the_patterns():
    data, design = cohort(), declare(cohort())
    for options in ({"formula": "smk ~ snp"}, {"subset": data["visit"] < 3}):
        with pytest.raises(ValueError, match=r"very responses and visits.*estimator='wl'"):
            model(data, design, **options)
        assert model(data, design, estimator="wl", latent=None, **options).fit().converged
    men = data["female"] == 0
    assert_same_fit(model(data, design, subset=men).fit(), fit_to(data[men], "acml"))


@pytest.mark.parametrize("estimator", ["acml", "wl"])
def test_data_that_no_longer_lines_up(estimator):
    data, design = cohort(), declare(cohort())
    subject = data.loc[data["sampled"], "id"].iloc[0]
    own = data["id"] == subject
    changed = data.copy()
    changed.loc[own.idxmax(), "y"] ^= 1
    for frame in (changed, data[~own], pd.concat([data, data[own]])):
        with pytest.raises(ValueError, match=rf"1 subject \(id {subject}\)"):
            model(frame, design, estimator=estimator)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"y": lambda d: d["y"] + 1}, {}, "y == 2"),
        ({"y": 0}, {}, "'y' is 0 in every row"),
        ({"age": lambda d: d["age"].astype(str).mask(d["id"] == 3, "<0.5")}, {}, "'<0.5'"),
        (
            {"smk": lambda d: d["age"].astype(str).mask(d["id"] == 3, "1,5")},
            {"formula": "y ~ within(smk)"},
            "'1,5'",
        ),
        ({"visit": lambda d: pd.to_datetime(d["visit"], unit="D")}, {}, "Subtract a start date"),
        ({"visit": lambda d: "V" + d["visit"].astype(str)}, {}, "ordered Categorical"),
        ({"visit": lambda d: d["visit"].replace(3, np.inf)}, {}, "'visit' is infinite"),
        ({"visit": lambda d: d["visit"].replace(3, 2 + 1e-12)}, {}, "'visit' repeats a visit"),
        ({"id": lambda d: d.index}, {}, "Every subject has one visit"),
        ({"gamma": lambda d: d["bmi"]}, {"formula": "y ~ gamma"}, "called 'gamma'"),
        ({}, {"id": None}, "Give id="),
        ({}, {"visit": None}, "Give visit="),
        ({}, {"estimator": "ipw"}, "'acml', 'weighted', 'wl'"),
        ({}, {"grid_level": 50}, "grid_level must be"),
        ({}, {"transition": True}, "transition must be a formula"),
        ({}, {"latent": "y ~ female"}, "right-hand side"),
        ({}, {"transition": "~ y"}, "cannot use the response"),
        ({}, {"latent": "~ femal"}, "Did you mean 'female'"),
        ({}, {"transition": "~ between(smk)"}, "not available in the transition"),
        ({}, {"formula": FORMULA + " + I(2 * age + 1)"}, "collinear with 'age'"),
        ({}, {"transition": "~ I(1.0 * (visit > 0))"}, "gamma_I.* is constant"),
        ({}, {"latent": "~ female + I(1 - female)"}, "collinear with 'log_sigma_female'"),
    ],
)
def test_clear_errors(columns, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model(cohort().assign(**columns), **options).fit()


def test_the_limit_on_visits():
    data = pd.DataFrame({"id": 1, "visit": np.arange(2001), "y": np.arange(2001) % 2})
    with pytest.raises(ValueError, match="limit is 2,000"):
        model(data, formula="y ~ 1")


def test_calibrated_and_adjusted_designs_are_weighted():
    data, design = cohort(), declare(cohort())
    failed = data.assign(snp=data["snp"].mask(data["id"] % 9 == 0))
    adjusted = design.adjust_for_nonresponse(failed, observed=failed["snp"].notna())
    for frame, own in ((data, design.calibrate("~ age", data)), (failed, adjusted)):
        fit = model(frame, own).fit()
        assert fit.cov_type == "design"
        assert (np.abs(fit.params - clean("wl").params) < clean("wl").bse).all()
        with pytest.raises(ValueError, match="neither calibrated nor adjusted"):
            model(frame, own, estimator="acml")
