"""The exact SQL that each shard is sent. `REWRITE_GOLDEN=1 make test` rewrites tests/golden."""

import os
import re
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.archives import index
from tests.sql_support import PLACED

# They differ a little between versions of the server.
ESTIMATES = re.compile(r"  \(estimated rows=\d+\)| <= \d+ rows")


async def check_plans(executor, topic):
    """Each `> query` is followed by its plan."""
    path = Path(__file__).parent / "golden" / f"{topic}.txt"
    planned = ""
    for line in path.read_text().splitlines():
        if line.startswith("# "):
            planned += f"{line}\n"
        elif line.startswith("> "):
            planned += f"{line}\n{ESTIMATES.sub('', await executor.explain(line[2:]))}\n\n"
    if os.environ.get("REWRITE_GOLDEN"):
        path.write_text(planned)
    assert planned == path.read_text()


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
