"""Stratified simple random sampling."""

from __future__ import annotations

from typing import Self

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, Columns, Groups
from twophase._numerics.arrays import Bools, Ints
from twophase._support.parallel import Seed
from twophase.designs.cells import (
    ByStratum,
    CellDesign,
    draw_from_cells,
    refuse_sample_alone,
    sample_sizes,
    unlisted_subjects,
)
from twophase.designs.cohort import Cohort, CohortReader


class Stratified(CellDesign, tag="stratified design"):
    """A fixed number of subjects drawn at random from each stratum.

    Parameters
    ----------
    data : DataFrame
        The cohort, or only its sampled rows together with ``cohort_size``.
    sampled : str or Series
        Whether the subject was sampled.
    strata : str, Series or list of them, optional
        The sampling strata, which may include the outcome.
    cohort_size : int or mapping, optional
        The size of the cohort, by stratum if there are strata. It is required if everyone in the
        data is sampled; a census gives its number of subjects.
    id : str, optional
        The column of subjects' ids. The default is the index.
    """

    def __init__(
        self,
        data: pd.DataFrame,
        sampled: Column,
        strata: Columns | None = None,
        *,
        cohort_size: ByStratum | None = None,
        id: Column | None = None,
    ) -> None:
        reader = CohortReader(data, id)
        groups = reader.groups(strata, "strata")
        is_sampled = reader.indicator(sampled, "sampled")
        refuse_sample_alone(is_sampled, cohort_size)
        self._set_up(reader.cohort, is_sampled, groups, unlisted_subjects(cohort_size, groups))
        self.refuse_empty_cells()

    @classmethod
    def draw(
        cls,
        data: pd.DataFrame,
        size: ByStratum,
        strata: Columns | None = None,
        *,
        id: Column | None = None,
        rng: Seed = None,
    ) -> Self:
        """Draw a sample from the cohort.

        Parameters
        ----------
        size : int or mapping
            The number to draw from each stratum, or a total. A total is shared in proportion to
            the strata's sizes, with at least two from each.
        rng : int or Generator, optional
            The same seed draws the same ids, whatever the order of the rows.
        """
        reader = CohortReader(data, id)
        groups = reader.groups(strata, "strata")
        uniforms = reader.subjects.uniforms(np.random.default_rng(rng))
        is_sampled = draw_from_cells(groups.codes, sample_sizes(size, groups), uniforms)
        return cls.from_arrays(reader.cohort, is_sampled, groups, unlisted_subjects(None, groups))

    @classmethod
    def from_arrays(cls, cohort: Cohort, is_sampled: Bools, strata: Groups, unlisted: Ints) -> Self:
        """Make the design from columns that have been read already."""
        design = cls.__new__(cls)
        design._set_up(cohort, is_sampled, strata, unlisted)
        return design

    def _set_up(self, cohort: Cohort, is_sampled: Bools, strata: Groups, unlisted: Ints) -> None:
        super().__init__(cohort, is_sampled, strata, unlisted, selected_on=strata.to_columns())

    @property
    def description(self) -> str:
        """The design in a few words."""
        names = ", ".join(self.cells.names)
        return f"random sample, stratified by {names}" if names else "simple random sample"
