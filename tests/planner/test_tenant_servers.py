"""A tenant's rows reach another tenant's server only if the user has named it."""

import pytest
import uvloop

import asyncexec
from asyncexec.testing import Cluster
from tests.support.sql import forcing, without_rules

TENANT = """
CREATE TABLE users (id int PRIMARY KEY, name text COLLATE "en-x-icu");
INSERT INTO users VALUES (1, '{0}-one'), (2, '{0}-two');
CREATE TABLE copies (LIKE users);
CREATE TABLE public.banned AS SELECT 'nobody' AS name;
CREATE FUNCTION everyone() RETURNS SETOF users STABLE LANGUAGE sql AS 'TABLE users';
"""
SECRET = "secret"


@pytest.fixture(scope="module")
def watched():
    """A second server, which logs every statement with its parameters."""
    with Cluster(settings={"log_statement": "all", "max_prepared_transactions": 5}) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=["schemas", "databases"])
def layout(request, cluster, watched):
    """The tenant `ta` is on the watched server, and `tb` and `tc` on another."""
    kind = request.param

    async def create(server, name, word):
        own = f"CREATE SCHEMA {name}; SET search_path = {name};" * (kind == "schemas")
        database = name if kind == "databases" else f"of_{name}"
        dsn = await server.create_database(database, own + TENANT.format(word))
        return {"dsn": dsn, kind: name}

    tenants = [(watched, "ta", "plain"), (cluster, "tb", SECRET), (cluster, "tc", SECRET)]
    return [uvloop.run(create(*tenant)) for tenant in tenants]


@pytest.fixture
def tenants(resources, layout):
    async def opened(**options):
        executor = asyncexec.connect(discover=layout, replicated=["banned"], **options)
        return await resources.enter_async_context(executor)

    return opened


@pytest.fixture
def has_leaked(watched):
    log = watched._workspace.log
    start = len(log())
    return lambda: SECRET in log()[start:]


NEED_A_SERVER = [
    "SELECT name FROM users ORDER BY name",
    "SELECT json_agg(name) FROM users",
    "SELECT name, array_agg(id) OVER (ORDER BY id) FROM users",
    "SELECT ARRAY[name] FROM users INTERSECT SELECT ARRAY[name] FROM users",
    "SELECT initcap(a.name || b.name) FROM ta.users a JOIN tb.users b USING (id)",
    "SELECT (SELECT b.name FROM tb.users b WHERE b.id > a.id LIMIT 1) FROM ta.users a",
]


@pytest.mark.parametrize("isolated", [None, True])
@pytest.mark.one_in(4)
async def test_rows_stay_on_their_server(tenants, has_leaked, isolated):
    executor = await tenants(isolated=isolated, writable=True)
    for sql in NEED_A_SERVER:
        with pytest.raises(asyncexec.UnsupportedError, match="Name an evaluator"):
            await executor.run(sql)
    with pytest.raises(asyncexec.UnsupportedError, match='rows of the tenant "t'):
        await executor.run("DELETE FROM banned WHERE name IN (SELECT name FROM tb.users)")
    answered = {
        "SELECT count(DISTINCT name), avg(id)::int FROM users": [(4, 2)],
        'SELECT name FROM users ORDER BY name COLLATE "C" LIMIT 1': [("plain-one",)],
        "SELECT count(*) FROM ta.users a JOIN tb.users b ON a.name = b.name": [(0,)],
        "SELECT count(*) FROM ta.users WHERE name IN (SELECT name FROM tb.users)": [(0,)],
        "SELECT EXISTS (SELECT name FROM users WHERE id = 2)": [(True,)],
        "SELECT (SELECT count(*) FROM users)": [(6,)],
        "SELECT NOT EXISTS (TABLE copies)": [(True,)],
        "SELECT (SELECT name FROM users WHERE id = 3)": [(None,)],
        "SELECT (SELECT id FROM users ORDER BY id DESC LIMIT 1)": [(2,)],
        "SELECT 2 IN (SELECT id FROM users)": [(True,)],
        "SELECT 2 > ALL (SELECT id FROM users)": [(False,)],
        "SELECT 3 NOT IN (SELECT nullif(id, 1) FROM users)": [(None,)],
        "SELECT 1 WHERE EXISTS (SELECT FROM users)": [(1,)],
        "SELECT length(string_agg(name, '')) FROM users GROUP BY _shard ORDER BY 1": [
            (18,),
            (20,),
            (20,),
        ],
        "SELECT length(string_agg(name, '')) FROM users WHERE _shard <> 'ta'": [(40,)],
        "SELECT (SELECT length(string_agg(name, '')) FROM users WHERE _shard <> 'ta')": [(40,)],
    }
    for sql, expected in answered.items():
        assert await executor.fetch(sql) == expected, sql
    with pytest.raises(asyncexec.Error, match="more than one row"):
        await executor.run("SELECT (SELECT name FROM users WHERE id = 1)")
    assert (await executor.only("tb", "tc").run(NEED_A_SERVER[0])).rowcount == 4
    assert not has_leaked()


async def test_a_functions_rows_stay_too(tenants, has_leaked):
    executor = await tenants(isolated=True)
    assert await executor.fetchval("SELECT count(DISTINCT name) FROM everyone()") == 4
    with pytest.raises(asyncexec.UnsupportedError, match="Name an evaluator"):
        await executor.run("SELECT json_agg(name) FROM everyone()")
    assert not has_leaked()


async def test_a_named_evaluator_is_sent_rows_and_no_other_server(tenants, has_leaked):
    executor = await tenants(isolated=True, evaluator="tc")
    for sql in NEED_A_SERVER:
        assert (await executor.run(sql)).rowcount
    assert not has_leaked()
    await (await tenants(isolated=True, evaluator="ta")).run(NEED_A_SERVER[1])
    assert has_leaked()


async def test_a_write_may_name_where_rows_go(tenants, has_leaked):
    executor = await tenants(isolated=True, writable=True)
    await executor.run("INSERT INTO copies (_shard, id, name) SELECT _shard, id, name FROM users")
    assert not has_leaked()
    assert (await executor.run("INSERT INTO ta.copies SELECT * FROM tb.users")).rowcount == 2
    await executor.each("DELETE FROM copies")


async def test_a_join_sends_each_tenant_only_its_own_keys(tenants, has_leaked):
    executor = without_rules(await tenants(isolated="joins"), *forcing("lookup"))
    sql = """SELECT u.name FROM (SELECT * FROM users ORDER BY id LIMIT 3) page
             JOIN users u ON u.name = page.name AND u.id = page.id"""
    assert "routed by" in await executor.explain(sql)
    names = sorted(name for (name,) in await executor.fetch(sql))
    assert names == ["plain-one", f"{SECRET}-one", f"{SECRET}-one"]
    assert not has_leaked()
