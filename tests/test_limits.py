"""Requests past a size limit are refused, and ordinary ones succeed, under a cap on memory."""

import os
import subprocess
import sys

import pytest

CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30, 3 * 2**30))
import numpy as np, pandas as pd, twophase as tp

data = tp.datasets.breast_cohort(200_000, rng=1)
follow_up, formula = ("time", "event"), "Surv(time, event) ~ marker + age"
design = tp.CaseCohort.draw(data, "event", fraction=0.1, id="id", rng=1)
cox = tp.CoxPH.from_formula
fit = cox(formula, data, design).fit()
assert fit.absolute_risk(data, [5, 10])["se"].notna().all()
visits = pd.DataFrame({"id": 1, "visit": range(3000), "y": np.arange(3000) % 2})
imputation = {"model": tp.CoxPH, "impute": "marker ~ age"}
surface = "Surv(time, event) ~ bs(marker, df=12):bs(age, df=20)"
splines = "bs(age, df=4) + bs(id, df=4) + bs(id % 99, df=4)"

for request in [
    lambda: cox("Surv(time, event) ~ C(id)", data),
    lambda: cox("Surv(time, event) ~ bs(age, df=50000)", data),
    lambda: tp.GLM.from_formula("event ~ C(id % 300) * C(id % 299)", data),
    lambda: tp.Stratified(data, "event", cohort_size=10**12),
    lambda: fit.absolute_risk(data, np.linspace(1, 20, 1000)),
    lambda: tp.split_follow_up(data, *follow_up, at=np.linspace(0.01, 20, 5000)),
    lambda: cox(formula, data, design).fit("bootstrap", replicates=10**9),
    lambda: tp.NestedCaseControl.draw(data, *follow_up, controls_per_case=50_000, rng=1),
    lambda: tp.kaplan_meier(data, *follow_up, by="id"),
    lambda: tp.calibration(data, outcome="event", risk=data["age"] / 100, groups=10**6),
    lambda: tp.SieveCoxPH.from_formula(formula, data, design, expensive="marker", sieve="C(id)").fit(),
    lambda: tp.MultipleImputation.from_formula(formula, data, design, **imputation).fit(10**5),
    lambda: tp.MultipleImputation.from_formula(surface, data, design, **imputation).fit(),
    lambda: tp.SieveCoxPH.from_formula(formula, data, design, expensive="marker", sieve=splines),
    lambda: cox("Surv(time, event) ~ C(id % 200)", data[:2000]).fit("bootstrap", replicates=10**6),
    lambda: tp.MarginalizedTransition.from_formula("y ~ 1", visits, id="id", visit="visit"),
    lambda: tp.simulate(data, {"cox": lambda cohort, rng: fit}, replicates=10**9),
    lambda: tp.datasets.breast_cohort(10**10),
    lambda: tp.datasets.lung_cohort(10**10),
]:
    try:
        request()
    except ValueError as error:
        print(error)
    else:
        print("accepted")
"""

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "dask", "distributed", "pyarrow", "openpyxl"]))
import twophase as tp

fit = tp.CoxPH.from_formula("Surv(time, event) ~ age", tp.datasets.wilms()).fit()
print(fit.summary())
try:
    fit.plot()
except ImportError as error:
    print(error)
"""


def run(script):
    # Each BLAS thread reserves address space, which the cap would count.
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=one_thread, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_limits_hold_under_a_cap_on_memory():
    messages = run(CAPPED)
    assert len(messages) == 19
    assert [message for message in messages if "limit" not in message] == []


def test_a_missing_extra_names_itself():
    assert "'plot' extra" in run(WITHOUT_EXTRAS)[-1]
