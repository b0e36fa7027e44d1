"""Shards that differ in settings, encodings and collations; and what the user may read."""

import datetime
from itertools import count

import pytest

import asyncexec
from asyncexec.catalog.catalog import Table
from asyncexec.catalog.database import Relation
from asyncexec.planner import drift
from tests.support.servers import Oracle, first_column
from tests.support.sql import JOIN_METHODS, RULES, assert_agrees, forcing, without_rules

_numbers = count()

ODD = {
    "TimeZone": "Asia/Tokyo",
    "DateStyle": "SQL, DMY",
    "IntervalStyle": "sql_standard",
    "extra_float_digits": "0",
    "bytea_output": "escape",
    "default_text_search_config": "german",
}
OTHER = {
    "TimeZone": "America/New_York",
    "DateStyle": "German",
    "IntervalStyle": "iso_8601",
    "extra_float_digits": "-3",
    "standard_conforming_strings": "off",
    "array_nulls": "off",
    "transform_null_equals": "on",
}
EVENTS = r"""
CREATE TABLE events AS
SELECT g AS id, timestamptz '2024-01-31 20:00+00' + g * interval '5 h' AS at, g / 7::float8 AS f,
       make_interval(days => -g, hours => g) AS span, int4send(g) AS raw, nullif(g % 3, 0) AS n,
       tstzrange(to_timestamp(g * 1e6), NULL) AS during, E'a\\b' || g % 2 AS note
FROM generate_series(1, 12) g;
CREATE VIEW recent AS SELECT id FROM events
WHERE at > '2024-02-01 12:00+00' AND span < '-1 day +2 hours' AND note <> E'a\\b0' AND raw <> 'x';
"""
SENSITIVE = [
    "SELECT at::date, count(*) FROM events GROUP BY 1",
    "SELECT at::text, f::text, span::text, raw::text, during FROM events",
    "SELECT at::text FROM events WHERE id = 2",
    "SELECT id FROM events WHERE at > '02/02/2024'",
    r"SELECT id FROM events WHERE note = 'a\b1' OR n = NULL",
    "SELECT max(at)::date, max(at)::text, sum(span)::text, min(f)::text FROM events",
    "SELECT at, span, f, raw, n, during, lag(at) OVER (ORDER BY id)::text FROM events",
    "SELECT a.span, b.at::text FROM events a JOIN events b ON a.at::date = b.at::date",
    "SELECT to_tsvector('Häuser ' || id) FROM events",
    "SELECT * FROM recent",
]


@pytest.fixture
def database(cluster):
    async def create(script, settings=(), how=""):
        name = f"different{next(_numbers)}"
        await cluster.execute(f"CREATE DATABASE {name} TEMPLATE template0 {how}")
        for setting, value in dict(settings).items():
            script += f"; ALTER DATABASE {name} SET {setting} = '{value}'"
        await cluster.execute(script, name)
        return cluster.dsn(name)

    return create


@pytest.mark.parametrize(
    ("defaults", "given", "expected"),
    [([{}, ODD, OTHER], {}, {}), ([ODD, ODD, ODD], {}, ODD), ([OTHER, {}, ODD], ODD, ODD)],
    ids=["the first shard's", "those that all share", "the option's"],
)
@pytest.mark.one_in(3)
async def test_one_set_of_settings(connect, database, session, defaults, given, expected):
    dsns = [
        await database(f"{EVENTS} DELETE FROM events WHERE id % 3 <> {n}", settings)
        for n, settings in enumerate(defaults)
    ]
    given = given and {**given, "transform_null_equals": False}
    oracle = Oracle(await session(await database(EVENTS, expected)))
    placed = [{"keys": {"events": "id"}, "method": "modulo"}]
    for disabled in ((), RULES):
        executor = without_rules(await connect(dsns, placements=placed, settings=given), *disabled)
        for sql in (SENSITIVE[2], *SENSITIVE):
            await assert_agrees(executor, oracle, sql)
        moment, span = datetime.datetime(2024, 2, 1, 9), datetime.timedelta(days=-3, hours=2)
        sql = "SELECT id FROM events WHERE at > $1::timestamp AND span < $2"
        await assert_agrees(executor, oracle, sql, moment, span)


async def test_only_what_differs_is_set_and_nothing_stays(connect, database):
    dsns = [await database(EVENTS, s) for s in ({}, {}, {"TimeZone": "Asia/Tokyo"})]
    executor = await connect(dsns, pool_size=1)
    sql = "SELECT at::text FROM events"
    assert [scan.settings for scan in (await executor.plan(sql)).child.children] == [
        (),
        (),
        (("TimeZone", "UTC"),),
    ]
    assert [scan.round_trips for scan in (await executor.run(sql)).stats.scans] == [1, 1, 1]
    assert ("s2", "Asia/Tokyo") in (await executor.each("SHOW TimeZone")).rows()


