"""The report that ``diagnose()`` returns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from twophase._support.report import Contents, Report, format_pvalue
from twophase.diagnostics.findings import Finding


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """What the data say of the assumptions of a design or a fit.

    A concern is a p-value below 0.001, allowing for the number of columns tried, or a fault that is
    plain without a test. A check that finds nothing does not prove its assumption.

    Attributes
    ----------
    tables : list of DataFrame
        The figures behind some checks, such as a sieve fit beside the weighted one.
    notes : list of str
        The assumptions that no check can test, and the warnings given earlier.

    Examples
    --------
    >>> cohort = tp.datasets.wilms()
    >>> design = tp.CaseCohort(cohort, "event", "subcohort", id="id")
    >>> design.diagnose(cohort, ["age", "stage"]).concerns
    []
    """

    title: str
    findings: list[Finding]
    tables: list[pd.DataFrame]
    notes: list[str]

    def __repr__(self) -> str:
        return str(self.summary())

    @property
    def concerns(self) -> list[str]:
        """What casts doubt on the estimates, and what to do about it."""
        return [own.message for own in self.findings if own.is_concern]

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each check, with its ``concern``, ``pvalue`` and ``finding``."""
        rows = [(own.is_concern, own.pvalue, own.message) for own in self.findings]
        checks = pd.Index([own.check for own in self.findings], name="check")
        return pd.DataFrame(rows, checks, ["concern", "pvalue", "finding"])

    def summary(self) -> Report:
        """Return the checks, with the concerns and then the other findings in full."""
        frame = self.to_frame()
        shown = {"result": np.where(frame["concern"], "concern", "-")}
        table = pd.DataFrame(shown | {"p-value": frame["pvalue"].map(format_pvalue)}, frame.index)
        ordered = sorted(self.findings, key=lambda own: not own.is_concern)
        lines = dict.fromkeys([*(own.message for own in ordered), *self.notes])
        facts = {"Checks": len(frame), "Concerns": len(self.concerns)}
        return Report(Contents(self.title, facts, [table, *self.tables], list(lines)))
