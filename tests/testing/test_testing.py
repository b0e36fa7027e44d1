"""The throwaway cluster, the link, and the demo that uses them."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time

import asyncpg
import pytest

import asyncexec
from asyncexec.testing import Cluster
from tests.support.servers import PATIENCE_SECONDS, eventually


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_the_server_is_unprivileged_and_on_loopback(cluster, session):
    connection = await session(cluster.dsn())
    assert await connection.fetchval("SHOW listen_addresses") == "127.0.0.1"
    assert os.stat(f"/proc/{connection.get_server_pid()}").st_uid != 0


async def test_a_cluster_restarts_with_its_data_and_then_goes_away():
    with Cluster(settings={"work_mem": "7MB"}) as cluster:
        dsn = await cluster.create_database('odd "name/', "CREATE TABLE t AS SELECT 1 AS a")
        cluster.stop()
        assert not listens(cluster.port)
        cluster.start()
        connection = await asyncpg.connect(dsn)
        row = await connection.fetchrow(
            "SELECT a, current_setting('work_mem'), current_setting('data_directory') FROM t"
        )
        await connection.close()
    assert row[:2] == (1, "7MB")
    assert not listens(cluster.port) and not await asyncio.to_thread(os.path.exists, row[2])


async def test_a_replica_streams_through_stops_and_crashes_and_then_goes_away():
    async def read(server, sql="SELECT count(*), pg_is_in_recovery() FROM t"):
        connection = await asyncpg.connect(server.dsn("db"))
        try:
            return tuple(await connection.fetchrow(sql))
        finally:
            await connection.close()

    with Cluster() as primary, primary.replica() as replica:
        await primary.create_database("db", "CREATE TABLE t AS SELECT 1 AS a")
        await replica.caught_up()
        assert await read(replica) == (1, True)
        for count, halt in enumerate([replica.stop, replica.crash, primary.crash], 2):
            halt()
            assert not listens(halt.__self__.port)
            primary.start()
            await primary.execute("INSERT INTO t VALUES (1)", "db")
            replica.start()
            await replica.caught_up()
            assert (await read(replica), await read(primary)) == ((count, True), (count, False))
        [directory] = await read(replica, "SHOW data_directory")
    assert not listens(replica.port) and not await asyncio.to_thread(os.path.exists, directory)


def test_a_cluster_that_cannot_start_says_why(tmp_path):
    with pytest.raises(asyncexec.ConfigurationError, match="has no initdb"):
        Cluster(binaries=tmp_path)
    cluster = Cluster(settings={"no_such_setting": 1})
    with pytest.raises(asyncexec.ResourceError, match="no_such_setting"), cluster:
        pass
    assert not cluster._directory.exists()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_a_cluster_is_cleaned_up_however_its_process_ends(ending):
    program = """
import signal, time
from asyncexec.testing import Cluster
signal.signal(signal.SIGINT, signal.default_int_handler)
with Cluster() as cluster:
    print(cluster.port, cluster._directory, flush=True)
    time.sleep(60)
"""
    command = [sys.executable, "-c", program]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(command, text=True, **options) as process:
        port, directory = process.stdout.readline().split()
        assert listens(int(port))
        os.killpg(process.pid, ending)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while os.path.exists(directory) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not os.path.exists(directory) and not listens(int(port))


@pytest.mark.both_loops
async def test_a_link_delays_counts_stalls_and_cuts(cluster, link, server):
    wire = await link(cluster.dsn(), round_trip=0.03)
    connection = await asyncpg.connect(wire.dsn)
    sent, received, started = wire.bytes_to_server, wire.bytes_to_client, time.perf_counter()
    await connection.execute("SELECT repeat('x', 10000000)")
    assert time.perf_counter() - started >= 0.03
    assert wire.bytes_to_server - sent == len("Q....SELECT repeat('x', 10000000)\0")
    assert 0 < wire.bytes_to_client - received - 10_000_000 < 100

    wire.stall()
    query = asyncio.create_task(connection.fetchval("SELECT 1"))
    assert not (await asyncio.wait([query], timeout=0.15))[0]
    wire.resume()
    assert await query == 1

    wire.cut()
    await eventually(connection.is_closed)
    await server.until(lambda backends: not backends)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.one_in(2)
def test_the_demo(encoding):
    command = [sys.executable, "-m", "asyncexec", "demo"]
    environment = {**os.environ, "PYTHONIOENCODING": encoding}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    assert done.stderr == ""
    for part in (
        "ForeignScan on tokyo",
        "19999831.48",
        "In turn",
        "Concurrently",
        "The same answer",
    ):
        assert part in done.stdout
