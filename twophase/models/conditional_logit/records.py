"""The columns in which a merged frame holds every aliquot of its subjects.

Beside a laboratory column ``x``, ``PullList.merge`` writes the record ``aliquots_of_x``. It is text,
so that it follows the frame through merges and files: the batch, as in ``3``, or each aliquot's
batch and value, as in ``{"3": 1.25, "7": null}``. The value in ``x`` is the first of these.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Ints

_PREFIX = "aliquots_of_"
COMPUTE_FIRST = (
    "Compute it in the laboratory's results before PullList.merge, or transform the laboratory's "
    "own column in the formula, so that every aliquot has its value."
)


def recorded_columns(data: pd.DataFrame) -> list[str]:
    """Return the names of the laboratory columns that have a record."""
    names = map(str, data.columns.tolist())
    return [name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX)]


def refuse_mixed_batches(data: pd.DataFrame, names: Collection[str]) -> None:
    """Refuse laboratory columns with several aliquots, in a model that would take one a subject."""
    for name in set(recorded_columns(data)).intersection(names):
        if len(first_values(read_records(data[record_name(name)]))[0]):
            raise ValueError(
                f"Some subjects have values of {name!r} from several batches, and strata of matched "
                "sets would mix them. Use ConditionalLogit with the same strata(), which gives each "
                "set its own batch's; for the whole sample, give design=."
            )


def record_name(name: Hashable) -> str:
    """Return the name of the column that records a laboratory column's aliquots."""
    return f"{_PREFIX}{name}"


def record_aliquots(values: pd.Series, batches: Ints, counts: Ints) -> np.ndarray:
    """Write each subject's record, from specimens in order of subject; it has ``counts`` of them."""
    starts, labels = np.cumsum(counts) - counts, batches.tolist()
    texts = np.arange(batches.max() + 1).astype(str).astype(object)
    records, plain = texts[batches[starts]], values.astype(object).where(values.notna(), None).array
    for subject in np.flatnonzero(counts > 1).tolist():
        own = range(starts[subject], starts[subject] + counts[subject])
        records[subject] = json.dumps({labels[i]: plain[i] for i in own}, default=str)
    return records


def read_records(column: pd.Series) -> list[dict[int, Any]]:
    """Return each row's value by batch. For a lone aliquot, only the batch is known."""

    def read(text: str) -> dict[int, Any]:
        record = json.loads(text)
        record = record if isinstance(record, dict) else {record: True}
        return {int(batch): value for batch, value in record.items()}

    codes, texts = pd.factorize(column)
    try:
        records = [*(read(str(text).strip() or "{}") for text in texts), {}]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{column.name!r} is not as PullList.merge wrote it ({error}). Merge the results again."
        ) from None
    return [records[code] for code in codes]


def first_values(records: list[dict[int, Any]]) -> tuple[Ints, list[Any]]:
    """Return the rows that have several aliquots, and the value that the merge gave each."""
    several = np.flatnonzero([len(record) > 1 for record in records])
    return several, [next(iter(records[row].values())) for row in several]
