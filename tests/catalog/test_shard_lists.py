"""The list of shards and the placements, where they do not fit the databases."""

import asyncio

import pyarrow as pa
import pytest

import asyncexec
from tests.support.fleet import BY_K, T

LOOKUP = "SELECT a FROM t WHERE k = 7"
PARTITIONED = """
CREATE TABLE r (id int) PARTITION BY LIST (id); CREATE TABLE r_1 PARTITION OF r DEFAULT PARTITION BY LIST (id);
CREATE TABLE r_1_1 PARTITION OF r_1 DEFAULT; INSERT INTO r VALUES (1), (2);
CREATE TABLE t (k int, a int) PARTITION BY RANGE (a); CREATE TABLE t_1 PARTITION OF t DEFAULT;
INSERT INTO t SELECT g, g FROM generate_series(1, 8) g WHERE owns(g);
"""


def respelt(dsn):
    return f"{dsn}?application_name=other"


@pytest.mark.parametrize("change", ["added", "dropped", "moved", "repeated"])
@pytest.mark.one_in(4)
async def test_a_changed_list_is_noticed(fleet, connect, new_database, change):
    a, b, c = (await fleet()).dsns
    changed = {"dropped": [a, b], "moved": [a, c, b], "repeated": [a, b, b]}.get(change)
    dsns = changed or [a, b, c, await new_database("CREATE TABLE t (k int, a int, b int)")]
    executor = await connect(dsns, placements=BY_K, writable=True)
    refused = ["INSERT INTO t VALUES (20)", "INSERT INTO t SELECT 20"]
    if change != "repeated":  # there no key prunes, since two shards see one table
        refused += [LOOKUP, "DELETE FROM t WHERE k = 7", "UPDATE t SET a = 0 WHERE k IN (7, 8)"]
    for sql in refused:
        with pytest.raises(asyncexec.ConfigurationError, match=r'k = \d is on shard "s\d", and belongs on'):  # fmt: skip
            await executor.run(sql)
    with pytest.raises(asyncexec.ConfigurationError, match="do not lie as their placement says"):
        await executor.copy("t", pa.table({"k": [20]}))
    assert await executor.fetchval("SELECT sum(a) FROM t") == (21 if c not in dsns else 36)


async def test_misplaced_rows_can_be_read_and_repaired(fleet):
    shards = await fleet()
    executor = shards.executor
    await shards.shards[1].execute("UPDATE t SET k = 3 WHERE k = 7")
    await shards.oracle.execute(
        "ALTER TABLE t DROP CONSTRAINT t_pkey; UPDATE t SET k = 3 WHERE k = 7"
    )
    with pytest.raises(asyncexec.ConfigurationError, match='k = 3 is on shard "s1", and belongs on "s0"'):  # fmt: skip
        await executor.run(LOOKUP)
    await shards.agree("SELECT k, count(*) FROM t GROUP BY k")
    await shards.agree("SELECT count(*) FROM t JOIN t u USING (k)")
    assert await executor.fetchval("SELECT a FROM s1.t WHERE k = 3") == 7
    assert await executor.only("s1").fetchval("SELECT a FROM t WHERE k = 3") == 7
    async with executor.transaction() as tx:
        await tx.run("INSERT INTO t (_shard, k, a) VALUES ('s0', 30, 7)")
        assert (await tx.run("DELETE FROM t WHERE _shard = 's1' AND k = 3")).rowcount == 1
    assert await executor.fetchval("SELECT a FROM t WHERE k = 30") == 7


async def test_sampling_needs_no_more_than_the_query_does(fleet, connect):
    shards = await fleet(T + "CREATE TABLE u AS TABLE t; GRANT SELECT (k, a) ON t TO pg_monitor")
    placements = [{"keys": {"u": "k", "t": "k"}, "method": "modulo"}]
    options = {"placements": placements, "settings": {"role": "pg_monitor"}}
    assert await (await connect(shards.dsns, **options)).fetchval(LOOKUP) == 7
    with pytest.raises(asyncexec.ConfigurationError, match='rows of "t" do not lie'):
        await (await connect(shards.dsns[::-1], **options)).run(LOOKUP)


