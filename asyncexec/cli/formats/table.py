"""Rows as a table for people to read."""

from asyncexec.cli.destination import Destination
from asyncexec.cli.drawing import Cell, Grid, Heading, Records, console_on
from asyncexec.cli.exits import counted
from asyncexec.values.batch import Batch
from asyncexec.values.printing import Style, printed
from asyncexec.values.types import FLOATS, INTEGERS, NUMERICS

_PAGE_ROWS = 1000
_PAGE_CHARS = 4 << 20
_MAX_CELL_CHARS = 2000  # when rows are limited too
_NUMBERS = frozenset({*INTEGERS, *FLOATS, *NUMERICS})


class TableWriter:
    """Draws a page at a time. Past `max_rows`, unless that is 0, it only counts."""

    def __init__(self, destination: Destination, *, max_rows: int, expanded: bool) -> None:
        self._console = console_on(destination)
        self._max_rows = max_rows
        self._expanded = expanded
        self._headings: list[Heading] = []
        self._page: list[tuple[Cell, ...]] = []
        self._page_chars = self._drawn = self._count = 0

    def write(self, batch: Batch, style: Style) -> None:
        self._headings = [Heading(name, type_.kind in _NUMBERS) for name, type_ in batch.columns]
        room = max(self._max_rows - self._count, 0) if self._max_rows else None
        self._count += batch.num_rows
        shown = batch.slice(0, room)
        columns = [printed(shown.vector(i), style).to_pylist() for i in range(len(shown.columns))]
        for row in zip(*columns, strict=True):
            self._page.append(tuple(map(_shortened, row)) if self._max_rows else row)
            self._page_chars += sum(len(cell or "") for cell in self._page[-1])
            if len(self._page) == _PAGE_ROWS or self._page_chars > _PAGE_CHARS:
                self._draw_page()

    def finish(self) -> None:
        if self._headings and (self._page or not (self._drawn or self._expanded)):
            self._draw_page()
        footer = counted(self._count, "row")
        if self._headings and self._drawn < self._count:
            footer += f", of which {self._drawn:,} are shown; --max-rows 0 shows all"
        self._console.print(f"({footer})", style="dim")

    def _draw_page(self) -> None:
        draw = Records if self._expanded else Grid
        self._console.print(draw(self._headings, self._page, self._drawn + 1))
        self._drawn += len(self._page)
        self._page, self._page_chars = [], 0


def _shortened(cell: Cell) -> Cell:
    if cell is None or len(cell) <= _MAX_CELL_CHARS:
        return cell
    return f"{cell[:_MAX_CELL_CHARS]}... ({len(cell):,} characters)"
