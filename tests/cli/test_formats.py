"""What `query` writes, against what PostgreSQL writes."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.soak import share

TABLES = ["edges", "exotic", "customers", "orders", "nothing", '"Odd ""Name"']
MOMENTS = """
SELECT t AS zoned, t AT TIME ZONE 'UTC' AS naive, (t AT TIME ZONE 'UTC')::date AS day,
       (t AT TIME ZONE 'UTC')::time AS clock, ARRAY[t, NULL] AS several
FROM (SELECT unnest('{4713-11-25 00:00Z BC, 0001-12-31 23:59:59Z BC, 0001-01-01 00:00Z, 0099-03-01Z,
        1850-06-01 12:00Z, 1937-07-01Z, 1969-12-31 23:59:59.5Z, 2038-07-01Z, 2900-07-01 00:00:10Z,
        9999-12-31 23:59:59.999999Z, 10000-07-01Z, 294000-07-01 01:02:03.04Z}'::timestamptz[])
      UNION ALL SELECT generate_series('2024-03-09Z'::timestamptz, '2024-11-04Z', '5 h 29 min')
      UNION ALL SELECT timestamptz '2024-03-31 01:00Z' + generate_series(-2, 1) * interval '0.5 s'
) AS moments(t) ORDER BY 1
"""
WHOLE_SECONDS = """
SELECT nullif(t, '1969-12-31 00:00Z') AS zoned, t::timestamp AS naive, t::date AS day,
       md5(extract(epoch FROM t)::text)::uuid AS reference,
       nullif(extract(hour FROM t), 3) > 9 AS late
FROM generate_series('1969-12-31 00:00Z'::timestamptz, '1970-05-01 00:00Z', '59 min 59 s') t
ORDER BY t
"""
INTERVALS = """
SELECT make_interval(months => m, days => d) + s * interval '1 s' AS span
FROM unnest('{0,1,-1,12,-12,14,-25}'::int[]) m, unnest('{0,1,-1,40}'::int[]) d,
     unnest('{0,1,-1,0.25,-0.000001,60,-61.5,3600,-3600,360000.01}'::float8[]) s
