"""A Session by itself, as a front end uses it: prepare, describe and execute."""

from decimal import Decimal

import pytest

import asyncexec
from asyncexec.errors import Option
from asyncexec.nodes import ForeignScan
from asyncexec.result import Result
from asyncexec.session.commands import Command, CommandKind
from asyncexec.session.cursor import Cursor
from asyncexec.session.session import ExecuteOptions, TransactionStatus
from asyncexec.session.statement import Statement

IDLE, IN_TRANSACTION, FAILED = TransactionStatus
TABLE = "CREATE TABLE t (k int PRIMARY KEY, price numeric(6, 2));"
BY_K = [{"keys": {"t": "k"}, "method": "modulo"}]


async def rows(session, query, *args):
    outcome = await session.execute(session.prepare(query), args)
    return [tuple(row) for row in Result(outcome).rows()]


@pytest.fixture
def open_session(fleet):
    async def opened(script=TABLE, **options):
        made = await fleet(script, **{"placements": BY_K} | options)
        return made.executor.session.fork()

    return opened


@pytest.mark.parametrize(
    ("sql", "command"),
    [
        ("/* a /* b */ */ begin work; -- c", Command(CommandKind.BEGIN)),
        (
            "START TRANSACTION READ ONLY",
            Command(CommandKind.BEGIN, (("transaction_read_only", "1"),), is_start=True),
        ),
        ("END", Command(CommandKind.COMMIT)),
        ("COMMIT AND CHAIN", Command(CommandKind.COMMIT, chain=True)),
        ("COMMIT PREPARED 'a'", Command(CommandKind.TWO_PHASE)),
        ("abort transaction", Command(CommandKind.ROLLBACK)),
        ("ROLLBACK TO A", Command(CommandKind.ROLLBACK_TO, savepoint="a")),
        ("SET LOCAL a.B = 0", Command(CommandKind.SET, (("a.b", "0"),), local=True)),
        ("RESET ALL", Command(CommandKind.RESET_ALL)),
        ("/* BEGIN */ SELECT 1", None),
        ("DO $$ BEGIN COMMIT; END $$", None),
        ("BEGIN; COMMIT", None),
        ("BEGIN nonsense", None),
    ],
)
def test_prepare_tells_commands_from_queries(sql, command):
    assert asyncexec.connect().session.prepare(sql) == (command or Statement(sql))


async def test_describe_gives_types_and_runs_nothing(open_session):
    session = await open_session()

    async def described(sql):
        parameters, columns, _ = await session.describe(session.prepare(sql))
        return [*map(str, parameters)], [(column.name, str(column.type)) for column in columns]

    count = "SELECT count(*) AS n, max(k) FROM t WHERE price > $2 AND k <> $1 AND k < 70"
    assert await described(count) == (["integer", "numeric"], [("n", "bigint"), ("max", "integer")])
    insert = "INSERT INTO t VALUES ($1, 2) RETURNING price"
    assert await described(insert) == (["integer"], [("price", "numeric(6,2)")])
    assert await described("DELETE FROM t WHERE k = 3") == ([], [])
    assert await described(f"EXPLAIN ANALYZE {insert}") == (["integer"], [("QUERY PLAN", "text")])
    assert await described("BEGIN") == ([], []) and session.status is IDLE
    assert await rows(session, "TABLE t") == []
    with pytest.raises(asyncexec.Error) as raised:
        await described("SELECT absent FROM t")
    assert raised.value.code == "42703"
    with pytest.raises(asyncexec.UnsupportedError):
        await described(ForeignScan("s0", "DELETE FROM t"))


async def test_a_prepared_statement_runs_many_times_and_outlives_a_migration(open_session):
    session = await open_session()
    insert, read = map(session.prepare, ("INSERT INTO t VALUES ($1, $2)", "TABLE t ORDER BY k"))
    for key in range(3):
        assert (await session.execute(insert, [key, Decimal(key)])).changed_rows == 1
    await session.execute(Statement("ALTER TABLE t DROP price", each=True))
    assert Result(await session.execute(read)).rows() == [(0,), (1,), (2,)]
    first = await session.execute(read, (), ExecuteOptions(first_row_only=True))
    assert Result(first).rows() == [(0,)]
    assert Result(await session.execute(session.prepare("TABLE t", ("s1",)))).rows() == [(1,)]


