"""What was saved in each format version still opens, and gives the same numbers."""

import json
import zipfile

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.storage.archive import HERE, design_numbers, fit_numbers
from twophase._support.storage import FORMAT_VERSION

ARCHIVES = [zipfile.Path(HERE / f"version-{n + 1}.zip") for n in range(FORMAT_VERSION)]


def saved(suffix):
    files = [file for archive in ARCHIVES for file in archive.iterdir() if file.suffix == suffix]
    return pytest.mark.parametrize("file", files, ids=[file.name for file in files])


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
