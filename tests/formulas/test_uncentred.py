"""Powers and products of a year give the centred fit's answer."""

import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.formulas.studies import MODELS, cohort, fit, model

TERMS = pytest.mark.parametrize("terms", ["x + V + I(V**2)", "age * V + x"])


def both(make, terms):
    return [make(terms.replace("V", name)) for name in ("year", "since")]


@TERMS
@pytest.mark.parametrize("name", MODELS)
def test_every_model(name, terms):
    raw, centred = both(lambda own: fit(name, own), terms)
    last = len(raw.model.terms.names) - 1
    error = centred.bse.iloc[last]
    if "imputed" in name:  # the draws differ, so the models that they come from are compared
        joints = [own.model.chain.imputers[0].joint for own in (raw, centred)]
        estimates = [
            (j.objective.outcome.basis @ j.params[: j.objective.split])[last] for j in joints
        ]
        assert_allclose(*estimates, rtol=0, atol=0.1 * error)  # the default's Monte Carlo error
    else:
        assert_allclose(raw.params.iloc[last], centred.params.iloc[last], rtol=0, atol=0.01 * error)
        assert_allclose(raw.bse.iloc[last], error, rtol=0.005)
        assert_allclose(raw.params["x"], centred.params["x"], rtol=0.001)


@TERMS
def test_risks_and_the_bootstrap(terms):
    rows = cohort()[:5]
    for use in (
        lambda own: fit("Cox", own).absolute_risk(rows, 1)[["risk", "lower", "upper"]],
        lambda own: fit("GLM", own).get_prediction(rows).summary_frame(),
        lambda own: model("Cox", own).fit("bootstrap", replicates=10, rng=1).bse.iloc[-1],
        lambda own: tp.rake(fit("Cox", own), impute="x ~ age").params.iloc[-1],
    ):
        assert_allclose(*both(use, terms), rtol=2e-3)
