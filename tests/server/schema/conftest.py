import pytest

from tests.support.fleet import BY_K, Fleet


@pytest.fixture
def pair(shop_dsns, connect, session):
    """As `fleet`, but with two empty shards. Each has its catalog read again after all DDL."""

    async def opened(**options):
        oracle, *shards = [await session(dsn) for dsn in shop_dsns[:3]]
        made = Fleet(oracle, shards, shop_dsns[1:3])
        await made.fill("")
        made.executor = await connect(made.dsns, **{"writable": True, "placements": BY_K} | options)
        return made

    return opened
