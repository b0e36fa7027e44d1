"""A tenant's statement finds that tenant's objects, and `isolated=True` runs it where it should."""

import pytest
import uvloop

import asyncexec
from asyncexec.planner.bind.search_path import uses_the_path

OWN = """
CREATE SEQUENCE no START {n}00;
CREATE TABLE members AS SELECT {n} AS id;
CREATE TEXT SEARCH CONFIGURATION words (COPY = {language});
CREATE DOMAIN code AS varchar({n});
CREATE FUNCTION tag(int) RETURNS text IMMUTABLE LANGUAGE sql AS $$SELECT '{name}' || $1$$;
"""
TENANT = """
CREATE SCHEMA {name}; SET search_path = {name}, public;
CREATE TABLE users (id int PRIMARY KEY, name text);
INSERT INTO users VALUES (1, '{name}1'), (2, '{name}2');
CREATE TABLE bills (user_id int, amount int);
INSERT INTO bills VALUES (1, {n}), (2, 10 * {n});
CREATE VIEW whose AS SELECT current_schema()::text AS name;
CREATE VIEW wrapped AS TABLE whose;
CREATE FUNCTION everyone() RETURNS SETOF users STABLE LANGUAGE sql AS 'TABLE users';
CREATE FUNCTION billed() RETURNS int8 STABLE LANGUAGE sql AS 'SELECT sum(amount) FROM bills';
CREATE TABLE notes AS SELECT generate_series(1, 9) AS member;
ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON notes USING (member = member());
GRANT USAGE ON SCHEMA {name} TO PUBLIC; GRANT SELECT ON ALL TABLES IN SCHEMA {name} TO PUBLIC;
"""
SHARED = """
CREATE TABLE rates AS SELECT generate_series(1, 2) AS rate;
CREATE SEQUENCE tickets;
GRANT SELECT ON members TO PUBLIC;
CREATE FUNCTION member() RETURNS int STABLE LANGUAGE sql AS 'SELECT id FROM members';
CREATE FUNCTION label(int) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT tag($1)';
CREATE FUNCTION staff() RETURNS SETOF int STABLE LANGUAGE sql AS 'SELECT id FROM members';
CREATE ROLE tenant_reader;
"""


@pytest.fixture(scope="module")
def dsn(cluster):
    script = OWN.format(name="public", n=9, language="french") + SHARED
    for n, (name, language) in enumerate({"a": "simple", "b": "english"}.items(), 1):
        script += (TENANT + OWN).format(name=name, n=n, language=language)
    script += "GRANT SELECT ON a.members, b.members TO PUBLIC; CREATE SCHEMA empty"
    return uvloop.run(cluster.create_database("tenant_names", script))


@pytest.fixture
def tenants(connect, dsn):
    async def opened(names=("a", "b"), **options):
        return await connect({name: {"dsn": dsn, "schema": name} for name in names}, **options)

    return opened


BY_THE_PATH = [
    "current_schema()",
    "current_schema",
    "current_schemas(false)::text",
    "current_setting('search_path')",
    "nextval('no') / 100",
    "nextval('n' || 'o') / 100",
    "to_regclass('no')::oid",
    "'no'::regclass::oid",
    "regclass('no')::oid",
    "lower('NO')::regclass::oid",
    "'tag'::regproc::oid",
    "'tag(int)'::regprocedure::oid",
    "'code'::regtype::oid",
    "to_regtype('code')::oid",
    "'words'::regconfig::oid",
    "to_tsvector('words', 'running dogs')::text",
    "plainto_tsquery('words', 'running dogs')::text",
    "pg_relation_filenode('members')",
    "code('abcdef')::text",
    "'abcdef'::code::text",
    "tag(1)",
    "label(1)",
    "CASE WHEN id > 0 THEN tag(1) ELSE tag(1 / (id - id)) END",
]


@pytest.mark.parametrize("isolated", [None, True])
@pytest.mark.one_in(2)
async def test_names_are_the_tenants_own(tenants, session, dsn, isolated):
    executor, direct = await tenants(isolated=isolated, writable=True), await session(dsn)
    for value in BY_THE_PATH:
        expected = []
        for name in "ab":
            await direct.execute(f"SET search_path = {name}, public")
            sql = f"SELECT {value} FROM (SELECT 1 AS id) t"
            own = await direct.fetchval(sql)
            assert await executor.only(name).fetchval(sql) == own, value
            assert await executor.fetchval(f"SELECT {value} FROM {name}.members") == own, value
            expected.append((name, own))
        queries = [
            f"SELECT _shard, {value} FROM members ORDER BY 1",
            f"SELECT min(_shard), {value} FROM members GROUP BY 2 ORDER BY 1",
        ]
        if "'::code" not in value and "code(" not in value:
            queries.append(
                f"SELECT _shard, {value} FROM members ORDER BY rank() OVER (ORDER BY id)"
            )
            queries.append(f"SELECT _shard, (array_agg({value}))[1] FROM members GROUP BY 1, id")
        for sql in queries:
            assert sorted(await executor.fetch(sql)) == expected, sql


