"""The programs in examples/, each as its own process."""

import asyncio
import csv
import json
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest

from tests.support.documents import EXAMPLES
from tests.support.servers import PATIENCE_SECONDS

SERVICE = EXAMPLES / "web" / "service.py"
APPLICATION = EXAMPLES / "saas" / "run.py"
ORDERS = """CREATE TABLE orders AS
            SELECT id::int8, id % 7 AS customer_id, 1.5 AS total,
                   '<b>' || repeat('x', 200) AS status
            FROM generate_series({first}, 200000, 2) id"""


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
@pytest.mark.one_in(3)
def test_an_example_prints_what_it_says_it_does(example):
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    promised = example.read_text().partition("# Prints:\n")[2]
    assert promised and done.stdout == promised.replace("# ", "")


@pytest.mark.skipif(not APPLICATION.exists(), reason="these are an earlier release's examples")
@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--serve"], marks=pytest.mark.clients)], ids=str
)
def test_an_application_does_the_same_on_one_server_and_on_three(flags):
    command = [sys.executable, APPLICATION, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" same\n") == 12 and "22 tables" in done.stdout


@asynccontextmanager
async def serving(*arguments):
    command = (sys.executable, SERVICE, "--port=0", *arguments)
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    try:
        url = (await process.stdout.readline()).decode().strip()
        async with httpx.AsyncClient(
            base_url=url, timeout=PATIENCE_SECONDS, trust_env=False
        ) as web:
            yield web
        process.send_signal(signal.SIGINT)
        await asyncio.wait_for(process.communicate(), PATIENCE_SECONDS)
        assert process.returncode == 0
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()


def all_idle(backends):
    return all(backend["state"] == "idle" for backend in backends)


@pytest.mark.slow
async def test_the_service_serves_throwaway_shards():
    async with serving() as web:
        page = (await web.get("/")).text
        assert "<td>eu</td><td>50000</td>" in page and "Without" not in page
        header, *rows = csv.reader((await web.get("/orders.csv?after=10")).text.splitlines())
        assert header == ["id", "customer_id", "status", "total"]
        assert sorted(int(row[0]) for row in rows) == list(range(11, 100_001))
        assert (await web.get("/orders.csv?after=100000")).text == ",".join(header) + "\n"
        assert (await web.get("/orders.csv?after=x")).status_code == 422


@pytest.mark.slow
async def test_an_export_stops_with_its_client(server, new_database, session, cluster, tmp_path):
    shards = [await new_database(ORDERS.format(first=first)) for first in (1, 2)]
    config = tmp_path / "shards.toml"
    config.write_text(f"[shards]\neu = {json.dumps(shards[0])}\nus = {json.dumps(shards[1])}\n")
    async with serving(f"--config={config}") as web:
        page = (await web.get("/")).text
        assert "&lt;b&gt;" in page and "<b>" not in page

        # A client that stops reading holds the shards back, and frees them by leaving.
        async with web.stream("GET", "/orders.csv"):
            await server.until(lambda all_: any(b["wait_event"] == "ClientWrite" for b in all_))
        await server.until(all_idle)

        # So does one that leaves while there is nothing to send it.
        blocker = await session(shards[1])
        await blocker.execute("BEGIN; LOCK orders")
        request = asyncio.create_task(web.get("/orders.csv?after=200000"))
        await server.until_waiting(1, "relation")
        request.cancel()
        await asyncio.wait([request])
        await server.until(all_idle)
        await blocker.execute("ROLLBACK")

        # A shard that fails halfway must not leave a file that looks whole.
        with pytest.raises(httpx.TransportError):
            async with web.stream("GET", "/orders.csv") as response:
                await server.until(lambda all_: any(b["wait_event"] == "ClientWrite" for b in all_))
                await server.terminate()
                await response.aread()

        await cluster.execute(
            f"ALTER DATABASE {shards[1].rpartition('/')[2]} ALLOW_CONNECTIONS off"
        )
        await server.terminate()
        assert "Without us." in (await web.get("/")).text
        assert (await web.get("/orders.csv?after=200000")).status_code == 503
