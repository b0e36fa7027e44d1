"""Exporting to CSV with the command line, from the start of its process to the end."""

import asyncio
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from asyncexec.testing.binaries import find_binaries
from bench.harness import race

QUERIES = {
    "4M x 2 integers": "SELECT * FROM narrow",
    "4M x 10 mixed": " UNION ALL ".join(["SELECT * FROM mixed"] * 4),
}


async def call(*command, environment=None):
    process = await asyncio.create_subprocess_exec(*command, env=environment)
    if await process.wait():
        raise AssertionError(f"{command[0]} failed")


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


async def ours(dsns, sql, scratch):
    # An installed package has its bytecode, so the first round may write it.
    environment = os.environ | {
        "ASYNCEXEC_SHARDS": " ".join(dsns),
        "ASYNCEXEC_CONFIG": "",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
    }
    path = emptied(scratch / "ours") / "all.csv"
    command = [sys.executable, "-m", "asyncexec", "query", sql, "--no-header", "--no-progress"]
    await call(*command, "--output", path, environment=environment)
    return [path]


async def psql_in_turn(dsns, sql, scratch):
    psql = shutil.which("psql", path=find_binaries(None)) or "psql"
    folder = emptied(scratch / "psql")
    paths = [folder / f"{number}.csv" for number in range(len(dsns))]
    for dsn, path in zip(dsns, paths, strict=True):
        await call(psql, "-Xq", dsn, "-c", f"\\copy ({sql}) TO '{path}' (FORMAT csv)")
    return paths


def lines_in_any_order(paths):
    total = 0
    for path in paths:
        with path.open("rb") as lines:
            total += sum(map(hash, lines))
    return total


async def run(fixtures, report):
    dsns = await fixtures.large_shards()
    report.section("Exporting 4 shards to CSV, against psql's \\copy on each in turn")
    with TemporaryDirectory() as scratch:
        for title, sql in QUERIES.items():
            contenders = {
                "ours": partial(ours, dsns, sql, Path(scratch)),
                "psql": partial(psql_in_turn, dsns, sql, Path(scratch)),
            }
            seconds = await race(contenders, rounds=3, agree=lines_in_any_order)
            report.times(title, seconds["ours"], seconds["psql"], 1)
