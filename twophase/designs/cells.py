"""Sampling a fixed number from each cell of a cohort: the sizes, the draw and the variance."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from twophase._inputs.columns import Groups
from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._support.messages import check_count, counted, some
from twophase.designs.base import MAX_COHORT, Design
from twophase.designs.cohort import Cohort
from twophase.protocols.selection import Selection

ByStratum: TypeAlias = float | Mapping[Any, float] | pd.Series


def by_stratum(values: Mapping[Any, Any] | pd.Series, strata: Groups, name: str) -> list[Any]:
    """Put the values of a mapping in the order of the strata. Empty strata may be listed as 0."""
    keys, given = list(values.keys()), [value for _, value in values.items()]
    single = len(strata.names) == 1
    places = strata.find([k[0] if single and isinstance(k, tuple) else k for k in keys])
    everyone = np.ones(len(strata), dtype=bool)
    unknown = [key for key, at, value in zip(keys, places, given, strict=True) if at < 0 and value]
    if unknown:
        raise ValueError(
            f"{name} lists {some(unknown)}, which no subject in the data belongs to; the strata "
            f"are {strata.describe(everyone)}."
        )
    listed = np.bincount(places[places >= 0], minlength=len(strata))
    if (listed != 1).any():
        raise ValueError(f"{name} must give one value for {strata.describe(listed != 1)}.")
    return [given[i] for i in np.argsort(places)[(places < 0).sum() :]]


def sample_sizes(size: ByStratum, strata: Groups, name: str = "size") -> Ints:
    """Read the numbers to draw: by stratum, or a total to share in proportion to the strata."""
    available = strata.counts()
    if not isinstance(size, (Mapping, pd.Series)):
        if check_count(name, size) > available.sum():
            raise ValueError(
                f"{name} is {size:,}, but the cohort has {available.sum():,} subjects."
            )
        return allocate(int(size), available.astype(np.float64), available)
    sizes = np.array([check_count(name, n, 0) for n in by_stratum(size, strata, name)])
    short = sizes > available
    if short.any():
        raise ValueError(
            f"{name} asks for {some(sizes[short])} from {strata.describe(short)}, where there are "
            f"only {some(available[short])}."
        )
    return sizes


def allocate(total: int, shares: Floats, available: Ints) -> Ints:
    """Share a total in proportion, in whole numbers, with the two each that a variance needs."""
    fewest = np.minimum(available, 2)
    if total < fewest.sum():
        raise ValueError(
            f"A sample of {total:,} cannot give two subjects to each of {len(shares):,} strata. "
            "Merge strata, or sample more."
        )
    shares = np.maximum(shares, 1e-12 * (shares.max() or 1.0))
    # The total is piecewise linear in the constant of proportion, with a corner at each bound.
    corners = np.concatenate([fewest / shares, available / shares])
    order = np.argsort(corners)
    slopes = np.cumsum(np.concatenate([shares, -shares])[order])
    totals = fewest.sum() + np.append(0, np.cumsum(slopes[:-1] * np.diff(corners[order])))
    ideal = np.clip(np.interp(total, totals, corners[order]) * shares, fewest, available)
    sizes = np.floor(ideal + 1e-9).astype(np.intp)
    remainders = np.where(sizes < available, ideal - sizes, -1)
    sizes[np.argsort(-remainders, kind="stable")[: total - sizes.sum()]] += 1
    return sizes


def draw_from_cells(cells: Ints, sizes: Ints, uniforms: Floats) -> Bools:
    """Choose ``sizes`` subjects from the cells: those with the smallest random numbers."""
    order = np.argsort(cells + uniforms)
    available = np.bincount(cells, minlength=len(sizes))
    ends = np.cumsum(available) - available + sizes
    chosen = np.empty(len(cells), dtype=bool)
    chosen[order] = np.arange(len(cells)) < np.repeat(ends, available)
    return chosen


def unlisted_subjects(cohort_size: ByStratum | None, strata: Groups) -> Ints:
    """Count each stratum's subjects that ``cohort_size`` declares and the data does not hold."""
    listed = strata.counts()
    if cohort_size is None:
        return np.zeros_like(listed)
    if isinstance(cohort_size, (Mapping, pd.Series)):
        given = by_stratum(cohort_size, strata, "cohort_size")
    elif len(strata) == 1:
        given = [cohort_size]
    elif cohort_size == listed.sum():
        given = list(listed)
    else:
        raise ValueError(
            f"cohort_size must map each stratum to its size: {strata.describe(listed > 0)}."
        )
    sizes = [check_count("cohort_size", size) for size in given]
    if sum(sizes) > MAX_COHORT:
        raise ValueError(f"cohort_size is {sum(sizes):,}; the limit is {MAX_COHORT:,}.")
    unlisted = np.array(sizes) - listed
    if (unlisted < 0).any():
        raise ValueError(
            f"cohort_size is smaller than the {some(listed[unlisted < 0])} subjects that the data "
            f"holds for {strata.describe(unlisted < 0)}."
        )
    return unlisted


def refuse_sample_alone(is_sampled: Bools, cohort_size: ByStratum | None, advice: str = "") -> None:
    """Refuse data with no unsampled subject and no declared size, whose weights would all be 1."""
    if cohort_size is None and is_sampled.all():
        raise ValueError(
            f"Everyone in the data is sampled ({counted(len(is_sampled), 'subject')}), so it seems "
            "to hold only the sampled rows. Pass the whole cohort, or give cohort_size=, the size "
            "of the cohort that they were drawn from, by stratum if there are strata. If the whole "
            f"cohort was measured, no design is needed; cohort_size= can also say so.{advice}"
        )


