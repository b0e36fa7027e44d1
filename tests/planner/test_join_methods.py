"""How joins and subqueries that span shards are run, and that each way gives the same answer."""

import asyncio
import re

import pytest
import uvloop

import asyncexec
from asyncexec.config.placement.hashing import hash_remainder
from asyncexec.planner.joins import batches, build
from tests.support.corpus import AWKWARD_JOINS, check_corpus
from tests.support.servers import Oracle
from tests.support.soak import share
from tests.support.sql import (
    JOIN_METHODS,
    PLACED,
    RULES,
    assert_agrees,
    forcing,
    without_rules,
)

TABLES = """
CREATE TABLE big AS SELECT g AS id, g % 977 AS ref, md5(g::text) AS note
FROM generate_series(1, 90000) g WHERE {keep};
ALTER TABLE big ADD PRIMARY KEY (id);
CREATE TABLE other AS SELECT g AS id, g * 7 % 90001 AS big_id FROM generate_series(1, 60000) g
WHERE {keep};
CREATE TABLE few AS SELECT g AS id, 3 * (g % 50) AS big_id FROM generate_series(1, 100) g
WHERE {keep};
CREATE SEQUENCE runs;
ANALYZE;
"""
KEYS = {"placements": [{"keys": {"big": "id"}, "method": "modulo"}]}
MORE_THAN_EXPECTED = "o.id + 0 = o.id"  # which a server expects of one row in 200


@pytest.fixture(scope="module")
def large(cluster):
    async def create():
        kept = ["true", *(f"g % 3 = {n}" for n in range(3))]
        scripts = [TABLES.format(keep=keep) for keep in kept]
        return [await cluster.create_database(f"large{i}", s) for i, s in enumerate(scripts)]

    return uvloop.run(create())


@pytest.fixture
async def whole(large, session):
    return Oracle(await session(large[0]))


def ran(result, name):
    return [node for node in result.stats.plan.walk() if node.name == name and node.loops]


def rows_read(result):
    return sum(node.rows for node in ran(result, "ForeignScan"))


async def checked(executor, oracle, sql, *args):
    await assert_agrees(executor, oracle, sql, *args)
    return await executor.run(sql, *args)


@pytest.mark.parametrize("method", [None, *JOIN_METHODS, "no evaluator"])
@pytest.mark.one_in(4)
async def test_awkward_queries(connect, oracle, method, caplog):
    forbidden = method == "no evaluator"
    executor = await connect(**PLACED, pool_size=1, evaluator=False if forbidden else None)
    without_rules(executor, *forcing(method) if method in JOIN_METHODS else ())
    with caplog.at_level("DEBUG", "asyncexec.planner"):
        queries = share(AWKWARD_JOINS, 6 if method else 1, method)
        await check_corpus(executor, oracle, queries, may_refuse=forbidden)
    assert "gathering" not in caplog.text


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM customers c WHERE id IN (SELECT customer_id FROM orders WHERE gift)",
        "SELECT count(*) FROM customers WHERE id NOT IN (SELECT customer_id FROM orders)",
        "SELECT tier, sum((SELECT count(*) FROM orders WHERE customer_id = c.id)) "
        "FROM customers c GROUP BY 1",
        "SELECT sum(o.total) FROM customers c, LATERAL "
        "(SELECT total FROM orders WHERE customer_id = c.id ORDER BY id LIMIT 2) o",
        "SELECT count(*) FROM orders a, countries, orders b, customers c "
        "WHERE a.customer_id = c.id AND b.customer_id = c.id AND a.id < 99 AND code = c.country",
    ],
    ids=lambda sql: sql[:60],
)
async def test_what_is_joined_by_the_key_stays_on_the_shards(connect, oracle, sql):
    result = await checked(await connect(**PLACED, evaluator=False), oracle, sql)
    assert [scan.round_trips for scan in result.stats.scans] == [1, 1, 1]
    assert rows_read(result) <= 15


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT p.category, sum(o.total), avg(p.price) FROM orders o "
        "JOIN products p ON p.id = o.product_id GROUP BY 1",
        "SELECT id FROM products WHERE id NOT IN (SELECT product_id FROM orders WHERE id < 40)",
        "SELECT id FROM orders WHERE total > (SELECT avg(total) * 1.98 FROM orders)",
        "SELECT id, (SELECT max(total) FROM orders o WHERE o.product_id = p.id) FROM products p",
    ],
    ids=lambda sql: sql[:60],
)
async def test_with_no_evaluator_nothing_is_sent(connect, oracle, sql):
    result = await checked(await connect(**PLACED, evaluator=False), oracle, sql)
    assert not any("unnest" in scan.sql for scan in result.stats.scans)


