"""Results and timelines, drawn with rich. Data is never read as markup or as terminal codes."""

from decimal import Decimal

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from asyncexec.explain import printable
from asyncexec.result import Result
from asyncexec.runtime.stats import QueryStats


def result_table(result: Result) -> Table:
    rows = result.rows()
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for position, name in enumerate(result.columns):
        numbers = any(isinstance(row[position], int | float | Decimal) for row in rows)
        table.add_column(Text(printable(name)), justify="right" if numbers else "left")
    for row in rows:
        table.add_row(*(Text("" if value is None else printable(str(value))) for value in row))
    return table


def timeline(stats: QueryStats, span_seconds: float, style: str) -> Table:
    """A bar for each scan, from its start to its last batch. The full width is `span_seconds`."""
    table = Table.grid(padding=(0, 1), expand=True)
    table.add_column(no_wrap=True)
    table.add_column(ratio=1)
    table.add_column(justify="right", no_wrap=True, min_width=12)
    for node in stats.plan.walk():
        if node.scan is not None and node.opened_at is not None:
            start, end = node.opened_at, node.last_batch_at or node.opened_at
            table.add_row(
                Text(printable(node.scan.shard)),
                _Bar(start / span_seconds, end / span_seconds, style),
                f"{start * 1000:.0f}-{end * 1000:.0f} ms",
            )
    return table


class _Bar:
    def __init__(self, start: float, end: float, style: str) -> None:
        self._start, self._end, self._style = start, end, style

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = options.max_width
        first = min(round(self._start * width), width - 1)
        length = max(min(round(self._end * width), width) - first, 1)
        gap, block = (".", "#") if options.ascii_only else ("·", "█")
        yield Text.assemble(
            (gap * first, "dim"),
            (block * length, self._style),
            (gap * (width - first - length), "dim"),
        )
