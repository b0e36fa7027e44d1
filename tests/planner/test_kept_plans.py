"""A kept plan gives the answer that a fresh one would, from the first query after a migration."""

import asyncio
import os
import random

import asyncpg
import pyarrow as pa
import pytest

import asyncexec
from asyncexec.nodes import Append, ForeignScan
from asyncexec.testing import PgBouncer
from tests.support.fleet import BY_K, T

SWAP = "ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME c TO b"
VIEW = T + "CREATE VIEW v AS SELECT k, a FROM t;"
NULLABLE = """CREATE TABLE t (k int NOT NULL, a int, b int);
              INSERT INTO t SELECT g, g, 1 FROM generate_series(1, 8) g WHERE owns(g);"""
NULL_KEYS = "INSERT INTO t SELECT NULL, 1, 1 FROM generate_series(1, 3) g WHERE owns(g);"
MOODS = """CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TABLE t (k int, m mood);
           INSERT INTO t SELECT g, (enum_range(NULL::mood))[1 + g % 2] FROM generate_series(1, 8) g WHERE owns(g);"""
TWICE = T + "CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE sql RETURN 2 * $1;"
PAIRS = """CREATE TYPE pair AS (x int, y int); CREATE TABLE t (k int, p pair, ps pair[]);
           INSERT INTO t SELECT g, (g, 10)::pair, ARRAY[(g, 1), (2, 3)]::pair[] FROM generate_series(1, 8) g WHERE owns(g);"""
