"""Values on their way in and out: parameters, rows, Arrow and local tables."""

import datetime
import pickle
import random
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import asyncexec
from asyncexec.nodes import Aggregate, ForeignScan, LocalScan, NestedLoop, Outer, Project, Sort
from tests.support import random_values
from tests.support.servers import PassThrough, assert_same_rows, first_column, gather, local


@pytest.fixture
def select(executor):
    return lambda sql, *args: executor.run(ForeignScan("s0", f"SELECT {sql}", args))


@pytest.mark.parametrize("table", ["customers", "orders", "edges", "nothing", '"Odd ""Name"'])
async def test_rows_are_asyncpgs(executor, oracle, table):
    sql = f"SELECT * FROM {table}"
    await oracle.check(await executor.run(gather(sql)), sql)


async def test_a_set_operation_does_not_take_its_first_branchs_scale(executor, oracle):
    for operator in ("UNION", "EXCEPT", "INTERSECT"):
        sql = f"SELECT g::numeric(8, 2) AS n FROM generate_series(1, 3) g {operator} SELECT 1.234"
        await oracle.check(await executor.run(ForeignScan("s0", sql)), sql)


async def test_other_types_come_as_psql_prints_them(select):
    result = await select(
        "'10.0.0.2'::inet, int4range(1, 5), (3, 'a,b')::dimensions, ROW(1, 'x'),"
        "ARRAY['::1'::inet],"
        "'orders'::regclass, '101'::varbit, pg_sleep(0), makeaclitem(0, 10, 'SELECT', false)"
    )
    assert result.rows() == [
        ("10.0.0.2", "[1,5)", '(3,"a,b")', "(1,x)", "{::1}", "orders", "101", "", "=r/postgres")
    ]


async def test_a_row_is_a_tuple_with_names(select):
    result = await select("1 AS a, 'x' AS count, NULL AS \"b c\"")
    (row,) = pickle.loads(pickle.dumps(result.rows()))
    assert row == (1, "x", None) and hash(row) == hash((1, "x", None))
    assert (row["count"], row[-1], row[:2], row.get("z", 5)) == ("x", None, (1, "x"), 5)
    assert dict(row) == {"a": 1, "count": "x", "b c": None}
    with pytest.raises(KeyError):
        row["z"]


async def test_a_declared_numeric_keeps_its_digits_and_nan(select):
    rows = (await select("unnest('{NaN,0,-1.5}'::numeric[])::numeric(38, 37)")).rows()
    assert [f"{row[0]:f}" for row in rows] == ["NaN", "0." + "0" * 37, "-1.5" + "0" * 36]


async def test_rows_without_columns(executor):
    result = await executor.run(PassThrough(gather("SELECT FROM products")))
    assert (result.rows(), result.to_arrow().num_rows) == ([()] * 90, 90)


async def test_a_value_larger_than_any_chunk(select):
    assert first_column(await select("repeat('é', 5000000)")) == ["é" * 5_000_000]


@pytest.mark.parametrize("type_name", random_values.SCALARS)
async def test_what_rows_gives_can_be_a_parameter(executor, select, type_name):
    for name in (type_name, f"{type_name}[]"):
        sql = random_values.table(random.Random(3), [name], 12)
        values = [row[1] for row in (await executor.run(ForeignScan("s0", sql))).rows()]
        again = await select(", ".join(f"${i + 1}::{name}" for i in range(12)), *values)
        assert_same_rows(again.rows(), [values])


@pytest.mark.parametrize("type_name", random_values.ALL)
@pytest.mark.one_in(2)
async def test_an_outer_value_reaches_the_server_exactly(executor, type_name):
    values = random_values.table(random.Random(4), [type_name], 15)
    left = ForeignScan("s0", f"SELECT c0, c0::text AS before FROM ({values}) t")
    right = ForeignScan("s1", f"SELECT $1::{type_name}::text AS after", [Outer("c0")])
    rows = (await executor.run(Project(NestedLoop(left, right), ["before", "after"]))).rows()
    assert len(rows) == 15 and all(before == after for before, after in rows)


