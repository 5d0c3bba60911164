"""The hand-off to the laboratory: a blinded list in batches, and the key that merges results back."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import (
    Column,
    Columns,
    as_list,
    blank_rows,
    check_frame,
    get_column,
    refuse_rows,
)
from twophase._inputs.subjects import Subjects
from twophase._numerics.arrays import Bools, Ints, group_representatives
from twophase._storage.files import load_json, target_of, to_json, write_atomically
from twophase._storage.stored import Stored
from twophase._support.messages import check_count, counted, some
from twophase._support.parallel import Seed
from twophase._support.report import Contents, Report, spreadsheet_text
from twophase._support.warnings import MissingDataWarning, warn
from twophase.designs.base import Design
from twophase.designs.cohort import CohortReader
from twophase.models.conditional_logit.records import record_name
from twophase.planning.assays import by_subject
from twophase.planning.batches import bundles, pack
from twophase.planning.codes import draw_codes, find_places

_OWN_COLUMNS = ("batch", "position", "code")


class PullList(Stored, tag="pull list"):
    """Specimens in batches, under codes that say nothing about their subjects. See ``pull_list``."""

    def __init__(
        self, design: Design, sheet: pd.DataFrame, numbers: Ints, is_case: Bools | None
    ) -> None:
        self.cohort, self.sheet, self.numbers, self.is_case = design.cohort, sheet, numbers, is_case
        self.description = design.description

    def __repr__(self) -> str:
        return (
            f"<PullList: {len(self.sheet):,} specimens in batches 1 to {self.sheet['batch'].max()}>"
        )

    def to_frame(self) -> pd.DataFrame:
        """Return the blinded list: ``batch``, ``position``, ``code`` and the ``specimen`` columns."""
        return self.sheet.copy()

    @property
    def key(self) -> pd.DataFrame:
        """The list with each specimen's id and whether it is a case. Keep it from the laboratory."""
        subjects = self.cohort.subjects
        key = self.sheet.copy()
        name = subjects.id_name or "id"
        if name in (*_OWN_COLUMNS, "case") or (name in key and subjects.id_name is None):
            name = f"subject_{name}"
        key[name] = subjects.ids.to_flat_index()[self.numbers]
        return key if self.is_case is None else key.assign(case=self.is_case)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the blinded list, in which a spreadsheet runs nothing as a formula."""
        sheet = self.sheet.map(spreadsheet_text).rename(columns=spreadsheet_text)
        write_atomically(path, sheet.to_csv(index=False).encode("utf-8-sig"))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the list and its key as JSON, for ``load_pull_list``.

        A different file is replaced only with ``overwrite``, since results are useless without
        their key.
        """
        if self.cohort.subjects.id_name is None:
            raise ValueError(
                "Saving needs a design with id=, since an index does not survive a merge."
            )
        content = to_json(self).encode()
        target = target_of(path)
        if not overwrite and target.exists() and not self._is_in(target, content):
            raise ValueError(
                f"{path} exists, and may be the only key to a list that was sent. Give another "
                "path, or overwrite=True."
            )
        write_atomically(path, content)

    @staticmethod
    def _is_in(target: Path, content: bytes) -> bool:
        """Say whether a file, of whichever format version, holds this very list."""
        with suppress(ValueError):
            return to_json(load_pull_list(target)).encode() == content
        return False

    def summary(self) -> Report:
        """Return the numbers of specimens and of cases in each batch."""
        batches = self.key.groupby("batch")
        table = batches.size().to_frame("specimens")
        if self.is_case is not None:
            table["cases"] = batches["case"].sum()
            table["share of cases"] = table["cases"] / table["specimens"]
        subjects = len(np.unique(self.numbers))
        facts = {
            "Design": self.description,
            "Subjects": subjects,
            "Specimens": len(self.sheet),
            "Batches": len(table),
        }
        notes = []
        if len(self.sheet) > subjects:
            further = counted(len(self.sheet) - subjects, "further aliquot")
            notes.append(
                f"Keeping every matched set whole takes {further}, of subjects who serve in sets "
                "of different batches. Larger batches need fewer."
            )
        return Report(Contents("Pull list", facts, [table], notes))

    def merge(self, data: pd.DataFrame, results: pd.DataFrame, on: str = "code") -> pd.DataFrame:
        """Return a copy of the cohort with the laboratory's columns and each specimen's ``batch``.

        Parameters
        ----------
        data : DataFrame
            The cohort. Its rows, their order and its index are kept.
        results : DataFrame
            A row for each specimen, in any order. Any of the list's own columns that it has, such
            as ``batch`` and ``position``, must agree with the codes.
        on : str
            The column of ``results`` that holds the codes.

        Returns
        -------
        DataFrame
            With one value a subject in each column, from an aliquot that did not fail there. If
            anyone has several aliquots, each column ``x`` comes with ``aliquots_of_x``, from which
            ``ConditionalLogit`` gives each set the values of its own batch.
        """
        check_frame(results, "results")
        results = results[~blank_rows(results)]
        places = find_places(self.sheet, results, on)
        assays = results.drop(columns=[on, *self.sheet.columns], errors="ignore")
        if not assays.shape[1]:
            raise ValueError("results has no columns other than the list's own.")
        names = [*assays.columns, "batch"]
        check_frame(data)
        filled = [name for name in names if name in data and data[name].notna().any()]
        if filled:
            raise ValueError(
                f"The data already has values in {some(filled)}. Rename or drop them first."
            )
        listed = np.zeros(len(self.cohort.subjects), dtype=bool)
        listed[self.numbers] = True
        found, numbers = self.cohort.locate(data, listed)
        listed[self.numbers[places]] = False
        if listed.any():
            warn(
                MissingDataWarning,
                f"There is no result for {self.cohort.subjects.describe(listed)}. If none will "
                "come, use design.adjust_for_nonresponse or MultipleImputation.",
            )
        # An aliquot with no row has failed, like one whose row is empty.
        answered = np.flatnonzero(~listed[self.numbers])
        assays = assays.set_axis(places).reindex(answered)
        assays["batch"] = self.sheet["batch"].to_numpy()[answered]
        values = by_subject(assays, self.numbers[answered])
        values = values.reindex(np.append(numbers, -1)[found.of_row]).set_axis(data.index)
        merged = data.drop(columns=[record_name(name) for name in names], errors="ignore")
        empty = [name for name in names if name in data]
        for name in empty:
            merged[name] = values[name].array
        merged = pd.concat([merged, values.drop(columns=empty)], axis=1)
        merged.attrs = data.attrs
        return merged


