"""The corpus gives the oracle's answers when part of its rows are in files."""

import asyncpg
import pytest
import uvloop

from tests.support import fuzz
from tests.support.archives import FORGET_ARCHIVED, archive, index_orders
from tests.support.corpus import SCHEMA, check_corpus, check_with_rules_off_in_rotation, keep_shard
from tests.support.soak import share
from tests.support.sql import CORPUS, PLACED, RULES, assert_agrees, without_rules

# Rows in files have none of these.
ONLY_ON_SHARDS = ("TABLESAMPLE", "tableoid", "ctid", "xmin")
ANYWHERE = [sql for sql in CORPUS if not any(word in sql for word in ONLY_ON_SHARDS)]
QUERIES = [
    "SELECT * FROM orders WHERE id IN (5, 6, 7, 10, 99999)",
    f"SELECT id FROM orders WHERE id IN ({', '.join(map(str, range(0, 300, 3)))})",
    f"SELECT count(*) FROM orders WHERE status NOT IN {('paid', *map(str, range(50)))}",
    "SELECT id FROM orders WHERE id = ANY ('{1,5,NULL,11}')",
    "SELECT id FROM orders WHERE placed >= '2024-03-01' AND placed < DATE '2024-03-01' + 3",
    "SELECT count(*) FROM orders WHERE placed < now() - interval '1 day'",
    "SELECT id, total FROM orders WHERE total BETWEEN 100.005 AND 103 OR total = 0",
    "SELECT id FROM orders WHERE total IS NULL AND NOT gift",
    "SELECT id FROM orders WHERE weight > 125.9 OR weight = 'NaN'",
    "SELECT id FROM orders WHERE status LIKE 'sh%' AND id < 100",
    "SELECT id FROM orders WHERE reference = 'e4da3b7f-bbce-2345-d777-2b0674a318d5'",
    "SELECT id FROM orders WHERE lead_time = '5 days 5 hours' AND id < 1000",
    "SELECT id, placed FROM orders ORDER BY placed DESC, id LIMIT 7 OFFSET 3",
    "SELECT id, total FROM orders ORDER BY total DESC, id LIMIT 300",
    "SELECT id, total FROM orders WHERE gift ORDER BY total NULLS FIRST, id DESC LIMIT 70",
    "SELECT id, status FROM orders ORDER BY status DESC NULLS LAST, id LIMIT 5",
    "SELECT id FROM orders WHERE id > 5990 ORDER BY id DESC LIMIT 4",
    "SELECT DISTINCT ON (quantity % 3, 2) id, gift FROM orders ORDER BY 2, quantity % 3, total, 1",
    "SELECT DISTINCT ON (status) status FROM orders",
    "SELECT o FROM orders o WHERE id < 12",
    "SELECT row_to_json(e) ->> 'words' FROM edges e",
    "SELECT count(*) FROM paid_orders WHERE id < 1000",
    "SELECT * FROM exotic",
    "SELECT * FROM edges WHERE f > 0 OR day > '2000-01-01'",
]


@pytest.fixture(scope="module")
def archived(cluster, tmp_path_factory):
    async def create():
        script = SCHEMA + FORGET_ARCHIVED
        dsns = [
            await cluster.create_database(f"live{i}", script + keep_shard(i, 2)) for i in range(2)
        ]
        oracle = await asyncpg.connect(cluster.dsn("oracle"))
        files = await archive(oracle, tmp_path_factory.mktemp("archive"))
        await oracle.close()
        return dsns, files

    return uvloop.run(create())


@pytest.fixture
async def executor(connect, archived):
    dsns, files = archived
    executor = await connect(dsns, files=files, **PLACED)
    await index_orders(executor)
    return executor


async def test_the_corpus(executor, oracle):
    assert len(CORPUS) - len(ANYWHERE) < 4
    await check_corpus(executor, oracle, share(ANYWHERE, 2, "all") + QUERIES)


@pytest.mark.slow
async def test_with_each_rule_off_in_rotation(executor, oracle):
    await check_with_rules_off_in_rotation(executor, oracle, share(ANYWHERE, 8, "one") + QUERIES)


@pytest.mark.slow
async def test_with_every_rule_off(executor, oracle):
    queries = share(ANYWHERE, 6, "every") + QUERIES
    await check_corpus(without_rules(executor, *RULES), oracle, queries)


async def test_arguments(executor, oracle):
    placed = await oracle.connection.fetchval("SELECT placed FROM orders WHERE id = 50")
    cases = {
        "SELECT * FROM orders WHERE id = $1": [5, 7, None],
        "SELECT count(*) FROM orders WHERE id > $1": [5990, 0],
        "SELECT id FROM orders WHERE customer_id = ANY ($1)": [[3, None, 200], [], None],
        "SELECT id FROM orders WHERE id <> ALL ($1) AND id < 20": [[5], [], [None], None],
        "SELECT id FROM orders WHERE placed = $1": [placed],
        "SELECT count(*) FROM orders WHERE status = $1": ["void", "'"],
        "SELECT id FROM orders ORDER BY id DESC LIMIT $1": [3, 0, None],
    }
    for sql, values in cases.items():
        for value in values:
            await assert_agrees(executor, oracle, sql, value)
    late = "SELECT count(*) FROM orders WHERE placed > $1"
    expected = await oracle.connection.fetchval(late.replace("$1", "'Jan 5 2025'"))
    assert await executor.fetchval(late, "Jan 5 2025") == expected


async def test_the_shards_still_join_and_aggregate_their_own_rows(connect, archived):
    dsns, files = archived
    executor = await connect(dsns, files=files, **PLACED)
    result = await executor.run(
        "SELECT tier, sum(total) FROM orders o JOIN customers c ON c.id = o.customer_id GROUP BY 1"
    )
    of_orders = [
        node for node in result.stats.plan.walk() if node.scan and "orders" in node.scan.sql
    ]
    assert [node.rows for node in of_orders] == [5, 5]


@pytest.mark.slow
async def test_random_queries(cluster, server, tmp_path):
    assert await fuzz.run(cluster, share(range(1000, 1018), 2, "files"), tmp_path) == []