async def test_extreme_moments_survive_as_outer_values(executor):
    extremes = {"date": "4713-01-01 BC", "timestamp": "200000-02-29 01:02:03", "time": "24:00:00"}
    for type_name, text in extremes.items():
        left = ForeignScan("s0", f"SELECT $1::{type_name} AS v", [text])
        right = ForeignScan("s0", f"SELECT $1::{type_name}::text AS t", [Outer("v")])
        assert first_column(await executor.run(Project(NestedLoop(left, right), ["t"]))) == [text]


async def test_postgresqls_text_is_a_parameter_of_any_type(select):
    result = await select("$1::int + 1, $2::inet, $3::int[], $4::tier", "41", "::1", "{1,2}", "pro")
    assert result.rows() == [(42, "::1", [1, 2], "pro")]
    assert first_column(await select("$1::interval", np.timedelta64(5000, "ns"))) == [
        datetime.timedelta(microseconds=5)
    ]
    hostile = "'; DROP TABLE orders; -- $2 \\"
    assert (await select("$1::text, $2::text[]", hostile, [hostile, "NULL", None])).rows() == [
        (hostile, [hostile, "NULL", None])
    ]


@pytest.mark.parametrize(
    ("sql", "args", "message"),
    [
        ("$1::int", [], "takes 1 parameter"),
        ("1", [1], "takes 0 parameter"),
        ("$1::text", [b"x"], r"\$1 is text, and cannot take this bytes"),
        ("$1::text", [[1]], "cannot take this list"),
        ("$1::jsonb", [{}], "json.dumps"),
        ("$1::text", ["\ud800"], "not valid Unicode"),
        ("$1::timestamp", [datetime.datetime.now(datetime.UTC)], "time zone"),
        ("$1::int[]", [[[[[[[[1]]]]]]]], "at most 6 dimensions"),
        ("$1::int", [1.5], "invalid input syntax"),
        ("$1::int2", [70_000], "out of range"),
        ("$1::text", ["a\0b"], "0x00"),
    ],
)
async def test_a_bad_parameter(select, sql, args, message):
    with pytest.raises(asyncexec.Error, match=message) as raised:
        await select(sql, *args)
    assert raised.value.shard == "s0"


async def test_arrow_types(executor):
    sql = """SELECT 1.5::numeric(8, 2), 1.5::numeric(50, 1), '1 mon 2 days 3 sec'::interval,
             md5('')::uuid, '{"a": 1}'::jsonb, 'pro'::tier, ARRAY['1 sec'::interval, NULL],
             timestamptz '2000-01-01 09:00+09', '::1'::inet, 1.50"""
    async with executor.stream(ForeignScan("s0", sql)) as batches:
        batch = await anext(batches)
    interval = pa.month_day_nano_interval()
    assert batch.schema.types == [
        *(pa.decimal128(8, 2), pa.decimal256(50, 1), interval, pa.uuid(), pa.string()),
        *(pa.string(), pa.list_(interval), pa.timestamp("us", "UTC"), pa.string(), pa.string()),
    ]
    assert [column[0].as_py() for column in batch.columns] == [
        *(Decimal("1.50"), Decimal("1.5"), (1, 2, 3 * 10**9)),
        *(uuid.UUID("d41d8cd98f00b204e9800998ecf8427e"), '{"a": 1}', "pro", [(0, 0, 10**9), None]),
        *(datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC), "::1", "1.50"),
    ]


@pytest.mark.parametrize(
    ("values", "arrow_type"),
    [
        (["123.4", "-0.001", None], pa.decimal128(6, 3)),
        (["0.5"], pa.decimal128(1, 1)),
        (["0"], pa.decimal128(1, 0)),
        ([], pa.decimal128(1, 0)),
        (["1e50", "0.25"], pa.decimal256(53, 2)),
        (["9" * 76], pa.decimal256(76, 0)),
    ],
)
async def test_a_numeric_with_no_scale_is_the_narrowest_decimal(select, values, arrow_type):
    column = pa.table(await select("unnest($1::numeric[])", values)).column(0)
    assert column.type == arrow_type
    assert column.to_pylist() == [value and Decimal(value) for value in values]


