"""Every type, in both formats and both directions, against the home shard itself.

The home shard holds each row under an even key, and another shard holds it under an odd one. So
what the server gives for the odd keys must be what the home shard gives for the even, OIDs and all.
"""

import random
import struct
from dataclasses import astuple
from urllib.parse import urlsplit

import pytest
import uvloop

from asyncexec.postgres.codec.parameters import Binary
from asyncexec.server.wire import directory
from asyncexec.sql.quote import literal
from tests.support.servers import PATIENCE_SECONDS
from tests.support.soak import SOAKING, share
from tests.support.wire import answer, logged_in, simple_answer

DEFINITIONS = """
CREATE EXTENSION hstore; CREATE EXTENSION citext;
CREATE TYPE mood AS ENUM ('sad', 'so "so"', 'NULL');
CREATE DOMAIN code AS varchar(3) CHECK (VALUE <> 'bad');
CREATE DOMAIN moods AS mood[];
CREATE TYPE words AS RANGE (subtype = text, collation = "C");
CREATE TYPE pair AS (m mood, at timestamptz, gone int, raw bytea, n numeric(6, 2));
ALTER TYPE pair DROP ATTRIBUTE gone;
CREATE TYPE nest AS (
    p pair[], c code, span interval, f float4, b bool, u uuid, day date, j jsonb, t time, h hstore);
"""
VALUES = {
    "bool": ["t", "f"],
    "int2": ["-32768"],
    "int4": ["2147483647"],
    "int8": ["-9223372036854775808"],
    "oid": ["4294967295"],
    "float4": ["0.1", "NaN", "1e-45"],
    "float8": ["1e23", "-0", "-Infinity"],
    "numeric": ["-0.00012300", "1e30", "NaN", "-Infinity"],
    "numeric(9,3)": ["-10000.5", "0"],
    "text": ["", 'é "a" \\ {}', "NULL"],
    "varchar(7)": ["a b"],
    "char(3)": ["a"],
    "name": ["pg"],
    '"char"': ["a", ""],
    "bytea": ["\\x00ff5c22", ""],
    "date": ["2024-02-03", "0044-03-15 BC", "infinity"],
    "time(2)": ["24:00", "01:02:03.45"],
    "timetz": ["01:02:03.5-03:30", "00:00+15:59:01"],
    "timestamp": ["2024-02-03 04:05:06.789", "-infinity"],
    "timestamptz(3)": ["2024-11-03 04:00+00", "1800-01-01 00:00+00", "20000-07-01 00:00+00"],
    "interval": ["-1 year 2 days -03:00:00.5", "0"],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    "json": ['{"b": 1,  "a": []}'],
    "jsonb": ['{"b": 1,  "a": []}'],
    "jsonpath": ["$.a[*] ? (@ > 1)"],
    "xml": ["<a>é</a>"],
    "money": ["-1234.56"],
    "inet": ["10.0.0.1", "::ffff:1.2.3.4/100"],
    "cidr": ["10.0.0.0/8", "::1"],
    "macaddr": ["08:00:2b:01:02:03"],
    "macaddr8": ["08:00:2b:01:02:03:04:05"],
    "bit(3)": ["101"],
    "varbit": ["", "100000001"],
    "point": ["(1.5,-1e300)", "(NaN,Infinity)"],
    "line": ["{1,2,3}"],
    "lseg": ["[(0,0),(1,2)]"],
    "box": ["(3,4),(1,2)"],
    "path": ["[(0,0),(1,2)]", "((0,0),(1,2),(3,0))"],
    "polygon": ["((0,0),(1,2),(3,0))"],
    "circle": ["<(1,2),3>"],
    "tsvector": ["a:1A fat:2 'it''s'"],
    "tsquery": ["a & !(b | c:*)"],
    "int4range": ["[1,5)", "empty", "(,)"],
    "numrange": ["(0.10,1e9]"],
    "daterange": ["[0044-03-15 BC,2024-02-03)", "[2024-01-02,infinity)"],
    "tsrange": ['["2024-02-03 04:05:06.7",)'],
    "tstzrange": ['["2024-11-03 04:00+00","2024-11-03 05:00+00")', '("1800-01-02 00:00+00",)'],
    "int8multirange": ["{}", "{[1,2),[5,)}"],
    "words": ['["",")\\"x,"]'],
    "words_multirange": ['{["a]","b)"),[c,d]}'],
    "tid": ["(4294967295,7)"],
    "xid": ["7"],
    "xid8": ["18446744073709551615"],
    "cid": ["7"],
    "pg_lsn": ["16/B374D848"],
    "pg_snapshot": ["10:20:10,14"],
    "int2vector": ["1 2"],
    "oidvector": ["1 2"],
    "regclass": ["pg_class", "pair"],
    "regtype": ["mood"],
    "regproc": ["now"],
    "refcursor": ["c"],
    "hstore": ['a=>1, "b c"=>NULL'],
    "citext": ["Ab"],
    "mood": ['so "so"', "NULL"],
    "code": ["abc"],
    "moods": ["{sad,NULL}"],
    "pair": ['(sad,"2024-02-03 04:05+00","\\\\x005c22",1.5)', "(,,,)"],
    "nest": ['("{""(sad,,,1)"",NULL}","",1 day,0.1,t,,2024-02-03,"{""a"": 1}",12:00,a=>b)'],
}
SETTINGS = [
    "",
    "SET TimeZone = 'America/St_Johns'; SET DateStyle = 'SQL, DMY'; SET bytea_output = escape",
    "SET TimeZone = 'Asia/Kolkata'; SET DateStyle = Postgres; SET IntervalStyle = iso_8601",
    "SET TimeZone = -3; SET DateStyle = German; SET IntervalStyle = sql_standard",
]
HUGE = Binary(struct.pack("!5h", 1, 32_000, 0, 0, 1))  # a numeric of 128,001 digits
NAMES = [*VALUES, *(f"{name}[]" for name in VALUES)]
COLUMNS = [f"c{n}" for n in range(len(NAMES))]
ROWS = max(map(len, VALUES.values())) + 1


