"""What was saved in each format version still opens, and gives the same numbers."""

import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.storage.readings import classes_in, design_numbers, fit_numbers, load, read, undecoded
from twophase._storage.schema import FORMAT_VERSION, RECORDS

HERE = Path(__file__).parent
ARCHIVES = [zipfile.Path(HERE / f"version-{n + 1}.zip") for n in range(FORMAT_VERSION)]
# Users only ever get subclasses of these.
ABSTRACT = {
    *("Design", "AdjustedDesign", "CellDesign", "IndependentDesign", "MatchedRows"),
    *("Model", "SieveModel", "Results", "SurvivalResults", "SieveResults"),
}


def label(file):
    return f"{Path(file.root.filename).stem}-{file.at}"


def saved(suffix):
    files = [file for archive in ARCHIVES for file in archive.iterdir() if file.suffix == suffix]
    return pytest.mark.parametrize("file", files, ids=[label(file) for file in files])


def numbers_when_saved(file):
    return json.loads((file.parent / "numbers").read_text("utf-8"))[file.name]


@saved(".json")
def test_designs(file, tmp_path):
    (tmp_path / file.name).write_bytes(file.read_bytes())
    design = tp.load_design(tmp_path / file.name)
    assert_allclose(design_numbers(design), numbers_when_saved(file), rtol=1e-8)
    assert "Cohort" in str(design.summary())
    with (file.parent / "cohort.csv").open("rb") as text:
        cohort = pd.read_csv(text)
    assert sorted(design.to_frame()["id"]) == list(cohort["id"])
    if not isinstance(design, tp.ResidualExtremes):
        assert tp.CoxPH.from_formula("Surv(time, event) ~ x", cohort, design).fit().converged


@saved(".pickle")
def test_results(file):
    with file.open("rb") as stream:
        fit = tp.load_results(stream)
    assert_allclose(fit_numbers(fit), numbers_when_saved(file), rtol=1e-6)
    assert "std err" in str(fit.summary())


def supplement(archive, name):
    return json.loads((archive / "supplement" / name).read_text("utf-8"))


READINGS = [
    pytest.param(archive / name, reading, values, id=f"{label(archive / name)}-{reading}")
    for archive in ARCHIVES
    for name, readings in supplement(archive, "numbers").items()
    for reading, values in readings.items()
]


@pytest.mark.parametrize(("file", "reading", "when_saved"), READINGS)
def test_intervals_tests_and_predictions(file, reading, when_saved):
    assert_allclose(read(load(file), reading), when_saved, rtol=1e-6, atol=1e-12, equal_nan=False)


def held_in(archive):
    files = [*archive.iterdir(), *(archive / "supplement").iterdir()]
    return set().union(*(classes_in(file) for file in files if file.suffix in (".json", ".pickle")))


def test_every_class_of_format_1_is_held():
    bases, held = supplement(ARCHIVES[0], "classes"), held_in(ARCHIVES[0])
    only_bases = {base for name in held for base in bases[name]} - held
    assert held | only_bases == set(bases)
    assert only_bases == ABSTRACT


def test_every_released_record_is_held_and_unchanged():
    released = supplement(ARCHIVES[-1], "schema")
    assert set(released) - held_in(ARCHIVES[-1]) == {"design", "model", "fit"}
    assert {tag: RECORDS[tag] for tag in released} == released


@pytest.mark.parametrize("estimator", ["self-prentice", "borgan-i"])
def test_ties_that_format_1_ignored_are_read_as_breslows(estimator):
    document = undecoded(ARCHIVES[0] / "Prentice.pickle")
    model = document["content"]["state"]["_results"]["state"]["model"]["state"]
    options = model["options"]
    assert model["ties"] == "efron"
    model["estimator"] = options["items"][options["keys"].index("estimator")] = estimator
    assert tp.restore(document).model.rebuild().fit().facts["Ties"] == "Breslow"
