"""Whatever fails at whichever step of a commit, a transfer is whole or absent.

The three shards are clones of one server. Recovery is first run with too few of them.
`ASYNCEXEC_SOAK=1` fails over either shard at each step, with an early promotion and a late one.
"""

import os
import signal
from contextlib import ExitStack

import pytest

import asyncexec
from asyncexec.testing import Cluster, PgBouncer
from asyncexec.transactions import recovery
from tests.support import bank
from tests.support.bank import DECIDED, OPTIONS, STEPS, on, recover, transfer, transfers
from tests.support.soak import SOAKING

USE_IDS = "DO $$ BEGIN FOR n IN 1..9 LOOP PERFORM txid_current(); COMMIT; END LOOP; END $$"
FAILOVERS = [
    (step, shard, early)
    for number, step in enumerate(STEPS)
    for shard in (0, 1)
    for early in (False, True)
    if SOAKING or (shard == STEPS[step].shard and early == (number % 2 == 0))
]


class Servers(list):
    """The primaries, of which a failover replaces one."""

    def __init__(self, stack):
        self._stack = stack
        first = stack.enter_context(Cluster(settings=bank.SETTINGS))
        super().__init__([first, *(stack.enter_context(first.clone()) for _ in range(2))])

    @property
    def dsns(self):
        return [server.dsn() for server in self]

    def add_standby(self, shard):
        return self._stack.enter_context(self[shard].replica())

    async def promote(self, shard, standby):
        self[shard].__exit__()
        self[shard] = standby
        await standby.promote()


@pytest.fixture(scope="module")
def primaries():
    with ExitStack() as stack:
        yield Servers(stack)


@pytest.fixture
async def servers(primaries, monkeypatch):
    # A clone's own transaction may have the decider's id, and be waited for.
    monkeypatch.setattr(recovery, "_PATIENCE_SECONDS", 0.5)
    await bank.open_accounts(primaries.dsns)
    return primaries


async def recovered(dsns):
    await bank.recover_with_too_few(dsns)
    assert set(await recover(dsns)) <= {"committed", "rolled back"}
    return await transfers(dsns)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.one_in(6)
async def test_the_writer_is_killed(servers, step):
    await bank.kill_at(step, servers.dsns)
    assert await recovered(servers.dsns) == (step in DECIDED)
    assert await bank.decisions(servers.dsns[0]) == 0


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.one_in(2)
async def test_the_poolers_link_is_cut(servers, step):
    shard, dsns = STEPS[step].shard, servers.dsns
    async with bank.linked(dsns) as links:
        with PgBouncer(servers[shard], server_port=links[shard].port) as pooler:
            pooled = [*dsns[:shard], pooler.dsn(), *dsns[shard + 1 :]]
            async with asyncexec.connect(pooled, **OPTIONS) as executor:
                writing = await bank.start_until(step, links, transfer(executor))
                links[shard].cut()
                links[shard].resume()
                assert await bank.possible_after(writing) == {step in DECIDED}
    assert await transfers(dsns) == (step in DECIDED)  # with no need of a recovery


@pytest.mark.parametrize(("step", "shard", "early"), FAILOVERS)
@pytest.mark.one_in(3)
async def test_a_primary_fails_over(servers, step, shard, early):
    """The standby is promoted before the writer asks again, or after a recovery has reached it."""
    standby, dsns = servers.add_standby(shard), servers.dsns
    dsns[shard] = bank.either(servers[shard], standby)
    await bank.require_standby(servers[shard])
    async with bank.linked(dsns) as links:
        addresses = [link.dsn for link in links]
        async with asyncexec.connect(addresses, **OPTIONS) as executor:
            writing = await bank.start_until(step, links, transfer(executor))
            servers[shard].crash()
            if early:
                await servers.promote(shard, standby)
            links[shard].cut()
            links[STEPS[step].shard].resume()
            possible = await bank.possible_after(writing)
        if not early:
            with pytest.raises(asyncexec.ShardUnavailable, match="standby"):
                await recover(addresses)
            await servers.promote(shard, standby)
        assert await recovered(servers.dsns) in possible
        assert step not in DECIDED or await transfers(servers.dsns) == 1
        assert await recover(addresses) == []
    assert await bank.decisions(servers.dsns[0]) == 0


