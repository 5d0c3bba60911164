"""Sampling the subjects with the most extreme residuals under a model of the cheap covariates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.base.model import Results

from twophase._inputs.columns import Column, Columns, Groups
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._support.messages import check_count
from twophase._support.parallel import Seed
from twophase._support.report import Contents, Report
from twophase.designs.base import Design
from twophase.designs.cells import ByStratum, sample_sizes
from twophase.designs.cohort import Cohort, CohortReader
from twophase.designs.external_risk import read_complete
from twophase.designs.working_residuals import read_residuals, working_model
from twophase.protocols.risk_model import WorkingModel
from twophase.protocols.selection import WORKING_RISK, Selection

_TIED_DIGITS = 9
_SUBJECTS_PER_BAND = 8


class ResidualExtremes(Design, tag="extreme-residual design"):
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
        residual: Column | Results | None = None,
        id: Column | None = None,
    ) -> None:
        reader = CohortReader(data, id)
        groups = reader.groups(strata, "strata")
        fit = working_model(residual)
        residuals, known = (None, {}) if residual is None else read_residuals(reader, residual, fit)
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
        residual: Column | Results,
        size: ByStratum,
        strata: Columns | None = None,
        *,
        bands: int | None = None,
        spread: Column | None = None,
        id: Column | None = None,
        rng: Seed = None,
    ) -> Self:
        """Take the largest and the smallest residuals of each stratum and band of risk.

        Parameters
        ----------
        residual : str, Series or fitted results
            Martingale residuals of a Cox model, or the outcome less its fitted mean for a linear
            or logistic one; or the results of such a fit to ``data``. A Cox model with no
            covariates gives Lawless's design: the earliest cases and the longest-followed controls.
            A fit to repeated measurements is refused, since no estimator could analyse the sample.
        size : int or mapping
            The number to draw from each stratum, or a total. It goes, a pair at a time, to
            wherever the next two residuals are furthest apart, after one pair to each stratum. An
            odd subject comes from the upper tail.
        bands : int, optional
            Cut each stratum into this many quantile bands of the working model's risk, and take
            the tails of each. Otherwise low-risk cases are set against high-risk controls, which
            says little about the marker. For a fitted Cox or logistic model the default is a band
            for every 8 subjects drawn; for a linear one, or a column of residuals, it is 1.
        spread : str or Series, optional
            The marker's expected standard deviation given the cheap covariates, up to a constant.
            Residuals are multiplied by it.
        rng : int or Generator, optional
            Chooses among equal residuals, whatever the order of the rows.
        """
        reader = CohortReader(data, id)
        groups = reader.groups(strata, "strata")
        fit = working_model(residual)
        residuals, known = read_residuals(reader, residual, fit)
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
        sizes = sample_sizes(size, groups)
        counts = _band_counts(bands, fit, sizes)
        cells = _cut_into_bands(groups.codes, known.get(WORKING_RISK), counts)
        quotas = sizes if isinstance(size, (Mapping, pd.Series)) else sizes.sum(keepdims=True)
        is_sampled = _tails(scores, uniforms, groups.codes, cells, quotas)
        design = cls.__new__(cls)
        design._set_up(reader.cohort, is_sampled, groups, residuals, known)
        design.bands = int(counts.max())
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
        super().__init__(cohort, is_sampled, is_sampled.astype(np.float64), selected_on=selected_on)
        self.strata, self.bands = strata, 1
        self.working_residual = residuals

    def _declare(self, known: Selection) -> Selection:
        return replace(known, cells=self.strata, working_residual=self.working_residual)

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

    def reweight(self, multiplicity: Floats) -> Floats:
        """Refuse: there are no weights to resample."""
        self.require_weights()
        return multiplicity

    def summary(self) -> Report:
        """Return the counts by stratum."""
        share = self.sample_size / self.cohort_size
        facts = {"Cohort": self.cohort_size, "Sampled": f"{self.sample_size:,} ({share:.1%})"}
        if self.bands > 1:
            each = " in the largest stratum" if len(self.strata) > 1 else ""
            facts["Bands of risk"] = f"{self.bands:,}{each}"
        counts = {"cohort": self.strata.counts(), "sampled": self.strata.counts(self.is_sampled)}
        table = pd.DataFrame(counts, self.strata.to_index())
        note = f"Weights cannot represent this cohort. Valid estimators: {self.valid_estimators}."
        title = self.description[0].upper() + self.description[1:]
        return Report(Contents(title, facts, [table], [note]))

    def _own_columns(self) -> dict[str, Any]:
        return {} if self.working_residual is None else {"residual": self.working_residual}


def _band_counts(bands: int | None, fit: WorkingModel | None, sizes: Ints) -> Ints:
    """Return the number of bands in each stratum."""
    if bands is None:
        of_events = fit is not None and fit.outcome_kind is not None
        return np.maximum(sizes // _SUBJECTS_PER_BAND * of_events, 1)
    if check_count("bands", bands) > 1 and fit is None:
        raise ValueError(
            "bands needs the working model's risks, so pass its fitted results as residual. With "
            "a column of residuals, give bands of your own as strata."
        )
    if bands > max(sizes.sum() // 2, 1):
        raise ValueError(f"bands is {bands:,}, more than the {sizes.sum() // 2:,} pairs drawn.")
    return np.full(len(sizes), int(bands))


def _cut_into_bands(strata: Ints, risks: Floats | None, counts: Ints) -> Ints:
    """Return each subject's band, numbered across the strata. Equal risks share one."""
    if risks is None or counts.max() == 1:
        return strata
    within = pd.Series(risks.round(_TIED_DIGITS)).groupby(strata)
    places = (within.rank().to_numpy() - 0.5) / np.bincount(strata)[strata]
    bands = (places * counts[strata]).astype(np.intp)
    return np.asarray((np.cumsum(counts) - counts)[strata] + bands)


def _tails(scores: Floats, uniforms: Floats, strata: Ints, cells: Ints, quotas: Ints) -> Bools:
    """Choose pairs from the two ends of the cells. ``quotas`` is by stratum, or one total."""
    order = np.lexsort((uniforms, scores, cells))
    scores, strata, cells = scores[order], strata[order], cells[order]
    from_bottom = _places(cells)
    from_top = np.bincount(cells)[cells] - 1 - from_bottom
    # A cell's subjects join in the order highest, lowest, second highest, and so on.
    turn = np.minimum(2 * from_top, 2 * from_bottom + 1)
    partner = np.arange(len(scores)) + from_top - from_bottom
    gap = np.abs(scores - scores[partner])
    # Ties between cells go by chance, or they would all go to the bands of lowest risk.
    luck = uniforms[order] + uniforms[order][partner]
    queue = np.lexsort((turn, luck, turn // 2, -gap, strata))
    places = _places(strata[queue])
    if len(quotas) > 1:
        taken = queue[places < quotas[strata[queue]]]
    else:
        keys = (turn[queue], luck[queue], turn[queue] // 2, -gap[queue], places >= 2)
        taken = queue[np.lexsort(keys)[: quotas[0]]]
    chosen = np.zeros(len(scores), dtype=bool)
    chosen[order[taken]] = True
    return chosen


def _places(codes: Ints) -> Ints:
    """Count from zero within each run of sorted codes."""
    return np.asarray(np.arange(len(codes)) - np.searchsorted(codes, codes))