def value(name, row):
    if not name.endswith("[]"):
        return f"{literal(VALUES[name][row])}::{name}" if row < len(VALUES[name]) else "NULL"
    quoted = (text.replace("\\", "\\\\").replace('"', '\\"') for text in VALUES[name[:-2]])
    comma = ";" if name == "box[]" else ","
    items = "{" + comma.join([*(f'"{text}"' for text in quoted), "NULL"]) + "}"
    square = f"[0:1][2:{len(VALUES[name[:-2]]) + 2}]={{{items}{comma}{items}}}"
    return literal([items, "{}", square][row]) if row < 3 else "NULL"


@pytest.fixture(scope="module")
def typed_dsns(cluster):
    def script(parity):
        rows = (
            f"({2 * row + parity}, {', '.join(value(name, row) for name in NAMES)})"
            for row in range(ROWS)
        )
        # The other shard's columns have other numbers too.
        columns = ", ".join(f"{c} {name}" for c, name in zip(COLUMNS, NAMES, strict=True))
        return f"""{DEFINITIONS}
            CREATE TABLE t ({"gone int," * parity} k int, {columns});
            {"ALTER TABLE t DROP gone;" * parity}
            INSERT INTO t VALUES {", ".join(rows)}"""

    async def create():
        return [await cluster.create_database(f"typed{n}", script(n)) for n in range(2)]

    return uvloop.run(create())


@pytest.fixture
async def clients(typed_dsns, connect, serve, resources, monkeypatch):
    """One of the server's, and one of the home shard's."""
    monkeypatch.setattr(directory, "_TABLE_PATIENCE_SECONDS", PATIENCE_SECONDS)
    executor = await connect(typed_dsns, placements=[{"keys": {"t": "k"}, "method": "modulo"}])
    dsns = (await serve(executor)).dsn, typed_dsns[0]
    return [await resources.enter_async_context(logged_in(dsn)) for dsn in dsns]


def selecting(columns, parity):
    keys = ", ".join(map(str, range(parity, 2 * ROWS, 2)))
    return f"SELECT {', '.join(columns)} FROM t WHERE k IN ({keys}) ORDER BY k"