SWAP_FIELDS = "ALTER TYPE pair RENAME ATTRIBUTE x TO q; ALTER TYPE pair RENAME ATTRIBUTE y TO x"
CASES = {
    "a view's column is renamed": (VIEW, "SELECT sum(a) FROM v", "ALTER TABLE t RENAME a TO old; ALTER TABLE t RENAME b TO a"),
    "a view's columns are swapped": (VIEW, "SELECT sum(a) FROM v WHERE k = 4", SWAP),
    "a view's own column is renamed": (VIEW, "SELECT * FROM v", "ALTER VIEW v RENAME a TO z"),
    "a view's table is replaced": (VIEW, "SELECT count(*) FROM v", "ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL)"),
    "a view is redefined": (VIEW, "SELECT sum(a) FROM v", "CREATE OR REPLACE VIEW v AS SELECT k, b AS a FROM t"),
    "a view's function is renamed": (TWICE + "CREATE VIEW v AS SELECT f(a) FROM t", "SELECT sum(f) FROM v", "ALTER FUNCTION f RENAME TO g; CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE sql RETURN 0"),
    "a table becomes a view": (T + "CREATE TABLE u AS SELECT a FROM t", "SELECT * FROM u", "DROP TABLE u; CREATE VIEW u AS SELECT max(a) AS a FROM t"),
    "a column moves": (T, "SELECT * FROM t", "ALTER TABLE t DROP a, ADD a int"),
    "a column moves under a lookup": (T, "SELECT * FROM t WHERE k = 4", "ALTER TABLE t DROP a, ADD a int"),
    "a column moves under LIMIT 0": (T, "SELECT * FROM t LIMIT 0", "ALTER TABLE t DROP a, ADD a int"),
    "columns are swapped under aliases": (T, "SELECT sum(y) FROM t x (i, y)", SWAP),
    "columns are swapped in a row": (T, "SELECT to_json(t)::text FROM t", SWAP),
    "a new column captures a name": (T + "CREATE TABLE u AS SELECT k FROM t", "SELECT count(*) FROM t WHERE EXISTS (SELECT FROM u WHERE a = 1)", "ALTER TABLE u ADD a int DEFAULT 1"),
    "a new column captures an alias": (T, "SELECT count(*) AS n, b AS z FROM t GROUP BY z", "ALTER TABLE t ADD z int"),
    "NOT NULL is dropped": (NULLABLE, "SELECT k, count(*) FROM t GROUP BY k", "ALTER TABLE t ALTER k DROP NOT NULL;" + NULL_KEYS),
    "a child has no NOT NULL": (NULLABLE, "SELECT DISTINCT k FROM t", "ALTER TABLE t ALTER k DROP NOT NULL; CREATE TABLE c () INHERITS (t);" + NULL_KEYS),
    "a primary key is dropped": (T, "SELECT k, a FROM t GROUP BY k", "ALTER TABLE t DROP CONSTRAINT t_pkey"),
    "a scale changes": (T, "SELECT avg(a), sum(a) FROM t", "ALTER TABLE t ALTER a TYPE numeric(5, 1)"),
    "a collation changes": ("CREATE TABLE t (k int, s text COLLATE \"C\"); INSERT INTO t SELECT g, (ARRAY['a', 'B'])[1 + g % 2] FROM generate_series(1, 8) g WHERE owns(g)", "SELECT min(s) FROM t", 'ALTER TABLE t ALTER s TYPE text COLLATE "und-x-icu"'),
    "an enum's labels are swapped": (MOODS, "SELECT min(m)::text, count(*) FILTER (WHERE m = 'sad' AND k < 4) FROM t", "ALTER TYPE mood RENAME VALUE 'sad' TO 'x'; ALTER TYPE mood RENAME VALUE 'glad' TO 'sad'"),
    "a view's label is renamed": (MOODS + "CREATE VIEW v AS SELECT k FROM t WHERE m = 'sad'", "SELECT count(*) FROM v", "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'"),
    "a composite's fields are swapped": (PAIRS, "SELECT sum((p).x) FROM t", SWAP_FIELDS),
    "a written field is another": (PAIRS, "UPDATE t SET p.x = $1", SWAP_FIELDS),
    "a composite gains a field": (PAIRS, "SELECT (ps[1]).* FROM t", "ALTER TYPE pair ADD ATTRIBUTE z int"),
    "a numbered view's composite gains a field": (PAIRS + "CREATE VIEW v AS SELECT k, u.y, n FROM t, unnest(ps) WITH ORDINALITY u(x, y, n)", "SELECT sum(n), sum(y) FROM v", "ALTER TYPE pair ADD ATTRIBUTE z int"),
    "a label in an array is another": (MOODS + "ALTER TABLE t ALTER m TYPE mood[] USING ARRAY[m]", "SELECT count(*) FROM t WHERE 'sad' = ANY (m) AND k < 4", "ALTER TYPE mood RENAME VALUE 'sad' TO 'x'; ALTER TYPE mood RENAME VALUE 'glad' TO 'sad'"),
    "a function becomes an aggregate": (TWICE, "SELECT f(a) FROM t", "DROP FUNCTION f; CREATE AGGREGATE f(int) (sfunc = int4pl, stype = int)"),
    "a built-in function gains a rival": (T, "SELECT sqrt(a) FROM t WHERE k = 4", "CREATE FUNCTION sqrt(int) RETURNS float8 IMMUTABLE LANGUAGE sql RETURN 0"),
    "a table is hidden by the user's schema": (T, "SELECT a FROM t WHERE k = 4", "CREATE SCHEMA postgres; CREATE TABLE postgres.t AS SELECT k, 0 AS a FROM public.t"),
    "a function gains an overload": (T + "CREATE FUNCTION f(int8) RETURNS int IMMUTABLE LANGUAGE sql RETURN 1", "SELECT sum(f(a)) FROM t", "CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE sql RETURN 2"),
    "an INSERT's columns move": (T, "INSERT INTO t VALUES ($1, 1, 2)", "ALTER TABLE t DROP a, ADD a int"),
    "an INSERT's rules and types change": (T + "CREATE RULE r AS ON INSERT TO t DO ALSO NOTIFY x; DROP RULE r ON t", "INSERT INTO t VALUES ($1, 1.5, 2) RETURNING *", "ALTER TABLE t ALTER a TYPE numeric, ADD c int DEFAULT 3"),
    "an UPDATE's columns move": (T, "UPDATE t SET b = b + $1 RETURNING *", "ALTER TABLE t DROP a, ADD a int"),
}  # fmt: skip


@pytest.mark.parametrize(("script", "sql", "migration"), CASES.values(), ids=CASES)
@pytest.mark.one_in(2)
async def test_the_first_statement_after_a_migration(fleet, script, sql, migration):
    shards = await fleet(script, pool_size=1)
    keys = iter(range(30, 99, 3))

    async def agree(through=None):
        await shards.agree(sql, *[next(keys)] * ("$1" in sql), through=through)

    await agree()
    await agree()
    await shards.migrate(migration)
    await agree()
    await shards.assert_same_rows()
    await shards.migrate("DROP SCHEMA IF EXISTS postgres CASCADE")


@pytest.mark.parametrize("sql", ["SELECT * FROM t", "UPDATE t SET b = 1 RETURNING *", "INSERT INTO t SELECT k + 30, 1, 2 FROM t WHERE k < 3 ON CONFLICT DO NOTHING"])  # fmt: skip
async def test_in_a_transaction_that_has_written(fleet, sql):
    shards = await fleet(T + "CREATE TABLE log (n int)")
    await shards.agree(sql)
    await shards.migrate("DELETE FROM t WHERE k > 30; ALTER TABLE t DROP a, ADD a int")
    async with shards.executor.transaction() as tx:
        await tx.each("INSERT INTO log VALUES (1)")
        await shards.agree(sql, through=tx)
    await shards.assert_same_rows()
    assert await shards.executor.fetchval("SELECT count(*) FROM log") == 3


