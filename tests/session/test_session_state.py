"""Settings, constraints, sequences and advisory locks, as one server's session has them."""

import pytest

import asyncexec
from asyncexec.nodes import ForeignScan
from asyncexec.testing import PgBouncer
from tests.support.fleet import BY_K, T
from tests.support.sqlstates import raises

DOCUMENTS = """CREATE TABLE t (k int PRIMARY KEY, tenant int);
    INSERT INTO t SELECT g, g / 10 FROM generate_series(10, 39) g WHERE owns(g);
    GRANT ALL ON t TO PUBLIC; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON t USING (tenant::text = current_setting('app.tenant', true));
    CREATE FUNCTION become(n int) RETURNS void LANGUAGE plpgsql
    AS 'BEGIN PERFORM set_config(''app.tenant'', n::text, true); END';
    CREATE FUNCTION become_three() RETURNS void LANGUAGE plpgsql
    AS 'BEGIN SET LOCAL app.tenant = 3; END';"""
SEEN = "SELECT count(*), min(tenant) FROM t"
AS_A_USER = {"role": "pg_monitor"}
LOCKS = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"


@pytest.mark.parametrize("writable", [True, False])
async def test_a_setting_reaches_every_shard_and_ends_with_the_transaction(fleet, writable):
    made = await fleet(
        DOCUMENTS,
        settings=AS_A_USER,
        pool_size=1,
        writable=writable,
        trusted_functions=["become", "become_three"],
    )
    for sql, *args in [
        ("SET LOCAL app.tenant = 3",),
        ("SET app.tenant TO '3'",),
        ("SELECT set_config('app.tenant', '3', true)",),
        ("SELECT pg_catalog.set_config($1, $2, false), set_config('a.b', '', true)", "App.Tenant", "3"),
        ("SELECT set_config('app.tenant', (1 + $1)::text, true)", 2),
        ("SELECT set_config(n, v, true) FROM unnest($1::text[], $2::text[]) u(n, v)", ["app.tenant"], ["3"]),
        ("SELECT become(3)",),
        ("SELECT become_three()",),
    ]:  # fmt: skip
        async with made.executor.transaction() as tx:
            await tx.run("SET LOCAL app.tenant = 1")
            await tx.fetchval(sql, *args)
            assert await tx.fetchrow(SEEN) == (10, 3), sql
            assert await tx.fetchval("SHOW app.tenant") == "3"
        assert await made.executor.fetchrow(SEEN) == (0, None)


async def test_set_and_reset_as_on_one_server(fleet):
    made = await fleet(DOCUMENTS + 'CREATE SCHEMA IF NOT EXISTS "Odd one";', pool_size=1)
    asked = """SELECT k, current_user::text, current_setting('work_mem'), current_schemas(false)::text[],
        timestamptz '2024-03-01 00:00Z'::text AS at FROM t WHERE k IN (10, 11, 12) ORDER BY k"""
    async with made.executor.transaction() as tx, made.oracle.transaction():
        for sql in (
            "SET LOCAL work_mem = 9000",
            "SET LOCAL TIME ZONE -7",
            "SET LOCAL TIME ZONE INTERVAL '+02:30' HOUR TO MINUTE",
            "SET LOCAL DateStyle = German, DMY",
            "SET LOCAL search_path = 'Odd one', public",
            "SET LOCAL app.tenant = 1",
            "SET LOCAL log_statement = none",
            "SET LOCAL ROLE pg_monitor",
            "RESET work_mem",
            "RESET ROLE",
            "SELECT set_config('TimeZone', 'Asia/Tokyo', true)",
            "SET NAMES 'UTF8'",
            "SHOW timezone",
            "RESET ALL",
        ):
            await made.agree(sql, through=tx)
            assert len(await made.agree(asked, through=tx)) == 3
        for sql, sqlstate in {
            "SET work_mem = 'much'": "22023",
            "SET nonsense = 1": "42704",
            "RESET nonsense": "42704",
            "SET shared_buffers = 99": "55P02",
            "SET standard_conforming_strings = off": "0A000",
            "SHOW app.unheard_of": "42704",
        }.items():
            with raises(sqlstate):
                async with tx.transaction():
                    await tx.run(sql)
    with raises("0A000"):
        await made.executor.run("SET work_mem = 9000")
    assert await made.executor.fetchval("SHOW transaction_read_only") == "off"