async def assert_same(clients, columns, binary):
    ours, theirs = [
        await answer(client, selecting(columns, parity), binary=binary)
        for client, parity in zip(clients, (1, 0), strict=True)
    ]
    assert (ours.error, theirs.error) == (None, None)
    assert [*map(astuple, ours.fields)] == [*map(astuple, theirs.fields)]
    for own, expected in zip(ours.rows, theirs.rows, strict=True):
        assert dict(zip(columns, own, strict=True)) == dict(zip(columns, expected, strict=True))


async def test_results_are_the_home_shards_bytes(clients):
    for settings in SETTINGS if SOAKING else SETTINGS[:3]:
        for client in clients:
            assert (await simple_answer(client, settings)).error is None
        for binary in (False, True):
            await assert_same(clients, COLUMNS, binary)
    await assert_same(clients, COLUMNS, [n % 2 == 0 for n in range(len(COLUMNS))])
    for client in clients:
        await simple_answer(client, "SET extra_float_digits = -3")
    await assert_same(clients, COLUMNS, False)


async def test_anonymous_records_in_binary(clients):
    mood, pair = (COLUMNS[NAMES.index(name)] for name in ("mood", "pair"))
    records = [
        f"ROW(c1, 'a', NULL, NULL::int, {mood}, ROW({pair}, 1.5))",
        "ROW()",
        "ARRAY(SELECT (c0, ARRAY[n]) FROM generate_series(1, 2) n)",
        f"(SELECT array_agg((n, {mood}, ARRAY[n])) FROM generate_series(1, 2) n)",
        "(SELECT ROW(count(*), 2) FROM generate_series(1, 2))",
        "json_each_text('{\"a\": 1}')",
    ]
    await assert_same(clients, records, True)
    for sql in (
        "SELECT x FROM (SELECT 1 AS a, 'b'::text) x",
        "SELECT x.*, r FROM (SELECT (1, 2.5) AS r) x",
        "SELECT array_agg((k / 2, c0) ORDER BY k) FROM t WHERE k = 0 GROUP BY c1",
    ):
        ours, theirs = [await answer(client, sql, binary=True) for client in clients]
        assert ours == theirs and ours.rows, sql
    unknown = "SELECT CASE WHEN c0 THEN (1, 2) ELSE (1.5, 2, 3) END FROM t"
    assert (await answer(clients[0], unknown, binary=True)).error == "0A000"
    assert (await answer(clients[0], unknown)).error is None


async def samples(direct):
    """Each type's OID, with its values in text and in binary."""
    texts, sent = [await answer(direct, selecting(COLUMNS, 0), binary=b) for b in (False, True)]
    return [field.type_oid for field in texts.fields], texts.rows, sent.rows


async def test_parameters_of_declared_types(clients):
    oids, texts, sent = await samples(clients[1])
    sql = f"SELECT {', '.join(f'${n + 1}' for n in range(len(oids)))} FROM t WHERE k = "
    for row in (*texts, *([None if v is None else Binary(v) for v in row] for row in sent)):
        ours, theirs = [
            await answer(client, sql + key, row, oids)
            for client, key in zip(clients, "10", strict=True)
        ]
        assert (ours.error, ours.parameters, ours.fields) == (None, *theirs[1:3])
        assert [*zip(NAMES, *ours.rows, strict=True)] == [*zip(NAMES, *theirs.rows, strict=True)]


