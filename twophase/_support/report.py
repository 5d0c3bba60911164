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

from twophase._support.messages import check_choice

_NARROWEST = 78
_ALIGNMENTS = {"l": ("<", "left"), "c": ("^", "center"), "r": (">", "right")}  # text, HTML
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


@dataclass(frozen=True)
class _Grid:
    """A table as rows of text. ``align`` is of the columns after the first."""

    rows: list[list[str]]
    header: bool = True
    align: str = "r"

    @classmethod
    def of_frame(
        cls,
        frame: pd.DataFrame,
        index: bool = True,
        header: bool = True,
        float_format: str | None = None,
        align: str = "r",
    ) -> _Grid:
        """Write a frame with the settings of statsmodels' ``add_df``."""
        check_choice("align", align, _ALIGNMENTS)
        corner = ", ".join(str(name) for name in frame.index.names if name is not None)
        stubs = [
            ", ".join(map(str, row)) if isinstance(row, tuple) else str(row) for row in frame.index
        ]
        columns = [[corner, *stubs]] * index
        for name, values in frame.items():
            columns.append([str(name), *(_cell(value, name, float_format) for value in values)])
        rows = [list(row) for row in zip(*columns, strict=True)]
        return cls(rows if header else rows[1:], header, align)

    def lines(self, width: int = 0) -> list[str]:
        """Return the rows, padded to at least ``width``."""
        first, *widths = (max(map(len, column)) for column in zip(*self.rows, strict=True))
        gap = max(2, min(6, (width - first - sum(widths)) // max(len(widths), 1)))
        first = max(first, width - sum(widths) - gap * len(widths))
        side = _ALIGNMENTS[self.align][0]
        return [
            stub.ljust(first)
            + "".join(f"{'':{gap}}{c:{side}{w}}" for c, w in zip(cells, widths, strict=True))
            for stub, *cells in self.rows
        ]


def _cell(value: Any, column: Any, float_format: str | None) -> str:
    if not isinstance(value, (float, np.floating)):
        return format_number(value)
    value = float(value)
    if float_format is not None:
        return float_format % value
    if str(column).startswith("P>"):
        return format_pvalue(value)
    return _format_statistic(value) if column in ("z", "t") else format_number(value)


class _Rendering:
    """Text, HTML, LaTeX and CSV for both of statsmodels' summary classes.

    Everything is read back from statsmodels' attributes, so that what users add is shown.
    """

    title: str
    tables: list[Any]
    extra_txt: Any
    _facts: Any  # the table that is written as names and values, while it is the first

    def __repr__(self) -> str:
        return self.as_text()

    def _grids(self) -> list[_Grid]:
        raise NotImplementedError

    def _parts(self) -> tuple[list[list[str]], list[_Grid]]:
        """Return the rows of facts, and the other tables."""
        grids = self._grids()
        facts = grids.pop(0).rows if grids and self.tables[0] is self._facts else []
        return facts, [grid for grid in grids if grid.rows]

    def _notes(self) -> list[str]:
        extra = self.extra_txt or []
        return extra.split("\n") if isinstance(extra, str) else list(extra)

    def as_text(self) -> str:
        """Return the summary as plain text."""
        facts, grids = self._parts()
        width = max([_NARROWEST, *(len(grid.lines()[0]) for grid in grids)])
        indent = max((len(name) for name, _ in facts), default=0) + 2
        lines = [self.title.center(width).rstrip(), "=" * width]
        for name, value in facts:
            lines += textwrap.wrap(
                name.ljust(indent) + value, width, subsequent_indent=" " * indent
            )
        for grid in grids:
            first, *others = grid.lines(width)
            lines += ["=" * width, first, *["-" * width] * grid.header, *others]
        lines.append("=" * width)
        for note in self._notes():
            lines += textwrap.wrap(note, width)
        return "\n".join(lines)

    def as_html(self) -> str:
        """Return the summary as HTML."""

        def row(cells: list[str], tag: str = "td", align: str = "r") -> str:
            stub, *rest = map(html.escape, cells)
            style = f' style="text-align: {_ALIGNMENTS[align][1]}"' * (align != "r")
            return f"<tr><th>{stub}</th>{''.join(f'<{tag}{style}>{c}</{tag}>' for c in rest)}</tr>"

        facts, grids = self._parts()
        tables = [[f"<caption>{html.escape(self.title)}</caption>", *map(row, facts)]]
        for grid in grids:
            tags = ["th"] * grid.header + ["td"] * len(grid.rows)
            tables.append([row(*each, grid.align) for each in zip(grid.rows, tags, strict=False)])
        parts = ["\n".join(['<table class="simpletable">', *rows, "</table>"]) for rows in tables]
        return "\n".join(parts + [f"<p>{html.escape(note)}</p>" for note in self._notes()])

    def as_latex(self) -> str:
        """Return the summary as LaTeX, which needs the ``booktabs`` package."""

        def tabular(columns: str, rows: list[list[str]], header: bool) -> list[str]:
            lines = [" & ".join(c.translate(_LATEX) for c in row) + r" \\" for row in rows]
            lines[1:1] = [r"\midrule"] * header
            begin = rf"\begin{{tabular}}{{{columns}}}"
            return [begin, r"\toprule", *lines, r"\bottomrule", r"\end{tabular}", ""]

        facts, grids = self._parts()
        lines = [r"\begin{center}", rf"\textbf{{{self.title.translate(_LATEX)}}}", ""]
        lines += tabular(r"lp{0.6\linewidth}", facts, header=False)
        for grid in grids:
            lines += tabular("l" + grid.align * (len(grid.rows[0]) - 1), grid.rows, grid.header)
        lines.append(r"\end{center}")
        return "\n".join(lines + [f"\n{note.translate(_LATEX)}" for note in self._notes()])

    def as_csv(self) -> str:
        """Return the summary as comma-separated values."""
        facts, grids = self._parts()
        rows = [[self.title], *facts]
        for grid in grids:
            rows += [[], *grid.rows]
        rows += [[note] for note in self._notes()]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(spreadsheet_text, r) for r in rows)
        return text.getvalue()


class Report(_Rendering, summary.Summary):
    """A statsmodels ``Summary``; ``tables`` holds the facts and then each table."""

    def __init__(self, contents: Contents) -> None:
        super().__init__()
        self.title = contents.title
        self._facts = SimpleTable(contents.fact_rows(), title=contents.title)
        grids = [_Grid.of_frame(frame).rows for frame in contents.frames]
        self.tables = [self._facts, *(SimpleTable(rows[1:], headers=rows[0]) for rows in grids)]
        self.add_extra_txt(contents.notes)

    def _grids(self) -> list[_Grid]:
        grids = []
        for table in self.tables:
            if table.title and table is not self._facts:
                grids.append(_Grid([[table.title]], header=False))
            rows = [[str(cell.data) for cell in row] for row in table]
            grids.append(_Grid(rows, header=bool(rows) and table[0].datatype == "header"))
        return grids


class FrameReport(_Rendering, summary2.Summary):
    """A statsmodels ``summary2.Summary``; ``tables`` holds data frames of unrounded numbers."""

    def __init__(self, contents: Contents) -> None:
        super().__init__()
        self.add_title(contents.title)
        self._facts = pd.DataFrame(contents.fact_rows())
        self.add_df(self._facts, index=False, header=False)
        for frame in contents.frames:
            self.add_df(frame, float_format=None)
        for note in contents.notes:
            self.add_text(note)

    def _grids(self) -> list[_Grid]:
        pairs = zip(self.tables, self.settings, strict=True)
        return [_Grid.of_frame(table, **settings) for table, settings in pairs]
