"""What must make no difference, through every design and every analysis."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.matrix.cells import (
    ANALYSES,
    COLUMNS,
    DESIGNS,
    documented_cells,
    make_study,
    read,
)

ALLOWED = documented_cells()
FIRST_CHOICES = ("CaseCohort", "NestedCaseControl", "ResponsePattern")
CELLS = [(next(d for d in FIRST_CHOICES if name in ALLOWED[d]), name) for name in ANALYSES]
CELLS += [(d, "Cox" if "Cox" in ALLOWED[d] else "sieve Cox") for d in DESIGNS if d != "CaseCohort"]
INDICATORS = ["event", "died", "assayed", "y"]
FILES = {
    "csv": (lambda frame, path: frame.to_csv(path, index=False), pd.read_csv),
    "xlsx": (lambda frame, path: frame.to_excel(path, index=False), pd.read_excel),
    "dta": (lambda frame, path: frame.to_stata(path, write_index=False), pd.read_stata),
    "parquet": (
        pd.DataFrame.to_parquet,
        lambda path: pd.read_parquet(path, dtype_backend="pyarrow"),
    ),
}


def shuffled(frame):
    frame = frame.sample(frac=1, random_state=0)
    return frame.set_axis([f"row {number}" for number in frame.index])


def typed_as_words(frame):
    words = {name: frame[name].map({0: " no", 1: "Yes"}) for name in INDICATORS if name in frame}
    return frame.assign(**words, site=pd.Categorical(frame["site"], ["east", "south", "north"]))


CHANGES = {
    "shuffled, with a text index": shuffled,
    "text ids": lambda frame: frame.assign(id=frame["id"].map("P-{:05}".format)),
    "nullable": lambda frame: frame.convert_dtypes(),
    "words and unused levels": typed_as_words,
    "empty rows": lambda frame: frame.reindex(range(-2, len(frame) + 3)),
}


@cache
def clean():
    return make_study(1200, np.random.default_rng(2))


def changed(change):
    return replace(clean(), data=change(clean().data), visits=change(clean().visits))


def analyse(whole, design, analysis):
    drawn = DESIGNS[design](whole, np.random.default_rng(3))
    return ANALYSES[analysis](whole.under(drawn))


@cache
def expected(design, analysis):
    return read(analyse(clean(), design, analysis))


@pytest.fixture(scope="module", params=[*CHANGES, *FILES])
def untidy(request, tmp_path_factory):
    if request.param in CHANGES:
        return changed(CHANGES[request.param])
    path = tmp_path_factory.mktemp("files") / f"study.{request.param}"
    write, load = FILES[request.param]

    def through_a_file(frame):
        write(frame, path)
        return load(path)

    return changed(through_a_file)


@pytest.mark.parametrize(("design", "analysis"), CELLS)
def test_untidy_data(untidy, design, analysis):
    before = untidy.data.copy(), untidy.visits.copy()
    assert_allclose(read(analyse(untidy, design, analysis)), expected(design, analysis), rtol=1e-5)
    assert untidy.data.equals(before[0])
    assert untidy.visits.equals(before[1])


@pytest.mark.parametrize(("design", "analysis"), CELLS)
def test_time_in_days(design, analysis):
    days = changed(lambda frame: frame.assign(time=frame["time"] * 365.25))
    days = replace(days, horizon=days.horizon * 365.25)
    found = read(analyse(days, design, analysis), days.horizon)
    assert_allclose(found, expected(design, analysis), rtol=1e-5)


@pytest.mark.parametrize(
    ("design", "analysis"), [c for c in CELLS if c[1] not in COLUMNS["Weights"][4:]]
)
def test_rescaled_covariates(design, analysis):
    rescaled = changed(lambda frame: frame.assign(x=frame["x"] * 1e-6, z=frame["z"] * 1e3 + 2e6))
    fit, plain = analyse(rescaled, design, analysis), analyse(clean(), design, analysis)
    for name, scale in {"x": 1e-6, "z": 1e3}.items():
        assert_allclose(fit.params[name] * scale, plain.params[name], rtol=1e-5)
        assert_allclose(fit.bse[name] * scale, plain.bse[name], rtol=1e-5)


ALLOW_FOR_LEVERAGE = ("Cox", "visits", "slope", "added value")
EVERYONE = {
    "Stratified": lambda data: tp.Stratified(
        data, data["id"] > 0, "high", cohort_size=len(data), id="id"
    ),
    "Bernoulli": lambda data: tp.Bernoulli.draw(data, 1.0, id="id"),
    "CaseCohort": lambda data: tp.CaseCohort(
        data, "event", data["id"] > 0, cohort_size=len(data), id="id"
    ),
    "CaseControl": lambda data: tp.CaseControl(
        data, "event", data["id"] > 0, cohort_size=len(data), id="id"
    ),
}


@pytest.mark.parametrize("design", EVERYONE)
@pytest.mark.parametrize("analysis", [name for name in COLUMNS["Weights"] if name != "raked"])
def test_sampling_everyone_is_no_design_with_robust_errors(design, analysis):
    plain = ANALYSES[analysis](clean())
    if hasattr(plain, "model"):
        plain = plain.model.fit("robust")
    found = ANALYSES[analysis](clean().under(EVERYONE[design](clean().data)))
    (estimates, errors), expected = read(found), read(plain)
    assert_allclose(estimates, expected[0], rtol=1e-6)
    assert_allclose(errors, expected[1], rtol=0.1 if analysis in ALLOW_FOR_LEVERAGE else 1e-6)
