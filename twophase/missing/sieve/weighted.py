"""The check of a sieve fit against the weighted fit of the same model."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import stats

from twophase._numerics.arrays import Ints
from twophase._support.messages import counted, some
from twophase.designs.base import Design
from twophase.missing.sieve.base import SieveModel
from twophase.missing.sieve.members import Members
from twophase.models.results import Results
from twophase.models.wrapper import ResultsWrapper


def compare_with_weighted(fit: Results, model: SieveModel, design: Design) -> pd.DataFrame:
    """Return both fits' estimates, and test each difference by its influence values."""
    weighted, numbers = _fit_weighted(model, design)
    own = weighted.solution.influence
    differences = np.zeros((len(design.subjects), len(fit.params)))
    differences[design.sample] = design.sample_weights[:, None] * own
    differences[numbers] -= fit.solution.influence
    independent = (differences**2).sum(axis=0)
    # What the design gains over independent draws, it gains for the weighted fit alone.
    gain = ((design.sample_weights[:, None] * own) ** 2).sum(axis=0) - np.asarray(weighted.bse) ** 2
    # If the sieve's assumptions hold it is efficient, and Hausman's difference estimates this too.
    variance = np.maximum(independent - gain, np.asarray(weighted.bse) ** 2 - fit.bse**2)
    error = np.sqrt(np.where((variance > 0) & ~fit.withheld & ~weighted.withheld, variance, np.nan))
    difference = fit.params - np.asarray(weighted.params)
    table = {
        "sieve": fit.params,
        "sieve_se": fit.bse,
        "weighted": np.asarray(weighted.params),
        "weighted_se": np.asarray(weighted.bse),
        "difference": difference,
        "se": error,
        "pvalue": 2 * stats.norm.sf(np.abs(difference) / error),
    }
    return pd.DataFrame(table, fit.model.param_names)


def _fit_weighted(model: SieveModel, design: Design) -> tuple[ResultsWrapper, Ints]:
    """Fit the same columns by weighting; also return the subjects' numbers in the design.

    The columns are reused because knots and centres learnt from the sample would differ.
    """
    subjects, numbers = design.subjects, model.members.numbers
    if model.design is None or not subjects.ids.equals(model.design.subjects.ids):
        if model.frame is None:
            raise ValueError("Give this design to the model's constructor, and fit again.")
        everyone = Members.of_frame(model.frame, design)
        numbers = everyone.numbers[np.searchsorted(everyone.sample.rows, model.sample.rows)]
    make, columns, formula = model._weighted()
    names = {f"_{place}": column for place, column in enumerate(model.exog.T)}
    formula = " + ".join([formula, *names, *["offset(_offset)"] * model.has_offset])
    columns |= names | ({"_offset": model.offset} if model.has_offset else {})
    failed = design.is_sampled[numbers] & ~model.columns.measured
    if failed.any():
        raise ValueError(
            f"{some(model.expensive)} is missing for {counted(failed.sum(), 'sampled subject')}, "
            "so the weights fall short. Pass design.adjust_for_nonresponse(data, observed=...)."
        )
    frame = pd.DataFrame(columns, numbers, dtype=float).reindex(range(len(subjects)), fill_value=0)
    frame["_analysed"] = 1.0 * frame.index.isin(numbers)
    frame.index = subjects.ids.rename(
        [None] * subjects.ids.nlevels if subjects.ids.nlevels > 1 else subjects.id_name
    )
    return make(formula, frame, design, subset="_analysed").fit(), numbers