async def test_a_lock_neither_hides_a_changed_list_nor_holds_up_other_tables(
    fleet, connect, server
):
    shards = await fleet(T + "CREATE TABLE u (k int)")
    placements = [{"keys": {"u": "k", "t": "k"}, "method": "modulo"}]
    executor = await connect([*shards.dsns[1:], shards.dsns[0]], placements=placements)
    for shard in shards.shards:
        await shard.execute("BEGIN; LOCK t")
    assert await executor.fetchval("SELECT count(*) FROM u") == 0
    lookup = asyncio.create_task(executor.run(LOOKUP))
    await server.until_waiting(3, "relation")
    for shard in shards.shards:
        await shard.execute("COMMIT")
    with pytest.raises(asyncexec.ConfigurationError, match="do not lie as their placement says"):
        await lookup


async def test_bounds_that_have_moved(fleet, connect):
    shards = await fleet("CREATE TABLE t (k int PRIMARY KEY, a int)")
    await shards.shards[0].execute("INSERT INTO t SELECT generate_series(1, 5000)")
    bounds = {"s0": [None, 4990], "s1": [4990, 9000], "s2": [9000, None]}
    placements = [{"keys": {"t": "k"}, "method": "range", "bounds": bounds}]
    with pytest.raises(asyncexec.ConfigurationError, match="k = 5000 is on"):
        await (await connect(shards.dsns, placements=placements)).run("SELECT FROM t WHERE k = 4995")  # fmt: skip


async def test_one_database_under_two_spellings(fleet, connect):
    shards = await fleet()
    executor = await connect([*shards.dsns, respelt(shards.dsns[1])], writable=True)
    for sql in ("SELECT count(*) FROM t", "UPDATE t SET a = a + 1"):
        with pytest.raises(asyncexec.ConfigurationError, match='"s1" and "s3" are the same database'):  # fmt: skip
            await executor.run(sql)
    with pytest.raises(asyncexec.ConfigurationError, match="are the same database"):
        await (await connect(shards.dsns[:1] * 2, writable=True)).each("UPDATE t SET a = a + 1")
    await shards.assert_same_rows()


async def test_a_partition_lies_as_its_table_does(fleet):
    shards = await fleet(PARTITIONED, replicated=["r"])
    for sql in ("SELECT count(*) FROM r_1", "TABLE public.r_1_1", "INSERT INTO r_1 VALUES (3)", "TABLE r"):  # fmt: skip
        await shards.agree(sql)
    assert [await shard.fetchval("SELECT sum(id) FROM r") for shard in shards.shards] == [6] * 3
    await shards.agree("INSERT INTO t_1 VALUES (10, 1), (11, 1)")
    assert await shards.agree("SELECT a FROM t WHERE k = 11") == [(1,)]
    await shards.agree("UPDATE t_1 SET k = k + 2 WHERE k = 11")
    assert await shards.agree("SELECT a FROM t WHERE k = 13") == [(1,)]


async def test_a_table_of_which_only_a_part_is_declared(fleet):
    placements = [{"keys": {"t_1": "k"}, "method": "modulo"}]
    shards = await fleet(PARTITIONED, replicated=["r_1"], placements=placements)
    await shards.agree("SELECT count(*) FROM t")
    for sql in ("SELECT count(*) FROM r", "UPDATE t SET k = k + 1"):
        with pytest.raises(asyncexec.UnsupportedError, match="which has its rows too, is not"):
            await shards.executor.run(sql)


async def test_a_placed_table_that_one_shard_lacks(fleet):
    shards, count = await fleet(), "SELECT count(*) FROM t"
    await shards.agree(count)
    await shards.shards[1].execute("ALTER TABLE t RENAME TO old")
    for sql in (count, LOOKUP, "DELETE FROM t"):
        with pytest.raises(asyncexec.ShardError, match=r'"s1": relation "t" does not exist'):
            await shards.executor.run(sql)
    assert await shards.agree("SELECT a FROM t WHERE k = 6") == [(6,)]
    partial = await shards.executor.run(count, partial=True)
    assert (partial.rows(), [*partial.failures]) == ([(5,)], ["s1"])
    await shards.shards[1].execute("ALTER TABLE old RENAME TO t")
    await shards.agree(count)


