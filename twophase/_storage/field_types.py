"""The check of a record's fields against the types that the schema gives them."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from twophase._storage.schema import RECORDS

_ARRAY_KINDS = {"floats": "f", "ints": "iu", "bools": "b"}
_PLAIN: dict[str, Any] = {
    "any": object,
    "bool": (bool, np.bool_),
    "dict": dict,
    "float": Real,
    "frame": pd.DataFrame,
    "index": pd.Index,
    "int": Integral,
    "list": list,
    "sparse": sparse.csr_array,
    "text": str,
    "tuple": tuple,
}


class SchemaError(ValueError):
    """A record that is not as the schema describes it."""


def check_fields(tag: str, fields: Mapping[str, Any], classes: Mapping[str, type]) -> None:
    """Refuse a missing or unknown field, or one of the wrong type or length."""
    lengths: dict[str, int] = {}
    for name, kind in RECORDS[tag].items():
        name, is_optional = name.removeprefix("~"), name.startswith("~")
        if name not in fields and not is_optional:
            raise SchemaError(f"its {tag} lacks {name!r}")
        if name in fields and not _conforms(fields[name], kind, classes, lengths):
            raise SchemaError(f"{name!r} of its {tag} has the wrong type or length")
    for name in fields:
        if name not in RECORDS[tag] and f"~{name}" not in RECORDS[tag]:
            raise SchemaError(f"its {tag} has an unknown field, {name!r}")


def _conforms(value: Any, kind: str, classes: Mapping[str, type], lengths: dict[str, int]) -> bool:
    if kind.startswith("list of "):
        item = kind.removeprefix("list of ")
        return isinstance(value, list) and all(_conforms(v, item, classes, {}) for v in value)
    if kind.endswith("?"):
        return value is None or _conforms(value, kind[:-1], classes, lengths)
    if "|" in kind:
        return any(_conforms(value, each, classes, lengths) for each in kind.split("|"))
    name, _, dimensions = kind.removesuffix("]").partition("[")
    if not dimensions:
        return isinstance(value, _PLAIN.get(name) or classes[name])
    letters = dimensions.split(",")
    return (
        isinstance(value, np.ndarray)
        and value.dtype.kind in _ARRAY_KINDS[name]
        and value.ndim == len(letters)
        and all(lengths.setdefault(a, n) == n for a, n in zip(letters, value.shape, strict=True))
    )
