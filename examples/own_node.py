"""A hand-built plan over two shards, with a node of the application's own."""

import asyncio
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

import asyncexec
from asyncexec.nodes import Aggregate, Append, ForeignScan, Node, Sort
from asyncexec.testing import Cluster


@dataclass(frozen=True)
class EmailDomain(Node):
    """Replaces each address with its domain."""

    child: Node

    async def batches(self, scope):
        async with scope.open(self.child) as batches:
            async for batch in batches:
                domains = pc.list_element(pc.split_pattern(batch["email"], "@"), 1)
                yield pa.record_batch({"domain": domains})


async def main(cluster):
    users = "CREATE TABLE users AS SELECT unnest('{%s}'::text[]) AS email"
    shards = {
        "eu": await cluster.create_database("eu", users % "a@example.org, b@example.com"),
        "us": await cluster.create_database("us", users % "c@example.com"),
    }
    async with asyncexec.connect(shards) as executor:
        scans = [ForeignScan(shard, "SELECT email FROM users") for shard in executor.shards]
        counts = Aggregate(EmailDomain(Append(scans)), ["domain"], {"users": ("count", "*")})
        result = await executor.run(Sort(counts, ["users DESC"]))
        for row in result.rows():
            print(row["domain"], row["users"])


with Cluster() as cluster:
    asyncio.run(main(cluster))

# Prints:
# example.com 2
# example.org 1
