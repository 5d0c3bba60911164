"""Columns that an analysis of a fit needs, and that the fit's own frame may lack."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import (
    SINGLE_PRECISION,
    NoColumnError,
    check_frame,
    get_column,
    has_column,
)
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.rows import Rows
from twophase._inputs.snapshot import snapshot
from twophase._inputs.subjects import column_name
from twophase._numerics.arrays import Ints
from twophase._support.messages import some
from twophase.models.base import Model


class OtherRowsError(ValueError):
    """A frame that is not of the rows that a model was fitted to."""


def read_formula_for(model: Model, text: str) -> Formula:
    """Bind a formula to the frame that a model holds."""
    try:
        formula = Formula.read(text, model.frame)
        for name in formula.columns:
            get_column(model.frame, name, "formula")
    except NoColumnError as error:
        raise NoColumnError(
            f"{error} A reopened fit holds only the columns that it used: give the cohort as data=."
        ) from None
    return formula


def with_columns_of(model: Model, data: pd.DataFrame) -> Model:
    """Return a model whose frame also has the other columns of ``data``, matched by id or index."""
    check_frame(data)
    frame, design = model.frame, model.design
    id = column_name(frame, model.options.get("id")) if design is None else design.subjects.id_name
    held = [name for name in model.columns_used if name in frame.columns]
    own, given = frame.index, data.index
    if id is not None and has_column(data, id) and get_column(frame, id, "id").is_unique:
        own, given = (pd.Index(get_column(each, id, "id")) for each in (frame, data))
        held = [name for name in held if name in data.columns]
    places = np.arange(len(own))
    if not own.equals(given):
        places = given.get_indexer(own) if given.is_unique else np.full(len(own), -1)
    if (places < 0).any():
        raise OtherRowsError(
            f"data= must hold, once each, the rows that the model was fitted to, and lacks or "
            f"repeats {some(own[places < 0])}."
        )
    aligned = data.take(places).set_axis(frame.index)
    for name in held:
        if name not in data.columns or not _agrees(name, frame, aligned, model.sample.rows):
            raise OtherRowsError(
                f"In data=, {name!r} is not what the model was fitted to. Give the same rows, with "
                "the same values in the model's columns."
            )
    kept = frame.loc[:, ~frame.columns.isin(data.columns) | frame.columns.isin(held)]
    further = aligned.loc[:, ~aligned.columns.isin(kept.columns)]
    return model._replace(frame=snapshot(pd.concat([kept, further], axis=1)))


def _agrees(name: Any, frame: pd.DataFrame, other: pd.DataFrame, analysed: Ints) -> bool:
    before, now = (Rows(each, analysed).cleaned(name) for each in (frame, other))
    known = before.notna().to_numpy()
    if before.dtype == now.dtype == np.float64:
        return bool(np.allclose(before[known], now[known], rtol=SINGLE_PRECISION, atol=0))
    return np.array_equal(*(each[known].astype(str).to_numpy() for each in (before, now)))