async def test_a_view_has_its_own_settings_at_no_round_trip(fleet, connect, cluster):
    made = await fleet(DOCUMENTS, settings=AS_A_USER, pool_size=1)
    with PgBouncer(cluster, settings={"default_pool_size": 1}) as pooler:
        pooled = [pooler.dsn(f"shop{n}") for n in range(3)]
        options = {"settings": AS_A_USER, "writable": True, "placements": BY_K}
        async with asyncexec.connect(pooled, **options) as behind:
            for executor in (made.executor, behind):
                kept = await executor.using(settings={"app.tenant": 1}).plan(SEEN)
                for n in (1, 2, 3):
                    async with executor.using(settings={"app.tenant": n}) as tenant:
                        assert await tenant.fetchrow(SEEN) == await tenant.fetchrow(kept) == (10, n)
                        assert (await tenant.run("UPDATE t SET tenant = tenant")).rowcount == 10
                        found = await tenant.only("s0").run("SELECT k FROM t WHERE k = $1", 30)
                        assert len(found.rows()) == (n == 3)
                        assert [scan.round_trips for scan in found.stats.scans] == [1]
                    assert (
                        await executor.fetchrow(SEEN) == await executor.fetchrow(kept) == (0, None)
                    )
    with pytest.raises(asyncexec.ConfigurationError):
        made.executor.using(settings={"app.tenant": None})


async def test_a_view_can_keep_tenants_apart(fleet):
    executor = (await fleet(placements=[])).executor
    pairs = "SELECT count(*) FROM t x, t y"
    for _ in range(2):
        assert await executor.using(isolated=True).fetchval(pairs) == 4 + 9 + 9
        assert await executor.using(isolated=True).using(isolated=False).fetchval(pairs) == 64
        assert await executor.fetchval(pairs) == 64


async def test_set_constraints(fleet):
    made = await fleet(
        T + "CREATE TABLE u (k int CONSTRAINT has_t REFERENCES t DEFERRABLE);",
        placements=[{"keys": {"t": "k", "u": "k"}, "method": "modulo"}],
    )
    for key, which in ((10, "ALL"), (20, "has_t"), (30, "public.has_t")):
        async with made.executor.transaction() as tx:
            await tx.run("SAVEPOINT a")
            await tx.run(f"SET CONSTRAINTS {which} DEFERRED")
            await tx.run("INSERT INTO u VALUES ($1)", key)
            await tx.run("ROLLBACK TO a")
            with raises("23503"):
                await tx.run("INSERT INTO u VALUES ($1)", key + 1)
            await tx.run("ROLLBACK TO a")
            await tx.run(f"SET CONSTRAINTS {which} DEFERRED")
            await tx.run("INSERT INTO u VALUES ($1), ($1 + 1)", key)
            with raises("23503"):
                async with tx.transaction():
                    await tx.run(f"SET CONSTRAINTS {which} IMMEDIATE")
            await tx.run("INSERT INTO t VALUES ($1), ($1 + 1)", key)
            await tx.run(f"SET CONSTRAINTS {which} IMMEDIATE")
            for sql, sqlstate in {
                f"INSERT INTO u VALUES ({key + 2})": "23503",
                "SET CONSTRAINTS absent DEFERRED": "42704",
                "SET CONSTRAINTS t_pkey DEFERRED": "42809",
            }.items():
                with raises(sqlstate):
                    async with tx.transaction():
                        await tx.run(sql)
    assert await made.executor.fetchval("SELECT count(*) FROM u") == 6


async def test_each_tenants_deferred_triggers_run_in_its_own_schema(connect, new_database):
    dsn = await new_database(
        """CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
           AS 'BEGIN INSERT INTO notes VALUES (NEW.id); RETURN NULL; END';"""
        + "".join(
            f"""CREATE SCHEMA {name} CREATE TABLE t (id int) CREATE TABLE notes (id int);
            CREATE CONSTRAINT TRIGGER noted AFTER INSERT ON {name}.t INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION note();"""
            for name in "ab"
        )
    )
    executor = await connect({name: {"dsn": dsn, "schema": name} for name in "ab"}, writable=True)
    for which in ("ALL", "noted"):
        with pytest.raises(KeyError):
            async with executor.transaction() as tx:
                await tx.run("INSERT INTO a.t VALUES (1)")
                await tx.run("INSERT INTO b.t VALUES (2)")
                await tx.run(f"SET CONSTRAINTS {which} IMMEDIATE")
                assert await tx.fetch("SELECT _shard, id FROM notes ORDER BY 1") == [
                    ("a", 1),
                    ("b", 2),
                ]
                raise KeyError


