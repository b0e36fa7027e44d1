"""Real drivers run one script on the server and on one PostgreSQL, and must see the same."""

import asyncio
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import psycopg
import pytest

from tests.support.programs import ROOT

PROGRAMS = Path(__file__).parent / "clients"
NODE_PATH = ROOT / ".node" / "node_modules"
JDBC = "/usr/share/java/postgresql.jar"
ALL = "SELECT k, a FROM t ORDER BY k"


async def with_psycopg(dsn):
    async with await psycopg.AsyncConnection.connect(dsn, prepare_threshold=1) as client:
        client.prepared_max = 2  # so that it deallocates some
        cursor = client.cursor()
        add = "INSERT INTO t (k, a) VALUES (%s, %s) RETURNING k"
        await cursor.executemany(add, [(k, None) for k in range(10, 16)], returning=True)
        yield [await one.fetchall() async for one in cursor.results()]
        for n in range(8):
            await cursor.execute(f"SELECT a + {n // 2} FROM t WHERE k = %s", [n], binary=n % 2)
            yield await cursor.fetchall(), cursor.statusmessage
        with pytest.raises(psycopg.errors.UniqueViolation) as raised:
            async with client.transaction():
                await cursor.executemany(add, [(20, 0), (1, 0), (21, 0)])
        yield raised.value.diag.constraint_name, client.info.transaction_status
        async with client.cursor("c", scrollable=True, withhold=True) as named:
            await named.execute("SELECT k FROM t WHERE k > %s ORDER BY k", [2])
            yield await named.fetchmany(3), named.description[0].name
            await client.commit()
            await named.scroll(-2)
            yield [row async for row in named]
        await client.rollback()
        await client.set_autocommit(True)
        with pytest.raises(psycopg.errors.DivisionByZero):
            async with client.pipeline() as pipeline:
                await client.execute(add, [30, 0])
                await pipeline.sync()
                await client.execute(add, [31, 0])
                await client.execute("SELECT 1 / %s", [0])
        yield [row async for row in cursor.stream(ALL)]


async def with_asyncpg(dsn):
    async with asyncpg.create_pool(dsn, min_size=1, max_size=1, ssl=False) as pool:
        await pool.executemany("INSERT INTO t (k) VALUES ($1)", [(k,) for k in range(10, 16)])
        with pytest.raises(asyncpg.UniqueViolationError):
            await pool.executemany("INSERT INTO t (k) VALUES ($1)", [(20,), (1,)])
        await pool.execute("SET app.mode = 'on'; DECLARE c CURSOR WITH HOLD FOR SELECT 1")
        yield await pool.fetchval("SELECT current_setting('app.mode', true) = 'on' IS TRUE")
        async with pool.acquire() as client, client.transaction(isolation="repeatable_read"):
            cursor = await client.cursor(ALL)
            yield await client.execute("DELETE FROM t WHERE k < $1", 4)
            yield await cursor.forward(2), await cursor.fetch(2), await cursor.fetchrow()
            async for row in client.cursor(ALL, prefetch=4):
                yield await client.fetchval("UPDATE t SET a = k WHERE k = $1 RETURNING a", row[0])
        star = "SELECT * FROM t WHERE k = $1"
        yield await pool.fetchrow(star, 5)
        await pool.execute("ALTER TABLE t ADD c int DEFAULT 4")
        yield await pool.fetchrow(star, 5)  # the driver prepares it again


async def output_of(*command):
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert process.returncode == 0 and output
    return output.decode().splitlines()


async def with_jdbc(dsn):
    parts = urlsplit(dsn)
    url = f"jdbc:postgresql://{parts.hostname}:{parts.port}{parts.path}?sslmode=disable"
    program = ("java", "-cp", JDBC, PROGRAMS / "Report.java")
    for line in await output_of(*program, url, parts.username, parts.password):
        yield line


async def with_node(dsn):
    for line in await output_of(
        "env", f"NODE_PATH={NODE_PATH}", "node", PROGRAMS / "report.js", dsn
    ):
        yield line


@pytest.mark.parametrize(
    "script",
    [
        with_psycopg,
        with_asyncpg,
        pytest.param(with_jdbc, marks=pytest.mark.clients),
        pytest.param(with_node, marks=pytest.mark.clients),
    ],
)
async def test_a_driver_sees_one_server(fleet, serve, shop_dsns, script):
    made, oracle = await fleet(), shop_dsns[0]
    if script is with_jdbc:  # which refuses the few iterations of the cluster's own password
        await made.oracle.execute("CREATE ROLE jdbc LOGIN SUPERUSER PASSWORD 'jdbc'")
        oracle = "postgresql://jdbc:jdbc@" + oracle.partition("@")[2]
    ours = [seen async for seen in script((await serve(made.executor)).dsn)]
    assert ours == [seen async for seen in script(oracle)]
    await made.assert_same_rows()
