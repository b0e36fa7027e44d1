"""A read sees a commit that spans databases whole, or not at all."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvloop

import asyncexec
from asyncexec.execution import consistency
from asyncexec.nodes import Aggregate, Append, ForeignScan
from asyncexec.testing import Cluster, PgBouncer
from asyncexec.transactions import barrier, gate
from tests.support import bank
from tests.support.bank import OPTIONS, on, transfer
from tests.support.servers import PassThrough

SUM = "SELECT sum(balance) FROM accounts"
READ_ONLY = {"placements": OPTIONS["placements"]}
AT_THE_GATE = bank.waiting_for("advisory")
PUBLISH = "SET client_min_messages = error; CREATE PUBLICATION everything FOR ALL TABLES"


@pytest.fixture(scope="module")
def databases(cluster):
    async def create():
        await cluster.execute(
            "CREATE ROLE teller LOGIN PASSWORD 'x'; CREATE ROLE auditor LOGIN PASSWORD 'x'"
        )
        return [await cluster.create_database(f"snapshot{n}") for n in range(3)]

    return uvloop.run(create())


@pytest.fixture
async def dsns(databases):
    for dsn in databases:
        await on(dsn, "DROP PUBLICATION IF EXISTS everything")
    return await bank.open_accounts(databases)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, any database may seem to straggle."""
    monkeypatch.setattr(barrier, "_STRAGGLER_SECONDS", 60)
    monkeypatch.setattr(barrier, "PATIENCE_SECONDS", 60)


def as_role(role, dsns):
    return [f"postgresql://{role}:x@{dsn.partition('@')[2]}" for dsn in dsns]


@asynccontextmanager
async def half_committed(dsns):
    """Gives a function that lets the transfer finish on the second shard."""
    async with (
        bank.linked(dsns) as links,
        asyncexec.connect([link.dsn for link in links], **OPTIONS) as writer,
    ):
        writing = await bank.start_until("before finishing", links, transfer(writer))
        try:
            yield links[1].resume
        finally:
            links[1].resume()
            await writing


async def streamed(executor):
    async with executor.stream("SELECT balance FROM accounts") as batches:
        return sum([sum(batch["balance"].to_pylist()) async for batch in batches])


async def by_a_node_of_the_users(executor):
    scans = [ForeignScan(shard, "SELECT balance FROM accounts") for shard in executor.shards]
    return await executor.fetchval(
        Aggregate(PassThrough(Append(scans)), [], {"s": ("sum", "balance")})
    )


async def in_a_transaction(executor):
    async with executor.transaction() as tx:
        return await tx.fetchval(SUM)


async def shard_by_shard(executor):
    async with executor.transaction(isolation="repeatable_read") as tx:
        return sum([await tx.only(shard).fetchval(SUM) for shard in executor.shards])


async def for_a_write(executor):
    return await executor.fetchval(f"INSERT INTO accounts SELECT 3, ({SUM}) RETURNING balance")


async def by_each(executor):
    return sum(total for _, total in (await executor.each(SUM)).rows())


async def plainly(executor):
    return await executor.fetchval(SUM)