class CellDesign(Design):
    """A simple random sample from each of some cells, weighted by N / n in the cell."""

    def __init__(
        self,
        cohort: Cohort,
        is_sampled: Bools,
        cells: Groups,
        unlisted: Ints,
        *,
        selected_on: dict[str, Any],
        outcome_names: tuple[str, ...] = (),
    ) -> None:
        """``unlisted`` counts each cell's unsampled subjects whom the data does not hold."""
        self.cells = cells
        self.cell_sizes = cells.counts() + unlisted
        self.cell_samples = cells.counts(is_sampled)
        fractions = self.cell_samples / np.maximum(self.cell_sizes, 1)
        super().__init__(
            cohort,
            is_sampled,
            fractions[cells.codes],
            cohort_size=int(self.cell_sizes.sum()),
            selected_on=selected_on,
            outcome_names=outcome_names,
        )

    def _declare(self, known: Selection) -> Selection:
        return replace(known, cells=self.cells)

    @property
    def _excused_cells(self) -> Bools:
        """Flag the cells from which the design itself calls for fewer than two subjects."""
        return np.zeros(len(self.cells), dtype=bool)

    def refuse_empty_cells(self) -> None:
        """Refuse cells that have subjects and no sampled one."""
        empty = (self.cell_sizes > 0) & (self.cell_samples == 0) & ~self._excused_cells
        if empty.any():
            raise ValueError(
                f"Nobody is sampled from {self.cells.describe(empty)}, so weights cannot represent "
                f"the {self.cell_sizes[empty].sum():,} subjects there. Merge such a stratum with "
                "a similar one."
            )

    def require_weights(self) -> None:
        """Refuse weighting if a cell has no sampled subject."""
        super().require_weights()
        self.refuse_empty_cells()

    def require_outcome_fractions(self, who: str, members: Ints, is_case: Bools) -> Floats:
        """Pair the cells that differ only in the outcome. One that nobody is in counts as whole."""
        self.require_weights()
        index, cells = self.cells.to_index(), self.cells.codes[self.sample[members]]
        for level in reversed(range(len(self.cells.names))):
            status, values = pd.factorize(index.get_level_values(level))
            flipped = status[cells] != is_case
            if len(values) == 2 and (flipped.all() or not flipped.any()):
                strata = index.droplevel(level).factorize()[0] if index.nlevels > 1 else 0 * status
                filled = self.cell_samples > 0
                fractions = np.ones((len(index), 2))
                fractions[strata[filled], (status ^ flipped[0])[filled]] = (
                    self.cell_samples[filled] / self.cell_sizes[filled]
                )
                return fractions[strata[cells]]
        return self.refuse(who, "as its outcome the very one that the sample was drawn on")

    def phase_two(self, influence: Floats, *, unbiased: bool = True) -> Floats:
        """Apply N^2 (1 - n / N) S / n in each cell; S divides by n - 1 if ``unbiased``, else n."""
        self._refuse_single_subjects()
        sizes, samples = self.cell_sizes, np.maximum(self.cell_samples, 1)
        cells = self.cells.codes[self.sample]
        factor = sizes / samples * (sizes - samples) / np.maximum(samples - unbiased, 1)
        means = group_sums(cells, influence, len(sizes)) / samples[:, None]
        return (factor[cells] * (influence.T - means.T.take(cells, axis=1))).T

    def _refuse_single_subjects(self) -> None:
        alone = (self.cell_samples == 1) & (self.cell_sizes > 1) & ~self._excused_cells
        if alone.any():
            raise ValueError(
                f"Only one subject is sampled from {self.cells.describe(alone)}, and a variance "
                "needs two. Merge such a stratum with a similar one."
            )

    def reweight(self, multiplicity: Floats) -> Floats:
        """Recompute N / n in each cell of the resampled cohort."""
        self._refuse_single_subjects()
        count = len(self.cells)
        unlisted = np.repeat(np.arange(count), self.cell_sizes - self.cells.counts())
        sizes = group_sums(np.concatenate([self.cells.codes, unlisted]), multiplicity, count)
        cells, drawn = self.cells.codes[self.sample], multiplicity[self.sample]
        # Where none of a cell's sample was drawn again, all of it stands for the cell.
        drawn = np.where(group_sums(cells, drawn, count)[cells] > 0, drawn, 1.0)
        return drawn * sizes[cells] / group_sums(cells, drawn, count)[cells]

    def _own_tables(self) -> list[pd.DataFrame]:
        samples = np.where(self.cell_samples > 0, self.cell_samples, np.nan)
        table = {
            "cohort": self.cell_sizes,
            "sampled": self.cell_samples,
            "fraction": self.cell_samples / np.maximum(self.cell_sizes, 1),
            "weight": self.cell_sizes / samples,
        }
        return [pd.DataFrame(table, self.cells.to_index())[self.cell_sizes > 0]]


def split_by_case(strata: Groups, is_case: Bools, name: str) -> Groups:
    """Return cells numbered 2 h for stratum h's non-cases and 2 h + 1 for its cases."""
    cases = ("non-cases", "cases")
    if not strata.names:
        return Groups(is_case.astype(np.intp), list(cases), [name])
    heads = strata.labels if len(strata.names) > 1 else [(label,) for label in strata.labels]
    labels = [(*head, status) for head in heads for status in cases]
    return Groups(2 * strata.codes + is_case, labels, [*strata.names, name])
