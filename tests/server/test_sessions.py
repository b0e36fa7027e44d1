"""What belongs to one client: its shards, its locks, its statement in hand, and its limits."""

import asyncio
import json
import socket
import zoneinfo
from xml.etree import ElementTree

import asyncpg
import pytest

import asyncexec
from asyncexec.catalog.database import Database
from asyncexec.planner import planner
from tests.support.fleet import T
from tests.support.raw_client import query, raw_client
from tests.support.servers import ENDLESS, PATIENCE_SECONDS, eventually, spool_files

MEDDLE = """CREATE FUNCTION meddle(writes bool) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
    PERFORM set_config('app.' || 'rest', 'x', false), pg_advisory_lock(7);
    EXECUTE 'PREPARE left_behind AS SELECT 1';
    IF writes THEN
        CREATE TEMP TABLE left_behind ();
        EXECUTE 'DECLARE left_behind CURSOR WITH HOLD FOR SELECT 1';
        LISTEN left_behind;
    END IF;
    SET ROLE pg_monitor; RETURN 1; END $$;
CREATE FUNCTION leftovers() RETURNS text LANGUAGE sql RETURN concat(
    current_setting('app.rest', true), nullif(current_user, session_user),
    to_regclass('left_behind'), (SELECT min(c) FROM pg_listening_channels() c),
    (SELECT min(name) FROM pg_prepared_statements WHERE from_sql),
    (SELECT min(name) FROM pg_cursors WHERE is_holdable),
    (SELECT min(objid::int) FROM pg_locks WHERE locktype = 'advisory' AND objid = 7));
CREATE SEQUENCE s;
CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'DELETE FROM t'"""
TRUSTED = {"trusted_functions": ["meddle", "leftovers", "wipe"]}


@pytest.fixture
def client(resources):
    async def opened(served, **settings):
        connection = await asyncpg.connect(served.dsn, ssl=False, server_settings=settings)
        resources.callback(connection.terminate)
        return connection

    return opened


async def sqlstate_of(work):
    with pytest.raises(asyncpg.PostgresError) as raised:
        await work
    return raised.value.sqlstate


@pytest.mark.parametrize("writable", [pytest.param(False, marks=pytest.mark.clients), True])
async def test_nothing_passes_to_the_next_client(fleet, serve, client, writable):
    made = await fleet(T + MEDDLE, writable=writable, pool_size=1, **TRUSTED)
    served = await serve(made.executor.only("s0"))
    second = await client(served)
    for script in ("{}", "BEGIN; {}; COMMIT", "BEGIN; {}; ROLLBACK"):
        for call in ("SELECT meddle({})", "DO 'BEGIN PERFORM meddle({}); END'"):
            first = await client(served)
            await first.execute("PREPARE mine AS SELECT 1; SET app.rest = 'y'")
            await first.execute(script.format(call.format(writable)))
            assert await second.fetchval("SELECT leftovers()") == "", (script, call)
    assert await sqlstate_of(second.execute("EXECUTE mine")) == "26000"
    assert not await second.fetch("SELECT FROM pg_prepared_statements WHERE from_sql")


async def test_a_read_only_server_refuses_every_write(fleet, serve, client):
    made = await fleet(T + MEDDLE, writable=False, **TRUSTED)
    reader = await client(await serve(made.executor), default_transaction_read_only="off")
    await reader.execute("SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE")
    assert reader.get_settings().default_transaction_read_only == "on"
    for sql in (
        *("DELETE FROM t", "SELECT wipe()", "SELECT nextval('s')", "SELECT * FROM t FOR SHARE"),
        *("WITH d AS (DELETE FROM t RETURNING k) TABLE d", "EXPLAIN ANALYZE DELETE FROM t"),
        *("TRUNCATE t", "CREATE TABLE u ()", "SELECT * INTO u FROM t", "COPY t FROM STDIN"),
        *("DO 'BEGIN DELETE FROM t; END'", "PREPARE p AS DELETE FROM t; EXECUTE p"),
        *("BEGIN READ WRITE; DELETE FROM t", "BEGIN; SET transaction_read_only = off"),
        "SELECT set_config('transaction_read_only', NULL, true), wipe(), nextval('s')",
        "COPY (SELECT set_config('transaction_read_only', NULL, true), nextval('s')) TO STDOUT",
        "PREPARE q(text) AS SELECT $1; "
        "EXECUTE q(concat(set_config('transaction_read_only', NULL, true), nextval('s')))",
        "DO 'BEGIN RESET transaction_read_only; PERFORM nextval(''s''); END'",
    ):
        assert await sqlstate_of(reader.execute(sql)) == "25006", sql
        await reader.execute("ROLLBACK")
    assert await reader.execute("BEGIN; LOCK t IN ACCESS SHARE MODE") == "LOCK TABLE"
    await made.assert_same_rows()
    assert not any([await one.fetchval("SELECT is_called FROM s") for one in made.shards])