async def test_a_promoted_standby_lacks_the_decision_and_reuses_its_id(servers):
    standby = servers.add_standby(0)
    await standby.caught_up()
    standby.stop()
    await bank.die_at("after the decision", servers.dsns)
    servers[0].crash()
    standby.start()
    await servers.promote(0, standby)
    await standby.execute(USE_IDS)
    assert await recovered(servers.dsns) == 0


async def test_a_promoted_standby_that_lacks_its_part_is_reported(servers):
    standby, dsns = servers.add_standby(1), servers.dsns
    await standby.caught_up()
    standby.stop()
    dsns[1] = bank.either(servers[1], standby)
    async with (
        bank.linked(dsns) as links,
        asyncexec.connect([link.dsn for link in links], **OPTIONS) as executor,
    ):
        writing = await bank.start_until("before finishing", links, transfer(executor))
        servers[1].crash()
        standby.start()
        await servers.promote(1, standby)
        await standby.execute(USE_IDS)
        links[1].cut()
        links[1].resume()
        with pytest.raises(asyncexec.UnknownOutcome, match="may lack its part"):
            await writing


async def assert_recovery_misses_the_standby(executor, monkeypatch):
    with monkeypatch.context() as impatient:
        impatient.setattr(recovery, "_STANDBY_SECONDS", 0.1)
        with pytest.raises(asyncexec.ShardUnavailable, match="not replicated"):
            await executor.recover()


async def test_a_decision_waits_for_its_standby(servers, monkeypatch):
    """It is seen on the primary, and then lost in a failover. No other shard may have followed."""
    standby = servers.add_standby(0)
    await bank.require_standby(servers[0])
    standby.stop()
    async with asyncexec.connect(servers.dsns, **OPTIONS) as executor:
        with pytest.raises(asyncexec.UnknownOutcome, match="not replicated"):
            await bank.cancelled_in_the_wait(servers[0], transfer(executor))
        await assert_recovery_misses_the_standby(executor, monkeypatch)
    servers[0].crash()
    standby.start()
    await servers.promote(0, standby)
    assert await recovered(servers.dsns) == 0


async def test_a_decision_is_kept_until_the_others_ends_are_replicated(servers, monkeypatch):
    standby = servers.add_standby(1)
    await bank.require_standby(servers[1])
    async with (
        bank.linked(servers.dsns) as links,
        asyncexec.connect([link.dsn for link in links], **OPTIONS) as executor,
    ):
        writing = await bank.start_until("before finishing", links, transfer(executor))
        standby.stop()
        links[1].resume()
        result = await bank.cancelled_in_the_wait(servers[1], writing)
        assert "not replicated" in str(result.failures["s1"])
        await assert_recovery_misses_the_standby(executor, monkeypatch)
    servers[1].crash()
    standby.start()
    await servers.promote(1, standby)
    servers[0].stop()  # so that only the stored decision can tell
    servers[0].start()
    assert await recovered(servers.dsns) == 1


async def test_a_decider_whose_backend_crashed_reuses_the_id(servers):
    """The postmaster lives on, and the transaction that had the id left no trace."""
    dsn = servers.dsns[0]

    reset = "SELECT stats_reset::text FROM pg_stat_bgwriter"
    before = await on(dsn, reset)

    async def crash():
        pid = await on(dsn, "SELECT pid FROM pg_stat_activity WHERE backend_xid IS NOT NULL")
        os.kill(pid, signal.SIGKILL)

    await bank.die_at("before the decision", servers.dsns, before=crash)
    await bank.until(dsn, f"({reset}) <> '{before}'")
    await on(dsn, USE_IDS)
    assert await recovered(servers.dsns) == 0


@pytest.mark.parametrize("finished", [False, True])
async def test_version_1_is_not_misled_by_a_clone(servers, finished):
    """Its participants look alike, and a shorter list gives the decider's name to one of them."""
    name = await bank.leave_version_1(servers.dsns, decided=True)
    if finished:
        await on(servers.dsns[2], f"COMMIT PREPARED '{name}:2'")
    assert await recovered(servers.dsns) == 1
