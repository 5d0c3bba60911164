from functools import cache

import numpy as np
import pandas as pd

import twophase as tp
from tests.contract.case import Case


@cache
def _visits(subjects=300):
    rng = np.random.default_rng(20)
    subject = np.repeat(np.arange(subjects), 4)
    data = pd.DataFrame(
        {
            "id": 7_000_000 + subject,
            "visit": np.tile(np.arange(4), subjects),
            "x": rng.normal(size=subjects)[subject],
            "z": rng.normal(size=len(subject)),
            "group": rng.choice(list("abc"), subjects)[subject],
        }
    )
    model = tp.MarginalizedTransition.from_formula("~ x + z", data, id="id", visit="visit")
    return data.assign(y=model.simulate([-0.5, 0.5, 0.3, 0.8, 0.5], rng=rng))


def visits():
    return _visits().copy()


def by_pattern(data):
    return tp.ResponsePattern.draw(data, "id", "y", probabilities=(0.4, 0.9, 0.7), rng=1)


MODEL = (tp.MarginalizedTransition, "y", visits)
LAYOUT = {"id": "id", "visit": "visit"}
CASES = [
    Case("marginalized", *MODEL, options=LAYOUT, is_likelihood=True, works_in_mice=True),
    Case("marginalized-acml", *MODEL, by_pattern, LAYOUT, is_likelihood=True),
    Case("marginalized-wl", *MODEL, by_pattern, LAYOUT | {"estimator": "wl"}),
]
