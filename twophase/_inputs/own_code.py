"""The user's own functions and modules, which a saved file names and does not hold."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Bools
from twophase._storage.stored import Stored
from twophase._support.messages import some
from twophase._support.warnings import caller_frame

_LIBRARIES = ("builtins", "formulaic", "math", "numpy", "pandas", "patsy", "scipy", "statsmodels")
_FEW_VALUES = 64
_EXAMPLES = 256
_COMMON = 5  # rows that share a value, for it to identify nobody


def is_own_code(value: Any) -> bool:
    """Say whether a value is a function or module that could be another when a file is reopened."""
    if not (callable(value) or isinstance(value, ModuleType)) or isinstance(value, np.ufunc):
        return False
    path = _path_of(value)
    return path.partition(".")[0] not in _LIBRARIES or _imported(path) is not value


def _path_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def _imported(path: str) -> Any:
    with suppress(AttributeError, ImportError, ValueError):
        return pkgutil.resolve_name(path)
    return None


@dataclass(frozen=True)
class OwnCode(Stored, tag="own code"):
    """What a function or module was called, and the path by which it could be imported."""

    name: str
    path: str

    @classmethod
    def of(cls, name: str | None, value: Any) -> OwnCode:
        """Describe a function or module, by default under its own name."""
        path = _path_of(value)
        own = path.rpartition(".")[2]
        return cls(name or (own if own.isidentifier() else "function"), path)

    def find(self) -> Any:
        """Return what has that name where the user is, or else that path."""
        frame, _ = caller_frame()
        scope = frame.f_globals | frame.f_locals
        found = scope.get(self.name)
        found = found if callable(found) or isinstance(found, ModuleType) else _imported(self.path)
        if found is None:
            raise ValueError(
                f"This needs your own {self.name!r}, which a saved fit does not hold. Define or "
                "import it here under that name, as it was for the fit."
            )
        return found


def example_rows(columns: Mapping[str, pd.Series]) -> pd.DataFrame:
    """Make up rows that span some columns, on which code can be tried."""
    examples, generator = {}, np.random.default_rng(0)
    for name, column in columns.items():
        values = column.drop_duplicates()
        has_many = len(values) > min(_FEW_VALUES, max(len(column) // _COMMON, 12))
        if values.dtype == np.float64 and has_many:
            finite = column[np.isfinite(column)]
            knots = [float(f"{q:.3g}") for q in finite.quantile(np.linspace(0, 1, 17))]
            made_up = np.interp(np.linspace(0.1, 15.9, _EXAMPLES), np.arange(17), knots)
            gaps = [np.nan] * bool(column.isna().any())
            values = pd.Series([*gaps, *(made_up if (finite % 1).any() else made_up.round())])
        elif has_many:
            values = _common_or_made_up(column)
        # Each column has its own order, so that a row's values never came together.
        examples[name] = values.array.take(generator.permutation(_EXAMPLES) % len(values))
    return pd.DataFrame(examples)


def _common_or_made_up(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "mM":
        return pd.Series(
            pd.interval_range(*column.quantile([0.02, 0.98]), periods=_EXAMPLES).mid
        ).dt.floor("D")
    return column[column.isin(column.value_counts().index[:_EXAMPLES])].drop_duplicates()


def has_rare_values(examples: pd.DataFrame, data: Rows) -> Bools:
    """Flag the examples with a value that some of the data's rows have, but only a few."""
    is_rare = np.zeros(len(examples), dtype=bool)
    for name, column in examples.items():
        counts = data.cleaned(str(name)).value_counts()
        is_rare |= column.isin(counts.index[counts.between(1, _COMMON - 1)]).to_numpy()
    return is_rare


def changed_code(names: list[str], what: str = "it") -> ValueError:
    """Return the refusal of the user's code that no longer gives what it gave."""
    return ValueError(
        f"{some(names)} is not what this fit used: {what} now gives other values. Define it, and the "
        "variables that it reads, as they were; or make the model again."
    )
