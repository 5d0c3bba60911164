"""A formula's SD and quintiles, from the weights or a fitted distribution, are the cohort's."""

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from twophase._inputs.rows import Rows

pytestmark = pytest.mark.slow
COHORTS, SIZE = 200, 2000
SOURCES = {
    "weights": (tp.GLM, {}),
    "sieve": (tp.SieveGLM, {"expensive": "x"}),
    "imputation": (tp.MultipleImputation, {"model": tp.GLM, "impute": "x ~ z"}),
}


@pytest.mark.filterwarnings("ignore::twophase.TwoPhaseWarning")
@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_the_sd_and_the_top_quintile(source, skewed):
    rng, (kind, options), found = np.random.default_rng(2027), SOURCES[source], []
    for _ in range(COHORTS):
        z = rng.normal(size=SIZE)
        x = 0.4 * z + rng.normal(size=SIZE)
        x = np.exp(0.5 * x) if skewed else x
        data = pd.DataFrame({"x": x, "z": z, "y": x / x.std() + z + rng.normal(size=SIZE)})
        residual = data["y"] - np.polyval(np.polyfit(z, data["y"], 1), z)
        if source == "weights":
            design = tp.Bernoulli.draw(data, np.where(residual.abs() > 2, 0.9, 0.1), rng=rng)
        else:
            design = tp.ResidualExtremes.draw(data, residual, 400, rng=rng)
        frame = data.assign(x=data["x"].where(design.is_sampled))
        scaled, top = (
            kind.from_formula(f"y ~ {term} + z", frame, design, **options)
            .terms.covariates(Rows(data))
            .exog[:, 1]
            for term in ("scale(x)", "I(x > quantile(x, 0.8))")
        )
        found.append([1 / scaled.std(ddof=1), top.mean(), x[design.is_sampled].std() / x.std()])
    ratio, share, unweighted = np.median(found, axis=0)
    print(
        f"\n{source}, skewed {skewed}: SD {ratio:.3f}, top {share:.3f}; sample's SD {unweighted:.2f}"
    )
    assert ratio == pytest.approx(1, abs=0.05)
    assert share == pytest.approx(0.2, abs=0.02)
