"""Sampling the subjects with the most extreme residuals under a model of the cheap covariates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, Columns, Groups
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._support.parallel import Seed
from twophase._support.report import Contents, Report
from twophase.designs.base import Design
from twophase.designs.cells import ByStratum, sample_sizes
from twophase.designs.cohort import Cohort, CohortReader
from twophase.designs.external_risk import read_complete, read_residuals

_TIED_DIGITS = 9


class ResidualExtremes(Design):
    """Equal numbers from the two tails of the residuals, within strata.

    Subjects between the tails have no chance of selection, so weighted estimators refuse this
    design. Analyse it with ``SieveCoxPH``, ``SieveGLM`` or ``MultipleImputation``.

    Parameters
    ----------
    data : DataFrame
        The whole cohort.
    sampled : str or Series
        Whether the subject was sampled.
    strata : str, Series or list of them, optional
        The strata within which the tails were taken.
    residual : str, Series or fitted results, optional
        The residuals that were ranked. With them a sieve fit can allow for covariates of the
        working model that its own formula leaves out.
    id : str, optional
        The column of subjects' ids. The default is the index.
    """

    valid_estimators = "SieveCoxPH, SieveGLM and MultipleImputation"

    def __init__(
        self,
        data: pd.DataFrame,
        sampled: Column,
        strata: Columns | None = None,
        *,
        residual: Any = None,
        id: Column | None = None,
    ) -> None:
        reader = CohortReader(data, id)
        groups = reader.groups(strata, "strata")
        residuals, known = (None, {}) if residual is None else read_residuals(reader, residual)
        is_sampled = reader.indicator(sampled, "sampled")
        if is_sampled.all():
            raise ValueError(
                "Every subject in the data is sampled. The whole cohort is needed, with the "
                "expensive columns empty where they were not measured."
            )
        self._set_up(reader.cohort, is_sampled, groups, residuals, known)

    @classmethod
    def draw(
        cls,
        data: pd.DataFrame,
        residual: Any,
        size: ByStratum,
        strata: Columns | None = None,
        *,
        spread: Column | None = None,
        id: Column | None = None,
        rng: Seed = None,
    ) -> Self:
        """Take the largest and the smallest residuals of each stratum.

        Parameters
        ----------
        residual : str, Series or fitted results
            Martingale residuals of a Cox model, or the outcome less its fitted mean for a linear
            or logistic one; or the results of such a fit to ``data``. A Cox model with no
            covariates gives Lawless's design: the earliest cases and the longest-followed controls.
        size : int or mapping
            The number to draw from each stratum, or a total. A total goes, a pair at a time, to
            the stratum whose next two residuals are furthest apart, after one pair to each. An
            odd subject comes from the upper tail.
        spread : str or Series, optional
            The marker's expected standard deviation given the cheap covariates, up to a constant.
            Residuals are multiplied by it.
        rng : int or Generator, optional
            Chooses among equal residuals, whatever the order of the rows.
        """
        reader = CohortReader(data, id)
        groups = reader.groups(strata, "strata")
        residuals, known = read_residuals(reader, residual)
        scores = residuals
        if spread is not None:
            spreads = read_complete(reader, spread, "spread")
            if (spreads <= 0).any():
                who = reader.subjects.describe(spreads <= 0)
                raise ValueError(
                    f"{reader.names['spread']!r} must be positive, but is not for {who}."
                )
            scores = residuals * spreads
            known[reader.names["spread"]] = spreads
        if np.ptp(scores) == 0:
            raise ValueError("The residuals are all equal, so they have no tails to sample.")
        scores = np.round(scores / np.abs(scores).max(), _TIED_DIGITS)
        uniforms = reader.subjects.uniforms(np.random.default_rng(rng))
        order = np.lexsort((uniforms, scores, groups.codes))
        is_sampled = np.empty(len(order), dtype=bool)
        is_sampled[order] = _tails(scores[order], groups, size)
        design = cls.__new__(cls)
        design._set_up(reader.cohort, is_sampled, groups, residuals, known)
        return design

    def _set_up(
        self,
        cohort: Cohort,
        is_sampled: Bools,
        strata: Groups,
        residuals: Floats | None,
        known: dict[str, Any],
    ) -> None:
        selected_on = strata.to_columns() | known
        super().__init__(cohort, is_sampled, 1.0 * is_sampled, selected_on=selected_on)
        self.strata = strata
        self.working_residual = residuals

    @property
    def description(self) -> str:
        """The design in a few words."""
        names = ", ".join(self.strata.names)
        return "extreme-residual sample" + (f", stratified by {names}" if names else "")

    def require_weights(self) -> None:
        """Refuse weighting."""
        self.refuse("Weighting", "every subject to have had a chance of selection")

    def phase_two(self, influence: Floats) -> Floats:
        """Refuse: a selection that is not random has no sampling variance to estimate."""
        self.require_weights()
        return influence

    def summary(self) -> Report:
        """Return the counts by stratum."""
        share = self.sample_size / self.cohort_size
        facts = {"Cohort": self.cohort_size, "Sampled": f"{self.sample_size:,} ({share:.1%})"}
        counts = {"cohort": self.strata.counts(), "sampled": self.strata.counts(self.is_sampled)}
        table = pd.DataFrame(counts, self.strata.to_index())
        note = f"Weights cannot represent this cohort. Valid estimators: {self.valid_estimators}."
        title = self.description[0].upper() + self.description[1:]
        return Report(Contents(title, facts, [table], [note]))

    def _own_columns(self) -> dict[str, Any]:
        return {} if self.working_residual is None else {"residual": self.working_residual}


def _tails(scores: Floats, strata: Groups, size: ByStratum) -> Bools:
    """Choose among subjects who are sorted by stratum and then by score."""
    available = strata.counts()
    stratum = np.repeat(np.arange(len(strata)), available)
    ends = np.cumsum(available)[stratum]
    from_top = ends - 1 - np.arange(len(scores))
    from_bottom = available[stratum] - 1 - from_top
    # Subjects join in the order highest, lowest, second highest, and so on.
    turn = np.minimum(2 * from_top, 2 * from_bottom + 1)
    sizes: Ints = sample_sizes(size, strata)
    if isinstance(size, (Mapping, pd.Series)):
        return np.asarray(turn < sizes[stratum])
    partner = ends - 1 - from_bottom
    gap = np.where(turn < 2, np.inf, np.abs(scores - scores[partner]))
    chosen = np.zeros(len(scores), dtype=bool)
    chosen[np.lexsort((turn, stratum, turn // 2, -gap))[: sizes.sum()]] = True
    return chosen
