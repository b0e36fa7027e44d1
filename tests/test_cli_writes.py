"""Writes over several shards: the shell's transactions, --no-atomic and `recover`."""

# ruff: noqa: F811

import pytest
import uvloop

from asyncexec.testing import Cluster
from tests.cli_support import cli, on_a_terminal  # noqa: F401


@pytest.fixture(scope="module")
def two_phase():
    with Cluster(settings={"max_prepared_transactions": 4}) as cluster:
        script = "CREATE TABLE t (a int PRIMARY KEY)"
        yield [f"-s{uvloop.run(cluster.create_database(name, script))}" for name in "ab"]


async def test_a_transaction_in_the_shell(cli, two_phase):
    async def stored():
        return (await cli("query", *two_phase, "--no-header", "TABLE t ORDER BY 1")).out.split()

    async with on_a_terminal("shell", "--write", *two_phase) as terminal:
        assert "no transaction is open" in await terminal.enter("COMMIT;")
        assert (await terminal.enter("begin isolation level repeatable read;")).endswith("*=>")
        assert "1 row" in await terminal.enter("INSERT INTO s0.t VALUES (1);")
        await terminal.enter("INSERT INTO s1.t VALUES (20);")
        assert "21" in await terminal.enter("SELECT sum(a) FROM t;")
        assert await stored() == []
        assert (await terminal.enter("COMMIT;")).endswith("COMMIT\nasyncexec=>")
        assert await stored() == ["1", "20"]

        await terminal.enter("BEGIN; DELETE FROM t; ROLLBACK;")
        await terminal.enter("BEGIN; DELETE FROM s1.t;")
        assert (await terminal.enter("INSERT INTO s0.t VALUES (1);")).endswith("!=>")
        assert "error:" in await terminal.enter("COMMIT;")
        await terminal.enter("BEGIN; DELETE FROM t;")
        terminal.type("\\q\r")
        assert await terminal.exit_code() == 0
    assert "rolled back" in terminal.text and await stored() == ["1", "20"]
    assert await cli("recover", *two_phase) == (0, b"Nothing was left prepared.\n", "")


async def test_without_atomicity_a_shard_fails_alone(cli, new_database):
    shards = [f"-s{await new_database(script)}" for script in ("", "CREATE TABLE t ()")]
    done = await cli("query", *shards, "--write", "--each", "--no-atomic", "CREATE TABLE t ()")
    assert done.code == 3 and "s0,CREATE TABLE" in done.out
    assert "s1" in done.err and "already exists" in done.err
