"""`query` and `explain`: their options, errors and exit codes, and how their process ends."""

# ruff: noqa: ASYNC230, ASYNC240

import asyncio
import json
import os
import re
import signal
import stat
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from subprocess import PIPE

import pyarrow as pa
import pytest

from asyncexec.testing.workspace import free_port
from tests.support.cli import COMMAND, child, shard_flags
from tests.support.servers import ENDLESS, SLEEP, eventually

COUNT = "SELECT count(*) FROM orders"
FAILS_LATE = "SELECT 1 / (200000 - g) FROM (SELECT generate_series(1, 200000)) t(g)"
SECRET = "postgresql://me:hunter2@127.0.0.1:1/db"


def files():
    return sorted(os.listdir())


async def test_where_the_statement_comes_from(cli, monkeypatch):
    Path("count.sql").write_bytes(f"\ufeff-- orders\r\n{COUNT};\r\n".encode())
    for words in ([COUNT], [f"\ufeff{COUNT}"], ["count.sql"], ["-f", "count.sql"], ["-"], []):
        with open("count.sql") as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            assert await cli("query", *words) == (0, b"count\n6000\n", "")


async def test_parameters_are_typed_by_postgresql(cli):
    sql = "SELECT id, $2::text IS NULL AS absent, $3 AS t FROM orders WHERE id = ANY($1) ORDER BY 1"
    done = await cli("query", sql, "-p", "{7,5}", "--null-param", "--param", "'; --")
    assert done.out == "id,absent,t\n5,t,'; --\n7,t,'; --\n"


async def test_only_and_each(cli):
    sql = "SELECT DISTINCT _shard FROM orders ORDER BY 1"
    assert (await cli("query", sql, "--only", "s2,s0")).out == "_shard\ns0\ns2\n"
    done = await cli("query", "--each", "--only=s1", "SELECT current_database() AS name")
    assert done.out == "_shard,name\ns1,shard1\n"


