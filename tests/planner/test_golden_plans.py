"""The exact SQL that each shard is sent. `REWRITE_GOLDEN=1 make test` rewrites tests/golden."""

import os
import re
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncexec
from bench import tpch, tpch_data
from tests.support.archives import index
from tests.support.sql import CORPUS_TOPICS, PLACED

# They differ a little between versions of the server.
ESTIMATES = re.compile(r"  \(estimated rows=\d+\)| <= \d+ rows")
GOLDEN = Path(__file__).parents[1] / "golden"


async def plan_of(executor, sql):
    try:
        return ESTIMATES.sub("", await executor.explain(sql)) + "\n\n"
    except asyncexec.Error as error:
        return f"Error {error.sqlstate}\n\n"


def assert_golden(planned, topic):
    path = GOLDEN / f"{topic}.txt"
    if os.environ.get("REWRITE_GOLDEN"):
        path.write_text(planned)
    assert planned == path.read_text()


async def check_plans(executor, topic):
    """In the topic's file, each `> query` is followed by its plan."""
    planned = ""
    for line in (GOLDEN / f"{topic}.txt").read_text().splitlines():
        if line.startswith("# "):
            planned += f"{line}\n"
        elif line.startswith("> "):
            planned += f"{line}\n{await plan_of(executor, line[2:])}"
    assert_golden(planned, topic)


@pytest.mark.parametrize("topic", CORPUS_TOPICS)
async def test_corpus(connect, topic):
    executor = await connect(**PLACED)
    plans = [f"> {sql}\n{await plan_of(executor, sql)}" for sql in CORPUS_TOPICS[topic]]
    assert_golden("".join(plans), f"corpus_{topic}")


@pytest.mark.slow
async def test_tpch(connect, cluster):
    shards = await tpch_data.load(cluster, 0.01)
    executor = await connect(shards, **tpch_data.OPTIONS)
    plans = [f"> Q{n}\n{await plan_of(executor, sql)}" for n, sql in tpch.queries().items()]
    assert_golden("".join(plans), "tpch")


async def test_queries(connect):
    await check_plans(await connect(**PLACED), "queries")


async def test_writes(shop):
    await check_plans(shop.executor, "writes")


async def test_files(connect, tmp_path):
    ids, moment = range(100, 10_100), datetime(2020, 1, 1, tzinfo=UTC)
    old = pa.table({"id": ids, "label": ["a"] * len(ids), "placed": [moment] * len(ids)})
    unread = dict.fromkeys(["title", "category", "price"], pa.nulls(len(ids)))
    files = {name: tmp_path / f"{name}.parquet" for name in ("old", "products")}
    pq.write_table(old, files["old"], row_group_size=500)
    pq.write_table(pa.table({"id": ids, **unread}), files["products"], row_group_size=500)
    executor = await connect(files=files, **PLACED)
    for table in files:
        await index(executor, table, "id")
    await check_plans(executor, "files")