async def test_narrowing(fleet, serve, client):
    made, keys = await fleet(), "SELECT array_agg(k ORDER BY k) FROM t"
    served = await serve(made.executor)
    one = await client(served, options="-c asyncexec.shards=s1")
    prepared = await one.prepare(keys)
    assert await prepared.fetchval() == [1, 4, 7]
    await one.execute("SET asyncexec.shards = s0, s2")
    assert await prepared.fetchval() == [2, 3, 5, 6, 8]
    async with one.transaction():
        await one.execute("SET LOCAL asyncexec.shards = ''")
        assert len(await one.fetchval(keys)) == 8
    assert await one.fetchval("SELECT current_setting('asyncexec.shards')") == "s0, s2"
    await one.execute("SELECT set_config('asyncexec.shards', 's0', false)")
    assert await one.execute("DELETE FROM t") == "DELETE 2"
    widening = one.execute("TABLE t; SET asyncexec.shards = s1; TABLE t")
    assert await sqlstate_of(widening) == "25001"
    await one.execute("RESET ALL")
    assert await one.fetchval("SHOW asyncexec.shards") == "s1"
    for sql in ("asyncexec.shards = s9", "asyncexec.shards = 's0,'", "asyncexec.isolated = maybe"):
        assert await sqlstate_of(one.execute(f"SET {sql}")) == "22023"
    pairs = "SELECT count(*) FROM t a, t b"
    await one.execute("SET asyncexec.shards = ''; SET asyncexec.isolated = true")
    assert (await one.fetchval(pairs), await one.fetchval("SHOW asyncexec.isolated")) == (18, "on")
    await one.execute("RESET asyncexec.isolated")
    assert await one.fetchval(pairs) == 36
    narrow = await serve(made.executor.only("s1"))
    assert await sqlstate_of(client(narrow, **{"asyncexec.shards": "s2"})) == "22023"


async def test_a_client_can_choose_a_tenant_that_was_just_made(
    new_database, session, resources, serve, client
):
    tenant = "CREATE SCHEMA t_{0}; CREATE TABLE t_{0}.u (id serial, name text DEFAULT '{0}')"
    dsn = await new_database(tenant.format("a"))
    executor = asyncexec.connect(discover={"dsn": dsn, "schemas": "t_*"}, writable=True)
    served, admin = await serve(await resources.enter_async_context(executor)), await session(dsn)
    early = await client(served)
    await admin.execute(tenant.format("b"))
    await early.execute("SET asyncexec.shards = t_b")
    await admin.execute(tenant.format("c"))
    late = await client(served, **{"asyncexec.shards": "t_c"})
    for one, name in ((early, "b"), (late, "c")):
        await one.execute("INSERT INTO u DEFAULT VALUES")
        assert await one.fetchval("SELECT name FROM u WHERE id = currval('u_id_seq')") == name


async def test_a_pool_can_reset_a_client_while_the_home_is_down(connect, dsns, serve, client):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"postgresql://127.0.0.1:{closed.getsockname()[1]}/absent"
        one = await client(await serve(await connect([down, dsns[1]])))
        await one.reset()
        with pytest.raises(asyncpg.PostgresError, match='shard "s0": could not connect'):
            await one.fetch("TABLE orders")


