"""`executor.copy`."""

import uuid
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import asyncexec
from asyncexec.testing import PgBouncer
from tests.conftest import SCHEMA
from tests.shop import OPTIONS
from tests.sql_support import assert_agrees


def accounts(first, last):
    return pa.table({"name": [f"n{n % 99}" for n in range(first, last)], "id": range(first, last)})


async def test_every_type_arrives_as_it_left(connect, new_database, oracle, executor):
    tables = {
        "orders": "*",
        "customers": "*",
        "exotic": "id, raw, address, during, size, share, clock, zoned, naive, cash, bits, doc, spot",
    }
    tables["edges"] = "id, f, r, n, big, day::text, at::text, span, padded, words"
    empty = SCHEMA + f"TRUNCATE {', '.join(tables)};"
    placements = [{"keys": dict.fromkeys(tables, "id"), "method": "hash"}]
    copied = await connect(
        [await new_database(empty) for _ in range(2)], writable=True, placements=placements
    )
    for table, columns in tables.items():
        sql = f"SELECT {columns} FROM {table}"
        rows = (await executor.run(sql)).to_arrow(numeric=pa.string())
        assert (await copied.copy(table, rows)).rowcount == rows.num_rows
        await assert_agrees(copied, oracle, sql)


async def test_numerics_and_arrays_in_binary(connect, new_database):
    dsn = await new_database(
        "CREATE TABLE t (a numeric(6, 5), b numeric(30, 7), c numeric, d numeric[], e int[])"
    )
    executor = await connect([dsn], writable=True)
    rows = [
        (
            Decimal("-0.00012"),
            Decimal("12345678901234567890.1234567"),
            Decimal("-100000.50"),
            [Decimal("1.5"), None],
            [],
        ),
        (None, None, None, None, None),
        (Decimal("9.99999"), Decimal("0E-7"), Decimal("0.00"), [], [1, None]),
    ]
    await executor.copy("t", pa.table(list(map(pa.array, zip(*rows, strict=True))), list("abcde")))
    assert repr(list(map(tuple, await executor.fetch("TABLE t")))) == repr(rows)


async def test_each_form_of_data(shop):
    async def batches():
        for start in range(300, 400, 10):
            yield accounts(start, start + 10).to_batches()[0]

    executor = shop.executor
    sources = [
        accounts(0, 100),
        accounts(100, 200).to_pandas(),
        accounts(200, 300).to_reader(7),
        batches(),
        accounts(400, 500).to_batches(9),
    ]
    for data in sources:
        assert (await executor.copy("accounts", data)).rowcount == 100
    assert [(await executor.copy("accounts", data)).rowcount for data in ([], accounts(0, 0))] == [
        0,
        0,
    ]
    async with executor.stream("SELECT id + 500 AS id FROM accounts") as rows:
        await executor.copy("public.accounts", rows)
    held = await shop.on_each("SELECT count(*), count(DISTINCT id % 3), min(balance) FROM accounts")
    assert held == [[(334, 1, 5)], [(333, 1, 5)], [(333, 1, 5)]]
    await executor.copy("notes", pa.table({"_shard": ["s2", "s0"], "body": ["\\.\n", None]}))
    assert (await executor.copy("rates", pa.table({"code": ["J"]}))).rowcount == 1
    assert await shop.on_each("SELECT body FROM notes UNION ALL SELECT code FROM rates") == [
        [(None,), ("J",)],
        [("J",)],
        [("\\.\n",), ("J",)],
    ]


