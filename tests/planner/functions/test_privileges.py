"""A user who may read a view or call a function gets its rows, as on one server."""

from urllib.parse import urlsplit

import asyncpg
import pytest

import asyncexec
from tests.support.sql import assert_all_answered

SCHEMA = """
DO $$ BEGIN CREATE ROLE view_user LOGIN PASSWORD 'secret'; CREATE ROLE view_owner;
EXCEPTION WHEN duplicate_object THEN END $$;
CREATE SCHEMA hidden;
CREATE TABLE t (k int PRIMARY KEY, a int, b numeric, secret text);
INSERT INTO t SELECT g, g % 4, g / 2.0, 's' || g FROM generate_series(1, 20) g WHERE owns(g);
CREATE TABLE hidden.u (k int NOT NULL, n int);
INSERT INTO hidden.u SELECT g % 9, g FROM generate_series(1, 30) g WHERE owns(g % 9);
CREATE TABLE r (a int, word text); INSERT INTO r VALUES (0, 'none'), (1, 'one'), (2, 'two');
CREATE TABLE members (k int, name text);
INSERT INTO members SELECT g, 'view_user' FROM generate_series(2, 5) g WHERE owns(g);
CREATE TABLE users (k int, name text PRIMARY KEY);
INSERT INTO users SELECT 7, 'view_user' WHERE owns(7);

CREATE VIEW plain AS SELECT k AS id, a FROM t WHERE k <> 3;
CREATE VIEW nested AS SELECT id, word FROM plain JOIN r USING (a);
CREATE VIEW joined AS SELECT k, a, n FROM t LEFT JOIN hidden.u USING (k);
CREATE VIEW by_key AS SELECT k, avg(n), string_agg(n::text, ',' ORDER BY n) FROM hidden.u GROUP BY k;
CREATE VIEW by_a AS SELECT a, a + 1 AS next, count(*), coalesce(sum(b), 0) AS total, max(secret),
    count(*) FILTER (WHERE k > 9)::int AS late FROM t GROUP BY a ORDER BY a DESC;
CREATE VIEW overall AS SELECT count(*), sum(k), min(b) FROM t;
CREATE VIEW kinds AS SELECT DISTINCT a FROM t;
CREATE VIEW top AS SELECT k, b FROM t ORDER BY b DESC LIMIT 4;
CREATE VIEW words AS SELECT upper(word) FROM r;
CREATE VIEW both_ AS SELECT k FROM t UNION ALL SELECT n FROM hidden.u;
CREATE VIEW barrier WITH (security_barrier) AS SELECT k, a FROM t WHERE secret || secret NOT LIKE '%s4%';
CREATE VIEW across AS SELECT x.k, y.b FROM t x JOIN t y ON x.a = y.k;
CREATE VIEW mean AS SELECT a, avg(b) FROM t GROUP BY a;
CREATE VIEW over_views WITH (security_barrier) AS SELECT x.id, y.a FROM plain x JOIN plain y ON x.a = y.id;
CREATE VIEW some_columns AS SELECT k, secret FROM t;

CREATE TABLE notes (k int, owner text);
INSERT INTO notes SELECT g, (ARRAY['view_owner', 'view_user'])[1 + g % 2] FROM generate_series(1, 9) g WHERE owns(g);
ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
CREATE POLICY of_clerk ON notes TO view_owner USING (owner = 'view_owner');
CREATE VIEW clerks AS SELECT count(*), sum(k) FROM notes; ALTER VIEW clerks OWNER TO view_owner;
CREATE VIEW all_notes AS SELECT * FROM notes;

CREATE FUNCTION is_member(int) RETURNS bool STABLE SECURITY DEFINER SET search_path = '' LANGUAGE sql
    AS 'SELECT EXISTS (SELECT FROM public.members WHERE k = $1 AND name = ''view_user'')';
CREATE FUNCTION my_keys() RETURNS SETOF int STABLE SECURITY DEFINER LANGUAGE sql
    AS 'SELECT k FROM members WHERE name = ''view_user''';
CREATE FUNCTION my_key() RETURNS int STABLE SECURITY DEFINER LANGUAGE sql
    AS 'SELECT k FROM users WHERE name = ''view_user''';
CREATE FUNCTION n_of(int) RETURNS bigint SECURITY DEFINER SET search_path = hidden LANGUAGE sql
    AS 'SELECT sum(n) FROM u WHERE k = $1';
CREATE POLICY of_members ON notes TO view_user USING (is_member(k));

GRANT SELECT ON ALL TABLES IN SCHEMA public TO view_user; GRANT SELECT ON notes TO view_owner;
REVOKE ALL ON t, r, members, users, some_columns FROM view_user; GRANT SELECT (k) ON some_columns TO view_user;
"""
KEYS = dict.fromkeys(["t", "hidden.u", "members", "users", "notes"], "k")
OPTIONS = {"replicated": ["r"], "placements": [{"keys": KEYS, "method": "modulo"}]}
VIEWS = "plain nested joined by_key by_a overall kinds top words both_ barrier over_views clerks"
ANSWERED = [
    *(f"SELECT * FROM {view}" for view in VIEWS.split()),
    "SELECT * FROM plain WHERE id = 4",
    "SELECT a, count(*), avg(n) FROM joined GROUP BY 1",
    "SELECT p.id, total FROM plain p JOIN by_a v ON v.next = p.id WHERE v.count > 1",
    "SELECT k FROM barrier WHERE 1 / (k - 4) < 1",
    "SELECT sum(k) FROM some_columns",
    "SELECT * FROM notes",
    "SELECT count(*) FROM all_notes",
    "SELECT n_of(4)",
    "SELECT id, n_of(id) FROM plain",
]


