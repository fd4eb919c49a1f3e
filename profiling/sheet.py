"""A table of text, for the terminal and for Markdown."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


class Sheet(NamedTuple):
    """A table of text whose first column is a label."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()


def show_sheets(*sheets: Sheet, heading: str = "") -> None:
    console = _wide_console()
    if heading:
        console.print(heading, highlight=False, markup=False)
    for sheet in sheets:
        _show(sheet, console)


def as_markdown(sheets: Iterable[Sheet], heading: str = "") -> str:
    parts = [heading, *("\n".join(_markdown_lines(sheet)) for sheet in sheets)]
    return "\n\n".join(filter(None, parts)) + "\n"


def mean_cell(ratios: Sequence[float | None]) -> str:
    """The geometric mean, unless a ratio is missing."""
    known = [ratio for ratio in ratios if ratio is not None]
    return f"{geometric_mean(known):.2f}" if known and len(known) == len(ratios) else "-"


def _wide_console() -> Console:
    """The terminal, or for a file or pipe a width at which no table folds."""
    return Console() if Console().is_terminal else Console(width=220)


def _show(sheet: Sheet, console: Console) -> None:
    numbers = (Column(name, justify="right", overflow="fold") for name in sheet.header[1:])
    label = Column(sheet.header[0], overflow="fold")
    table = Table(label, *numbers, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for row in sheet.rows:
        table.add_row(*(Text(cell, "bold red" if cell == "wrong" else "") for cell in row))
    console.print(
        Text(f"\n{sheet.title}", "bold"),
        table,
        *(Text(f" {note}", "dim") for note in sheet.notes),
        sep="\n",
    )


def _markdown_lines(sheet: Sheet) -> list[str]:
    alignment = [":--", *["--:"] * len(sheet.header[1:])]
    table = [f"| {' | '.join(row)} |" for row in (sheet.header, alignment, *sheet.rows)]
    notes = ["", *(f"- {note}" for note in sheet.notes)] if sheet.notes else []
    return [f"### {sheet.title}", "", *table, *notes]
