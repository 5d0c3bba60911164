"""The few subjects who hold a coefficient's information because their values lie far out.

A subject's part in the information on a slope is its squared distance d from the column's centre,
times its relative risk where the model is multiplicative. A large part is no fault in itself: the
exposed hold all the information on a rare exposure, and the top of a log-normal marker holds much
of it. So the k farthest subjects stand out only if

1. each has ten times the leverage of any other subject;
2. the others are enough to estimate the slope, and their own tail does not explain the gap; and
3. together they hold a tenth of the information. Were their values meaningless, that is the share
   by which a slope would shrink.

For the second, take the distances in falling order. In any tail of Pareto's kind the spacings
j log(d_j / d_{j+1}) are independent exponentials with one mean (Renyi), so the k-th is s times the
mean of the next m with probability (1 + s / m)^-m. Taking a power of the column changes nothing,
and lighter tails, the log-normal included, make it conservative.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from twophase._numerics.arrays import Floats, Ints, column_blocks

_GAP = 10**0.5  # in distance, so tenfold in leverage
_CHANCE = 1e-3  # for a column, shared among the counts k as 1 / (k (k + 1))
_SHARE = 0.1
_LEVELS = 3  # a flag, a genotype or a stage has no more distances than these, and no tail
_FEWEST_SPACINGS, _MOST_SPACINGS = 10, 50
_LIGHTEST_TAIL = 0.15  # the mean spacing of a normal sample of thousands
_ROUNDING = 1e-10


@dataclass(frozen=True)
class FarRows:
    """The ``rows`` that stand out in a ``column``, farthest first, and their ``share``."""

    column: int
    rows: Ints
    share: float


def find_far_rows(x: Floats, subjects: Ints, slopes: Floats) -> list[FarRows]:
    """Search n-by-p covariates, in which NaN is unmeasured.

    ``slopes`` are the columns' log ratios, or 0 where the model is not multiplicative.
    """
    sizes = np.bincount(subjects)
    found = []
    for column in _with_few_far_values(x, _few(sizes) * sizes.max()):
        rows = np.flatnonzero(~np.isnan(x[:, column]))
        if not len(rows):
            continue
        deviations = x[rows, column] - np.median(x[rows, column])
        distances, by_subject = np.abs(deviations), np.zeros(len(sizes))
        np.maximum.at(by_subject, subjects[rows], distances)
        ordered = -np.sort(-by_subject[by_subject > _ROUNDING * by_subject.max()])
        count = _count_apart(ordered, _few(np.bincount(subjects[rows])))
        if not count:
            continue
        far = distances >= ordered[count - 1]
        eta = slopes[column] * deviations
        parts = distances**2, distances**2 * np.exp(np.minimum(eta - eta[distances > 0].max(), 0))
        share = max(part[far].sum() / part.sum() for part in parts)
        if share >= _SHARE:
            order = np.argsort(-distances[far], kind="stable")
            found.append(FarRows(int(column), rows[far][order], float(share)))
    return found


def _few(sizes: Ints) -> int:
    """Return ten, within 2 to 10% of the subjects who have rows."""
    total = np.count_nonzero(sizes)
    return int(np.clip(10, total / 50, total / 10))


def _with_few_far_values(x: Floats, few: int) -> Ints:
    """Rule out, with no sorting, the columns in which many values are near the farthest."""
    x = np.asfortranarray(x)  # numpy is ten times slower down the columns of a C array
    center = x.mean(axis=0)
    reach = np.maximum(x.max(axis=0) - center, center - x.min(axis=0)) / _GAP
    counts = np.zeros(x.shape[1], dtype=np.intp)
    for block in column_blocks(x.T):
        counts += (np.abs(x[block] - center) >= reach).sum(axis=0)
        if (counts > few).all():
            break
    return np.flatnonzero(counts <= few)


def _count_apart(distances: Floats, few: int) -> int:
    """Return how many of some positive distances, in falling order, lie apart from the rest."""
    top = distances[: few + 1]
    for count in np.flatnonzero(top[:-1] >= _GAP * top[1:])[::-1] + 1:
        far, rest = distances[:count], distances[count:]
        if len(rest) > count and _chance(far, rest) < _CHANCE / (count * (count + 1)):
            return int(count)
    return 0


def _chance(far: Floats, rest: Floats) -> float:
    """Return the chance that the tail of ``rest`` leaves such a gap below the ``far`` distances."""
    logs = np.log(rest)
    levels, ties = np.unique(-logs.round(8), return_counts=True)
    step = np.diff(np.exp(-levels[::-1]), prepend=0.0).min()  # what the values are rounded to
    gap = np.log(far[-1] / (rest[0] + step / 2))
    count, size, spacing = float(len(far)), min(len(logs) - 1, _MOST_SPACINGS), _LIGHTEST_TAIL
    if len(levels) > _LEVELS:
        # Values that come in clusters, as those of areas do, count once.
        cluster = min(ties[:_FEWEST_SPACINGS].min(), np.unique(far, return_counts=True)[1].min())
        count, logs = count / cluster, logs[::cluster]
        size = min(len(logs) - 1, int(np.clip(len(logs) // 5, _FEWEST_SPACINGS, _MOST_SPACINGS)))
        spacing = max(spacing, (logs[:size] - logs[size]).sum() / max(size, 1))
    return float((1 + count * gap / spacing / size) ** -size) if size >= _FEWEST_SPACINGS else 1.0
