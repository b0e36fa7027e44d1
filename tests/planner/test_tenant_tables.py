"""Which table a tenant's statement reaches, as tenants and their tables come and go."""

import asyncio

import pytest

import asyncexec
import asyncexec.testing
from asyncexec.nodes import ForeignScan

TENANT = "CREATE SCHEMA {0}; CREATE TABLE {0}.users (id int); INSERT INTO {0}.users VALUES (1);"
PUBLIC = """CREATE TABLE users (id int); INSERT INTO users VALUES (100);
            CREATE TABLE rates (rate int); INSERT INTO rates VALUES (2);"""
COUNT = "SELECT count(*) FROM users"


def schemas(dsn, *names):
    return {name: {"dsn": dsn, "schema": name} for name in names}


@pytest.mark.parametrize("loss", ["DROP SCHEMA t_a CASCADE", "DROP TABLE t_a.users"])
async def test_a_tenant_never_gets_publics_table_in_place_of_its_own(connect, new_database, session, loss):  # fmt: skip
    dsn = await new_database(PUBLIC + TENANT.format("t_a") + TENANT.format("t_b"))
    executor, admin = await connect(schemas(dsn, "t_a", "t_b"), writable=True), await session(dsn)
    statements = ("INSERT INTO users VALUES (2)", "TABLE users", "DELETE FROM users WHERE id > 1")
    for sql in statements:
        await executor.only("t_a").run(sql)
    await admin.execute(loss)
    for sql in statements:
        with pytest.raises(asyncexec.PlanError, match=r"does not see public\.users"):
            await executor.only("t_a").run(sql)
    assert await executor.fetch("SELECT _shard, id FROM users") == [("t_b", 1)]
    assert await executor.only("t_b").fetchval("TABLE rates") == 2
    assert await admin.fetchval("SELECT array_agg(id) FROM public.users") == [100]


async def test_nor_when_only_tenants_of_other_databases_have_their_own(connect, new_database):
    new, old = await new_database(PUBLIC + "CREATE SCHEMA t_a"), await new_database(TENANT.format("t_b"))  # fmt: skip
    executor = await connect(schemas(new, "t_a") | schemas(old, "t_b"), writable=True)
    with pytest.raises(asyncexec.PlanError, match="does not exist"):
        await executor.only("t_a").run("INSERT INTO users VALUES (2)")


async def test_a_shared_table_is_read_once_until_a_tenant_hides_it(connect, new_database, session):
    dsn = await new_database(PUBLIC + TENANT.format("t_a") + TENANT.format("t_b"))
    executor = await connect(schemas(dsn, "t_a") | schemas(f"{dsn}?application_name=b", "t_b"))
    assert await executor.fetch("TABLE rates") == [(2,)]
    assert await executor.only("t_a").fetch("TABLE rates") == [(2,)]
    await (await session(dsn)).execute("CREATE TABLE t_a.rates AS SELECT 3 AS rate")
    assert await executor.only("t_a").fetch("TABLE rates") == [(3,)]


async def test_a_sequence_that_a_tenant_gains_hides_publics(connect, new_database, session):
    dsn = await new_database("CREATE SEQUENCE no START 900; CREATE SCHEMA t_a; CREATE SCHEMA t_b")
    tenant = (await connect(schemas(dsn, "t_a", "t_b"), writable=True)).only("t_a")
    assert [await tenant.fetchval("SELECT nextval('no')") for _ in range(2)] == [900, 901]
    await (await session(dsn)).execute("CREATE SEQUENCE t_a.no")
    assert await tenant.fetchval("SELECT nextval('no')") == 1


@pytest.mark.parametrize("first", [0, 1])
async def test_a_new_schema_is_in_the_next_answer(connect, new_database, session, resources, first):
    dsn = await new_database(PUBLIC + TENANT.format("t_0") * first)
    executor = await connect({"main": dsn}, discover={"dsn": dsn, "schemas": "t_[0-9]"})
    admin = await session(dsn)
    for count in range(first, 4):
        assert await executor.fetchval(COUNT) == 1 + count
        async with executor.stream("TABLE users") as batches:
            assert sum([batch.num_rows async for batch in batches]) == 1 + count
        await admin.execute(TENANT.format(f"t_{count + 1}"))


async def test_a_new_database_is_in_the_next_answer(resources, cluster):
    script = "CREATE TABLE users AS SELECT 1 AS id"
    await cluster.create_database("arriving1", script)
    search = {"dsn": cluster.dsn(), "databases": "arriving*"}
    executor = await resources.enter_async_context(asyncexec.connect(discover=search))
    assert await executor.fetchval(COUNT) == 1
    await cluster.create_database("arriving2", script)
    assert await executor.fetchval(COUNT) == 2


@pytest.mark.slow
async def test_more_tables_and_indexes_than_the_server_can_lock(server):
    settings = {"max_locks_per_transaction": 10, "max_connections": 20, "autovacuum": "off"}
    names = [f"t{n}" for n in range(300)]
    with asyncexec.testing.Cluster(settings=settings) as small:
        dsn = await small.create_database("many")
        columns = ", ".join(f"{name} int UNIQUE" for name in "abcdef")
        for start in range(0, len(names), 20):
            script = "CREATE SCHEMA {0}; CREATE TABLE {0}.t ({1}); INSERT INTO {0}.t VALUES (1);"
            await small.execute("".join(script.format(n, columns) for n in names[start : start + 20]), "many")  # fmt: skip
        async with asyncexec.connect(schemas(dsn, *names), writable=True) as executor:
            sql = "SELECT count(*) FROM t WHERE a = 1"
            assert await asyncio.gather(*(executor.fetchval(sql) for _ in range(3))) == [300] * 3
            async with executor.transaction() as tx:
                assert await tx.fetchval(sql) == 300
        async with asyncexec.connect(schemas(dsn, *names)) as executor:
            assert (await executor.each("SELECT a FROM t")).rowcount == 300


async def test_nor_in_a_trigger_a_function_or_a_hand_written_query(connect, new_database, session):
    code = """
        CREATE TABLE {0}.notes (id int); CREATE SEQUENCE {0}.no;
        CREATE FUNCTION {0}.note() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO users VALUES (new.id); RETURN NULL; END';
        CREATE TRIGGER noted AFTER INSERT ON {0}.notes FOR EACH ROW EXECUTE FUNCTION {0}.note();
        CREATE FUNCTION {0}.total() RETURNS int8 STABLE LANGUAGE sql AS 'SELECT sum(id) FROM users';
        CREATE VIEW {0}.totals AS SELECT {0}.total();"""
    dsn = await new_database(
        PUBLIC + "CREATE SEQUENCE no;" + "".join((TENANT + code).format(t) for t in ("t_a", "t_b"))
    )
    executor, admin = await connect(schemas(dsn, "t_a", "t_b"), writable=True), await session(dsn)
    queries = (
        "INSERT INTO notes VALUES (2)",
        "SELECT total()",
        "TABLE totals",
        "SELECT nextval('no')",
        "SELECT pg_relation_size('users')",
        ForeignScan("t_a", "TABLE users"),
    )
    for query in queries:
        await executor.only("t_a").run(query)
    await admin.execute("DROP TABLE t_a.users; DROP SEQUENCE t_a.no")
    for query in queries:
        with pytest.raises(asyncexec.Error, match="must not use public's instead"):
            await executor.only("t_a").run(query)
    assert await executor.fetchval(ForeignScan("t_a", "TABLE rates")) == 2
    assert await admin.fetchval("SELECT array_agg(id) FROM public.users") == [100]