async def test_a_write_that_only_some_shards_refuse_is_made_once(fleet):
    shards, sql = await fleet(), "UPDATE t SET b = b + 1 WHERE a > 0"
    await shards.agree(sql)
    await shards.shards[1].execute("ALTER TABLE t ADD UNIQUE (k, a) DEFERRABLE")
    await shards.agree(sql)
    await shards.shards[2].execute("ALTER TABLE t ADD UNIQUE (k, a) DEFERRABLE")
    try:
        async with shards.executor.transaction() as tx:
            await tx.run(sql)
    except asyncexec.Error as error:
        assert error.sqlstate == "40001"
    else:
        await shards.oracle.execute(sql)
    await shards.assert_same_rows()


@pytest.mark.parametrize(
    "migration", ["ALTER TABLE t ADD c int", "ALTER TABLE t DROP b, ADD b int"]
)
async def test_a_snapshot_that_is_older_than_the_migration(fleet, migration):
    shards = await fleet(T + "CREATE TABLE u (n int); CREATE TABLE w (LIKE t)")
    with pytest.raises(asyncexec.Error) as raised:
        async with shards.executor.transaction(isolation="repeatable_read") as tx:
            await tx.run("TABLE u")
            await shards.migrate(
                "GRANT SELECT, UPDATE (a) ON w, t TO PUBLIC; ALTER TABLE w ALTER a SET STATISTICS 5"
            )
            columns = (await tx.run("SELECT * FROM w")).columns
            await shards.migrate(migration)
            total = await tx.fetchval("SELECT sum(a) FROM t")
            await tx.run("SELECT * FROM t")
    assert (columns, total) == (["k", "a", "b"], 36)
    assert raised.value.sqlstate == "40001"
    await shards.agree("SELECT * FROM t")


async def test_an_argument_is_read_as_its_new_type(fleet):
    shards, sql = await fleet(), "SELECT k FROM t WHERE a = $1"
    await shards.agree(sql, 3)
    await shards.migrate("ALTER TABLE t ALTER a TYPE text USING 'n' || a")
    assert await shards.agree(sql, "n3") == [(3,)]


async def test_streams_copies_plans_and_volatile_queries(fleet):
    shards = await fleet(T + "CREATE SEQUENCE s")
    executor, volatile = shards.executor, "SELECT *, nextval('s') > 0 FROM t WHERE k = 4"
    plan = await executor.plan("SELECT * FROM t WHERE k = $1", 4)
    await shards.agree(volatile)
    await executor.copy("t", pa.table({"k": [30], "a": [1]}))
    await executor.run("TABLE t")
    await shards.migrate("ALTER TABLE t DROP a, ADD a text")
    assert (await executor.run(plan)).columns == ["k", "b", "a"]
    await shards.agree(volatile)
    async with executor.stream("TABLE t") as batches:
        assert {tuple(batch.schema.names) async for batch in batches} == {("k", "b", "a")}
    await executor.copy("t", pa.table({"k": [33], "a": ["x"]}))
    assert await executor.fetchval("SELECT a FROM t WHERE k = 33") == "x"


async def test_a_function_that_begins_to_read_a_table(fleet):
    shards, sql = await fleet(TWICE), "SELECT sum(f(a)) FROM t"
    await shards.agree(sql)
    replace = "CREATE OR REPLACE FUNCTION f(int) RETURNS int {} LANGUAGE sql RETURN {}"
    await shards.migrate(replace.format("STABLE", "(SELECT max(a) FROM t)"))
    await shards.agree(sql)
    await shards.migrate(replace.format("IMMUTABLE", "3"))
    await shards.agree(sql)


async def test_a_function_that_reads_a_table_is_noticed_however_it_is_called(fleet):
    shards = await fleet(
        T + """CREATE FUNCTION total(t) RETURNS int8 STABLE LANGUAGE sql AS 'SELECT count(*) FROM t';
               CREATE OPERATOR ### (rightarg = t, function = total)"""
    )  # fmt: skip
    await shards.agree("SELECT total(t), t.total FROM t")
    with pytest.raises(asyncexec.UnsupportedError, match="reads the sharded table"):
        await shards.executor.run("SELECT ### t FROM t")


