"""Each valid pair of design and analysis agrees with the full cohort in expectation."""

import warnings

import numpy as np
import pandas as pd
import pytest
from joblib import Parallel, delayed

import twophase as tp
from tests.matrix.cells import ANALYSES, DESIGNS, documented_cells, make_study, read

REPLICATES = 40


def replicate(number):
    warnings.simplefilter("ignore", tp.TwoPhaseWarning)
    rng = np.random.default_rng([1, number])
    whole = make_study(3000, rng)
    cohort = {name: read(analysis(whole))[0] for name, analysis in ANALYSES.items()}
    rows = []
    for design, allowed in documented_cells().items():
        study = whole.under(DESIGNS[design](whole, rng))
        for name in allowed:
            estimate, error = read(ANALYSES[name](study))
            values = zip(estimate - cohort[name], error, strict=True)
            rows += [(design, name, term, *pair) for term, pair in enumerate(values)]
    return pd.DataFrame(rows, columns=["design", "analysis", "term", "gap", "se"])


@pytest.mark.slow
def test_every_cell_is_centred_on_the_cohort():
    runs = pd.concat(Parallel(-1)(delayed(replicate)(number) for number in range(REPLICATES)))
    assert runs.notna().all(axis=None)
    cells = runs.groupby(["design", "analysis", "term"])
    table = cells["gap"].agg(["mean", "sem"]).div(cells["se"].mean(), axis=0)
    table["excess"] = table["mean"].abs() - 4 * table["sem"]
    print(f"\n{len(table)} estimates; mean gaps in standard errors")
    print(table["mean"].abs().describe(percentiles=[0.5, 0.95]).round(3))
    print(table.nlargest(15, "excess").round(3))
    # A consistent estimator keeps a bias of order 1 / n, which is a small part of its error.
    assert (table["excess"] < 0.1).all()
