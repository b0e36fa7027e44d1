"""`asyncexec demo`: one query over four distant shards, in turn and concurrently."""

import asyncio
import os
import shutil
import signal
from argparse import Namespace
from contextlib import AsyncExitStack
from io import StringIO
from time import perf_counter
from urllib.parse import urlsplit

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from asyncexec.cli.destination import Destination
from asyncexec.cli.drawing import Grid, Heading, new_console, plan_text
from asyncexec.cli.exits import Exit, UsageError, say
from asyncexec.cli.timeline import Chart, Lanes
from asyncexec.executor import Executor, connect
from asyncexec.nodes import Aggregate, Append, ForeignScan, Node, Sort
from asyncexec.result import Result
from asyncexec.runtime.timeline import recording
from asyncexec.server import serve
from asyncexec.testing import Cluster, Link
from asyncexec.testing.binaries import find_binaries

_ROUND_TRIP_SECONDS = {"dublin": 0.08, "virginia": 0.12, "mumbai": 0.14, "tokyo": 0.16}
_ORDERS_PER_SHARD = 25_000
_ORDERS = """
CREATE TABLE orders AS
SELECT id, (ARRAY['open', 'paid', 'paid', 'shipped', 'void'])[1 + id % 5] AS status,
       (id * 7717 % 100003 / 100.0)::numeric(12, 2) AS total
FROM generate_series({first}::bigint, {last}) AS id
"""
_PICTURE_COLUMNS = 88
# rich's own page would fetch a font from the web.
_PICTURE = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{
  font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace;
}}
.{unique_id}-title {{ font: bold 18px "DejaVu Sans", Arial, sans-serif; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


async def run(arguments: Namespace) -> int:
    if arguments.psql:
        return await _open_psql()
    with Destination(arguments.svg, force=arguments.force) as destination:
        slow, fast = await _show()
        if arguments.svg:
            destination.write(_picture(slow, fast).encode())
    return Exit.SUCCESS


async def _open_psql() -> int:
    program = shutil.which("psql") or shutil.which("psql", path=find_binaries())
    if program is None:
        raise UsageError("psql was not found", hint="Debian: apt-get install postgresql-client")
    say(f"Starting PostgreSQL with {len(_ROUND_TRIP_SECONDS)} distant shards. Try \\dt, and:")
    say("  SELECT _shard, status, count(*), sum(total) FROM orders GROUP BY 1, 2 ORDER BY 1, 2;")
    async with AsyncExitStack() as stack:
        executor = await _open_shards(stack.enter_context(Cluster()), stack)
        dsn = urlsplit((await stack.enter_async_context(serve(executor, port=0))).dsn)
        # Ctrl-C is for psql, which cancels its query.
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: None)
        psql = await asyncio.create_subprocess_exec(
            *(program, dsn.geturl().replace(f":{dsn.password}", "")),
            env=os.environ | {"PGPASSWORD": dsn.password or ""},
        )
        return await psql.wait()


async def _show() -> tuple[Lanes, Lanes]:
    console = new_console()
    console.print(f"Starting PostgreSQL with {len(_ROUND_TRIP_SECONDS)} shards...")
    async with AsyncExitStack() as stack:
        executor = await _open_shards(stack.enter_context(Cluster()), stack)
        await executor.run(_plan(concurrent=True))  # so that neither timed run has to connect
        in_turn, slow = await _measure(executor, _plan(concurrent=False))
        at_once, fast = await _measure(executor, _plan(concurrent=True))
        plan = await executor.explain(_plan(concurrent=True))
    distances = (f"{name} {seconds * 1000:.0f} ms" for name, seconds in _ROUND_TRIP_SECONDS.items())
    console.print(f"Round trips: {', '.join(distances)}.")
    _heading(console, "Plan")
    console.print(plan_text(console, plan))
    _heading(console, "Answer")
    headings = [Heading(name, name != "status") for name in at_once.columns]
    console.print(Grid(headings, [list(map(str, row)) for row in at_once.rows()]))
    _draw_timelines(console, slow, fast)
    same = "The same answer" if in_turn.rows() == at_once.rows() else "A DIFFERENT answer"
    console.print(f"\n{same}, {slow.seconds / fast.seconds:.1f} times as fast.")
    return slow, fast


def _plan(*, concurrent: bool) -> Node:
    scans = [ForeignScan(name, "SELECT status, total FROM orders") for name in _ROUND_TRIP_SECONDS]
    totals = Aggregate(
        Append(scans, concurrent=concurrent),
        group_by=["status"],
        aggregates={
            "orders": ("count", "*"),
            "revenue": ("sum", "total"),
            "mean": ("avg", "total"),
        },
    )
    return Sort(totals, ["revenue DESC"])


async def _open_shards(cluster: Cluster, stack: AsyncExitStack) -> Executor:
    shards = {}
    for number, (name, round_trip) in enumerate(_ROUND_TRIP_SECONDS.items()):
        first = number * _ORDERS_PER_SHARD
        script = _ORDERS.format(first=first + 1, last=first + _ORDERS_PER_SHARD)
        dsn = await cluster.create_database(name, script)
        shards[name] = (await stack.enter_async_context(Link(dsn, round_trip=round_trip))).dsn
    return await stack.enter_async_context(connect(shards))


async def _measure(executor: Executor, plan: Node) -> tuple[Result, Lanes]:
    with recording() as record:
        result = await executor.run(plan)
    return result, Lanes.of(record, executor.shards, record.started_at, perf_counter())


def _heading(console: Console, title: str) -> None:
    console.print()
    console.rule(Text(title, "bold"), align="left", style="dim")


def _draw_timelines(console: Console, slow: Lanes, fast: Lanes) -> None:
    span = max(slow.seconds, fast.seconds)
    for title, lanes in (("In turn", slow), ("Concurrently", fast)):
        _heading(console, f"{title}: {lanes.seconds * 1000:.0f} ms")
        console.print(Chart(lanes, span, planning=False, legend=lanes is fast))


def _picture(slow: Lanes, fast: Lanes) -> str:
    console = new_console(file=StringIO(), record=True, width=_PICTURE_COLUMNS)
    _draw_timelines(console, slow, fast)
    return console.export_svg(
        title="asyncexec demo", theme=MONOKAI, code_format=_PICTURE, unique_id="demo"
    )
