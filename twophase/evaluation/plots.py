"""ROC, calibration and decision curves. Drawing on the same axes again adds a curve."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from twophase._support.plotting import draw_band, get_axes, plain_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_REFERENCE = "reference"


def _has_reference(ax: Axes) -> bool:
    return any(line.get_gid() == _REFERENCE for line in ax.lines)


def _square_axes(ax: Axes | None) -> Axes:
    ax = get_axes(ax, (4.6, 4.6))
    if not _has_reference(ax):
        ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8, linestyle="--", gid=_REFERENCE)
        ax.set_aspect("equal")
    return ax


def roc_plot(curve: pd.DataFrame, label: Any, area: float, ax: Axes | None) -> Axes:
    """Draw ``tpr`` against ``fpr``."""
    ax = _square_axes(ax)
    ax.plot(curve["fpr"], curve["tpr"], label=f"{plain_text(label)} (AUC {area:.3f})")
    ax.set(xlabel="False-positive rate", ylabel="True-positive rate")
    ax.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    ax.legend(frameon=False, loc="lower right")
    return ax


def calibration_plot(curve: pd.DataFrame, label: Any, ax: Axes | None) -> Axes:
    """Draw ``observed``, from ``lower`` to ``upper``, against ``predicted``."""
    earlier = ax.get_xlim()[1] if ax is not None and _has_reference(ax) else 0.0
    ax = _square_axes(ax)
    name = None if label is None else plain_text(label)
    (line,) = ax.plot(curve["predicted"], curve["observed"], "o-", markersize=4, label=name)
    ax.vlines(curve["predicted"], curve["lower"], curve["upper"], line.get_color(), linewidth=1)
    top = max(earlier, min(1.0, 1.05 * np.nanmax(curve[["predicted", "upper"]])), 1e-6)
    ax.set(xlabel="Predicted risk", ylabel="Observed risk", xlim=(0, top), ylim=(0, top))
    if label is not None:
        ax.legend(frameon=False, loc="upper left")
    return ax


def decision_plot(curve: pd.DataFrame, label: Any, ax: Axes | None) -> Axes:
    """Draw ``net_benefit`` in its band, with ``treat_all``, against the index."""
    ax = get_axes(ax)
    if not _has_reference(ax):
        ax.plot(curve.index, curve["treat_all"], color="0.5", linewidth=1, label="Treat all")
        ax.axhline(0, color="0.15", linewidth=0.8, label="Treat none", gid=_REFERENCE)
    benefit, lower, upper = curve[["net_benefit", "lower", "upper"]].to_numpy().T
    draw_band(ax, curve.index, benefit, lower, upper, label=label, steps=False)
    top = 1.05 * max(upper.max(), curve["treat_all"].max(), 1e-6)
    ax.set(xlabel="Risk threshold", ylabel="Net benefit", ylim=(-0.15 * top, top))
    ax.margins(x=0)
    ax.legend(frameon=False)
    return ax
