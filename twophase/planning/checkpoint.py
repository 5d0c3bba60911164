"""The checkpoint of a simulation: a line of JSON for the settings, and one for each replicate.

Lines are only ever appended, so a kill can damage the last line alone, and that line is redone.
Changing what a line holds changes the format: raise ``VERSION``, and keep reading the old one.
"""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from twophase._storage.files import target_of, write_atomically
from twophase.planning.replicate import Record

FORMAT = "twophase checkpoint"
VERSION = 1
_SECONDS_BETWEEN_SYNCS = 2.0
_LONGEST_HEADER = 2**24


@contextmanager
def sole_writer(path: str | os.PathLike[str]) -> Iterator[None]:
    """Keep other runs from a checkpoint. The system frees the lock if this process is killed."""
    from filelock import FileLock, Timeout  # here, since it adds to the package's import

    target = target_of(path)
    try:
        lock = FileLock(target.with_name(f".{target.name}.lock")).acquire(blocking=False)
    except Timeout:
        raise ValueError(
            f"Another run is writing the checkpoint {path}. Wait for it to end, or give another "
            "path. To share one run among processes, use n_jobs."
        ) from None
    with lock:
        yield


class Checkpoint:
    """A file of finished replicates, numbered from 0 without gaps.

    Attributes
    ----------
    entropy : what determines the replicates' random streams; the file's own, if none was given.
    """

    def __init__(
        self, path: str | os.PathLike[str], settings: dict[str, Any], entropy: int, seeded: bool
    ) -> None:
        self.path = target_of(path)
        if not (self.path.exists() and self.path.stat().st_size):
            identity = {"format": FORMAT, "version": VERSION, "entropy": str(entropy)}
            write_atomically(self.path, _line(identity | {"settings": settings}))
        header = self._read_header()
        self.entropy = int(header["entropy"])
        changed = [
            name for name, value in settings.items() if header["settings"].get(name) != value
        ]
        if seeded and self.entropy != entropy:
            changed.append("rng")
        if changed:
            self.refuse(f"they differ in {', '.join(changed)}")
        self._synced = time.monotonic()

    def refuse(self, reason: str) -> NoReturn:
        """Raise the error for a checkpoint of another simulation."""
        raise ValueError(
            f"The checkpoint {self.path} was written with other settings: {reason}. Restore "
            "them, or give another path to start afresh."
        )

    def _read_header(self) -> dict[str, Any]:
        with self.path.open("rb") as file:
            line = file.readline(_LONGEST_HEADER)
        try:
            header = json.loads(line)
        except ValueError:
            header = None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise ValueError(f"{self.path} exists and is not a checkpoint; give another path.")
        if header["version"] > VERSION:
            raise ValueError(
                f"{self.path} has format version {header['version']}, and this release reads "
                f"versions up to {VERSION}. Upgrade twophase."
            )
        return header

    def records(self) -> Iterator[Record]:
        """Yield the finished replicates in order."""
        expected = 0
        with self.path.open("rb") as file:
            self._intact = len(file.readline())
            for place, line in enumerate(file, start=2):
                if not line.endswith(b"\n"):
                    break
                try:
                    content = json.loads(line)
                    number, record = content["replicate"], content["analyses"]
                    if number > expected:
                        raise ValueError(f"replicate {expected} is missing")
                except (ValueError, KeyError, TypeError) as error:
                    raise ValueError(
                        f"The checkpoint {self.path} is damaged at line {place:,} ({error}). "
                        "Delete that line and those after it to resume from there."
                    ) from error
                self._intact += len(line)
                if number == expected:  # a lower one is a repeat, from two runs at once
                    expected += 1
                    yield _with_numbers(record, float)

    def drop_unfinished_line(self) -> None:
        """Prepare to append, once all of ``records`` has been read."""
        if self.path.stat().st_size > self._intact:
            os.truncate(self.path, self._intact)

    def append(self, number: int, record: Record) -> None:
        """Add a replicate. It survives a kill at once, and a power cut within seconds."""
        plain = _with_numbers(
            record, lambda x: x if math.isfinite(x) else str(x)
        )  # JSON has no NaN
        with self.path.open("ab") as file:
            file.write(_line({"replicate": number, "analyses": plain}))
            if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
                file.flush()
                os.fsync(file.fileno())
                self._synced = time.monotonic()


def _line(content: dict[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def _with_numbers(record: Record, convert: Any) -> Record:
    def converted(parts: dict[str, Any]) -> dict[str, Any]:
        return {
            part: {
                term: [x if x is None else convert(x) for x in row] for term, row in rows.items()
            }
            for part, rows in parts.items()
        }

    return {
        name: entry | {"parts": converted(entry["parts"])} if "parts" in entry else entry
        for name, entry in record.items()
    }


def first_difference(saved: Record, redone: Record) -> str | None:
    """Name an analysis that gave other numbers when redone, rounding on another machine aside."""
    for name, entry in saved.items():
        before, now = _flat(entry), _flat(redone[name])
        if before.keys() != now.keys() or not all(_close(before[key], now[key]) for key in now):
            return name
    return None


def _flat(entry: dict[str, Any]) -> dict[tuple[str, str, int], float]:
    return {
        (part, term, place): value
        for part, rows in entry.get("parts", {}).items()
        for term, row in rows.items()
        for place, value in enumerate(row[:4])  # a phase-two error near 0 is all rounding
        if value is not None and all(x is None or math.isfinite(x) for x in row)
    }


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-12)