async def read_across_a_commit(read, reader, dsns, writers=None):
    async with half_committed(writers or dsns) as finish:
        reading = asyncio.create_task(read(reader))
        waiting = asyncio.create_task(bank.until(dsns[0], AT_THE_GATE))
        await asyncio.wait([reading, waiting], return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        await asyncio.wait([waiting])
        finish()
        return await reading


@pytest.mark.parametrize(
    "read",
    [plainly, streamed, by_a_node_of_the_users, in_a_transaction, shard_by_shard, for_a_write],
)
@pytest.mark.one_in(2)
async def test_a_read_waits_for_the_rest_of_a_commit(connect, dsns, read):
    assert await read_across_a_commit(read, await connect(dsns, **OPTIONS), dsns) == 300


async def test_a_copy_that_each_shard_makes_by_itself(connect, dsns):
    for dsn in dsns:
        await on(dsn, "CREATE TABLE copies (LIKE accounts)")
    together = [{"keys": {"accounts": "id", "copies": "id"}, "method": "modulo"}]
    writer = await connect(dsns, writable=True, placements=together)
    sql = "INSERT INTO copies SELECT * FROM accounts"
    assert "Distribute" not in await writer.explain(sql)
    await read_across_a_commit(lambda executor: executor.run(sql), writer, dsns)
    assert await writer.fetchval("SELECT sum(balance) FROM copies") == 300


async def test_it_can_be_turned_off(connect, dsns):
    reader = await connect(dsns, **READ_ONLY, consistent=False)
    assert await read_across_a_commit(plainly, reader, dsns) in (298, 299)


@pytest.mark.parametrize("obstacle", [None, "no privilege", "a publication"])
async def test_a_reader_needs_only_select_and_a_writer_no_table(connect, dsns, obstacle):
    reader = await connect(as_role("auditor", dsns), **READ_ONLY)
    assert await plainly(reader) == 300  # so it believes that there is no ledger
    for dsn in dsns if obstacle == "a publication" else ():
        await on(dsn, PUBLISH)
    writers = as_role("teller", dsns) if obstacle == "no privilege" else dsns
    for _ in range(2):
        assert await read_across_a_commit(plainly, reader, dsns, writers) == 300
    assert await on(dsns[1], "SELECT to_regclass('asyncexec.ledger') IS NULL") == bool(obstacle)


@pytest.mark.parametrize("read", [plainly, by_each, in_a_transaction, shard_by_shard])
@pytest.mark.one_in(2)
async def test_behind_a_pooler(cluster, dsns, read):
    with PgBouncer(cluster) as pooler:
        pooled = [pooler.dsn(f"snapshot{n}") for n in range(3)]
        async with asyncexec.connect(pooled, **OPTIONS) as reader:
            assert await read_across_a_commit(read, reader, dsns) == 300
            await transfer(reader)
            assert await read(reader) == 300
        await bank.until(dsns[0], "NOT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory')")


@pytest.mark.parametrize(
    "obstacle, undoing",
    [
        ("ALTER TABLE asyncexec.ledger ENABLE ROW LEVEL SECURITY", "DROP TABLE asyncexec.ledger"),
        (
            """DROP TABLE asyncexec.ledger;
            CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';
            CREATE EVENT TRIGGER refuse ON ddl_command_start WHEN TAG IN ('CREATE TABLE')
            EXECUTE FUNCTION refuse()""",
            "DROP EVENT TRIGGER refuse",
        ),
        *(
            (f"REVOKE ALL ON FUNCTION {f} FROM PUBLIC", f"GRANT ALL ON FUNCTION {f} TO PUBLIC")
            for f in ("pg_control_system", "lo_get(oid)")
        ),
    ],
    ids=["row security", "an event trigger", "no lineage", "no large objects"],
)
@pytest.mark.one_in(2)
async def test_in_a_hardened_database(connect, dsns, resources, obstacle, undoing):
    await transfer(await connect(dsns, **OPTIONS))
    for dsn in dsns:
        await on(dsn, obstacle)
        resources.push_async_callback(on, dsn, undoing)
    reader = await connect(as_role("auditor", dsns), **READ_ONLY)
    assert await read_across_a_commit(plainly, reader, dsns) == 300


async def test_finding_the_first_large_object_is_no_torn_read(connect, dsns, monkeypatch):
    reader = await connect(dsns, **READ_ONLY)
    await plainly(reader)
    await transfer(await connect(as_role("teller", dsns), **OPTIONS))
    monkeypatch.delattr(barrier.Barrier, "take")
    assert await plainly(reader) == 300


async def test_commits_do_not_conflict_in_the_ledger(connect, dsns, resources):
    """As they would if it were under the server's serializable rules."""
    await transfer(await connect(dsns, **OPTIONS))
    for number, dsn in enumerate(dsns):
        alter = f"ALTER DATABASE snapshot{number}"
        await on(dsn, f"{alter} SET default_transaction_isolation = serializable")
        resources.push_async_callback(on, dsn, f"{alter} RESET ALL")
    executor = await connect(dsns, **OPTIONS)
    async with bank.linked(dsns) as links:
        writer = await connect([link.dsn for link in links], **OPTIONS)
        inserting = writer.run("INSERT INTO accounts VALUES (3, 0), (4, 0)")
        writing = await bank.start_until("before the decision", links, inserting)
        try:
            await executor.run("INSERT INTO accounts VALUES (6, 0), (7, 0)")
        finally:
            links[0].resume()
        await writing
        await writer.close()
    assert await executor.fetchval("SELECT count(*) FROM accounts") == 7


async def test_lock_timeout_is_not_for_the_gate(connect, dsns, session):
    writer = await connect(dsns, **OPTIONS, settings={"lock_timeout": "100ms"})
    reader = await session(dsns[1])
    await reader.execute(f"SELECT pg_advisory_lock_shared({gate.LOCK_CLASS}, {gate.READING})")
    writing = asyncio.ensure_future(transfer(writer))
    await bank.until(dsns[1], "bool_or(waitstart < now() - interval '0.15s') FROM pg_locks")
    await reader.close()
    await writing


async def test_a_reader_opens_the_gate_before_it_waits_for_a_migration(connect, dsns, monkeypatch):
    executor = await connect(dsns, **OPTIONS)
    await in_a_transaction(executor)
    monkeypatch.setattr(consistency, "were_torn_lately", lambda _: True)
    async with (await connect(dsns, **OPTIONS)).transaction() as tx:
        await tx.each("ALTER TABLE accounts ADD c int")
        reading = asyncio.create_task(in_a_transaction(executor))
        await bank.until(dsns[0], bank.waiting_for("relation"))
    assert await reading == 300


async def test_a_savepoint_survives_a_failure_behind_the_barrier(
    connect, dsns, monkeypatch, server
):
    for dsn in dsns:
        await on(dsn, "CREATE FUNCTION f(n int) RETURNS int VOLATILE RETURN 1 / n")
    executor = await connect(dsns, **OPTIONS, trusted_functions=["f"])
    monkeypatch.setattr(consistency, "were_torn_lately", lambda _: True)
    async with executor.transaction() as tx:
        await transfer(tx)
        await tx.run("SAVEPOINT here")
        with pytest.raises(asyncexec.ShardError, match="division by zero"):
            await tx.run("SELECT f(id) FROM accounts")
        await server.until(lambda backends: all(one["state"] != "active" for one in backends))
        await bank.until(dsns[0], f"NOT bool_or(classid = {gate.LOCK_CLASS}) IS TRUE FROM pg_locks")
        await tx.run("ROLLBACK TO here")
    assert await bank.transfers(dsns) == 1


async def test_two_roles_in_one_database(connect, dsns):
    """Each has a transaction of its own there, and they commit one after the other."""
    await on(
        dsns[0],
        "DROP SCHEMA IF EXISTS other CASCADE; CREATE SCHEMA other; GRANT USAGE ON SCHEMA other TO PUBLIC",
    )
    await on(
        dsns[0],
        "CREATE TABLE other.accounts AS SELECT 1 AS id, 100 AS balance; GRANT ALL ON other.accounts TO PUBLIC",
    )
    both = [dsns[0], *as_role("teller", dsns[:1])]

    def shards(own):
        return [{"dsn": dsn, "schema": s} for dsn, s in zip(own, ("public", "other"), strict=True)]

    reader = await connect(shards(both), **OPTIONS, isolated=False)
    async with bank.linked(both) as links:
        writer = await connect(shards([link.dsn for link in links]), **OPTIONS, isolated=False)
        writing = await bank.start_until(
            "before finishing", links, transfer(writer.only("s0", "s1"))
        )
        reading = asyncio.create_task(plainly(reader))
        await bank.until(dsns[0], AT_THE_GATE)
        links[1].resume()
        assert (await asyncio.gather(reading, writing))[0] == 200
        await writer.close()
    async with reader.transaction(isolation="serializable") as tx:
        await transfer(tx.only("s0", "s1"))


async def test_a_quiet_fleet_costs_no_round_trip(connect, dsns):
    async def requests(executor):
        await plainly(executor)
        before = sum(pool.leases for pool in executor.stats().pools)
        result = await executor.run(SUM)
        assert sum(pool.leases for pool in executor.stats().pools) == before + 3
        return [scan.round_trips for scan in result.stats.scans]

    executor = await connect(dsns, **OPTIONS)
    assert await requests(executor) == [1, 1, 1]
    for pair in (("s0", "s1"), ("s1", "s2"), ("s0", "s1", "s2")):
        await executor.only(*pair).run("UPDATE accounts SET balance = balance")
    assert await requests(await connect(dsns, **READ_ONLY)) == [1, 1, 1]
    assert await on(dsns[1], "SELECT count(*) FROM asyncexec.ledger") == 1


async def test_ledgers_that_differ_for_good_are_learnt(connect, dsns, monkeypatch):
    executor = await connect(dsns, **OPTIONS)
    await transfer(executor)
    await on(dsns[1], "DROP SCHEMA asyncexec CASCADE")  # as a restore of the other tables would
    assert await plainly(executor) == 300
    with monkeypatch.context() as patched:
        patched.setattr("asyncexec.transactions.snapshot._BUSY_SECONDS", 0)
        patched.delattr(barrier.Barrier, "take")
        assert await plainly(executor) == 300
    assert await read_across_a_commit(plainly, executor, dsns) == 300


async def test_a_dead_writers_half_is_refused_or_finished(connect, dsns, monkeypatch):
    await bank.die_at("after the decision", dsns)
    with monkeypatch.context() as patched:
        patched.setattr(barrier, "PATIENCE_SECONDS", 0.1)
        with pytest.raises(asyncexec.SerializationFailure, match="recover") as raised:
            await plainly(await connect(dsns, **READ_ONLY))
    assert raised.value.sqlstate == "40001"
    assert await plainly(await connect(dsns, **OPTIONS)) == 300
    assert await bank.transfers(dsns) == 1


async def test_a_stalled_reader_is_dropped_and_blocks_no_direct_write(connect, dsns, monkeypatch):
    limit = gate.LIMIT_STALL.replace(b"'5s'", b"'1s'")
    monkeypatch.setattr(gate, "LIMIT_STALL", limit)
    monkeypatch.setattr(barrier, "_STRAGGLER_SECONDS", 1)
    writer = await connect(dsns, **OPTIONS)
    await transfer(writer)
    async with bank.linked(dsns) as links:
        reader = await connect([link.dsn for link in links], **READ_ONLY)
        stalled = links[0].stall_at(b"pg_advisory_unlock_shared")
        async with half_committed(dsns):
            reading = asyncio.create_task(plainly(reader))
            await stalled
        await on(dsns[2], "INSERT INTO accounts VALUES (5, 0); DELETE FROM accounts WHERE id = 5")
        await asyncio.wait_for(transfer(writer), 30)
        links[0].resume()
        assert await reading == 300
        await reader.close()


@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read"])
async def test_the_barrier_leaves_no_limit_on_the_transaction(connect, dsns, isolation):
    async def read(executor):
        async with executor.transaction(isolation=isolation) as tx:
            # The first rows are enough, so the second shard's statement is cancelled.
            await tx.run(
                "SELECT id FROM accounts, pg_sleep(CASE id WHEN 1 THEN 60 ELSE 0 END) WHERE id < 3 LIMIT 2"
            )
            shown = await tx.each("SELECT current_setting('idle_in_transaction_session_timeout')")
            return {limit for _, limit in shown.rows()}

    assert await read_across_a_commit(read, await connect(dsns, **OPTIONS), dsns) == {"0"}


async def test_a_replica_that_is_behind_gives_no_torn_answer(monkeypatch):
    monkeypatch.setattr(barrier, "PATIENCE_SECONDS", 0.1)
    with Cluster(settings=bank.SETTINGS) as primary:
        dsns = await bank.open_accounts([await primary.create_database(f"d{n}") for n in range(2)])
        with primary.replica() as replica:
            async with (
                asyncexec.connect(dsns, **OPTIONS) as writer,
                asyncexec.connect([dsns[0], replica.dsn("d1")], **READ_ONLY) as reader,
            ):
                await transfer(writer)
                await replica.caught_up()
                assert await plainly(reader) == 200
                await replica.execute("SELECT pg_wal_replay_pause()")
                await bank.until(replica.dsn(), "pg_get_wal_replay_pause_state() = 'paused'")
                await transfer(writer)
                with pytest.raises(asyncexec.SerializationFailure):
                    await plainly(reader)
                await replica.execute("SELECT pg_wal_replay_resume()")
                await replica.caught_up()
                assert await plainly(reader) == 200


async def test_setup_gives_writers_the_tables(connect, dsns):
    await on(dsns[2], PUBLISH)
    for dsn in dsns:
        await on(dsn, "GRANT UPDATE ON accounts TO teller")
    teller = await connect(as_role("teller", dsns), **OPTIONS)
    await transfer(teller)
    with pytest.raises(asyncexec.ShardError, match="permission denied"):
        await teller.setup()
    reader, owner = await connect(dsns), await connect(dsns, writable=True)
    with pytest.raises(asyncexec.PlanError, match="writable=True"):
        await reader.setup()

    wanted = await reader.setup(dry_run=True)
    assert {change.shard for change in wanted} == {"s0", "s1"}
    assert ("s0", "GRANT INSERT, UPDATE ON asyncexec.ledger TO teller") in wanted
    assert await owner.setup() == wanted
    assert await owner.setup() == []
    assert await read_across_a_commit(plainly, reader, dsns, as_role("teller", dsns)) == 300
    assert await on(dsns[1], "SELECT count(*) FROM pg_largeobject_metadata") == 0
    assert await on(dsns[2], "SELECT to_regnamespace('asyncexec')") is None


async def test_a_cancelled_setup_leaves_no_transaction(connect, dsns, link, server):
    slow = await link(dsns[0])
    executor = await connect([slow.dsn], writable=True)
    stalled = slow.stall_at(b"pg_advisory_xact_lock", answered=True)
    setting_up = asyncio.create_task(executor.setup())
    await stalled
    setting_up.cancel()
    await asyncio.sleep(0)
    slow.resume()
    await asyncio.wait([setting_up])
    await server.until(lambda backends: all(one["state"] == "idle" for one in backends))