async def test_a_partial_answer_has_its_own_exit_code(cli, dsns):
    shards = shard_flags(up=dsns[0], down=f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db")
    failed = await cli("query", "SELECT count(*) FROM countries", *shards)
    assert (failed.code, failed.out) == (1, "")
    assert failed.err.startswith('error: shard "down": could not connect')
    partial = await cli("query", "SELECT count(*) FROM countries", *shards, "--partial")
    assert (partial.code, partial.out) == (3, "count\n6\n")
    assert "without down" in partial.err and "hunter2" not in failed.err + partial.err


async def test_only_the_flag_allows_writes(cli, new_database):
    first, second = [await new_database("CREATE TABLE t (a int)") for _ in range(2)]
    Path("c.toml").write_text(f'writable = true\nshards = ["{first}", "{second}"]')
    insert = ("query", "-c", "c.toml", "--no-atomic", "INSERT INTO s1.t VALUES (1), (2)")
    refused = await cli(*insert)
    assert refused.code == 1 and "--write" in refused.err
    assert await cli(*insert, "--write") == (0, b"2 rows\n", "")
    assert (await cli("query", "-c", "c.toml", "SELECT sum(a) FROM t")).out == "sum\n3\n"
    assert await cli(*insert, "--write", "--format=json") == (0, b"", "2 rows\n")


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["SELECT 1,\n\tFROM"], 1, "LINE 2:  FROM\n           ^"),
        (["TABLE ordrs"], 1, 'did you mean "orders"'),
        (["SELECT $1::int", "-p", "x"], 1, "invalid input syntax for type integer"),
        (["SELECT $1::int"], 1, "1 parameter"),
        (["SELECT E'\\x1b[2J'::int"], 1, '"\\x1b[2J"'),
        ([SLEEP, "--timeout", "0.2"], 1, "timed out after 0.2 s"),
        (["SELECT 1, 2", "-o", "x.parquet"], 1, 'named "?column?"'),
        ([COUNT, "-o", "/dev/full"], 1, "No space left"),
        ([COUNT, "--timeout", "nan"], 2, "above zero"),
        ([COUNT, "--only", "s9"], 2, 'unknown shard "s9"'),
        ([COUNT, "--format", "xml"], 2, "invalid choice"),
        ([COUNT, "--format", "json", "--escape-formulas"], 2, "goes with --format csv"),
        ([COUNT, "-o", "x.csv.gz"], 2, "no format for .gz"),
        ([COUNT, "-o", "no/such/folder.csv"], 2, "could not write no/such/folder.csv"),
        ([COUNT, "-o", "."], 2, "Is a directory"),
        ([COUNT, "-o", "x.arrow", "--numeric", "2,5"], 2, "--numeric takes"),
        ([COUNT, "--file", "q.sql"], 2, "--from-file"),
        ([COUNT, "--schemas", "t*", "-s", f"a={SECRET}"], 2, "need --dsn"),
        ([COUNT, "-s", f"a={SECRET}", "-s", f"a={SECRET}"], 2, 'two shards are named "a"'),
        ([COUNT, "-c", SECRET], 2, "after --shard"),
        ([COUNT, SECRET], 2, "put --shard before"),
        ([COUNT, "host=h password=hunter2"], 2, "put --shard before"),
        (["SELECT", "1"], 2, "between quotes"),
        ([COUNT, "--password", "hunter2"], 2, "unknown option --password\nSee `asyncexec query"),
        ([f"--shrad={SECRET}"], 2, "did you mean --shard?"),
        ([COUNT, "--timeout", SECRET], 2, "://...' is not a number"),
        ([COUNT, "--format", SECRET], 2, "://...' (choose from"),
        ([COUNT, "-o", SECRET], 2, "could not write postgresql://me:...@"),
        ([COUNT, "--memory-limit", "host=h password=hunter2"], 2, "password=..."),
        ([COUNT, "--dsn", SECRET, "--databases=*"], 1, "error: discovery: could not connect"),
        ([COUNT, "-o", "folder/"], 2, "not the name of a file"),
        ([COUNT, "--file=a=1.csv", "--file=a=2.csv"], 2, 'two files are named "a"'),
        (["SELECT", "-o", "x.parquet"], 1, "no columns"),
        (["BEGIN; SELECT 1; COMMIT;"], 1, "shell < script.sql"),
        (["SET TimeZone = 'UTC'"], 1, "--set NAME=VALUE"),
        (["COPY orders TO STDOUT", "--write"], 1, "--output"),
        (["VACUUM; BEGIN", "--each"], 1, "--each cannot run BEGIN"),
        (["CREATE DATABASE x", "--each", "--write"], 1, "with --each --no-atomic,"),
        (["SELECT 'caf\udce9'"], 2, "bytes that are not"),
        (["\\dt"], 2, "asyncexec shell"),
        ([SECRET], 2, "Put --shard before"),
        (["missing.sql"], 2, "could not read missing.sql"),
        ([" "], 2, "empty"),
    ],
)
async def test_an_error_is_a_few_clear_lines(cli, words, code, message):
    done = await cli("query", *words)
    assert (done.code, done.out, files()) == (code, "", [])
    assert done.err.startswith("error: ") and message in done.err
    assert done.err.count("\n") <= 4 and "hunter2" not in done.err and "\x1b" not in done.err


async def test_a_file_is_replaced_only_when_complete(cli):
    Path("real.csv").write_text("before")
    os.chmod("real.csv", 0o640)
    os.symlink("real.csv", "out.csv")
    forced = ("-o", "out.csv", "--force")
    for chosen in ("csv", "parquet", "arrow"):
        assert (await cli("query", FAILS_LATE, *forced, "--format", chosen)).code == 1
        assert (files(), Path("out.csv").read_text()) == (["out.csv", "real.csv"], "before")
    assert (await cli("query", COUNT, *forced)).code == 0
    assert Path("real.csv").read_text() == "count\n6000\n"
    assert stat.S_IMODE(os.stat("real.csv").st_mode) == 0o640
    assert not (await cli("query", FAILS_LATE, "--format=json")).out.rstrip().endswith("]")


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_nothing_slow(flag):
    command = [sys.executable, "-X", "importtime", "-m", "asyncexec", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.match(r"usage: asyncexec|asyncexec \d", done.stdout)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"asyncio", "asyncpg", "numpy", "prompt_toolkit", "pyarrow", "rich"}


