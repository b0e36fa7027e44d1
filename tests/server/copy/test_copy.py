"""COPY through the server gives and keeps what one PostgreSQL would."""

import asyncio
import io
import random

import asyncpg
import psycopg
import pytest

from tests.support import random_values
from tests.support.raw_client import message, query, sqlstates
from tests.support.servers import PATIENCE_SECONDS
from tests.support.wire import logged_in, simple_answer

TYPES = [name for name in random_values.ALL if not name.startswith(("tier", "percent"))]
TABLES = f"""
CREATE TABLE t (k int PRIMARY KEY, a text, b numeric(5, 1) DEFAULT 7 CHECK (b <> 13),
                twice int GENERATED ALWAYS AS (k * 2) STORED);
CREATE TABLE wide (k int, address inet, span int4range,
                   {", ".join(f"c{n} {name}" for n, name in enumerate(TYPES))});
CREATE TABLE dated (at timestamptz); CREATE TABLE raw (id bytea);
CREATE TABLE parent (k int); CREATE TABLE heir () INHERITS (parent);
INSERT INTO heir SELECT 1 WHERE owns(1); INSERT INTO parent SELECT 2 WHERE owns(2);
"""
PLACEMENTS = [
    {"keys": {"t": "k", "wide": "k"}, "method": "modulo"},
    {"keys": {"dated": "at"}, "method": "hash"},
    {"keys": {"raw": "id"}, "method": "hash"},
]
BINARY = b"PGCOPY\n\xff\r\n\0" + bytes(8)
ONE = b"\0\1\0\0\0\4\0\0\0\1"
LOADS = [
    ("t FROM STDIN", b"1\ta\\tb\\\\\\101\\x4a\\q\\\n\t1.25\n2\t\\N\t\\N\n3\t\\\\N\t3"),
    ("t (a, k) FROM STDIN (FREEZE off, DELIMITER '|', NULL '')", b"|1\r\na\\||2\r\n\\.\r\nrest"),
    ("t (k) FROM STDIN", b"1\r2\r"),
    ("t (k) FROM STDIN", b""),
    ("t (k) FROM STDIN CSV", b" 1\n+2\n03 \n"),
    ("t (k, a) FROM STDIN CSV HEADER", b'x\n1,\n2,""\n3,"a,""b""\r\nc"d\n4,\\.\n'),
    (
        "t (k, a) FROM STDIN (FORMAT csv, QUOTE '''', ESCAPE '\\', NULL 'x')",
        b"1,'\\'\\\\\\a'\n2,x\n",
    ),
    ("t (k, a, b) FROM STDIN (FORMAT csv, FORCE_NOT_NULL (a), FORCE_NULL (b))", b'1,,""\n'),
    ("t (k, a) FROM STDIN (ENCODING 'latin1')", b"1\t\xe9\n"),
    ("t FROM STDIN WHERE b > 1 AND t.a <> ')'; -- (", b"1\ta\t1.04\n2\ta\t2\n3\t)\t2\n4\t\\N\t2\n"),
    ("t (k) FROM STDIN BINARY", BINARY + ONE + b"\xff\xff"),
    ("t (k) FROM STDIN BINARY WHERE k > 1", BINARY + ONE),
    # Mistakes in the data.
    ("t (k, a) FROM STDIN", b"1\ta\n2\n"),
    ("t (k) FROM STDIN", b"1\n2\ta\n"),
    ("t (k) FROM STDIN", b"1\n2\r\n"),
    ("t (k) FROM STDIN", b"1\ntwo\n"),
    ("t (k) FROM STDIN", b"99999999999\n"),
    ("t (k) FROM STDIN", b"1\n2\n3\n2\n"),
    ("t (k) FROM STDIN", b"1\n\\N\n"),
    ("t (k, b) FROM STDIN", b"1\t1\n2\t13\n"),
    ("t (k, b) FROM STDIN", b"1\t1\n2\tx\n"),
    ("t (k, b) FROM STDIN", b"1\t1\n2\t99999\n"),
    ("t (k, a) FROM STDIN", b"1\t\xff\n"),
    ("t (k, a) FROM STDIN", b"1\t\\0\n"),
    ("t (k, a) FROM STDIN", b"1\ta\\.b\n"),
    ("t (k, a) FROM STDIN CSV", b'1,"a\n'),
    ("t (k) FROM STDIN BINARY", b"1\n"),
    ("t (k) FROM STDIN BINARY", BINARY + ONE[:-1]),
    ("t (k) FROM STDIN BINARY", BINARY + ONE + b"\xff\xff\0"),
    ("t (k) FROM STDIN BINARY", BINARY + b"\0\1\0\0\0\5abcde"),
    ("t (k, a) FROM STDIN BINARY", BINARY + ONE),
]
MISTAKES = [
    "nowhere FROM STDIN",
    "t (nothing) FROM STDIN",
    "t (k, k) FROM STDIN",
    "t (twice) FROM STDIN",
    "t FROM STDIN (FORMAT xml)",
    "t FROM STDIN (colour red)",
    "t FROM STDIN (HEADER, HEADER)",
    "t FROM STDIN (DELIMITER 'ab')",
    "t FROM STDIN (DELIMITER 'a')",
    "t FROM STDIN (QUOTE 'a')",
    "t FROM STDIN (FORMAT binary, NULL 'a')",
    "t FROM STDIN (FORMAT csv, FORCE_QUOTE *)",
    "t (k) FROM STDIN (FORMAT csv, FORCE_NULL (a))",
    "t FROM STDIN WHERE k IN (SELECT 1)",
    "t FROM STDIN WHERE nothing",
    "(SELECT 1 / (k - 2) FROM parent) TO STDOUT",
    "(DELETE FROM t) TO STDOUT",
    "(SELECT '€') TO STDOUT (ENCODING 'latin1')",
]
DUMPS = [
    "parent TO STDOUT",
    "(SELECT) TO STDOUT",
    "(SELECT 1 WHERE false) TO STDOUT BINARY",
    "(SELECT unnest(ARRAY['\\.', '', NULL, E'\\b\\n']) AS \"a,b\") TO STDOUT CSV HEADER",
    "(SELECT 'é', ')') TO STDOUT (ENCODING 'win1252', DELIMITER ')')",
    "(INSERT INTO t VALUES (1) RETURNING *) TO STDOUT",
    "t TO STDOUT (FORMAT csv, FORCE_QUOTE (k, a), NULL 'x')",
    "t (b) TO STDOUT (FORMAT csv, FORCE_QUOTE *, QUOTE '7', ESCAPE '.')",
]


