"""Columns as users bring them, read as indicators, numbers or groups."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from twophase._inputs.not_a_column import NotAColumn
from twophase._numerics.arrays import Bools, Floats, Ints, group_representatives
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some

Column: TypeAlias = str | pd.Series | np.ndarray
Columns: TypeAlias = Column | Sequence[Column]

SINGLE_PRECISION = 1e-6  # a file may have stored a column as 4-byte floats
_WORDS = {"yes": True, "no": False, "true": True, "false": False}
_SPELLINGS = _WORDS | {"y": True, "n": False, "t": True, "f": False}
_TYPED_NUMBER = re.compile(r"[-+−]?[\d.,\s]*\d[\d.,]*([eE][-+]?\d+)?\s*%?")  # noqa: RUF001
_NUMBER_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
_DATE_TYPES = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "period", "time")


class NoColumnError(ValueError):
    """A name that is not among a frame's columns."""


def check_frame(data: Any, name: str = "data") -> None:
    """Refuse anything but a DataFrame that has rows."""
    if not isinstance(data, pd.DataFrame):
        kind, advice = type(data).__name__, ""
        library = type(data).__module__.partition(".")[0]
        if library not in ("builtins", "pandas", "twophase"):
            kind = f"{library}.{kind}"
        if "to_pandas" in dir(data):
            advice = " Convert it with .to_pandas()."
        raise TypeError(f"{name} must be a pandas DataFrame; got {kind}.{advice}")
    if not len(data):
        raise ValueError(f"{name} has no rows.")


def has_column(data: pd.DataFrame, name: Hashable) -> bool:
    """Say whether a name is a column or a level of the index."""
    return name in data.columns or name in data.index.names


def get_column(data: pd.DataFrame, spec: Column, role: str) -> pd.Series:
    """Return the column that an argument stands for: a name, a Series (by index) or an array."""
    if isinstance(spec, pd.Series):
        return _aligned(spec, data.index, role)
    if not isinstance(spec, Hashable):
        if np.shape(spec) != (len(data),):
            raise ValueError(f"{role} has shape {np.shape(spec)}; the data has {len(data):,} rows.")
        return pd.Series(spec, index=data.index, name=role, copy=False)
    if spec in data.columns:
        column = data[spec]
        if column.ndim > 1:
            raise ValueError(f"The data has {column.shape[1]} columns called {spec!r}; keep one.")
        return column
    if spec is not None and spec in data.index.names:
        return data.index.get_level_values(spec).to_series(index=data.index)
    close = difflib.get_close_matches(str(spec), map(str, data.columns), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else f" It has {some(data.columns)}."
    raise NoColumnError(f"{role}: the data has no column {spec!r}.{hint}")


def _aligned(column: pd.Series, index: pd.Index, role: str) -> pd.Series:
    if not column.index.equals(index):
        if not column.index.is_unique:
            raise ValueError(f"{role} cannot be aligned with the data: its index repeats labels.")
        positions = column.index.get_indexer(index)
        if (positions < 0).any():
            raise ValueError(
                f"{role} does not line up with the data: its index lacks "
                f"{counted((positions < 0).sum(), 'row')} ({some(index[positions < 0])})."
            )
        column = column.take(positions)
    return column.rename(role) if column.name is None else column


def as_list(specs: Columns | None) -> list[Column]:
    """Return an argument that takes one column or several as a list."""
    if specs is None:
        return []
    return list(specs) if isinstance(specs, (list, tuple)) else [specs]


def blank_rows(data: pd.DataFrame) -> Bools:
    """Flag the wholly empty rows, such as a spreadsheet leaves."""
    blank = None
    for _, column in data.items():
        if column.dtype == bool:  # cannot be empty: it was computed after the file was read
            continue
        values = column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
        if blank is None:
            blank = _is_empty(values)
        else:
            blank[blank] = _is_empty(values[blank])
        if not blank.any():
            break
    return np.zeros(len(data), dtype=bool) if blank is None else blank


def _is_empty(values: Any) -> Bools:
    empty = np.array(pd.isna(values))
    if values.dtype.kind in "OU":
        empty[~empty] = values[~empty] == ""
    return empty


def refuse_rows(bad: Bools, column: pd.Series, problem: str, advice: str = "") -> None:
    """Raise an error that names the column and the rows where ``bad`` holds, if it does anywhere."""
    if bad.any():
        where = f"{counted(bad.sum(), 'row')} ({some(column.index[bad])})"
        raise ValueError(f"{column.name!r} {problem} in {where}. {advice}".rstrip())


def holds_numbers(column: pd.Series) -> bool:
    """Say whether a column holds numbers, in whatever dtype."""
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) in _NUMBER_TYPES
    return column.dtype.kind in "iuf"


def refuse_dates(column: pd.Series) -> None:
    """Refuse dates and durations where a number is needed."""
    if column.dtype.kind in "mM" or pd.api.types.infer_dtype(column) in _DATE_TYPES:
        raise TypeError(
            f"{column.name!r} holds dates or durations, not numbers. Subtract a start date and "
            "choose a unit, as in (end - start).dt.days / 365.25."
        )