async def test_lastval_and_currval_are_the_transactions_own(fleet):
    made = await fleet(
        """CREATE TABLE t (k int, id serial);
           CREATE TABLE u (k int, id int GENERATED BY DEFAULT AS IDENTITY, parent int);
           SELECT setval('t_id_seq', 10 * k), setval('u_id_seq', 100 * k)
           FROM generate_series(3, 5) k WHERE owns(k);""",
        placements=[{"keys": {"t": "k", "u": "k"}, "method": "modulo"}],
        pool_size=1,
    )
    both = "SELECT lastval(), currval('t_id_seq')"
    await made.executor.run("INSERT INTO t VALUES (0)")
    with raises("55000"):
        await made.executor.run(both)
    async with made.executor.transaction() as tx:
        await tx.run("UPDATE t SET id = id")
        with raises("55000"):
            async with tx.transaction():
                await tx.run("SELECT lastval()")
        first = await tx.fetchval("INSERT INTO t (k) VALUES (1) RETURNING id")
        result = await tx.run(both)
        assert (result.columns, result.rows()) == (["lastval", "currval"], [(first, first)])
        second = await tx.fetchval("INSERT INTO t (k) VALUES (2) RETURNING id")
        await tx.run("UPDATE t SET id = id")
        await tx.run("INSERT INTO t (k, id) VALUES (1, 0)")
        assert await tx.fetchrow(both) == (second, second)
        child = "INSERT INTO u (k, parent) VALUES ($2, currval(pg_get_serial_sequence($1, 'id')))"
        own, parent = await tx.fetchrow(f"{child} RETURNING id, parent", "t", 1)
        assert parent == second and await tx.fetchrow(both) == (own, second)
        assert await tx.fetch("SELECT k FROM t WHERE id = currval('t_id_seq')") == [(2,)]
        drawn = await tx.fetchval("SELECT nextval('t_id_seq')")
        assert await tx.fetchrow(both) == (drawn, drawn)
    assert await made.executor.fetchval("SELECT nextval('t_id_seq') - currval('t_id_seq')") == 0


async def test_all_executors_take_an_advisory_lock_in_one_place(connect, dsns, link):
    first = await connect({"a": dsns[2], "b": dsns[1], "c": dsns[0]}, writable=True)
    second = await connect({"z": dsns[1], "y": (await link(dsns[0])).dsn, "x": dsns[2]})
    is_free = "SELECT pg_try_advisory_xact_lock($1)"
    for holder, other in ((first, second), (second.only("x"), first.only("b"))):
        async with holder.transaction() as tx:
            await tx.run("SELECT pg_advisory_xact_lock(1)")
            with pytest.raises(KeyError):
                async with tx.transaction():
                    await tx.run("SELECT pg_advisory_xact_lock(2), pg_advisory_lock(3)")
                    await tx.run("SELECT pg_advisory_lock(4)")
                    raise KeyError
            assert await tx.fetchval("SELECT pg_advisory_unlock(4)")
            assert [await other.fetchval(is_free, n) for n in (1, 2, 3, 4)] == [False, True] * 2
        assert [await other.fetchval(is_free, n) for n in (1, 3)] == [True] * 2


async def test_a_lock_on_a_rows_key_is_in_the_same_place(fleet, connect):
    made = await fleet()
    other = await connect(made.dsns[::-1])
    take = "SELECT k FROM t WHERE k > 2 AND pg_try_advisory_xact_lock(k)"
    async with made.executor.transaction() as tx:
        await tx.run("SELECT pg_advisory_xact_lock(k) FROM t WHERE k = $1", 4)
        await tx.only("s2").run("SELECT pg_advisory_xact_lock(k + 1) FROM t WHERE k < 6")
        await tx.run("SELECT pg_advisory_xact_lock(8)")
        assert not await other.fetchval("SELECT pg_try_advisory_xact_lock(4)")
        assert sorted(await other.fetch(take)) == [(5,), (7,)]
        assert len(await tx.fetch(f"{take} LIMIT 1")) == 1


@pytest.mark.parametrize("writable", [True, False])
async def test_no_lock_stays_with_a_pooled_connection(connect, writable):
    executor = await connect(writable=writable, pool_size=1)
    with raises("0A000"):
        await executor.run("SELECT pg_advisory_lock(1)")
    await executor.run(ForeignScan("s0", "SELECT pg_advisory_lock(1)"))
    assert await executor.fetchval(ForeignScan("s0", LOCKS)) == 0
    with raises("22012"):
        await executor.run(ForeignScan("s0", "SELECT pg_advisory_lock(1), 1 / (random() * 0)"))
    assert await executor.fetchval(ForeignScan("s0", LOCKS)) == 0