async def test_a_small_side_is_broadcast_and_the_aggregate_runs_on_the_shards(
    connect, large, whole
):
    sql = "SELECT f.id % 2, max(b.note) FROM big b JOIN few f ON f.id = b.ref GROUP BY 1"
    result = await checked(await connect(large[1:], **KEYS), whole, sql)
    assert ran(result, "Broadcast") and rows_read(result) == 100 + 3 * 2


async def test_a_lookup_asks_each_key_once_and_only_where_it_can_be(
    connect, large, whole, monkeypatch
):
    monkeypatch.setattr(build, "LOOKUP_KEYS", 8)
    executor = await connect(large[1:], pool_size=1, **KEYS)
    result = await checked(
        executor, whole, "SELECT * FROM few f LEFT JOIN big b ON b.id = f.big_id"
    )
    [lookup] = ran(result, "Lookup")
    assert [child.loops for child in lookup.children] == [1, 7]
    assert (lookup.children[0].rows, lookup.rows) == (50, 49)
    assert [node.scan.shard for node in lookup.children[1].walk() if node.scan] == ["s0"]


async def test_several_batches_are_in_flight(connect, link, large, monkeypatch):
    monkeypatch.setattr(build, "LOOKUP_KEYS", 13)
    slow = await link(large[1], 0.05)
    executor = await connect([slow.dsn, *large[2:]], **KEYS)
    result = await executor.run("SELECT * FROM few f LEFT JOIN big b ON b.id = f.big_id")
    [scan] = [node.scan for node in ran(result, "Lookup")[0].children[1].walk() if node.scan]
    # Only a flight that was sent behind another waits for the connection.
    assert scan.round_trips == 4 and scan.connection_wait_seconds > 0.05


@pytest.mark.parametrize(
    "placement",
    [
        {"method": "hash"},
        {"method": "range", "bounds": {"s0": [None, -3], "s1": [-3, 9], "s2": [9, None]}},
        {"method": "list", "values": {"s0": range(-20, 0), "s2": range(21)}},
        {"method": lambda key: {n: f"s{n % 3}" for n in range(-20, 21)}[key]},
    ],
    ids=["hash", "range", "list", "function"],
)
async def test_keys_are_routed_by_each_method(connect, new_database, placement):
    def owner(key):
        if (method := placement["method"]) == "hash":
            return f"s{hash_remainder(key, 3)}"
        if method == "range":
            return f"s{(key >= -3) + (key >= 9)}"
        return method(key) if callable(method) else "s0" if key < 0 else "s2"

    shards = []
    for name in ("s0", "s1", "s2"):
        own = [key for key in range(-20, 21) if owner(key) == name]
        asked = "(-20), (-1), (0), (7), (7), (19), (99), (NULL)" if name == "s1" else "(NULL)"
        shards.append(
            await new_database(
                f"CREATE TABLE t AS SELECT unnest(ARRAY{own}::int8[]) AS k;"
                f"CREATE TABLE asked (k int2); INSERT INTO asked VALUES {asked}"
            )
        )
    executor = await connect(shards, placements=[{"keys": {"t": "k"}, **placement}])
    sql = "SELECT t.k FROM asked a LEFT JOIN t ON t.k = a.k ORDER BY 1"
    found = await without_rules(executor, *forcing("lookup")).fetch(sql)
    assert [k for (k,) in found] == [-20, -1, 0, 7, 7, 19, *[None] * 4]
    assert "routed by" in await executor.explain(sql)


