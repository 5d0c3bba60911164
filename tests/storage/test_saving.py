"""What a saved file holds, and what happens when it, or its surroundings, are not as they were."""

import copy
import io
import json
import pickle
import stat
import subprocess
import sys
import uuid
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import twophase as tp
from tests.contract.case import cohort
from tests.contract.test_contract import CASES
from twophase._storage.schema import RECORDS
from twophase._storage.stored import CLASSES, Stored, attributes_of, to_document
from twophase.designs.base import Design

SURVIVAL = "Surv(time, event) ~ x + z"
PROFILES = pd.DataFrame({"x": [-1.0, 0.4, 2.0], "z": [0.0, 1.0, -0.5]})


def saved(fit, **options):
    stream = io.BytesIO()
    fit.save(stream, **options)
    return stream.getvalue()


def reopened(fit, **options):
    return tp.load_results(io.BytesIO(saved(fit, **options)))


def case_cohort(data, id="id"):
    return tp.CaseCohort.draw(data, "event", size=200, id=id, rng=1)


def with_secrets(data):
    number = pd.factorize(data["id"])[0]
    names = [f"Patient {n}" for n in number]
    return data.assign(patient_name=names, insurance=number + 0.123456789)


@pytest.mark.parametrize("name", CASES)
def test_a_fit_holds_only_the_columns_that_it_used(name):
    content = saved(CASES[name].fit("x + z", with_secrets(CASES[name].data())))
    for secret in (b"Patient", b"insurance", b"patient_name", np.float64(7.123456789).tobytes()):
        assert secret not in content


def test_nor_does_a_design_with_no_id_bring_others():
    data = with_secrets(cohort())[["insurance", "time", "event", "x", "z"]]
    fit = tp.CoxPH.from_formula(SURVIVAL, data, case_cohort(data, None)).fit()
    for item in (fit, tp.evaluate(fit, 4), fit.design):
        assert b"insurance" not in pickle.dumps(item)
    assert_allclose(reopened(fit).model.rebuild().fit().bse, fit.bse)


def test_a_copy_keeps_every_column():
    fit = tp.CoxPH.from_formula(SURVIVAL, cohort()).fit()
    assert list(copy.deepcopy(fit).model.frame) == list(cohort())


def test_statsmodels_opens_a_fit(tmp_path):
    fit = tp.CoxPH.from_formula(SURVIVAL, cohort()).fit()
    fit.save(tmp_path / "fit")
    assert str(sm.load(tmp_path / "fit").summary()) == str(fit.summary())