def pull_list(
    design: Design,
    batch_size: int,
    data: pd.DataFrame | None = None,
    *,
    specimen: Columns | None = None,
    case: Column | None = None,
    rng: Seed = None,
) -> PullList:
    """Arrange a design's sample in blinded batches for the laboratory.

    A matched set is never split between batches. Cases, and the design's strata, are spread
    evenly over the batches, and the order within each is random.

    Parameters
    ----------
    design : design
    batch_size : int
        The most specimens in a batch. Leave room for the laboratory's own standards.
    data : DataFrame, optional
        The cohort, only if ``specimen`` or ``case`` is given.
    specimen : str or list of str, optional
        Columns that the list shows, such as a barcode or a place in the freezer.
    case : str or Series, optional
        Who is a case, for a design that does not know.
    rng : int or Generator, optional
        The same call with the same seed gives the same list, whatever the order of the rows. Any
        other list has other codes.
    """
    if not isinstance(design, Design):
        raise TypeError(f"design must be a twophase design; got {type(design).__name__}.")
    # Calibration and smoothing change the weights, and not who is pulled with whom.
    design = design.as_drawn
    capacity, generator = check_count("batch_size", batch_size), np.random.default_rng(rng)
    by_id = design.subjects.id_order()
    sample = by_id[design.is_sampled[by_id]]
    shown, is_case = _read_columns(design, data, sample, specimen, case)
    sets = _matched_sets(design, sample)
    largest = max(map(len, sets), default=1)
    if largest > capacity:
        raise ValueError(f"batch_size is {capacity:,}, but a matched set has {largest:,} members.")
    groups = bundles(sets, len(sample), capacity)
    cells = design.selection.cells
    codes = np.zeros_like(sample) if cells is None else cells.codes[sample]
    balanced = _upper_tail(design, sample) if is_case is None else is_case
    batch = pack(groups, balanced, codes, capacity, generator)
    members, batch = np.concatenate(groups), np.repeat(batch, list(map(len, groups)))
    # Two bundles that share a subject may have met in a batch, and then one aliquot serves both.
    batch, members = np.divmod(np.unique(batch * len(sample) + members), len(sample))
    order = np.lexsort((generator.random(len(batch)), batch))
    batch, members = batch[order], members[order]
    position = np.arange(len(batch)) - np.searchsorted(batch, batch)
    shown = {name: column.array.take(members) for name, column in shown.items()}
    numbers, is_case = sample[members], None if is_case is None else is_case[members]
    contents = [[capacity, len(design.subjects), *shown], design.subjects.ids[numbers].tolist()]
    contents += [each.tolist() for each in (batch, balanced[members], *shown.values())]
    own = batch + 1, position + 1, draw_codes(len(batch), contents, generator)
    sheet = pd.DataFrame(dict(zip(_OWN_COLUMNS, own, strict=True)) | shown)
    return PullList(design, sheet, numbers, is_case)