def words(*values):
    rows = ", ".join(f"({len(word)}, '{word}', '{{\"w\": \"{word}\"}}')" for word in values)
    return (
        f"CREATE TABLE words (n int, w text, doc jsonb); INSERT INTO words VALUES {rows}; ANALYZE"
    )


async def test_encodings(connect, database, session):
    parts = {"LATIN1": ["é", "zß"], "SQL_ASCII": ["é", "a"], "UTF8": ["李", "é", "zß"]}
    dsns = [await database(words(*w), how=f"ENCODING {name}") for name, w in parts.items()]
    oracle = Oracle(await session(await database(words(*(w for p in parts.values() for w in p)))))
    for method in JOIN_METHODS:
        executor = without_rules(await connect(dsns), *forcing(method))
        for sql in (
            "SELECT w FROM words ORDER BY w",
            "SELECT min(w), max(w), count(DISTINCT w), string_agg(w, '' ORDER BY w) FROM words",
            "SELECT w, rank() OVER (ORDER BY w) FROM words",
            "SELECT a.w, b.n FROM words a JOIN words b USING (w)",
            "SELECT w FROM words WHERE w < (SELECT max(w) FROM words)",
        ):
            await assert_agrees(executor, oracle, sql)
    with pytest.raises(asyncexec.ShardError, match=r'shard "s0".*LATIN1'):
        await executor.run("SELECT n FROM words WHERE w = '李'")


async def test_default_collations(connect, database, session):
    if (await session(await database("SELECT"))).get_server_version().major < 15:
        pytest.skip("a database's default can be ICU's from version 15")
    icu = "LOCALE_PROVIDER icu ICU_LOCALE 'und'"
    dsns = [await database(words("a", "É", "Bb")), await database(words("B", "é", "c"), how=icu)]
    oracle = Oracle(await session(await database(words("a", "É", "Bb", "B", "é", "c"))))
    executor = await connect(dsns)
    for sql in (
        "SELECT w FROM words ORDER BY w",
        "SELECT max(w) FROM words",
        "SELECT n FROM words WHERE w < 'b'",
        "SELECT n FROM words WHERE w BETWEEN SYMMETRIC 'b' AND 'a'",
        "SELECT n FROM words WHERE w > ALL (SELECT 'b')",
        "SELECT n FROM words WHERE doc->>'w' < 'b'",
        "SELECT n FROM words ORDER BY doc",
        "SELECT min(chr(n + 64)) FROM words",
        "SELECT upper(w) FROM words",
        "SELECT n FROM words WHERE w ILIKE 'é'",
        r"SELECT n FROM words WHERE w ~ '\w'",
        "SELECT a.n FROM s0.words a JOIN s1.words b ON a.w < b.w",
        "SELECT w FROM s0.words UNION SELECT w FROM s1.words ORDER BY 1",
        "SELECT x FROM (SELECT doc->>'w' FROM words LIMIT 9) t(x) ORDER BY x",
    ):
        with pytest.raises(asyncexec.PlanError, match=r"(?s)differs.*on s0.*icu und on s1"):
            await executor.run(sql)
    for sql in (
        'SELECT w FROM words ORDER BY w COLLATE "C"',
        'SELECT max(w COLLATE "und-x-icu"), max(upper(w COLLATE "und-x-icu")) FROM words',
        "SELECT n FROM words WHERE w < 'b' COLLATE \"C\" OR w ~ '^c'",
        "SELECT a.w FROM words a JOIN words b USING (w) WHERE a.n > 0",
        "SELECT n, count(DISTINCT w) FROM words GROUP BY 1 HAVING sum(n) > 1 ORDER BY 2",
        "SELECT n FROM words WHERE (n, n + 1) > (1, 2)",
        "SELECT n FROM words UNION SELECT 5 ORDER BY 1",
    ):
        await assert_agrees(executor, oracle, sql)
    assert first_column(await executor.run("SELECT w FROM s1.words ORDER BY w")) == ["B", "c", "é"]


