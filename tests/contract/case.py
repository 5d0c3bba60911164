"""What a model supplies to join the contract suite: a module in cases/ with a list CASES."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Case:
    """One way of fitting one model class.

    `data()` has the columns id, x (the expensive one), z (continuous) and group (a, b, c), and the
    outcome. `design(data)` declares or draws the design, with id="id".
    """

    name: str
    model: type
    response: str
    data: Callable[[], pd.DataFrame]
    design: Callable[[pd.DataFrame], object] = lambda data: None
    options: dict = field(default_factory=dict)
    fit_options: dict = field(default_factory=dict)
    is_likelihood: bool = False
    works_in_mice: bool = False
    llf_is_comparable: bool = True  # False where a likelihood-ratio test has to fit again

    def fit(self, terms, data=None, design=None):
        data = self.data() if data is None else data
        design = self.design(self.data()) if design is None else design
        model = self.model.from_formula(f"{self.response} ~ {terms}", data, design, **self.options)
        return model.fit(**self.fit_options)


@cache
def _cohort(size):
    rng = np.random.default_rng(20)
    z = rng.normal(size=size)
    x = 0.4 * z + rng.normal(size=size)
    group = rng.choice(list("abc"), size)
    eta = 0.5 * x + 0.3 * z + 0.4 * (group == "b")
    onset, censoring = rng.exponential(25 * np.exp(-eta)), rng.uniform(2, 10, size)
    return pd.DataFrame(
        {
            "id": 7_000_000 + np.arange(size),
            "time": np.minimum(onset, censoring).round(2),
            "event": (onset <= censoring).astype(int),
            "y": eta + rng.normal(size=size),
            "x": x,
            "z": z,
            "group": group,
        }
    )


def cohort(size=700):
    """A cohort with a survival or binary outcome (time, event) and a continuous one (y)."""
    return _cohort(size).copy()
