"""`executor.copy`."""

import uuid
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import asyncexec
from asyncexec.testing import PgBouncer
from tests.support.corpus import SCHEMA
from tests.support.shop import OPTIONS
from tests.support.sql import assert_agrees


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
        ("accounts", pa.table({"name": ["x"]}), "no value for its shard key"),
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


async def test_structs_and_maps(shop, connect):
    placements = [{"keys": {"t": "k"}, "method": "modulo"}]
    executor = await connect(shop.dsns, writable=True, placements=placements)
    await executor.each(
        """CREATE EXTENSION hstore; CREATE TYPE pair AS (x int, y text);
        CREATE DOMAIN positive AS pair CHECK ((VALUE).x > 0);
        CREATE TYPE deep AS (p positive, ps pair[], h hstore, raw bytea, j jsonb, m mood, ns int[]);
        CREATE TABLE t (k int, p pair, ps pair[], d deep, h hstore, hs hstore[], j json)"""
    )
    odd, pairs = 'a "b", (c) \\', pa.map_(pa.string(), pa.string())
    deep = {
        "p": {"x": 1},
        "ps": [{"y": odd}],
        "h": {"a": 1},
        "raw": b"\\",
        "j": {"a": [1]},
        "m": "ok",
        "ns": [1],
    }
    for name, value, arrow, expected in [
        ("p", {"y": odd, "x": 1.0}, None, f"ROW(1, '{odd}')::pair"),
        ("p", {"y": ""}, None, "ROW(NULL, '')::pair"),
        ("ps", [{"x": 1, "y": odd}, None], None, f"ARRAY[ROW(1, '{odd}'), NULL]::pair[]"),
        ("ps", [[{"x": 1}], [{"x": 2}]], None, "ARRAY[['(1,)'], ['(2,)']]::pair[]"),
        ("ps", [{"x": 1}], pa.list_(pa.struct([("x", pa.int8())]), 1), "ARRAY['(1,)']::pair[]"),
        ("h", [(odd, None), ("b", odd)], pairs, f"hstore(ARRAY['{odd}', NULL, 'b', '{odd}'])"),
        ("h", [], pairs, "''::hstore"),
        ("h", [{"key": "a", "value": 1}], None, "'a=>1'::hstore"),
        ("hs", [[("a", "b")], None], pa.list_(pairs), "ARRAY['a=>b', NULL]::hstore[]"),
        ("j", [("a", odd)], pairs, f"""'{{"a": ' || to_json('{odd}'::text) || '}}'"""),
        (
            "d",
            deep,
            None,
            f"""ROW('(1,)', ARRAY[ROW(NULL, '{odd}')::pair], 'a=>1', '\\x5c', '{{"a": [1]}}', 'ok', '{{1}}')::deep""",
        ),
    ]:
        rows = pa.table({"k": range(4), name: pa.array([value, value, None, value], arrow)})
        await executor.copy("t", rows[1:])
        text = await shop.shards[0].fetchval(f"SELECT ({expected})::text")
        held = await executor.fetch(f"DELETE FROM t RETURNING k, {name}::text")
        assert sorted(held) == [(1, text), (2, None), (3, text)]
    rows = pa.table({"k": [0, 1], "p": [{"x": 1, "z": 2}] * 2})
    with pytest.raises(asyncexec.DataError, match='no field "z"'):
        await executor.copy("t", rows)
    await shop.shards[1].execute("ALTER TYPE pair RENAME ATTRIBUTE y TO z")
    with pytest.raises(asyncexec.PlanError, match="differ between shards"):
        await executor.copy("t", rows)


async def test_a_generated_column_is_computed_again(shop):
    rows = pa.table({"account": [1, 2], "doubled": [0, 0], "amount": [3, 4]})
    await shop.executor.copy("entries", rows)
    assert sorted(await shop.executor.fetch("SELECT doubled FROM entries")) == [(6,), (8,)]
    await shop.executor.copy("stamps", pa.table({"twice": [0, 0]}))
    assert await shop.on_each("SELECT twice FROM stamps ORDER BY 1") == [[(2,), (4,)]] * 3


async def test_a_stream_is_loaded_right_after_a_migration(shop):
    def stream(words):
        return iter(pa.table({"word": words, "uses": [3] * len(words)}).to_batches(1))

    await shop.executor.copy("labels", stream(["a"]))
    for words, change in [
        ("bcd", "ALTER uses TYPE float4"),
        ("efg", "ADD UNIQUE (word) DEFERRABLE"),
    ]:
        for shard in shop.shards:
            await shard.execute(f"ALTER TABLE labels {change}")
        assert (await shop.executor.copy("labels", stream([*words]))).rowcount == 3
    for shard in shop.shards:
        await shard.execute("ALTER TABLE labels ALTER uses TYPE text")
    await shop.executor.copy("labels", stream(["h"]))
    assert await shop.executor.fetch("SELECT uses, count(*) FROM labels GROUP BY 1") == [("3", 8)]
