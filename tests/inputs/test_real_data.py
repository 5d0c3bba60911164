"""Data as users bring it gives the clean result, a clear error or a result that says what is wrong."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp

FORMULA = "Surv(time, event) ~ unfavorable + C(stage) + age"


def declare(data, **options):
    options = {"id": "id"} | options
    return tp.CaseCohort(data, "event", "subcohort", "local_unfavorable", **options)


def fit(data, design=None, formula=FORMULA, **options):
    return tp.CoxPH.from_formula(formula, data, design or declare(data), **options).fit()


def assert_clean(result):
    clean = fit(tp.datasets.wilms())
    assert_allclose(result.params, clean.params, rtol=1e-6)
    assert_allclose(result.bse, clean.bse, rtol=1e-6)


def spelled(column, spellings):
    return pd.Series(
        [spellings[v][i % len(spellings[v])] for i, v in enumerate(column)], column.index
    )


INDICATORS = {
    "bool": lambda c: c.astype(bool),
    "float": lambda c: c.astype("float32"),
    "object": lambda c: c.astype(object),
    "object bool": lambda c: c.astype(bool).astype(object),
    "nullable": lambda c: c.astype("Int8"),
    "nullable bool": lambda c: c.astype("boolean"),
    "arrow": lambda c: c.astype("int64[pyarrow]"),
    "arrow bool": lambda c: c.astype(bool).astype("bool[pyarrow]"),
    "categorical": lambda c: c.astype("category"),
    "yes/no": lambda c: spelled(c, [["no", " No", "NO "], ["yes ", "Yes", "YES"]]),
    "true/false": lambda c: spelled(c, [["false", "FALSE"], [" true", "True"]]).astype("string"),
    "labelled": lambda c: spelled(c, [["No"], ["Yes"]]).astype("category"),
}


@pytest.mark.parametrize("convert", INDICATORS.values(), ids=INDICATORS)
def test_indicators(wilms, convert):
    earlier = declare(wilms)
    for name in ("event", "subcohort", "local_unfavorable", "unfavorable"):
        wilms[name] = convert(wilms[name])
    assert_clean(fit(wilms))
    assert_clean(fit(wilms, earlier))


INDEXES = {
    "text": lambda d: d.set_index("child " + d["id"].astype(str)),
    "dates": lambda d: d.set_index(pd.date_range("2001-01-01", periods=len(d))),
    "levels": lambda d: d.set_index([d["study"].rename("trial"), d["id"].rename("child")]),
    "id in the index": lambda d: d.set_index("id"),
}


@pytest.mark.parametrize("id", ["id", None])
@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_any_index_and_order(wilms, index, id):
    data = index(wilms)
    design = tp.CaseCohort(data, data["event"][::-1] == 1, "subcohort", "local_unfavorable", id=id)
    shuffled = data.sample(frac=1, random_state=1)
    result = fit(shuffled, design)
    assert_clean(result)
    assert design.weights.index.equals(data.index)
    assert result.resid_martingale.notna().equals(design.sampled.reindex(shuffled.index))


READERS = {
    "csv": (lambda d, p: d.to_csv(p, index=False), pd.read_csv),
    "arrow csv": (
        lambda d, p: d.to_csv(p, index=False),
        lambda p: pd.read_csv(p, dtype_backend="pyarrow"),
    ),
    "xlsx": (lambda d, p: d.to_excel(p, index=False), pd.read_excel),
    "dta": (lambda d, p: d.to_stata(p, write_index=False), pd.read_stata),
    "parquet": (lambda d, p: d.to_parquet(p), pd.read_parquet),
}


@pytest.mark.parametrize("kind", READERS)
def test_files_with_empty_rows_and_unmeasured_subjects(wilms, kind, tmp_path):
    earlier = declare(wilms)
    wilms["unfavorable"] = wilms["unfavorable"].where(earlier.sampled)
    wilms["note"] = "seen"
    write, read = READERS[kind]
    write(wilms.reindex([*range(9), -1, *range(9, len(wilms)), -2]), tmp_path / f"cohort.{kind}")
    data = read(tmp_path / f"cohort.{kind}")
    assert_clean(fit(data))
    assert_clean(fit(data, earlier))
    assert list(fit(data).params.index) == list(fit(wilms).params.index)
    assert declare(data, id=None).weights.iloc[9] == 0


def test_laboratory_results_merged_by_id(wilms):
    design = declare(wilms.drop(columns="unfavorable"))
    laboratory = wilms.loc[design.sampled, ["id", "unfavorable"]].sample(frac=1, random_state=1)
    for how in ("left", "inner"):
        assert_clean(
            fit(
                laboratory.merge(
                    wilms.drop(columns="unfavorable"), how=how.replace("left", "right")
                ),
                design,
            )
        )


def test_only_the_sampled_rows_with_sizes_in_any_order(wilms):
    sample = wilms.query("event == 1 or subcohort == 1")
    for sizes in ({1: 406, 0: 3622}, wilms["local_unfavorable"].value_counts(ascending=True)):
        assert_clean(fit(sample, declare(sample, cohort_size=sizes)))
    with pytest.raises(ValueError, match="cohort_size"):
        declare(sample)


@pytest.mark.parametrize("filler", ["not measured", " ", -99, np.inf])
def test_anything_outside_the_sample(wilms, filler):
    age = wilms["age"].astype(str) if isinstance(filler, str) else wilms["age"]
    assert_clean(fit(wilms.assign(age=age.where(declare(wilms).sampled, filler))))


def test_spellings_of_one_label(wilms):
    sites = [["Oslo", "Oslo "], ["Z\u00fcrich", "Zu\u0308rich"]]
    assert_clean(fit(wilms.assign(local_unfavorable=spelled(wilms["local_unfavorable"], sites))))
    wilms["sex"] = spelled(wilms["id"] % 2, [["female"], ["male", "Male"]])
    with pytest.raises(ValueError, match="both 'Male' and 'male'"):
        fit(wilms, formula="Surv(time, event) ~ sex")
    wilms["genotype"] = spelled(wilms["id"] % 2, [["aa"], ["Aa", "AA"]])
    assert len(fit(wilms, formula="Surv(time, event) ~ genotype").params) == 2


def test_times_equal_up_to_rounding(wilms):
    noise = np.random.default_rng(1).uniform(-1e-12, 1e-12, len(wilms))
    assert_clean(fit(wilms.assign(time=wilms["time"] / 365.25 * (1 + noise))))


def test_an_event_at_time_zero_counts(wilms):
    first = wilms.loc[wilms["event"] == 1, "time"].min()
    wilms["time"] = (wilms["time"] - first).clip(lower=0)
    result = fit(wilms)
    assert result.facts["Events"] == 571
    assert result.baseline_cumulative_hazard([0]).item() > 0


def test_names_levels_and_small_integers(wilms):
    wilms["stage"] = pd.Categorical(wilms["stage"], [0, 1, 2, 3, 4, 5])
    data = wilms.rename(
        columns={"age": "âge (years)", "time": "days to relapse", "stage": "center"}
    )
    assert_clean(
        fit(data, formula="Surv(`days to relapse`, event) ~ unfavorable + center + `âge (years)`")
    )
    assert_clean(
        fit(
            data,
            formula="Surv(Q('days to relapse'), event) ~ unfavorable + C(center) + center(Q('âge (years)'))",
        )
    )
    wilms["months"] = (wilms["age"] * 6).round()
    squared = "Surv(time, event) ~ I(months**2)"
    assert_allclose(
        fit(wilms.astype({"months": "int8"}), formula=squared).params,
        fit(wilms, formula=squared).params,
    )


def test_whole_number_weights_are_not_frequencies(wilms):
    design = tp.Bernoulli.draw(wilms, 0.25, rng=1)
    plain = tp.CoxPH.from_formula(FORMULA, wilms[design.sampled]).fit("robust")
    assert_allclose(fit(wilms, design, estimator="ipw").bse, plain.bse)
    assert_allclose(fit(wilms, design).bse, plain.bse, rtol=0.05)


def changed(column, row, value):
    def change(data):
        data[column] = data[column].astype(object if isinstance(value, str) else float)
        data.loc[row, column] = value
        return data

    return change


CASE = 6  # the first row that is a case
ERRORS = {
    "1/2": (lambda d: d.assign(event=d["event"] + 1), "event == 2"),
    "three values": (changed("event", 0, 2), r"'event' must be 0/1.*0, 1, 2"),
    "missing event": (changed("event", 0, np.nan), "'event' is missing in 1 row"),
    "failed assay": (changed("unfavorable", CASE, np.nan), "'cases'.: 1.*adjust_for_nonresponse"),
    "limit": (changed("age", CASE, "<0.5"), r"'age'.*'<0.5'.*C\(age\)"),
    "comma": (lambda d: d.assign(age=d["age"].map("{:.1f}".format).str.replace(".", ",")), "'0,0'"),
    "text time": (changed("time", CASE, "12+"), r"'time'.*'12\+'"),
    "dates": (
        lambda d: d.assign(time=pd.to_datetime(d["time"], unit="D")),
        "Subtract a start date",
    ),
    "durations": (lambda d: d.assign(time=pd.to_timedelta(d["time"], unit="D")), "choose a unit"),
    "negative": (changed("time", CASE, -1), r"'time' is negative in 1 row \(6\)"),
    "infinite": (changed("time", CASE, np.inf), "'time' is infinite"),
    "infinite covariate": (changed("age", CASE, np.inf), "'age' is infinite"),
    "collinear": (
        lambda d: d.assign(age=3 - d["unfavorable"]),
        "'age' is collinear with 'unfavorable'",
    ),
    "constant": (lambda d: d.assign(age=0.1), "'age' is constant"),
    "no id": (changed("id", 0, np.nan), "'id' is missing"),
    "empty stratum": (
        changed("local_unfavorable", 0, 2),
        r"Nobody is sampled from .*\(2, 'non-cases'\)",
    ),
    "lone subject": (
        changed("local_unfavorable", [0, 3], 2),
        r"Only one subject .*\(2, 'non-cases'\)",
    ),
}


@pytest.mark.parametrize(("change", "message"), ERRORS.values(), ids=ERRORS)
def test_clear_errors(wilms, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(change(wilms))


MISALIGNED = {
    "doubled": (lambda d: pd.concat([d, d.iloc[[0]]]), r"several rows for 1 subject \(id 1\)"),
    "lost": (lambda d: d.drop(index=CASE), r"lacks 1 subject \(id 7\)"),
    "stranger": (changed("id", 0, 99999), "99999.* does not know"),
    "ids as text": (lambda d: d.astype({"id": str}), "does not know"),
    "no ids": (lambda d: d.drop(columns="id"), "knows subjects by 'id'"),
    "event": (changed("event", 0, 1), r"'event' is not what .*\(id 1\)"),
    "strata": (changed("local_unfavorable", 0, 0), r"'local_unfavorable' is not what .*\(id 1\)"),
}


@pytest.mark.parametrize(("change", "message"), MISALIGNED.values(), ids=MISALIGNED)
def test_data_that_no_longer_lines_up(wilms, change, message):
    design = declare(wilms)
    with pytest.raises(ValueError, match=message):
        fit(change(wilms), design)


def test_a_reset_index(wilms):
    for design in (declare(wilms, id=None), tp.Stratified.draw(wilms, 900, rng=1)):
        with pytest.raises(ValueError, match="id="):
            fit(wilms.sort_values("age").reset_index(drop=True), design)
        assert fit(wilms.assign(age=wilms["age"] * 12, time=wilms["time"] / 7), design).converged


def test_entry_and_overlap(wilms):
    formula = "Surv(entry, time, event) ~ age"
    wilms["entry"] = 0.0
    with pytest.raises(ValueError, match=r"\(id 7\) overlap"):
        fit(pd.concat([wilms, wilms.iloc[[CASE]]]), declare(wilms), formula)
    wilms.loc[CASE, "entry"] = wilms.loc[CASE, "time"] - 1e-10
    with pytest.raises(ValueError, match=r"'entry' is not before 'time' in 1 row \(6\)"):
        fit(wilms, formula=formula)


def test_estimators_refuse_what_they_cannot_use(wilms):
    wilms["early"] = wilms["event"] * (wilms["time"] < 400)
    other = "Surv(time, early) ~ age"
    assert fit(wilms, formula=other).converged
    with pytest.raises(ValueError, match=r"own endpoint.*weighted estimator"):
        fit(wilms, formula=other, estimator="borgan-ii")
    with pytest.raises(ValueError, match="'weighted' or 'borgan-iii'"):
        fit(wilms, estimator="prentice")
    with pytest.raises(ValueError, match=r"needs a CaseCohort.*weighted estimator"):
        fit(wilms, tp.Stratified(wilms, "subcohort"), estimator="lin-ying")
    with pytest.raises(ValueError, match="Use 'design'"):
        fit(wilms).model.fit("nonrobust")
    with pytest.raises(ValueError, match=r"no chance.*SieveCoxPH"):
        fit(wilms, tp.Bernoulli.draw(wilms, wilms["advanced"] / 2, rng=1))


@pytest.mark.parametrize("design", [None, "case-cohort"])
@pytest.mark.parametrize("kind", ["no events", "only early events", "perfect order"])
def test_separation_is_named_and_withheld(wilms, kind, design):
    wilms["odd"] = {
        "no events": (wilms["event"] == 0) & (wilms["id"] % 9 == 0),
        "only early events": (wilms["event"] == 1) & (wilms["time"] < 40),
        "perfect order": -wilms["time"],
    }[kind].astype(float)
    model = tp.CoxPH.from_formula("Surv(time, event) ~ odd + age", wilms, design and declare(wilms))
    with pytest.warns(tp.TwoPhaseWarning) as caught:
        result = model.fit()
    assert caught[0].category is tp.SeparationWarning
    assert caught[0].filename == __file__
    assert "monotone in 'odd'" in str(result.summary())
    assert result.conf_int().loc["odd"].isna().all()
    assert np.isnan(
        [result.pvalues["odd"], result.wald_test_terms().table.loc["odd", "pvalue"]]
    ).all()
    assert np.isfinite([result.bse["age"], result.t_test("age").sd.item()]).all()


def test_no_convergence_is_reported(wilms):
    with pytest.warns(tp.ConvergenceWarning):
        result = tp.CoxPH.from_formula(FORMULA, wilms).fit(maxiter=1)
    assert not result.converged
    assert "did not converge" in str(result.summary())


def test_missing_rows_are_counted_with_no_design(wilms):
    wilms.loc[:4, "age"] = np.nan
    wilms["status"] = (wilms["event"] + 1).mask(wilms.index == 9)
    formula = "Surv(time, status == 2) ~ center(age)"
    with pytest.warns(tp.MissingDataWarning, match="Dropped 6 rows"):
        result = tp.CoxPH.from_formula(formula, wilms).fit()
    assert "Dropped 6 rows" in str(result.summary())
    assert_allclose(result.params, tp.CoxPH.from_formula(formula, wilms.dropna()).fit().params)


def test_weights_far_from_the_cohort_are_reported(wilms):
    with pytest.warns(tp.WeightWarning, match="sum to 1,336, far from the 4,028"):
        design = tp.Bernoulli(wilms, "subcohort", 0.5)
    assert "far from" in str(fit(wilms, design).summary())