@pytest.mark.parametrize(
    "join", ["JOIN big b ON b.ref = o.id", "LEFT JOIN big b ON b.id = o.big_id"]
)
async def test_a_side_that_proves_large_is_joined_here(connect, large, whole, join):
    executor = await connect(large[1:], **KEYS)
    sql = f"SELECT count(*), max(b.note) FROM other o {join} WHERE {MORE_THAN_EXPECTED}"
    result = await checked(executor, whole, sql)
    [choice] = ran(result, "Choose")
    assert choice.changed_course and ran(result, "HashJoin") and not ran(result, "Broadcast")
    assert rows_read(result) == 60_000 + 90_000  # so nothing was fetched twice
    explained = await executor.explain(sql, analyze=True)
    assert re.search(r"estimated rows=3\d\d, rows=60000", explained)
    assert "changed course" in explained


async def test_a_side_that_proves_small_filters_the_other(connect, large, whole):
    executor = await connect(large[1:], **KEYS)
    sql = "SELECT b.note FROM other o LEFT JOIN big b ON b.id = o.big_id WHERE o.id < $1"
    planned_for = await checked(executor, whole, sql, 10**6)
    assert not ran(planned_for, "Lookup") and "started at once" in await executor.explain(sql, 9)
    result = await checked(executor, whole, sql, 9)
    assert ran(result, "Choose")[0].changed_course and ran(result, "Lookup")[0].rows == 8


async def test_the_order_follows_the_estimates(connect, large, whole):
    sql = "SELECT f.id, b.note FROM other o, big b, few f WHERE b.id = o.big_id AND o.id = f.big_id"
    assert rows_read(await checked(await connect(large[1:], **KEYS), whole, sql)) < 400


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT f.id, b.id FROM few f, LATERAL "
        "(SELECT id FROM big WHERE id > f.big_id ORDER BY id LIMIT 2) b",
        "SELECT f.id, (SELECT sum(ref) FROM big WHERE id BETWEEN f.id AND f.big_id) FROM few f",
    ],
    ids=["lateral", "value"],
)
async def test_a_subquery_is_sent_for_a_batch_of_rows(connect, large, whole, monkeypatch, sql):
    monkeypatch.setattr(batches, "OUTER_ROWS", 40)
    result = await checked(await connect(large[1:], pool_size=1, **KEYS), whole, sql)
    assert max(scan.round_trips for scan in result.stats.scans) == 3
    assert rows_read(result) < 1000


async def test_a_subquery_waits_for_the_limit(connect, large, whole):
    sql = (
        "SELECT id, (SELECT count(*) FROM big b WHERE b.id = o.big_id) "
        "FROM other o ORDER BY id LIMIT 5"
    )
    assert rows_read(await checked(await connect(large[1:], **KEYS), whole, sql)) <= 3 * 5 + 5


async def test_subqueries_and_ctes_run_once_and_at_the_same_time(connect, large, session, server):
    holders = [await session(dsn) for dsn in large[1:3]]
    for holder in holders:
        await holder.execute("SELECT pg_advisory_lock(1)")
    sql = """
        WITH w AS (SELECT nextval('runs') AS n, pg_advisory_xact_lock(1)::text FROM s0.few)
        SELECT count(*), (SELECT count(DISTINCT n) FROM w) FROM w, big WHERE big.id <= (
            SELECT count(pg_advisory_xact_lock(1)::text) FROM s1.few)"""
    executor = await connect(large[1:], writable=True, **KEYS)
    query = asyncio.create_task(executor.fetchrow(sql))
    await server.until_waiting(2, "advisory")
    for holder in holders:
        await holder.execute("SELECT pg_advisory_unlock(1)")
    assert await query == (33 * 34, 33)
    drawn = "SELECT (last_value - start_value) / increment_by + 1 FROM pg_sequences"
    assert await holders[0].fetchval(drawn) == 33


