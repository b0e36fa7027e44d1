"""Django's migrations and ORM, beside the same on one server."""

import asyncio
import sys

import pytest

from tests.support.programs import run

# The purchases and their tags follow their customers, and Django's own tables are not named.
PLACED = {
    "placements": [{"keys": {"store_customer": "id"}, "method": "modulo"}],
    "replicated": ["auth_user", "store_tag"],
}
EVERYTHING = "forwards log_in trade report inspect flush backwards forwards".split()


def django(dsn, *steps):
    return run(sys.executable, "-m", "tests.support.django_site", dsn, *steps)


async def test_a_site_migrates_and_trades(pair, serve):
    shop = await pair(**PLACED)
    output = await django((await serve(shop.executor)).dsn, "only_the_store", "trade")
    assert "23505 store_customer_email" in output
    assert "[('c5@x.org', 2, Decimal('19.50')), ('c4@x.org', 2, Decimal('18.00'))," in output
    counts = "SELECT count(*), (SELECT count(*) FROM django_migrations) FROM store_purchase"
    purchases, migrations = zip(
        *[await shard.fetchrow(counts) for shard in shop.shards], strict=True
    )
    assert sum(purchases) == 18 and all(purchases)
    assert migrations == (6, 0)


@pytest.mark.clients
@pytest.mark.parametrize("options", [PLACED, {"placements": []}], ids=["placed", "unplaced"])
async def test_a_site_sees_one_server(fleet, serve, shop_dsns, options):
    shop = await fleet("", **options)
    dsns = (await serve(shop.executor)).dsn, shop_dsns[0]
    ours, theirs = await asyncio.gather(*(django(dsn, *EVERYTHING) for dsn in dsns))
    assert ours == theirs


@pytest.mark.clients
async def test_each_tenant_migrates_by_itself(new_database, connect, serve):
    dsn = await new_database("CREATE SCHEMA t_a; CREATE SCHEMA t_b")
    tenants = await connect(
        {name: {"dsn": dsn, "schema": name} for name in ("t_a", "t_b")}, writable=True
    )
    theirs = await django(await new_database(), *EVERYTHING)
    for name in tenants.shards:
        assert await django((await serve(tenants.only(name))).dsn, *EVERYTHING) == theirs


@pytest.mark.clients
async def test_schemas_that_are_only_shards_are_one_server(new_database, connect, serve):
    dsn = await new_database("CREATE SCHEMA s_a; CREATE SCHEMA s_b")
    shards = {name: {"dsn": dsn, "schema": name} for name in ("s_a", "s_b")}
    executor = await connect(shards, writable=True, isolated=False, **PLACED)
    dsns = (await serve(executor.only(*shards))).dsn, await new_database()
    ours, theirs = await asyncio.gather(*(django(dsn, *EVERYTHING) for dsn in dsns))
    assert ours == theirs