async def test_a_name_may_be_a_parameter(tenants):
    executor = await tenants(writable=True)
    assert await executor.only("b").fetchval("SELECT nextval($1) / 100", "no") == 2
    sql = "SELECT nextval($1) / 100, to_tsvector($2, 'dogs')::text FROM members ORDER BY 1"
    assert await executor.fetch(sql, "no", "words") == [(1, "'dogs':1"), (2, "'dog':1")]


async def test_views_and_policies_find_the_tenants_names(tenants):
    executor = await tenants(isolated=True, settings={"role": "tenant_reader"})
    assert await executor.fetch("SELECT * FROM wrapped ORDER BY 1") == [("a",), ("b",)]
    assert await executor.fetch("SELECT _shard, * FROM notes ORDER BY 1") == [("a", 1), ("b", 2)]


async def test_schemas_are_still_fused_where_no_name_is_their_own(tenants):
    executor = await tenants()
    sql = (
        "SELECT upper(name), to_tsvector('english', name), regexp_replace(name, 'a', '') FROM users"
    )
    assert len((await executor.run(sql)).stats.scans) == 1


async def test_what_is_in_no_tenant_takes_no_tenants_names(tenants):
    executor = await tenants(isolated=True, writable=True)
    assert await executor.fetch("SELECT current_schema(), nextval('no') / 100") == [("public", 9)]
    assert await executor.fetchval("SELECT nextval('tickets') > 0, count(*) FROM users")
    assert await executor.fetchval("SELECT nextval('public.no') / 100, count(*) FROM users") == 9
    for sql in [
        "SELECT nextval('no'), count(*) FROM users",
        "SELECT current_schema(), count(*) FROM users",
        "SELECT billed(), count(*) FROM users",
        "SELECT billed()",
        "SELECT billed() FROM rates",
        "SELECT a.billed(), b.billed()",
        "INSERT INTO rates VALUES (nextval('no'))",
        "INSERT INTO bills (_shard, amount) VALUES ('a', nextval('no')), ('b', nextval('no'))",
    ]:
        with pytest.raises(asyncexec.UnsupportedError, match="in each tenant"):
            await executor.run(sql)


async def test_a_function_runs_in_the_tenant_whose_schema_names_it(tenants):
    executor = await tenants(trusted_functions=["billed"])
    assert await executor.fetchval("SELECT b.billed()") == 22
    assert await executor.fetchval("SELECT b.billed() FROM rates") == 22


async def test_every_built_in_function_of_an_objects_name_is_known(session, dsn):
    rows = await (await session(dsn)).fetch(
        """SELECT DISTINCT proname FROM pg_proc, pg_type t
           WHERE pronamespace = 'pg_catalog'::regnamespace AND typname ~ '^reg(?!role|namespace)'
             AND t.oid = ANY (proargtypes::oid[] || prorettype)"""
    )
    assert [name for (name,) in rows if not uses_the_path(name)] == []


