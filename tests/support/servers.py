"""Helpers that several test files share."""

import asyncio
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pyarrow as pa

from asyncexec.nodes import Append, ForeignScan, LocalScan, Node
from asyncexec.postgres import commands, ledger
from asyncexec.postgres.connect import connection
from asyncexec.postgres.pool import limit_watcher
from asyncexec.postgres.protocol import messages
from asyncexec.transactions import decisions, gate, wait_graph

PATIENCE_SECONDS = 20
SLEEP = "SELECT 1 AS a FROM pg_sleep(60)"
ENDLESS = "SELECT generate_series(1, 2000000000) AS a"
_WATCHING = ("asyncexec lock watcher", "asyncexec recovery")
SHARDS = ("s0", "s1", "s2")
# What a new connection and the lock watcher ask, and the clean-up after a read or a commit.
_UNAWAITED = b"".join(
    [
        *(connection._ASK_PID, limit_watcher._IDENTITY, limit_watcher._SETTINGS),
        *(
            limit_watcher._LIMITS,
            limit_watcher._COUNTS,
            decisions._LAZILY,
            commands.UNLOCK,
            commands.SWEEP,
        ),
        *(ledger.ASK_PLACES, ledger.ASK_LINEAGE, gate.OPEN, gate.ALLOW_STALL, wait_graph.ASK_WAITS),
        *map(messages.command, (decisions._AS_ROLE, decisions._DELETE, decisions._UNLINK)),
    ]
)


def series(first, last, shard="s0"):
    return ForeignScan(shard, "SELECT generate_series($1::int, $2::int) AS a", [first, last])


def gather(sql, args=()):
    return Append([ForeignScan(shard, sql, args) for shard in SHARDS])


def local(**columns):
    return LocalScan(pa.table(columns))


def integers(values):
    return pa.record_batch({"a": pa.array(values, pa.int32())})


def first_column(result):
    return [row[0] for row in result.rows()]


def our_tasks():
    """Apart from the lock watcher's, which belongs to no query."""
    names = {task: task.get_name() for task in asyncio.all_tasks()}
    return [t for t, n in names.items() if n.startswith("asyncexec") and n not in _WATCHING]


def spool_files():
    """Open files that have no name, apart from those that capture the tests' output."""
    found = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if os.readlink(descriptor).endswith("(deleted)") and descriptor.name not in _INHERITED:
                found.append(descriptor.name)
    return found


_INHERITED = []
_INHERITED = ["1", "2", *spool_files()]


async def eventually(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def is_unawaited(sql):
    """Whether it is one of the executor's own statements, whose answer no query waits for."""
    return "ROLLBACK" in sql or sql.endswith(" asyncexec") or f"\0{sql}\0".encode() in _UNAWAITED


class Server:
    """The executor's backends, as the server sees them."""

    def __init__(self, connection):
        self._connection = connection

    async def backends(self):
        return await self._connection.fetch(
            """SELECT pid, datname, state, query, wait_event FROM pg_stat_activity
               WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
                 AND application_name <> 'test'"""
        )

    async def prepared(self):
        return await self._connection.fetch("SELECT gid, database FROM pg_prepared_xacts")

    async def running(self):
        return [b for b in await self.backends() if b["state"] == "active"]

    async def until(self, condition):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not condition(await self.backends()):  # noqa: ASYNC110
                await asyncio.sleep(0.005)

    async def until_waiting(self, count, event="PgSleep"):
        await self.until(lambda all_: sum(b["wait_event"] == event for b in all_) == count)

    async def assert_nothing_left(self):
        """At once: no task, file or user's statement. Soon after: no open transaction."""
        assert not our_tasks()
        assert not spool_files()
        left = [b for b in await self.running() if not is_unawaited(b["query"])]
        assert not left, left
        await self.until(lambda backends: all(b["state"] == "idle" for b in backends))

    async def terminate(self):
        for backend in await self.backends():
            await self._connection.execute("SELECT pg_terminate_backend($1, 5000)", backend["pid"])

    async def close(self):
        await self.terminate()  # so that one failed test does not fail the rest
        await self._connection.close()


class Oracle:
    """One PostgreSQL that holds every row."""

    def __init__(self, connection):
        self.connection = connection

    async def check(self, result, sql, *args, ordered=False):
        statement = await self.connection.prepare(sql)
        assert result.columns == [attribute.name for attribute in statement.get_attributes()]
        assert_same_rows(result.rows(), await statement.fetch(*args), ordered=ordered)


def comparable(value):
    """Equal only for the same type and digits. Floats agree to nine figures."""
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if isinstance(value, float):
        return "float", f"{value:.9g}" if math.isfinite(value) else repr(value)
    if isinstance(value, Decimal):
        return "Decimal", f"{value:f}"
    return type(value).__name__, repr(value)


def assert_same_rows(ours, theirs, *, ordered=False):
    ours, theirs = ([repr(comparable(list(row))) for row in rows] for rows in (ours, theirs))
    assert ours == theirs if ordered else sorted(ours) == sorted(theirs)


@dataclass(frozen=True)
class PassThrough(Node):
    child: Node

    async def batches(self, scope):
        async with scope.open(self.child) as batches:
            async for batch in batches:
                yield batch


class Script(Node):
    """Yields batches, raises exceptions and waits for events, in the order given."""

    def __init__(self, *steps):
        self.steps = steps
        self.started = asyncio.Event()
        self.open_runs = 0

    async def batches(self, scope):
        self.started.set()
        self.open_runs += 1
        try:
            for step in self.steps:
                if isinstance(step, BaseException):
                    raise step
                if isinstance(step, asyncio.Event):
                    await step.wait()
                else:
                    yield step
        finally:
            self.open_runs -= 1
