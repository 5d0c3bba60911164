"""Each factor's columns and their labels, as statsmodels' current formula engine gives them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import patsy
import statsmodels.formula
from formulaic.transforms import contrasts
from patsy.contrasts import code_contrast_matrix

from twophase._inputs.formulas.categories import Category
from twophase._inputs.formulas.memory import State
from twophase._numerics.arrays import Floats

_OF_FORMULAIC = {
    patsy.Sum: contrasts.SumContrasts,
    patsy.Helmert: contrasts.HelmertContrasts,
    patsy.Diff: contrasts.DiffContrasts,
    patsy.Poly: contrasts.PolyContrasts,
}


def uses_patsy() -> bool:
    """Say whether statsmodels now labels coefficients as patsy does."""
    return bool(statsmodels.formula.options.formula_engine == "patsy")


def code(text: str, factor: Category, reduced: bool) -> tuple[Floats, list[str]]:
    """Return a factor's levels-by-columns coding, and what each column adds to its label."""
    levels, contrast = factor.groups.labels, factor.contrast
    if reduced and len(levels) < 2:
        raise ValueError(
            f"{text} has the single value {levels[0]!r} in the rows analysed, so its effect "
            "cannot be estimated. Remove it from the formula."
        )
    contrast = contrast if uses_patsy() else _as_formulaic_has_it(contrast)
    try:
        if isinstance(contrast, contrasts.Contrasts):
            frame = contrast.get_coding_matrix(levels, reduced_rank=reduced)
            pattern = contrast.get_factor_format(levels, reduced_rank=reduced)
            return frame.to_numpy(float), [pattern.format(name="", field=c) for c in frame.columns]
        coded = code_contrast_matrix(not reduced, levels, contrast, default=patsy.Treatment)
    except (patsy.PatsyError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot code {text}, whose levels are {levels}: {error}") from error
    if reduced and levels[0] is False and not (text.startswith("C(") or uses_patsy()):
        return coded.matrix, [""]
    return coded.matrix, coded.column_suffixes


def _as_formulaic_has_it(contrast: Any) -> Any:
    own = _OF_FORMULAIC.get(type(contrast))
    if own is contrasts.PolyContrasts:
        return own(contrast.scores)
    return contrast if own is None or any(v is not None for v in vars(contrast).values()) else own()


def numbered(width: int, state: State) -> list[str]:
    """Return what each column of a factor of numbers adds to its label."""
    if width == 1:
        return [""]
    # The factor's own come last, after those of its calls.
    states = [*(own for key, own in state.items() if isinstance(key, int)), state]
    named = [own["fields"] for own in states if len(own.get("fields", ())) == width]
    return [f"[{field}]" for field in (named[-1] if named and not uses_patsy() else range(width))]


def column_names(parts: Iterable[list[str]]) -> list[str]:
    """Label the products of some factors' columns."""
    names, *others = parts
    for other in others:
        names = [f"{left}:{right}" for right in other for left in names]
    return names