@pytest.mark.parametrize("method", JOIN_METHODS)
async def test_an_early_close_and_a_timeout_leave_nothing(connect, large, server, method):
    executor = without_rules(await connect(large[1:], pool_size=1, **KEYS), *forcing(method))
    sql = "SELECT o.id, b.note FROM other o JOIN big b ON b.id = o.big_id"
    async with executor.stream(sql) as rows:
        assert (await anext(rows)).num_rows
    await server.assert_nothing_left()
    with pytest.raises(asyncexec.QueryTimeout):
        await executor.run(f"{sql} WHERE pg_sleep(9) IS NOT NULL", timeout=0.5)
    await server.assert_nothing_left()


async def test_a_join_larger_than_the_limit_is_finished_a_batch_at_a_time(connect, large, whole):
    sql = (
        "SELECT left(b.note, 1), count(*), max(initcap(b.note)) FROM other o "
        "JOIN big b ON b.id = o.big_id GROUP BY 1"
    )
    result = await checked(await connect(large[1:], memory_limit="1MB", **KEYS), whole, sql)
    assert result.stats.spilled_bytes and ran(result, "Evaluate")[0].loops > 10


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT coalesce((SELECT max(id) FROM products), (SELECT max(title::int) FROM products))",
        "SELECT sum((SELECT id FROM products p WHERE p.id = 9 / (e.id - 1))) FILTER (WHERE id > 1) "
        "FROM edges e",
        "SELECT (SELECT sum(product_id * 100000000) FROM orders WHERE product_id = c.id) "
        "FROM customers c WHERE c.id < 4",
        "SELECT (SELECT 1 / (count(*) - 90) FROM products) FROM edges",
    ],
    ids=["coalesce", "filter", "overflow", "a real error"],
)
async def test_an_error_counts_only_if_postgresql_would_reach_it(connect, oracle, sql):
    await assert_agrees(without_rules(await connect(**PLACED), *forcing("hash_join")), oracle, sql)


async def test_partial_never_takes_a_replicated_table_for_empty(connect, link, dsns):
    wire = await link(dsns[0])
    executor = await connect([wire.dsn, *dsns[1:]], **PLACED)
    sql = "SELECT count(*) FROM countries k LEFT JOIN customers c ON c.country = k.code"
    await executor.run(sql, partial=True)
    await wire.__aexit__()
    result = await executor.run(sql, partial=True)
    assert result.rows() == await executor.only("s1", "s2").fetch(sql)
    assert list(result.failures) == ["s0"]


async def test_a_subquery_that_is_grouped_by_is_gathered_once(connect, oracle):
    [sql] = [sql for sql in AWKWARD_JOINS if "GROUP BY (SELECT" in sql]
    await assert_agrees(without_rules(await connect(**PLACED), *RULES), oracle, sql)


async def test_a_subquery_in_a_limit_or_a_frame_is_not_joined_to_the_rows(connect, oracle):
    executor = without_rules(await connect(**PLACED), "send_rows")
    few = "(SELECT count(*) / 30 FROM products)"
    for sql in [
        f"SELECT id FROM customers ORDER BY id LIMIT {few} OFFSET {few}",
        f"SELECT id, sum(id) OVER (ORDER BY id ROWS {few} PRECEDING) FROM customers",
        f"SELECT sum(id) OVER w FROM customers WINDOW w AS (ORDER BY id ROWS {few} PRECEDING)",
    ]:
        await assert_agrees(executor, oracle, sql)
