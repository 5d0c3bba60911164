"""Values as lists, dicts, scalars and arrays, so that a file holds nothing of pandas' internals."""

from __future__ import annotations

import datetime
import importlib
from collections.abc import Callable
from decimal import Decimal
from types import ModuleType
from typing import Any, ClassVar
from uuid import UUID

import numpy as np
import pandas as pd
from scipy import sparse

_AS_TEXT: dict[type, str] = {Decimal: "decimal", UUID: "uuid", datetime.time: "time of day"}


class ValueEncoder:
    """Writes each value that is not plain as a dict, one of whose keys says what it is."""

    def encode(self, value: Any) -> Any:
        """Return a value's plain form. An object of the user's own is left as it is."""
        if value is None or value is pd.NA or value is pd.NaT:
            return None
        if isinstance(value, (datetime.date, np.datetime64)):
            kind = "date" if type(value) is datetime.date else "timestamp"
            return {kind: pd.Timestamp(value).isoformat()}
        if isinstance(value, (datetime.timedelta, np.timedelta64)):
            return {"duration": pd.Timedelta(value).isoformat()}
        if isinstance(value, np.generic):
            return self.encode(value.item()) if isinstance(value, bytes) else value.item()
        if isinstance(value, list):
            return [item if type(item) in (str, int) else self.encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.encode(list(value))}
        if isinstance(value, dict):
            return {"keys": self.encode(list(value)), "items": self.encode(list(value.values()))}
        if isinstance(value, np.ndarray):
            return {"objects": self.encode(value.tolist())} if value.dtype == object else value
        if type(value) in _AS_TEXT:
            return {_AS_TEXT[type(value)]: str(value)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, ModuleType):
            return {"module": value.__name__}
        if isinstance(value, sparse.csr_array):
            return {"sparse": [value.data, value.indices, value.indptr], "size": list(value.shape)}
        return self._pandas(value)

    def _pandas(self, value: Any) -> Any:
        if isinstance(value, pd.DataFrame):
            columns = [self._column(column) for _, column in value.items()]
            return {"frame": columns, "axes": self.encode(value.axes)}
        if isinstance(value, pd.Series):
            return {"series": self._column(value), "axes": self.encode([value.index, value.name])}
        if isinstance(value, pd.MultiIndex):
            levels = [self._column(value.get_level_values(i)) for i in range(value.nlevels)]
            return {"levels": levels, "names": self.encode(list(value.names))}
        if isinstance(value, pd.RangeIndex):
            return {"range": [value.start, value.stop, value.step], "name": self.encode(value.name)}
        if isinstance(value, pd.Index):
            return {"index": self._column(value), "name": self.encode(value.name)}
        if isinstance(value, pd.api.extensions.ExtensionArray):
            return self._column(pd.Series(value))
        if isinstance(value, pd.Interval):
            return {"interval": self.encode([value.left, value.right, value.closed])}
        if isinstance(value, pd.Period):
            return {"period": [str(value), value.freqstr]}
        return value

    def _column(self, values: pd.Series | pd.Index) -> Any:
        dtype = values.dtype
        if isinstance(dtype, np.dtype):
            return self.encode(values.to_numpy())
        if isinstance(dtype, pd.CategoricalDtype):
            levels = self.encode(values.array.categories)
            return {"codes": values.array.codes, "of": levels, "ordered": dtype.ordered}
        if isinstance(dtype, pd.DatetimeTZDtype):
            return {"utc": values.array.tz_convert(None).to_numpy(), "zone": str(dtype.tz)}
        missing = np.asarray(values.isna())
        if dtype.kind in "biuf":
            numbers = np.zeros(len(values), np.asarray(values[~missing]).dtype)
            numbers[~missing] = values[~missing]
            return {"numbers": numbers, "missing": missing}
        if isinstance(dtype, pd.StringDtype):
            texts = values.to_numpy(object, na_value=None).tolist()
            return {"nullable text" if dtype.na_value is pd.NA else "values": texts}
        items = [None if gap else own for gap, own in zip(missing, values, strict=True)]
        return {"values": self.encode(items)}


def _masked(numbers: np.ndarray, missing: np.ndarray) -> Any:
    array = pd.array(numbers)
    array[missing] = pd.NA
    return array


def _frame(columns: list[Any], axes: list[pd.Index]) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(columns)), index=axes[0]).set_axis(axes[1], axis=1)


class ValueDecoder:
    """Reads what ``ValueEncoder`` wrote."""

    builders: ClassVar[dict[str, Callable[..., Any]]] = {
        "tuple": tuple,
        "keys": lambda keys, items: dict(zip(keys, items, strict=True)),
        "objects": lambda items: np.fromiter(items, dtype=object, count=len(items)),
        "array": lambda items, dtype, shape: np.array(items, dtype=dtype).reshape(shape),
        "sparse": lambda parts, size: sparse.csr_array(tuple(parts), shape=tuple(size)),
        "module": importlib.import_module,
        "bytes": bytes.fromhex,
        "decimal": Decimal,
        "uuid": UUID,
        "date": lambda text: pd.Timestamp(text).date(),
        "time of day": datetime.time.fromisoformat,
        "timestamp": pd.Timestamp,
        "duration": pd.Timedelta,
        "interval": lambda parts: pd.Interval(*parts),
        "period": lambda parts: pd.Period(*parts),
        "utc": lambda times, zone: pd.array(times).tz_localize("UTC").tz_convert(zone),
        "numbers": _masked,
        "values": lambda items: pd.Series(items).array,  # text takes the type that pandas gives it
        "nullable text": lambda items: pd.array(items, dtype="string"),
        "codes": pd.Categorical.from_codes,
        "index": lambda values, name: pd.Index(values, name=name, tupleize_cols=False),
        "levels": lambda levels, names: pd.MultiIndex.from_arrays(levels, names=names),
        "range": lambda parts, name: pd.RangeIndex(*parts, name=name),
        "series": lambda values, axes: pd.Series(values, index=axes[0], name=axes[1]),
        "frame": _frame,
    }
    _ARGUMENTS: ClassVar[dict[str, tuple[str, ...]]] = {
        "keys": ("items",),
        "array": ("dtype", "shape"),
        "sparse": ("size",),
        "utc": ("zone",),
        "numbers": ("missing",),
        "codes": ("of", "ordered"),
        "index": ("name",),
        "levels": ("names",),
        "range": ("name",),
        "series": ("axes",),
        "frame": ("axes",),
    }

    def decode(self, node: Any) -> Any:
        """Return the value that a plain form stands for."""
        if isinstance(node, list):
            return [self.decode(item) if isinstance(item, (dict, list)) else item for item in node]
        if not isinstance(node, dict):
            return node
        [kind] = self.builders.keys() & node.keys()
        parts = (node[name] for name in (kind, *self._ARGUMENTS.get(kind, ())))
        return self.builders[kind](*(parts if kind == "array" else map(self.decode, parts)))


def array_as_json(array: np.ndarray) -> dict[str, Any]:
    """Write an array for JSON, which has no NaN."""
    flat = array.ravel()
    if array.dtype.kind in "bmM":
        flat = flat.astype(np.int64)
    elif array.dtype.kind == "f" and not np.isfinite(flat).all():
        flat = np.where(np.isfinite(flat), flat.astype(object), flat.astype("U4"))
    return {"array": flat.tolist(), "dtype": str(array.dtype), "shape": array.shape}
