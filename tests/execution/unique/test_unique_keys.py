"""Unique keys that lack the shard key hold as they do on one server."""

import pyarrow as pa
import pytest

import asyncexec
from tests.support.sqlstates import raises
from tests.support.unique_keys import by_k, outcomes

USERS = """CREATE TABLE t (k int, id int, email text UNIQUE, n int DEFAULT 0, PRIMARY KEY (k, id));
           INSERT INTO t SELECT g, g, 'u' || g FROM generate_series(1, 6) g WHERE owns(g);"""


async def test_inserts_updates_and_conflicts(fleet):
    made = await fleet(USERS)
    await outcomes(
        made,
        """
        23505 INSERT INTO t VALUES (2, 7, 'u1')
        23505 INSERT INTO t VALUES (1, 7, 'x'), (2, 8, 'x')
        23505 INSERT INTO t SELECT k, id + 10, 'same' FROM t WHERE k < 3
        ok    INSERT INTO t VALUES (1, 7, NULL), (2, 8, NULL) RETURNING *
        ok    INSERT INTO t VALUES (3, 9, 'it''s "a" \\ {b},') RETURNING id
        23505 INSERT INTO t VALUES (4, 9, 'it''s "a" \\ {b},')
        23505 UPDATE t SET email = 'u1' WHERE k = 2 AND id = 2
        23505 UPDATE t SET email = 'both' WHERE id IN (1, 2)
        ok    UPDATE t SET email = email || '!' WHERE id < 3 RETURNING email
        ok    UPDATE t SET email = 'u3', n = 1 WHERE id = 3
        ok    INSERT INTO t VALUES (2, 10, 'u1')
        ok    INSERT INTO t VALUES (1, 11, 'u3') ON CONFLICT DO NOTHING RETURNING id
        ok    INSERT INTO t VALUES (1, 11, 'u3'), (1, 12, 'a'), (2, 13, 'a') ON CONFLICT (email) DO NOTHING RETURNING id
        ok    INSERT INTO t VALUES (1, 1, 'b'), (2, 14, 'b'), (3, 15, 'b') ON CONFLICT DO NOTHING RETURNING id
        23505 INSERT INTO t VALUES (1, 16, 'u3') ON CONFLICT (k, id) DO NOTHING
        23505 INSERT INTO t VALUES (1, 1, 'u3') ON CONFLICT (k, id) DO UPDATE SET email = excluded.email
        ok    INSERT INTO t VALUES (1, 16, 'u3', 5) ON CONFLICT (email) DO UPDATE SET n = t.n + excluded.n RETURNING *
        ok    INSERT INTO t VALUES (1, 16, 'u5'), (1, 17, 'c'), (2, 18, 'u4') ON CONFLICT ON CONSTRAINT t_email_key DO UPDATE SET n = excluded.id RETURNING *
        ok    INSERT INTO t VALUES (1, 19, 'u5') ON CONFLICT (email) DO UPDATE SET n = 0 WHERE false RETURNING *
        ok    INSERT INTO t VALUES (1, 19, 'u5') ON CONFLICT (email) DO UPDATE SET email = 'd'
        23505 INSERT INTO t VALUES (1, 19, 'd') ON CONFLICT (email) DO UPDATE SET email = 'u6'
        21000 INSERT INTO t VALUES (1, 19, 'e'), (2, 20, 'e') ON CONFLICT (email) DO UPDATE SET n = 1
        21000 INSERT INTO t VALUES (1, 19, 'u6'), (2, 20, 'u6') ON CONFLICT (email) DO UPDATE SET n = 1
        ok    INSERT INTO t SELECT k + 1, id + 100, email FROM t WHERE email > '' ON CONFLICT (email) DO UPDATE SET n = excluded.id
        ok    INSERT INTO t SELECT g, g, 'm' || g % 90 FROM generate_series(200, 400) g ON CONFLICT DO NOTHING
        """,
    )
    with raises("23505"):  # a shard that the statement leaves out is still asked
        await made.executor.only("s1").run("INSERT INTO t VALUES (1, 30, 'u6')")
    with raises("0A000"):
        await made.executor.run(
            "INSERT INTO t VALUES (1, 30, 'u6') ON CONFLICT (email) DO UPDATE SET k = excluded.k"
        )
    await made.assert_same_rows()


