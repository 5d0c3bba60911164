"""How the chain of draws settled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Floats
from twophase._storage.stored import Stored
from twophase._support.messages import counted
from twophase._support.plotting import get_axes, plain_text
from twophase._support.report import Contents, Report
from twophase.diagnostics.findings import Finding

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TOLERABLE = 0.05
_MOST_PLOTTED = 20


@dataclass(frozen=True, eq=False)
class Convergence(Stored, tag="convergence"):
    """Whether the imputations have forgotten where their chains began.

    A variable's ``memory`` is the share of its draws' variance that the starting values still
    decide, after the cycles that were run. It is measured by giving two chains from different
    starts the same random numbers. The default number of cycles brings it under 1%.

    Examples
    --------
    >>> fit.convergence.to_frame()  # doctest: +SKIP
    >>> fit.convergence.plot()  # doctest: +SKIP
    """

    names: list[str]
    imputed: list[int]
    memory: Floats
    burn_in: Floats  # cycles by variables
    means: Floats  # imputations by cycles by variables

    @property
    def description(self) -> str:
        """The cycles that were run, in words."""
        if not len(self.burn_in):
            return "none needed, since one variable is drawn"
        return f"{self.means.shape[1]:,} for each imputation, after {len(self.burn_in):,} to settle"

    @property
    def finding(self) -> Finding:
        """The verdict."""
        if self.memory.max() <= TOLERABLE:
            return Finding("chain", "The imputations do not depend on their starting values.")
        message = (
            f"After {counted(self.means.shape[1], 'cycle')}, the starting values still decide "
            f"{min(self.memory.max(), 1):.0%} of the variance of the draws of "
            f"{self.names[self.memory.argmax()]!r}. Give more cycles=."
        )
        return Finding("chain", message, is_concern=True)

    def to_frame(self) -> pd.DataFrame:
        """Return each variable's number of ``imputed`` values, and its ``memory``."""
        columns = {"imputed": self.imputed, "memory": np.minimum(self.memory, 1.0)}
        return pd.DataFrame(columns, pd.Index(self.names, name="variable"))

    def summary(self) -> Report:
        """Return the table, with the cycles and the verdict."""
        facts, notes = {"Cycles": self.description}, [self.finding.message]
        return Report(Contents("Convergence of the imputations", facts, [self.to_frame()], notes))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the mean of each variable's imputed values by cycle; no line should drift after 0.

        One chain settles up to cycle 0, and each imputation goes on from there. A category is
        shown by the share in its second level.
        """
        ax, settling = get_axes(ax), len(self.burn_in)
        cycles = np.arange(1 - settling, self.means.shape[1] + 1)
        for number, name in enumerate(self.names):
            first, colour = self.burn_in[:, number], f"C{number}"
            ax.plot(cycles[:settling], first, color=colour, label=plain_text(name))
            for later in self.means[:_MOST_PLOTTED, :, number]:
                own = np.append(first[-1:], later)
                ax.plot(cycles[-len(own) :], own, ".-", color=colour, alpha=0.3, linewidth=0.8)
        ax.set(xlabel="Cycle", ylabel="Mean of the imputed, in SDs from the measured")
        ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
        return ax
