"""Readers beside writers in other processes, of which some are killed."""

import asyncio
import os
import random
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from asyncexec.transactions import barrier
from tests.support import history
from tests.support.history import PLACEMENTS, TOTAL
from tests.support.soak import SOAKING

SUM = "SELECT sum(balance) FROM accounts"
KILLS, TRANSFERS_BETWEEN_KILLS = (12, 200) if SOAKING else (2, 25)


class Writers:
    """One process."""

    def __init__(self, process, acknowledged):
        self.process = process
        self.acknowledged = acknowledged
        self.count = 0
        self._progress = asyncio.Condition()

    async def listen(self):
        async for line in self.process.stdout:
            self.acknowledged.add(line.decode().strip())
            async with self._progress:
                self.count += 1
                self._progress.notify_all()

    async def until(self, count):
        async with asyncio.timeout(60), self._progress:
            await self._progress.wait_for(lambda: self.count >= count)


@asynccontextmanager
async def writing(seed, dsns, acknowledged):
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    command = (sys.executable, "-m", "tests.support.history", str(seed), *dsns)
    writers = Writers(await asyncio.create_subprocess_exec(*command, **pipes), acknowledged)
    listening = asyncio.create_task(writers.listen())
    try:
        yield writers
    finally:
        writers.process.stdin.close()
        await listening
        await writers.process.wait()
    assert writers.process.returncode in (0, -9)


async def plainly(executor):
    return await executor.fetchval(SUM)


async def in_a_stream(executor):
    async with executor.stream("SELECT balance FROM accounts") as batches:
        return sum([sum(batch["balance"].to_pylist()) async for batch in batches])


async def in_two_steps(executor):
    """The second step starts once the first has ended."""
    return await executor.fetchval(
        f"SELECT CASE WHEN ({SUM}) = sum(balance) THEN sum(balance) END FROM accounts "
        f"WHERE balance < ({SUM})"
    )


async def shard_by_shard(executor):
    async with executor.transaction(isolation="repeatable_read") as tx:
        return sum([await tx.only(shard).fetchval(SUM) for shard in executor.shards])


async def in_a_transaction(executor):
    async with executor.transaction() as tx:
        return await tx.fetchval(SUM)


async def for_a_write(executor):
    return await executor.fetchval(f"INSERT INTO sums SELECT 1, ({SUM}) RETURNING total")


async def for_a_copy(executor):
    """Each shard runs it whole."""
    rows = await executor.fetch("INSERT INTO sums SELECT id, balance FROM accounts RETURNING total")
    return sum(total for (total,) in rows)


READS = (
    plainly,
    in_a_stream,
    in_two_steps,
    shard_by_shard,
    in_a_transaction,
    for_a_write,
    for_a_copy,
)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ASYNCEXEC_SEEDS", 1))))
async def test_no_read_is_torn_and_no_commit_is_lost(fleet, monkeypatch, seed):
    for bound in ("PATIENCE_SECONDS", "_STRAGGLER_SECONDS", "_HOLD_SECONDS"):
        monkeypatch.setattr(barrier, bound, 60)  # which a busy machine would reach
    shards = await fleet(history.SCRIPT, placements=PLACEMENTS)
    executor, acknowledged, totals, over = shards.executor, set(), [], asyncio.Event()

    async def read(dice):
        while not over.is_set():
            how = dice.choice(READS)
            totals.append((how.__name__, await how(executor)))

    readers = [asyncio.create_task(read(random.Random(f"{seed} {n}"))) for n in range(2)]
    try:
        async with writing(f"{seed}.steady", shards.dsns, acknowledged) as steady:
            for number in range(KILLS):
                async with writing(f"{seed}.{number}", shards.dsns, acknowledged) as doomed:
                    await doomed.until(TRANSFERS_BETWEEN_KILLS)
                    doomed.process.kill()
            await steady.until(steady.count + TRANSFERS_BETWEEN_KILLS)
    finally:
        over.set()
        await asyncio.gather(*readers)
    await executor.recover()

    assert totals and [each for each in totals if each[1] != TOTAL] == []
    assert await plainly(executor) == TOTAL
    transfers = "SELECT transfer, count(*), sum(amount) FROM entries GROUP BY 1"
    found = {name: rest for name, *rest in await executor.fetch(transfers)}
    assert acknowledged <= found.keys() and {(*rest,) for rest in found.values()} == {(2, 0)}


@pytest.mark.slow
async def test_without_the_check_reads_are_torn(fleet):
    shards = await fleet(history.SCRIPT, placements=PLACEMENTS, consistent=False)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(writing("torn", shards.dsns, set()))
        await stack.enter_async_context(asyncio.timeout(60))
        while (total := await plainly(shards.executor)) == TOTAL:
            pass
    assert total != TOTAL == await plainly(shards.executor)