async def test_one_bad_row_loads_nothing(shop):
    good = accounts(0, 150_000)
    for bad, cause in [
        (pa.table({"name": ["x"], "id": [5]}), "duplicate key"),
        (pa.table({"name": ["x"], "id": [None]}), "NULL for its shard key"),
        (pa.table({"name": ["x"], "id": [2**40]}), 'column "id".*out of range'),
        (pa.table({"name": ["much too long"], "id": [-1]}), "too long"),
        (pa.table({"id": [-1]}), "differ in their columns"),
        ([1], "takes Arrow data"),
    ]:
        with pytest.raises(asyncexec.Error, match=cause):
            await shop.executor.copy("accounts", [good if "key" in cause else good[:9], bad])
    for table, data, cause in [
        ("accounts", pa.table({"id": [1], "nmae": ["x"]}), '"nmae".* does not exist'),
        ("accounts; DROP TABLE rates", good, "does not exist"),
        ("accounts", pa.table({"name": ["x"]}), "cannot be routed"),
        ("accounts", {"id": [1]}, "takes Arrow data"),
    ]:
        with pytest.raises(asyncexec.Error, match=cause):
            await shop.executor.copy(table, data)
    assert await shop.on_each("TABLE accounts") == [[]] * 3


async def test_a_column_of_another_type_and_the_same_width_is_not_misread(shop):
    rows = pa.table({"word": ["a"], "uses": [3]})
    await shop.executor.copy("labels", rows)
    for shard in shop.shards:
        await shard.execute("TRUNCATE labels; ALTER TABLE labels ALTER uses TYPE float4")
    await shop.executor.copy("labels", rows)
    assert await shop.executor.fetch("TABLE labels") == [("a", 3.0)]


async def test_through_a_pooler(shop, cluster):
    with PgBouncer(cluster) as pooler:
        async with asyncexec.connect(
            [pooler.dsn(f"shop{n}") for n in range(3)], **OPTIONS
        ) as executor:
            await executor.copy("accounts", accounts(0, 30_000))
            with pytest.raises(asyncexec.ShardError, match="duplicate"):
                await executor.copy("accounts", accounts(29_999, 60_000))
            async with executor.transaction() as tx:
                await tx.run("UPDATE accounts SET balance = 1 WHERE id < 6")
                await tx.run("INSERT INTO accounts VALUES (-1, 'x', 1)")
            await executor.run("DELETE FROM accounts WHERE balance > 1")
            assert await executor.fetchval("SELECT count(*) FROM accounts") == 7


async def test_less_usual_columns(shop, connect):
    executor = await connect(
        shop.dsns, writable=True, placements=[{"keys": {"t": "id"}, "method": "modulo"}]
    )
    await executor.each(
        "CREATE TABLE t (id int, u uuid, v varchar(3)[], m mood, j jsonb, _shard text)"
    )
    for name, values, expected in [
        ("u", pa.array([uuid.UUID(int=1).bytes, None], pa.binary(16)), [uuid.UUID(int=1), None]),
        ("v", pa.array([["a"], None], pa.list_view(pa.string())), [["a"], None]),
        (
            "m",
            pa.table(pl.DataFrame({"m": pl.Series(["ok", None], dtype=pl.Categorical)}))["m"],
            ["ok", None],
        ),
        ("m", pa.RunEndEncodedArray.from_arrays([2], ["sad"]), ["sad", "sad"]),
        ("j", pa.array([[1], None]), ["[1]", None]),
        ("_shard", pa.chunked_array([[], ["own"], [], ["s0"]], pa.string()), ["own", "s0"]),
    ]:
        await executor.copy("t", pa.table({"id": [1, 2], name: values}))
        assert [
            v for _, v in sorted(await executor.fetch(f"DELETE FROM t RETURNING id, {name}"))
        ] == expected


async def test_the_index_of_a_frame_is_a_column_only_if_it_has_a_name(shop):
    frame = pd.DataFrame({"id": range(4), "name": "x"})
    for data in (
        frame.iloc[[3, 0, 1]],
        frame.assign(id=frame.id + 4).set_index("id"),
        [frame[2:3]],
    ):
        await shop.executor.copy("accounts", data)
    assert await shop.executor.fetchval("SELECT array_agg(id ORDER BY id) FROM accounts") == [
        *range(8)
    ]
