import asyncio
import os
import signal
from asyncio.subprocess import PIPE
from contextlib import AsyncExitStack, asynccontextmanager

import psutil
import pytest

from asyncexec.cli import main
from tests.support.cli import COMMAND, child
from tests.support.raw_client import query, raw_client, sqlstates
from tests.support.servers import SLEEP, eventually


@asynccontextmanager
async def serving(*words):
    command = (*COMMAND, "serve", "--listen", "127.0.0.1:0", *words)
    async with child(*command, stdout=PIPE, stderr=PIPE) as process:
        yield (await process.stdout.readline()).decode().strip(), process


async def test_it_only_reads_and_drains_at_sigterm(dsns, oracle, tmp_path):
    (tmp_path / "a.toml").write_text(
        f"writable = true\nshards = {dsns!r}\n[server]\nmax_clients = 9"
    )
    count = "SELECT count(*) FROM orders"
    async with serving("--config", tmp_path / "a.toml") as (dsn, process):
        async with child("psql", "-XAt", dsn, "-c", count, stdout=PIPE) as psql:
            assert int(await psql.stdout.read()) == await oracle.connection.fetchval(count)
        async with raw_client(dsn) as client:
            client.send(query("DELETE FROM orders"))
            assert sqlstates(await client.replies()) == ["25006"]
            await client.rows("BEGIN")
            process.terminate()
            log = await process.stderr.readuntil(b"draining")
            assert await client.rows("SELECT 1") == [["1"]]
            await client.rows("COMMIT")
            assert await client.farewell() == "57P01"
        assert await process.wait() == 0
    assert log.count(b"'asyncexec' from 127.0.0.1") == 2 and client.dsn.password.encode() not in log


async def test_workers_share_a_port_their_cancels_and_their_activity(dsns, server):
    async with (
        serving(f"--shard={dsns[0]}", "--workers=2") as (dsn, process),
        AsyncExitStack() as stack,
    ):
        by_worker = {}
        while len(by_worker) < 2:
            client = await stack.enter_async_context(raw_client(dsn))
            by_worker[int.from_bytes(client.key[:4]) % 2] = client
        first, second = by_worker.values()
        for _ in range(6):  # each cancel goes to whichever worker the kernel chooses
            first.send(query(SLEEP))
            await server.until_waiting(1)
            running = [row[5] for row in await second.rows("SHOW asyncexec.activity")]
            assert "SELECT ? AS a FROM pg_sleep(?)" in running
            await first.cancel()
            assert sqlstates(await first.replies()) == ["57014"]
        workers = psutil.Process(process.pid).children()
        process.terminate()
        assert await second.farewell() == "57P01"
        assert await process.wait() == 0
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)


@pytest.mark.clients
async def test_a_worker_is_replaced_and_none_outlives_the_supervisor(dsns, server):
    async with serving(f"--shard={dsns[0]}", "--workers=2") as (dsn, process):
        os.kill(psutil.Process(process.pid).children()[0].pid, signal.SIGKILL)
        await process.stderr.readuntil(b"is started again")
        for _ in range(10):
            async with raw_client(dsn) as client:
                assert await client.rows("SELECT 1") == [["1"]]
        workers = psutil.Process(process.pid).children()
        process.kill()
        await eventually(lambda: all(not w.is_running() or w.status() == "zombie" for w in workers))


@pytest.mark.clients
async def test_psql_opens_on_the_demo():
    async with child(*COMMAND, "demo", "--psql", stdin=PIPE, stdout=PIPE) as process:
        output, _ = await process.communicate(b"SELECT count(*) FROM orders;")
    assert process.returncode == 0 and b" 100000\n" in output


@pytest.mark.parametrize(
    ("lines", "words", "complaint"),
    [
        ("", ["--listen=0.0.0.0:0"], "the server needs users and tls_certificate"),
        ("", ["--listen=nowhere"], "--listen takes HOST:PORT"),
        ("[server]\n\nmax_clients = 0", [], "line 4: max_clients must be a whole number"),
        (
            "[server.users.ada]\npasword = 'x'",
            [],
            'line 3: user "ada" has an unknown key "pasword"',
        ),
        ("[server]\npool_size = 3", [], "An option goes at the top of the file"),
        ("server = 5", [], "line 2: server must be a table"),
    ],
)
def test_a_mistake_is_named(tmp_path, capsys, lines, words, complaint):
    (path := tmp_path / "a.toml").write_text(f"shards = ['dbname=a']\n{lines}")
    arguments = main.parse(["serve", f"--config={path}", *words])
    assert asyncio.run(main.execute(main.load("serve"), arguments)) == 2
    assert complaint in capsys.readouterr().err
