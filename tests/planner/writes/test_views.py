"""Writes through views that span shards."""

import pytest

import asyncexec

SCHEMA = """
CREATE TABLE r (a int); INSERT INTO r VALUES (1);
CREATE TABLE t (id serial PRIMARY KEY, k int NOT NULL, email text UNIQUE, gone bool DEFAULT false);
CREATE VIEW live AS SELECT email, k AS tenant, gone FROM t WHERE NOT gone WITH CHECK OPTION;
CREATE VIEW emails AS SELECT email FROM live;
CREATE VIEW soft AS SELECT k, email FROM t WHERE NOT gone;
CREATE FUNCTION hide() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN UPDATE t SET gone = true WHERE (k, email) = (OLD.k, OLD.email); RETURN OLD; END';
CREATE TRIGGER hide INSTEAD OF DELETE ON soft FOR EACH ROW EXECUTE FUNCTION hide();
CREATE VIEW highest AS SELECT * FROM t WHERE k = (SELECT max(k) FROM t);
CREATE VIEW copied AS TABLE r;
"""
OPTIONS = {"placements": [{"keys": {"t": "k"}, "method": "modulo"}], "replicated": ["r"]}
ROWS = "SELECT k, email, gone, count(*) OVER (PARTITION BY id) FROM t"


async def test_a_view_of_each_shards_own_rows_can_be_written(fleet):
    own = await fleet(SCHEMA, writable=True, **OPTIONS)
    for sql in [
        "INSERT INTO live VALUES ('a', 1) RETURNING *",
        "INSERT INTO live (tenant, email) SELECT g, 'e' || g FROM generate_series(1, 6) g",
        "UPDATE live SET tenant = tenant, email = email || '!' WHERE tenant > 4 RETURNING *",
        "UPDATE emails SET email = upper(email) WHERE email = (SELECT min(email) FROM t)",
        "DELETE FROM soft WHERE k IN (2, 3) RETURNING email",
        "WITH d AS (DELETE FROM emails WHERE email = 'e4' RETURNING *) SELECT count(*) FROM d",
    ]:
        assert await own.agree(sql) is not None, sql
    for sql, sqlstate in [
        ("INSERT INTO live VALUES ('e1', 2)", "23505"),
        ("UPDATE emails SET email = 'e1' WHERE email = 'e5!'", "23505"),
        ("UPDATE live SET gone = true", "44000"),
        ("UPDATE live SET tenant = tenant + 1", "23514"),
        ("INSERT INTO emails VALUES ('b')", "0A000"),
        ("INSERT INTO live VALUES ('e1', 2) ON CONFLICT DO NOTHING", "0A000"),
        ("WITH u AS (UPDATE t SET gone = false) DELETE FROM live", "0A000"),
        ("DELETE FROM highest", "0A000"),
        ("DELETE FROM copied", "0A000"),
    ]:
        with pytest.raises(asyncexec.Error) as raised:
            await own.executor.run(sql)
        assert raised.value.sqlstate == sqlstate, sql
    await own.agree(ROWS)

    sql = "UPDATE soft SET email = email || '?'"
    await own.agree(sql)
    await own.migrate("CREATE OR REPLACE VIEW soft AS SELECT k, email FROM highest")
    with pytest.raises(asyncexec.UnsupportedError, match="spans shards"):
        await own.executor.run(sql)