@pytest.mark.parametrize("chosen", ["csv", "table", "arrow"])
@pytest.mark.one_in(3)
async def test_a_closed_pipe_is_quiet(cli, chosen):
    ours, theirs = os.pipe()
    words = ("query", ENDLESS, "--format", chosen)
    async with child(*COMMAND, *words, stdout=theirs, stderr=PIPE) as process:
        os.close(theirs)
        with open(ours, "rb") as pipe:
            if chosen == "arrow":
                reader = await asyncio.to_thread(pa.ipc.open_stream, pipe)
                assert reader.read_next_batch()["a"][0].as_py() == 1
            else:
                assert (await asyncio.to_thread(pipe.readline)).strip() == b"a"
        assert (await process.stderr.read(), await process.wait()) == (b"", 141)


async def test_a_write_is_finished_though_nobody_reads_its_rows(cli, new_database):
    shard = f"--shard={await new_database('CREATE TABLE t (a int)')}"
    insert = "INSERT INTO t SELECT generate_series(1, 300000) RETURNING a"
    ours, theirs = os.pipe()
    os.close(ours)
    async with child(
        *COMMAND, "query", shard, "--write", "--each", insert, stdout=theirs
    ) as process:
        os.close(theirs)
        assert await process.wait() == 0
    assert (await cli("query", shard, "SELECT count(*) FROM t")).out == "count\n300000\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_stops_the_servers_and_leaves_no_file(cli, server, number):
    async with child(*COMMAND, "query", "--each", SLEEP, "-o", "out.csv", stderr=PIPE) as process:
        await server.until_waiting(3)
        await eventually(files)
        process.send_signal(number)
        assert (await process.stderr.read(), await process.wait()) == (b"", 128 + number)
    assert not files()


async def test_a_reader_that_stalls_holds_the_server_back_but_not_ctrl_c(cli, server):
    ours, theirs = os.pipe()
    with open(ours), open(theirs, "w"):
        async with child(*COMMAND, "query", ENDLESS, stdout=theirs) as process:
            await server.until_waiting(1, "ClientWrite")
            process.send_signal(signal.SIGINT)
            assert await process.wait() == 130


async def test_it_needs_no_standard_streams(cli):
    closing = ("sh", "-c", '"$@" <&- >&- 2>&-', "sh")
    async with child(*closing, *COMMAND, "query", COUNT, "-o", "out.csv") as process:
        assert await process.wait() == 0
    assert Path("out.csv").read_text() == "count\n6000\n"


async def test_explain_without_running(cli):
    plan = await cli("explain", f"{COUNT} WHERE id > $1 AND pg_sleep(60) IS NULL", "-p", "5")
    assert plan.code == 0 and plan.out.count("ForeignScan on") == 3 and "rows=0" not in plan.out
    tree = json.loads((await cli("explain", "--each", SLEEP, "--format=json")).out)["plan"]
    assert [branch["children"][0]["shard"] for branch in tree["children"]] == ["s0", "s1", "s2"]
    assert (await cli("explain", COUNT, "--format=trace")).code == 2


async def test_explain_analyze_marks_the_straggler(cli):
    sql = "SELECT pg_sleep(CASE current_database() WHEN 'shard1' THEN 0.25 ELSE 0 END)"
    words = ("explain", "--analyze", "--each", sql)
    text = (await cli(*words)).out
    assert re.search(r"^s1 .*━{10}.* ms straggler$", text, re.MULTILINE)
    assert text.count("straggler") == 1 and "Total:" in text

    document = json.loads((await cli(*words, "--format=json")).out)
    assert (document["straggler"], document["rows"]) == ("s1", 3)
    assert document["shards"]["s1"]["waiting_seconds"] >= 0.25
    assert {"connecting", "waiting", "sending"} <= {s["phase"] for s in document["timeline"]}

    assert (await cli(*words, "--format=trace", "-o", "trace.json")).code == 0
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert {"name": "s1 (straggler)"} in [e["args"] for e in events if e["name"] == "process_name"]
    spans = sorted((e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X")
    assert max(e["dur"] for e in events if e["name"] == "waiting") >= 250_000
    # Perfetto drops spans of one thread that overlap.
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in pairwise(spans))
