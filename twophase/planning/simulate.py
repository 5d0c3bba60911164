"""Run analyses over simulated or resampled cohorts."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import check_frame
from twophase._support.messages import check_alpha, check_choice, some
from twophase._support.parallel import Seed, check_replicates, draw_entropy, run_replicates
from twophase._support.warnings import ConvergenceWarning, TwoPhaseWarning, warn
from twophase.planning.checkpoint import Checkpoint, first_difference, sole_writer
from twophase.planning.estimates import FIELDS, UNNAMED, read_outcome
from twophase.planning.replicate import Analysis, Record, Resampler, Study
from twophase.planning.simulation import Simulation
from twophase.planning.tally import Tally

_EVERY_TERM = None


def simulate(
    make_cohort: Callable[[np.random.Generator], Any] | pd.DataFrame,
    analyses: Mapping[str, Analysis],
    truth: Any = None,
    replicates: int = 1000,
    rng: Seed = None,
    n_jobs: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    resample: bool = True,
    id: str | None = None,
    size: int | None = None,
    null: Any = 0.0,
    alpha: float = 0.05,
    reference: str | None = None,
    progress: bool | None = None,
) -> Simulation:
    """Measure the bias, precision, coverage and power of analyses by simulation.

    Parameters
    ----------
    make_cohort : callable or DataFrame
        ``make_cohort(rng)`` returns a cohort. A frame is a real cohort, whose subjects are drawn
        with replacement in each replicate.
    analyses : mapping
        A name for each ``analysis(cohort, rng)``. It returns fitted results, a measure, a number,
        a Series, a frame with the columns ``estimate`` and ``se``, or a mapping of these. All
        the analyses of a replicate get the same cohort and the same random stream, so two that
        draw the same design get the same sample.
    truth : mapping, Series, results or number, optional
        The true value by term, or by ``(analysis, term)``. For a real cohort, give the fit to
        all of it. Without it there is no bias or coverage.
    replicates : int
    rng : int or Generator, optional
        Each replicate has its own stream, so the results are the same for any ``n_jobs``.
    n_jobs : int, optional
        The number of joblib workers. The default follows ``joblib.parallel_config``.
    checkpoint : path, optional
        A file to which each replicate is added as it finishes. The same call resumes from it,
        and may ask for more replicates. Two saved replicates are redone to check that the code
        still gives the same numbers.
    resample : bool
        With False a real cohort is held fixed. Only the sampling then varies, and it is judged
        by phase-two standard errors, around the cohort's own value.
    id : str, optional
        The column of a real cohort's subjects; by default "id", if there is one. Resampled
        subjects are numbered afresh in it.
    size : int, optional
        The number of subjects to resample. The default is the cohort's.
    null : number or mapping
        Power is the share of intervals that exclude this value.
    alpha : float
        One less the level of the intervals. A returned frame's own limits are taken as they are.
    reference : str, optional
        The analysis that efficiency is relative to. The default is the first.
    progress : bool, optional
        Whether to show a bar; by default, once the run has lasted a second.

    Returns
    -------
    Simulation
        A replicate fails if it raises an error, does not converge, or has no finite estimate.
        Failures are counted, and reported in a warning and in the summary.
    """
    _check_analyses(analyses)
    replicates, alpha = check_replicates("replicates", replicates), check_alpha(alpha)
    truths, variances = _read_values(truth, "truth")
    nulls, _ = _read_values(null, "null")
    if reference is not None and not any(reference.startswith(f"{name}: ") for name in analyses):
        check_choice("reference", reference, analyses)
    make, source = _cohort_source(make_cohort, resample, id, size)
    study = Study(make, dict(analyses), alpha, None if resample else variances)
    tally, entropy, saved = Tally(analyses, len(FIELDS) + (not resample)), draw_entropy(rng), None
    with nullcontext() if checkpoint is None else sole_writer(checkpoint):
        if checkpoint is not None:
            settings = {
                "analyses": sorted(analyses),
                "alpha": float(alpha),
                "cohort": source,
                "data": _digest(make_cohort),
                "phase-one variances": {k: f"{v:.5g}" for k, v in (study.phase_one or {}).items()},
            }
            saved = Checkpoint(checkpoint, settings, entropy, seeded=rng is not None)
            entropy = saved.entropy
            _resume(saved, study, tally, replicates)
        numbers = range(tally.count, replicates)
        for record in run_replicates(
            study, numbers, entropy, n_jobs=n_jobs, progress=progress, label="simulation"
        ):
            if saved is not None:
                saved.append(tally.count, record)
            tally.add(record)

    readings = tally.readings(
        tally.terms() or [key for key in truths if isinstance(key, str)] or [UNNAMED]
    )
    labels = {label for label, _ in readings}
    if reference is not None and reference not in labels:
        # An analysis that returns several fits stands for its first; a long run is never refused.
        fits = (label for label, _ in readings if label.startswith(f"{reference}: "))
        reference = next(fits, None)
    simulation = Simulation(
        study,
        entropy,
        readings,
        tally.problems,
        truth=_by_row(truths, readings, "truth"),
        null=_by_row(nulls, readings, "null"),
        reference=reference,
        source=source,
    )
    failures = simulation.describe_problems("failure")
    if failures:
        warn(
            ConvergenceWarning,
            "\n".join(["Some replicates failed; see .failures and .replay().", *failures]),
        )
    return simulation


def _check_analyses(analyses: Any) -> None:
    if not isinstance(analyses, Mapping) or not analyses:
        raise TypeError("analyses must map names to functions, as in {'Cox': analysis}.")
    for name, analysis in analyses.items():
        if not (isinstance(name, str) and callable(analysis)):
            raise TypeError(
                f"analyses must map text to functions of (cohort, rng); {name!r} maps to "
                f"{type(analysis).__name__}."
            )


def _cohort_source(
    cohort: Any, resample: bool, id: str | None, size: int | None
) -> tuple[Callable[[np.random.Generator], Any], str]:
    if callable(cohort):
        if not resample or id is not None or size is not None:
            raise ValueError("resample, id and size apply to a real cohort, given as a DataFrame.")
        return cohort, "simulated afresh in each replicate"
    check_frame(cohort, "make_cohort, unless it is a function of rng,")
    if resample:
        resampler = Resampler(cohort, id, size)
        return resampler, f"{resampler.size:,} subjects resampled from {len(resampler.counts):,}"
    if size is not None:
        raise ValueError("size applies to a cohort that is resampled.")
    return lambda rng: cohort, "held fixed"


def _digest(cohort: Any) -> str | None:
    if not isinstance(cohort, pd.DataFrame):
        return None
    rows = pd.util.hash_pandas_object(cohort, index=False).to_numpy()
    return hashlib.sha256(np.sort(rows).astype("<u8").tobytes()).hexdigest()


def _resume(saved: Checkpoint, study: Study, tally: Tally, replicates: int) -> None:
    """Take the saved replicates. Code cannot be compared, so the first and the last are redone."""
    ends: dict[int, Record] = {}
    for number, record in enumerate(saved.records()):
        if number < replicates:
            tally.add(record)
            ends = {0: ends.get(0, record), number: record}
    redone = run_replicates(study, list(ends), saved.entropy, n_jobs=1, progress=False)
    for (number, record), again in zip(ends.items(), list(redone), strict=True):
        name = first_difference(record, again)
        if name is not None:
            saved.refuse(
                f"{name!r} now gives other numbers in replicate {number}, so the code or the data "
                "has changed, or it draws random numbers from something other than rng"
            )
    saved.drop_unfinished_line()


def _read_values(given: Any, name: str) -> tuple[dict[Any, float], dict[str, float]]:
    """Return values by term or by (analysis, term), and their variances where results give them."""
    if given is None:
        return {}, {}
    if isinstance(given, Real):
        return {_EVERY_TERM: float(given)}, {}
    values: dict[Any, float] = {}
    variances = {}
    for key, value in given.items() if isinstance(given, (Mapping, pd.Series)) else [("", given)]:
        if isinstance(key, tuple) and isinstance(value, Real):
            values[tuple(map(str, key))] = float(value)
            continue
        try:
            parts = read_outcome({key: value}, 0.05, None)
        except TypeError as error:
            raise TypeError(
                f"{name} must be a number, fitted results, or map terms to numbers."
            ) from error
        for part, rows in parts.items():
            for term, (estimate, se, *_) in rows.items():
                values[(part, term) if part else term] = np.nan if estimate is None else estimate
                if se is not None:
                    variances[term] = se**2
    return values, variances


def _by_row(
    values: dict[Any, float], rows: Iterable[tuple[str, str]], name: str
) -> dict[tuple[str, str], float]:
    keys = {row: next((k for k in (row, row[1], _EVERY_TERM) if k in values), "") for row in rows}
    found = {row: values[key] for row, key in keys.items() if key in values}
    if values and not found:
        terms = list(dict.fromkeys(term for _, term in keys))
        warn(
            TwoPhaseWarning,
            f"{name} names {some(values)}, but the analyses' terms are {some(terms)}.",
        )
    return found
