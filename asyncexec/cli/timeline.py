"""Draws what each shard was doing while a query ran."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from asyncexec.cli.exits import shard_title
from asyncexec.runtime.timeline import Phase, Stretch, Timeline

_MAX_LANES = 40
# A block, its ASCII form and its colour. Each can be told from the others without the colour.
_LOOKS = {
    Phase.CONNECTING: ("▒", "c", "magenta"),
    Phase.QUEUEING: ("░", "q", "blue"),
    Phase.WAITING: ("━", "=", "yellow"),
    Phase.SENDING: ("█", "#", "green"),
}
_PLANNING = ("─", "-", "cyan")
_IDLE = ("·", ".", "dim")


@dataclass(frozen=True)
class Lanes:
    """A recorded call, by shard. Its moments are in seconds from the call's start."""

    by_shard: dict[str, list[Stretch]]
    planning_seconds: float
    seconds: float
    truncated: bool

    @classmethod
    def of(
        cls, timeline: Timeline, order: Iterable[str], planned_at: float, ended_at: float
    ) -> Lanes:
        origin = timeline.started_at
        by_shard: dict[str, list[Stretch]] = {name: [] for name in order}
        for stretch in sorted(timeline.stretches, key=lambda stretch: stretch.start):
            moved = stretch._replace(start=stretch.start - origin, end=stretch.end - origin)
            by_shard.setdefault(stretch.shard, []).append(moved)
        used = {name: stretches for name, stretches in by_shard.items() if stretches}
        return cls(used, planned_at - origin, ended_at - origin, timeline.truncated)

    def busy_seconds(self, shard: str) -> float:
        """Running its scans. Queueing is left out, since that is another statement's doing."""
        stretches = self.by_shard[shard]
        return covered(s for s in stretches if s.scan is not None and s.phase is not Phase.QUEUEING)

    @property
    def straggler(self) -> str | None:
        busy = {name: seconds for name in self.by_shard if (seconds := self.busy_seconds(name))}
        return max(busy, key=busy.__getitem__) if len(busy) > 1 else None


def covered(stretches: Iterable[Stretch]) -> float:
    """The seconds in which any of them was going on. They must be in order of their starts."""
    seconds = reached = 0.0
    for stretch in stretches:
        seconds += max(stretch.end - max(stretch.start, reached), 0)
        reached = max(reached, stretch.end)
    return seconds


@dataclass(frozen=True)
class Chart:
    """A bar for each shard. The full width is `span_seconds`."""

    lanes: Lanes
    span_seconds: float
    planning: bool = True
    legend: bool = True
    companions: Mapping[str, int] = field(default_factory=dict)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lanes, straggler = self.lanes, self.lanes.straggler
        slowest = set(sorted(lanes.by_shard, key=lanes.busy_seconds)[-_MAX_LANES:])
        table = Table.grid(padding=(0, 1), expand=True)
        table.add_column(no_wrap=True, max_width=24, overflow="crop")
        table.add_column(ratio=1)
        table.add_column(justify="right", no_wrap=True, min_width=8)
        table.add_column(no_wrap=True, min_width=len("straggler"))
        if self.planning:
            bar = _Bar([(0, lanes.planning_seconds, _PLANNING)], self.span_seconds)
            table.add_row(Text("planning", "dim"), bar, _milliseconds(lanes.planning_seconds))
        for name, stretches in lanes.by_shard.items():
            if name in slowest:
                table.add_row(
                    Text(shard_title(name, self.companions), "bold" if name == straggler else ""),
                    _Bar([(s.start, s.end, _LOOKS[s.phase]) for s in stretches], self.span_seconds),
                    _milliseconds(lanes.busy_seconds(name)),
                    Text("straggler" if name == straggler else "", "bold red"),
                )
        yield table
        if faster := len(lanes.by_shard) - len(slowest):
            yield Text(f"and {faster} faster shards", "dim")
        if lanes.truncated:
            yield Text("There were too many round trips to record; the later ones are missing.")
        if self.legend:
            yield Text("   ").join(
                Text.assemble((look[options.ascii_only] * 2, look[2]), f" {phase}")
                for phase, look in _LOOKS.items()
            )


@dataclass(frozen=True)
class _Bar:
    """Each character shows what took most of its time. Queueing yields to anything else."""

    parts: Sequence[tuple[float, float, tuple[str, str, str]]]
    span_seconds: float

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = options.max_width
        shares: defaultdict[int, Counter[tuple[str, str, str]]] = defaultdict(Counter)
        for start, end, look in self.parts:
            first, last = start / self.span_seconds * width, end / self.span_seconds * width
            weight = 1 if look is _LOOKS[Phase.QUEUEING] else 1000
            for cell in range(min(int(first), width - 1), min(int(last) + 1, width)):
                overlap = min(last, cell + 1) - max(first, cell)
                shares[cell][look] += round(1000 * overlap) * weight
        looks = (shares[n].most_common(1)[0][0] if n in shares else _IDLE for n in range(width))
        bar = Text()
        for look, cells in groupby(looks):
            bar.append(look[options.ascii_only] * len(list(cells)), look[2])
        yield bar


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{1 if seconds < 0.1 else 0}f} ms"