async def test_a_not_null_that_older_rows_need_not_meet(fleet):
    shards, sql = await fleet(NULLABLE), "SELECT k, count(*) FROM t GROUP BY k"
    await shards.agree(sql)
    rule = (
        "NOT NULL k" if shards.oracle.get_server_version().major >= 18 else "CHECK (k IS NOT NULL)"
    )
    await shards.migrate(f"ALTER TABLE t ALTER k DROP NOT NULL; {NULL_KEYS}")
    await shards.migrate(f"ALTER TABLE t ADD {rule} NOT VALID")
    assert (None, 3) in await shards.agree(sql)


async def test_the_check_costs_no_round_trip_and_ignores_upkeep(fleet):
    shards, sql = await fleet(VIEW), "SELECT sum(a) FROM v WHERE k = $1"
    await shards.agree(sql, 4)
    await shards.migrate(
        "ALTER TABLE t ADD note text; CREATE INDEX ON t (a); ANALYZE t; TRUNCATE t"
    )
    leases = sum(pool.leases for pool in shards.executor.stats().pools)
    result = await shards.executor.run(sql, 4)
    assert [scan.round_trips for scan in result.stats.scans] == [1]
    assert sum(pool.leases for pool in shards.executor.stats().pools) == leases + 1


async def test_behind_a_pooler(fleet, cluster, connect):
    shards = await fleet(VIEW)
    with PgBouncer(cluster) as pooler:
        dsns = [pooler.dsn(f"shop{n}") for n in range(3)]
        async with asyncexec.connect(dsns, placements=BY_K, writable=True) as executor:
            for migration in ("SELECT", SWAP):
                await shards.migrate(migration)
                await shards.agree("SELECT sum(a) FROM v", through=executor)
                async with executor.transaction() as tx:
                    await shards.agree("UPDATE t SET a = a + 1 RETURNING *", through=tx)


async def test_the_literal_now_is_read_each_time(fleet):
    shards = await fleet("CREATE TABLE t (k int, due timestamptz, note text)", pool_size=1)
    executor, due = shards.executor, "SELECT count(*) FROM t WHERE due <= 'now'"
    by_hand = Append([ForeignScan(name, due) for name in executor.shards])
    assert await executor.fetchval(due) == await executor.fetchval(by_hand) == 0
    await executor.run("INSERT INTO t VALUES (1, now()), (2, now()), (3, now())")
    assert await executor.fetchval(due) == 3
    assert await executor.fetch(by_hand) == [(1,)] * 3
    assert await executor.fetchval("SELECT count(*) FROM t WHERE tstzrange('(,now]') @> due") == 3
    update = "UPDATE t SET due = 'now', note = concat('now') RETURNING due, note"
    [first], [second] = [set(await executor.fetch(update)) for _ in range(2)]
    assert first[0] < second[0] and first[1] == "now"


@pytest.mark.parametrize("how", ["volatile", "column privileges", "by hand"])
async def test_a_table_that_is_rewritten_while_a_query_waits(fleet, connect, server, how):
    shards = await fleet(
        T + "CREATE TABLE u AS TABLE t; CREATE FUNCTION one() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';"
        "GRANT SELECT (a) ON t, u TO pg_monitor"
    )  # fmt: skip
    query = "SELECT count(*) FROM t WHERE a * one() < (SELECT max(a) + 1 FROM u)"
    options = {"trusted_functions": ["one"], "writable": how == "volatile"}
    if how == "column privileges":
        options["settings"] = {"role": "pg_monitor"}
    executor = await connect(shards.dsns, **options)
    if how == "by hand":
        query = Append([ForeignScan(s, f"SELECT count(*) FROM {t}") for t in "ut" for s in executor.shards])  # fmt: skip
    expected = sorted(await executor.fetch(query))
    # The planner must not be the one that waits, nor the connection be known to have no pooler.
    await server.terminate()
    blocker = await asyncpg.connect(shards.dsns[1], server_settings={"application_name": "test"})
    try:
        async with blocker.transaction():
            await blocker.execute("ALTER TABLE t ALTER b TYPE int8")
            waiting = asyncio.create_task(executor.fetch(query))
            await server.until_waiting(1, "relation")
        assert sorted(await waiting) == expected
    finally:
        await blocker.close()


