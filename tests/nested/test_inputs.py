"""Data as users bring it gives the clean result, or an error that names the cause."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.nested.cohorts import cohort, declare, draw

RULES = {"entry": "entry", "match": "sex", "caliper": {"bmi": 4}}
FORMULA = "Surv(entry, time, event) ~ x + z"
conditional = tp.ConditionalLogit.from_formula
quietly = pytest.mark.filterwarnings("ignore::twophase.WeightWarning")


def every_result(data, sets):
    design = declare(data, sets=sets, **RULES)
    fits = [m.from_formula(FORMULA, data, design).fit() for m in (tp.CoxPH, tp.ConditionalLogit)]
    rows = sets.dropna(how="all").merge(data.reset_index(drop="id" in data), on="id")
    fits.append(conditional("case ~ x + z", rows, groups="set").fit())
    options = {"entry": "entry", "by": "sex", "design": design}
    curves = tp.cumulative_incidence(data, "time", "event", "death", **options).to_frame(6)
    drawn = draw(data, **RULES).sample_weights
    return np.concatenate([*(f.tvalues for f in fits), curves.to_numpy().ravel(), np.sort(drawn)])


def through(write, read):
    def round_trip(frame):
        file = io.BytesIO()
        write(frame, file)
        return read(io.BytesIO(file.getvalue()))

    return lambda *frames: [round_trip(frame) for frame in frames]


def yes_no(column):
    return column.map({1: " Yes", 0: "no "})


def with_blank_row(frame):
    return frame.reindex([*frame.index, -1])


CHANGES = {
    "shuffled": lambda d, s: (d.sample(frac=1, random_state=0), s[::-1]),
    "id as the index": lambda d, s: (d.set_index("id"), s),
    "multi-level index": lambda d, s: (d.set_index([d["site"].rename("a"), d.index]), s),
    "text ids": lambda d, s: [f.assign(id="P" + f["id"].astype(str)) for f in (d, s)],
    "text sets": lambda d, s: (d, s.assign(set="set " + s["set"].astype(str))),
    "words": lambda d, s: (d.assign(event=yes_no(d["event"])), s.assign(case=yes_no(s["case"]))),
    "nullable": lambda d, s: (d.convert_dtypes(), s.convert_dtypes()),
    "arrow": lambda d, s: [f.convert_dtypes(dtype_backend="pyarrow") for f in (d, s)],
    "unused level": lambda d, s: (d.assign(sex=pd.Categorical(d["sex"], [*"fmx"])), s),
    "stray spaces": lambda d, s: (d.assign(sex=d["sex"].mask(d["site"] == 0, d["sex"] + " ")), s),
    "blank rows": lambda d, s: (with_blank_row(d.drop(columns="high")), with_blank_row(s)),
    "rounding": lambda d, s: (d.assign(time=d["time"] + 1e-10 * d["x"]), s),
    "a caliper in 4 bytes": lambda d, s: (d.astype({"bmi": "float32"}), s),
    "a caliper far from 0": lambda d, s: (d.assign(bmi=d["bmi"] + 2000), s),
    "unmeasured": lambda d, s: (d.assign(x=d["x"].where(d["id"].isin(s["id"]))), s),
    "csv": through(pd.DataFrame.to_csv, pd.read_csv),
    "excel": through(pd.DataFrame.to_excel, pd.read_excel),
    "stata": through(
        lambda frame, file: frame.rename(columns={"case": "case_"}).to_stata(file),
        lambda file: pd.read_stata(file).drop(columns="index").rename(columns={"case_": "case"}),
    ),
    "parquet": through(pd.DataFrame.to_parquet, pd.read_parquet),
    "scaled": lambda d, s: (d.assign(x=d["x"] * 1e-6, z=d["z"] * 1e6 + 2000), s),
}


@quietly
@pytest.mark.parametrize("name", CHANGES)
def test_the_same_as_clean_input(name):
    data = cohort()
    sets = draw(data, **RULES).sets
    changed = CHANGES[name](data, sets)
    before = [frame.copy() for frame in changed]
    assert_allclose(every_result(*changed), every_result(data, sets), rtol=1e-6)
    for pair in zip(changed, before, strict=True):
        pd.testing.assert_frame_equal(*pair)


@quietly
def test_an_event_at_time_zero_has_a_set_and_a_jump():
    data = cohort()
    data.loc[0, ["time", "event"]] = 0, 1
    design = draw(data)
    assert design.sets.loc[0, ["id", "set_time", "at_risk"]].tolist() == [100, 0, len(data)]
    fit = conditional("Surv(time, event) ~ 1", data, design).fit()
    assert_allclose(fit.baseline_cumulative_hazard(0), 1 / len(data))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"event": lambda d: d["event"] + 1}, {}, "event == 2"),
        ({"event": 0}, {}, "no subject as a case"),
        ({"time": pd.Timestamp("2020-01-01")}, {}, "Subtract a start date"),
        ({"time": -1.0}, {}, "negative"),
        ({"entry": 5.0}, {"entry": "entry"}, "is not before"),
        ({"id": 1}, {}, "overlap"),
        ({"sex": lambda d: d["sex"].shift()}, {"match": "sex"}, "'sex' is missing in 1 row"),
        ({"bmi": lambda d: d["bmi"].shift()}, {"caliper": {"bmi": 1}}, "'bmi' is missing"),
        ({"bmi": "<20"}, {"caliper": {"bmi": 1}}, "'<20'"),
        ({}, {"caliper": {"bmi": -1}}, "half-width"),
        ({}, {"caliper": 2}, "half-width"),
        ({}, {"controls_per_case": 0}, "whole number"),
        ({}, {"controls_per_case": 1.5}, "whole number"),
        ({}, {"controls_per_case": "x"}, "whole number for each case"),
        ({}, {"cases": 1000}, "the cohort has"),
        ({}, {"counter_match": "site"}, "controls_per_case=2"),
        ({}, {"counter_match": "x"}, "2 to 100 levels"),
        ({}, {"per_level": 1}, "counter_match="),
        ({}, {"weights": "x"}, "weights"),
    ],
)
def test_a_draw_refuses(change, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw(cohort().assign(**change), **options)


def test_too_many_controls_are_refused_before_they_are_drawn():
    with pytest.raises(ValueError, match="limit is 20,000,000"):
        draw(tp.datasets.breast_cohort(50_000, rng=0), controls_per_case=10**12)


@quietly
def test_a_declaration_refuses():
    data = cohort()
    design = draw(data, match="sex")
    sets = design.sets
    for options, message in [
        ({"sets": sets, "match": "site"}, r"In \d+ sets \(\d.*not eligible"),
        ({"sets": pd.concat([sets, sets[1:2]])}, r"1 set \(1\).*twice"),
        ({"sets": sets[1:]}, r"1 set \(1\).*no case"),
        ({"sets": sets.assign(case=1)}, "no event"),
        ({"sets": sets.assign(set=1).drop_duplicates("id").query("case == 1")}, "event time"),
        ({"sets": sets.assign(id=sets["id"] + 1000)}, "whom the data lacks"),
        ({"sets": sets.drop(columns="case")}, "columns set, id and case"),
        ({"sampled": design.sampled}, "controls_per_case="),
        ({"sampled": design.sampled & (data["event"] == 0), "controls_per_case": 1}, "not marked"),
        ({"sampled": design.sampled, "controls_per_case": 1, "match": "bmi"}, "no case's control"),
    ]:
        with pytest.raises(ValueError, match=message):
            declare(data, **options)
    with pytest.raises(ValueError, match="only the sampled rows"):
        declare(data[design.sampled], sets=sets)


def test_a_wrong_number_of_controls_is_reported():
    data = cohort(2000).assign(entry=0)
    with pytest.warns(tp.WeightWarning, match="number of controls"):
        design = declare(data, sampled=draw(data).sampled, controls_per_case=2)
    assert "number of controls" in " ".join(design.notes)


@quietly
@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"match": "sex"}, "closer in 'sex' than"),
        ({"caliper": {"bmi": 2}}, "closer in 'bmi', 'born' than"),
        ({"counter_match": "high"}, "always differ in 'high'"),
    ],
)
def test_matching_that_was_left_out_of_a_declaration_is_reported(rules, message):
    data = cohort(2000).query("time > 1")
    data["born"] = pd.Timestamp("1950-01-01") + pd.to_timedelta(data["bmi"], "D")
    drawn = draw(data, **rules)
    design = declare(data, sets=drawn.sets)
    assert any(message in concern for concern in design.diagnose(data).concerns)
    [column] = rules["caliper"] if "caliper" in rules else rules.values()
    with pytest.warns(tp.WeightWarning, match=f"in {column!r}.*badly biased"):
        tp.CoxPH.from_formula(f"Surv(entry, time, event) ~ x + {column}", data, design).fit()
    # Columns that came from the draw or from the laboratory raise no alarm.
    batches = drawn.sets.groupby("id")["set"].first() // 10
    after = data.assign(
        w=drawn.weights,
        sampled=drawn.sampled,
        x=data["x"].where(drawn.sampled, -99),
        z=data["z"].where(drawn.sampled),
        batch=data["id"].map(batches).fillna(-1),
        label=data["id"].astype(str),
    )
    assert (
        not declare(after, sets=drawn.sets, **rules)
        .diagnose(after)
        .to_frame()["concern"]["matching"]
    )


@quietly
@pytest.mark.parametrize("entry", [None, "entry"])
def test_numbers_at_risk_from_several_strata_are_reported(entry):
    data = cohort(1000)
    sets = draw(data, entry=entry, match="site").sets.merge(data)
    options = {"groups": "set", "time": "set_time", "at_risk": "at_risk"}
    fit = conditional("case ~ x", sets, **options).fit()
    assert "at_risk jumps" in str(fit.summary())
    assert "once for each stratum" in fit.diagnose().concerns[0]
    with pytest.warns(tp.WeightWarning, match="once for each stratum"):
        fit.absolute_risk(sets[:1], 3, start=1)
    assert "at_risk" not in str(
        conditional("case ~ x + strata(site)", sets, **options).fit().summary()
    )


def test_a_stratum_with_no_case_is_reported():
    data = cohort()
    away = (data["event"] == 0) & (data["time"] > 5) & (data["site"] == 0)
    data["centre"] = np.where(away, "away", "home")
    with pytest.warns(tp.WeightWarning, match="centre = 'away'"):
        design = draw(data, match="centre")
    fit = tp.CoxPH.from_formula(FORMULA + " + strata(centre)", data, design).fit()
    for summary in (design.summary(), fit.summary()):
        assert f"{away.sum()} subjects ({away.mean():.1%})" in str(summary)


@quietly
def test_conditional_logit_refuses():
    data = cohort()
    design = draw(data, entry="entry", match="sex")
    sets = design.sets.merge(data)
    failed = data.assign(x=data["x"].mask(data["site"] == 0))
    indicated = declare(
        data, entry="entry", match="sex", sampled=design.sampled, controls_per_case=1
    )
    for arguments, message in [
        (("Surv(entry, time, death) ~ x", data, design), "own endpoint.*CoxPH"),
        (("Surv(time - entry, event) ~ x", data, design), "time scale"),
        (("Surv(time / (2 - event), event) ~ x", data, design), "not at risk"),
        ((f"{FORMULA} + sex", data, design), "'sex.*constant within matched sets"),
        ((f"{FORMULA} + I(x + z)", data, design), "collinear"),
        ((f"{FORMULA} + strata(site)", data, design), "strata"),
        ((FORMULA, failed, design), r"Counts by stratum \(sex, event\).*subset="),
        ((FORMULA, data.assign(time=data["time"] + 1), design), "'time' is not what"),
        ((FORMULA, data, design.calibrate("~ z", data)), "neither calibrated nor adjusted"),
        ((FORMULA, data, tp.CaseCohort.draw(data, "event", 50, rng=1)), "NestedCaseControl"),
        ((FORMULA, data, indicated), "without sets="),
        (("case ~ x", sets), "groups="),
    ]:
        with pytest.raises(ValueError, match=message):
            conditional(*arguments).fit()
    with pytest.raises(ValueError, match="'at_risk' differs"):
        conditional("case ~ x", sets.assign(at_risk=sets["id"]), groups="set", at_risk="at_risk")
    with pytest.raises(ValueError, match="constant in a set"):
        conditional("case ~ x + strata(site)", sets, groups="set")
    with pytest.raises(ValueError, match="time= and at_risk="):
        conditional("case ~ x", sets, groups="set").fit().absolute_risk(data, 5)
    fit = conditional(FORMULA, data, design).fit()
    with pytest.raises(ValueError, match="newdata needs 'sex'"):
        fit.absolute_risk(data[["x", "z"]], 5, 1)
    with pytest.raises(ValueError, match="'other'"):
        fit.absolute_risk(data.assign(sex="other"), 5, 1)
    with pytest.raises(ValueError, match="start="):
        fit.absolute_risk(data, 5)


@quietly
def test_a_baseline_that_would_miss_cases_is_refused():
    data = cohort()
    sets = draw(data).sets.merge(data)
    sets.loc[0, "x"] = np.nan
    with pytest.warns(tp.MissingDataWarning, match="1 row"):
        lost = conditional("case ~ x", sets, groups="set", time="time", at_risk="at_risk").fit()
    assert lost.facts["Sets with no case, left out"] == 1
    by_rule = conditional("Surv(time, event) ~ x", data, draw(data, cases=data["site"] > 0)).fit()
    for fit, message in ((lost, "every case's set"), (by_rule, "sets for all the cases")):
        with pytest.raises(ValueError, match=message):
            fit.baseline_cumulative_hazard(5)


@quietly
def test_curves_refuse():
    data = cohort()
    design = draw(data)
    with pytest.raises(ValueError, match="adjust_for_nonresponse"):
        tp.kaplan_meier(
            data, "time", "event", by=data["sex"].where(data["site"] > 0), design=design
        )
    with pytest.raises(TypeError, match="one time"):
        tp.kaplan_meier(data, "time", "event", start=[1, 2])
    with pytest.raises(ValueError, match="came first"):
        tp.cumulative_incidence(data, "time", "event", data["event"] | data["death"])
    with pytest.raises(ValueError, match="limit is 1,000"):
        tp.kaplan_meier(cohort(2000), "time", "event", by="x")
    with pytest.raises(ValueError, match="Sieve"):
        tp.kaplan_meier(
            data, "time", "event", design=tp.ResidualExtremes.draw(data, "x", 50, rng=1)
        )
    with pytest.warns(tp.MissingDataWarning, match="1 row"):
        tp.kaplan_meier(data, "time", "event", by=data["sex"].shift())