def _upper_tail(design: Design, sample: Ints) -> Bools:
    """Flag the positive residuals, which stand in for the cases of a design that has no outcome."""
    residuals = design.selection.working_residual
    return np.zeros(len(sample), bool) if residuals is None else residuals[sample] > 0


def _read_columns(
    design: Design,
    data: pd.DataFrame | None,
    sample: Ints,
    specimen: Columns | None,
    case: Column | None,
) -> tuple[dict[Any, pd.Series], Bools | None]:
    """Return the sample's columns for the list, and which of it are cases."""
    is_case = design.selection.is_case
    is_case = None if is_case is None else is_case[sample]
    if not as_list(specimen) and case is None:
        if data is not None:
            raise ValueError(
                "data= is read only for specimen= and case=. Give one of them, or leave data out."
            )
        return {}, is_case
    if data is None:
        raise ValueError("specimen= and case= name columns of the cohort, so give data= too.")
    found, numbers = design.cohort.locate(data, design.is_sampled)
    own = pd.Index(numbers).get_indexer(sample)
    rows = found.rows[design.is_sampled[numbers[found.codes]]]
    reader = CohortReader(data.take(rows), design.subjects.id_name, check_order=False)
    own = reader.subjects.ids.get_indexer(found.ids[own])
    hidden = [*_OWN_COLUMNS, "case", *design.outcome_names]
    if case is not None:
        outcome = get_column(data, case, "case").take(rows)
        is_case = reader.event(outcome, "case")[own]
        hidden.append(outcome.name)
    columns = [get_column(data, spec, "specimen").take(rows) for spec in as_list(specimen)]
    for column in columns:
        if column.name in hidden:
            raise ValueError(
                f"specimen may not show {column.name!r}, which is the outcome or a column of the list."
            )
    if len({column.name for column in columns}) < len(columns):
        raise ValueError("specimen has two columns of one name. Give each its own.")
    return {
        column.name: _per_subject(reader.subjects, column).take(own) for column in columns
    }, is_case


def _per_subject(subjects: Subjects, column: pd.Series) -> pd.Series:
    refuse_rows(column.isna().to_numpy(), column, "is missing", "Every sampled subject needs one.")
    subjects.constant(pd.factorize(column)[0], column.name)
    return column.take(group_representatives(subjects.codes, len(subjects)))


def _matched_sets(design: Design, sample: Ints) -> list[list[int]]:
    """Return each set's members as places in ``sample``, in an order that the rows' does not affect."""
    selection = design.selection
    if not selection.has_sets:
        return []
    if selection.set_members is None:
        design.refuse("pull_list", "the matched sets, and this design was declared without sets=")
    sets, members = selection.set_members
    places = pd.Series(pd.Index(sample).get_indexer(members))
    rows = places.groupby(sets).indices.values()
    return sorted(sorted(places.to_numpy()[own].tolist()) for own in rows)


def load_pull_list(path: str | os.PathLike[str]) -> PullList:
    """Reopen a list, with its key, that was written by ``PullList.save``."""
    return load_json(path, PullList, "pull list")
