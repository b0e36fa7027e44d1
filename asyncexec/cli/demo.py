"""`python -m asyncexec demo`: one query over four distant shards, in turn and concurrently."""

from contextlib import AsyncExitStack

import uvloop
from rich.console import Console
from rich.text import Text

from asyncexec import explain
from asyncexec.cli.drawing import result_table, timeline
from asyncexec.executor import connect
from asyncexec.nodes import Aggregate, Append, ForeignScan, Node, Sort
from asyncexec.result import Result
from asyncexec.testing import Cluster, Link

_ROUND_TRIP_SECONDS = {"dublin": 0.08, "virginia": 0.12, "mumbai": 0.14, "tokyo": 0.16}
_ORDERS_PER_SHARD = 25_000
_ORDERS = """
CREATE TABLE orders AS
SELECT id, (ARRAY['open', 'paid', 'paid', 'shipped', 'void'])[1 + id % 5] AS status,
       (id * 7717 % 100003 / 100.0)::numeric(12, 2) AS total
FROM generate_series({first}::bigint, {last}) AS id
"""


def run() -> None:
    console = Console(highlight=False)
    console.print(f"Starting PostgreSQL with {len(_ROUND_TRIP_SECONDS)} shards...")
    with Cluster() as cluster:
        _draw(console, *uvloop.run(_measure(cluster)))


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


async def _measure(cluster: Cluster) -> tuple[str, Result, Result]:
    async with AsyncExitStack() as stack:
        shards = {}
        for number, (name, round_trip) in enumerate(_ROUND_TRIP_SECONDS.items()):
            first = number * _ORDERS_PER_SHARD
            script = _ORDERS.format(first=first + 1, last=first + _ORDERS_PER_SHARD)
            dsn = await cluster.create_database(name, script)
            shards[name] = (await stack.enter_async_context(Link(dsn, round_trip=round_trip))).dsn
        executor = await stack.enter_async_context(connect(shards))
        await executor.run(_plan(concurrent=True))  # so that neither timed run has to connect
        in_turn = await executor.run(_plan(concurrent=False))
        at_once = await executor.run(_plan(concurrent=True))
        return await executor.explain(_plan(concurrent=True)), in_turn, at_once


def _draw(console: Console, plan: str, in_turn: Result, at_once: Result) -> None:
    def heading(title: str) -> None:
        console.print()
        console.rule(Text(title, "bold"), align="left", style="dim")

    distances = (f"{name} {seconds * 1000:.0f} ms" for name, seconds in _ROUND_TRIP_SECONDS.items())
    console.print(f"Round trips: {', '.join(distances)}.")
    heading("Plan")
    console.print(Text(plan.translate(explain.ASCII) if console.options.ascii_only else plan))
    heading("Answer")
    console.print(result_table(at_once))
    slow, fast = in_turn.stats.elapsed_seconds, at_once.stats.elapsed_seconds
    heading(f"In turn: {slow * 1000:.0f} ms")
    console.print(timeline(in_turn.stats, max(slow, fast), "yellow"))
    heading(f"Concurrently: {fast * 1000:.0f} ms")
    console.print(timeline(at_once.stats, max(slow, fast), "green"))
    same = "The same answer" if in_turn.rows() == at_once.rows() else "A DIFFERENT answer"
    console.print(f"\n{same}, {slow / fast:.1f} times as fast.")