KINDS = """
CREATE EXTENSION citext; CREATE EXTENSION btree_gist; CREATE TYPE mood AS ENUM ('a', 'b');
CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CREATE DOMAIN feeling AS mood;
CREATE TABLE t (k int, mail text, gone bool, live bool DEFAULT true, code varchar(5), ci citext UNIQUE,
    amount numeric UNIQUE, word text COLLATE loose UNIQUE, m feeling UNIQUE, at timestamptz UNIQUE,
    tags int[] UNIQUE, doc jsonb, f float8 UNIQUE, whole int UNIQUE, raw text,
    made text GENERATED ALWAYS AS (upper(raw)) STORED UNIQUE);
CREATE UNIQUE INDEX by_mail ON t (lower(mail)) WHERE gone IS NULL;
CREATE UNIQUE INDEX by_code ON t (code, (doc ->> 'a')) INCLUDE (k) WHERE live;
CREATE TABLE parts (k int, day int, name text, nick text, UNIQUE (day, name)) PARTITION BY RANGE (day);
CREATE TABLE early PARTITION OF parts FOR VALUES FROM (0) TO (10);
CREATE TABLE late PARTITION OF parts FOR VALUES FROM (10) TO (20);
CREATE UNIQUE INDEX ON late (nick);
CREATE TABLE tidy (k int, mail text UNIQUE, n int);
CREATE FUNCTION tidy() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN NEW.mail := lower(NEW.mail); RETURN NEW; END';
CREATE TRIGGER tidy BEFORE INSERT OR UPDATE ON tidy FOR EACH ROW EXECUTE FUNCTION tidy();
CREATE TABLE stays (k int, room int, during int4range, EXCLUDE USING gist (room WITH =, during WITH &&));
CREATE TABLE odd (k int, a int, EXCLUDE USING gist (a WITH <>));
CREATE TABLE single (k int); CREATE UNIQUE INDEX ON single ((1));
"""


