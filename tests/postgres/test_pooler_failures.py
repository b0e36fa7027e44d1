"""Behind PgBouncer a failure has the cause, and the failover, that it has without."""

import asyncio

import pytest
import uvloop

import asyncexec
from asyncexec.nodes import ForeignScan
from asyncexec.testing import Cluster, PgBouncer
from tests.support.servers import first_column

PORT = ForeignScan("s0", "SELECT current_setting('port')::int")


@pytest.fixture(scope="module")
def servers():
    with Cluster() as primary:
        uvloop.run(primary.execute("CREATE TABLE t AS SELECT 1 AS a"))
        with primary.replica() as replica:
            yield primary, replica


@pytest.fixture
def pooler(resources):
    return lambda cluster, **settings: resources.enter_context(
        PgBouncer(cluster, settings=settings)
    )


async def refusal(executor, query=PORT):
    with pytest.raises(asyncexec.ShardUnavailable) as raised:
        await executor.run(query, timeout=30)
    return raised.value.sqlstate, raised.value.message


@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.one_in(2)
async def test_failover_and_back(servers, pooler, connect, writable):
    primary, replica = servers
    primary.start()
    first, second = pooler(primary, server_login_retry=0.2), pooler(replica)
    shard = {"dsn": first.dsn(), "replicas": [second.dsn()]}
    sql = "SELECT current_setting('port')::int FROM t"
    warm, cold = [await connect([shard], writable=writable) for _ in range(2)]
    ports = f":{first.port},127.0.0.1:{second.port}/"
    either = await connect([first.dsn().replace(f":{first.port}/", ports)])
    assert await warm.fetchval(sql) == primary.port
    primary.stop()
    for executor in (warm, cold, either):
        assert await executor.fetchval(sql, timeout=30) == replica.port
    assert warm.stats().pools[0].failovers
    if writable:
        assert (await refusal(warm, "UPDATE t SET a = 2"))[0] == "08001"
    primary.start()
    async with asyncio.timeout(30):
        while await warm.fetchval(sql) != primary.port:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def test_refused_logins_are_named(cluster, pooler, connect, new_database):
    closed = (await new_database()).rpartition("/")[2]
    await cluster.execute(f"ALTER DATABASE {closed} ALLOW_CONNECTIONS off")
    bouncer = pooler(cluster)
    for change, state, words in [
        (lambda dsn: dsn.replace(cluster.password, "no"), "28P01", "password authentication"),
        (lambda dsn: dsn.replace("//postgres:", "//nobody:"), "28P01", 'user "nobody"'),
        (lambda dsn: dsn + "_not", "3D000", "does not exist"),
        (lambda dsn: dsn.removesuffix("postgres") + closed, "55000", "not currently accepting"),
    ]:
        for dsn in (cluster.dsn(), bouncer.dsn()):
            executor = await connect([change(dsn)])
            for query in (PORT, "SELECT 1"):
                found, message = await refusal(executor, query)
                assert found == state and words in message


async def test_a_dropped_database_is_named(cluster, pooler, connect, new_database):
    name = (await new_database()).rpartition("/")[2]
    bouncer = pooler(cluster)
    warm, cold = [await connect([bouncer.dsn(name)]) for _ in range(2)]
    assert first_column(await warm.run(PORT)) == [cluster.port]
    await cluster.execute(f"DROP DATABASE {name} WITH (FORCE)")
    for executor in (warm, cold, warm):
        state, message = await refusal(executor)
        assert state == "3D000" and f'"{name}" does not exist' in message, message


async def test_a_pooler_that_takes_few_clients_is_waited_for(cluster, pooler, connect):
    executor = await connect([pooler(cluster, max_client_conn=3).dsn()])
    slow = ForeignScan("s0", "SELECT pg_sleep(0.1)::text")
    assert all(r.rowcount for r in await asyncio.gather(*(executor.run(slow) for _ in range(20))))
