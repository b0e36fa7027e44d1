"""What clients do around their queries, message by message beside one PostgreSQL."""

import pytest

from tests.support.fleet import T
from tests.support.random_sessions import steps
from tests.support.soak import share
from tests.support.transcripts import Twins, bind, close, describe, execute, parse, run

pytestmark = pytest.mark.usefixtures("server")

ROUTINES = """
CREATE FUNCTION noisy(n int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
    FOR i IN 1..n LOOP RAISE NOTICE 'hello'; END LOOP; RAISE WARNING 'done'; RETURN n; END $$;
CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    RAISE NOTICE 'a row for %', current_setting('application_name'); RETURN NEW; END $$;
CREATE TRIGGER tell BEFORE UPDATE OF b ON t FOR EACH ROW EXECUTE FUNCTION tell();
CREATE CONSTRAINT TRIGGER late AFTER INSERT ON t INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION tell();
CREATE FUNCTION sum_up() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    RAISE NOTICE 'a statement'; RETURN NULL; END $$;
CREATE TRIGGER sum_up AFTER UPDATE ON t EXECUTE FUNCTION sum_up();
CREATE FUNCTION choose(v text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN
    PERFORM set_config('app.brief', v, true); RETURN set_config('app.chosen', v, false); END $$;
"""
ALL = "SELECT k, a FROM t ORDER BY k"


@pytest.fixture
def twins(fleet, serve, resources, shop_dsns):
    async def opened(script=T, **parameters):
        made = await fleet(script, trusted_functions=["noisy", "choose"])
        pair = await Twins.of(
            resources, (await serve(made.executor)).dsn, shop_dsns[0], **parameters
        )
        pair.fleet = made
        return pair

    return opened


async def test_scripts_and_transactions(twins):
    pair = await twins()
    await pair.agree(
        *("", " ; ;", "-- nothing", "SELECT 1;; SELECT 2 -- two", "SELECT 1; SELEC 2", "SELECT $1"),
        *(
            "SELECT FROM t WHERE k < 3",
            "/* a */ (SELECT ';')",
            "SELECT ';' AS \";\";",
            "TABLE t ORDER BY 1 LIMIT 0",
        ),
        "INSERT INTO t VALUES (10), (11); UPDATE t SET a = 0 WHERE k > 7; DELETE FROM t WHERE k = 1",
        "INSERT INTO t VALUES (20); INSERT INTO t VALUES (21); INSERT INTO t VALUES (2); SELECT 1",
        "INSERT INTO t VALUES (22); COMMIT; INSERT INTO t VALUES (23); SELECT 1 / 0",
        *("INSERT INTO t VALUES (24); ROLLBACK", "INSERT INTO t VALUES (25); BEGIN", "ROLLBACK"),
        *("SELECT 1; SAVEPOINT s", "UPDATE t SET a = 9 WHERE k = 99 RETURNING k", ALL),
        *("COMMIT", "ROLLBACK", "SAVEPOINT s", "RELEASE s", "ROLLBACK TO s", "COMMIT AND CHAIN"),
        *("START TRANSACTION", "BEGIN", "DELETE FROM t", "SELECT nothing", "SELECT 1", "", "BEGIN"),
        *("SHOW TimeZone", "SET a.b = 1", "ROLLBACK TO s", "END", ALL),
        *("BEGIN; SAVEPOINT s; DELETE FROM t WHERE k < 5", "SELECT 1 / 0", "RELEASE s"),
        *("ROLLBACK TO s", "DELETE FROM t WHERE k = 5 RETURNING a", "RELEASE s; COMMIT", ALL),
        "BEGIN ISOLATION LEVEL SERIALIZABLE, READ ONLY, DEFERRABLE",
        "SHOW transaction_isolation; SHOW transaction_read_only; SHOW transaction_deferrable",
        *("SELECT count(*) FROM t", "COMMIT AND CHAIN", "SHOW transaction_read_only"),
        *("SHOW TRANSACTION ISOLATION LEVEL", "DELETE FROM t", "ROLLBACK", "BEGIN"),
        *("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"),
        *("SELECT count(*) FROM t", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "ABORT"),
        *(
            "SET TRANSACTION READ ONLY",
            "SET LOCAL work_mem = '9MB'",
            "SET CONSTRAINTS ALL DEFERRED",
        ),
        "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
        *("SHOW transaction_isolation", "SELECT current_setting('transaction_isolation')"),
        *("DELETE FROM t", "BEGIN READ WRITE; DELETE FROM t WHERE k = 6; COMMIT", "RESET ALL"),
        *("LOCK TABLE t", "BEGIN; LOCK TABLE t IN SHARE MODE; COMMIT", "SELECT 1; VACUUM t"),
        *("BEGIN; DISCARD ALL", "ROLLBACK", "DISCARD PLANS; DISCARD TEMP; DISCARD SEQUENCES"),
        "SELECT pg_advisory_unlock_all();\nCLOSE ALL;\nUNLISTEN *;\nRESET ALL;",
    )
    await pair.fleet.assert_same_rows()


