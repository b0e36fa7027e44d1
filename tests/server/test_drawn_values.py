"""`lastval` and `currval`, for clients that share their shards' connections."""

import asyncpg
import pytest

TABLES = """
CREATE TABLE t (id serial PRIMARY KEY, k int);
CREATE TABLE keyed (id int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY, k int);
CREATE TABLE copied (id serial PRIMARY KEY, k int);
CREATE SEQUENCE s;
CREATE FUNCTION number() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    NEW.id := nextval('s'); RETURN NEW; END $$;
CREATE TABLE numbered (id int, k int);
CREATE TRIGGER number BEFORE INSERT ON numbered FOR EACH ROW EXECUTE FUNCTION number()"""
PLACED = [{"keys": {"t": "k", "keyed": "id", "numbered": "k"}, "method": "modulo"}]
SEQUENCES = {"t": "t_id_seq", "keyed": "keyed_id_seq", "copied": "copied_id_seq", "numbered": "s"}


@pytest.mark.parametrize("only", [(), pytest.param(("s1",), marks=pytest.mark.clients)])
async def test_each_client_has_its_own_last_values(fleet, serve, resources, only):
    made = await fleet(TABLES, placements=PLACED, replicated=["copied"], pool_size=2)
    served = await serve(made.executor.only(*only) if only else made.executor)
    ours, other = clients = [await asyncpg.connect(served.dsn) for _ in range(2)]
    for client in clients:
        resources.callback(client.terminate)

    async def assert_undefined(client, call):
        with pytest.raises(asyncpg.ObjectNotInPrerequisiteStateError):
            await client.fetchval(f"SELECT {call}")

    await other.execute("INSERT INTO t (k) VALUES (1)")
    await ours.execute("INSERT INTO t (k) SELECT k FROM t WHERE k < 0")
    await assert_undefined(ours, "lastval()")
    await assert_undefined(ours, "currval('t_id_seq')")
    await ours.execute("BEGIN; INSERT INTO t (k) SELECT k FROM t WHERE k < 0")
    await assert_undefined(ours, "lastval()")
    await ours.execute("ROLLBACK")
    drawn = {}
    for table in ("t", "numbered") if only else SEQUENCES:
        for key in (4, 7) if only else (2, 1):
            insert = f"INSERT INTO {table} (k) VALUES ($1)"
            drawn[table] = await ours.fetchval(f"{insert} RETURNING id", key)
            await other.execute(insert, key)
            assert await ours.fetchval("SELECT lastval()") == drawn[table], table
    for table, value in drawn.items():
        assert await ours.fetchval("SELECT currval($1::text)", SEQUENCES[table]) == value
    await ours.execute("BEGIN; INSERT INTO t (k) VALUES (10); COMMIT; UPDATE t SET id = id")
    assert await ours.fetchval("SELECT k FROM t WHERE id = lastval()") == 10
    await ours.copy_records_to_table("t", records=[(13,)], columns=["k"])
    assert await ours.fetchval("SELECT k FROM t WHERE id = lastval()") == 13
    value = await ours.fetchval("SELECT nextval('s')")
    assert tuple(await ours.fetchrow("SELECT currval('s'), lastval()")) == (value, value)
    await ours.execute("DISCARD SEQUENCES")
    await assert_undefined(ours, "lastval()")
