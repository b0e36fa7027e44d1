"""Commits and recovery with poolers, roles, publications, standbys and the older format."""

import asyncio
from contextlib import asynccontextmanager

import asyncpg
import pytest
import uvloop

import asyncexec
from asyncexec.postgres.ledger import FIRST_OBJECT
from asyncexec.testing import Cluster, Link, PgBouncer
from asyncexec.transactions import commit, recovery
from tests.support import bank
from tests.support.bank import (
    GRANTS,
    OPTIONS,
    SLOW_COMMIT,
    TABLE,
    on,
    recover,
    transfer,
    transfers,
    until,
    waiting_for,
)
from tests.support.servers import PATIENCE_SECONDS

ROLES = """CREATE ROLE app; CREATE ROLE other;
CREATE ROLE member LOGIN NOINHERIT PASSWORD '{}' IN ROLE app, other"""
PAY = "UPDATE accounts SET balance = balance + 1 WHERE id = 0"


@pytest.fixture(scope="module")
def servers():
    """The second is a clone of the first, which has since gained two databases."""
    with Cluster(settings={**bank.SETTINGS, "wal_level": "logical"}) as first:
        uvloop.run(first.execute(ROLES.format(first.password)))
        with first.clone() as second:
            for name in ("subscriber", "third"):
                uvloop.run(first.create_database(name))
            yield first, second


@pytest.fixture
async def dsns(servers, monkeypatch):
    monkeypatch.setattr(recovery, "_PATIENCE_SECONDS", 0.5)
    return await bank.open_accounts([server.dsn() for server in servers])


@asynccontextmanager
async def slow_commit(dsn):
    """A commit there waits until the block ends."""
    gate = await asyncpg.connect(dsn)
    try:
        await gate.execute(f"SELECT pg_advisory_lock(1); {SLOW_COMMIT}")
        yield
    finally:
        await gate.close()


async def in_a_transaction(executor, **manner):
    async with executor.transaction(**manner) as tx:
        await tx.run(PAY)


ON_ONE_SHARD = {
    "a statement": lambda executor, **manner: executor.run(PAY, **manner),
    "a transaction": in_a_transaction,
    "atomic=False": lambda executor, **manner: transfer(executor, atomic=False, **manner),
    "each": lambda executor, **manner: executor.only("s0").each(PAY, **manner),
    "each by itself": lambda e, **manner: e.only("s0").each(PAY, atomic=False, **manner),
    "a procedure": lambda e, **manner: e.only("s0").each("CALL pay()", atomic=False, **manner),
    "a function": lambda e, **manner: e.run(
        asyncexec.nodes.ForeignScan("s0", "SELECT paid()"), **manner
    ),
}
ROUTINES = f"""CREATE PROCEDURE pay() LANGUAGE plpgsql AS 'BEGIN COMMIT; {PAY}; END';
CREATE FUNCTION paid() RETURNS int LANGUAGE sql AS '{PAY} RETURNING 1'"""


async def test_a_poolers_error_is_no_outcome(servers, dsns):
    await on(dsns[0], ROUTINES)
    for write in ON_ONE_SHARD.values():
        before = await on(dsns[0], "SELECT balance FROM accounts")
        async with Link(dsns[0]) as link, standby_away(servers[0]):
            with PgBouncer(servers[0], server_port=link.port) as pooler:
                async with asyncexec.connect([pooler.dsn(), dsns[1]], **OPTIONS) as executor:
                    writing = asyncio.ensure_future(write(executor))
                    await until(dsns[0], waiting_for("SyncRep"))
                    link.cut()
                    with pytest.raises(asyncexec.UnknownOutcome):
                        await writing
        await until(dsns[0], f"balance <> {before} FROM accounts")


async def test_a_decision_outlasts_the_poolers_link(servers, dsns, monkeypatch):
    monkeypatch.setattr(commit, "_SECOND_TRY_SECONDS", PATIENCE_SECONDS)
    async with Link(dsns[0]) as link:
        with PgBouncer(servers[0], server_port=link.port) as pooler:
            async with asyncexec.connect([pooler.dsn(), dsns[1]], **OPTIONS) as executor:
                async with slow_commit(dsns[0]):
                    writing = asyncio.ensure_future(transfer(executor))
                    await until(dsns[0], waiting_for("advisory"))
                    asked_again = link.stall_at(b"pg_locks", answered=True)
                    link.cut()
                    await asked_again
                link.resume()
                await writing
    assert await transfers(dsns) == 1