async def test_statements_and_portals(twins):
    pair, insert = await twins(), "INSERT INTO t VALUES ($1)"
    rows = parse(ALL, "rows") + bind(statement="rows", portal="p")
    await pair.agree(
        *(run(""), run("SELECT 1; SELECT 2"), run("SELECT FROM t WHERE k = $1", 1), run("SELEC")),
        *(run(insert, 10) + run(insert, 11), run(insert, 12) + run(insert, 1) + run(insert, 13)),
        run(insert, 14) + run("COMMIT") + run(insert, 15) + run("SELECT 1 / $1", 0),
        *(run("BEGIN") + run(insert, 16), run(insert, "x"), run("SELECT 1"), run(""), parse(ALL)),
        *(run("COMMIT"), run(ALL), run(insert), run("SELECT 1", 1), run("VACUUM t") + run(ALL)),
        parse(insert, "add") + describe("S", "add"),
        *(parse("SELECT 1", "add"), parse("SELECT nothing", "bad"), bind(statement="bad")),
        *(describe("S", "bad"), describe("P", "bad"), execute("bad"), close("S", "x") + close("P")),
        *(bind(17, statement="add") + execute(rows=1) + execute(), "EXECUTE add(18)"),
        *(parse(ALL), bind() + execute(rows=1), bind() + execute(rows=3), execute(), "", bind()),
        rows + execute("p", 2) + run(insert, 0) + execute("p", 9) + execute("p", 9) + execute("p"),
        *(execute("p"), "BEGIN", bind(statement="rows", portal="p"), "DELETE FROM t WHERE k < 3"),
        *(describe("P", "p") + execute("p", 2), "FETCH 2 FROM p", "SAVEPOINT s"),
        *(bind(statement="rows", portal="q") + execute("q", 1), bind(statement="rows", portal="p")),
        *("ROLLBACK TO s", execute("p", 1), execute("q"), "ROLLBACK", execute("p")),
        run("UPDATE t SET a = 7 WHERE k < 5 RETURNING a", rows=2) + execute(rows=2) + execute(),
        *(run("UPDATE t SET a = 8 WHERE k < 5 RETURNING a", rows=1), run(ALL, rows=1), ALL),
        *(run("SHOW DateStyle", rows=1), run("SHOW work_mem"), parse("SHOW ALL") + describe("S")),
        *(parse(ALL) + bind(formats=(1, 0)) + execute(), parse(ALL) + bind(formats=(1, 0, 1))),
        parse("SELECT $1, $2::int", oids=(20,)) + describe("S") + bind(1, 2) + execute(),
        "PREPARE one (int, text) AS SELECT a, $2 AS x FROM t WHERE k = $1",
        *("EXECUTE one (3, 'it''s')", "EXECUTE one (1.6 + 2, upper('a') || 1)", "EXECUTE one (1)"),
        *("EXECUTE one (NULL, NULL)", "EXECUTE one ('x', 'y')", "PREPARE one AS SELECT 1"),
        bind(3, "b", statement="one") + execute() + run("EXECUTE one (4, 'c')"),
        "SELECT name, statement, parameter_types, from_sql FROM pg_prepared_statements ORDER BY 1",
        *("DEALLOCATE add", "DEALLOCATE add", "PREPARE star AS SELECT * FROM t WHERE k = 3"),
        parse("UPDATE t SET a = a + 1 WHERE k = 3 RETURNING *", "bump"),
    )
    await pair.fleet.migrate("ALTER TABLE t ADD c int")
    await pair.agree(
        parse("SELECT * FROM t WHERE k = 3") + describe("S"),
        *("EXECUTE star", bind(statement="bump") + execute(), "EXECUTE one (3, '')"),
        *("DEALLOCATE ALL", "EXECUTE one (3, '')", "PREPARE p AS SELECT 1; DISCARD ALL"),
        *("DISCARD ALL", "EXECUTE p"),
    )
    await pair.fleet.assert_same_rows()


