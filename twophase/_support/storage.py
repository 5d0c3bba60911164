"""Plain, versioned state for everything that users save.

An object is stored as its class's name and its attributes, in lists, dicts, scalars and arrays.
No module path and no pandas internals are written, so files survive both a reorganisation of
this package and an upgrade of pandas. Renaming a stored class or one of its attributes changes
the format: raise ``FORMAT_VERSION`` and migrate in ``restore``.
"""

from __future__ import annotations

import datetime
import importlib
import json
import os
import uuid
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

FORMAT_VERSION = 1
_CLASSES: dict[str, type[Stored]] = {}


class Stored:
    """A class whose attributes are saved. Cached properties and ``_transient`` names are not."""

    _transient: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        known = _CLASSES.setdefault(cls.__name__, cls)
        if known.__module__ != cls.__module__ and cls.__module__.startswith("twophase."):
            raise TypeError(f"Two stored classes are called {cls.__name__}.")

    def _state(self) -> dict[str, Any]:
        cls: type = type(self)
        derived = _derived_names(cls)
        return {name: value for name, value in vars(self).items() if name not in derived}

    def _restored(self) -> None:
        """Rebuild the transient attributes."""

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        instance = object.__new__(cls)
        vars(instance).update(state)
        instance._restored()
        return instance

    def _replace(self, **attributes: Any) -> Self:
        """Return a shallow copy with some attributes changed, and nothing cached."""
        return self._from_state(self._state() | attributes)

    def __copy__(self) -> Self:
        return self._replace()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return restore, (to_document(self),)


@cache
def _derived_names(cls: type) -> frozenset[str]:
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    cached = {name for name, member in members if isinstance(member, cached_property)}
    return frozenset(cached).union(*(member for name, member in members if name == "_transient"))


def to_document(value: Any) -> dict[str, Any]:
    """Describe a value in plain state, with the version of the format."""
    return {"format": "twophase", "version": FORMAT_VERSION, "content": _Encoder().encode(value)}


def restore(document: dict[str, Any]) -> Any:
    """Rebuild an object from its saved state. Pickles of designs and results call this."""
    if not isinstance(document, dict) or document.get("format") != "twophase":
        raise ValueError("This is not something that twophase saved.")
    if document["version"] > FORMAT_VERSION:
        raise ValueError(
            f"This was saved in format version {document['version']}, and this release reads "
            f"versions up to {FORMAT_VERSION}. Upgrade twophase."
        )
    return _Decoder().decode(document["content"])


restore.__module__ = "twophase"  # the only name of ours that a pickle holds


class _Encoder:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[int, Stored]] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, Stored):
            return self._instance(value)
        if isinstance(value, (datetime.date, np.datetime64)) and value is not pd.NaT:
            kind = "date" if type(value) is datetime.date else "timestamp"
            return {kind: pd.Timestamp(value).isoformat()}
        if isinstance(value, (datetime.timedelta, np.timedelta64)):
            return {"duration": pd.Timedelta(value).isoformat()}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or value is pd.NA or value is pd.NaT:
            return None
        if isinstance(value, list):
            return [item if type(item) in (str, int) else self.encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.encode(list(value))}
        if isinstance(value, dict):
            return {"keys": self.encode(list(value)), "items": self.encode(list(value.values()))}
        if isinstance(value, np.ndarray):
            return {"objects": self.encode(value.tolist())} if value.dtype == object else value
        if isinstance(value, ModuleType):
            return {"module": value.__name__}
        return self._pandas(value)

    def _instance(self, value: Stored) -> dict[str, Any]:
        if id(value) in self.seen:
            return {"same_as": self.seen[id(value)][0]}
        number = len(self.seen)
        self.seen[id(value)] = number, value
        state = {name: self.encode(item) for name, item in value._state().items()}
        return {"class": type(value).__name__, "number": number, "state": state}

    def _pandas(self, value: Any) -> Any:
        if isinstance(value, pd.DataFrame):
            columns = [self._values(column) for _, column in value.items()]
            return {"frame": columns, "axes": self.encode(value.axes)}
        if isinstance(value, pd.Series):
            return {"series": self._values(value), "axes": self.encode([value.index, value.name])}
        if isinstance(value, pd.MultiIndex):
            levels = [self._values(value.get_level_values(i)) for i in range(value.nlevels)]
            return {"levels": levels, "names": self.encode(list(value.names))}
        if isinstance(value, pd.RangeIndex):
            return {"range": [value.start, value.stop, value.step], "name": self.encode(value.name)}
        if isinstance(value, pd.Index):
            return {"index": self._values(value), "name": self.encode(value.name)}
        if isinstance(value, pd.Interval):
            return {"interval": self.encode([value.left, value.right, value.closed])}
        if isinstance(value, pd.Period):
            return {"period": [str(value), value.freqstr]}
        return value  # a scalar, or a user's own object, such as a function in a formula

    def _values(self, values: pd.Series | pd.Index) -> Any:
        if isinstance(values.dtype, np.dtype):
            return self.encode(values.to_numpy())
        if isinstance(values.dtype, pd.CategoricalDtype):
            levels = self.encode(values.array.categories)
            return {"codes": values.array.codes, "of": levels, "ordered": values.dtype.ordered}
        if isinstance(values.dtype, pd.StringDtype) and values.dtype.na_value is not pd.NA:
            return {"text": values.to_numpy(object, na_value=None).tolist()}
        return {"inferred": self.encode(values.tolist())}


