"""pgbench creates its tables and runs its default script."""

import pytest

from tests.support.programs import run

BY_ID = {
    "pgbench_accounts": "aid",
    "pgbench_tellers": "tid",
    "pgbench_branches": "bid",
    "pgbench_history": "aid",
}
SUMS = """SELECT (SELECT sum(abalance) FROM pgbench_accounts),
    (SELECT sum(tbalance) FROM pgbench_tellers),
    (SELECT sum(bbalance) FROM pgbench_branches), sum(delta), count(*) FROM pgbench_history"""


def by_modulo(*keys):
    return [{"keys": one, "method": "modulo"} for one in keys]


async def run_and_add_up(shop, dsn, modes, clients, transactions):
    for mode in modes:
        options = f"-M {mode} -c {clients} -t {transactions} -n".split()
        assert "number of failed transactions: 0 " in await run("pgbench", *options, dsn)
    parts = [await shard.fetchrow(SUMS) for shard in shop.shards]
    *sums, count = (sum(filter(None, column)) for column in zip(*parts, strict=True))
    assert len(set(sums)) == 1
    assert count == len(modes) * clients * transactions


async def test_balances_add_up(pair, serve):
    shop = await pair(placements=by_modulo(BY_ID))
    dsn = (await serve(shop.executor)).dsn
    await run("pgbench", "-i", "-q", dsn)
    await run_and_add_up(shop, dsn, ["simple", "extended", "prepared"], 3, 2)


@pytest.mark.clients
@pytest.mark.parametrize(
    ("placements", "initially"),
    [
        (by_modulo(BY_ID), "-s 2"),
        (by_modulo(dict.fromkeys(BY_ID, "bid")), "-s 3 -I dtGvp"),
        (by_modulo({"pgbench_accounts": "aid"}), "--partitions 2"),
        ([], "--foreign-keys"),
    ],
)
async def test_balances_add_up_however_the_tables_lie(fleet, serve, placements, initially):
    shop = await fleet("", placements=placements)
    dsn = (await serve(shop.executor)).dsn
    await run("pgbench", "-i", "-q", *initially.split(), dsn)
    await run("pgbench", "-t", "1", dsn)  # which vacuums first
    await run("pgbench", "-i", "-q", *initially.split(), dsn)
    await run_and_add_up(shop, dsn, ["simple", "extended", "prepared"], 6, 20)
