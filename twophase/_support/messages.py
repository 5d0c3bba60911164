"""Pieces of error messages, and checks of scalar arguments."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

_SHOWN = 5


def some(values: Collection[Any]) -> str:
    """List the first few values, and say how many more there are."""
    shown = ", ".join(repr(_builtin(value)) for value in islice(values, _SHOWN))
    return shown if len(values) <= _SHOWN else f"{shown} and {len(values) - _SHOWN:,} more"


def counted(count: float, noun: str) -> str:
    """Write a count with its noun: ``1 row``, ``2,000 rows``."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def without_levels(name: str) -> str:
    """Return the term that a column belongs to, as "stage:age" for "stage[T.2]:age"."""
    return re.sub(r"\[.*?\](?=:|$)", "", name)


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Refuse a value that is not among the choices."""
    choices = list(choices)
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_count(name: str, value: Any, minimum: int = 1, limit: float = np.inf) -> int:
    """Return a whole number that is at least ``minimum``, and within the size ``limit``."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and float(value).is_integer() and value >= minimum):
        raise ValueError(
            f"{name} must be a whole number, {minimum} or more; got {_builtin(value)!r}."
        )
    if value > limit:
        raise ValueError(f"{name} is {value:,}; the limit is {limit:,}.")
    return int(value)


def refuse_unused(needs: str, **arguments: Any) -> None:
    """Refuse the arguments that are not None, since they take effect only with what it ``needs``."""
    given = [f"{name}=" for name, value in arguments.items() if value is not None]
    if given:
        raise ValueError(
            f"{' and '.join(given)} would have no effect without {needs}. Give that too, or leave "
            f"{'it' if len(given) == 1 else 'them'} out."
        )


def check_alpha(alpha: float) -> float:
    """Return a significance level that is strictly between 0 and 1."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must be between 0 and 1, as 0.05 is; got {alpha!r}.")
    return alpha


def _builtin(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
