"""Recognising a fit's own sample when it comes back as other data, without its design."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.columns import has_column
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Ints
from twophase._support.messages import counted
from twophase.designs.chance import BEYOND_CHANCE
from twophase.models.base import Model


def refuse_own_sample(model: Model, rows: Rows) -> None:
    """Refuse rows that all come from the model's two-phase sample, and would go unweighted.

    Ids alone do not show this, since another cohort may be numbered alike, and a reset index
    loses them. So the rows are known by their values in the formula's columns too.
    """
    if model.frame is None or model.terms is None:  # remove_data() has left nothing to compare
        return
    names = model.terms.formula.required()
    if model.design is None:
        # Only a model that integrates over missing values keeps rows that lack a variable.
        own = Rows(model.frame, model.sample.rows)
        lacking = own.missing(names)
        if not lacking:
            return
        own, id_name = own.keep(~np.logical_or.reduce(list(lacking.values()))), None
    else:
        drawn = model.design.unadjusted
        if model.design.sample_size == drawn.cohort_size:
            return
        found, numbers = drawn.cohort.locate(model.frame, model.design.is_sampled)
        own = Rows(model.frame, found.rows[drawn.is_sampled[numbers[found.codes]]])
        id_name = drawn.subjects.id_name
    if any(_all_found(key, len(own)) for key in _keys(own, rows, names, id_name)):
        raise ValueError(
            f"data= holds only subjects of the fit's own two-phase sample ({counted(len(rows), 'row')}"
            "), and with no design= they would be taken for a whole cohort. Leave out data= to "
            "judge the fit on its own study, with cv= for an honest estimate. For part of that "
            "study, give its whole frame as data=, with design= and subset=; for a subcohort alone, "
            "with design=design.subcohort."
        )


def _keys(
    own: Rows, other: Rows, names: list[str], id_name: Hashable | None
) -> Iterator[list[Ints]]:
    """Yield ways to identify a row: by all the columns, or by its label and any that varies."""
    columns = [_codes(_values(own, name), _values(other, name)) for name in names]
    yield columns
    labellings = [[rows.index.to_flat_index() for rows in (own, other)]]
    if id_name is not None and has_column(other.data, id_name):
        labellings.append([rows.column(str(id_name), "id") for rows in (own, other)])
    for labels in labellings:
        codes = _codes(*labels)
        yield from ([codes, column] for column in columns if np.ptp(column[len(own) :]))


def _values(rows: Rows, name: str) -> np.ndarray:
    """Return a column, with numbers as a file of single precision would have kept them."""
    numbers = rows.numbers(name)
    if numbers is None:
        return rows.cleaned(name).to_numpy(object)
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


def _codes(own: ArrayLike, other: ArrayLike) -> Ints:
    """Return a code for each distinct value of the two, laid end to end."""
    return pd.factorize(np.concatenate([np.asarray(own, object), np.asarray(other, object)]))[0]


def _all_found(key: list[Ints], own_count: int) -> bool:
    """Say whether the rows after the first ``own_count`` are among those, beyond chance.

    A new subject is unlike everyone seen about as often as the seen are unique (Good and Turing).
    """
    codes = np.zeros(len(key[0]), dtype=np.intp)
    for column in key:
        codes = pd.factorize(codes * (len(codes) + 1) + column)[0]
    own, other = (np.bincount(part, minlength=len(codes)) for part in np.split(codes, [own_count]))
    if (other[own == 0] > 0).any():
        return False
    # Matched sets repeat a subject, which is no further evidence.
    chance = (1 - (own == 1).sum() / own_count) ** np.minimum(other, own).sum()
    return bool(chance < BEYOND_CHANCE or (other == own).all())
