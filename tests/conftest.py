import asyncio
import gc
import itertools
import os
import shutil
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack

import asyncpg
import pytest
import uvloop

import asyncexec
from asyncexec.testing import Cluster, Link
from tests.support.corpus import SCHEMA, keep_shard
from tests.support.fleet import BY_K, Fleet, T
from tests.support.servers import Oracle, Server, spool_files
from tests.support.shop import OPTIONS, TABLES, Shop
from tests.support.soak import SOAKING, share
from tests.support.sql import RULES, turn_off_everywhere

LOOPS = {"uvloop": uvloop.new_event_loop, "asyncio": asyncio.new_event_loop}
IN_MEMORY, ROOM_BYTES = "/dev/shm", 10 << 30
GC_ALLOCATIONS = 10_000  # between collections, which at Python's 700 take a twentieth of the time

_database_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--loop", choices=list(LOOPS), default="uvloop")
    parser.addoption(
        "--without",
        action="append",
        default=[],
        choices=RULES,
        help="a planner rule to turn off in every test",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "both_loops: run on uvloop and on the standard loop")
    config.addinivalue_line("markers", "needs_rule(name): skipped by --without=name")
    config.addinivalue_line("markers", "clients: slow, so left to `make test-clients`")
    config.addinivalue_line("markers", "slow: left to `make soak-tests`")
    config.addinivalue_line("markers", "one_in(n): its other cases are left to `make soak-tests`")
    gc.set_threshold(GC_ALLOCATIONS)
    if config.option.without:
        turn_off_everywhere(*config.option.without)
    # The programs that tests start would otherwise compile every module again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Creating and deleting databases takes much longer on a disk.
    if "TMPDIR" not in os.environ and os.access(IN_MEMORY, os.W_OK):
        if shutil.disk_usage(IN_MEMORY).free > ROOM_BYTES:
            os.environ["TMPDIR"] = tempfile.tempdir = IN_MEMORY


def pytest_collection_modifyitems(config, items):
    """What is marked as slow runs only in `make soak`, or when it is asked for with -m or -k."""
    if SOAKING or config.option.markexpr or config.option.keyword:
        return
    cases = defaultdict(list)
    for item in items:
        if not (item.get_closest_marker("clients") or item.get_closest_marker("slow")):
            cases[item.nodeid.partition("[")[0]].append(item)
    kept = set()
    for name, own in cases.items():
        marker = own[0].get_closest_marker("one_in")
        kept.update(share(own, min(marker.args[0], len(own)), name) if marker else own)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs_rule"):
        if (rule := marker.args[0]) in item.config.option.without:
            pytest.skip(f"it tests what {rule} does")
    # What has outlived a test is set aside, so that the collector looks only at the next test's.
    gc.collect()
    gc.freeze()


def pytest_asyncio_loop_factories(config, item):
    if item.get_closest_marker("both_loops"):
        return LOOPS
    return {config.option.loop: LOOPS[config.option.loop]}


@pytest.fixture(scope="session")
def cluster():
    with Cluster(
        settings={"autovacuum": "off", "jit": "off", "max_prepared_transactions": 60}
    ) as cluster:
        uvloop.run(cluster.create_database("oracle", SCHEMA))
        yield cluster


@pytest.fixture(scope="session")
def dsns(cluster):
    """Three shards that together hold the oracle's rows."""

    async def create():
        return [
            await cluster.create_database(f"shard{i}", SCHEMA + keep_shard(i, 3)) for i in range(3)
        ]

    return uvloop.run(create())


@pytest.fixture
async def server(cluster, caplog):
    """Watches the cluster, and fails a test that leaks a task, a backend, a file or an error."""
    loop = asyncio.get_running_loop()
    stray_errors = []
    loop.set_exception_handler(lambda _, context: stray_errors.append(context))
    watcher = Server(await asyncpg.connect(cluster.dsn(), ssl=False))
    try:
        yield watcher
        assert asyncio.all_tasks() == {asyncio.current_task()}
        await watcher.until(lambda backends: not backends)
        assert not spool_files()
        assert not await watcher.prepared()
        gc.collect()
        assert not stray_errors
        # The planner works around SQL of its own that a server refuses, and logs that.
        logged = [r for r in caplog.get_records("call") if r.name == "asyncexec.planner"]
        assert not [r.getMessage() for r in logged if r.levelname == "ERROR"]
    finally:
        await watcher.close()


@pytest.fixture
async def resources(server):
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def connect(resources, dsns):
    """`await connect(shards, **options)` gives an executor that is closed after the test."""

    async def opened(shards=None, **options):
        return await resources.enter_async_context(asyncexec.connect(shards or dsns, **options))

    return opened


@pytest.fixture
def serve(resources):
    """`await serve(executor, **options)` gives a running server, whose `dsn` clients can use."""

    async def opened(executor, **options):
        return await resources.enter_async_context(
            asyncexec.server.serve(executor, **{"port": 0} | options)
        )

    return opened


@pytest.fixture
def link(resources):
    async def opened(dsn, round_trip=0.0):
        return await resources.enter_async_context(Link(dsn, round_trip=round_trip))

    return opened


@pytest.fixture
def session(resources):
    """`await session(dsn)` gives a plain asyncpg connection."""

    async def opened(dsn):
        connection = await asyncpg.connect(dsn, server_settings={"application_name": "test"})
        resources.push_async_callback(connection.close)
        return connection

    return opened


@pytest.fixture
async def executor(connect):
    return await connect()


@pytest.fixture
async def oracle(cluster, session):
    return Oracle(await session(cluster.dsn("oracle")))


@pytest.fixture
def new_database(cluster):
    async def create(script=""):
        return await cluster.create_database(f"scratch{next(_database_numbers)}", script)

    return create


@pytest.fixture(scope="session")
def shop_dsns(cluster):
    async def create():
        return [await cluster.create_database(f"shop{name}") for name in ("", 0, 1, 2)]

    return uvloop.run(create())


@pytest.fixture
async def shop(shop_dsns, connect, session):
    oracle, *shards = connections = [await session(dsn) for dsn in shop_dsns]
    for connection in connections:
        await connection.execute(TABLES)
    return Shop(await connect(shop_dsns[1:], **OPTIONS), oracle, shards, shop_dsns[1:])


@pytest.fixture
def fleet(shop_dsns, connect, session):
    """`await fleet(script, **options)` gives a Fleet, by default with `t` placed by `k`."""

    async def opened(script=T, **options):
        oracle, *shards = [await session(dsn) for dsn in shop_dsns]
        made = Fleet(oracle, shards, shop_dsns[1:])
        await made.fill(script)
        made.executor = await connect(made.dsns, **{"writable": True, "placements": BY_K} | options)
        return made

    return opened
