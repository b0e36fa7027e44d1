"""Schemas and databases as tenants, and catalogs that change."""

import pytest

import asyncexec
from tests.support.servers import first_column

TENANT = """
CREATE SCHEMA {name}; SET search_path = {name};
CREATE TYPE plan AS ENUM ('free', 'basic');
CREATE TABLE users (id int PRIMARY KEY, plan plan);
CREATE TABLE bills (user_id int, amount int);
CREATE VIEW top AS SELECT max(amount) AS amount FROM bills;
CREATE FUNCTION billed() RETURNS int8 LANGUAGE sql AS 'SELECT sum(amount) FROM bills';
INSERT INTO users VALUES (1, 'free'), (2, 'basic');
INSERT INTO bills VALUES (1, {amount}), (2, 10 * {amount});
"""
JOIN = "SELECT plan, sum(amount) FROM users JOIN bills ON user_id = id {} GROUP BY 1 ORDER BY 1"


@pytest.fixture
async def dsn(new_database):
    tenants = "".join(TENANT.format(name=f"t{n}", amount=n) for n in (1, 2, 3))
    return await new_database("CREATE TABLE rates AS SELECT 2 AS rate;" + tenants)


@pytest.fixture
def tenants(connect, dsn):
    async def opened(**options):
        return await connect(
            {"t1": {"dsn": dsn, "schema": "t1"}},
            discover={"dsn": dsn, "schemas": "t*", "exclude": "t1"},
            **options,
        )

    return opened


async def test_mixing_tenants_is_never_an_accident(tenants):
    undecided, isolated, mixed = [await tenants(isolated=x) for x in (None, True, False)]
    with pytest.raises(asyncexec.PlanError, match="isolated=True"):
        await undecided.run(JOIN.format(""))
    own = [("free", 6), ("basic", 60)]
    assert await undecided.fetch(JOIN.format("AND users._shard = bills._shard")) == own
    assert await isolated.fetch(JOIN.format("")) == own
    assert await mixed.fetch(JOIN.format("")) == [("free", 18), ("basic", 180)]
    assert await mixed.fetch("SELECT * FROM top") == [(30,)]


@pytest.mark.parametrize(
    "step",
    [
        "SELECT amount FROM bills JOIN w ON n = user_id",
        "(WITH x AS (TABLE w) SELECT amount FROM bills JOIN x ON n = user_id)",
    ],
)
async def test_a_recursion_does_not_mix_tenants_by_accident(tenants, step):
    sql = f"WITH RECURSIVE w(n) AS (SELECT id FROM users UNION {step}) TABLE w"
    with pytest.raises(asyncexec.PlanError, match="different tenants"):
        await (await tenants()).run(sql)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT amount FROM top ORDER BY 1 DESC LIMIT 2", [30, 20]),
        (
            "SELECT amount FROM bills WHERE amount > (SELECT avg(amount) FROM bills) ORDER BY 1",
            [10, 20, 30],
        ),
        ("SELECT count(*) FROM (SELECT * FROM bills LIMIT 1) t", [3]),
        ("SELECT array_agg(billed() ORDER BY amount) FROM top", [[11, 22, 33]]),
        ("SELECT sum(amount * rate) FROM bills, rates WHERE bills._shard <> 't1'", [110]),
        ("SELECT count(*) FROM rates", [1]),
        (
            "WITH m AS (SELECT min(amount) FROM bills) SELECT sum(min) FROM m "
            "UNION SELECT count(*) FROM m ORDER BY 1",
            [3, 6],
        ),
        ("SELECT rank() OVER (ORDER BY amount) FROM top ORDER BY 1", [1, 2, 3]),
        (
            "SELECT DISTINCT plan FROM users WHERE plan >= 'free'::plan ORDER BY 1",
            ["free", "basic"],
        ),
    ],
)
async def test_isolated(tenants, sql, expected):
    assert first_column(await (await tenants(isolated=True)).run(sql)) == expected


async def test_a_function_that_may_read_a_table(tenants):
    sql = "SELECT billed() FROM users WHERE id = 1"
    executor = await tenants()
    with pytest.raises(asyncexec.UnsupportedError, match="trusted_functions"):
        await executor.run(sql)
    assert await executor.only("t2").fetchval(sql) == 22
    assert (await (await tenants(trusted_functions=["billed"])).run(sql)).rowcount == 3


async def test_a_function_that_is_newer_than_the_catalog(tenants, session, dsn):
    executor, admin = await tenants(), await session(dsn)
    await executor.run("SELECT FROM bills")
    await admin.execute("CREATE AGGREGATE total(int) (sfunc = int4pl, stype = int)")
    assert await executor.fetch("SELECT total(amount) FROM bills") == [(66,)]


