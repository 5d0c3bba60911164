"""The warning classes. Each warning is also a line in the summary of what raised it."""

from __future__ import annotations

import inspect
import warnings
from types import FrameType

from statsmodels.tools import sm_exceptions

_INSIDE = ("twophase", "functools")  # the second runs cached properties


class TwoPhaseWarning(UserWarning):
    """The base of every warning that twophase gives."""


class SeparationWarning(TwoPhaseWarning):
    """A coefficient is infinite, so its standard error, interval and p-value are withheld."""


class ConvergenceWarning(TwoPhaseWarning, sm_exceptions.ConvergenceWarning):
    """A fit, or some replicates of it, did not converge."""


class BoundaryWarning(TwoPhaseWarning):
    """A parameter is on the boundary of its range."""


class IdentificationWarning(TwoPhaseWarning):
    """The design or the layout of the data leaves a parameter undetermined."""


class MissingDataWarning(TwoPhaseWarning):
    """Rows with missing values were dropped from an analysis with no design."""


class WeightWarning(TwoPhaseWarning):
    """The weights may not represent the cohort."""


class SieveWarning(TwoPhaseWarning):
    """Selection may have depended on a variable that a sieve fit leaves out."""


class ImputationWarning(TwoPhaseWarning):
    """The measured subjects cast doubt on an imputation model."""


class BatchWarning(TwoPhaseWarning):
    """Matched sets may mix the laboratory's batches, or use an aliquot that it flagged."""


class InfluenceWarning(TwoPhaseWarning):
    """A few rows, whose values lie far from all the others, can decide a fit.

    They are often codes for missing values. The fit is still of the data as given.

    Examples
    --------
    >>> warnings.simplefilter("ignore", tp.InfluenceWarning)  # doctest: +SKIP
    """


class ExtrapolationWarning(TwoPhaseWarning):
    """An estimate was asked for where nobody was followed, and is withheld."""


def caller_frame() -> tuple[FrameType, int]:
    """Return the nearest calling frame outside this package, and how far above the caller it is."""
    frame, depth = inspect.currentframe(), -1
    assert frame is not None
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _INSIDE:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def warn(category: type[TwoPhaseWarning], message: str) -> str:
    """Warn at the user's line, and return the message for the summary."""
    warnings.warn(message, category, stacklevel=caller_frame()[1] + 1)
    return message
