"""A function of the user's runs wherever that gives one server's answer."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncexec
from tests.support.soak import share
from tests.support.sql import assert_all_answered

HERE = Path(__file__).parent
SCHEMA = (HERE / "schema.sql").read_text()
ANSWERED = [s for s in (HERE / "answered.sql").read_text().splitlines() if not s.startswith("--")]
KEYS = {"customers": "id", "orders": "customer_id", "visits": "customer_id"}
OPTIONS = {
    "replicated": ["rates", "private.flags"],
    "placements": [
        {"keys": KEYS, "method": "modulo"},
        {"keys": {"products": "id"}, "method": "modulo"},
    ],
}
REFUSED = {
    "SELECT share(3)": 'share() reads "orders"',
    "SELECT share(id) FROM customers WHERE id = 3": 'share() reads "orders"',
    "SELECT _shard, share(id) FROM customers WHERE id = 3": 'share() reads "orders"',
    "SELECT next_one(id) FROM customers": 'next_one() reads "customers"',
    "SELECT depth(8)": 'depth() reads "customers"',
    "SELECT rows_in('orders')": "builds with EXECUTE",
    "SELECT by_default()": 'by_default() reads "orders"',
    "SELECT of_all()": 'of_all() reads "orders"',
    "SELECT all_sold(id) FROM products": 'all_sold() reads "orders"',
    "SELECT @# id FROM products": 'reads the sharded table "orders"',
    "SELECT id::popular FROM products": 'reads the sharded table "orders"',
    "SELECT ROW(id)::product_ref::bigint FROM products": 'reads the sharded table "orders"',
    "SELECT h.* FROM customers c, history(c.referrer) h": 'history() reads "orders"',
    "SELECT forget()": 'forget() uses "visits"',
    "SELECT devalue() FROM products": 'writes the replicated table "rates"',
    "SELECT visit(1, 'a'), visit(2, 'b')": "visit() ",
    "SELECT visit(id, 'a') FROM customers ORDER BY id LIMIT 2": "visit() writes",
    "SELECT visit(referrer, 'a') FROM customers": "visit() uses",
}
WRITES = [
    "SELECT visit(4, 'a')",
    "SELECT * FROM visit(5, 'b')",
    "SELECT id, visit(id, 'c') FROM customers WHERE id > 3",
    "SELECT sum(visit(id, 'd')) FROM customers",
    "UPDATE orders SET total = in_eur(total, 'usd') + fib(3) WHERE is_big(customer_id) IS NOT NULL",
    "UPDATE rates SET rate = sold(2) WHERE code = 'gbp'",
    "INSERT INTO visits VALUES (1, slug('a1b')), (2, spent(3))",
    "INSERT INTO visits SELECT id, balance(id) FROM customers",
    "DELETE FROM visits WHERE spent(customer_id) > 130",
]


@pytest.fixture
async def shop(fleet):
    made = await fleet(SCHEMA, **OPTIONS)
    yield made
    await made.migrate("DROP SCHEMA private CASCADE")


async def test_calls_are_answered_or_refused(shop):
    await assert_all_answered(
        shop.oracle, [(shop.executor, sql) for sql in share(ANSWERED, 3, "answered")]
    )
    for sql, reason in share([*REFUSED.items()], 3, "refused"):
        with pytest.raises(asyncexec.UnsupportedError) as refused:
            await shop.executor.run(sql)
        assert reason in refused.value.message, sql
    for sql in WRITES:
        assert await shop.agree(sql) is not None, sql
    for table in ("visits", "customers", "orders"):
        await shop.assert_same_rows(table)


async def test_a_function_writes_every_copy_and_shares_the_executors_locks(shop):
    await shop.migrate("""
        CREATE FUNCTION doubled(text) RETURNS numeric LANGUAGE sql
        AS 'UPDATE rates SET rate = 2 * rate WHERE code = $1 RETURNING rate';
        CREATE FUNCTION claim(int) RETURNS bool RETURN pg_try_advisory_xact_lock($1)""")
    assert await shop.agree("SELECT doubled($1)", "gbp")
    rates = "SELECT * FROM rates ORDER BY code"
    for copy in shop.shards:
        assert await copy.fetch(rates) == await shop.oracle.fetch(rates)
    async with shop.executor.transaction() as tx:
        await tx.run("SELECT pg_advisory_xact_lock(1)")
        async with asyncexec.connect(shop.dsns[::-1], **OPTIONS) as other:
            assert tuple(await other.fetchrow("SELECT claim(1), claim(2)")) == (False, True)


async def test_a_function_that_writes_by_a_primary_key_runs_beside_that_row(shop):
    await shop.migrate("""
        CREATE FUNCTION tip(int) RETURNS numeric LANGUAGE sql
        AS 'UPDATE orders SET total = total + 1 WHERE id = $1 RETURNING total'""")
    for key in (1, 2, 3, -1):
        assert await shop.agree("SELECT tip($1)", key)
    with pytest.raises(asyncexec.UnsupportedError, match="tip"):
        await shop.executor.run("SELECT tip(1), tip(2)")
    await shop.assert_same_rows("orders")


async def test_a_function_that_fails_without_its_rows_is_not_tried_on_other_shards(shop):
    for key in (4, 5):
        for sql in (
            f"SELECT id, first_of({key}) FROM products",
            f"SELECT id FROM customers WHERE first > first_of({key})",
            f"UPDATE products SET name = name WHERE name > first_of({key})",
        ):
            assert await shop.agree(sql) is not None, sql


async def test_a_default_or_a_check_that_needs_other_shards_rows_is_refused(shop):
    await shop.migrate("""
        ALTER TABLE visits ADD n numeric DEFAULT of_all(), ADD CHECK (spent(customer_id) > 0),
            ALTER note SET DEFAULT slug('a1b')""")
    assert await shop.agree("INSERT INTO visits (customer_id, n) VALUES (1, 0), (2, 0)") is not None
    for sql in ("INSERT INTO visits VALUES (1)", "UPDATE visits SET n = DEFAULT"):
        with pytest.raises(asyncexec.UnsupportedError, match='default of "n" calls of_all'):
            await shop.executor.run(sql)
    sql = "UPDATE visits SET n = 1"
    assert await shop.agree(sql) is not None
    await shop.migrate("ALTER TABLE visits ADD CHECK (of_all() > 0) NOT VALID")
    with pytest.raises(asyncexec.UnsupportedError, match='check of "visits" calls of_all'):
        await shop.executor.run(sql)
    await shop.assert_same_rows("visits")


async def test_a_plan_notices_what_changes_inside_a_function(shop):
    sql = "SELECT id, is_big(id), balance(id) FROM customers WHERE id = $1"
    for key in (4, 5):
        await shop.agree(sql, key)
    assert (await shop.executor.explain(sql, 4)).count("SQL:") == 1
    await shop.migrate("CREATE OR REPLACE VIEW paid AS SELECT * FROM orders ORDER BY id LIMIT 9")
    with pytest.raises(asyncexec.UnsupportedError, match=r'balance\(\) reads "orders"'):
        await shop.executor.run(sql, 4)
    await shop.agree(sql := "SELECT is_big(4)")
    await shop.migrate("CREATE OR REPLACE FUNCTION spent(int) RETURNS numeric RETURN revenue()")
    with pytest.raises(asyncexec.UnsupportedError, match=r'is_big\(\) reads "orders"'):
        await shop.executor.run(sql)


async def test_functions_of_the_rows_of_files(shop, connect, tmp_path):
    old = {"id": pa.array([90, 91], pa.int32()), "name": ["a1", "b2"]}
    pq.write_table(pa.table(old), path := tmp_path / "old.parquet")
    executor = await connect(shop.dsns, files={"products": path, "old": path}, **OPTIONS)
    await shop.migrate(
        "CREATE FUNCTION products() RETURNS int8 RETURN (SELECT count(*) FROM products)"
    )
    await shop.oracle.execute(
        """INSERT INTO products VALUES (90, 'a1'), (91, 'b2');
           CREATE TABLE old AS SELECT * FROM products WHERE id > 80"""
    )
    for sql in (
        "SELECT slug(name), in_eur(id, 'usd'), balance(id - 88) FROM old WHERE fib(id - 88) > 0",
        "SELECT slug(name), count(*), products() FROM products GROUP BY 1",
    ):
        assert await shop.agree(sql, through=executor)
    with pytest.raises(asyncexec.UnsupportedError, match='reads "products"'):
        await executor.run("SELECT product_name(90)")


TENANT = """
CREATE SCHEMA {0}; SET search_path = {0};
CREATE TABLE users AS SELECT 1 AS id; CREATE TABLE bills AS SELECT 1 AS user_id, {1} AS amount;
CREATE FUNCTION billed(u int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE n int; BEGIN SELECT sum(amount) INTO n FROM bills WHERE user_id = u; RETURN n + 0; END $$;
"""


async def test_a_function_reads_the_tenant_of_its_row(new_database, connect):
    shared = "CREATE FUNCTION twice(int8) RETURNS int8 LANGUAGE sql AS 'SELECT 2 * $1';"
    dsn = await new_database(shared + TENANT.format("a", 1) + TENANT.format("b", 10))
    shards = {name: {"dsn": dsn, "schema": name} for name in "ab"}
    for isolated in (True, "joins"):
        executor = await connect(shards, isolated=isolated)
        assert await executor.fetch("SELECT billed(id) FROM users ORDER BY 1") == [(1,), (10,)]
        assert await executor.fetchval("SELECT twice(sum(billed(id))) FROM users") == 22
        with pytest.raises(asyncexec.UnsupportedError):
            await executor.run("SELECT billed(max(id)) FROM users")
    assert await executor.only("b").fetchval("SELECT billed(1)") == 10