class _Decoder:
    def __init__(self) -> None:
        self.instances: dict[int, Stored] = {}

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) if isinstance(item, (dict, list)) else item for item in node]
        if not isinstance(node, dict):
            return node
        if "class" in node:
            state = {name: self.decode(item) for name, item in node["state"].items()}
            self.instances[node["number"]] = _CLASSES[node["class"]]._from_state(state)
            return self.instances[node["number"]]
        if "same_as" in node:
            return self.instances[node["same_as"]]
        if "array" in node:
            return np.array(node["array"], dtype=node["dtype"]).reshape(node["shape"])
        parts = {name: self.decode(item) for name, item in node.items()}
        return _BUILDERS[next(name for name in parts if name in _BUILDERS)](**parts)


def _frame(frame: list[Any], axes: list[pd.Index]) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(frame)), index=axes[0]).set_axis(axes[1], axis=1)


def _range(**parts: Any) -> pd.RangeIndex:
    return pd.RangeIndex(*parts["range"], name=parts["name"])


_BUILDERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda **parts: tuple(parts["tuple"]),
    "keys": lambda keys, items: dict(zip(keys, items, strict=True)),
    "objects": lambda objects: np.fromiter(objects, dtype=object, count=len(objects)),
    "module": lambda module: importlib.import_module(module),
    "date": lambda date: pd.Timestamp(date).date(),
    "timestamp": lambda timestamp: pd.Timestamp(timestamp),
    "duration": lambda duration: pd.Timedelta(duration),
    "interval": lambda interval: pd.Interval(*interval),
    "period": lambda period: pd.Period(*period),
    "inferred": lambda inferred: pd.array(inferred),
    "text": lambda text: pd.Series(text).array,  # whichever type this pandas gives text
    "codes": lambda codes, of, ordered: pd.Categorical.from_codes(codes, of, ordered),
    "index": lambda index, name: pd.Index(index, name=name, tupleize_cols=False),
    "levels": lambda levels, names: pd.MultiIndex.from_arrays(levels, names=names),
    "series": lambda series, axes: pd.Series(series, index=axes[0], name=axes[1]),
    "range": _range,
    "frame": _frame,
}


def to_json(value: Any) -> str:
    """Write a value as a line of JSON."""
    return json.dumps(to_document(value), default=_array_as_json, separators=(",", ":"))


def load_json(path: str | os.PathLike[str], kind: type, noun: str) -> Any:
    """Reopen a file that holds ``to_json`` of an object of that kind."""
    try:
        value = restore(json.loads(Path(path).read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        raise ValueError(f"{path} is not a saved {noun}, or is damaged ({error}).") from error
    if not isinstance(value, kind):
        raise ValueError(f"{path} does not hold a {noun}.")
    return value


def _array_as_json(value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{value!r} cannot be saved: use numbers, text or dates as ids and labels.")
    flat = value.ravel()
    if value.dtype.kind in "bmM":
        flat = flat.astype(np.int64)
    elif value.dtype.kind == "f" and not np.isfinite(flat).all():
        flat = np.where(
            np.isfinite(flat), flat.astype(object), flat.astype("U4")
        )  # JSON has no NaN
    return {"array": flat.tolist(), "dtype": str(value.dtype), "shape": value.shape}


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace a file in one step, so that a crash leaves either the old file or the new."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
