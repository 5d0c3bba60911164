"""statsmodels' families as plain data that can be saved, and the outcomes that each allows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from statsmodels.genmod import families
from statsmodels.genmod.families import links

from twophase._inputs.columns import (
    as_groups,
    as_indicator,
    as_numbers,
    holds_numbers,
    refuse_rows,
    truth_of,
)
from twophase._numerics.arrays import Floats
from twophase._storage.stored import Stored

_BY_NAME = {"binomial": "Binomial", "gaussian": "Gaussian", "poisson": "Poisson", "gamma": "Gamma"}
_FAMILIES = {
    "Binomial": (),
    "Gamma": (),
    "Gaussian": (),
    "InverseGaussian": (),
    "NegativeBinomial": ("alpha",),
    "Poisson": (),
    "Tweedie": ("var_power", "eql"),
}
_PLAIN_LINKS = (
    "Cauchy CLogLog Identity InversePower InverseSquared Log LogC Logit LogLog Probit Sqrt"
)
_LINKS = dict.fromkeys(_PLAIN_LINKS.split(), ()) | {
    "NegativeBinomial": ("alpha",),
    "Power": ("power",),
}
_ALIASES = {name.lower(): name for name in _LINKS}


@dataclass(frozen=True, eq=False)
class GLMFamily(Stored, tag="family"):
    """The names of a family and its link in statsmodels, and the arguments of each."""

    name: str
    arguments: dict[str, Any]
    link: str
    link_arguments: dict[str, Any]

    @classmethod
    def read(cls, family: Any) -> GLMFamily:
        """Read one of statsmodels' families, or its name. None is the Gaussian."""
        if isinstance(family, GLMFamily):
            return family
        family = "gaussian" if family is None else family
        if isinstance(family, str) and family.lower() in _BY_NAME:
            family = getattr(families, _BY_NAME[family.lower()])
        if isinstance(family, type) and issubclass(family, families.Family):
            family = family()
        name = type(family).__name__
        if name not in _FAMILIES or type(family) is not getattr(families, name):
            raise ValueError(
                f"family must be one of statsmodels' own, such as sm.families.Binomial(), or one of "
                f"{', '.join(map(repr, _BY_NAME))}; got {family!r}."
            )
        kind = type(family.link)
        link = _ALIASES.get(kind.__name__.lower().replace("_", ""))
        if link is None or kind.__module__ != links.__name__:
            raise ValueError(f"The link must be one of {', '.join(_LINKS)}; got {kind.__name__}.")
        if link == "Probit" and family.link.dbn is not links.Probit().dbn:
            raise ValueError(
                "Probit(dbn=) is not available: the probit link is the normal distribution's. "
                "Logit, Cauchy, CLogLog and LogLog are the links of other distributions."
            )
        return cls(
            name,
            {key: getattr(family, key) for key in _FAMILIES[name]},
            link,
            {key: getattr(family.link, key) for key in _LINKS[link]},
        )

    @cached_property
    def family(self) -> families.Family:
        """The family as statsmodels has it."""
        link = getattr(links, self.link)(**self.link_arguments)
        return getattr(families, self.name)(link=link, check_link=False, **self.arguments)

    @property
    def description(self) -> str:
        """The family and link in a few words."""
        arguments = "".join(f", {key} = {value}" for key, value in self.arguments.items())
        return f"{self.name}{arguments}, {self.link.lower()} link"

    @property
    def has_scale(self) -> bool:
        """Whether the dispersion is estimated, rather than 1."""
        return self.name not in ("Binomial", "Poisson", "NegativeBinomial")

    @property
    def ratio_name(self) -> str | None:
        """What the exponential of a coefficient is, if it is anything."""
        if self.link == "Log":
            return "risk ratio" if self.name == "Binomial" else "ratio of means"
        return "odds ratio" if self.link == "Logit" else None

    def mean(self, eta: Floats) -> Floats:
        """Apply the inverse link, without overflow however large the linear predictor."""
        with np.errstate(over="ignore"):
            if self.link == "CLogLog":
                return -np.expm1(-np.exp(eta))
            return expit(eta) if self.link == "Logit" else self.family.link.inverse(eta)

    def slope(self, eta: Floats) -> Floats:
        """Return the derivative of ``mean``."""
        with np.errstate(over="ignore"):
            if self.link == "Logit":
                return expit(eta) * expit(-eta)
            return self.family.link.inverse_deriv(eta)

    def bend(self, eta: Floats) -> Floats:
        """Return the derivative of ``slope``."""
        if self.link == "Logit":
            return -self.slope(eta) * np.tanh(eta / 2)
        return self.family.link.inverse_deriv2(eta)

    def read_outcome(self, column: pd.Series) -> Floats:
        """Read a complete outcome, and refuse values that the family does not allow."""
        if self.name == "Binomial" or _is_dichotomy(column):
            y = as_indicator(column).astype(np.float64)
        else:
            y = as_numbers(column).copy()
        refuse_rows(np.isinf(y), column, "is infinite")
        advice = f"The {self.name} family does not allow that."
        if self.name in ("Gamma", "InverseGaussian"):
            refuse_rows(y <= 0, column, "is not positive", advice)
        elif self.name != "Gaussian":
            refuse_rows(y < 0, column, "is negative", advice)
        if y.min() == y.max() and (self.name == "Binomial" or self.has_scale or y[0] == 0):
            raise ValueError(f"{column.name!r} is {y[0]:g} in all the rows analysed.")
        return y


def _is_dichotomy(column: pd.Series) -> bool:
    """Say whether text is yes/no, or two words such as case and control."""
    if holds_numbers(column):
        return False
    labels = as_groups(column).labels
    two_words = len(labels) == 2 and all(str(label).isalpha() for label in labels)
    return two_words or all(truth_of(label) is not None for label in labels)