@pytest.mark.parametrize("shard", [0, 1], ids=["the decision", "the prepare"])
async def test_a_backend_is_terminated_in_the_commit(dsns, shard, monkeypatch):
    monkeypatch.setattr(commit, "_SECOND_TRY_SECONDS", PATIENCE_SECONDS)
    async with asyncexec.connect(dsns, **OPTIONS) as executor, slow_commit(dsns[shard]):
        writing = asyncio.ensure_future(transfer(executor))
        ended = "pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'advisory'"
        await until(dsns[shard], ended)
        with pytest.raises(asyncexec.ShardUnavailable, match="nothing was committed"):
            await writing
    assert await transfers(dsns) == 0


@pytest.mark.parametrize("reachable", [True, False])
async def test_a_prepare_that_outlives_its_connection(dsns, monkeypatch, reachable):
    monkeypatch.setattr(commit, "_SECOND_TRY_SECONDS", PATIENCE_SECONDS if reachable else 0.1)
    async with Link(as_member(dsns[1])) as link:
        shards = [dsns[0], link.dsn]
        async with (
            asyncexec.connect(shards, **OPTIONS, settings={"role": "app"}) as executor,
            slow_commit(dsns[1]),
        ):
            writing = asyncio.ensure_future(transfer(executor))
            await until(dsns[1], waiting_for("advisory"))
            link.cut()
            reachable or link.stall()
            with pytest.raises(asyncexec.ShardUnavailable, match="nothing was committed") as raised:
                await writing
    await until(dsns[1], "count(backend_xid) = 0 FROM pg_stat_activity")
    assert ("may stay prepared on s1" in str(raised.value)) != reachable
    assert await recover(dsns) == ([] if reachable else ["rolled back"])
    assert await transfers(dsns) == 0


@asynccontextmanager
async def standby_away(*primaries):
    try:
        for primary in primaries:
            await bank.require_standby(primary, present=False)
        yield
    finally:
        for primary in primaries:
            await bank.require_no_standby(primary)


async def test_a_cancelled_wait_for_the_standby_on_one_shard(servers, dsns):
    await on(dsns[0], ROUTINES)
    quiet = [f"{dsn}?client_min_messages=error" for dsn in dsns]
    async with asyncexec.connect(quiet, **OPTIONS) as executor, standby_away(servers[0]):
        for write in ON_ONE_SHARD.values():
            with pytest.raises(asyncexec.UnknownOutcome, match="not replicated"):
                await bank.cancelled_in_the_wait(servers[0], write(executor))
        for write in ON_ONE_SHARD.values():
            with pytest.raises(asyncexec.UnknownOutcome, match="not replicated"):
                await timed_out_in_the_wait(write, executor)


async def timed_out_in_the_wait(write, executor):
    """On a busy machine, a short time may run out before the commit."""
    for timeout in (0.1, 1):
        try:
            return await write(executor, timeout=timeout)
        except asyncexec.QueryTimeout as error:
            if "replicated" in str(error):
                raise
    return await write(executor, timeout=10)


async def test_a_timeout_while_a_prepare_waits_for_the_standby(servers, dsns):
    async with asyncexec.connect(dsns, **OPTIONS) as executor:
        await transfer(executor)
        async with standby_away(*servers):
            with pytest.raises(asyncexec.QueryTimeout, match=r"not replicated.*nothing was commit"):
                await timed_out_in_the_wait(transfer, executor)
            assert await transfers(dsns) == 1


async def test_a_timeout_while_the_decision_waits_for_the_standby(servers, dsns, monkeypatch):
    monkeypatch.setattr(commit, "_SECOND_TRY_SECONDS", 0.2)
    async with asyncexec.connect(dsns, **OPTIONS) as executor:
        await transfer(executor)
        async with standby_away(servers[0]):
            with pytest.raises(asyncexec.UnknownOutcome, match=r"not replicated(?s:.*)recover"):
                await timed_out_in_the_wait(transfer, executor)
    assert await recover(dsns) == ["committed"]
    assert await transfers(dsns) == 2


def as_member(dsn):
    return dsn.replace("//postgres:", "//member:")


