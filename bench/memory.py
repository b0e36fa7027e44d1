"""Peak memory while streaming to a slow consumer, each size in a fresh process."""

import asyncio
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import uvloop

import asyncexec
from asyncexec.nodes import Append, ForeignScan
from bench.harness import median

# Allocators do not repeat themselves to the byte.
NOISE = 1.02


def resident_megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def measure(dsns, copies):
    async def stream():
        async with asyncexec.connect(dsns) as executor:
            await executor.run(Append([ForeignScan(s, "SELECT 1") for s in executor.shards]))
            idle = resident_megabytes("VmRSS")
            sql = "SELECT a, b FROM narrow, generate_series(1, $1)"
            rows = 0
            plan = Append([ForeignScan(shard, sql, [copies]) for shard in executor.shards])
            async with executor.stream(plan) as batches:
                async for batch in batches:
                    rows += batch.num_rows
                    await asyncio.sleep(0.015)
            return rows, idle, resident_megabytes("VmHWM")

    return uvloop.run(stream())


async def run(fixtures, report):
    dsns = await fixtures.large_shards()
    context, loop = multiprocessing.get_context("spawn"), asyncio.get_running_loop()
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        runs = [await loop.run_in_executor(pool, measure, dsns, n) for n in (1, 10) * 3]
    small_rows, _, small = map(median, zip(*runs[::2], strict=True))
    large_rows, idle, large = map(median, zip(*runs[1::2], strict=True))
    assert (small_rows, large_rows) == (4_000_000, 40_000_000)
    report.section("Streaming to a slow consumer: peak resident memory")
    report.row("40M rows: 4M rows", f"{large:.1f} MB", f"{small:.1f} MB", large / small, NOISE)
    report.row("40M rows, above idle", f"{large - idle:.1f} MB", "100 MB", (large - idle) / 100, 1)
