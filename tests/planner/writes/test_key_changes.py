"""An UPDATE that sets the shard key."""

import asyncio

import pytest

import asyncexec
from tests.support.random_compound_writes import (
    OPTIONS,
    ROWS,
    TABLES,
    assert_agrees,
    assert_same_outcome,
    random_statement,
)
from tests.support.soak import share

SAVE = "UPDATE items SET k = $1, v = $2 WHERE id = $3"
CORNERS = [
    "UPDATE children SET k = 10 WHERE id = 1 RETURNING *",  # to its new parent
    "UPDATE children SET k = 100 WHERE id = 1",
    "UPDATE parents SET k = k + 0, n = 5",
    "UPDATE items SET k = NULL WHERE id = 100",
    "UPDATE items SET k = 4.6 WHERE id = 1 RETURNING k",
    "UPDATE items SET (k, v) = (SELECT k + 3, 4) WHERE id = 1 RETURNING *",
    "UPDATE ONLY items x SET k = 3, twice = DEFAULT WHERE x.id < 3 RETURNING x::text, x.*",
    "UPDATE items SET k = c.k + 1 FROM children c WHERE c.k = items.k RETURNING items.*",
    "UPDATE items SET k = x FROM unnest(ARRAY[1, 2], ARRAY[7, 9]) u(i, x) WHERE id = i RETURNING x, id",
    "UPDATE items SET k = 7 WHERE id = 1 RETURNING (SELECT n FROM parents WHERE k = items.k)",
    "INSERT INTO parents VALUES (11, 1), (30, 1) ON CONFLICT (k) DO UPDATE SET k = 11, n = 8",
    # Django's bulk_update.
    """UPDATE items SET k = (CASE WHEN id = 1 THEN 5 WHEN id = 2 THEN 3 ELSE NULL END)::integer,
       note = (CASE WHEN id = 1 THEN 'a' ELSE NULL END)::varchar(5) WHERE id IN (1, 2)""",
]


async def test_it_leaves_what_one_server_would(fleet):
    shards = await fleet(TABLES + ROWS, **OPTIONS)
    for sql in share(CORNERS, 2, 0):
        await assert_agrees(shards, sql)
    for seed in share(range(80), 16, 0):
        sql, args = random_statement("key_change", seed, shards.oracle.get_server_version().major)
        await assert_agrees(shards, sql, *args)


async def test_a_key_that_stays_costs_nothing(fleet):
    shards = await fleet(TABLES + ROWS, **OPTIONS)

    async def round_trips(sql, *args):
        await assert_same_outcome(shards, sql, *args)
        return [scan.round_trips for scan in (await shards.executor.run(sql, *args)).stats.scans]

    plain = await round_trips("UPDATE items SET v = $2 WHERE k = $1", 5, 1)
    assert await round_trips("UPDATE items SET k = $1, v = $2 WHERE k = $1", 5, 1) == plain
    assert await round_trips("UPDATE items SET k = $1 WHERE k = $2", 5, 5) == plain
    plain = await round_trips("UPDATE items SET v = 1 WHERE id = 1")
    assert await round_trips("UPDATE items SET k = k WHERE id = 1") == plain
    assert await round_trips(SAVE, 5, 1, 1) == plain


