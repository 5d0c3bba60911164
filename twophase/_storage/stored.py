"""Objects as the schema's records, and back."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import cache, cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np

from twophase._storage.field_types import SchemaError, check_fields
from twophase._storage.schema import FORMAT_VERSION, RECORDS
from twophase._storage.values import ValueDecoder, ValueEncoder

CLASSES: dict[str, type[Stored]] = {}  # by tag
USERS_CLASSES: dict[str, type[Stored]] = {}  # by module and name
READERS: dict[int, type[Decoder]] = {}  # by format version


class Stored:
    """A class that is saved as the record that its ``tag`` names.

    A user's subclass is saved as its parent's record, with its class and its further attributes.

    Attributes
    ----------
    _renamed : the attribute behind each field that has another name.
    _transient : attributes that are neither saved nor copied, as cached properties are not.
    """

    _tag: ClassVar[str]
    _renamed: ClassVar[dict[str, str]] = {}
    _transient: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, tag: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if tag is not None:
            cls._tag, CLASSES[tag] = tag, cls
        elif not cls.__module__.startswith("twophase."):
            USERS_CLASSES[class_path(cls)] = cls

    def _fields(self) -> dict[str, Any]:
        """Return what is saved, by field."""
        fields, attributes = {}, attributes_of(type(self))
        for name in RECORDS[self._tag]:
            own = name.removeprefix("~")
            may_refuse = nullcontext() if own == name else suppress(ValueError)
            with may_refuse, np.errstate(all="ignore"):
                fields[own] = getattr(self, attributes[own])
        return fields

    def _state(self) -> dict[str, Any]:
        derived = _derived_names(cast(type, type(self)))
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
        """Return a shallow copy with some attributes changed."""
        return self._from_state(self._state() | attributes)

    def __copy__(self) -> Self:
        return self._replace()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._from_state(deepcopy(self._state(), memo))

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return restore, (to_document(self),)


def class_path(cls: type) -> str:
    """Return a class's module and name."""
    return f"{cls.__module__}.{cls.__qualname__}"


def attributes_of(cls: type[Stored]) -> dict[str, str]:
    """Return the attribute behind each field of a class's record."""
    return _attributes(cast(type, cls), cls._tag)


@cache
def _attributes(cls: type, tag: str) -> dict[str, str]:
    bases = (vars(base).get("_renamed", {}) for base in reversed(cls.__mro__))
    renamed = {name: attribute for own in bases for name, attribute in own.items()}
    names = (name.removeprefix("~") for name in RECORDS[tag])
    return {name: renamed.get(name, name) for name in names}


@cache
def _derived_names(cls: type) -> frozenset[str]:
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    cached = {name for name, member in members if isinstance(member, cached_property)}
    derived = cached.union(*(member for name, member in members if name == "_transient"))
    return frozenset(derived - set(attributes_of(cls).values()))


class _Encoder(ValueEncoder):
    def __init__(self) -> None:
        self.seen: dict[int, tuple[int, Stored]] = {}

    def encode(self, value: Any) -> Any:
        if not isinstance(value, Stored):
            return super().encode(value)
        if id(value) in self.seen:
            return {"same_as": self.seen[id(value)][0]}
        number, cls, fields = len(self.seen), type(value), value._fields()
        self.seen[id(value)] = number, value
        check_fields(cls._tag, fields, CLASSES)
        plain = {name: self.encode(item) for name, item in fields.items()}
        node = {"record": cls._tag, "number": number, "fields": plain}
        if cls is not CLASSES[cls._tag]:
            saved = attributes_of(cls).values()
            further = {name: item for name, item in value._state().items() if name not in saved}
            node |= {"subclass": cls, "attributes": self.encode(further)}
        return node


class Decoder(ValueDecoder):
    """Reads the current format. The reader of an earlier one overrides ``read_record``."""

    record_key: ClassVar[str] = "record"

    def __init_subclass__(cls, version: int) -> None:
        READERS[version] = cls

    def __init__(self) -> None:
        self.instances: dict[int, Stored] = {}

    def decode(self, node: Any) -> Any:
        """Return the object or value that a plain form stands for."""
        if isinstance(node, dict) and "same_as" in node:
            return self.instances[node["same_as"]]
        if isinstance(node, dict) and self.record_key in node:
            instance = self.instances[node["number"]] = self.read_record(node)
            return instance
        return super().decode(node)

    def read_record(self, node: dict[str, Any]) -> Stored:
        """Build one object."""
        if node["record"] not in CLASSES:
            raise SchemaError(f"it holds a {node['record']!r}, which may need a later release")
        fields = {name: self.decode(item) for name, item in node["fields"].items()}
        cls = node.get("subclass", CLASSES[node["record"]])
        if isinstance(cls, str):
            cls = users_class(cls)
        return build(cls, node["record"], fields, self.decode(node.get("attributes")) or {})


class MissingClassError(ValueError):
    """A file holds a class of the user's own that has not been defined."""


def users_class(path: str) -> type[Stored]:
    """Return the user's own subclass of that module and name."""
    if path not in USERS_CLASSES:
        raise MissingClassError(
            f"This was saved from your own class {path}. Define or import it, and open the file "
            "again."
        )
    return USERS_CLASSES[path]


def build(cls: type[Stored], tag: str, fields: dict[str, Any], further: dict[str, Any]) -> Stored:
    """Make an object from a record's fields, once they have been checked."""
    check_fields(tag, fields, CLASSES)
    attributes = attributes_of(cls)
    return cls._from_state({attributes[name]: item for name, item in fields.items()} | further)


def to_document(value: Any) -> dict[str, Any]:
    """Describe a value in plain state, with the version of the format."""
    return {"format": "twophase", "version": FORMAT_VERSION, "content": _Encoder().encode(value)}


def restore(document: dict[str, Any]) -> Any:
    """Rebuild an object from its saved state. Pickles of designs and results call this."""
    if not isinstance(document, dict) or document.get("format") != "twophase":
        raise ValueError("This is not something that twophase saved.")
    try:
        version = document["version"]
        if version <= FORMAT_VERSION:
            reader = Decoder if version == FORMAT_VERSION else READERS[version]
            return reader().decode(document["content"])
    except MissingClassError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        reason = error if isinstance(error, SchemaError) else repr(error)
        raise ValueError(f"What was saved is damaged: {reason}.") from error
    raise ValueError(
        f"This was saved in format version {version}, and this release reads versions up to "
        f"{FORMAT_VERSION}. Upgrade twophase."
    )


restore.__module__ = "twophase"  # the only name of ours that a pickle holds
