"""The result of comparing designs: a ranked table, a summary, a plot, and the draw of the winner."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from twophase._storage.stored import Stored
from twophase._support.messages import check_choice
from twophase._support.parallel import Seed
from twophase._support.report import Contents, Report
from twophase.designs.base import Design
from twophase.planning.built_in_designs import Sampler
from twophase.planning.plots import dot_plot
from twophase.planning.simulation import with_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELS = {
    "assays": "Assays",
    "se": "Standard error",
    "power": "Power",
    "detectable": "Smallest detectable effect",
    "efficiency": "Efficiency against the full cohort",
}


class DesignComparison(Stored, tag="comparison of designs"):
    """What ``compare_designs`` found.

    Attributes
    ----------
    notes : list of str
        Designs that the budget rules out, failures, and assumptions that the cohort contradicts.
    """

    _transient = ("samplers",)

    def __init__(
        self,
        table: pd.DataFrame,
        facts: dict[str, Any],
        notes: list[str],
        power: float,
        is_reverse: bool,
        samplers: Mapping[str, Callable[[int], Sampler]],
    ) -> None:
        self.table, self.facts, self.notes = table, facts, notes
        self.power, self.is_reverse = power, is_reverse
        self.samplers: Mapping[str, Callable[[int], Sampler]] | None = samplers

    def _restored(self) -> None:
        self.samplers = None

    def __repr__(self) -> str:
        return f"<DesignComparison: {len(self.table) - 1} pairs of a design and an estimator>"

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each design and estimator, the best first and the full cohort last.

        The columns are ``design``, ``estimator``, ``assays`` (the expected number of subjects
        measured), ``se``, ``power``, ``detectable`` (the smallest effect that has the wanted power,
        at this ``se``), ``efficiency`` (the full cohort's variance over this one), ``failed``,
        and the Monte Carlo errors ``se_mcse`` and ``power_mcse``.
        """
        return self.table.drop(columns="budget")

    def summary(self) -> Report:
        """Return the ranked table, with Monte Carlo errors in brackets."""
        table = self.table.set_index(["design", "estimator"])

        def written(name: str, style: str) -> list[str]:
            return ["-" if np.isnan(value) else format(value, style) for value in table[name]]

        columns = {
            "assays": written("assays", ",.0f"),
            "se": [with_error(*pair) for pair in table[["se", "se_mcse"]].to_numpy()],
            "power": [f"{p:.3f} ({e:.3f})" for p, e in table[["power", "power_mcse"]].to_numpy()],
            "detectable": written("detectable", "#.3g"),
            "efficiency": written("efficiency", ".3f"),
            "failed": table["failed"],
        }
        shown = pd.DataFrame(columns, table.index)
        explanation = (
            f"Monte Carlo errors are in brackets. 'detectable' is the smallest effect with a power of "
            f"{self.power:g}, at the standard error that the assumed effect gives. Efficiency is against "
            "the full cohort."
        )
        return Report(
            Contents("Comparison of designs", self.facts, [shown], [explanation, *self.notes])
        )

    def plot(self, measure: str | None = None, ax: Axes | None = None) -> Axes:
        """Draw a column of the table by design and estimator: the power, or the assays needed."""
        measure = measure or ("assays" if self.is_reverse else "power")
        check_choice("measure", measure, _LABELS)
        table = self.table.set_index(["design", "estimator"])
        errors = table.get(f"{measure}_mcse", 0 * table[measure])
        return dot_plot(
            table[measure], errors, _LABELS[measure], self.power if measure == "power" else None, ax
        )

    def draw(
        self, design: str | None = None, estimator: str | None = None, *, rng: Seed = None
    ) -> Design:
        """Draw the real sample: of the first row, or of the first with that design and estimator."""
        if self.samplers is None:
            raise ValueError(
                "The cohort is not saved with a comparison; run compare_designs again."
            )
        rows = self.table.iloc[:-1].dropna(subset="assays")
        for name, value in (("design", design), ("estimator", estimator)):
            if value is not None:
                check_choice(name, value, rows[name].unique())
                rows = rows[rows[name] == value]
        if not len(rows):
            raise ValueError("No design could be analysed; see the notes in summary().")
        return self.samplers[rows["design"].iloc[0]](int(rows["budget"].iloc[0]))(
            rng=np.random.default_rng(rng)
        )