def as_numbers(column: pd.Series, *, allow_missing: bool = False) -> Floats:
    """Read a column of numbers. The result may share memory with the user's frame."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        values = column.to_numpy(np.float64)
    elif column.dtype.kind == "b" or holds_numbers(column):
        values = column.to_numpy(np.float64, na_value=np.nan)
    else:
        refuse_dates(column)
        groups = as_groups(column, allow_missing=True)
        numbers = _parse(groups.labels)
        if np.isnan(numbers).any():
            raise ValueError(_text_message(column.name, groups, "correct them"))
        values = np.append(numbers, np.nan)[groups.codes]
    if not allow_missing:
        refuse_rows(np.isnan(values), column, "is missing")
    return values


def text_only_elsewhere(part: pd.Series, whole: pd.Series) -> bool:
    """Say whether some rows hold numbers, and are text only because of blanks or other rows."""
    if pd.api.types.infer_dtype(part) not in ("string", "mixed", "mixed-integer"):
        return False
    own = [label for label in part.dropna().unique() if str(label).strip()]
    if np.isnan(_parse(own[:1])).any() or np.isnan(_parse(own)).any():
        return False
    return bool(np.isnan(_parse(list(whole.dropna().unique()))).any())


def _parse(labels: list[Any]) -> Floats:
    numbers = pd.to_numeric(pd.Series(labels, dtype=object), errors="coerce")
    return np.asarray(numbers, dtype=np.float64)


def _text_message(name: Hashable, groups: Groups, advice: str) -> str:
    unreadable = np.isnan(_parse(groups.labels))
    if not unreadable.any():
        return f"{name!r} holds numbers as text ({some(groups.labels)}); {advice}."
    values = [label for label, bad in zip(groups.labels, unreadable, strict=True) if bad]
    rows = counted(groups.counts()[unreadable].sum(), "row")
    return f"{name!r} arrived as text, and is not a number in {rows} ({some(values)}); {advice}."


def refuse_numbers_as_text(name: Hashable, groups: Groups, remedy: str | None = None) -> None:
    """Refuse to make categories of text that is mostly numbers; ``remedy`` says how to ask for them."""
    numeric = np.array([bool(_TYPED_NUMBER.fullmatch(str(label))) for label in groups.labels])
    counts = groups.counts()
    if numeric.any() and (numeric.mean() >= 0.5 or counts[numeric].sum() >= counts.sum() / 2):
        remedy = remedy or f"write C({name})"
        advice = f"convert it to numbers, or {remedy} if it is a category"
        raise ValueError(_text_message(name, groups, advice))


def as_indicator(column: pd.Series) -> Bools:
    """Read a complete column of 0/1, true/false or yes/no."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        values = column.to_numpy()
        flags = values == 1
        if np.count_nonzero(flags) == np.count_nonzero(values):
            return np.asarray(flags)
    groups = as_groups(column, allow_missing=True)
    refuse_rows(groups.codes < 0, column, "is missing", "Give every row a 0 or a 1.")
    meanings = [truth_of(label) for label in groups.labels]
    if None in meanings:
        raise ValueError(_indicator_message(column.name, groups.labels))
    return np.array(meanings, dtype=bool)[groups.codes]


def _indicator_message(name: Hashable, labels: list[Any]) -> str:
    """Ask which value counts. The example is never a guess that could reverse the outcome."""
    likely = [x for x in labels if truth_of(x) or str(x).lower() in ("case", "cases", "event")]
    if all(isinstance(x, int) for x in labels) and labels[-1] - labels[0] == len(labels) - 1 < 4:
        likely = [2] if labels == [1, 2] else [x for x in labels if x]  # causes, and no codes
    values = [repr(x) for x in likely] or ["<that value>"]
    written = " or ".join(f"I({name} == {value})" for value in values)
    others = " Every other value then counts as no, so first make any code for unknown missing."
    return (
        f"{name!r} must be 0/1, true/false or yes/no, but holds {some(labels)}. Say which value "
        f"counts as yes: {f'if it is {values[0]}, ' * (len(likely) == 1)}write {written} in a "
        f"formula, or pass data[{name!r}] == {values[0]}.{others * (len(labels) > 2)}"
    )


def truth_of(label: Any) -> bool | None:
    """Return what a label means as an indicator, or None if it is not one."""
    text = str(label).strip().lower()
    return _SPELLINGS.get(text, {"0": False, "1": True}.get(text.removesuffix(".0")))


def label_key(label: Any) -> Any:
    """Return what identifies a label however it was typed: yes, TRUE and 1 are one label."""
    if isinstance(label, tuple):
        return tuple(map(label_key, label))
    if isinstance(label, str):
        text = unicodedata.normalize("NFC", label.strip())
        return _WORDS.get(text.lower(), text)
    return label