async def test_a_declared_table_that_is_yet_to_be_created(fleet):
    placements = [{"keys": {"t": "k", "t_v2": "k", "later": "k", "votes": "k"}, "method": "modulo"}]
    shards = await fleet(
        T + "CREATE TABLE notes (k int)", placements=placements, replicated=["rates"]
    )
    await shards.agree("SELECT 1")
    await shards.agree(LOOKUP)
    await shards.migrate("CREATE TABLE later (k int)")
    await shards.agree("INSERT INTO later VALUES (1), (2)")
    assert await shards.shards[2].fetchval("TABLE later") == 2


@pytest.mark.parametrize(
    ("query", "is_whole"),
    [
        ("SELECT k, a FROM t WHERE a > 2", True),
        ("SELECT k, count(*) FROM t GROUP BY k", True),
        ("SELECT b, count(*) FROM t GROUP BY b", False),
        ("SELECT a FROM t ORDER BY a LIMIT 2", False),
        ("SELECT t.k FROM t JOIN t u ON t.a = u.a + 1", False),
        ("SELECT 1 AS one", False),
    ],
)
@pytest.mark.one_in(2)
async def test_a_materialized_view_on_each_shard(fleet, query, is_whole):
    shards = await fleet(T + f"CREATE MATERIALIZED VIEW m AS {query}; CREATE VIEW v AS TABLE m")
    for sql in ("TABLE m", "SELECT count(*) FROM v"):
        if is_whole:
            await shards.agree(sql)
        else:
            with pytest.raises(asyncexec.UnsupportedError, match='materialized view "m"'):
                await shards.executor.run(sql)
    assert await shards.executor.fetchval("SELECT count(DISTINCT _shard) FROM m") in (0, 3)


async def test_the_system_catalogs_describe_one_schema(fleet):
    shards = await fleet()
    for sql in (
        "SELECT count(*) FROM pg_class WHERE relname = 't'",
        "SELECT column_name::text FROM information_schema.columns WHERE table_name = 't'",
        "SELECT attname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid WHERE relname = 't'",
        "SELECT count(*) FROM t, pg_tables WHERE tablename = 't'",
    ):
        await shards.agree(sql)
    by_shard = "SELECT count(_shard) FROM {} WHERE relname = 't'"
    for name in ("pg_class", "pg_stat_user_tables"):
        assert await shards.executor.fetchval(by_shard.format(name)) == 3
    for sql in ("TABLE pg_stat_user_tables", "SELECT relname FROM t JOIN pg_class c ON c.oid = t.tableoid"):  # fmt: skip
        with pytest.raises(asyncexec.UnsupportedError, match="each shard has its own"):
            await shards.executor.run(sql)


@pytest.mark.parametrize(
    ("test", "is_whole"),
    [
        ("k IN (SELECT k FROM bans)", True),
        ("NOT EXISTS (SELECT FROM bans WHERE bans.k = t.k)", True),
        ("NOT EXISTS (SELECT FROM bans WHERE bans.a = t.a)", False),
        ("a > (SELECT count(*) FROM bans)", False),
        ("is_free(a)", False),
        ("owns(k)", True),
    ],
)
@pytest.mark.one_in(2)
async def test_a_policy_that_reads_a_sharded_table(fleet, test, is_whole):
    shards = await fleet(
        T + """CREATE TABLE bans AS SELECT k, a + 1 AS a FROM t WHERE k < 3;
               GRANT SELECT ON t, bans TO pg_monitor; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
               CREATE FUNCTION is_free(int) RETURNS bool STABLE LANGUAGE sql
               AS 'SELECT $1 NOT IN (SELECT a FROM bans)';
               CREATE POLICY p ON t USING (true)""",
        placements=[{"keys": {"t": "k", "bans": "k"}, "method": "modulo"}],
        settings={"role": "pg_monitor"},
    )  # fmt: skip
    await shards.agree("TABLE t")
    await shards.migrate(f"ALTER POLICY p ON t USING ({test})")
    await shards.oracle.execute("SET ROLE pg_monitor")
    if is_whole:
        await shards.agree("TABLE t")
    else:
        with pytest.raises(asyncexec.UnsupportedError, match=r'a policy .* reads "?bans'):
            await shards.executor.run("TABLE t")
        assert (await shards.executor.only("s0").run("TABLE t")).rowcount == 2
