"""DDL through the server, beside the same on one PostgreSQL."""

import asyncio

import asyncpg
import pyarrow as pa
import pytest

from asyncexec.testing import PgBouncer
from tests.support.fleet import T
from tests.support.programs import run

FIXED = "CREATE TABLE kinds (id int PRIMARY KEY); INSERT INTO kinds VALUES (1), (2);"
TENANTS = """
CREATE SCHEMA t_a CREATE TABLE users (id int); CREATE SCHEMA t_b CREATE TABLE users (id int);
CREATE TABLE plans (id int); CREATE TYPE mood AS ENUM ('sad');
"""
FILLED = """
CREATE TABLE t (k int PRIMARY KEY, a int, b int); CREATE TABLE kinds (id int PRIMARY KEY)
INSERT INTO t SELECT g, g, 100 FROM generate_series(1, 8) g
"""
IN_TRANSACTIONS = """
DROP TABLE IF EXISTS nothing
DROP TABLE nothing
CREATE TABLE IF NOT EXISTS t ()
CREATE TYPE mood AS ENUM ('sad')
ALTER TYPE mood ADD VALUE 'fine'
BEGIN
CREATE TABLE notes (id serial PRIMARY KEY, body text UNIQUE, mood mood)
INSERT INTO notes (body) VALUES ('a'), ('b')
SAVEPOINT s
ALTER TABLE t ADD c int DEFAULT 3
SELECT sum(c) FROM t
SELECT attname FROM pg_attribute WHERE attrelid = 't'::regclass AND attnum > 0 ORDER BY attnum
INSERT INTO notes (body) VALUES ('a')
SELECT count(*) FROM pg_class
COMMENT ON TABLE t IS 'too late'
ROLLBACK TO s
SELECT * FROM t WHERE k = 1
LOCK t, notes
COMMIT
SELECT body FROM notes ORDER BY 1
SELECT a.body, b.body FROM notes a JOIN notes b ON a.body < b.body FOR UPDATE
LOCK t
CREATE TABLE gone (); SELECT 1 / 0
SELECT to_regclass('gone')
DO $$ BEGIN RAISE NOTICE 'once'; END $$
CREATE INDEX CONCURRENTLY ON t (b)
CREATE TABLE sums AS SELECT sum(a) FROM t
"""
OF_EVERY_KIND = """
ALTER TABLE t ADD CHECK (k <> 5)
INSERT INTO t VALUES (9, 1, 9)
ALTER TABLE t ADD UNIQUE (a)
CREATE UNIQUE INDEX some_a ON t ((a + 1)) WHERE k < 9
CREATE UNIQUE INDEX CONCURRENTLY ON t (a, b)
DROP INDEX CONCURRENTLY some_a
BEGIN; VACUUM t
ROLLBACK
VACUUM ANALYZE t
REINDEX TABLE t
CREATE TABLE totals (parity, total) AS SELECT k % 2, sum(a) FROM t GROUP BY 1
CREATE TABLE IF NOT EXISTS totals AS SELECT 1
SELECT k INTO few FROM t UNION SELECT 0 ORDER BY 1 LIMIT 3
SELECT (SELECT sum(k) FROM few), * FROM totals ORDER BY 2
CREATE MATERIALIZED VIEW odd AS SELECT k FROM t WHERE k % 2 = 1
CREATE TABLE parts (k int) PARTITION BY RANGE (k)
CREATE TABLE part PARTITION OF parts FOR VALUES FROM (0) TO (9)
ALTER TABLE parts DETACH PARTITION part CONCURRENTLY
DO $$ BEGIN UPDATE few SET k = k + 1; COMMIT; END $$
CREATE VIEW highest AS SELECT max(k) FROM t
DELETE FROM t WHERE k = 1
REFRESH MATERIALIZED VIEW odd
SELECT count(*), (TABLE highest) FROM odd
CREATE FUNCTION twice(int) RETURNS int IMMUTABLE RETURN 2 * $1
ALTER FUNCTION twice(int) RENAME TO doubled
DO $$ BEGIN ALTER TABLE few ADD n int; UPDATE few SET n = 1; END $$
SELECT sum(doubled(n)) FROM few
CREATE ROLE ddl_reader; GRANT pg_monitor TO ddl_reader; DROP ROLE ddl_reader
GRANT SELECT ON t, kinds TO PUBLIC
COMMENT ON COLUMN public.t.a IS 'any'
CREATE SCHEMA aside CREATE TABLE log (n int)
INSERT INTO aside.log VALUES (1)
DROP SCHEMA aside CASCADE
TRUNCATE t, kinds RESTART IDENTITY
BEGIN READ ONLY; DROP TABLE few
ROLLBACK
DROP TABLE few, totals
SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1
"""
REFUSED = """
CREATE TEMPORARY TABLE new (n int)
CREATE TABLE pg_temp.new AS SELECT 1
CREATE MATERIALIZED VIEW new AS SELECT count(*) FROM t
ALTER SYSTEM SET work_mem = '1MB'
CREATE DATABASE new
GRANT CONNECT ON DATABASE postgres TO PUBLIC
ALTER TABLE t ADD n serial
ALTER TABLE kinds RENAME TO new
CREATE TABLE new (id int PRIMARY KEY); ALTER TABLE t ADD FOREIGN KEY (a) REFERENCES new NOT VALID
ALTER TABLE kinds ADD FOREIGN KEY (id) REFERENCES t NOT VALID
DO $$ BEGIN INSERT INTO spread VALUES (1); END $$
DO $$ BEGIN IF EXISTS (SELECT FROM t WHERE k = 1) THEN CREATE TABLE new (); END IF; END $$
INSERT INTO spread VALUES (1)
SELECT FROM spread a JOIN spread b ON a.k < b.k FOR UPDATE
TRUNCATE f
DROP TABLE f
""".strip().split("\n")


