"""A call with several formulas heeds what each of them needs and learns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.formulas.studies import SURVIVAL, case_cohort, cohort, visits

WOMENS_AGE = "ifelse(sex == 'f', age, 0)"


def longitudinal(data, design=None, mean="age", **options):
    options = {"id": "id", "visit": "visit", "transition": None, "latent": None} | options
    return tp.MarginalizedTransition.from_formula(f"y ~ {mean}", data, design, **options)


def curve(data):
    roles = {"time": "time", "event": "event", "score": "age", "at": 1}
    return tp.roc(data, **roles, censoring=f"~ {WOMENS_AGE}").auc.estimate


def sieve(data):
    options = {"expensive": "x", "sieve": f"C({WOMENS_AGE} > 50)"}
    return tp.SieveCoxPH.from_formula(f"{SURVIVAL} ~ x + age", data, **options).exog


@pytest.mark.parametrize(
    ("frame", "analyse"),
    [
        (lambda: visits(cohort()), lambda d: longitudinal(d, latent=f"~ {WOMENS_AGE}").exog),
        (cohort, curve),
        (cohort, sieve),
    ],
    ids=["latent", "censoring", "sieve"],
)
def test_a_row_lacks_a_column_if_any_formula_needs_it(frame, analyse):
    data = frame()
    known = data["id"] % 20 > 0
    with pytest.warns(tp.MissingDataWarning, match=f"Dropped {(~known).sum()} rows"):
        found = analyse(data.assign(age=data["age"].where(known)))
    assert_allclose(found, analyse(data[known]))


@pytest.mark.parametrize("part", ["transition", "latent"])
def test_the_summary_gives_the_scale_in_a_dependence_formula(part):
    data = visits(cohort())
    design = tp.Stratified(data, np.repeat(case_cohort().is_sampled, 2), "event", id="id")
    fit = longitudinal(data, design, **{part: "~ scale(age)"}).fit()
    (note,) = (note for note in fit.notes if "scale(age)" in note)
    assert f"{cohort()['age'].mean():.5g}" in note
