"""A frame matched to every subject of a design, for the analyses that need the whole cohort."""

from __future__ import annotations

import numpy as np
import pandas as pd

from twophase._inputs.subjects import Subjects
from twophase._numerics.arrays import Ints
from twophase.designs.base import Design


def require_whole_cohort(design: Design, who: str) -> None:
    """Refuse a design that knows only the sampled rows."""
    if len(design.subjects) < design.cohort_size:
        raise ValueError(
            f"{who} needs the whole cohort, and the design lists {len(design.subjects):,} of its "
            f"{design.cohort_size:,} subjects. Declare the design on every subject's row."
        )


def align_cohort(design: Design, data: pd.DataFrame, who: str) -> tuple[Subjects, Ints]:
    """Return a frame's subjects and each one's number in the design, if nobody is lacking."""
    require_whole_cohort(design, who)
    known = design.subjects
    found, numbers = design.cohort.locate(data, np.zeros(len(known), dtype=bool))
    lacking = np.bincount(numbers, minlength=len(known)) == 0
    if lacking.any():
        raise ValueError(
            f"{who} needs the whole cohort, and the data lacks {known.describe(lacking)} of "
            f"{len(known):,}. Keep every row, with the expensive columns empty where they were not "
            "measured; to analyse part of the cohort, use subset=."
        )
    return found, numbers