async def outcomes(connection, statements):
    """Each one's rows, tag or error, with its notices."""
    seen = []
    connection.add_log_listener(lambda _, notice: seen.append(notice.message))
    for sql in statements:
        is_query = sql.startswith("SELECT") and " INTO " not in sql
        try:
            outcome = await (connection.fetch if is_query else connection.execute)(sql)
        except asyncpg.PostgresError as error:
            outcome = f"{error.sqlstate} {error.constraint_name}"
        seen.append(f"{sql}: {outcome}")
    return "\n".join(seen)


@pytest.mark.parametrize(
    "script",
    [IN_TRANSACTIONS, pytest.param(OF_EVERY_KIND, marks=pytest.mark.clients)],
    ids=["in transactions", "of every kind"],
)
async def test_a_migration_has_one_servers_outcome(pair, serve, session, script):
    placements = [{"keys": {"t": "k", "parts": "k"}, "method": "modulo"}]
    shop = await pair(placements=placements, replicated=["kinds"])
    statements = [*filter(None, (FILLED + script).split("\n"))]
    client = await session((await serve(shop.executor)).dsn)
    ours, theirs = [await outcomes(one, statements) for one in (client, shop.oracle)]
    assert ours == theirs
    definitions = """SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' UNION ALL
        SELECT conname FROM pg_constraint WHERE connamespace = 'public'::regnamespace ORDER BY 1"""
    for shard in shop.shards:
        assert await shard.fetch(definitions) == await shop.oracle.fetch(definitions)


@pytest.mark.clients
async def test_what_has_no_such_outcome_is_refused(fleet, serve, session):
    spread = "CREATE TABLE spread AS TABLE t;"
    shop = await fleet(T + FIXED + spread, replicated=["kinds"], files={"f": pa.table({"n": [4]})})
    client = await session((await serve(shop.executor)).dsn)
    assert await outcomes(client, REFUSED) == "\n".join(f"{sql}: 0A000 None" for sql in REFUSED)
    with pytest.raises(asyncpg.UniqueViolationError):
        await client.execute("CREATE UNIQUE INDEX CONCURRENTLY new ON t (b) WHERE k IN (1, 2)")
    with pytest.raises(asyncpg.UniqueViolationError):
        await client.execute("ALTER TABLE spread ADD CONSTRAINT new UNIQUE (b)")
    for shard in shop.shards:
        assert await shard.fetchval("SELECT to_regclass('new')") is None
    with pytest.raises(asyncpg.PostgresError, match="it belongs on"):
        await client.execute("ALTER TABLE t RENAME k TO old; ALTER TABLE t RENAME b TO k")

    # A table that one shard has is changed there, and files can fill a new one.
    await shop.shards[2].execute("CREATE TABLE rare (n int)")
    assert await client.execute("ALTER TABLE rare ADD m int") == "ALTER TABLE"
    assert await client.execute("CREATE TABLE new AS SELECT n + $1 AS n FROM f", 1) == "SELECT 1"
    assert await client.fetchval("SELECT n FROM new") == 5


async def test_another_executor_sees_the_change(fleet, connect, serve, session):
    shop = await fleet()
    other = await connect(shop.dsns)
    client, reader = [await session((await serve(one)).dsn) for one in (shop.executor, other)]
    assert await reader.fetchval("SELECT sum(a) FROM t") == 36
    with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
        await reader.execute("DROP TABLE t")
    with pytest.raises(asyncpg.FeatureNotSupportedError):
        await client.execute("CREATE TEMPORARY TABLE u ()")
    await client.execute("ALTER TABLE t RENAME a TO c; CREATE TABLE u AS SELECT max(c) FROM t")
    assert tuple(await reader.fetchrow("SELECT sum(c), (TABLE u) FROM t")) == (36, 8)