async def test_declared_and_inferred_types_act_as_on_one_server(clients):
    mood, code = (COLUMNS[NAMES.index(name)] for name in ("mood", "code"))
    one, half = Binary((1).to_bytes(2)), b"0.5"
    for sql, values, oids in [
        ("SELECT $1, (($1)), $1 AS a, $1 / 2, pg_typeof($1), '$1' -- $1", [one], [21]),
        ("SELECT $1, $2", [b"a", b"b"], [0, 705]),
        ("SELECT $2", [half, half], [701, 1700]),
        ("SELECT 1", [half], [701]),
        ("SELECT $2", [half, half], [0, 1700]),
        ("SELECT $1, $2 + 1", [half, b"2"], [1700]),
        ("SELECT $1 + 1", [b"1"], [25]),
        ("SELECT $1", [b"1"], [4_000_000]),
        ("SELECT $1::int", [], []),
        ("SELECT $1::int", [b"one"], []),
        ("SELECT $1::text", [b"\xff"], []),
        ("SELECT $1::int4", [Binary(b"abc")], []),
        ("SELECT $1::int4", [Binary(b"abcde")], []),
        ("SELECT $1::time", [Binary(b"abcdefgh")], []),
        ("SELECT $1::int2[]", [Binary(struct.pack("!5i ih ih", 1, 0, 21, 2, 1, 2, -7, 2, 8))], []),
        ("SELECT $1::numeric", [HUGE], []),
        ("SELECT $1::int4[]", [Binary(bytes(11) + b"\x19")], []),
        ("SELECT $1::text", [b"a\0"], []),
        ("SELECT $1::int2", [b"70000"], [23]),
        ("SELECT $1::code", [b"bad"], []),
        ("SELECT $1::text[], $2::text[]", [b'{a,"b\\"", null,"NULL"}', b"{nuLL,a}"], []),
        ("SELECT count(*) FROM t WHERE k = $1", [half], [1700]),
        ("SELECT k FROM t WHERE k = $1", [b"zero"], []),
        ("SELECT k FROM t WHERE k = ANY($1) ORDER BY k LIMIT $2", [b"{0,2}", one], [0, 21]),
        (f"SELECT {mood} FROM t WHERE {mood} = $1 AND k % 2 = 0", [b"NULL"], []),
        (f"SELECT {code} FROM t WHERE {code} = $1 AND k = 0", [b"abc"], [1043]),
    ]:
        ours, theirs = [await answer(client, sql, values, oids) for client in clients]
        if oids == [4_000_000]:  # for which a server has only an internal error
            assert ours.error == "42704" and theirs.error
        else:
            assert ours == theirs, sql


@pytest.mark.parametrize("seed", range(30 if SOAKING else 1))
async def test_damaged_binary_parameters_are_taken_as_one_server_takes_them(clients, seed):
    rng, (oids, _, sent) = random.Random(seed), await samples(clients[1])
    faults = []
    # A server takes a tsquery with an empty word, though it could not read its own text for it.
    printable = [n for n, name in enumerate(NAMES) if not name.startswith("tsquery")]
    for position in share(printable, 6, seed):
        data = bytearray(sent[0][position])
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 99])] = rng.choice([b"", b"\0", b"\1", b"\xff"])
        ours, theirs = [
            await answer(client, "SELECT $1", [Binary(data)], [oids[position]])
            for client in clients
        ]
        # A value with several faults may be refused for another of them.
        if ours.rows != theirs.rows or (ours.error == "XX000" and theirs.error != "XX000"):
            faults.append((NAMES[position], bytes(data), ours.error, theirs.error, ours.rows))
    assert not faults


async def test_a_few_bytes_cannot_swell_without_bound(clients):
    array = struct.pack("!5i", 1, 0, 1700, 1000, 1) + 1000 * (len(HUGE).to_bytes(4) + HUGE)
    assert (await answer(clients[0], "SELECT $1::numeric[]", [Binary(array)])).error == "54000"


@pytest.mark.needs_rule("prune_shards")
async def test_declared_keys_still_prune(clients):
    for condition, value, oid in (("= $1", b"1", 21), ("= ANY($1)", b"{1,3}", 1016)):
        plan = await answer(
            clients[0], f"EXPLAIN SELECT k FROM t WHERE k {condition}", [value], [oid]
        )
        assert b"pruned s0" in plan.rows[0][0]


async def test_no_tenants_values_are_converted_on_anothers_server(typed_dsns, connect, serve, link):
    elsewhere = await link(typed_dsns[1])
    assert urlsplit(elsewhere.dsn).port != urlsplit(typed_dsns[0]).port
    executor = await connect({"a": typed_dsns[0], "b": elsewhere.dsn}, isolated=True)
    local, foreign = (COLUMNS[NAMES.index(name)] for name in ("pair", "tsvector"))
    async with logged_in((await serve(executor)).dsn) as client:
        assert (await answer(client, f"SELECT {local} FROM t", binary=True)).error is None
        assert (await answer(client, f"SELECT {foreign} FROM t", binary=True)).error == "0A000"
    async with logged_in((await serve(executor.only("b"))).dsn) as client:
        assert (await answer(client, f"SELECT {foreign} FROM t", binary=True)).error is None