@pytest.mark.parametrize("table", ["none", "granted", "made by the role", "closed"])
@pytest.mark.parametrize("how", ["settings", "the DSN", "a statement"])
@pytest.mark.one_in(3)
async def test_roles(dsns, how, table):
    """The user inherits nothing from the role, which a deferred trigger must still see."""
    scripts = {"granted": TABLE + GRANTS, "closed": TABLE}
    grant = "GRANT {} TO app" if table == "made by the role" else "REVOKE {} FROM app"
    for dsn in dsns:
        await on(
            dsn,
            f"""{scripts.get(table, "")}; {grant.format("CREATE ON DATABASE postgres")};
                CREATE FUNCTION who() RETURNS trigger LANGUAGE plpgsql
                AS $$ BEGIN ASSERT current_user = 'app'; RETURN NULL; END $$;
                CREATE CONSTRAINT TRIGGER who AFTER UPDATE ON accounts INITIALLY DEFERRED
                FOR EACH ROW EXECUTE FUNCTION who()""",
        )
    members = list(map(as_member, dsns))
    suffixes = {"the DSN": "?options=-crole%3Dapp", "a statement": "?options=-crole%3Dother"}
    shards = [dsn + suffixes.get(how, "") for dsn in members]
    options = {"settings": {"role": "app"}} if how == "settings" else {}
    async with asyncexec.connect(shards, **OPTIONS, **options, pool_size=1) as executor:
        before = await executor.fetchval("SELECT current_user FROM accounts WHERE id = 1")
        async with executor.transaction() as tx:
            if how == "a statement":
                await tx.each("SET ROLE app")
            await transfer(tx)
        assert await executor.fetchval("SELECT current_user FROM accounts WHERE id = 1") == before
        assert await transfers(dsns) == 1
        await until(
            dsns[0],
            "count(*) = 0 FROM pg_stat_activity WHERE state = 'active' AND usename = 'member'",
        )
        assert await bank.decisions(dsns[0]) == 0
    if how == "settings":
        for step, outcome in (
            ("before the decision", "rolled back"),
            ("before finishing", "committed"),
        ):
            await bank.die_at(step, members, **options)
            assert await recover(members, settings={"role": "other"}) == [outcome]
        assert (await transfers(dsns), await bank.decisions(dsns[0])) == (2, 0)


async def test_a_role_does_not_stay_on_a_poolers_server(servers, dsns):
    """Not even if COMMIT PREPARED fails, as here, where a recovery has done it first."""
    state = "SELECT current_user || current_setting('exit_on_error') || current_setting('work_mem')"
    with PgBouncer(
        servers[1], settings={"default_pool_size": 1}, connect_query="SET work_mem = '9MB'"
    ) as pooler:
        async with (
            bank.linked([dsns[0], pooler.dsn()]) as links,
            asyncexec.connect(
                [link.dsn for link in links], **OPTIONS, settings={"role": "app"}
            ) as executor,
        ):
            for overtaken in (False, True):
                writing = await bank.start_until("before finishing", links, transfer(executor))
                assert not overtaken or await recover(dsns) == ["committed"]
                links[1].resume()
                assert not (await writing).failures
                other = await asyncpg.connect(pooler.dsn(), statement_cache_size=0)
                async with other.transaction():
                    assert await other.fetchval(state) == "postgresoff9MB"
                await other.close()
    assert await transfers(dsns) == 2


PUBLISHED = "SELECT array_agg(tablename::text ORDER BY tablename) FROM pg_publication_tables"


