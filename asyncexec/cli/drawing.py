"""Consoles and tables, drawn with rich. Data is never read as markup or as terminal codes."""

import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple, cast

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from asyncexec import explain
from asyncexec.cli.destination import Destination
from asyncexec.cli.exits import harmless

Cell = str | None

# A file has no edge at which to fold.
_FILE_WIDTH = 1_000_000


class Heading(NamedTuple):
    name: str
    is_number: bool = False


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


class _Encoder(io.TextIOBase):
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._encoding = "utf-8" if destination.is_file else sys.stdout.encoding

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._encoding

    def isatty(self) -> bool:
        return self._destination.is_terminal

    def write(self, text: str) -> int:
        self._destination.write(text.encode(self._encoding, "backslashreplace"))
        return len(text)


def new_console(**options: Any) -> Console:
    return _Console(highlight=False, markup=False, emoji=False, **options)


def console_on(destination: Destination, file_width: int = _FILE_WIDTH) -> Console:
    folds = destination.is_terminal or "COLUMNS" in os.environ
    file = cast(IO[str], _Encoder(destination))
    return new_console(file=file, width=None if folds else file_width)


def plan_text(console: Console, plan: str) -> Text:
    text = Text(plan.translate(explain.ASCII) if console.options.ascii_only else plan)
    text.highlight_regex(r"(?m)^[ │|]*(SQL: |received=).*$", "dim")
    return text


def grid(headings: Sequence[Heading], rows: Sequence[Sequence[Cell]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for name, is_number in headings:
        justify: Any = "right" if is_number else "left"
        table.add_column(_cell(name), justify=justify, overflow="fold", no_wrap=is_number)
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def records(headings: Sequence[Heading], rows: Sequence[Sequence[Cell]], first: int) -> Group:
    """A line for each cell."""
    names = [harmless(heading.name) for heading in headings]
    width = max(map(cell_len, names))
    labels = [Text(name + " " * (width - cell_len(name) + 2), "bold") for name in names]
    indent = Text("\n" + " " * (width + 2))

    def lines() -> Iterator[Text]:
        for number, row in enumerate(rows, first):
            yield Text(f"-[ row {number} ]".ljust(width + 12, "-"), "dim")
            for label, cell in zip(labels, row, strict=True):
                value = indent.join(_cell(cell).split(allow_blank=True))
                yield Text.assemble(label, value, overflow="fold")

    return Group(*lines())


def _cell(cell: Cell) -> Text:
    if cell is None:
        return Text("NULL", "dim italic")
    return Text("\n".join(map(harmless, cell.split("\n"))))
