"""SQL: the interface, names, parameters, limits and what EXPLAIN shows."""

import asyncio
import datetime
import uuid
from decimal import Decimal

import pytest

import asyncexec
from asyncexec.config.placement.hashing import hash_remainder
from asyncexec.nodes import Limit, sent_rows
from tests.support.servers import first_column
from tests.support.sql import PLACED, assert_agrees


@pytest.fixture
async def executor(connect):
    return await connect(**PLACED)


def shards_read(result):
    return sorted({scan.shard for scan in result.stats.scans})


@pytest.mark.parametrize(
    ("sql", "args"),
    [
        ("SELECT id FROM orders ORDER BY id LIMIT $1 OFFSET $2", [5, 3]),
        ("SELECT id FROM products ORDER BY id LIMIT $1 OFFSET $2", [None, None]),
        ("SELECT id FROM orders ORDER BY id LIMIT $1", [-1]),
        ("SELECT id FROM orders WHERE customer_id = ANY($1) AND status <> $2", [[3, None, 4], "'"]),
        ("SELECT id FROM orders WHERE customer_id = $1", [None]),
        (
            "SELECT status, sum(total) * $1 FROM orders GROUP BY 1 HAVING count(*) > $2",
            [Decimal("1.5"), 900],
        ),
        ("SELECT id % $1, count(*) FROM customers WHERE tier = $2 GROUP BY id % $1", [3, "pro"]),
        (
            "SELECT max(placed) > $1, $2::bytea FROM orders",
            [datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC), b"\0"],
        ),
        ("SELECT count(*) FROM orders JOIN products p ON p.id = product_id AND price > $1", [50]),
        (
            "SELECT * FROM orders o(a, b) JOIN (products CROSS JOIN countries) j "
            "ON j.id = a AND b = 1",
            [],
        ),
        ("SELECT row_to_json(p)::text, (p).id, count(p.*) FROM products p GROUP BY p, id", []),
        ("SELECT e.id, e.doc, e.grid, count(*) FROM exotic e, products GROUP BY e.id", []),
        ("SELECT price FROM products EXCEPT SELECT balance FROM customers GROUP BY ROLLUP (1)", []),
        ("SELECT status, count(*), status FROM orders GROUP BY ROLLUP (1, 3)", []),
        ("SELECT (SELECT max(o.total)) FROM orders o", []),
        ("SELECT c.id, t FROM customers c, unnest(tags) t WHERE id < 9 ORDER BY 1, 2", []),
        ("SELECT NULL FROM nothing UNION SELECT id FROM products", []),
        ("SELECT count(*) FROM products TABLESAMPLE BERNOULLI (100) JOIN edges USING (id)", []),
        ("SELECT avg(r), stddev(id::float4), variance(id + 0.5) FROM edges WHERE id > 3", []),
        ("SELECT " + " + ".join(["id"] * 1000) + " FROM products", []),
        (" UNION ALL ".join(f"SELECT id FROM products WHERE id = {n}" for n in range(500)), []),
        (f"SELECT count(*) FROM orders WHERE id IN ({', '.join(map(str, range(50_000)))})", []),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.one_in(2)
async def test_agrees_with_the_oracle(executor, oracle, sql, args):
    await assert_agrees(executor, oracle, sql, *args)


async def test_the_ways_to_ask(executor, server):
    sql = "SELECT id, title FROM products WHERE id < $1 ORDER BY id; -- done"
    assert await executor.fetch(sql, 3) == [(1, "item 1"), (2, "item 2")]
    assert (await executor.fetchrow(sql, 3))["title"] == await executor.fetchval(sql, 3, column=1)
    assert await executor.fetchval("SELECT generate_series(7, 2000000000)") == 7
    assert await executor.fetchrow(sql, 0) is await executor.fetchval(sql, 0) is None
    assert first_column(await executor.run(Limit(await executor.plan(sql), 1, 1), 9)) == [2]
    assert first_column(await executor.run(await executor.plan(sql, 2))) == [1]
    async with executor.stream("SELECT * FROM customers ORDER BY name") as batches:
        assert batches.columns[:2] == ["id", "name"]
        assert sum([batch.num_rows async for batch in batches]) == 300
    each = await executor.each("SELECT count(*) FROM countries WHERE code <> $1", "DE")
    assert (each.columns, sorted(each.rows())) == (
        ["_shard", "count"],
        [(s, 5) for s in executor.shards],
    )
    plan = first_column(
        await executor.run("EXPLAIN ANALYZE SELECT 1 FROM orders WHERE customer_id = $1", 4)
    )
    assert "pruned s0, s2" in plan[0] and plan[-1].startswith("Total")
    await server.assert_nothing_left()


async def test_shard_is_a_hidden_column_and_a_qualifier(executor):
    result = await executor.run(
        "SELECT _shard, * FROM products WHERE _shard = $1 AND id < 5 ORDER BY id", "s1"
    )
    assert (result.columns[:2], shards_read(result), result.rowcount) == (
        ["_shard", "id"],
        ["s1"],
        2,
    )
    sql = (
        "SELECT count(*) FROM s0.customers JOIN s1.public.customers "
        + "ON s1.customers.id = s0.customers.id + 1"
    )
    assert await executor.fetchval(sql) == 99
    viewed = await executor.run("SELECT _shard, * FROM paid_orders WHERE _shard = 's2' LIMIT 1")
    assert (viewed.columns.count("_shard"), viewed.rows()[0][0]) == (1, "s2")
    assert viewed.stats.scans[0].shard == "s2"
    assert await executor.only("s2").fetchval("SELECT count(*) FROM customers") == 100
    with pytest.raises(asyncexec.PlanError, match='unknown shard "s0"'):
        await executor.only("s2").run("SELECT * FROM s0.customers")


@pytest.mark.parametrize(
    ("placement", "condition", "shards"),
    [
        ({"method": "modulo"}, "id = -1", ["s2"]),
        ({"method": "modulo", "shards": ["s1", "s0"]}, "id IN (2, '4')", ["s1"]),
        ({"method": "modulo"}, "id = 1.5::int", ["s0", "s1", "s2"]),
        ({"method": "list", "values": {"s0": [3], "s2": [2, 5]}}, "5 = id", ["s2"]),
        (
            {"method": "range", "bounds": {"s0": [None, 10], "s1": [10, 20], "s2": [20, None]}},
            "id BETWEEN 10 AND 19",
            ["s1"],
        ),
        (
            {"method": "range", "bounds": {"s0": [None, 10], "s1": [10, 20], "s2": [20, None]}},
            "10 > id OR id = 20",
            ["s0", "s2"],
        ),
        ({"method": lambda key: f"s{key % 3}"}, "id = 4", ["s1"]),
        ({"method": "hash"}, "id = 4", [f"s{hash_remainder(4, 3)}"]),
        ({}, "id = 4", ["s0", "s1", "s2"]),
    ],
)
async def test_pruning(fleet, placement, condition, shards):
    placements = [{"keys": {"customers": "id"}, **placement}]
    executor = (await fleet("CREATE TABLE customers (id int)", placements=placements)).executor
    assert shards_read(await executor.run(f"SELECT id FROM customers WHERE {condition}")) == shards


async def test_hash_is_postgresqls(new_database, session):
    connection = await session(await new_database())
    keys = {
        "int4": [0, 1, -1, 2**31 - 1],
        "int8": [5, -(2**40), 2**62],
        "text": ["é" + "x" * n for n in range(26)] + [""],
        "uuid": [uuid.UUID(int=7**40)],
        "date": [datetime.date(1999, 1, 2)],
        "timestamptz": [datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)],
    }
    for name, values in keys.items():
        await connection.execute(f"CREATE TABLE by_{name} (k {name}) PARTITION BY HASH (k)")
        for key in values:
            sql = f"SELECT satisfies_hash_partition('by_{name}'::regclass, 997, $1, $2::{name})"
            assert await connection.fetchval(sql, hash_remainder(key, 997), key)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT 1 FORM orders", r"(?s)syntax error.*\n {19}\^"),
        ("SELECT 1; SELECT 2", "2 statements"),
        ("DELETE FROM orders", "read-only"),
        ("WITH d AS (DELETE FROM orders RETURNING id) TABLE d", "read-only"),
        ("SELECT * FROM ordres", 'did you mean "orders"'),
        ("SELECT totl FROM orders", "orders.total"),
        ("SELECT $1::int", "takes 1 parameter"),
        ("SELECT " + "1 + " * 5000 + "1", "nested too deeply"),
        ("SELECT " + "abs(" * 500 + "1" + ")" * 500, "nested too deeply"),
        ("SELECT '" + "x" * (4 << 20) + "'", "at most 4194304 characters"),
    ],
    ids=lambda value: value[:20],
)
async def test_clear_errors(executor, sql, message):
    with pytest.raises(asyncexec.Error, match=message):
        await executor.run(sql)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicated": ["countrys"]}, 'did you mean "countries"'),
        ({"placements": [{"keys": {"orders": "customer"}}]}, 'did you mean "customer_id"'),
        (
            {"placements": [{"keys": {"orders": "id"}, "method": "modulus"}]},
            'did you mean "modulo"',
        ),
        ({"evaluator": "s9"}, 'unknown shard "s9"'),
    ],
)
async def test_a_misspelt_configuration(connect, options, message):
    with pytest.raises(asyncexec.ConfigurationError, match=message):
        await (await connect(**options)).run("SELECT FROM orders")