ORDER BY m, d, s
"""
FLOATS = """
SELECT x AS wide, CASE WHEN abs(x) BETWEEN 1e-44 AND 3e38 THEN x::float4 END AS narrow
FROM (SELECT (m || 'e' || e)::float8 FROM generate_series(-45, 45) e,
          unnest('{1,-2,5,9.5,1.2345678,8.589973,9.999999999999999,3.3554448}'::text[]) m
      UNION ALL SELECT 2::float8 ^ e FROM generate_series(-1074, 1023) e
      UNION ALL SELECT hashint4(g) / 2::float8 ^ (g % 64 - 32) FROM generate_series(1, 4000) g
      UNION ALL SELECT 131072 + g / 64::float8 FROM generate_series(1, 64) g
      UNION ALL SELECT unnest('{1.7976931348623157e308,NULL}'::float8[])
) AS floats(x) ORDER BY 1
"""
AWKWARD = r"""
SELECT ARRAY['', 'null', 'a b', 'a,b', '{', '"', '\', E'\n', 'é', NULL] AS texts,
       '[0:1][2:2]={{1},{2}}'::int[] AS bounded, ARRAY['\x005c27ff41'::bytea] AS raw,
       ARRAY[1.5, 'NaN', NULL]::numeric(4, 2)[] AS decimals, ARRAY[true, NULL] AS flags,
       ARRAY['1 day -2 h'::interval] AS spans, ARRAY['{"a": [1]}'::jsonb] AS documents,
       0.000000001::numeric(12, 10) AS tiny, '24:00'::time AS midnight, 7::oid AS "a,""b",
       E'cr\rhere' AS cr, E'\x01\x1b\b\f' AS controls, ' lead' AS spaced, '\.' AS dot,
       NULL::uuid AS twice, NULL::date AS twice
"""
UNDECODED = r"""
SELECT '[0:1][1:1]={{::1},{NULL}}'::inet[] AS hosts, '{}'::cidr[] AS none, NULL::inet[] AS absent,
       ARRAY[box '(1,2),(3,4)', box '(0,0),(1,1)'] AS boxes, ARRAY[B'', B'1'::varbit] AS bits,
       ARRAY['NULL', E'{"a\\b",\né}']::xml[] AS marked, ARRAY[int4range(1, 3)] AS ranges
"""
ZONES = [
    *("Europe/Berlin", "america/new_york", "Asia/Kolkata", "Australia/Lord_Howe"),
    *("Africa/Monrovia", "-3.5", "+02:00", "UTC+3", "CET-1CEST,M3.5.0,M10.5.0/3", "ABC5DEF"),
]
CASES = [
    *((f"SELECT * FROM {table} ORDER BY id", {}) for table in TABLES),
    *((sql, {}) for sql in (MOMENTS, INTERVALS, FLOATS, AWKWARD, UNDECODED)),
    ("SELECT FROM customers", {}),
    (r"VALUES ('\.'), (''), (NULL), ('\.x')", {}),
    ("SELECT NULL::int AS a UNION ALL SELECT 1", {}),
    ("SELECT * FROM orders ORDER BY id LIMIT 50 OFFSET 7", {"TimeZone": "Asia/Tokyo"}),
    ("SELECT * FROM edges ORDER BY id", {"TimeZone": "America/St_Johns"}),
    *((MOMENTS, {"TimeZone": zone}) for zone in share(ZONES, 2, "zones")),
    *((WHOLE_SECONDS, {"TimeZone": zone}) for zone in ("UTC", "-3.5", "America/New_York")),
    *(
        (MOMENTS, {"DateStyle": style, "TimeZone": "Europe/Berlin"})
        for style in ("SQL, MDY", "sql,dmy", "German", "Postgres, MDY", "Postgres, DMY")
    ),
    *((INTERVALS, {"IntervalStyle": s}) for s in ("postgres_verbose", "sql_standard", "iso_8601")),
    *((FLOATS, {"extra_float_digits": digits}) for digits in ("0", "-3", "-15")),
    (AWKWARD, {"bytea_output": "escape"}),
]


async def copied(connection, sql):
    output = io.BytesIO()
    await connection.copy_from_query(sql, output=output, format="csv", header=True)
    return output.getvalue()


@pytest.mark.parametrize(("sql", "settings"), CASES, ids=range(len(CASES)))
@pytest.mark.one_in(6)
async def test_text_is_what_postgresql_writes(cli, oracle, sql, settings):
    for name, value in settings.items():
        await oracle.connection.execute("SELECT set_config($1, $2, false)", name, value)
    flags = [f"--set={name}={value}" for name, value in settings.items()]
    ours = await cli("query", sql, *flags, "--no-escape-formulas")
    assert (ours.code, ours.err) == (0, "")
    assert ours.raw.split(b"\n") == (await copied(oracle.connection, sql)).split(b"\n")
    if "exotic" not in sql:  # whose composite is text here
        objects = await oracle.connection.fetch(f"SELECT row_to_json(t)::text FROM ({sql}) t")
        lines = (await cli("query", sql, *flags, "--format", "jsonl")).out.split("\n")
        assert lines == [*(row[0] for row in objects), ""]


@pytest.mark.parametrize("flags", [(), ("--each",)])
async def test_the_servers_own_settings_are_used(cli, cluster, new_database, flags):
    dsn = await new_database()
    await cluster.execute(f"ALTER DATABASE {dsn.rpartition('/')[2]} SET TimeZone = 'Asia/Tokyo'")
    done = await cli("query", "-s", dsn, "SELECT '2024-01-01 00:00Z'::timestamptz", *flags)
    assert done.out.endswith("2024-01-01 09:00:00+09\n")


async def test_json_is_one_array(cli):
    rows = json.loads((await cli("query", "SELECT * FROM exotic ORDER BY id", "--format=json")).out)
    assert [row["id"] for row in rows] == [1, 2, 3, 4]
    assert (rows[0]["doc"], rows[0]["grid"]) == ({"b": 1, "a": 2}, [[1, 2], [3, 4]])
    assert (await cli("query", "TABLE nothing", "--format=json")).out == "[]\n"
    assert len(json.loads((await cli("query", "TABLE orders", "--format=json")).out)) == 6000
    folded = await cli("query", "SELECT E'[1,\\n2]'::json AS a", "--format=jsonl")
    assert folded.out == '{"a":[1, 2]}\n'
    assert '2 columns are named "a"' in (await cli("query", "SELECT 1 a, 2 a", "--format=json")).err
    assert json.loads((await cli("query", "SELECT FROM orders LIMIT 1", "--format=json")).out) == [
        {}
    ]


async def test_formulas_can_be_escaped(cli):
    sql = """SELECT '=1+1' AS "@a", ' -x', E'\\tx', 'a=b', -5, '-Infinity'::float8, 'x;=1'"""
    done = await cli("query", sql, "--escape-formulas")
    header, row = csv.reader(io.StringIO(done.out))
    assert header[0] == "'@a"
    assert row == ["'=1+1", "' -x", "'\tx", "a=b", "-5", "'-Infinity", "x;=1"]
    assert done.out.endswith(',"x;=1"\n')


async def test_parquet_and_arrow(cli, executor):
    sql = "SELECT * FROM orders ORDER BY id"
    expected = (await executor.run(sql)).to_arrow()
    for name in ("orders.parquet", "orders.arrow"):
        assert await cli("query", sql, "-o", name) == (0, b"", "")
    assert pa.ipc.open_file("orders.arrow").read_all().equals(expected)
    stored = pq.read_table("orders.parquet")
    assert stored.drop_columns("lead_time").equals(expected.drop_columns("lead_time"))
    assert stored["lead_time"][0].as_py() == "1 day 01:00:00"

    await cli("query", "TABLE nothing", "-o", "empty.parquet")
    assert pq.read_schema("empty.parquet").names == ["id", "amount", "label"]
    for numeric, stored_as in (("float", pa.float64()), ("9,3", pa.decimal128(9, 3))):
        await cli("query", "SELECT 1.5 AS n", "-o", "n.parquet", "--force", "--numeric", numeric)
        assert pq.read_schema("n.parquet").types == [stored_as]
    refused = await cli("query", "SELECT day FROM edges", "-o", "edges.parquet")
    assert refused.code == 1 and 'column "day" holds an infinity' in refused.err


async def test_a_table_shows_text_as_text(cli):
    sql = "VALUES ('[red]:smile:[/red]', 1.50), (E'\\x1b[2J\\u202e', NULL), ('', 10)"
    table = (await cli("query", sql, "--format=table")).out
    assert [line.split() for line in table.splitlines()[2:]] == [
        ["[red]:smile:[/red]", "1.50"],
        ["\\x1b[2J\\u202e", "NULL"],
        ["10"],
        ["(3", "rows)"],
    ]
    expanded = (await cli("query", "SELECT 1 AS a, E'x\\ny' AS long", "-x")).out
    assert expanded.splitlines()[1:] == ["a     1", "long  x", "      y", "(1 row)"]


@pytest.mark.parametrize("width", [12, 40, 140])
async def test_a_narrow_terminal_loses_nothing(cli, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    for columns in (["7" * 150], ["7" * 150, "7"], ["'7777'"] * 9):
        table = (await cli("query", f"SELECT {', '.join(columns)}", "--format=table")).out
        assert table.count("7") == "".join(columns).count("7")
    assert (await cli("query", "SELECT FROM countries", "--format=table")).out == "(18 rows)\n"


async def test_a_table_says_when_it_leaves_rows_out(cli):
    sql = "SELECT generate_series(1, 1001) AS n"
    few = await cli("query", sql, "--format=table", "--max-rows=2")
    assert few.out.split()[2:8] == ["1", "2", "(1,001", "rows,", "of", "which"]
    whole = (await cli("query", sql, "--format=table")).out.split()
    assert [word for word in whole if word.isdigit()] == [str(n) for n in range(1, 1002)]