ISOLATED = {
    # Rows that come from a function.
    "SELECT count(*) FROM everyone()": [(4,)],
    "SELECT name FROM everyone() ORDER BY 1 DESC LIMIT 3": [("b2",), ("b1",), ("a2",)],
    "SELECT * FROM everyone() ORDER BY name DESC LIMIT 1": [(2, "b2")],
    "SELECT DISTINCT * FROM staff() ORDER BY 1": [(1,), (2,)],
    "SELECT string_agg(name, '' ORDER BY name) FROM everyone()": [("a1a2b1b2",)],
    "SELECT * FROM billed() ORDER BY 1": [(11,), (22,)],
    "SELECT staff() ORDER BY 1": [(1,), (2,)],
    "SELECT count(*) FROM everyone() e JOIN rates ON rate = e.id": [(4,)],
    "WITH e AS (SELECT * FROM everyone()) SELECT count(*) FROM e": [(4,)],
    "SELECT count(*) FROM everyone() UNION ALL SELECT 5 ORDER BY 1": [(4,), (5,)],
    "SELECT id FROM everyone() UNION SELECT 5 ORDER BY 1": [(1,), (2,), (5,)],
    "SELECT min(name) FROM b.everyone()": [("b1",)],
    "SELECT b.billed()": [(22,)],
    "SELECT a.billed() UNION ALL SELECT b.billed() ORDER BY 1": [(11,), (22,)],
    "SELECT id, count(*) FROM everyone() GROUP BY id ORDER BY id": [(1, 2), (2, 2)],
    "SELECT left(name, 1) AS t, count(*) FROM everyone() GROUP BY t ORDER BY t": [
        ("a", 2),
        ("b", 2),
    ],
    "SELECT name FROM a.everyone() UNION ALL SELECT name FROM b.everyone() ORDER BY 1 OFFSET 2": [
        ("b1",),
        ("b2",),
    ],
    "SELECT max(y.name) FROM a.users x JOIN b.everyone() y ON x.id = y.id": [("b2",)],
    "SELECT (SELECT a.billed()) + (SELECT b.billed())": [(33,)],
    "SELECT (SELECT count(*) FROM everyone())": [(4,)],
    # An outermost query that is in no tenant.
    "SELECT EXISTS (SELECT FROM users WHERE name = 'b1')": [(True,)],
    "SELECT NOT EXISTS (SELECT FROM users WHERE name = 'c1')": [(True,)],
    "SELECT (SELECT count(*) FROM users)": [(4,)],
    "SELECT (SELECT count(*) FROM users WHERE _shard = 'a'), (SELECT sum(amount) FROM bills)": [
        (2, 33)
    ],
    "SELECT (SELECT sum(amount) FROM users JOIN bills ON id = user_id)": [(33,)],
    "SELECT (SELECT count(*) FROM bills WHERE amount > (SELECT min(amount) FROM bills))": [(2,)],
    "SELECT (SELECT name FROM users ORDER BY 1 DESC LIMIT 1)": [("b2",)],
    "SELECT 'b1' IN (SELECT name FROM users), 15 > ALL (SELECT amount FROM bills)": [(True, False)],
    "SELECT ARRAY(SELECT DISTINCT id FROM users ORDER BY 1)": [([1, 2],)],
    "SELECT ARRAY(SELECT id FROM users UNION SELECT amount FROM bills ORDER BY 1)": [
        ([1, 2, 10, 20],)
    ],
    "SELECT 1 WHERE EXISTS (SELECT FROM users)": [(1,)],
    "VALUES ((SELECT count(*) FROM users))": [(4,)],
    "SELECT * FROM (SELECT (SELECT count(*) FROM users)) t": [(4,)],
    "SELECT count(*) FROM generate_series(1, (SELECT count(*) FROM users))": [(4,)],
    "SELECT (SELECT count(*) FROM users) UNION ALL SELECT 5 ORDER BY 1": [(4,), (5,)],
    "WITH n AS (SELECT (SELECT count(*) FROM users)) TABLE n": [(4,)],
    "WITH m AS (SELECT max(amount) FROM bills) SELECT (SELECT sum(max) FROM m)": [(30,)],
    "SELECT rate FROM rates WHERE rate IN (SELECT id FROM users) ORDER BY 1": [(1,), (2,)],
    "SELECT (SELECT sum(amount) FROM bills WHERE user_id = rate) FROM rates ORDER BY rate": [
        (3,),
        (30,),
    ],
    "SELECT (SELECT sum(amount) FROM users JOIN bills ON id = user_id WHERE id = g) "
    "FROM generate_series(1, 3) g ORDER BY g": [(3,), (30,), (None,)],
    "SELECT (SELECT count(*) FROM a.users) + (SELECT count(*) FROM users)": [(6,)],
    "WITH m AS (SELECT * FROM members WHERE _shard = 'a') "
    "SELECT (SELECT count(*) FROM users LEFT JOIN m USING (id))": [(4,)],
    "SELECT (SELECT count(*) FROM users JOIN bills ON user_id = id AND id = rate) FROM rates": [
        (2,),
        (2,),
    ],
    "WITH c AS (TABLE users) SELECT (SELECT count(*) FROM c WHERE id = rate) FROM rates": [
        (2,),
        (2,),
    ],
    "SELECT (SELECT count(*) FROM users) + rate FROM rates "
    "GROUP BY (SELECT count(*) FROM users) + rate ORDER BY 1": [(5,), (6,)],
    "SELECT id FROM users ORDER BY 1 OFFSET (SELECT count(*) + 1 FROM members, rates WHERE rate = 1)": [
        (2,)
    ],
    # These are in each tenant.
    "SELECT (SELECT count(*) FROM users) FROM a.members": [(2,)],
    "SELECT * FROM (SELECT count(*) FROM users) t": [(2,), (2,)],
    "SELECT (SELECT count(*) FROM users) FROM members": [(2,), (2,)],
    "SELECT _shard, billed(), count(*) FROM users GROUP BY 1 ORDER BY 1": [
        ("a", 11, 2),
        ("b", 22, 2),
    ],
}