async def test_the_evaluator(connect, cluster, oracle, monkeypatch):
    sql = "SELECT id, cardinality(array_agg(1) OVER ()) FROM customers JOIN countries k ON true"
    for evaluator in ("s2", cluster.dsn("oracle")):
        await assert_agrees(
            await connect(evaluator=evaluator, replicated=["countries"]), oracle, sql
        )
    forbidden = await connect(evaluator=False)
    await assert_agrees(forbidden, oracle, "SELECT status, stddev(total) FROM orders GROUP BY 1")
    with pytest.raises(asyncexec.UnsupportedError, match="evaluator=False"):
        await forbidden.run(sql)
    monkeypatch.setattr(sent_rows, "MAX_INPUT_ROWS", 100)
    with pytest.raises(asyncexec.ResourceError, match="Narrow the query"):
        await (await connect()).run(sql)


async def test_a_warm_query_takes_one_round_trip_and_so_does_a_new_connection(executor):
    for sql in (
        "SELECT id FROM orders WHERE total > 999",
        "SELECT status, round(avg(total), 2) FROM orders GROUP BY 1 ORDER BY 2",
        "SELECT id FROM orders ORDER BY total, id LIMIT 20",
    ):
        assert [scan.round_trips for scan in (await executor.run(sql)).stats.scans] == [1, 1, 1]


async def test_a_routed_statement_stops_when_it_is_cancelled_or_closed(executor, server):
    sql = "SELECT count(*) AS many FROM s1.orders a, s1.orders b, s1.orders c"
    for stop in ("cancel", "close"):
        task = asyncio.create_task(executor.run(sql))
        await server.until(
            lambda backends: any(b["state"] == "active" and "many" in b["query"] for b in backends)
        )
        await asyncio.sleep(0.05)
        task.cancel() if stop == "cancel" else await executor.close()
        with pytest.raises(asyncio.CancelledError if stop == "cancel" else asyncexec.ClosedError):
            await task
        await server.assert_nothing_left()