async def test_a_sessions_advisory_locks(executor, serve, client, server, session, dsns):
    served, tried = await serve(executor), "SELECT pg_try_advisory_xact_lock(5)"
    first, second = await client(served), await client(served)
    await first.execute("BEGIN; SELECT pg_advisory_lock(5), pg_advisory_lock(5); ROLLBACK")
    assert await first.fetchval("SELECT pg_advisory_unlock($1)", 5)
    assert not await second.fetchval(tried)
    assert await sqlstate_of(first.execute(tried)) == "0A000"
    await second.execute("SET lock_timeout = 1")
    assert await sqlstate_of(second.execute("SELECT pg_advisory_lock(5)")) == "55P03"
    await first.execute("DISCARD ALL")
    assert await second.fetchval("SELECT pg_try_advisory_lock(5)")
    waiting = asyncio.create_task(first.execute("SELECT pg_advisory_lock(5)"))
    await server.until(lambda backends: any(b["wait_event"] == "advisory" for b in backends))
    second.terminate()
    await waiting
    holders = "SELECT pg_terminate_backend(pid, 20000) FROM pg_locks WHERE objid = 5"
    await (await session(dsns[0])).execute(holders)
    with pytest.raises((asyncpg.ConnectionFailureError, asyncpg.ConnectionDoesNotExistError)):
        await first.execute("SELECT 1")


async def test_transactions_that_fill_the_pool_do_not_wait_for_each_other(
    connect, dsns, serve, client
):
    served = await serve(await connect(dsns[:1], pool_size=2))
    clients = [await client(served) for _ in range(2)]
    for one in clients:
        await one.execute("BEGIN; SELECT count(*) FROM orders")
    async with asyncio.timeout(PATIENCE_SECONDS):
        await clients[0].execute("SET LOCAL ROLE pg_monitor")
        assert clients[0].get_settings().is_superuser == "off"
        locking = (one.execute("SELECT pg_advisory_lock(1)") for one in clients)
        outcomes = await asyncio.gather(*locking, return_exceptions=True)
    assert {getattr(one, "sqlstate", one) for one in outcomes} == {"SELECT 1", "53400"}


async def test_a_cancel_undoes_its_statement(fleet, serve, server):
    made = await fleet()
    async with raw_client((await serve(made.executor)).dsn) as one:
        assert await one.rows("SELECT pg_backend_pid()") == [[str(int.from_bytes(one.key[:4]))]]
        for before, sql, status in (
            ("", "SELECT pg_sleep(60) FROM t", b"I"),
            ("", "UPDATE t SET a = length(pg_sleep(60)::text) WHERE k = 1", b"I"),
            ("BEGIN; SAVEPOINT s", "UPDATE t SET a = length(pg_sleep(60)::text)", b"E"),
        ):
            await one.rows(before)
            one.send(query(sql))
            await server.until(lambda found: any(b["wait_event"] == "PgSleep" for b in found))
            await one.cancel()
            (_, error), (_, ready) = await one.replies()
            assert (b"C57014\0" in error, ready) == (True, status)
            await server.until(lambda found: all(b["wait_event"] != "PgSleep" for b in found))
        await one.rows("ROLLBACK TO s; COMMIT")
        await made.assert_same_rows()
        await one.rows("SET idle_in_transaction_session_timeout = 1; COMMIT; BEGIN")
        assert await one.farewell() == "25P03"