async def test_privileges_and_row_security_are_the_shards(connect, session, dsn, cluster):
    admin = await session(dsn)
    await admin.execute(
        """CREATE ROLE reader LOGIN PASSWORD 'secret'; GRANT USAGE ON SCHEMA t1, t2 TO reader;
           GRANT SELECT ON t1.top, t2.top, t1.users, t2.users TO reader;
           ALTER TABLE t2.users ENABLE ROW LEVEL SECURITY"""
    )
    as_reader = f"postgresql://reader:secret@{dsn.partition('@')[2]}"
    executor = await connect({name: {"dsn": as_reader, "schema": name} for name in ("t1", "t2")})
    assert await executor.fetchval("SELECT array_agg(_shard) FROM users") == ["t1", "t1"]
    assert await executor.fetchval("SELECT amount FROM t2.top") == 20
    assert await executor.fetchval("SELECT amount FROM top") == 20


async def test_tenants_come_and_go(tenants, session, dsn):
    executor, admin = await tenants(), await session(dsn)
    count = "SELECT count(*) FROM users"
    result = await executor.run(count)
    assert (result.rows(), len(result.stats.scans)) == ([(6,)], 1)
    for name, sql in [
        ("t4", "SELECT count(*) FROM t4.users"),
        ("t5", count + " WHERE _shard = 't5'"),
    ]:
        await admin.execute(TENANT.format(name=name, amount=1))
        assert await executor.fetchval(sql) == 2
    await admin.execute("DROP SCHEMA t2 CASCADE")
    assert await executor.fetchval(count) == 8
    await admin.execute(TENANT.format(name="t6", amount=1))
    await executor.refresh()
    assert executor.shards == ["t1", "t3", "t4", "t5", "t6"]


async def test_databases_are_discovered(connect, cluster, dsns):
    executor = await connect(
        {"all": cluster.dsn("oracle")}, discover={"dsn": cluster.dsn(), "databases": "shard?"}
    )
    assert executor.shards == ["all", "shard0", "shard1", "shard2"]
    assert await executor.fetchval("SELECT count(*) FROM customers") == 600
    with pytest.raises(asyncexec.ConfigurationError, match='two shards are named "shard0"'):
        await connect({"shard0": dsns[0]}, discover={"dsn": cluster.dsn(), "databases": "shard?"})


async def test_a_rolling_migration(tenants, session, dsn):
    executor, admin = await tenants(isolated=False), await session(dsn)
    star, total = "SELECT * FROM bills", "SELECT sum(amount) FROM bills"
    assert (await executor.run(star)).columns == ["user_id", "amount"]
    for name in ("t1", "t2"):
        await admin.execute(f"ALTER TABLE {name}.bills ADD note text")
        assert await executor.fetchval(total) == 66
        with pytest.raises(
            asyncexec.PlanError, match=r'"note" of table "bills".*t1.*missing on.*t3'
        ):
            await executor.run(star)
    await admin.execute("ALTER TABLE t3.bills ADD note text")
    assert (await executor.run(star)).columns == ["user_id", "amount", "note"]
    for count, name in enumerate(("t1", "t2"), 1):
        await admin.execute(f"CREATE TABLE {name}.fresh AS SELECT 1 AS a")
        assert await executor.fetchval("SELECT count(*) FROM fresh") == count
    assert await executor.fetchval("SELECT amount FROM top") == 30
    for name in executor.shards:
        await admin.execute(
            f"CREATE OR REPLACE VIEW {name}.top AS SELECT min(amount) amount FROM {name}.bills"
        )
    assert await executor.fetchval("SELECT amount FROM top") == 1


async def test_databases_with_tables_of_their_own(connect, new_database):
    billing = await new_database(
        """CREATE TYPE state AS ENUM ('due'); CREATE TABLE accounts AS SELECT 1 id, 'due'::state;
           CREATE TABLE t AS SELECT 1 a, 2 b; CREATE TABLE child () INHERITS (t);
           INSERT INTO child VALUES (5, 6)"""
    )
    crm = await new_database(
        "CREATE TABLE accounts AS SELECT 1 id, 'Ann' who; CREATE TABLE t AS SELECT 4 b, 3 a"
    )
    executor = await connect({"crm": crm, "billing": billing})
    assert await executor.fetch("SELECT * FROM billing.accounts JOIN crm.accounts USING (id)") == [
        (1, "due", "Ann")
    ]
    assert await executor.fetch("SELECT * FROM ONLY t ORDER BY a") == [(2, 1), (4, 3)]


async def test_a_hundred_shards_on_one_connection(connect, new_database):
    script = """CREATE SCHEMA n{0:03}; CREATE TABLE n{0:03}.t (a int, b int) PARTITION BY LIST (a);
                CREATE TABLE n{0:03}.p PARTITION OF n{0:03}.t DEFAULT;
                INSERT INTO n{0:03}.t VALUES (1, 0), (1, {0});"""
    dsn = await new_database("".join(map(script.format, range(100))))
    executor = await connect(
        {"n000": {"dsn": dsn, "schema": "n000"}},
        discover={"dsn": dsn, "schemas": "n*", "exclude": ["n000"]},
        pool_size=1,
    )
    sql = "SELECT _shard, tableoid::regclass, a, min(b), max(b) FROM t GROUP BY 1, 2, 3 ORDER BY 1"
    assert await executor.fetch(sql) == [(f"n{n:03}", f"n{n:03}.p", 1, 0, n) for n in range(100)]
