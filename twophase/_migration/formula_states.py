"""What the formulas of format version 1 learnt, in today's form."""

from __future__ import annotations

import re
from typing import Any

from twophase._inputs.formulas.expression import Expression
from twophase._inputs.formulas.memory import State

# That version kept a state for each call of these functions, in the order of the calls.
_TRANSFORMS = ("bs", "cr", "cc", "poly", "center", "scale", "standardize")
_SUMMARIES = re.compile(
    r"(nan)?(mean|median|std|var|min|max|sum|quantile|percentile)|average|sd|iqr"
    r"|qcut|rank|rankdata|zscore"
)
_EQUAL_BINS = re.compile(r"cut\(.*, (bins=)?\d+(, \w+=.*)?\)$")


def migrated(factors: list[Expression], states: dict[str, Any]) -> dict[str, State]:
    """Give each call of each factor its state. Dependence on other rows is then tested on use."""
    return {f.text: _by_call(f, states[f.text]) for f in factors if not f.is_name}


def _by_call(expression: Expression, states: list[State]) -> State:
    remaining = iter(states)
    state: State = {"tested": any("digest" in own for own in states), "kinds": {}}
    for call in expression.program.calls:
        is_transform = call.name in _TRANSFORMS and call.text.startswith(call.name)
        is_summary = _SUMMARIES.fullmatch(call.name) or (
            call.name == "cut" and _EQUAL_BINS.search(call.text)
        )
        is_kept = is_transform or (is_summary and "axis" not in call.keywords)
        own = state[call.number] = dict(next(remaining, {})) if is_kept else {}
        if call.name == "bs" and is_transform:
            own["lower_bound"], own["upper_bound"] = own["knots"][[0, -1]]
    return state