async def test_what_tenants_share_is_changed_once(new_database, connect, serve, session):
    dsn = await new_database(TENANTS)
    tenants = await connect({n: {"dsn": dsn, "schema": n} for n in ("t_a", "t_b")}, writable=True)
    client, database = await session((await serve(tenants)).dsn), await session(dsn)
    await client.execute("""
        CREATE EXTENSION hstore; CREATE SCHEMA aside; CREATE TABLE aside.log (n int);
        ALTER TYPE mood ADD VALUE 'fine'; CREATE INDEX by_plan ON plans (id);
        CREATE TABLE posts (tags hstore); CREATE INDEX by_user ON public.users (id);
        CREATE TABLE IF NOT EXISTS plans (); CREATE VIEW public.cheap AS TABLE plans""")
    await client.execute("VACUUM")
    made = await database.fetch("""SELECT oid::regclass::text FROM pg_class WHERE oid >= 16384
        AND relkind IN ('r', 'i', 'v') AND relname !~ '^pg_' ORDER BY 1""")
    assert " ".join(name for (name,) in made) == (
        "aside.log by_plan cheap plans t_a.by_user t_a.posts t_a.users "
        "t_b.by_user t_b.posts t_b.users"
    )
    assert await database.fetchval("SELECT 'public.hstore'::regtype::text") == "hstore"
    with pytest.raises(asyncpg.FeatureNotSupportedError):
        await client.execute("INSERT INTO users VALUES (1)")


@pytest.mark.clients
async def test_statements_that_want_one_table_queue(fleet, serve, session):
    dsn = (await serve((await fleet()).executor)).dsn

    async def migrate(number):
        client = await session(dsn)
        for step in range(4):
            await client.execute(f"ALTER TABLE t ADD c{number}_{step} int")
            await client.execute("BEGIN; LOCK t; UPDATE t SET b = b + 1; COMMIT")

    await asyncio.gather(*map(migrate, range(3)))
    row = await (await session(dsn)).fetchrow("SELECT * FROM t WHERE k = 1")
    assert (len(row), row["b"]) == (15, 112)


@pytest.mark.clients
async def test_a_dump_of_one_server_is_restored(pair, serve, session, new_database, tmp_path):
    """It empties the search path, and names each table with its schema."""
    source = await new_database(f"""{FIXED}
        CREATE TABLE t (k serial PRIMARY KEY, a text UNIQUE, b int REFERENCES kinds);
        INSERT INTO t (a, b) SELECT g, 1 FROM generate_series(1, 8) g""")
    await run("pg_dump", "-f", dump := tmp_path / "dump.sql", source)
    shop = await pair(replicated=["kinds"])
    dsn = (await serve(shop.executor)).dsn
    await run("psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", dump, dsn)
    counts = "SELECT count(*), (SELECT count(*) FROM public.kinds) FROM public.t"
    assert [tuple(await shard.fetchrow(counts)) for shard in shop.shards] == [(4, 2), (4, 2)]
    client = await session(dsn)
    await client.execute("SET search_path = ''")
    assert tuple(await client.fetchrow(counts)) == (8, 2)
    assert await client.fetchval("INSERT INTO public.t DEFAULT VALUES RETURNING k") > 8
    with pytest.raises(asyncpg.UniqueViolationError):
        await client.execute("INSERT INTO public.t VALUES (100, '1')")


@pytest.mark.clients
async def test_a_clients_time_zone_does_not_keep_maintenance_from_a_pooler(
    pair, cluster, connect, serve, session
):
    shop = await pair()
    with PgBouncer(cluster) as pooler:
        executor = await connect([pooler.dsn("shop0"), pooler.dsn("shop1")], writable=True)
        client = await session((await serve(executor)).dsn)
        await client.execute("CREATE TABLE t (at timestamptz); SET TimeZone = 'Asia/Tokyo'")
        assert await client.execute("VACUUM t") == "VACUUM"
        await client.execute("CREATE INDEX CONCURRENTLY by_time ON t (at)")
        with pytest.raises(asyncpg.FeatureNotSupportedError):
            await client.execute("CREATE INDEX CONCURRENTLY ON t (at) WHERE at > '2030-01-01'")
        await executor.close()
    assert all(
        [await shard.fetchval("SELECT to_regclass('by_time')::oid") for shard in shop.shards]
    )