async def test_a_cursor_waits_while_other_statements_run(open_session):
    session = await open_session()
    await rows(session, "BEGIN")
    await rows(session, "INSERT INTO t SELECT generate_series(1, 9)")
    cursor = Cursor(session.bind(session.prepare("SELECT k FROM t")))
    await cursor.open()
    assert cursor.column_names == ["k"]
    await rows(session, "DELETE FROM t")
    count = 0
    while (batch := await cursor.fetch()) is not None:
        count += batch.num_rows
    await cursor.close(commit=True)
    assert (count, session.status) == (9, IN_TRANSACTION)
    await session.close()


async def test_the_status_follows_the_transaction(open_session):
    session = await open_session()
    other = session.fork()
    await rows(session, "BEGIN")
    await rows(session, "INSERT INTO t VALUES (1), (2)")
    assert (session.status, other.status) == (IN_TRANSACTION, IDLE)
    assert await rows(other, "SELECT count(*) FROM t") == [(0,)]
    await rows(session, "COMMIT")
    assert session.status is IDLE and await rows(other, "SELECT count(*) FROM t") == [(2,)]

    for mistake in ("INSERT INTO t VALUES (1)", "SELEC 1", "RELEASE a", "SET work_mem = 1"):
        await rows(session, "BEGIN")
        await rows(session, "DELETE FROM t WHERE k = 2")
        with pytest.raises(asyncexec.Error):
            await rows(session, mistake)
        for refused in ("SELECT 1", "COMMIT"):
            assert session.status is FAILED
            with pytest.raises(asyncexec.PlanError) as raised:
                await rows(session, refused)
            assert raised.value.code == "25P02"
        assert session.status is IDLE

    await rows(session, "BEGIN")
    await rows(session, "DELETE FROM t")
    await session.close()
    with pytest.raises(asyncexec.ClosedError):
        await rows(session, "SELECT 1")
    assert await rows(other, "SELECT count(*) FROM t") == [(2,)]


async def test_a_command_out_of_place_changes_nothing(open_session, executor):
    session = await open_session()

    async def refusal(session, sql):
        with pytest.raises(asyncexec.PlanError) as raised:
            await rows(session, sql)
        return raised.value.code, raised.value.options, session.status

    assert await refusal(session, "COMMIT") == ("25P01", (), IDLE)
    await rows(session, "BEGIN")
    assert await refusal(session, "BEGIN") == ("25001", (), IN_TRANSACTION)
    await rows(session, "ROLLBACK")
    refused = await refusal(executor.session.fork(), "BEGIN READ WRITE")
    assert refused == ("25006", (Option.WRITABLE,), IDLE)


async def test_a_setting_outlasts_a_commit_unless_it_is_local(open_session, session, shop_dsns):
    own, oracle = await open_session(), await session(shop_dsns[0])
    asked = """SELECT current_setting('work_mem'), nullif(current_setting('app.n', true), '')"""
    modes = (
        "SELECT current_setting('transaction_isolation'), current_setting('transaction_read_only')"
    )
    script = f"""SET work_mem = 1024; SET LOCAL work_mem = 99; SELECT set_config('app.n', '1', false);
        BEGIN; SET work_mem = 2048; SET LOCAL work_mem = 99; SET LOCAL app.n = 2; COMMIT;
        BEGIN; SET app.n = 3; ROLLBACK; SELECT set_config('app.n', '4', true);
        BEGIN; SET app.n = 5; SAVEPOINT a; RESET ALL; ROLLBACK TO a; COMMIT; RESET work_mem;
        BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; COMMIT AND CHAIN; {modes}; END;
        SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ ONLY;
        BEGIN; {modes}; END; BEGIN READ WRITE; {modes}; END; SHOW transaction_read_only"""
    for sql in script.split(";"):
        for each in (sql, asked):
            assert await rows(own, each) == [*map(tuple, await oracle.fetch(each))], sql
    with pytest.raises(asyncexec.Error, match="25006"):
        await rows(own, "DELETE FROM t")


async def test_no_sql_begins_or_ends_the_executors_transactions(fleet):
    executor = (await fleet(TABLE, placements=BY_K)).executor
    with pytest.raises(asyncexec.UnsupportedError):
        await executor.run("BEGIN")
    assert executor.session.status is IDLE
    with pytest.raises(asyncexec.UnsupportedError):
        async with executor.transaction() as tx:
            await tx.run("INSERT INTO t VALUES (1)")
            await tx.run("COMMIT")
    with pytest.raises(asyncexec.ClosedError):
        await tx.only("s0").run("INSERT INTO t VALUES (3)")
    assert await executor.fetch("TABLE t") == []