async def test_explain_refusals_and_limits(executor, serve, client):
    one = await client(await serve(executor, max_prepared_statements=20))
    sql = "SELECT count(*) FROM orders WHERE id > 5"
    plan = [row[0] for row in await one.fetch(f"EXPLAIN VERBOSE {sql}")]
    assert "\n".join(plan) == await executor.explain(sql)
    bare = await one.fetch(f"EXPLAIN (ANALYZE, TIMING off, SUMMARY 0, COSTS false, BUFFERS) {sql}")
    assert "rows=1 " in bare[0][0] and not any(" ms" in line for (line,) in bare)
    [found] = json.loads(await one.fetchval(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql} + $1", 1))
    assert (found["Plan"]["Actual Rows"], "Execution Time" in found) == (1, True)
    assert ElementTree.fromstring(await one.fetchval(f"EXPLAIN (FORMAT XML) {sql}"))[0][0][0].text
    await one.execute(f"PREPARE p AS {sql} + $1")
    assert (await one.fetchval("EXPLAIN (FORMAT YAML) EXECUTE p(1)")).startswith("- Plan: \n")
    for statement, sqlstate in {
        f"EXPLAIN (FAST) {sql}": "42601",
        f"EXPLAIN (TIMING) {sql}": "22023",
        "LISTEN x": "0A000",
        "BEGIN; PREPARE TRANSACTION 'x'": "0A000",
        "BEGIN; SET TRANSACTION SNAPSHOT '1'": "0A000",
        "SET client_encoding = LATIN1": "0A000",
        "SET standard_conforming_strings = off": "0A000",
        ";".join(f"PREPARE p{n} AS SELECT 1" for n in range(20)): "53400",
    }.items():
        assert await sqlstate_of(one.execute(statement)) == sqlstate, statement
        await one.execute("ROLLBACK")
    with pytest.raises(asyncpg.UndefinedColumnError) as raised:
        await one.execute(script := "SELECT 'é'; DECLARE c CURSOR FOR SELECT nothing FROM orders")
    assert int(raised.value.position) == script.index("nothing") + 1


async def test_a_held_cursor_keeps_a_file_and_no_connection(connect, serve, client):
    executor = await connect(memory_limit="4MB")
    one = await client(await serve(executor))
    await one.execute(
        "DECLARE c CURSOR WITH HOLD FOR SELECT repeat('x', 1000), generate_series(1, 9000)"
    )
    await eventually(lambda: not any(pool.in_use for pool in executor.stats().pools))
    assert len(spool_files()) == 1 and executor.session.state.shards.budget.used < 100_000
    assert (await one.fetchrow("FETCH ABSOLUTE 8999 c"))[1] == 8999
    one.terminate()
    await eventually(lambda: not spool_files())


@pytest.mark.clients
async def test_the_oldest_of_many_cursors_goes_to_its_file(connect, serve, client):
    one = await client(await serve(await connect(memory_limit="4MB")))
    async with one.transaction():
        rows = "SELECT generate_series(1, 3000), repeat('x', 1000)"
        cursors = [await one.cursor(rows) for _ in range(6)]
        assert [(await cursor.fetchrow())[0] for cursor in cursors] == [1] * 6
        assert len(spool_files()) >= 2
        for cursor in cursors:
            assert [n for n, _ in await cursor.fetch(9000)] == [*range(2, 3001)]
    await eventually(lambda: not spool_files())


@pytest.mark.clients
async def test_an_unread_result_keeps_nobody_waiting(connect, dsns, serve, client, server):
    served = await serve(await connect(dsns[:1], pool_size=1))
    one = await client(served)
    async with one.transaction():
        cursor = await one.cursor(ENDLESS)
        for n in (1, 2):
            assert (await cursor.fetchrow(), await one.fetchval("SELECT 7")) == ((n,), 7)
    async with raw_client(served.dsn) as stalled:
        stalled.writer.transport.pause_reading()
        stalled.send(query("SELECT repeat('x', 10000) FROM generate_series(1, 4000)"))
        await server.until_waiting(1, "ClientWrite")
        assert await one.fetchval("SELECT 7") == 7


@pytest.mark.clients
async def test_clients_share_plans(connect, dsns, serve, monkeypatch):
    made = []
    for owner, name in ((planner, "make_plan"), (Database, "read")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, **k: made.append(1) or real(*a, **k))
    zones = sorted(zone for zone in zoneinfo.available_timezones() if zone.startswith("Etc/GMT+"))
    zones += [zone.replace("+", "-") for zone in zones]
    async with raw_client((await serve(await connect(dsns[:1]))).dsn) as one:
        for turn in range(3):
            made.clear()
            for zone in zones[:18]:
                await one.rows(f"SET TimeZone = '{zone}'; SET application_name = 'a{turn}'")
                await one.rows(f"SELECT id FROM orders WHERE id = {turn}")
        assert not made