async def test_a_move_that_would_differ_from_an_update_is_refused(fleet):
    shards = await fleet(TABLES + ROWS, **OPTIONS)
    fires = "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.v := 1; RETURN NEW; END'"
    causes = {
        "foreign key": "CREATE UNIQUE INDEX ON items (k, id); CREATE TABLE x (k int, id int, FOREIGN KEY (k, id) REFERENCES items (k, id) ON DELETE CASCADE)",
        "trigger": f"DROP TABLE x; {fires}; CREATE TRIGGER g BEFORE UPDATE ON items FOR EACH ROW EXECUTE FUNCTION f()",
        "rule": "DROP TRIGGER g ON items; CREATE RULE r AS ON DELETE TO items DO ALSO NOTIFY x",
        "inherit": "DROP RULE r ON items; CREATE TABLE x () INHERITS (items)",
    }
    # As Django declares them.
    deferred = "ALTER TABLE children ALTER CONSTRAINT children_k_fkey INITIALLY DEFERRED"
    await shards.migrate(f"DROP TABLE toys; {deferred}")
    with pytest.raises(asyncexec.UnsupportedError, match="children_k_fkey"):
        await shards.executor.run("UPDATE parents SET k = 20 WHERE k = 1")
    async with shards.executor.transaction() as tx:
        assert (await tx.run("UPDATE parents SET k = 20 WHERE k = 10")).rowcount == 1
        await tx.run("INSERT INTO children VALUES (40)")  # the key is still deferred
        await tx.run("INSERT INTO parents VALUES (40)")
    for number, (cause, script) in enumerate(causes.items()):
        await shards.migrate(script)
        with pytest.raises(asyncexec.UnsupportedError, match=cause):
            await shards.executor.run("UPDATE items SET k = 1" + " + k" * (number % 2))
        if cause == "trigger":  # which fires for a row that stays
            assert await assert_same_outcome(shards, SAVE + " RETURNING *", 2, 3, 1)
            assert await assert_same_outcome(shards, "UPDATE items SET k = k + 3")
    await shards.assert_same_rows("items")


async def test_a_move_obeys_privileges_and_policies(fleet, connect):
    shards = await fleet(TABLES + ROWS, **OPTIONS)
    await shards.oracle.execute("DROP ROLE IF EXISTS mover; CREATE ROLE mover")
    await shards.migrate("GRANT SELECT, UPDATE ON items TO mover")
    executor = await connect(shards.dsns, writable=True, settings={"role": "mover"}, **OPTIONS)
    try:
        assert (await executor.run(SAVE, 5, 1, 1)).rowcount == 1
        with pytest.raises(asyncexec.UnsupportedError, match="INSERT privilege"):
            await executor.run(SAVE, 6, 1, 1)
        await shards.migrate(
            """GRANT ALL ON items TO mover; ALTER TABLE items ENABLE ROW LEVEL SECURITY;
               CREATE POLICY own ON items USING (k < 7)"""
        )
        assert (await executor.run(SAVE, 6, 1, 1)).rowcount == 1
        with pytest.raises(asyncexec.Error, match="row-level security"):
            await executor.run(SAVE, 7, 1, 1)
        await shards.migrate("CREATE POLICY kept ON items AS RESTRICTIVE FOR DELETE USING (false)")
        with pytest.raises(asyncexec.UnsupportedError, match='policy "kept"'):
            await executor.run(SAVE, 5, 1, 1)
    finally:
        await shards.migrate("DROP OWNED BY mover")
        await shards.oracle.execute("DROP ROLE mover")
    assert await shards.executor.fetch("SELECT k, _shard FROM items WHERE id = 1") == [(6, "s0")]


async def test_a_moved_row_keeps_its_identity_and_loses_no_update(fleet, server):
    shards = await fleet(
        """CREATE TABLE t (k int, id int GENERATED ALWAYS AS IDENTITY, n int,
               token uuid DEFAULT gen_random_uuid())"""
    )
    executor = shards.executor
    [row] = await executor.fetch("INSERT INTO t (k, n) VALUES (1, 0) RETURNING id, token")
    for key, waits in enumerate(
        ("UPDATE t SET n = n + 1 RETURNING k", "SELECT k FROM t FOR UPDATE"), 2
    ):
        async with executor.transaction() as tx:
            await tx.run("UPDATE t SET k = $1 WHERE id = $2", key, row["id"])
            later = asyncio.create_task(executor.fetch(waits))
            await server.until_waiting(1, "advisory")
        assert await later == [(key,)]
    assert await executor.fetch("SELECT id, token, n, _shard FROM t") == [(*row, 1, "s0")]


async def test_a_placement_with_no_method_takes_only_the_same_key(fleet):
    placements = [{"keys": {"items": "k"}}]
    shards = await fleet(TABLES + ROWS, placements=placements)
    assert await assert_same_outcome(shards, SAVE + " RETURNING *", 5, 3, 1)
    with pytest.raises(asyncexec.UnsupportedError, match="no method"):
        await shards.executor.run(SAVE, 6, 4, 1)
    await shards.assert_same_rows("items")
