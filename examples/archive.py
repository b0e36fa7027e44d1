"""Moves old orders from the shards to Parquet, and queries live rows and archive as one."""

import asyncio
import tempfile
from datetime import date
from pathlib import Path
from uuid import uuid4

import pyarrow.parquet as pq

import asyncexec
from asyncexec.testing import Cluster

ORDERS = """
CREATE TABLE orders AS
SELECT id, date '2023-01-01' + id % 1095 AS placed, (id % 97 * 1.25)::numeric(10, 2) AS total
FROM generate_series({first}, 30000, 2) AS id
"""
BY_YEAR = """
SELECT extract(year FROM placed)::int AS year, count(*), sum(total)
FROM orders GROUP BY 1 ORDER BY 1
"""


async def archive(executor, year, folder):
    """A file holds one year, so that a query skips the years that it does not need.

    It gets exactly the rows that are deleted, whatever else writes meanwhile, and the DELETE
    commits only once the file is complete. After a crash, a .tmp file may hold the only copy.
    """
    sql = "DELETE FROM orders WHERE placed >= $1 AND placed < $2 RETURNING *"
    unfinished = folder / f"{year}-{uuid4()}.tmp"
    async with (
        executor.transaction() as tx,
        tx.stream(sql, date(year, 1, 1), date(year + 1, 1, 1)) as batches,
    ):
        if (first := await anext(batches, None)) is None:
            return
        with pq.ParquetWriter(unfinished, first.schema) as file:
            file.write(first)
            async for batch in batches:
                file.write(batch)
    unfinished.rename(unfinished.with_suffix(".parquet"))


async def main(cluster, folder):
    shards = {
        name: await cluster.create_database(name, ORDERS.format(first=first))
        for first, name in enumerate(["eu", "us"], 1)
    }
    async with asyncexec.connect(shards, writable=True) as executor:
        before = await executor.fetch(BY_YEAR)
        for year in (2023, 2024):
            await archive(executor, year, folder)

    # Files under a table's own name add their rows to it. They are in no shard.
    async with asyncexec.connect(shards, files={"orders": folder / "*.parquet"}) as executor:
        live, archived = await executor.fetchrow(
            "SELECT count(_shard), count(*) - count(_shard) FROM orders"
        )
        print("live:", live)
        print("archived:", archived)
        after = await executor.fetch(BY_YEAR)
        for row in after:
            print(*row)
        print("the same as before:", after == before)


# The DELETE reaches two databases, and so commits in two phases.
SETTINGS = {"max_prepared_transactions": 2}
with Cluster(settings=SETTINGS) as cluster, tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(cluster, Path(folder)))

# Prints:
# live: 9828
# archived: 20172
# 2023 10219 612805.00
# 2024 9953 597445.00
# 2025 9828 588602.50
# the same as before: True
