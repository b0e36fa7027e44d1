"""Keys that no RETURNING shows: those of triggers and migrations, ids, and hidden rows."""

import pyarrow as pa
import pytest

import asyncexec
from tests.support.sqlstates import raises
from tests.support.unique_keys import by_k, outcomes

SIDE_EFFECTS = """
CREATE TABLE t (k int, name text, note text, PRIMARY KEY (k, name));
CREATE TABLE handles (k int, handle text UNIQUE);
CREATE TABLE cards (k int, name text UNIQUE, FOREIGN KEY (k, name) REFERENCES t ON UPDATE CASCADE);
CREATE TABLE follower (k int, name text, tag text UNIQUE, FOREIGN KEY (k, name) REFERENCES t);
CREATE FUNCTION register() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN INSERT INTO handles VALUES (NEW.k, NEW.note); RETURN NULL; END';
CREATE TRIGGER register AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION register();
"""


async def test_triggers_cascades_each_and_migrations(fleet):
    made = await fleet(SIDE_EFFECTS, placements=by_k("t", "handles", "cards"))
    await outcomes(
        made,
        """
        ok    INSERT INTO t VALUES (1, 'a', 'x'), (2, 'b', 'y'), (3, 'b', 'z')
        23505 INSERT INTO t VALUES (2, 'c', 'x')
        ok    INSERT INTO cards VALUES (1, 'a'), (2, 'b')
        23505 UPDATE t SET name = 'a' WHERE k = 2
        ok    UPDATE t SET name = 'c' WHERE k = 2
        ok    INSERT INTO follower VALUES (1, 'a', 'p'), (2, 'c', 'q')
        23505 INSERT INTO follower VALUES (3, 'b', 'p')
        """,
    )
    executor = made.executor
    for sql in ("UPDATE handles SET handle = 'same'", "UPDATE follower SET tag = 'same'"):
        with raises("23505"):
            await executor.each(sql)
    for target in ("", "(handle)", "ON CONSTRAINT handles_handle_key"):
        with raises("0A000"):  # a script's ON CONFLICT sees only its own shard
            upsert = f"INSERT INTO handles VALUES (2, 'x') ON CONFLICT {target} DO NOTHING"
            await executor.only("s2").each(upsert)
    await executor.each("UPDATE t SET note = 'same' WHERE k < 3")
    for sql in ("ALTER TABLE t ADD UNIQUE (note)", "CREATE UNIQUE INDEX t_note_key ON t (note)"):
        with pytest.raises(asyncexec.ShardError) as raised:
            await executor.each(sql)
        assert raised.value.message == 'could not create unique index "t_note_key"'
        assert raised.value.detail == "Key (note)=(same) is duplicated."
    await executor.each("UPDATE t SET note = k; ALTER TABLE t ADD UNIQUE (note)")
    with raises("23505"):
        await executor.run("UPDATE t SET note = '1' WHERE k = 2")


IDS = """CREATE TABLE t (k int, id serial PRIMARY KEY, token uuid UNIQUE DEFAULT gen_random_uuid(),
    code text UNIQUE)"""


async def test_what_needs_no_check(fleet, connect):
    made = await fleet(IDS, placements=by_k("t", unique=["t.code"]))
    executor, insert = made.executor, "INSERT INTO t (k, code) VALUES ($1, 'promised') RETURNING id"
    first = await executor.fetchval(insert, 1)
    assert "CheckUnique" not in await executor.explain(insert, 1)
    with raises("23505"):
        await executor.run("INSERT INTO t (k, id) VALUES (2, $1)", first)
    # Each shard's sequence would reach one of these.
    await executor.run(
        "INSERT INTO t (k, id) SELECT 1, $1 + g FROM generate_series(1, 300) g", first
    )
    await executor.run("INSERT INTO t (k) SELECT g FROM generate_series(1, 30) g")
    assert await executor.fetchval("SELECT count(DISTINCT id) FROM t") == 331

    tenants = await connect(made.dsns, writable=True, placements=by_k("t"), isolated=True)
    assert (await tenants.run("INSERT INTO t (k, id) VALUES (2, $1)", first)).rowcount == 1
    with pytest.raises(asyncexec.ConfigurationError, match=r"table\.column"):
        await connect(made.dsns, placements=by_k("t", unique=["id"]))