async def test_cursors(twins):
    pair = await twins(
        T + "INSERT INTO t SELECT g, g FROM generate_series(9, 30000) g WHERE owns(g)"
    )
    moves = """NEXT, PRIOR, PRIOR, 3, FORWARD 0, BACKWARD 2, RELATIVE 0, RELATIVE 2, RELATIVE -1, LAST,
        NEXT, NEXT, 0, BACKWARD 2, ABSOLUTE -3, ABSOLUTE 0, FIRST, ABSOLUTE 99999, -2, BACKWARD -1,
        ABSOLUTE -99999, ABSOLUTE 29998, ALL, ABSOLUTE 4, BACKWARD ALL, RELATIVE 20000, 2""".split(
        ","
    )
    await pair.agree(
        *(f"DECLARE c CURSOR FOR {ALL}", "FETCH c", "CLOSE c", "BEGIN"),
        *(f"DECLARE c SCROLL CURSOR FOR {ALL}", *(f"FETCH {move} FROM c" for move in moves)),
        *(f"MOVE {move} IN c; FETCH c" for move in moves),
        *("MOVE LAST c; MOVE BACKWARD 29990 c; FETCH c", "CLOSE c"),
        f"DECLARE held CURSOR WITH HOLD FOR {ALL}; DECLARE plain BINARY CURSOR FOR {ALL}",
        run("DECLARE one NO SCROLL CURSOR FOR SELECT a FROM t WHERE k > $1 ORDER BY k", 5),
        *(describe("P", "one"), run("FETCH 2 FROM one"), execute("one", 2), "FETCH 2 held"),
        *("DELETE FROM t WHERE k < 9", "FETCH 2 plain", "FETCH 2 held", "FETCH PRIOR held"),
        "SELECT name, is_holdable, is_binary FROM pg_cursors WHERE name <> '' ORDER BY 1",
        *("SAVEPOINT s", "DECLARE late CURSOR FOR SELECT 1", "FETCH PRIOR one", "ROLLBACK TO s"),
        *("FETCH late", "ROLLBACK TO s", "DECLARE held CURSOR FOR SELECT 1", "ROLLBACK TO s"),
        *("COMMIT", "FETCH plain", "FETCH 2 held", "BEGIN; FETCH held; ROLLBACK"),
        *("MOVE 29000 held; FETCH 2 held", "BEGIN; DECLARE lost CURSOR WITH HOLD FOR SELECT 1"),
        *("ROLLBACK", "FETCH lost", f"DECLARE lone NO SCROLL CURSOR WITH HOLD FOR {ALL}"),
        *("TRUNCATE t", "FETCH ABSOLUTE 20000 lone", "CLOSE ALL", "FETCH held"),
        "DECLARE bad CURSOR WITH HOLD FOR SELECT 1 / (g - 3) FROM generate_series(1, 5) g",
        "FETCH bad",
    )