async def test_sessions_share_connections_and_plans_but_not_settings(open_session):
    root = await open_session(pool_size=1, settings={"app.tenant": "0", "app.region": "eu"})
    sessions = {"0": root, "1": root.fork({"app.tenant": 1}), "2": root.fork({"APP.Tenant": 2})}
    await rows(root, "INSERT INTO t VALUES (0), (1), (2)")
    asked = "current_setting('app.tenant') || current_setting('app.region'), pg_backend_pid()"
    planned = f"SELECT {asked} FROM t WHERE k = $1"
    plans, backends = set(), set()
    for tenant, session in [*sessions.items()] * 2:
        [(value, backend)] = await rows(session, planned, 0)
        assert value == f"{tenant}eu"
        assert await rows(session, ForeignScan("s0", f"SELECT {asked}")) == [(value, backend)]
        each = await session.execute(Statement(f"SELECT {asked}", each=True))
        assert [row[1] for row in Result(each).rows()] == [value] * 3
        await rows(session, "BEGIN")
        assert await rows(session, planned, 0) == [(value, backend)]
        await rows(session, "COMMIT")
        plans.add(id((await session.bind(Statement(planned), [0]).plan()).child))
        backends.add(backend)
    assert len(plans) == len(backends) == 1


async def test_each_session_has_its_own_search_path(open_session):
    root = await open_session(placements=[])
    script = """DROP SCHEMA IF EXISTS other CASCADE; CREATE SCHEMA other;
                CREATE TABLE other.t AS SELECT 'x' AS name"""
    await root.execute(Statement(script, each=True))
    other = root.fork({"search_path": "other"})
    try:
        for _ in range(2):
            assert await rows(root, "TABLE t") == []
            assert await rows(other, "TABLE t") == [("x",)] * 3
        await other.execute(Statement("ALTER TABLE t ADD n int DEFAULT 1", each=True))
        assert await rows(other, "SELECT sum(n) FROM t") == [(3,)]
    finally:
        await root.execute(Statement("DROP SCHEMA other CASCADE", each=True))


async def test_each_session_routes_by_its_own_time_zone(open_session):
    placements = [{"keys": {"t": "k"}, "method": "hash"}]
    root = await open_session(
        "CREATE TABLE t (k timestamptz, zone text);",
        placements=placements,
        settings={"TimeZone": "UTC"},
    )
    sessions = {"UTC": root, "Asia/Tokyo": root.fork({"timezone": "Asia/Tokyo"})}
    days = [f"2024-01-0{day} 12:00" for day in range(1, 7)]
    for day in days:
        for zone, session in sessions.items():
            await rows(session, f"INSERT INTO t VALUES ('{day}', current_setting('TimeZone'))")
            assert await rows(session, f"SELECT zone FROM t WHERE k = '{day}'") == [(zone,)]
        assert await rows(root, f"SELECT zone FROM t WHERE k = '{day}+09'") == [("Asia/Tokyo",)]


async def test_each_session_has_its_own_role(open_session):
    root = await open_session(pool_size=1)
    monitor = root.fork({"role": "pg_monitor"})
    for _ in range(2):
        assert await rows(root, "TABLE t") == []
        with pytest.raises(asyncexec.Error) as raised:
            await rows(monitor, "TABLE t")
        assert raised.value.code == "42501"


async def test_a_statement_is_planned_under_the_settings_that_a_policy_reads(open_session):
    root = await open_session(
        TABLE
        + """GRANT SELECT ON t TO PUBLIC; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON t USING (k < current_setting('app.bound')::int);"""
    )
    await rows(root, "INSERT INTO t VALUES (0), (1), (2)")
    for bound in (1, 2):
        session = root.fork({"role": "pg_monitor", "app.bound": bound})
        assert await rows(session, "SELECT k FROM t ORDER BY k") == [(k,) for k in range(bound)]


def test_a_session_refuses_settings_that_the_executor_manages():
    with pytest.raises(asyncexec.ConfigurationError, match="managed by the executor"):
        asyncexec.connect().session.fork({"transaction_read_only": "off"})