HIDDEN = """
CREATE TABLE t (k int, email text UNIQUE, n int);
CREATE TABLE forced (k int, email text UNIQUE);
CREATE TABLE inbox (k int, email text UNIQUE);
INSERT INTO t SELECT g, 'u' || g FROM generate_series(1, 4) g WHERE owns(g);
INSERT INTO forced SELECT k, email FROM t; INSERT INTO inbox TABLE forced;
ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON t USING (k IN (1, 5));
ALTER TABLE forced ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY, OWNER TO key_writer;
CREATE POLICY own ON forced USING (k = 1);
GRANT SELECT, INSERT, UPDATE ON t TO key_writer; GRANT INSERT ON inbox TO key_writer;
CREATE TABLE mail (email text REFERENCES t (email)); GRANT INSERT ON mail TO key_writer;
"""


async def test_rows_that_the_user_may_not_read(fleet, connect, session, cluster):
    admin = await session(cluster.dsn())
    await admin.execute("CREATE ROLE key_writer; CREATE ROLE key_stranger")
    placements = by_k("t", "forced", "inbox")
    made = await fleet(HIDDEN, placements=placements)
    writer = await connect(
        made.dsns, writable=True, placements=placements, settings={"role": "key_writer"}
    )
    with pytest.raises(asyncexec.ShardError, match="setup"):
        await writer.run("INSERT INTO t VALUES (1, 'u2')")
    assert await made.executor.setup()
    assert not await made.executor.setup()
    await made.oracle.execute("SET ROLE key_writer")
    await outcomes(
        made,
        """
        23505 INSERT INTO t VALUES (1, 'u2')
        ok    INSERT INTO t VALUES (1, 'new') RETURNING *
        23505 UPDATE t SET email = 'u3' WHERE email = 'new'
        ok    INSERT INTO t VALUES (1, 'u2') ON CONFLICT DO NOTHING
        ok    INSERT INTO t VALUES (5, 'u1') ON CONFLICT (email) DO UPDATE SET n = 1 RETURNING *
        42501 INSERT INTO t VALUES (1, 'u2') ON CONFLICT (email) DO UPDATE SET n = 1
        23505 INSERT INTO forced VALUES (1, 'u2')
        ok    INSERT INTO forced VALUES (1, 'new')
        23505 INSERT INTO inbox VALUES (1, 'u2')
        ok    INSERT INTO inbox VALUES (1, 'new')
        ok    INSERT INTO mail VALUES ('u1'), ('u2'), ('u3')
        23503 INSERT INTO mail VALUES ('nobody')
        """,
        through=writer,
    )
    with raises("23505"):
        await writer.copy("inbox", pa.table({"k": [1], "email": ["u3"]}))

    shard = made.shards[0]
    finders = await shard.fetch(
        "SELECT oid::regproc::text FROM pg_proc WHERE proname ~ 'find_keys'"
    )
    await shard.execute("SET ROLE key_stranger")
    for (finder,) in finders:
        with pytest.raises(Exception, match="permission denied for index"):
            await shard.fetch(f"SELECT {finder}('{{\"{{u3}}\"}}', 't_email_key'::regclass, false)")
    assert len(finders) == 2
    for shard in made.shards:
        await shard.execute("RESET ROLE; DROP SCHEMA asyncexec CASCADE")


async def test_new_partitions_and_statements_outside_a_transaction(fleet):
    made = await fleet(
        """CREATE TABLE t (k int, a int, b int); INSERT INTO t VALUES (NULL, 1, NULL);
        CREATE PROCEDURE fill() LANGUAGE plpgsql AS 'BEGIN COMMIT; UPDATE t SET b = 1; END'""",
        placements=by_k("t", "days"),
    )
    build = "CREATE UNIQUE INDEX CONCURRENTLY ON t ({})"
    for sql in (build.format("a"), "ALTER TABLE t ADD UNIQUE (a)"):
        with raises("23505"):
            await made.executor.each(sql, atomic=False)
    await made.executor.each(build.format("b"), atomic=False)
    for shard in made.shards:
        indexes = await shard.fetch("SELECT indexname FROM pg_indexes WHERE tablename = 't'")
        assert indexes == [("t_b_idx",)]
    # A new partition leaves older duplicates alone, and one that is attached is checked.
    await made.migrate(
        """CREATE TABLE days (k int, day int UNIQUE) PARTITION BY LIST (day);
        CREATE TABLE one PARTITION OF days FOR VALUES IN (1); INSERT INTO days VALUES (NULL, 1);
        CREATE TABLE three (LIKE days); INSERT INTO three VALUES (NULL, 3)"""
    )
    await made.executor.each("CREATE TABLE two PARTITION OF days FOR VALUES IN (2)")
    await made.executor.each("TRUNCATE one")
    with raises("23505"):
        await made.executor.each("ALTER TABLE days ATTACH PARTITION three FOR VALUES IN (3)")
    with raises("0A000"):
        await made.executor.each("CALL fill()", atomic=False)
