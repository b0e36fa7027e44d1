"""A write to several databases is all or nothing, whatever fails and whenever."""

import asyncio
import signal
import sys

import asyncpg
import pytest
import uvloop

import asyncexec
from asyncexec.calls import recovery
from asyncexec.postgres.commit import Commit
from asyncexec.testing import Cluster
from tests.killed_client import OPTIONS, STEPS, at_step, transfer
from tests.shop import ACCOUNTS

DECIDED = ("after the decision", "once one is finished")


@pytest.fixture(scope="module")
def servers():
    """The first decides, and the second holds the two other shards."""
    settings = {"max_prepared_transactions": 10, "autovacuum": "off"}
    with Cluster(settings=settings) as first, Cluster(settings=settings) as second:
        homes = zip((first, second, second), "abc", strict=True)
        yield (first, second), [uvloop.run(home.create_database(name)) for home, name in homes]


async def on(dsn, sql):
    connection = await asyncpg.connect(dsn)
    try:
        return await (connection.fetchval if sql.startswith("SELECT") else connection.execute)(sql)
    finally:
        await connection.close()


@pytest.fixture
async def bank(servers):
    _, dsns = servers
    for key, dsn in enumerate(dsns):
        await on(
            dsn,
            f"""SET synchronous_commit = on; DROP TABLE IF EXISTS accounts;
                CREATE TABLE accounts AS SELECT {key} AS id, 100 AS balance""",
        )
    return dsns


async def recovered_transfers(dsns):
    """How many there are after recovery, which must leave nothing behind."""
    async with asyncexec.connect(
        dict(zip("zyx", dsns[::-1], strict=True)), writable=True
    ) as executor:
        assert {found.outcome for found in await executor.recover()} <= {"committed", "rolled back"}
        assert await executor.recover() == []
    payer, *payees = [await on(dsn, "SELECT balance FROM accounts") for dsn in dsns]
    assert payees == [100 + (100 - payer) // 2] * 2
    for dsn in dsns:
        assert await on(dsn, "SELECT count(*) FROM pg_prepared_xacts") == 0
    if await on(dsns[0], "SELECT to_regclass('asyncexec.decisions')"):
        assert await on(dsns[0], "SELECT count(*) FROM asyncexec.decisions") == 0
    return payees[0] - 100


@pytest.mark.parametrize("step", STEPS)
async def test_the_client_is_killed(bank, step):
    client = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tests.killed_client", step, *bank
    )
    assert await client.wait() == -signal.SIGKILL
    assert await recovered_transfers(bank) == 1 + (step in DECIDED)


@pytest.mark.parametrize("which", [0, 1], ids=["the decider", "the others"])
@pytest.mark.parametrize("step", STEPS)
async def test_a_server_stops(servers, bank, monkeypatch, step, which):
    stopping = servers[0][which]

    async def stop():
        stopping.crash()

    at_step(step, stop, monkeypatch.setattr)
    async with asyncexec.connect(bank, **OPTIONS) as executor:
        try:
            await transfer(executor)
            possible = {1}
        except asyncexec.UnknownOutcome:
            possible = {0, 1}
        except asyncexec.ShardUnavailable:
            possible = {0}
    stopping.start()
    assert await recovered_transfers(bank) in possible
    assert possible == {1} or step not in DECIDED


async def test_recovery_leaves_a_live_writer_alone(bank, monkeypatch):
    monkeypatch.setattr(recovery, "_PATIENCE_SECONDS", 0.05)
    outcomes = []
    async with (
        asyncexec.connect(bank, **OPTIONS) as executor,
        asyncexec.connect(bank[1:], writable=True) as blind,
    ):

        async def recover():
            outcomes.append(
                [found.outcome for each in (blind, executor) for found in await each.recover()]
            )

        at_step("before the decision", recover, monkeypatch.setattr)
        at_step("after the decision", recover, monkeypatch.setattr)
        await transfer(executor)
    assert outcomes == [["unknown"] * 2 + ["running"] * 2, ["unknown"] * 2 + ["committed"] * 2]
    assert await recovered_transfers(bank) == 1


async def test_a_lost_answer_is_not_misread_after_a_recovery(bank, monkeypatch):
    end = Commit._end

    async def lose_the_answer(self, one, sql, before=()):
        failure = await end(self, one, sql, before)
        if not before:
            return failure
        assert await recovered_transfers(bank) == 1
        return asyncexec.UnknownOutcome("the answer was lost")

    monkeypatch.setattr(Commit, "_end", lose_the_answer)
    async with asyncexec.connect(bank, **OPTIONS) as executor:
        await transfer(executor)
    assert await recovered_transfers(bank) == 1


