"""R's frozen values on the Wilms cohort, and the design that they were made under."""

import json
from pathlib import Path

from numpy.testing import assert_allclose

import twophase as tp

R = json.loads((Path(__file__).parent / "reference.json").read_text())
TERMS = "unfavorable + advanced + age"
COX = f"Surv(time, event) ~ {TERMS}"


def case_cohort(data, **options):
    return tp.CaseCohort(data, "event", "subcohort", "local_unfavorable", id="id", **options)


def measured(data):
    """Return the cohort with the marker empty outside the sample, and the design."""
    design = case_cohort(data)
    return data.assign(unfavorable=data["unfavorable"].where(design.sampled)), design


def assert_matches_r(fit, key, errors=0.005):
    assert_allclose(fit.params, R[key]["params"], atol=1e-6)
    assert_allclose(fit.bse, R[key]["bse"], rtol=errors)


def assert_same(fit, other, rtol=1e-7):
    assert_allclose(fit.params, other.params, rtol=rtol, atol=1e-9)
    assert_allclose(fit.bse, other.bse, rtol=rtol)