async def test_an_evaluator_with_another_collation(connect, database, session):
    if (await session(plain := await database("SELECT"))).get_server_version().major < 15:
        pytest.skip("a database's default can be ICU's from version 15")
    icu = "LOCALE_PROVIDER icu ICU_LOCALE 'und'"
    dsns = [await database(words(*w), how=icu) for w in ("aC", "Bd")]
    sql = "SELECT w FROM words ORDER BY w"
    assert first_column(await (await connect(dsns)).run(sql)) == ["a", "B", "C", "d"]
    with pytest.raises(asyncexec.PlanError, match=r"C on \(evaluator\); icu und on s0, s1"):
        await (await connect(dsns, evaluator=plain)).run(sql)


def test_a_view_as_different_versions_print_it():
    def view(*texts):
        relations = {
            f"s{n}": Relation("s", "v", {}, 0, t, "1 ", False) for n, t in enumerate(texts)
        }
        return Table("v", relations, {})

    old, new = (
        "SELECT t.a, sum(t.b) AS sum FROM s.t GROUP BY t.a",
        "SELECT a, sum(b) AS sum FROM s.t",
    )
    assert drift.view_query(view(old, f"{new} GROUP BY a")) == old
    with pytest.raises(asyncexec.PlanError, match="differs between shards"):
        drift.view_query(view(old, f"{new} GROUP BY b"))


GUARDED = """
CREATE TABLE notes AS SELECT g AS id, g % 4 AS team, 'x' AS hidden FROM generate_series(1, 40) g;
CREATE TABLE teams AS SELECT g AS team, g * 10 AS budget FROM generate_series(0, 3) g;
ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON notes TO clerk USING (team < current_setting('app.teams')::int);
CREATE VIEW bypassing AS SELECT id, team FROM notes;
CREATE VIEW owned AS SELECT id, team FROM notes;
CREATE VIEW barrier WITH (security_barrier) AS SELECT * FROM teams WHERE team > 0;
CREATE VIEW ungranted AS SELECT * FROM teams;
CREATE VIEW orphaned AS SELECT * FROM teams;
GRANT SELECT (id, team) ON notes TO clerk;
GRANT SELECT ON teams, bypassing, barrier, orphaned TO clerk;
ALTER VIEW owned OWNER TO clerk;
ALTER VIEW orphaned OWNER TO nobody;
DO $$ BEGIN IF current_setting('server_version_num')::int >= 150000 THEN
    CREATE VIEW invoking WITH (security_invoker) AS SELECT id, team FROM notes;
    GRANT SELECT ON invoking TO clerk;
END IF; END $$;
ANALYZE;
"""


async def test_policies_and_privileges(connect, cluster, database, session):
    await cluster.execute(
        """CREATE ROLE clerk LOGIN PASSWORD 'secret'; CREATE ROLE nobody;
           ALTER ROLE clerk SET app.teams = 3"""
    )
    keep = "DELETE FROM notes WHERE id % 3 <> {0}; DELETE FROM teams WHERE team % 3 <> {0}"
    admins = [await database(GUARDED + s) for s in ("SELECT", *map(keep.format, range(3)))]
    whole, *dsns = (f"postgresql://clerk:secret@{dsn.partition('@')[2]}" for dsn in admins)
    oracle = Oracle(await session(whole))
    for disabled in (*map(forcing, JOIN_METHODS), RULES, ()):
        executor = without_rules(await connect(dsns), *disabled)
        for sql in (
            "SELECT count(*), sum(id) FROM notes",
            "SELECT id, rank() OVER (ORDER BY team) FROM notes",
            "SELECT id, budget FROM notes JOIN teams USING (team)",
            "SELECT team FROM teams t WHERE NOT EXISTS (SELECT FROM notes WHERE team = t.team)",
            "SELECT * FROM notes",
            "SELECT id FROM notes JOIN teams USING (team) WHERE hidden = ''",
            "SELECT * FROM owned JOIN barrier USING (team)",
            "SELECT * FROM invoking",
            "SELECT * FROM ungranted",
            "SELECT * FROM orphaned",
        ):
            await assert_agrees(executor, oracle, sql)
    assert await executor.fetchval("SELECT count(DISTINCT _shard) FROM notes") == 3
    await assert_agrees(executor, oracle, "SELECT * FROM bypassing")
    assert await executor.fetchval("SELECT count(*) FROM s0.bypassing") == 13
    assert await (await connect(admins[1:])).fetchval("SELECT count(*) FROM bypassing") == 40

    assert await executor.fetchval("SELECT count(*) FROM barrier") == 3
    await (await session(admins[1])).execute("ALTER TABLE teams ENABLE ROW LEVEL SECURITY")
    assert await executor.fetchval("SELECT count(*) FROM barrier") == 3