@pytest.mark.parametrize("table", ["none", "made since", "in a published schema"])
async def test_a_subscriber_goes_on(servers, dsns, table):
    first, subscriber = servers[0], servers[0].dsn("subscriber")
    tables = "ALL TABLES"
    if table == "in a published schema" and await on(
        dsns[0], "SELECT to_regclass('pg_publication_namespace')"
    ):
        await on(dsns[0], "CREATE SCHEMA asyncexec")
        tables = "TABLES IN SCHEMA public, asyncexec"
    await on(
        subscriber,
        "DROP TABLE IF EXISTS accounts; CREATE TABLE accounts (id int PRIMARY KEY, balance int); INSERT INTO accounts VALUES (0, 100)",
    )
    await on(dsns[0], f"CREATE PUBLICATION everything FOR {tables}")
    await on(dsns[0], "SELECT pg_create_logical_replication_slot('everything', 'pgoutput')")
    await on(
        subscriber,
        f"""CREATE SUBSCRIPTION everything CONNECTION '{dsns[0]}' PUBLICATION everything
            WITH (create_slot = false, copy_data = false)""",
    )
    try:
        if table == "made since":
            await on(dsns[0], TABLE)
        published = await on(dsns[0], PUBLISHED)
        await bank.die_at("after the decision", dsns)
        first.crash()
        first.start()
        assert await recover(dsns) == ["committed"]
        async with asyncexec.connect(dsns, **OPTIONS) as executor:
            await transfer(executor)
        assert await on(dsns[0], PUBLISHED) == published
        await until(subscriber, "balance = 98 FROM accounts")
        await until(
            dsns[0], f"count(*) = 0 FROM pg_largeobject_metadata WHERE oid < {FIRST_OBJECT}"
        )
        assert await transfers(dsns) == 2
    finally:
        await on(subscriber, "DROP SUBSCRIPTION everything")
        await on(dsns[0], "DROP PUBLICATION everything")


async def test_a_publication_that_is_newer_than_the_connection(dsns):
    async with asyncexec.connect(dsns, **OPTIONS) as executor:
        await transfer(executor)
        await on(dsns[0], "DROP SCHEMA asyncexec CASCADE; CREATE PUBLICATION p FOR ALL TABLES")
        try:
            await transfer(executor)
            assert await on(dsns[0], PUBLISHED) == ["accounts"]
        finally:
            await on(dsns[0], "DROP PUBLICATION p")
    assert await transfers(dsns) == 2


async def test_recovery_leaves_a_live_writer_alone(dsns):
    async with (
        bank.linked(dsns) as links,
        asyncexec.connect([link.dsn for link in links], **OPTIONS) as executor,
    ):
        writing = await bank.start_until("before the decision", links, transfer(executor))
        assert [await recover(dsns[1:]), await recover(dsns)] == [["unknown"], ["running"]]
        links[0].resume()
        await writing
    assert await transfers(dsns) == 1


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_lost_answer_is_not_misread_after_a_recovery(servers, dsns, restarts):
    async with (
        bank.linked(dsns) as links,
        asyncexec.connect([link.dsn for link in links], **OPTIONS) as executor,
    ):
        writing = await bank.start_until("after the decision", links, transfer(executor))
        assert await recover(dsns) == ["committed"]
        if restarts:
            servers[0].stop()
            servers[0].start()
        links[0].cut()
        links[0].resume()
        assert await bank.possible_after(writing) == ({0, 1} if restarts else {1})
    assert await transfers(dsns) == 1


@pytest.mark.parametrize("step", ["before the decision", "after the decision"])
async def test_renamed_and_reordered_shards_are_recovered(servers, dsns, step):
    async with bank.linked(dsns) as links:
        addresses = [link.dsn for link in links]
        async with asyncexec.connect(addresses, **OPTIONS) as executor:
            writing = await bank.start_until(step, links, transfer(executor))
            servers[0].crash()
            links[0].cut()
            links[0].resume()
            assert await bank.possible_after(writing) == {0, 1}
        servers[0].start()
        await recover({"s0": addresses[1], "renamed": addresses[0]})
    assert (await transfers(dsns), await bank.decisions(dsns[0])) == (step in bank.DECIDED, 0)


@pytest.mark.parametrize("decided", [False, True])
@pytest.mark.parametrize("shards", ["clones", "unrelated and renamed"])
async def test_version_1_is_recovered(servers, dsns, shards, decided):
    if shards == "clones":
        dsns = await bank.open_accounts([*dsns, servers[0].dsn("third")])
    else:
        dsns = await bank.open_accounts([servers[0].dsn("third"), *dsns])
    await bank.leave_version_1(dsns, decided=decided, role="app")
    members = list(map(as_member, dsns))
    for dsn in members:
        assert set(await recover([dsn])) <= {"unknown"}
    named = members if shards == "clones" else dict(zip("xyz", members[::-1], strict=True))
    assert await recover(named) == ["committed" if decided else "rolled back"] * 2
    assert (await transfers(dsns), await bank.decisions(dsns[0])) == (decided, 0)