STATEMENTS = [
    "SELECT * FROM t", "SELECT * FROM t WHERE k = {key}", "SELECT * FROM v", "SELECT sum(a::numeric) FROM v",
    "SELECT k, count(*) FROM t GROUP BY k", "SELECT min(a), max(b) FROM t", "SELECT * FROM t NATURAL JOIN r",
    "SELECT f(k) FROM t ORDER BY 1 LIMIT 3", "SELECT k, b FROM t GROUP BY k", "SELECT count(*) FROM t WHERE k IN (SELECT k FROM r WHERE b IS NULL)",
    "INSERT INTO t VALUES ({key} + 30 * $1, 1.5, 2) RETURNING *", "INSERT INTO t (k) SELECT g + 30 * $1 FROM generate_series(1, 3) g",
    "UPDATE t SET a = b WHERE k % 2 = $1 % 2 RETURNING *", "DELETE FROM t WHERE k = {key} + 30 * ($1 - 2)", "INSERT INTO r VALUES ($1)",
]  # fmt: skip
MIGRATIONS = [
    SWAP, "ALTER TABLE t DROP a CASCADE, ADD a int DEFAULT 4", "ALTER TABLE t ADD c int DEFAULT 9", "ALTER TABLE t DROP c CASCADE",
    "DROP VIEW IF EXISTS v; ALTER TABLE t ALTER a TYPE numeric(6, 1)", "DROP VIEW IF EXISTS v; ALTER TABLE t ALTER b TYPE int8",
    "DROP VIEW IF EXISTS v; CREATE VIEW v AS SELECT k, a FROM t", "DROP VIEW IF EXISTS v; CREATE VIEW v AS SELECT max(b) AS a FROM t",
    "ALTER TABLE t ALTER b SET DEFAULT 7", "ALTER TABLE t ALTER b DROP DEFAULT", "ALTER TABLE r ADD b int DEFAULT 2", "ALTER TABLE r DROP b",
    "ALTER TABLE t DROP CONSTRAINT t_pkey; ALTER TABLE t ALTER k DROP NOT NULL;" + NULL_KEYS,
    "DELETE FROM t WHERE k IS NULL; ALTER TABLE t ADD PRIMARY KEY (k)",
    "DROP ROUTINE f; CREATE AGGREGATE f(int) (sfunc = int4larger, stype = int)",
    "DROP ROUTINE f; CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE sql RETURN -$1",
]  # fmt: skip


@pytest.mark.parametrize("seed", range(int(os.environ.get("ASYNCEXEC_SEEDS", 2))))
@pytest.mark.one_in(2)
async def test_random_migrations_between_repeated_statements(fleet, seed):
    shards = await fleet(
        TWICE + "CREATE VIEW v AS SELECT k, a FROM t; CREATE TABLE r AS SELECT 1 AS k", replicated=["r"]
    )  # fmt: skip
    dice = random.Random(seed)
    statements = [sql.format(key=dice.randint(1, 3)) for sql in dice.sample(STATEMENTS, 8)]
    for step in range(1, 90):
        if dice.random() < 0.25:
            migration = dice.choice(MIGRATIONS)
            try:
                await shards.oracle.execute(migration)
            except asyncpg.PostgresError:
                continue
            for shard in shards.shards:
                await shard.execute(migration)
        sql = dice.choice(statements)
        await shards.agree(sql, *[step] * ("$1" in sql))
    await shards.assert_same_rows()
    copies = [sorted(await shard.fetch("SELECT k FROM r")) for shard in shards.shards]
    assert copies == [sorted(await shards.oracle.fetch("SELECT k FROM r"))] * 3


async def test_a_plan_that_only_some_shards_refuse_writes_once(fleet):
    shards, sql = await fleet(), "UPDATE t SET b = b + 1"
    plan = await shards.executor.plan(sql)
    await shards.shards[2].execute("ALTER TABLE t ADD UNIQUE (k, a) DEFERRABLE")
    try:
        async with shards.executor.transaction() as tx:
            await tx.run(plan)
    except asyncexec.Error as error:
        assert error.sqlstate == "40001"
        await shards.executor.run(plan)
    await shards.oracle.execute(sql)
    await shards.assert_same_rows()


async def test_a_domains_scale_through_the_evaluator_and_migrations(fleet):
    shards = await fleet("""
        CREATE DOMAIN price AS numeric(8, 2); CREATE TABLE t (k int PRIMARY KEY, p price);
        INSERT INTO t SELECT g, g / 7.0 FROM generate_series(1, 9) g WHERE owns(g);""")
    outputs = ["p", "lag(p) OVER (ORDER BY k)", "array_agg(p ORDER BY k)::numeric[]"]
    outputs += ["percentile_disc(0.5) WITHIN GROUP (ORDER BY p)"]
    for change in ("p SET DEFAULT 1", "p TYPE numeric USING p / 7", "p TYPE numeric(9, 4)"):
        await shards.migrate(f"ALTER TABLE t ALTER {change}")
        for output in outputs:
            assert await shards.agree(f"SELECT {output} FROM t")
