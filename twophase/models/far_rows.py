"""The check for whether a few rows, whose values lie far from all the others, can decide a fit."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._numerics.leverage import FarRows, find_far_rows
from twophase._support.messages import counted, some
from twophase.designs.sample import Sample
from twophase.diagnostics.findings import Finding
from twophase.models.base import Model

_ADVICE = (
    "The fit is of the data as given. If such a value is a code for missing or a slip, correct it, "
    "or make it missing. If it is real, compare a fit on another scale, such as the log."
)


def check_far_rows(model: Model, slopes: Floats) -> Finding:
    """Look for far values in the covariates or a continuous outcome; ``slopes`` are log ratios."""
    sample, names = model.sample, model.param_names
    x, rows = model._fitted_covariates()
    if len(x) > len(sample.rows):
        sample = replace(sample, rows=sample.rows[rows], subjects=sample.subjects[rows])
    findings: dict[frozenset[int], list[FarRows]] = {}
    for found in find_far_rows(x, sample.subjects, slopes):
        findings.setdefault(frozenset(found.rows.tolist()), []).append(found)
    sentences = [
        f"{_describe(sample, names[own[0].column], x, own[0])}, with up to "
        f"{max(found.share for found in own):.0%} of the information on "
        f"{some([names[found.column] for found in own])}."
        for own in findings.values()
    ]
    if model.kind is not None and model.kind.has_scale:
        outcome = model.endog[:, None]
        sentences += [
            f"{_describe(sample, model.outcome, outcome, found)}, with {found.share:.0%} of the "
            "outcome's variation."
            for found in find_far_rows(outcome, sample.subjects, np.zeros(1))
        ]
    if not sentences:
        return Finding("far rows", "No few rows lie far from all the others.")
    more = [f"There are {len(sentences) - 5:,} more such findings."] * (len(sentences) > 5)
    parts = ["A few rows can decide this fit.", *sentences[:5], *more, _ADVICE]
    return Finding("far rows", " ".join(parts), is_concern=True)


def _describe(sample: Sample, name: str, x: Floats, found: FarRows) -> str:
    values = x[:, found.column]
    far, rest = values[found.rows], np.delete(values, found.rows)
    low, high = f"{far.min():.4g}", f"{far.max():.4g}"
    where = f"index {some(sample.index[sample.rows[found.rows]])}"
    if sample.ids.name not in (None, *sample.index.names):
        ids = sample.ids[sample.subjects[found.rows]].unique()
        where += f"; {sample.ids.name} {some(ids)}"
    return (
        f"{name!r} is {low if low == high else f'{low} to {high}'} in {counted(len(far), 'row')} "
        f"({where}) against {np.nanmin(rest):.4g} to {np.nanmax(rest):.4g} elsewhere"
    )
