"""Data as users bring it to GLM: the same fit as from clean data, or an error that says why."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import twophase as tp
from tests.glm.wilms import TERMS, assert_matches_r, assert_same, case_cohort, measured

LOGISTIC = f"event ~ {TERMS}"


def fit(data, design=None, formula=LOGISTIC, family="binomial", **options):
    return tp.GLM.from_formula(formula, data, design, family=family, **options).fit()


SAME = {
    "shuffled": lambda d: d.sample(frac=1, random_state=1).reset_index(drop=True),
    "text index": lambda d: d.set_axis("row " + d.index.astype(str)),
    "two-level index": lambda d: d.set_index(["study", "id"]),
    "bool": lambda d: d.astype({"event": bool}),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda d: d.assign(event=pd.Categorical(d["event"], [1, 0, 9])),
    "yes and no": lambda d: d.assign(event=d["event"].map({0: " No", 1: "YES "})),
    "empty rows": lambda d: d.reindex(range(-2, len(d) + 2)),
    "sampled rows": lambda d: d.dropna(),
    "filled outside": lambda d: d.fillna({"unfavorable": -99}),
}


@pytest.mark.parametrize("estimator", ["ipw", "offset"])
@pytest.mark.parametrize("change", SAME)
def test_same_result(wilms, change, estimator):
    data, design = measured(wilms)
    changed = fit(SAME[change](data), design, estimator=estimator)
    assert_same(changed, fit(data, design, estimator=estimator))


FILES = {
    "csv": (lambda d, path: d.to_csv(path, index=False), pd.read_csv),
    "xlsx": (lambda d, path: d.to_excel(path, index=False), pd.read_excel),
    "dta": (lambda d, path: d.to_stata(path, write_index=False), pd.read_stata),
    "parquet": (lambda d, path: d.to_parquet(path), pd.read_parquet),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_whole_analysis_from_a_file(wilms, kind, tmp_path):
    def analyse(data):
        design = tp.CaseControl(data, "event", "sampled", "site", id="id")
        design = design.adjust_for_nonresponse(data, data["unfavorable"].notna())
        return tp.rake(fit(data, design), "unfavorable ~ local_unfavorable + age")

    data = wilms[::4].assign(site=lambda d: pd.Categorical(d["study"].map({3: "é", 4: "b"})))
    data["sampled"] = tp.CaseControl.draw(data, "event", 2, match="site", rng=1).sampled
    data["unfavorable"] = data["unfavorable"].where(data["sampled"] & (data["id"] % 9 > 0))
    write, read = FILES[kind]
    write(data, tmp_path / f"study.{kind}")
    assert_same(analyse(read(tmp_path / f"study.{kind}")), analyse(data))


def test_labels_stay_text(wilms):
    data = wilms.assign(site=wilms["study"].map({3: "<b>a", 4: "50% & $b"}))
    design = tp.CaseControl.draw(data, "event", match="site", rng=1)
    design = design.adjust_for_nonresponse(data, data["id"] % 9 > 0).calibrate("~ site", data)
    result = fit(data, design, "event ~ site")
    for report in (design.summary(), result.summary(), result.get_margeff().summary()):
        assert "&lt;b&gt;a" in report.as_html()
        assert "<b>a" not in report.as_html()
        assert "50% " not in report.as_latex()


@pytest.mark.parametrize("family", ["Binomial", sm.families.Binomial, sm.families.Binomial()])
def test_ways_to_name_a_family(wilms, family):
    data, design = measured(wilms.assign(**{"âge (y)": wilms["age"]}))
    assert_matches_r(
        fit(data, design, LOGISTIC.replace("age", "`âge (y)`"), family, estimator="ipw"), "logistic"
    )


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_the_outcomes_unit_does_not_matter(wilms, family, unit):
    data, design = measured(wilms)
    clean, moved = (
        fit(data.assign(time=data["time"] * u), design, f"time ~ {TERMS}", family)
        for u in (1, unit)
    )
    assert_allclose(moved.tvalues, clean.tvalues, rtol=1e-6)


def test_extreme_predictions(wilms):
    result = fit(*measured(wilms))
    ages = np.array([-700, 700, -1e5, np.nan]) / result.params["age"]
    patients = pd.DataFrame({"unfavorable": 0, "advanced": 0, "age": ages})
    table = result.get_prediction(patients).summary_frame()
    assert_allclose(np.log(table["mean"][0]), result.params["Intercept"] - 700)
    assert table["mean"][1] == 1
    assert table[:3].stack().between(0, 1).all()
    assert table.loc[3].isna().all()
    assert_allclose(result.predict(patients), table["mean"])
    assert_allclose(result.get_prediction().predicted, result.fittedvalues)


ERRORS = [
    ({"event": lambda d: d["event"] + 1}, {}, "event == 2"),
    ({"event": 0}, {}, "'event' is 0 in all"),
    ({"age": lambda d: d["age"].astype(str).mask(d["id"] == 7, "<0.5")}, {}, "'<0.5'"),
    ({"age": lambda d: 2 * d["advanced"] + 1}, {}, "'age' is collinear with 'advanced'"),
    ({"age": 3.0}, {}, "'age' is constant"),
    ({"event": lambda d: d["event"] - 1}, {"family": "poisson"}, "'event' is negative in 3,457"),
    ({}, {"family": "gamma"}, "'event' is not positive"),
    ({}, {"family": "logit"}, "family must be"),
    ({}, {"estimator": "prentice"}, "estimator must be one of"),
    ({}, {"estimator": "offset"}, "needs a design"),
    ({}, {"estimator": "offset", "family": "poisson"}, "logit link"),
    ({}, {"formula": "Surv(time, event) ~ age"}, "one outcome column"),
    ({}, {"formula": "event ~ 0"}, "no terms"),
]


@pytest.mark.parametrize(("columns", "options", "message"), ERRORS)
def test_errors(wilms, columns, options, message):
    with pytest.raises(ValueError, match=message):
        fit(wilms.assign(**columns), **options)


def test_errors_under_a_design(wilms):
    data, design = measured(wilms)
    with pytest.raises(ValueError, match=r"Counts by stratum.*adjust_for_nonresponse"):
        fit(data.assign(unfavorable=data["unfavorable"].where(data["id"] % 9 > 0)), design)
    doubled = pd.concat([data, data.dropna().head(2)])
    with pytest.raises(ValueError, match="several rows for 2 subjects"):
        fit(doubled, design, id="id")
    with pytest.raises(ValueError, match="2 repeated values"):
        tp.GLM(doubled["event"].array, np.ones(len(doubled)), design=design, id=doubled["id"].array)
    with pytest.raises(ValueError, match="the sample was drawn on"):
        fit(data, design, "advanced ~ age", estimator="offset")
    with pytest.raises(ValueError, match="CaseControl"):
        fit(wilms, tp.Bernoulli.draw(wilms, 0.3, rng=1), estimator="offset")
    model = tp.GLM.from_formula(LOGISTIC, data, design, family="binomial")
    with pytest.raises(ValueError, match="'design'"):
        model.fit("nonrobust")
    with pytest.raises(ValueError, match="offset"):
        model.fit_constrained("age = 0")
    with pytest.raises(ValueError, match="'overall'"):
        model.fit().get_margeff(at="mean")
    assert not hasattr(model.fit(), "deviance")


@pytest.mark.parametrize("weighted", [None, "ipw", "weighted"])
@pytest.mark.parametrize(
    ("family", "value"),
    [
        ("binomial", 0),
        ("binomial", 1),
        ("poisson", 0),
        (sm.families.Binomial(sm.families.links.Probit()), 1),
    ],
)
@pytest.mark.parametrize("count", [1, 40])
def test_separation_spares_the_other_terms(wilms, family, value, count, weighted):
    # The default's corrections use the rows' typical weight, to which the separated rows add.
    rtol = 1e-3 if weighted == "weighted" else 1e-5
    options = {"estimator": weighted or "weighted"}
    rare = wilms["id"].isin(wilms.query("subcohort == 1 and event == @value")["id"][:count])
    data = wilms.assign(rare=rare.astype(int))
    design = case_cohort(data) if weighted else None
    with pytest.warns(tp.SeparationWarning, match="monotone in 'rare' "):
        result = fit(data, design, f"{LOGISTIC} + rare", family, **options)
    rest = fit(data, design, family=family, subset=~rare, **options)
    assert_allclose(result.params[:4], rest.params, rtol=rtol)
    assert_allclose(result.bse[:4], rest.bse, rtol=max(rtol, 1e-4))
    assert np.isnan(result.pvalues["rare"])
    assert "separation" in str(result.summary())
    assert (np.isnan(result.get_prediction(data).se) == rare).all()


def test_separation_of_the_reference_level_takes_the_intercept(wilms):
    data = wilms.assign(group=np.where((wilms["id"] < 50) & (wilms["event"] == 0), "a", "b"))
    with pytest.warns(tp.SeparationWarning, match=r"in 'Intercept', 'group\[T.b\]' "):
        result = fit(data, formula="event ~ group + age")
    rest = fit(data.query("group == 'b'"), formula="event ~ age")
    assert_allclose(result.bse["age"], rest.bse["age"], rtol=1e-4)
    assert np.isnan(result.get_prediction(data.query("group == 'a'")).se).all()


@pytest.mark.filterwarnings("ignore::twophase.ConvergenceWarning")
def test_complete_separation(wilms):
    with pytest.warns(tp.SeparationWarning, match="'age'"):
        fit(wilms.assign(event=wilms["age"] > 3), formula="event ~ age")


def test_warnings(wilms):
    with pytest.warns(tp.MissingDataWarning, match="2,874 rows"):
        fit(measured(wilms)[0])
    with pytest.warns(tp.ConvergenceWarning):
        tp.GLM.from_formula(LOGISTIC, wilms, family="binomial").fit(maxiter=1)


def test_a_risk_ratio_model_that_runs_into_a_risk_of_one_says_so(wilms):
    data = wilms.assign(event=wilms["event"].mask(wilms["age"] > 9, 1))
    with pytest.warns(tp.ConvergenceWarning):
        fit(data, formula="event ~ age", family=sm.families.Binomial(sm.families.links.Log()))