@dataclass(frozen=True, eq=False)
class Groups(Stored, NotAColumn, tag="groups"):
    """A group number for each row (-1 where missing), each group's label, and the column names."""

    _as_column = "Each subject's strata are in design.to_frame()."

    codes: Ints
    labels: list[Any]
    names: list[str]

    @classmethod
    def single(cls, size: int) -> Groups:
        """Put every row in one group."""
        return cls(np.zeros(size, dtype=np.intp), ["all"], [])

    def __len__(self) -> int:
        return len(self.labels)

    def counts(self, among: Bools | None = None) -> Ints:
        """Count each group's rows."""
        codes = self.codes if among is None else self.codes[among]
        return np.bincount(codes + 1, minlength=len(self) + 1)[1:]

    def take(self, rows: Ints | Bools) -> Groups:
        """Keep some rows, and every label."""
        return Groups(self.codes[rows], self.labels, self.names)

    def find(self, labels: Sequence[Any]) -> Ints:
        """Return the group number of each of some labels, or -1."""
        numbers = {label_key(label): number for number, label in enumerate(self.labels)}
        return np.array([numbers.get(label_key(label), -1) for label in labels], dtype=np.intp)

    def describe(self, chosen: Bools) -> str:
        """Name some groups in a message."""
        labels = some([self.labels[number] for number in np.flatnonzero(chosen)])
        return f"{', '.join(self.names)} = {labels}" if self.names else labels

    def to_index(self) -> pd.Index:
        """Return the labels as an index, with a level for each column."""
        if len(self.names) > 1:
            return pd.MultiIndex.from_tuples(self.labels, names=self.names)
        return pd.Index(self.labels, name=self.names[0] if self.names else None)

    def to_columns(self) -> dict[str, Any]:
        """Return each row's label, column by column."""
        index = self.to_index()
        return {name: index.get_level_values(i)[self.codes] for i, name in enumerate(self.names)}


def as_groups(column: pd.Series, *, allow_missing: bool = False) -> Groups:
    """Read a column of labels, in sorted or declared order, without unused ones.

    Stray spaces, the case of yes/no and true/false, and 2.0 for 2 make no difference. Empty text
    is missing.
    """
    values = column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
    codes, uniques = pd.factorize(values, sort=True)
    labels = list(pd.Index(uniques) if uniques.dtype.kind in "mM" else uniques.tolist())
    labels = [int(x) if isinstance(x, float) and x.is_integer() else x for x in labels]
    if any(isinstance(label, str) for label in labels):
        declared = isinstance(column.dtype, pd.CategoricalDtype)
        codes, labels = _merge_spellings(codes, labels, keep_order=declared)
        if not declared:
            _refuse_mixed_case(column.name, labels)
    if not allow_missing:
        refuse_rows(codes < 0, column, "is missing")
    return Groups(codes, labels, [str(column.name)])


def _merge_spellings(codes: Ints, labels: list[Any], keep_order: bool) -> tuple[Ints, list[Any]]:
    keys = [label_key(label) for label in labels]
    spelling = {
        key: label.strip() if isinstance(label, str) else label
        for key, label in zip(keys, labels, strict=True)
        if key != ""
    }
    order = list(spelling)
    if not keep_order:
        yes_no = all(isinstance(key, bool) for key in order)
        order.sort(key=lambda key: key if yes_no else str(spelling[key]))
    numbers = {key: number for number, key in enumerate(order)}
    renumbered = np.array([*(numbers.get(key, -1) for key in keys), -1], dtype=np.intp)
    return renumbered[codes], [spelling[key] for key in order]


def _refuse_mixed_case(name: Hashable, labels: list[Any]) -> None:
    """Refuse "Male" beside "male". Short labels are exempt, since "Aa" and "AA" are genotypes."""
    seen: dict[str, str] = {}
    for label in labels:
        is_word = isinstance(label, str) and len(label) > 2 and label.replace(" ", "").isalpha()
        if is_word and seen.setdefault(label.lower(), label) != label:
            raise ValueError(
                f"{name!r} holds both {seen[label.lower()]!r} and {label!r}. If they are one "
                "category, spell it one way (.str.lower()); if not, use .astype('category')."
            )


def cross(parts: Sequence[Groups], size: int) -> Groups:
    """Combine groupings; with several columns a label is a tuple. Missing in one is missing."""
    parts = [part for part in parts if part.names]
    if len(parts) < 2:
        return parts[0] if parts else Groups.single(size)
    present = np.logical_and.reduce([part.codes >= 0 for part in parts])
    combined = np.zeros(present.sum(), dtype=np.intp)
    for part in parts:
        combined, distinct = pd.factorize(combined * len(part) + part.codes[present], sort=True)
    examples = np.flatnonzero(present)[group_representatives(combined, len(distinct))]
    labels: list[tuple[Any, ...]] = [()] * len(distinct)
    for part in parts:
        own = part.labels if len(part.names) > 1 else [(label,) for label in part.labels]
        labels = [head + own[code] for head, code in zip(labels, part.codes[examples], strict=True)]
    codes = np.full(size, -1, dtype=np.intp)
    codes[present] = combined
    return Groups(codes, labels, [name for part in parts for name in part.names])
