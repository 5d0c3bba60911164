"""Writing and reading files."""

from __future__ import annotations

import json
import os
import stat
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from twophase._storage.stored import class_path, restore, to_document
from twophase._storage.values import array_as_json

Loaded = TypeVar("Loaded")


class MissingFolderError(FileNotFoundError, ValueError):
    """A path to write to, in a folder that does not exist."""


def to_json(value: Any) -> str:
    """Write a value as a line of JSON."""
    return json.dumps(to_document(value), default=_as_json, separators=(",", ":"))


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return array_as_json(value)
    if isinstance(value, type):
        return class_path(value)
    raise TypeError(f"{value!r} cannot be saved: use numbers, text or dates as ids and labels.")


def load_json(path: str | os.PathLike[str], kind: type[Loaded], noun: str) -> Loaded:
    """Reopen a file that holds ``to_json`` of an object of that kind."""
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not a saved {noun}, or is damaged ({error}).") from error
    value = restore(document)
    if not isinstance(value, kind):
        raise ValueError(f"{path} does not hold a {noun}.")
    return value


def target_of(path: str | os.PathLike[str]) -> Path:
    """Return the file that writing to a path changes, if its folder exists."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise MissingFolderError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    return target


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace a file in one step, so that a crash leaves either the old file or the new.

    A file that is replaced keeps its permissions, and nobody else can read it meanwhile.
    """
    target = target_of(path)
    before = target.stat() if target.exists() else None
    if before is not None and not stat.S_ISREG(before.st_mode):
        target.write_bytes(content)  # a pipe or a device is not to be replaced
        return
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        opener = partial(os.open, mode=0o666 if before is None else 0o600)
        with open(temporary, "xb", opener=opener) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if before is not None:
            if before.st_gid != temporary.stat().st_gid:
                with suppress(PermissionError):
                    os.chown(temporary, -1, before.st_gid)
            temporary.chmod(stat.S_IMODE(before.st_mode))
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
