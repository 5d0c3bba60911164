"""Axes for the plot methods, which need the ``plot`` extra."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def get_axes(ax: Axes | None, size: tuple[float, float] = (6.0, 4.0)) -> Axes:
    """Return the user's axes, or those of a new figure."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib: install twophase with its 'plot' extra."
        ) from error
    _, axes = pyplot.subplots(figsize=size, layout="constrained")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def plain_text(label: Any) -> str:
    """Keep matplotlib from reading a user's label as mathematics."""
    return str(label).replace("$", r"\$")


def draw_band(
    ax: Axes,
    x: ArrayLike,
    y: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    *,
    label: Any = None,
    steps: bool = True,
) -> None:
    """Draw a curve, right-continuous if ``steps``, inside its confidence band."""
    name = None if label is None else plain_text(label)
    (line,) = ax.plot(x, y, drawstyle="steps-post" if steps else "default", label=name)
    step: Any = "post" if steps else None
    ax.fill_between(x, lower, upper, step=step, color=line.get_color(), alpha=0.2, linewidth=0)
