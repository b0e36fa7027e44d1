"""A plan as text, with what a run of it measured."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import NamedTuple

from asyncexec.execution.plan_state import PlanState
from asyncexec.nodes.base import Operator, estimated_rows, title
from asyncexec.runtime.stats import FileStats, NodeStats, PartitionStats, QueryStats, ScanStats

# For `str.translate`, where the tree cannot be drawn with lines.
ASCII = str.maketrans("├└│─", "|`|-")


Render = Callable[[PlanState, QueryStats | None], str]


class Shown(NamedTuple):
    """EXPLAIN's options of these names."""

    costs: bool = True
    timing: bool = True
    summary: bool = True


_ALL = Shown()


def render(root: PlanState, measured: QueryStats | None, shown: Shown = _ALL) -> str:
    lines = list(_lines(root, "", "", measured is not None, shown))
    if measured is not None and shown.summary:
        moved = (
            f"received={size_text(measured.bytes_received)} sent={size_text(measured.bytes_sent)}"
        )
        lines.append(
            f"Total: {_milliseconds(measured.elapsed_seconds)}  ({moved}{_held_figures(measured)})"
        )
    return "\n".join(lines)


def printable(text: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    spaced = (" " if character.isspace() else character for character in text)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in spaced)


def _lines(
    state: PlanState, first_indent: str, indent: str, analyzed: bool, shown: Shown
) -> Iterator[str]:
    node, stats = state.node, state.stats
    notes, parts = (node.notes(), node.child_titles()) if isinstance(node, Operator) else ((), ())
    estimate = estimated_rows(node) if shown.costs else None
    figures = [] if estimate is None else [f"estimated rows={estimate:.0f}"]
    figures += [_node_figures(stats, shown)] if analyzed else []
    figures += ["changed course"] * stats.changed_course
    yield first_indent + printable(title(node)) + (f"  ({', '.join(figures)})" if figures else "")
    yield from (f"{indent}  {printable(note)}" for note in notes)
    if stats.scan is not None:
        yield f"{indent}  {_scan_figures(stats.scan, shown)}"
    if stats.partitions is not None:
        yield f"{indent}  {_partition_figures(stats.partitions)}"
    if stats.files is not None:
        yield from (f"{indent}  {line}" for line in _file_figures(stats.files))
    for child, part in zip_longest(state.children, parts):
        branch, trunk = ("└─ ", "   ") if child is state.children[-1] else ("├─ ", "│  ")
        first = indent + branch + (f"{part}: " if part else "")
        yield from _lines(child, first, indent + trunk, analyzed, shown)


def _node_figures(stats: NodeStats, shown: Shown) -> str:
    if not stats.loops:
        return "never run"
    figures = f"rows={stats.rows} batches={stats.batches} loops={stats.loops}{_held_figures(stats)}"
    if stats.sorted_runs:
        figures += f" sorted runs={stats.sorted_runs}"
    if stats.first_batch_at is None or stats.last_batch_at is None or not shown.timing:
        return figures
    first, last = _milliseconds(stats.first_batch_at), _milliseconds(stats.last_batch_at)
    return f"{figures} first={first} last={last}"


def _held_figures(stats: NodeStats | QueryStats) -> str:
    figures = {"peak memory": stats.peak_memory_bytes, "spilled": stats.spilled_bytes}
    return "".join(f" {name}={size_text(nbytes)}" for name, nbytes in figures.items() if nbytes)


def size_text(nbytes: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} B"


def _scan_figures(scan: ScanStats, shown: Shown) -> str:
    moved = (
        f"received={size_text(scan.bytes_received)} sent={size_text(scan.bytes_sent)} "
        f"round trips={scan.round_trips}"
    )
    if not shown.timing:
        return moved
    return (
        f"{moved} connection wait={_milliseconds(scan.connection_wait_seconds)} "
        f"server wait={_milliseconds(scan.server_wait_seconds)}"
    )


def _partition_figures(parts: PartitionStats) -> str:
    figures = f"partitions={parts.count} largest={parts.largest_rows} rows skew={parts.skew:.1f}"
    return figures + (f" split again={parts.split_again}" if parts.split_again else "")


def _file_figures(files: FileStats) -> Iterator[str]:
    yield (
        f"Files: read={files.files} skipped={files.files_skipped} "
        f"row groups read={files.row_groups} skipped={files.row_groups_skipped} "
        f"bytes={size_text(files.bytes_read)}"
    )
    buffers = files.buffers
    yield (
        f"Buffers: hit={buffers.hit} read={buffers.read} joined in flight={buffers.joined} "
        f"reads issued={buffers.reads_issued} mean look-ahead={buffers.mean_distance:.1f} "
        f"I/O wait={_milliseconds(buffers.wait_seconds)}"
    )


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms"
