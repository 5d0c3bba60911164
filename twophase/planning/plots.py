"""The plot that simulations and comparisons of designs share."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from twophase._support.plotting import get_axes, plain_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKERS = "osD^v<>"


def dot_plot(
    values: pd.Series, errors: pd.Series, label: str, target: float | None, ax: Axes | None
) -> Axes:
    """Draw values with 95% intervals: a line for the index's first level, a colour for its second."""
    lines, names = values.index.get_level_values(0).factorize()
    colours, kinds = values.index.get_level_values(1).factorize()
    ax = get_axes(ax, (7.5, min(1.2 + len(names) * (0.25 + 0.07 * len(kinds)), 30.0)))
    if target is not None:
        ax.axvline(target, color="0.6", linewidth=0.8)
    in_line = pd.Series(colours).groupby(lines)
    places = lines + 0.7 / len(kinds) * (in_line.rank() - (in_line.transform("size") + 1) / 2)
    for edge in np.arange(1, len(names)) - 0.5:
        ax.axhline(edge, color="0.92", linewidth=0.8, zorder=0)
    for number, kind in enumerate(kinds):
        own = colours == number
        ax.errorbar(
            values[own],
            places[own],
            xerr=1.96 * errors[own],
            fmt=_MARKERS[number % len(_MARKERS)],
            markersize=4,
            label=plain_text(kind),
        )
    ax.set_yticks(np.arange(len(names)), [plain_text(name) for name in names])
    ax.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