COLUMNS = {
    "Arrow lists": lambda n: pd.array([[1, 2]] * n, pd.ArrowDtype(pa.list_(pa.int64()))),
    "Arrow numbers": lambda n: pd.array([None, *range(n - 1)], "int64[pyarrow]"),
    "Arrow text": lambda n: pd.array([None, *"a" * (n - 1)], pd.ArrowDtype(pa.string())),
    "uint64": lambda n: np.arange(n, dtype=np.uint64) + np.uint64(2**63),
    "nullable uint64": lambda n: pd.array([None, *range(2**63, 2**63 + n - 1)], "UInt64"),
    "nullable flags": lambda n: pd.array([None, *[True] * (n - 1)], "boolean"),
    "empty numbers": lambda n: pd.array([None] * n, "Float64"),
    "decimals": lambda n: [Decimal(i) / 8 for i in range(n)],
    "UUIDs": lambda n: [uuid.UUID(int=i) for i in range(n)],
    "bytes": lambda n: [b"%d" % i for i in range(n)],
    "zoned times": lambda n: pd.date_range("2020-03-01", periods=n, tz="Europe/Oslo"),
    "periods": lambda n: pd.period_range("2020-01", periods=n, freq="M"),
    "intervals": lambda n: pd.interval_range(0, n),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_what_saves_opens(kind):
    column = pd.Series(COLUMNS[kind](700))
    fit = tp.CoxPH.from_formula(SURVIVAL, cohort().assign(other=column)).fit()
    assert_array_equal(reopened(fit).params, fit.params)
    again = tp.restore(to_document(column))
    assert_array_equal(again.isna(), column.isna())
    assert again.dropna().tolist() == column.dropna().tolist()


@pytest.mark.parametrize("kind", ["uint64", "decimals", "UUIDs", "bytes", "zoned times"])
def test_ids_of_any_kind(kind, tmp_path):
    data = cohort().assign(id=COLUMNS[kind](700))
    design = case_cohort(data)
    design.save(tmp_path / "design.json")
    fits = [
        tp.CoxPH.from_formula(SURVIVAL, data[::-1], own).fit()
        for own in (design, tp.load_design(tmp_path / "design.json"))
    ]
    assert_array_equal(fits[0].bse, fits[1].bse)
    assert reopened(fits[0]).influence.index.equals(fits[0].influence.index)


def fit_with_own_function(terms="shrink(x) + z"):
    def shrink(x):
        return np.minimum(x, 1.0)

    return tp.CoxPH.from_formula(f"Surv(time, event) ~ {terms}", cohort()).fit(), shrink


OWN_TERMS = ["shrink(x) + z", "scale(shrink(x)):z", "x.map(shrink) + z", "C(shrink(x) == 1) + z"]


@pytest.mark.parametrize("remove_data", [False, True])
@pytest.mark.parametrize("terms", OWN_TERMS)
def test_the_users_function_is_asked_for_and_checked(terms, remove_data):
    fit, original = fit_with_own_function(terms)
    again = reopened(fit, remove_data=remove_data)
    assert str(again.summary()) == str(fit.summary())
    again = reopened(again)
    with pytest.raises(ValueError, match="needs your own 'shrink'"):
        again.predict(PROFILES)
    for shrink in (lambda x: np.minimum(x, 1.1), lambda x: 2 * original(x)):  # noqa: B007
        with pytest.raises(ValueError, match="'shrink' is not what this fit used"):
            again.absolute_risk(PROFILES, 4, intervals=False)
    shrink = original  # noqa: F841 (the formula finds it here)
    assert_array_equal(again.predict(PROFILES), fit.predict(PROFILES))


def test_a_function_whose_variables_have_changed_does_not_predict():
    cap = 1.0

    def shrink(x):
        return np.minimum(x, cap)

    fit = tp.CoxPH.from_formula("Surv(time, event) ~ shrink(x) + z", cohort()).fit()
    cap = 2.0
    for again in (lambda: fit.predict(PROFILES), lambda: tp.evaluate(fit, cv=3)):
        with pytest.raises(ValueError, match="'shrink' is not what this fit used"):
            again()


@pytest.mark.parametrize("size", [60, 700])
def test_the_check_of_a_function_keeps_no_subjects_values(size):
    def odd(names):
        return names.str[-1].astype(int) % 2

    def year(dates):
        return dates.dt.year - 1950

    data = cohort(size)
    data["name"] = "PATIENT" + data["id"].astype(str)
    data["born"] = pd.Timestamp("1940-01-01") + pd.to_timedelta(data["id"] % 997 * 7, "D")
    by_name = tp.GLM.from_formula("y ~ odd(name)", data).fit()
    by_date = tp.GLM.from_formula("y ~ year(born)", data).fit()
    assert_array_equal(reopened(by_name).predict(data), by_name.predict(data))
    stream = io.BytesIO()
    by_name.save(stream, remove_data=True)
    assert b"PATIENT" not in stream.getvalue()
    with pytest.raises(ValueError, match="cannot be shown"):
        pickle.loads(stream.getvalue()).predict(data)
    again = reopened(by_date, remove_data=True)
    [check] = again.model.terms.formula.checks.values()
    assert not check.rows["born"].isin(data["born"]).any()
    assert_array_equal(again.predict(data), by_date.predict(data))


@pytest.mark.parametrize("name", CASES)
def test_a_model_without_its_data_says_so(name):
    fit = reopened(CASES[name].fit("x + z"), remove_data=True)
    with pytest.raises(ValueError, match="remove_data"):
        fit.model.fit()
    if name.endswith("cox"):
        with pytest.raises(ValueError, match="remove_data"):
            fit.absolute_risk(PROFILES, 3)


def at_module_level(x):
    return np.sqrt(np.abs(x))


def test_a_function_that_can_be_imported_is_found():
    fit = tp.CoxPH.from_formula("Surv(time, event) ~ at_module_level(x)", cohort()).fit()
    scope = {"again": reopened(fit), "rows": PROFILES}
    assert_array_equal(eval("again.predict(rows)", scope), fit.predict(PROFILES))


def test_workers_get_the_users_function():
    fit, _ = fit_with_own_function()
    analyses = {"own": lambda data, rng: fit.model.rebuild(data).fit()}
    found = tp.simulate(cohort(), analyses, replicates=2, rng=1, n_jobs=2, progress=False)
    assert found.failures.empty


@pytest.mark.parametrize("definition", ["", "def shrink(x): return np.minimum(x, 2.0)"])
def test_format_1_gives_no_risk_from_another_function(definition):
    """The file was written by 0.1.0, from ``np.minimum(x, 1.0)`` under that name."""
    script = f"""
import numpy as np, twophase as tp
{definition}
fit = tp.load_results({str(Path(__file__).parent / "own-function-1.pickle")!r})
print(round(fit.params.iloc[0], 4))
try:
    fit.predict({{"x": 3.0, "z": 0.0}})
except ValueError as error:
    print(error)
def shrink(x): return np.minimum(x, 1.0)
fit = tp.load_results({str(Path(__file__).parent / "own-function-1.pickle")!r})
print(round(fit.predict({{"x": 3.0, "z": 0.0}})[0], 4))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    estimate, refusal, prediction = output.stdout.splitlines()
    assert "'shrink'" in refusal
    assert estimate == prediction


def test_a_reopened_sieve_gives_its_risks_without_fitting(monkeypatch):
    data = cohort()
    fit = tp.SieveCoxPH.from_formula(SURVIVAL, data, case_cohort(data), expensive="x").fit()
    again = reopened(fit)
    assert again.lr_test("x") == pytest.approx(fit.lr_test("x"))
    again = reopened(fit)
    monkeypatch.setattr(tp.SieveCoxPH, "solve", None)
    assert_array_equal(again.absolute_risk(PROFILES, [2, 5]), fit.absolute_risk(PROFILES, [2, 5]))


def test_a_sieve_that_fits_otherwise_is_not_mixed_with_the_saved_one():
    data = cohort()
    model = tp.SieveCoxPH.from_formula(SURVIVAL, data, case_cohort(data), expensive="x")
    with pytest.warns(tp.ConvergenceWarning):
        unfinished = model.fit(maxiter=1)
    with pytest.raises(ValueError, match="no longer gives the saved"):
        reopened(unfinished).lr_test("x")


@pytest.mark.parametrize("model", [tp.CoxPH, tp.ConditionalLogit])
def test_a_reopened_bootstrap_draws_nothing(model, monkeypatch):
    data = cohort()
    design = tp.NestedCaseControl.draw(data, "time", "event", id="id", rng=1)
    fit = model.from_formula(SURVIVAL, data, design).fit("bootstrap", replicates=20, rng=1)
    again, risks = reopened(fit), fit.absolute_risk(PROFILES, [2, 5])
    monkeypatch.setattr(tp.NestedCaseControl, "replicate", None)
    assert_allclose(again.absolute_risk(PROFILES, [2, 5]), risks, rtol=1e-9)


def test_a_reopened_fit_takes_the_columns_that_it_lacks_as_data():
    data = cohort().assign(surrogate=lambda d: d["x"] + np.sin(d["id"]))
    fit = tp.CoxPH.from_formula(SURVIVAL, data, case_cohort(data)).fit()
    again, shuffled = reopened(fit), data.sample(frac=1, random_state=1).reset_index(drop=True)
    with pytest.raises(ValueError, match=r"surrogate.*data="):
        tp.rake(again, "x ~ surrogate")
    raked = tp.rake(fit, "x ~ surrogate")
    assert_allclose(tp.rake(again, "x ~ surrogate", data=shuffled).bse, raked.bse)
    with pytest.raises(ValueError, match="'z' is not what the model was fitted to"):
        tp.rake(again, "x ~ surrogate", data=data.assign(z=-data["z"]))

    with pytest.raises(ValueError, match=r"group.*data="):
        tp.evaluate(again, 4, censoring="~ group")
    for options in ({}, {"cv": 3, "rng": 1}):
        own = tp.evaluate(fit, 4, censoring="~ group", **options)
        given = tp.evaluate(again, 4, censoring="~ group", data=shuffled, **options)
        assert_allclose(given.to_frame(), own.to_frame())

    larger = fit.model.from_formula(f"{SURVIVAL} + group", data, fit.design).fit()
    own = tp.added_value(fit, larger, 4, censoring="~ group")
    given = tp.added_value(again, reopened(larger), 4, censoring="~ group", data=shuffled)
    assert str(given.summary()) == str(own.summary())


def test_a_reopened_competing_fit_asks_for_the_id_that_it_did_not_use():
    data = cohort().assign(died=lambda d: (d["event"] == 0) & (d["id"] % 5 == 0))
    fit = tp.CoxPH.from_formula(SURVIVAL, data, case_cohort(data)).fit()
    death = tp.CoxPH.from_formula("Surv(time, died) ~ z", data).fit()
    with pytest.raises(ValueError, match=r"rebuild\(data, id='id'\)"):
        fit.absolute_risk(PROFILES, 4, competing=reopened(death))
    mended = reopened(reopened(death).model.rebuild(data, id="id").fit())
    risks = (fit.absolute_risk(PROFILES, 4, competing=own) for own in (death, mended))
    assert_allclose(*risks)


@pytest.mark.skipif(sys.platform == "win32", reason="has neither modes nor plain links")
def test_the_mode_is_kept_and_a_link_is_followed(tmp_path):
    design, key, link = case_cohort(cohort()), tmp_path / "key.json", tmp_path / "link.json"
    key.touch(0o600)
    link.symlink_to(key)
    tp.pull_list(design, 40, rng=1).save(link, overwrite=True)
    assert link.is_symlink()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert len(tp.load_pull_list(key).key) == design.sample_size


def test_a_missing_folder_and_a_cut_file_are_named(tmp_path):
    design = case_cohort(cohort())
    fit = tp.CoxPH.from_formula(SURVIVAL, cohort(), design).fit()
    for item, load in ((design, tp.load_design), (fit, tp.load_results)):
        with pytest.raises(ValueError, match=r"folder .*nowhere does not exist"):
            item.save(tmp_path / "nowhere" / "file")
        item.save(tmp_path / "file")
        whole = (tmp_path / "file").read_bytes()
        for size in (0, 1, 50, len(whole) // 2, len(whole) - 1):
            (tmp_path / "cut").write_bytes(whole[:size])
            with pytest.raises(ValueError, match="damaged"):
                load(tmp_path / "cut")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda fields: fields.pop("inclusion"), "lacks 'inclusion'"),
        (lambda fields: fields.update(weights=1), "unknown field, 'weights'"),
        (
            lambda fields: fields.update(cohort_size="700"),
            "'cohort_size' of its case-cohort design",
        ),
        (lambda fields: fields.update(inclusion=fields["cell_sizes"]), "'inclusion'"),
        (lambda fields: fields["is_case"].update(array=[1], shape=[1]), "'is_case'.* length"),
        (lambda fields: fields["cohort"].update(record="plan"), "may need a later release"),
        (lambda fields: fields["inclusion"].pop("dtype"), "damaged"),
    ],
)
def test_the_schema_is_checked_on_loading(damage, message, tmp_path):
    case_cohort(cohort()).save(tmp_path / "design.json")
    document = json.loads((tmp_path / "design.json").read_text())
    damage(document["content"]["fields"])
    (tmp_path / "design.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=message):
        tp.load_design(tmp_path / "design.json")


class GLM(tp.GLM):
    title = "My own regression"


class Bernoulli(tp.Bernoulli):
    pass


def test_a_users_subclass_reopens_as_itself(tmp_path):
    model = GLM.from_formula("y ~ x", cohort())
    model.remark = "kept"
    again = reopened(model.fit())
    assert (type(again.model), again.model.remark) == (GLM, "kept")
    assert type(reopened(tp.GLM.from_formula("y ~ x", cohort()).fit()).model) is tp.GLM
    Bernoulli.draw(cohort(), 0.5, id="id", rng=1).save(tmp_path / "design.json")
    assert type(tp.load_design(tmp_path / "design.json")) is Bernoulli


def test_a_users_class_that_is_missing_is_asked_for(tmp_path, monkeypatch):
    content = saved(GLM.from_formula("y ~ x", cohort()).fit())
    monkeypatch.delitem(globals(), "GLM")
    with pytest.raises(ValueError, match=r"test_saving.GLM'. Define or import"):
        tp.load_results(io.BytesIO(content))
    path = tmp_path / "design.json"
    Bernoulli.draw(cohort(), 0.5, id="id", rng=1).save(path)
    path.write_text(path.read_text().replace("test_saving.Bernoulli", "other.Bernoulli"))
    with pytest.raises(ValueError, match=r"your own class .*other.Bernoulli"):
        tp.load_design(path)


def test_a_second_run_is_kept_from_a_checkpoint(tmp_path):
    path, refusals = tmp_path / "run.jsonl", []
    second = (
        "import sys, twophase as tp; tp.simulate(lambda rng: 0, {'a': lambda c, rng: rng.random()}, "
        "replicates=50, checkpoint=sys.argv[1])"
    )

    def analysis(cohort, rng):
        if not refusals:
            refusals.append(
                subprocess.run([sys.executable, "-c", second, path], capture_output=True)
            )
        return rng.random()

    options = {"rng": 1, "checkpoint": path, "progress": False}
    first = tp.simulate(lambda rng: 0, {"a": analysis}, replicates=5, **options)
    assert b"Another run is writing the checkpoint" in refusals[0].stderr
    assert len(path.read_text().splitlines()) == 6
    resumed = tp.simulate(lambda rng: 0, {"a": analysis}, replicates=5, **options)
    pd.testing.assert_frame_equal(resumed.to_frame(), first.to_frame())


def subclasses(cls):
    return [own for child in cls.__subclasses__() for own in (child, *subclasses(child))]


def test_every_record_has_a_class_and_every_final_class_a_record():
    assert set(CLASSES) == set(RECORDS)
    for cls in subclasses(Stored):
        if cls.__module__.startswith("twophase.") and not cls.__subclasses__():
            assert CLASSES[cls._tag] is cls


def test_no_attribute_is_left_out_of_its_record():
    archive = zipfile.Path(Path(__file__).parent / "version-1.zip")
    files = [*archive.iterdir(), *(archive / "supplement").iterdir()]
    fits = [case.fit("x + z") for case in CASES.values()]
    pending = [*fits, *(fit.design for fit in fits if isinstance(fit.design, Design))]
    pending += [pickle.loads(f.read_bytes()) for f in files if f.suffix == ".pickle"]
    while pending:
        item = pending.pop()
        if isinstance(item, Stored):
            state = item._state()
            unsaved = set(state) - set(attributes_of(type(item)).values())
            assert unsaved <= {"order_checks"}, type(item)
            pending += state.values()
        elif isinstance(item, list):
            pending += item