async def test_a_stream_gives_numerics_as_asked(executor):
    async def streamed(value, numeric):
        scan = ForeignScan("s0", "SELECT $1::numeric AS n", [value])
        async with executor.stream(scan, numeric=numeric) as batches:
            return (await anext(batches))["n"][0].as_py()

    assert await streamed("0.1", pa.float64()) == 0.1
    assert await streamed("0.1", pa.decimal128(5, 2)) == Decimal("0.10")
    for value, numeric in [
        ("0.001", pa.decimal128(5, 2)),
        ("1e90", pa.decimal128(38, 0)),
        ("1e400", pa.float64()),
    ]:
        with pytest.raises(asyncexec.DataError, match='column "n"'):
            await streamed(value, numeric)
    with pytest.raises(asyncexec.PlanError, match="numeric must be"):
        await streamed("1", pa.int32())


@pytest.mark.parametrize(
    "value",
    [
        "'NaN'::numeric(8, 2)",
        "'Infinity'::numeric",
        "1e80",
        "'infinity'::date",
        "'-infinity'::timestamptz",
        "'24:00'::time",
        "'3000000 hours'::interval",
        "'{{1},{2}}'::int[]",
        "'[0:0]={1}'::int[]",
        "ARRAY['infinity'::date]",
        "'294276-01-01'::timestamp",
    ],
)
async def test_what_arrow_cannot_hold_names_the_column_and_the_cast(select, value):
    with pytest.raises(asyncexec.DataError, match=r'(?s)column "odd".*"odd"::text'):
        (await select(f"{value} AS odd")).to_arrow()


@pytest.mark.parametrize(
    "value", ["'10000-01-01'::date", "'0001-01-01 BC'::timestamptz", "'24:00'::time"]
)
async def test_what_python_cannot_hold_names_the_column(select, value):
    with pytest.raises(asyncexec.DataError, match='column "odd"'):
        (await select(f"{value} AS odd")).rows()


async def test_types_survive_a_users_node_and_a_round_trip_through_arrow(executor, oracle):
    sql = "SELECT id, tier, balance FROM customers"
    table = (await executor.run(gather(sql))).to_arrow(numeric=pa.string())
    for source in (PassThrough(gather(sql)), LocalScan(table)):
        result = await executor.run(Sort(source, ["tier", "balance", "id"]))
        await oracle.check(result, sql + " ORDER BY 2, 3, 1", ordered=True)
    with pytest.raises(asyncexec.UnsupportedError, match="collation"):
        await executor.run(Sort(PassThrough(gather("SELECT name FROM customers")), ["name"]))


async def test_local_tables_take_postgresqls_types(executor):
    moment = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    given = {
        "int8": (pa.array([1], pa.int8()), 1),
        "uint64": (pa.array([2**64 - 1], pa.uint64()), Decimal(2**64 - 1)),
        "large": (pa.array(["x"], pa.large_string()), "x"),
        "dictionary": (pa.array(["x"]).dictionary_encode(), "x"),
        "nanoseconds": (pa.array([moment], pa.timestamp("ns", "Asia/Tokyo")), moment),
        "duration": (pa.array([5], pa.duration("s")), datetime.timedelta(seconds=5)),
        "list": (pa.array([[9], [1, None]], pa.large_list(pa.int8()))[1:], [1, None]),
        "wide": (pa.array([Decimal("1e-9")], pa.decimal256(50, 9)), Decimal("1e-9")),
        "uuid": (pa.array([b"\0" * 16], pa.uuid()), uuid.UUID(int=0)),
        "struct": (pa.array([{"k": 1}]), {"k": 1}),
        "null": (pa.nulls(1), None),
    }
    result = await executor.run(local(**{name: array for name, (array, _) in given.items()}))
    assert result.rows() == [tuple(value for _, value in given.values())]
    with pytest.raises(asyncexec.DataError, match='column "t"'):
        await executor.run(local(t=pa.array([1], pa.timestamp("ns"))))


async def test_an_iterator_is_read_once_and_closed(executor):
    closed = []

    async def batches():
        try:
            while True:
                yield pa.record_batch({"a": [1]})
        finally:
            closed.append(True)

    scan = LocalScan(batches())
    async with executor.stream(scan) as stream:
        await anext(stream)
    assert closed == [True]
    with pytest.raises(asyncexec.PlanError, match="read already"):
        await executor.run(Aggregate(scan))
