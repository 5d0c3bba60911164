"""A guard for objects that users may take for a column."""

from __future__ import annotations

from typing import ClassVar, NoReturn


class NotAColumn:
    """Raises where pandas would repeat the object in every row, as in ``frame["a"] = design``.

    pandas takes whatever has no ``__iter__`` as a scalar, and asks anything else for its length.
    """

    _as_column: ClassVar[str]  # how to get the column that was meant

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} is not a column. {self._as_column}")

    def __len__(self) -> int:
        self.__iter__()

    def __bool__(self) -> bool:
        return True