async def test_views_and_policies_mean_what_they_do_on_one_server(
    fleet, connect, session, shop_dsns
):
    made = await fleet(SCHEMA, **OPTIONS)
    hosts = (urlsplit(dsn)._replace(netloc="view_user:secret@" + dsn.split("@")[1].split("/")[0]) for dsn in shop_dsns)  # fmt: skip
    one_server, *shards = (host.geturl() for host in hosts)
    try:
        oracle, executor = await session(one_server), await connect(shards, **OPTIONS)

        async def agree(*statements):
            await assert_all_answered(oracle, [(executor, sql) for sql in statements])

        async def refused(sql, sqlstate):
            with pytest.raises(asyncexec.Error) as raised:
                await executor.run(sql)
            assert raised.value.sqlstate == sqlstate, sql

        await agree(*ANSWERED)
        assert (await executor.explain("SELECT * FROM plain WHERE id = 4")).count("SQL:") == 1
        for sql in ("SELECT * FROM t", "SELECT secret FROM some_columns"):
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                await oracle.fetch(sql)
            await refused(sql, "42501")
        for view in ("across", "mean"):
            await refused(f"SELECT * FROM {view}", "0A000")

        for test in ("k IN (SELECT my_keys())", "k = my_key() OR k = 1", "k = (SELECT my_key())"):
            await made.migrate(f"ALTER POLICY of_members ON notes USING ({test})")
            await agree("SELECT * FROM notes")
        for test in ("k + 1 IN (SELECT my_keys())", "NOT k = my_key()", "is_member(k + 1)"):
            await made.migrate(f"ALTER POLICY of_members ON notes USING ({test})")
            await refused("SELECT * FROM notes", "0A000")

        await made.migrate("CREATE OR REPLACE VIEW plain AS SELECT DISTINCT a AS id, a FROM t")
        await agree("SELECT * FROM plain")
        await refused("SELECT * FROM nested", "0A000")
        await made.migrate("GRANT SELECT ON t TO view_user")
        await agree("SELECT * FROM across", "SELECT * FROM mean")
        await made.migrate("REVOKE SELECT ON t FROM view_user")
        await agree("SELECT * FROM by_a")
    finally:
        await made.migrate("DROP SCHEMA hidden CASCADE")
