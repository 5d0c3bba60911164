"""What the default sieve conditions on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.tilt.terms import independent_rows
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some
from twophase.designs.base import Design
from twophase.missing.conditioning import (
    FEWEST_IN_LEVEL,
    Observed,
    Selected,
    Variable,
    gather_conditions,
)

MEASURED_PER_CONDITION = 15
_ALWAYS_ALLOWED = 3


@dataclass(frozen=True, eq=False)
class Conditions(Stored, tag="sieve conditions"):
    """The default sieve's variables (by subjects), and the selection variables that are tested instead."""

    values: Floats
    sources: list[str]  # the name of each row's variable
    outside: list[str]  # those that are not in the model
    merged: list[str]  # those with levels that have too few measured subjects
    outcome_dependent: dict[str, Floats]

    @property
    def names(self) -> list[str]:
        """The variables' names, each once."""
        return list(dict.fromkeys(self.sources))


def choose_conditions(
    modelled: list[Variable],
    auxiliary: list[Variable] | None,
    independent: list[str],
    design: Design | None,
    numbers: Ints,
    observed: Observed,
    outcome_columns: list[str],
    measured: Bools,
) -> Conditions:
    """Choose the variables. With ``auxiliary``, the user vouches that selection used no others."""
    for variable in (*modelled, *(auxiliary or ())):  # before any indicators are allocated
        if variable.codes is not None and not set(variable.sources) & set(independent):
            levels = np.count_nonzero(np.bincount(variable.codes[measured]) >= FEWEST_IN_LEVEL)
            _check_count(int(levels) - 1, int(measured.sum()), [variable.name])
    selected = Selected(design, numbers, observed, outcome_columns)
    endpoint, is_vouched = selected.other_endpoint(), auxiliary is not None
    if endpoint is not None and endpoint.relation in ("contains", "excludes") and not is_vouched:
        raise ValueError(
            f"The sample was drawn on {endpoint.name!r}, whose cases include "
            f"{counted(endpoint.codes.sum(), 'subject')} without this model's event. The sieve "
            "cannot allow for an endpoint that contains or excludes the model's. Use a weighted "
            "estimator; or, if those subjects' events are unrelated to the expensive covariates, "
            "pass auxiliary=[]."
        )
    overlaps = [endpoint.variable] if endpoint and endpoint.relation == "overlaps" else []
    declare = (
        "Name those variables in auxiliary=, or pass auxiliary=[] if the formula has them all."
    )
    every, names, merged, dependent = gather_conditions(
        [*modelled, *overlaps, *(auxiliary or ())],
        independent,
        selected,
        measured,
        None if is_vouched else declare,
    )
    if endpoint is not None and not overlaps:
        dependent[repr(endpoint.name)] = selected.levels(endpoint.codes)
    kept = independent_rows(every[:, measured])
    if len(kept) < len(independent_rows(every)):
        merged += [names[row] for row in np.setdiff1d(independent_rows(every), kept)]
    used = list(dict.fromkeys(names[row] for row in kept))
    _check_count(len(kept), int(measured.sum()), used)
    in_model = {name for each in modelled for name in (each.name, *each.sources)}
    return Conditions(
        every[kept],
        [names[row] for row in kept],
        outside=[name for name in used if name not in in_model],
        merged=list(dict.fromkeys(merged)),
        outcome_dependent={} if is_vouched else dependent,
    )


def _check_count(count: int, measured: int, names: list[str]) -> None:
    most = max(measured // MEASURED_PER_CONDITION, _ALWAYS_ALLOWED)
    if count > most:
        raise ValueError(
            f"The default sieve would condition on {count:,} columns ({some(names)}), and with "
            f"{measured:,} measured subjects it is valid for at most {most:,}. List in "
            "independent= those that are unrelated to the expensive covariates, give a sieve=, or "
            "use a weighted estimator."
        )