@pytest.fixture
async def copying(fleet, serve):
    made = await fleet(TABLES, placements=PLACEMENTS)
    made.dsn = (await serve(made.executor)).dsn
    return made


@pytest.fixture
async def clients(copying, shop_dsns, resources):
    """One of the server's, and one of the oracle's."""
    dsns = copying.dsn, shop_dsns[0]
    return [await resources.enter_async_context(logged_in(dsn)) for dsn in dsns]


async def copy(client, statement, data=b"", piece=3, last=None):
    """Its SQLSTATE, or else its replies. The data is sent whether or not it is asked for."""
    pieces = (message(b"d", data[at : at + piece]) for at in range(0, len(data), piece))
    client.send(query(f"COPY {statement}"), *pieces, last or message(b"c"))
    replies = await client.replies()
    return sqlstates(replies) or replies


async def test_loads_and_their_mistakes(copying, clients):
    for statement, data in (*LOADS, *((statement, b"") for statement in MISTAKES)):
        ours, theirs = [await copy(client, statement, data) for client in clients]
        assert ours == theirs, (statement, data)
        if (b"C", b"COPY 0\0") not in theirs and len(theirs) > 1:
            await copying.assert_same_rows()
            await copying.migrate("DELETE FROM t")
    await copying.assert_same_rows()


async def test_keys_are_read_under_the_sessions_settings(clients):
    for client in clients:
        await simple_answer(client, "SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'SQL, DMY'")
    for table, data, key in (
        ("dated", b"01/02/2024 03:00\n2024-02-02 03:00\n", "at = '2024-01-31 18:00+00'"),
        ("raw", b"\\\\x61\nb\n", "id = 'a'"),
    ):
        for statement in (f"{table} FROM STDIN", f"(SELECT * FROM {table} WHERE {key}) TO STDOUT"):
            ours, theirs = [await copy(client, statement, data) for client in clients]
            assert ours == theirs and len(theirs) > 1, statement


