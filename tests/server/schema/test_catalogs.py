"""What psql, JDBC and `information_schema` show of a fleet, beside one server with its tables."""

from urllib.parse import unquote, urlsplit

import asyncpg
import pyarrow as pa
import pytest
import uvloop

import asyncexec
from tests.support.programs import psql, run

COMMON = """
CREATE TYPE mood AS ENUM ('sad', 'fine');
CREATE TABLE users (id serial PRIMARY KEY, name varchar(20) NOT NULL UNIQUE, mood mood);
CREATE TABLE posts (id int PRIMARY KEY, author int REFERENCES users, CHECK (id > 0));
CREATE INDEX ON posts (author) WHERE author > 1;
CREATE VIEW names AS SELECT name FROM users;
CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE RETURN 2 * n;
COMMENT ON TABLE users IS 'all of them';
"""
RARE = """
CREATE TABLE rare (id int PRIMARY KEY, mood mood, n numeric(5, 2) DEFAULT 1.5 CHECK (n > 0));
CREATE INDEX ON rare (n DESC, id);
COMMENT ON COLUMN rare.n IS 'a price';
"""
FILES = {"visits": pa.table({"n": [1], "page": ["a"], "seen": pa.array([0], pa.date32())})}
VISITS = "CREATE TABLE visits (n bigint, page text, seen date);"
OWN = "CREATE SCHEMA asyncexec; CREATE TABLE asyncexec.notes (n int);"
TENANTS = f"""
CREATE SCHEMA t_a; SET search_path = t_a; {COMMON}
CREATE SCHEMA t_b; SET search_path = t_b; {COMMON} {RARE}
INSERT INTO t_a.users VALUES (1, 'a'); INSERT INTO t_b.users VALUES (1, 'b');
CREATE TABLE public.users (unused int); {OWN}
"""
PSQL = [
    *(r"\d \dt \di \dv \df \dn \dT".split()),
    *(rf"\d {name}" for name in ("posts", "names", "rare", "rare_pkey", "visits", "nothing")),
    r"\d+ users",
]
QUERIES = [
    "SELECT table_schema, table_name, table_type FROM information_schema.tables "
    "WHERE table_catalog = current_database() AND table_schema !~ '^(pg_|information)'",
    "SELECT table_name, column_name, data_type, column_default, numeric_scale, is_nullable, "
    "col_description(format('%I.%I', table_schema, table_name)::regclass, ordinal_position) "
    "FROM information_schema.columns WHERE table_schema = current_schema",
    "SELECT table_name, constraint_name, column_name FROM information_schema.key_column_usage "
    "WHERE table_schema = ANY (current_schemas(false))",
    "SELECT tablename, has_table_privilege(schemaname || '.' || tablename, 'SELECT') "
    "FROM pg_tables WHERE schemaname = 'public'",
    "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute "
    "WHERE attrelid IN ('public.users'::regclass, to_regclass('visits')) AND attnum > 0",
    "SELECT pg_catalog.pg_class.relname, c.tableoid::regclass::text FROM pg_catalog.pg_class "
    "JOIN pg_class c USING (oid) WHERE c.relname IN ('users', 'visits')",
    "SELECT to_regtype('mood') IS NULL, to_regclass('nothing'), * FROM current_schema()",
]


@pytest.fixture(scope="module")
def databases(cluster):
    scripts = {
        "one": COMMON + RARE + VISITS,
        "eu": COMMON + OWN,
        "us": "CREATE DOMAIN shift AS int; DROP DOMAIN shift;" + COMMON + RARE,
        "tenants": TENANTS,
    }

    async def create():
        return {n: await cluster.create_database(f"shown_{n}", s) for n, s in scripts.items()}

    return uvloop.run(create())


@pytest.fixture(params=["databases", "schemas"])
async def shown(request, databases, resources):
    """A read-only executor that has the tables of `one`."""
    if request.param == "schemas":
        shards = {"discover": {"dsn": databases["tenants"], "schemas": "t_*"}}
    else:
        shards = {"shards": {name: databases[name] for name in ("eu", "us")}}
    return await resources.enter_async_context(asyncexec.connect(**shards, files=FILES))


async def tables(connection):
    sql = "SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname !~ '^(pg_|inf)'"
    return sorted(name for (name,) in await connection.fetch(sql))


async def test_each_table_is_shown_once(shown, serve, session, databases):
    dsn = (await serve(shown)).dsn
    assert await psql(dsn, *PSQL) == await psql(databases["one"], *PSQL)
    client, oracle = await session(dsn), await session(databases["one"])
    for sql in QUERIES:
        ours, theirs = [[*map(tuple, await c.fetch(sql))] for c in (client, oracle)]
        assert sorted(ours, key=repr) == sorted(theirs, key=repr), sql
    name = urlsplit(dsn).path[1:]
    assert await client.fetchval("SELECT array_agg(datname) FROM pg_database") == [name]
    assert await client.fetchval("SELECT current_database()") == name
    with pytest.raises(asyncpg.UndefinedColumnError) as mistake:
        await client.fetch("SELECT relname, nope FROM pg_class")
    assert mistake.value.position == "17"


async def test_tenants_tables_are_queried_as_they_are_shown(databases, connect, serve, session):
    tenants = await connect({n: {"dsn": databases["tenants"], "schema": n} for n in ("t_a", "t_b")})
    everyone = await session((await serve(tenants)).dsn)
    names = await everyone.fetch('SELECT public.users.name FROM "public".users ORDER BY 1')
    assert [name for (name,) in names] == ["a", "b"]
    lone = await session((await serve(tenants.only("t_a"))).dsn)
    assert await tables(lone) == ["public.users", "t_a.posts", "t_a.users"]
    assert await lone.fetchval("SELECT current_schema()") == "t_a"


async def test_the_home_stays_when_shards_are_left_or_down(
    databases, cluster, connect, serve, session
):
    shards = {"eu": databases["eu"], "us": databases["us"], "down": cluster.dsn("no_such_database")}
    client = await session((await serve(await connect(shards))).dsn)
    oid = "SELECT 'mood'::regtype::oid"
    home = await (await session(databases["eu"])).fetchval(oid)
    assert await tables(client) == ["public.posts", "public.rare", "public.users"]
    for name, shown in (("us", ["posts", "rare", "users"]), ("eu", ["posts", "users"])):
        await client.execute(f"SET asyncexec.shards = '{name}'")
        assert await tables(client) == [f"public.{table}" for table in shown]
        assert await client.fetchval(oid) == home

    homeless = await session((await serve(await connect(dict(reversed(shards.items()))))).dsn)
    with pytest.raises(asyncpg.PostgresError, match="no_such_database"):
        await homeless.fetchval(oid)


async def jdbc(dsn, *login):
    url = urlsplit(dsn)
    return await run(
        *"java -Xshare:auto -XX:TieredStopAtLevel=1 -cp /usr/share/java/postgresql.jar".split(),
        "tests/support/Metadata.java",
        f"jdbc:postgresql://{url.hostname}:{url.port}{url.path}",
        *(login or map(unquote, (url.username, url.password))),
        *("users", "posts", "rare", "visits"),
    )


@pytest.mark.clients
async def test_jdbc_sees_one_server(shown, serve, databases, cluster):
    # The driver refuses the cluster's own password, which is hashed too few times.
    await cluster.execute("DROP ROLE IF EXISTS lister; CREATE USER lister SUPERUSER PASSWORD 'x'")
    assert await jdbc((await serve(shown)).dsn) == await jdbc(databases["one"], "lister", "x")