async def test_isolated_runs_a_query_once_unless_its_rows_are_the_tenants(tenants):
    executor = await tenants(isolated=True)
    for sql, expected in ISOLATED.items():
        assert await executor.fetch(sql) == expected, sql
    assert await executor.only("b").fetchval("SELECT (SELECT count(*) FROM everyone())") == 2
    with pytest.raises(asyncexec.Error, match="more than one row"):
        await executor.run("SELECT (SELECT id FROM members)")
    with_empty = await tenants(("empty", "a", "b"), isolated=True)
    assert await with_empty.fetchval("SELECT count(*) FROM everyone()") == 4


async def test_an_isolated_write_reads_as_a_query_does(tenants):
    executor = await tenants(isolated=True, writable=True)
    sql = "UPDATE rates SET rate = rate FROM everyone() e WHERE e.name = 'b2' AND e.id = rate"
    assert (await executor.run(sql)).rowcount == 1
    with pytest.raises(asyncexec.UnsupportedError, match="cannot join their tables"):
        await executor.run("DELETE FROM rates USING users JOIN bills ON user_id = id")
    assert (await executor.run("INSERT INTO b.notes SELECT -1 FROM everyone()")).rowcount == 4


async def test_no_hint_advises_immutable(tenants):
    with pytest.raises(asyncexec.UnsupportedError, match="trusted_functions") as refused:
        await (await tenants()).run("SELECT member() FROM users")
    assert "immutable" not in str(refused.value).lower()


@pytest.mark.parametrize(
    "body",
    [
        "LANGUAGE sql AS $$SELECT current_setting('app.tenant')::int$$",
        "LANGUAGE plpgsql AS 'BEGIN RETURN setting(); END'",
        "RETURN setting()",
    ],
)
async def test_a_function_that_is_falsely_immutable_leaks_nothing(connect, new_database, dsn, body):
    own = await new_database(
        f"""CREATE FUNCTION setting() RETURNS int STABLE RETURN current_setting('app.tenant')::int;
            CREATE FUNCTION current_tenant() RETURNS int IMMUTABLE {body};
            CREATE TABLE t AS SELECT generate_series(1, 3) AS tenant; GRANT SELECT ON t TO PUBLIC;
            ALTER TABLE t ENABLE ROW LEVEL SECURITY;
            CREATE POLICY own ON t USING (tenant = current_tenant())"""
    )
    executor = await connect([own], settings={"role": "tenant_reader"}, writable=True, pool_size=1)
    for tenant in (1, 2, 3):
        async with executor.transaction() as transaction:
            await transaction.run("SELECT set_config('app.tenant', $1, true)", str(tenant))
            assert await transaction.fetch("SELECT tenant FROM t") == [(tenant,)]


async def test_only_is_no_privilege_and_a_role_is(tenants, connect, session, dsn):
    other = "TABLE b.users"
    assert (await (await tenants()).only("a").each(other)).rowcount == 2
    await (await session(dsn)).execute(
        """CREATE ROLE tenant_c LOGIN PASSWORD 'secret';
           CREATE SCHEMA c AUTHORIZATION tenant_c CREATE TABLE users (id int);
           CREATE SCHEMA d CREATE TABLE users (id int)"""
    )
    as_c = f"postgresql://tenant_c:secret@{dsn.partition('@')[2]}"
    executor = await connect({"c": {"dsn": as_c, "schema": "c"}, "d": {"dsn": dsn, "schema": "d"}})
    assert await executor.fetchval("SELECT count(*) FROM users") == 0
    for run in (executor.only("c").each, executor.only("c").run):
        with pytest.raises(asyncexec.Error) as refused:
            await run("TABLE d.users")
        assert refused.value.sqlstate in ("42501", "42P01")
