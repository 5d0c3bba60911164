"""Summaries that are statsmodels' own classes, and that keep users' labels as text."""

from __future__ import annotations

import csv
import html
import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.iolib import summary, summary2
from statsmodels.iolib.table import SimpleTable

_NARROWEST = 78
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)
_NUMBER = re.compile(r"[-+]?\d[\d,]*\.?\d*(e[-+]?\d+)?%?")


def format_number(value: Any) -> str:
    """Write a table cell, with at least three significant digits and ``-`` where withheld."""
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool):
        return f"{value:,}"
    if not isinstance(value, (float, np.floating)):
        return str(value)
    if np.isnan(value):
        return "-"
    size = abs(float(value))
    if size != 0 and not 1e-3 <= size < 1e6:
        return f"{value:.2e}"
    return f"{value:.{5 if 0 < size < 0.01 else 4 if size < 10 else 2}f}"


def format_pvalue(value: float) -> str:
    """Write a p-value to three decimals."""
    return "-" if np.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def _format_statistic(value: float) -> str:
    return "-" if np.isnan(value) else f"{value:.2f}"


def spreadsheet_text(value: Any) -> Any:
    """Keep a spreadsheet from running a label as a formula."""
    runs = isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") and value != "-"
    return f"'{value}" if runs and not _NUMBER.fullmatch(value) else value


@dataclass(frozen=True)
class Contents:
    """What a summary says. Columns whose name starts with ``P>`` are written as p-values."""

    title: str
    facts: Mapping[str, Any]
    frames: Sequence[pd.DataFrame] = ()
    notes: Sequence[str] = field(default_factory=tuple)

    def fact_rows(self) -> list[list[str]]:
        """Return the facts as rows of a name and a value."""
        return [[f"{name}:", format_number(value)] for name, value in self.facts.items()]

    def grids(self) -> list[list[list[str]]]:
        """Return each frame as rows of text, the header first."""
        return [_grid(frame) for frame in self.frames]


def _grid(frame: pd.DataFrame) -> list[list[str]]:
    corner = ", ".join(str(name) for name in frame.index.names if name is not None)
    stubs = [
        ", ".join(map(str, row)) if isinstance(row, tuple) else str(row) for row in frame.index
    ]
    columns = [[corner, *stubs]]
    for name, values in frame.items():
        write = format_pvalue if str(name).startswith("P>") else format_number
        write = _format_statistic if name in ("z", "t") else write
        columns.append([str(name), *map(write, values)])
    return [list(row) for row in zip(*columns, strict=True)]


class _Rendering:
    """Text, HTML, LaTeX and CSV for both of statsmodels' summary classes."""

    contents: Contents

    def __repr__(self) -> str:
        return self.as_text()

    def _notes(self) -> list[str]:
        # Read back from statsmodels' attribute, so that text added by the user is shown.
        extra = getattr(self, "extra_txt", None) or []
        return extra.split("\n") if isinstance(extra, str) else list(extra)

    def as_text(self) -> str:
        """Return the summary as plain text."""
        facts = self.contents.fact_rows()
        tables = [_aligned(grid) for grid in self.contents.grids()]
        width = max([_NARROWEST, *(len(table[0]) for table in tables)])
        indent = max((len(name) for name, _ in facts), default=0) + 2
        lines = [self.contents.title.center(width).rstrip(), "=" * width]
        for name, value in facts:
            lines += textwrap.wrap(
                name.ljust(indent) + value, width, subsequent_indent=" " * indent
            )
        for grid in self.contents.grids():
            header, *body = _aligned(grid, width)
            lines += ["=" * width, header, "-" * width, *body]
        lines.append("=" * width)
        for note in self._notes():
            lines += textwrap.wrap(note, width)
        return "\n".join(lines)

    def as_html(self) -> str:
        """Return the summary as HTML."""

        def row(cells: list[str], tag: str = "td") -> str:
            stub, *rest = map(html.escape, cells)
            return f"<tr><th>{stub}</th>{''.join(f'<{tag}>{c}</{tag}>' for c in rest)}</tr>"

        caption = f"<caption>{html.escape(self.contents.title)}</caption>"
        tables = [[caption, *map(row, self.contents.fact_rows())]]
        tables += [[row(grid[0], "th"), *map(row, grid[1:])] for grid in self.contents.grids()]
        parts = ["\n".join(['<table class="simpletable">', *rows, "</table>"]) for rows in tables]
        return "\n".join(parts + [f"<p>{html.escape(note)}</p>" for note in self._notes()])

    def as_latex(self) -> str:
        """Return the summary as LaTeX, which needs the ``booktabs`` package."""

        def tabular(columns: str, rows: list[list[str]], header: bool) -> list[str]:
            lines = [" & ".join(c.translate(_LATEX) for c in row) + r" \\" for row in rows]
            lines[1:1] = [r"\midrule"] * header
            begin = rf"\begin{{tabular}}{{{columns}}}"
            return [begin, r"\toprule", *lines, r"\bottomrule", r"\end{tabular}", ""]

        lines = [r"\begin{center}", rf"\textbf{{{self.contents.title.translate(_LATEX)}}}", ""]
        lines += tabular(r"lp{0.6\linewidth}", self.contents.fact_rows(), header=False)
        for grid in self.contents.grids():
            lines += tabular("l" + "r" * (len(grid[0]) - 1), grid, header=True)
        lines.append(r"\end{center}")
        return "\n".join(lines + [f"\n{note.translate(_LATEX)}" for note in self._notes()])

    def as_csv(self) -> str:
        """Return the summary as comma-separated values."""
        rows = [[self.contents.title], *self.contents.fact_rows()]
        for grid in self.contents.grids():
            rows += [[], *grid]
        rows += [[note] for note in self._notes()]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(spreadsheet_text, r) for r in rows)
        return text.getvalue()


def _aligned(grid: list[list[str]], width: int = 0) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
    gap = max(2, min(6, (width - first - sum(widths)) // max(len(widths), 1)))
    first = max(first, width - sum(widths) - gap * len(widths))
    return [
        stub.ljust(first) + "".join(c.rjust(w + gap) for c, w in zip(cells, widths, strict=True))
        for stub, *cells in grid
    ]


class Report(_Rendering, summary.Summary):
    """A statsmodels ``Summary``; ``tables`` holds the facts and then each table."""

    def __init__(self, contents: Contents) -> None:
        super().__init__()
        self.contents = contents
        self.tables = [SimpleTable(contents.fact_rows(), title=contents.title)]
        self.tables += [SimpleTable(grid[1:], headers=grid[0]) for grid in contents.grids()]
        self.add_extra_txt(contents.notes)


class FrameReport(_Rendering, summary2.Summary):
    """A statsmodels ``summary2.Summary``; ``tables`` holds data frames of unrounded numbers."""

    def __init__(self, contents: Contents) -> None:
        super().__init__()
        self.contents = contents
        self.add_title(contents.title)
        self.add_df(pd.DataFrame(contents.fact_rows()), index=False, header=False)
        for frame in contents.frames:
            self.add_df(frame)
        for note in contents.notes:
            self.add_text(note)
