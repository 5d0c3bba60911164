"""The codes that blind a pull list: drawn for one list, and checked when they come back."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import get_column, refuse_rows
from twophase._numerics.arrays import Bools, Ints
from twophase._support.messages import counted, some
from twophase._support.parallel import draw_entropy

_SMALLEST = 10**8  # nine random digits, with no leading zero to lose
_MODULUS = 97  # ISO 7064's check digits, which show any one wrong digit and any two swapped


def draw_codes(
    count: int, contents: Iterable[Iterable[Any]], rng: np.random.Generator
) -> list[str]:
    """Draw codes from the seed and from the list's ``contents``, so that no other list has them."""
    digest = hashlib.sha256(str(draw_entropy(rng)).encode())
    for values in contents:
        digest.update(json.dumps([_plain(value) for value in values]).encode())
    own = np.random.default_rng(int.from_bytes(digest.digest()))
    numbers = 100 * (_SMALLEST + own.choice(9 * _SMALLEST, count, replace=False))
    return [f"S{number}" for number in (numbers + _MODULUS + 1 - numbers % _MODULUS).tolist()]


def _plain(value: Any) -> str:
    """Write a value alike whether a file gave it as 7, 7.0 or "7"."""
    return str(value).strip().removesuffix(".0")


def find_places(sheet: pd.DataFrame, results: pd.DataFrame, on: str) -> Ints:
    """Return each result's row of the list, and refuse results that contradict the list."""
    column = get_column(results, on, "on")
    refuse_rows(column.isna().to_numpy(), column, "is missing", "Every result needs its code.")
    codes = pd.Index(column.astype(str).str.strip().str.upper())
    places = pd.Index(sheet["code"]).get_indexer(codes)
    if (places < 0).any():
        raise ValueError(
            f"results has {counted((places < 0).sum(), 'code')} that this list does not "
            f"({some(codes[places < 0])}). {_unknown_advice(codes, places < 0, sheet['code'])}"
        )
    if codes.has_duplicates:
        repeated = codes[codes.duplicated()].unique()
        raise ValueError(
            f"results has several rows for {counted(len(repeated), 'code')} ({some(repeated)}). "
            "Average replicate assays, or keep one."
        )
    loosely = {str(own).strip().lower(): own for own in sheet.columns[::-1]}
    for name in results.columns:
        own = name if name in sheet else loosely.get(str(name).strip().lower())
        if own is not None and name != on:
            _check_returned(get_column(results, name, "results"), sheet[own], places, codes)
    return places


def _unknown_advice(codes: pd.Index, unknown: Bools, listed: pd.Series) -> str:
    whole = {code.lstrip("S0"): code for code in listed}
    for code in codes[unknown]:
        meant = whole.get(_plain(code).lstrip("S0"))
        if meant is not None:
            return (
                f"{code!r} looks like {meant!r} without its S or its leading zeros. Restore them, "
                "and keep the codes as text."
            )
    if unknown.mean() > 0.5:
        return (
            "Codes belong to one list, and these seem to be another's. Merge with the key that was "
            "saved when they were sent: load_pull_list opens it."
        )
    return "Check them against the tubes, or remove the laboratory's own samples."


def _check_returned(returned: pd.Series, listed: pd.Series, places: Ints, codes: pd.Index) -> None:
    """Refuse a returned copy of one of the list's columns that belongs to other codes."""
    known = _comparable(listed)
    given, expected = _comparable(returned), known[places]
    filled = returned.notna().to_numpy() & (given != "")
    recognised = pd.Index(given).isin(known)
    wrong = filled & (given != expected)
    if listed.name not in ("batch", "position"):
        wrong &= recognised  # a spreadsheet may have rewritten a date or a long barcode
    elif _is_shifted(given[filled], expected[filled]):  # as when standards fill the first wells
        return
    elif not recognised.any():  # the laboratory's own labels, such as "Plate 2" or a well
        within = pd.Series(given).where(filled).groupby(expected).transform("first")
        wrong &= given != within.to_numpy()
    if wrong.any():
        first = np.flatnonzero(wrong)[0]
        raise ValueError(
            f"In results, {returned.name!r} contradicts the list for {counted(wrong.sum(), 'code')} "
            f"({some(codes[wrong])}): the first has {_plain(returned.iloc[first])}, and was listed "
            f"with {_plain(listed.iloc[places[first]])}. Either one column was sorted without the "
            "others, or these results are of another list. Go back to the laboratory's original "
            "file and the key that was saved. Rename the column only if the laboratory confirms "
            "that it moved the specimens, and that each value is beside its own code."
        )


def _is_shifted(given: np.ndarray, expected: np.ndarray) -> bool:
    one, other = (pd.to_numeric(own, errors="coerce") for own in (given, expected))
    return len(given) > 0 and bool(np.ptp(one - other) == 0)


def _comparable(column: pd.Series) -> np.ndarray:
    """Return text without what a spreadsheet may add or drop: a quote, leading zeros, ".0"."""
    texts = (_plain(value).upper().removeprefix("'") for value in column.tolist())
    return np.array([text.lstrip("0") or text[:1] for text in texts], dtype=object)