async def test_what_is_settled_at_bind(twins):
    pair, write = await twins(), run("UPDATE t SET a = a + 1")
    bad = {"int2": "32768", "int8": "1x", "bool": "maybe", "numeric": "1,5", "date": "2020-02-30"}
    good = {"int2": " +1", "int8": "-9223372036854775808", "bool": "yes", "date": "Jan 8 1999"}
    await pair.agree(
        *(parse(f"SELECT $1::{of}") + bind(text) for of, text in [*bad.items(), *good.items()]),
        run("SELECT * FROM t WHERE a = $1 LIMIT 0", "x"),
        run("") + execute(),
        parse(ALL, "s") + bind(statement="s", portal="p") + write + execute("p"),
        *("BEGIN", bind(statement="s", portal="p") + describe("P", "p"), write, execute("p")),
        "COMMIT",
    )


async def test_a_query_means_the_same_inside_another_statement(twins):
    pair = await twins(application_name="ours")
    await pair.agree(
        "COPY (SELECT current_setting('application_name')) TO STDOUT",
        "PREPARE p(text) AS SELECT $1; EXECUTE p(current_setting('application_name'))",
        "COPY (SELECT table_name FROM information_schema.tables WHERE table_name = 't') TO STDOUT",
        "SELECT current_setting('transaction_read_only')",
    )


async def test_settings_and_notices(twins):
    options = r"-c DateStyle=German --app.first=a\ b -cstatement_timeout=1min"
    pair = await twins(
        T + ROUTINES, options=options, application_name="ours", TimeZone="asia/tokyo"
    )
    shown = """SHOW TimeZone; SHOW DateStyle; SHOW application_name; SHOW statement_timeout;
        SELECT current_setting('application_name'), current_setting('statement_timeout'),
            current_setting('app.first'), timestamptz '2020-02-03 04:05Z'"""
    await pair.agree(
        *(
            shown,
            "SET TIME ZONE 'utc'",
            "SET DateStyle = 'mdy'",
            "SET application_name = 'é'",
            shown,
        ),
        *(
            "BEGIN; SET TimeZone = 'Europe/Paris'; SET LOCAL IntervalStyle = iso_8601",
            "SAVEPOINT s",
        ),
        *("SET application_name TO inner_one", "ROLLBACK TO s", "COMMIT", shown),
        *("BEGIN; SET TimeZone = 'America/Lima'", "ROLLBACK", "SET DateStyle = SQL; SELECT 1 / 0"),
        *(
            "SET TimeZone = 'nowhere'",
            "SET no_such = 1",
            "SHOW no_such",
            "SET server_version = '1'",
        ),
        run("SELECT set_config('TimeZone', $1, false)", "america/new_york"),
        "SELECT set_config('application_name', 'a' || 'b', false)",
        *(
            "SELECT choose('x')",
            "SHOW app.chosen",
            "SELECT current_setting('app.brief', true) = 'x' IS TRUE",
        ),
        *("SET client_encoding = 'utf-8'", "SET NAMES 'SQL_ASCII'", shown, "RESET ALL", shown),
        *(
            "SET ROLE pg_monitor",
            "SELECT current_user",
            "SELECT * FROM t",
            "RESET ALL",
            "SHOW role",
        ),
        *("SET SESSION AUTHORIZATION pg_signal_backend", "SELECT current_user", "DISCARD ALL"),
        *("SET statement_timeout = 20", "SELECT pg_sleep(60)", "RESET statement_timeout", shown),
        *("SELECT noisy(2)", "SELECT noisy(2)", "UPDATE t SET b = 1", run("SELECT noisy($1)", 1)),
        *("DO $$ BEGIN RAISE NOTICE 'once'; END $$", "DROP TABLE IF EXISTS absent"),
        *("INSERT INTO t VALUES (10)", "BEGIN; INSERT INTO t VALUES (11), (12), (13)", "COMMIT"),
        *("SET client_min_messages = error", "SELECT noisy(1)", "COMMIT"),
        "INSERT INTO t VALUES (14)",
    )


@pytest.mark.clients
async def test_random_sessions(twins):
    pair = await twins()
    for seed in share(range(100), 20, "sessions"):
        await pair.agree(*steps(seed, 100))
    await pair.fleet.assert_same_rows()
