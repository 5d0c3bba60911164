"""Plots of fitted models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from twophase._support.plotting import draw_band, get_axes, plain_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def forest_plot(table: pd.DataFrame, ratio: str | None, alpha: float, ax: Axes | None) -> Axes:
    """Draw ``estimate``, ``lower`` and ``upper`` by row; as ratios, if ``ratio`` names them."""
    if not len(table):
        raise ValueError("The model has no effects to plot.")
    ax = get_axes(ax, (6.5, 1.0 + 0.35 * len(table)))
    table = table.where(table["lower"].notna(), axis=0)
    table = np.exp(table) if ratio else table
    places = np.arange(len(table))
    ax.axvline(1 if ratio else 0, color="0.6", linewidth=0.8)
    ax.hlines(places, table["lower"], table["upper"], color="0.15")
    ax.plot(table["estimate"], places, "s", color="0.15", markersize=5)
    ax.set_yticks(places, [plain_text(name) for name in table.index])
    ax.set_ylim(len(table) - 0.5, -0.5)
    ax.set_xlabel(f"{(ratio or 'coefficient').capitalize()} ({100 * (1 - alpha):g}% interval)")
    if ratio:
        _ratio_axis(ax)
    figures = [
        "withheld" if np.isnan(low) else f"{estimate:.2f} ({low:.2f} to {high:.2f})"
        for estimate, low, high in table[["estimate", "lower", "upper"]].to_numpy()
    ]
    right = ax.secondary_yaxis("right")
    right.set_ticks(places, figures)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    return ax


def _ratio_axis(ax: Axes) -> None:
    from matplotlib import ticker

    ax.set_xscale("log")
    low, high = ax.get_xlim()
    if high / low < 4:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(6))
    else:
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 1e3 else (1,)))
    ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())


def risk_plot(risks: pd.DataFrame, labels: Sequence[Any], ax: Axes | None) -> Axes:
    """Draw the frame that ``absolute_risk`` gives: a curve and a band for each label."""
    ax = get_axes(ax)
    curves = risks[["time", "risk", "lower", "upper"]].to_numpy().reshape(len(labels), -1, 4)
    for label, curve in zip(labels, curves, strict=True):
        draw_band(ax, *curve.T, label=label)
    ax.set(xlabel="Time", ylabel="Absolute risk", ylim=(0, None))
    ax.margins(x=0)
    if len(labels) > 1:
        ax.legend(frameon=False)
    return ax