async def test_every_kind_of_key(fleet):
    made = await fleet(KINDS, placements=by_k("t", "parts", "tidy", "stays", "odd", "single"))
    await outcomes(
        made,
        """
        ok    INSERT INTO t VALUES (1, 'Ann', NULL, true, 'c', 'Bo', 1.0, 'Word', 'a', '2020-01-01 12:00+02', '{1,2}', '{"a": 1}', 0.1, 2, 'r')
        23505 INSERT INTO t (k, mail) VALUES (2, 'ANN')
        ok    INSERT INTO t (k, mail, gone) VALUES (2, 'ANN', true)
        23505 UPDATE t SET gone = NULL
        23505 INSERT INTO t (k, code, doc) VALUES (2, 'c', '{"a": "1"}')
        ok    INSERT INTO t (k, code, doc, live) VALUES (2, 'c', '{"a": "1"}', false)
        23505 INSERT INTO t (k, ci) VALUES (2, 'bO')
        23505 INSERT INTO t (k, amount) VALUES (2, 1.000)
        23505 INSERT INTO t (k, word) VALUES (2, 'wORD')
        23505 INSERT INTO t (k, m) VALUES (2, 'a')
        23505 INSERT INTO t (k, at) VALUES (2, '2020-01-01 10:00Z')
        23505 INSERT INTO t (k, tags) VALUES (2, '{1,2}')
        23505 INSERT INTO t (k, f) VALUES (2, 0.1)
        23505 INSERT INTO t (k, raw) VALUES (2, 'R')
        ok    INSERT INTO t (k, mail) VALUES (2, 'aNN') ON CONFLICT (lower(mail)) WHERE gone IS NULL DO UPDATE SET f = 7 RETURNING k, f
        ok    INSERT INTO t (k, code, doc) VALUES (3, 'c', '{"a": 1}') ON CONFLICT (code, (doc ->> 'a')) WHERE live DO NOTHING
        ok    INSERT INTO t (k, whole) SELECT 3, 1.7 ON CONFLICT (whole) DO UPDATE SET f = 8 RETURNING k, f
        ok    INSERT INTO t (k, raw) VALUES (3, 'R') ON CONFLICT (made) DO UPDATE SET f = 9 RETURNING k, f
        ok    INSERT INTO t (k, ci) VALUES (3, 'x'), (2, 'X'), (2, 'BO') ON CONFLICT DO NOTHING RETURNING k
        ok    INSERT INTO parts VALUES (1, 1, 'a', 'n'), (2, 11, 'a', 'n'), (3, 2, 'a', 'n')
        23505 INSERT INTO parts VALUES (3, 11, 'a')
        23505 INSERT INTO early VALUES (3, 1, 'a')
        23505 INSERT INTO parts VALUES (3, 12, 'b', 'n')
        23505 UPDATE parts SET day = 12 WHERE k = 1
        ok    INSERT INTO early VALUES (3, 1, 'a', 'o') ON CONFLICT (day, name) DO UPDATE SET nick = excluded.nick RETURNING *
        ok    INSERT INTO tidy VALUES (1, 'Ann', 0), (2, 'Bo', 0)
        23505 INSERT INTO tidy VALUES (2, 'ANN')
        23505 UPDATE tidy SET mail = 'ANN' WHERE k = 2
        ok    INSERT INTO tidy VALUES (3, 'ANN', 1), (2, 'BO', 2), (3, 'Cy', 3) ON CONFLICT (mail) DO UPDATE SET n = excluded.n RETURNING *
        ok    INSERT INTO tidy VALUES (2, 'CY'), (1, 'Di'), (2, 'DI') ON CONFLICT DO NOTHING RETURNING *
        ok    INSERT INTO single VALUES (1)
        23505 INSERT INTO single VALUES (2)
        ok    INSERT INTO stays VALUES (1, 1, '[1,5)'), (2, 1, '[5,7)'), (3, 2, '[1,9)')
        23P01 INSERT INTO stays VALUES (3, 1, '[2,3)')
        ok    INSERT INTO stays VALUES (3, 1, '[2,3)') ON CONFLICT DO NOTHING
        """,
    )
    with raises("0A000"):
        await made.executor.run("INSERT INTO odd VALUES (1, 1)")
    if made.oracle.get_server_version().major >= 15:
        await made.migrate("DELETE FROM tidy; ALTER TABLE tidy ADD UNIQUE NULLS NOT DISTINCT (n)")
        script = "ok INSERT INTO tidy VALUES (1, 'a')\n 23505 INSERT INTO tidy VALUES (2, 'b')"
        await outcomes(made, script)
    for table in ("t", "parts", "tidy", "stays"):
        await made.assert_same_rows(table)


@pytest.mark.parametrize("rows", [300, 20_000])
async def test_copy(fleet, rows):
    made = await fleet(USERS, memory_limit=2 << 20)

    def table(last):
        emails = [*(f"c{n}" for n in range(rows - 1)), last]
        return pa.table({"k": range(rows), "id": [100] * rows, "email": emails})

    for taken in ("u1", "c0"):  # by a stored row, and by another new one
        with pytest.raises(asyncexec.ShardError) as raised:
            await made.executor.copy("t", table(taken))
        assert raised.value.detail == f"Key (email)=({taken}) already exists."
    assert (await made.executor.copy("t", table("new"))).rowcount == rows
    assert await made.executor.fetchval("SELECT count(*) FROM t") == rows + 6