async def test_dumps(copying, clients):
    for statement in DUMPS:
        ours, theirs = [await copy(client, statement) for client in clients]
        assert ours == theirs and ours[-1][0] == b"Z", statement
    await copying.migrate("ALTER TABLE t ADD later int DEFAULT 5")
    assert (b"d", b"1\t\\N\t7.0\t5\n") in await copy(clients[0], "t TO STDOUT")


async def test_every_type_goes_in_and_out_in_every_format(copying, clients):
    values = random_values.table(random.Random(0), TYPES, 30)
    columns = ", ".join(f"c{n}" for n in range(len(TYPES)))
    await copying.oracle.execute(
        f"INSERT INTO wide SELECT id, '::1', int4range(0, id), {columns} FROM ({values}) v"
    )
    for form in ("text", "csv", "binary"):
        dump = f"(SELECT * FROM wide ORDER BY k) TO STDOUT (FORMAT {form})"
        expected = await copy(clients[1], dump)
        data = b"".join(body for kind, body in expected if kind == b"d")
        loaded = await copy(clients[0], f"wide FROM STDIN (FORMAT {form})", data, 1000)
        assert (b"C", b"COPY 30\0") in loaded
        assert await copy(clients[0], dump) == expected
        assert (await simple_answer(clients[0], "DELETE FROM wide")).error is None


async def test_a_copy_that_ends_badly_keeps_nothing(copying, clients):
    client = clients[0]
    # Enough for the first rows to have reached the shards.
    data = b"".join(b"%d\n" % k for k in range(150_000))
    statement = "t (k) FROM STDIN"
    assert await copy(client, statement, data, 50_001, message(b"f", b"no\0")) == ["57014"]
    for refused in ("t FROM '/dev/null'", "t TO '/dev/null'", "t TO PROGRAM 'true'"):
        assert await copy(client, refused) == ["0A000"]
    assert await copy(client, "t (k) FROM STDIN (HEADER MATCH)", b"a\n1\n") == ["22P04"]
    await simple_answer(client, "BEGIN")
    assert (b"C", b"COPY 2\0") in await copy(
        client, "t (k) FROM STDIN (HEADER MATCH)", b"k\n1\n2\n"
    )
    await simple_answer(client, "ROLLBACK")
    client.send(query(f"COPY {statement}"), message(b"d", b"1\n2\n"), query("SELECT"))
    assert await client.farewell() == "08P01"
    await copying.assert_same_rows()


@pytest.mark.clients
async def test_real_clients(copying, tmp_path):
    rows = [(k, f"row\t{k}") for k in range(9)]
    connection = await asyncpg.connect(copying.dsn)
    try:
        await connection.copy_records_to_table("t", records=rows[:3], columns=["k", "a"])
        async with await psycopg.AsyncConnection.connect(copying.dsn) as other:
            async with other.cursor().copy("COPY t (k, a) FROM STDIN") as writing:
                for row in rows[3:6]:
                    await writing.write_row(row)
            dump = "COPY (SELECT k, a FROM t ORDER BY k) TO STDOUT BINARY"
            async with other.cursor().copy(dump) as reading:
                reading.set_types(["int4", "text"])
                assert [row async for row in reading.rows()] == rows[:6]
        source, target = tmp_path / "in.csv", tmp_path / "out.csv"
        source.write_text("".join(f"{k},{a}\n" for k, a in rows[6:]))
        psql = await asyncio.create_subprocess_exec(
            *("psql", "-Xq", "-v", "ON_ERROR_STOP=1", copying.dsn),
            *("-c", f"\\copy t (k, a) from {source} csv"),
            *("-c", f"\\copy (select k, a from t order by k) to {target} csv"),
        )
        assert await asyncio.wait_for(psql.wait(), PATIENCE_SECONDS) == 0
        output = io.BytesIO()
        await connection.copy_from_query(
            "SELECT k, a FROM t ORDER BY k", output=output, format="csv"
        )
    finally:
        await connection.close()
    assert (
        output.getvalue().decode() == target.read_text() == "".join(f"{k},{a}\n" for k, a in rows)
    )
    for number, shard in enumerate(copying.shards):
        assert sorted(k for (k,) in await shard.fetch("SELECT k FROM t")) == [*range(number, 9, 3)]
