"""A database error has asyncpg's fields, and speaks of the caller's SQL."""

import pickle

import asyncpg
import pyarrow as pa
import pytest

import asyncexec

SCHEMA = """
CREATE DOMAIN small AS int CHECK (VALUE < 100);
CREATE TABLE t (k int PRIMARY KEY, a int NOT NULL CHECK (a > 0), b small, c int,
                UNIQUE (k, c) DEFERRABLE INITIALLY DEFERRED);
CREATE TABLE u (k int REFERENCES t DEFERRABLE INITIALLY DEFERRED, note text);
INSERT INTO t SELECT g, g, g FROM generate_series(1, 8) g WHERE owns(g);
CREATE FUNCTION complain() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    RAISE 'no %', NEW.note USING ERRCODE = 'P0123', COLUMN = 'note', HINT = 'other'; END $$;
CREATE TRIGGER complain BEFORE INSERT ON u FOR EACH ROW WHEN (NEW.note = 'bad')
    EXECUTE FUNCTION complain();
"""
PLACED = [{"keys": {"t": "k", "u": "k"}, "method": "modulo"}]
FAILING = [
    "INSERT INTO t VALUES (1, 1)",
    "INSERT INTO t VALUES (20, 1), (21, 1), (4, 1)",
    "INSERT INTO t SELECT g, nullif(g, 21) FROM generate_series(20, 25) g",
    "UPDATE t SET a = 0 WHERE a = 5",
    "UPDATE t SET b = 100 + k WHERE k = 2",
    "INSERT INTO u VALUES (40)",
    "INSERT INTO u VALUES (1), (2), (40)",
    "INSERT INTO u VALUES (1, 'bad')",
    "select 'é',\n  nope from t where k = 1",
    "SELECT a, x.nope FROM t x JOIN u USING (k)",
    "SELECT a + 1, a + true, a + 2 FROM t",
    "SELECT k, a FROM t GROUP BY c",
    "SELECT no_such(a) FROM t ORDER BY a",
    "SELECT * FROM t WHERE a != 'x'",
    "SELECT 1 / (a - 3) FROM t",
]


async def test_an_error_is_one_servers_error(fleet):
    made = await fleet(SCHEMA, placements=PLACED)

    async def streamed(sql):
        async with made.executor.stream(sql) as batches:
            async for _ in batches:
                pass

    for sql in FAILING:
        with pytest.raises(asyncpg.PostgresError) as expected:
            await made.oracle.fetch(sql)
        for run in (made.executor.run, streamed):
            with pytest.raises(asyncexec.ShardError) as raised:
                await run(sql)
            for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
                assert error.as_dict() == expected.value.as_dict(), sql
                assert error.query == error.sql == sql


async def test_a_copy_and_a_commit_name_their_constraints(fleet):
    executor = (await fleet(SCHEMA, placements=PLACED)).executor
    with pytest.raises(asyncexec.ShardError) as raised:
        await executor.copy("t", pa.table({"k": [30, 31, 2], "a": [1, 1, 1]}))
    error = raised.value
    assert (error.constraint_name, error.table_name, error.context) == ("t_pkey", "t", None)
    with pytest.raises(asyncexec.ShardError) as raised:
        async with executor.transaction() as tx:
            await tx.run("INSERT INTO u VALUES (1), (2), (41)")
    fields = raised.value.response_fields()
    assert (fields["C"], fields["n"], fields["t"]) == ("23503", "u_k_fkey", "u")


async def test_no_generated_sql_is_shown(fleet):
    executor, sql = (
        (await fleet(SCHEMA, placements=PLACED)).executor,
        "select avg(1 / (k - 3)) from t",
    )
    [failure] = (await executor.run(sql, partial=True)).failures.values()
    assert (failure.sql, failure.sqlstate) == (sql, "22012") and "public.t" in failure.shard_sql
    with pytest.raises(asyncexec.ShardError) as raised:
        await executor.run(await executor.plan(sql))
    assert raised.value.sql == sql
    with pytest.raises(asyncexec.ShardError) as raised:
        async with executor.transaction() as tx:
            await tx.run("SET work_mem = 'much'")
    assert raised.value.sqlstate == "22023" and "set_config" not in str(raised.value)