async def test_a_decision_of_format_version_1_is_understood(bank):
    identity = await on(
        bank[0],
        "SELECT system_identifier || '.' || oid FROM pg_control_system(), pg_database WHERE datname = 'a'",
    )
    name = f"asyncexec:1:{identity}:3:00000000:0123456789abcdef"
    for number, dsn in enumerate(bank[1:], 1):
        await on(
            dsn, f"BEGIN; UPDATE accounts SET balance = 101; PREPARE TRANSACTION '{name}:{number}'"
        )
    await on(
        bank[0],
        f"""DROP SCHEMA IF EXISTS asyncexec CASCADE; CREATE SCHEMA asyncexec;
            CREATE TABLE asyncexec.decisions (name text PRIMARY KEY, participants text[] NOT NULL,
                                              decided timestamptz NOT NULL DEFAULT now());
            UPDATE accounts SET balance = 98; INSERT INTO asyncexec.decisions VALUES ('{name}', '{{}}')""",
    )
    assert await recovered_transfers(bank) == 1


@pytest.mark.parametrize("shard", [0, 1, 2])
async def test_a_deferred_constraint_on_one_shard_changes_none(shop, shard):
    await shop.agree(ACCOUNTS)
    with pytest.raises(asyncexec.ShardError, match="23505") as raised:
        async with shop.executor.transaction() as tx:
            await tx.run("DELETE FROM accounts")
            await tx.run("INSERT INTO entries VALUES ($1, 1), ($1, 1)", shard)
    assert raised.value.shard == f"s{shard}"
    await shop.assert_same_tables()


async def test_without_prepared_transactions(server):
    with Cluster() as cluster:
        script = "CREATE TABLE t AS SELECT {} AS a"
        dsns = [await cluster.create_database(f"d{n}", script.format(n)) for n in range(2)]
        async with asyncexec.connect(dsns, writable=True) as executor:
            with pytest.raises(
                asyncexec.UnsupportedError, match=r"max_prepared_transactions(?s:.*)atomic=False"
            ):
                await executor.run("UPDATE t SET a = a + 10")
            assert (await executor.run("UPDATE t SET a = 2 WHERE a = 1")).rowcount == 1
            assert (await executor.run("UPDATE t SET a = a + 10", atomic=False)).rowcount == 2
            async with executor.transaction(atomic=False) as tx:
                await tx.run("UPDATE t SET a = a + 10")
            assert await executor.fetchval("SELECT sum(a) FROM t") == 42


async def test_an_outcome_that_cannot_be_known_is_never_retried(shop, connect, link, server):
    await shop.shards[0].execute(
        """CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
           AS 'BEGIN PERFORM pg_sleep(0.2); RETURN NULL; END';
           CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON notes INITIALLY DEFERRED
           FOR EACH ROW EXECUTE FUNCTION slow()"""
    )
    faulty = await link(shop.dsns[0])
    executor = await connect([faulty.dsn], writable=True)
    writing = asyncio.create_task(executor.run("INSERT INTO notes VALUES ('x')"))
    await server.until_waiting(1)
    faulty.cut()
    with pytest.raises(asyncexec.UnknownOutcome):
        await writing
    await server.until(lambda backends: not backends)
    assert await executor.fetchval("SELECT count(*) FROM notes") == 1


@pytest.mark.parametrize("ending", ["timeout", "cancel", "lost answer"])
async def test_a_commit_that_is_slow_on_one_shard(shop, connect, link, server, ending):
    slow = 0 if ending == "lost answer" else 2
    await shop.shards[slow].execute(
        f"""CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep({0.2 if ending == "lost answer" else 60}); RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON notes INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION slow()"""
    )
    await shop.executor.run("INSERT INTO rates VALUES ('J', 1)")  # so that the first shard decides
    faulty = await link(shop.dsns[0])
    executor = await connect([faulty.dsn, *shop.dsns[1:]], writable=True)
    sql = "INSERT INTO notes (_shard) VALUES ('s0'), ('s1'), ('s2')"
    await executor.plan(sql)
    writing = asyncio.create_task(executor.run(sql, timeout=0.5 if ending == "timeout" else None))
    await server.until_waiting(1)
    if ending == "lost answer":
        faulty.cut()
        assert (await writing).rowcount == 3
    else:
        ending == "cancel" and writing.cancel()
        with pytest.raises(
            asyncio.CancelledError if ending == "cancel" else asyncexec.QueryTimeout
        ):
            await writing
    assert not await server.prepared()
    assert (
        await shop.on_each("SELECT count(*) FROM notes") == [[(int(ending == "lost answer"),)]] * 3
    )
