"""Rows lie where their placement says, and copies stay equal, whoever wrote them."""

import asyncio
from contextlib import suppress

import asyncpg
import pyarrow as pa
import pytest

import asyncexec
from asyncexec.nodes import Append, ForeignScan, Limit, Node

TABLES = """
DROP SCHEMA public CASCADE; CREATE SCHEMA public; GRANT ALL ON SCHEMA public TO PUBLIC;
CREATE TABLE r (id serial PRIMARY KEY, v int, at timestamptz);
CREATE TABLE t (k int PRIMARY KEY, a int, b int);
CREATE TABLE u (k int, a int);
CREATE TABLE p (k int, a int) PARTITION BY LIST (a);
CREATE TABLE p_1 PARTITION OF p FOR VALUES IN (1);
CREATE TABLE loose (k int PRIMARY KEY, a int);
CREATE TABLE notes (k int);
INSERT INTO r (v) SELECT g FROM generate_series(1, 6) g;
"""
ROWS = """
INSERT INTO t SELECT g, 0, 0 FROM generate_series(1, 6) g WHERE g % 3 = {0};
INSERT INTO u SELECT k, k FROM t; INSERT INTO p SELECT k, 1 FROM t; INSERT INTO loose TABLE u;
"""
OPTIONS = {
    "writable": True,
    "replicated": ["r", "history"],
    "placements": [
        {"keys": {"t": "k", "u": "k", "p": "k"}, "method": "modulo"},
        {"keys": {"loose": "k"}},
    ],
}
HISTORY = "CREATE TABLE history (id int, at timestamptz DEFAULT clock_timestamp());"


def trigger(when, body, *, deferred=False, name="f"):
    kind, timing = ("CONSTRAINT", "INITIALLY DEFERRED") if deferred else ("", "")
    return f"""
    CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NEW; END $$;
    CREATE {kind} TRIGGER {name} {when} {timing} FOR EACH ROW EXECUTE FUNCTION {name}();"""


def function(body, name="f"):
    return f"CREATE FUNCTION {name}() RETURNS int LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN 1; END $$;"


class Fleet:
    def __init__(self, dsns, shards, connect):
        self.dsns, self.shards, self.connect = dsns, shards, connect

    async def start(self, script="", *, before="", **options):
        await asyncio.gather(
            *(
                shard.execute(
                    before + TABLES + HISTORY + ROWS.format(n) + script.replace("@", str(n))
                )
                for n, shard in enumerate(self.shards)
            )
        )
        return await self.connect(self.dsns, **OPTIONS | options)

    async def on_each(self, sql):
        return [sorted(map(repr, await shard.fetch(sql))) for shard in self.shards]

    async def contents(self):
        tables = (f"SELECT '{name}' || x::text FROM {name} x" for name in "r t u p loose".split())
        return await self.on_each(" UNION ALL ".join(tables))

    async def assert_in_order(self):
        for number, shard in enumerate(self.shards):
            keys = "SELECT k FROM t UNION SELECT k FROM u UNION SELECT k FROM p"
            assert not await shard.fetch(f"SELECT * FROM ({keys}) x WHERE k % 3 <> {number}")
        for table in ("r", "history"):
            first, *others = await self.on_each(f"TABLE {table}")
            assert others == [first, first]

    async def refused(self, write, match):
        before = await self.contents()
        with pytest.raises(asyncexec.Error, match=match) as raised:
            await write
        assert await self.contents() == before
        return raised.value


@pytest.fixture
async def fleet(shop_dsns, connect, session):
    return Fleet(shop_dsns[1:], [await session(dsn) for dsn in shop_dsns[1:]], connect)


MOVE = "NEW.k := NEW.k + 1"
NEXT_DOOR = "INSERT INTO u VALUES (NEW.k + 1)"
MISPLACING = {
    "cascade": ("ALTER TABLE t ADD FOREIGN KEY (k) REFERENCES r ON UPDATE CASCADE", "UPDATE r SET id = 8 WHERE id = 1"),
    "two cascades": (
        "CREATE TABLE m (id int PRIMARY KEY REFERENCES r ON UPDATE CASCADE); INSERT INTO m SELECT id FROM r;"
        "ALTER TABLE u ADD FOREIGN KEY (k) REFERENCES m ON UPDATE CASCADE",
        "INSERT INTO r VALUES (1) ON CONFLICT (id) DO UPDATE SET id = 8",
    ),
    "new value": (
        "ALTER TABLE r ADD UNIQUE (v); ALTER TABLE u ADD FOREIGN KEY (k) REFERENCES r ON UPDATE CASCADE",
        "INSERT INTO r VALUES (8, 1) ON CONFLICT (v) DO UPDATE SET id = excluded.id",
    ),
    "set default": (
        "ALTER TABLE u ALTER k SET DEFAULT 2, ADD FOREIGN KEY (k) REFERENCES r ON DELETE SET DEFAULT",
        "DELETE FROM r WHERE id = 1",
    ),
    "before insert": (trigger("BEFORE INSERT ON t", MOVE), "INSERT INTO t VALUES (9)"),
    "before update": (trigger("BEFORE UPDATE ON u", "SELECT 5 INTO NEW.k"), "UPDATE u SET a = 1"),
    "upsert": (trigger("BEFORE UPDATE ON t", "NEW := ROW(11, 0, 0)"), "INSERT INTO t VALUES (1) ON CONFLICT (k) DO UPDATE SET a = 1"),
    "partition": (trigger("BEFORE INSERT ON p_1", MOVE), "INSERT INTO p SELECT g, 1 FROM generate_series(1, 5) g"),
    "after delete": (trigger("AFTER DELETE ON t", "INSERT INTO u VALUES (OLD.k + 1)"), "DELETE FROM t"),
    "deferred": (trigger("AFTER INSERT ON t", NEXT_DOOR, deferred=True), "INSERT INTO t VALUES (9)"),
    "subtransaction": (
        trigger("AFTER INSERT ON t", f"BEGIN {NEXT_DOOR}; EXCEPTION WHEN OTHERS THEN END"),
        "INSERT INTO t VALUES (9)",
    ),
    "nested function": (
        function("EXECUTE 'UPDATE u SET k = 100 WHERE k = 3'", "g") + trigger("AFTER INSERT ON notes", "PERFORM g()"),
        "INSERT INTO s0.notes VALUES (1)",
    ),
    "trigger of a copy": (trigger("AFTER INSERT ON r", "INSERT INTO u VALUES (NEW.id)"), "INSERT INTO r VALUES (9)"),
    "default": (function("INSERT INTO u VALUES (1)") + "ALTER TABLE t ALTER a SET DEFAULT f()", "INSERT INTO t VALUES (9)"),
    "condition": (
        function("INSERT INTO u VALUES (1)", "g") + trigger("AFTER INSERT ON t", "NULL").replace("ROW EX", "ROW WHEN (g() = 1) EX"),
        "INSERT INTO t VALUES (9)",
    ),
    "keyword": (
        function("INSERT INTO u VALUES (1)", "public.normalize") + trigger("AFTER INSERT ON t", "PERFORM public.normalize()"),
        "INSERT INTO t VALUES (9)",
    ),
    "rule": (f"CREATE RULE x AS ON INSERT TO t DO ALSO {NEXT_DOOR}", "INSERT INTO t VALUES (9)"),
    "view": ("CREATE VIEW v AS SELECT k AS id FROM u", "UPDATE s1.v SET id = 2"),
    "function": (function("INSERT INTO u VALUES (1)"), "SELECT f() FROM t WHERE k = 3"),
    "function in a write": (function("INSERT INTO u VALUES (1)"), "UPDATE t SET a = f()"),
}  # fmt: skip


@pytest.mark.parametrize(("script", "sql"), MISPLACING.values(), ids=MISPLACING)
@pytest.mark.one_in(2)
async def test_a_write_whose_effects_would_misplace_a_row_is_undone(fleet, script, sql):
    executor = await fleet.start(script, trusted_functions=["f"])
    error = await fleet.refused(executor.run(sql), r'of "[tup]" whose k is \d+ on the shard "s\d"')
    assert error.sqlstate == "23514" and "delete the row" in error.hint

    async def in_a_transaction():
        async with executor.transaction() as tx:
            await tx.run("INSERT INTO u VALUES (3), (4), (5)")
            await tx.run(sql)

    await fleet.refused(in_a_transaction(), "belongs on")


async def test_a_kept_plan_notices_new_effects(fleet):
    executor = await fleet.start(trigger("BEFORE INSERT ON t", "NEW.a := 1"))
    harmful = trigger("BEFORE INSERT ON t", MOVE).replace("CREATE", "CREATE OR REPLACE")
    await executor.run("INSERT INTO t VALUES ($1)", 9)
    await executor.run("INSERT INTO u VALUES ($1)", 9)
    await fleet.shards[0].execute(harmful + trigger("BEFORE INSERT ON u", MOVE, name="g"))
    await fleet.refused(executor.run("INSERT INTO t VALUES ($1)", 12), "belongs on")

    async def streamed():
        async with executor.stream("INSERT INTO u VALUES ($1)", 12):
            pass

    await fleet.refused(streamed(), "belongs on")


async def test_statements_that_run_as_they_are_cannot_misplace_rows(fleet):
    executor = await fleet.start(
        function("UPDATE u SET k = 1")
        + "CREATE PROCEDURE move() LANGUAGE sql AS 'UPDATE u SET k = 1';"
        + "CREATE TABLE p_2 AS SELECT 1 AS k, 2 AS a; CREATE VIEW moving AS SELECT f();"
        + trigger("BEFORE INSERT ON t", MOVE, name="g")
    )
    statements = [
        "UPDATE t SET k = k + 1",
        "INSERT INTO u VALUES (7)",
        "UPDATE p_1 SET (a, k) = (1, 7)",
        "WITH gone AS (DELETE FROM u RETURNING k) INSERT INTO u SELECT k + 1 FROM gone",
        "DO $$ BEGIN UPDATE u SET k = 1; END $$",
        "CALL move()",
        "TABLE moving",
        "ALTER TABLE p_2 INHERIT u",
        "SELECT f()",
        "ALTER TABLE t ALTER k TYPE bigint USING k + 1",
        "ALTER TABLE p ATTACH PARTITION p_2 FOR VALUES IN (2)",
        "ALTER TABLE u DROP k; ALTER TABLE u ADD k int DEFAULT 1",
        "DROP TABLE u; ALTER TABLE p_2 RENAME TO u",
        "TRUNCATE u; INSERT INTO u VALUES (1)",
    ]
    if fleet.shards[0].get_server_version().major >= 15:
        statements.append("MERGE INTO u USING t ON t.k = u.k WHEN MATCHED THEN UPDATE SET k = 1")
    for sql in statements:
        await fleet.refused(executor.each(sql), "belongs on")
    await fleet.refused(executor.each(statements[0], atomic=False), "belongs on")
    await fleet.refused(executor.copy("t", pa.table({"k": [7, 8, 9]})), "belongs on")
    await fleet.refused(executor.only("s0").fetchval("SELECT f()"), "belongs on")
    scan = ForeignScan("s0", "INSERT INTO u VALUES (1) RETURNING k")

    class MakesItUp(Node):
        async def batches(self, scope):
            async with scope.open(ForeignScan(scan.shard, scan.sql)) as batches:
                async for batch in batches:
                    yield batch

    for plan in (scan, Limit(Append([scan]), 0), ForeignScan("s0", "SELECT f()"), MakesItUp()):
        await fleet.refused(executor.run(plan), "belongs on")
    result = await executor.each("INSERT INTO u VALUES (7)", atomic=False)
    assert (result.rows(), sorted(result.failures)) == ([("s1", "INSERT 0 1")], ["s0", "s2"])
    await fleet.assert_in_order()


async def test_what_commits_as_it_goes_runs_only_if_it_cannot_misplace_rows(fleet):
    procedure = "CREATE PROCEDURE {}() LANGUAGE plpgsql AS 'BEGIN COMMIT; {}; END';"
    executor = await fleet.start(
        procedure.format("move", "UPDATE p_1 SET k = 1")
        + procedure.format("fill", "UPDATE t SET a = k")
        + procedure.format("stamp", "UPDATE r SET at = now()")
    )
    index = "CREATE INDEX CONCURRENTLY ON t (a); "
    for sql in ("CALL move()", "CALL stamp()", index + "ALTER TABLE r ADD c date DEFAULT now()"):
        await fleet.refused(executor.each(sql, atomic=False), "commits as it goes")
    for sql in ("CALL fill()", index + "ALTER TABLE r ADD c date"):
        assert not (await executor.each(sql, atomic=False)).failures
    assert await executor.fetchval("SELECT sum(a) FROM t") == 21


async def test_harmless_effects_and_migrations_go_through(fleet):
    executor = await fleet.start(
        trigger("BEFORE INSERT OR UPDATE ON t", "NEW.b := NEW.k")
        + trigger("AFTER INSERT OR UPDATE ON t", "INSERT INTO u VALUES (NEW.k)", name="g")
        + "ALTER TABLE u ADD FOREIGN KEY (k) REFERENCES t ON UPDATE CASCADE ON DELETE SET NULL;"
        + "ALTER TABLE p ADD FOREIGN KEY (a) REFERENCES r ON DELETE CASCADE"
    )
    assert await executor.fetch("INSERT INTO t VALUES (7), (8) RETURNING b") == [(7,), (8,)]
    assert (await executor.copy("t", pa.table({"k": [9, 10]}))).rowcount == 2
    assert (await executor.run("DELETE FROM t WHERE k < 3")).rowcount == 2
    assert (await executor.run("DELETE FROM r WHERE id = 1")).rowcount == 1
    assert (await executor.each("UPDATE t SET k = k + 300")).rowcount == 8
    await executor.each(
        "ALTER TABLE u ALTER k TYPE bigint; UPDATE u SET k = k + 1 WHERE false;"
        "CREATE TABLE p_2 PARTITION OF p FOR VALUES IN (2); ALTER TABLE r ADD c int DEFAULT 1;"
        "INSERT INTO r VALUES (20); INSERT INTO p SELECT k, 2 FROM t; CREATE INDEX ON r (v)"
    )
    await executor.only("s1").each("ALTER TABLE r ADD d int DEFAULT 2")
    await executor.only("s0", "s2").each("ALTER TABLE r ADD d int DEFAULT 2")
    assert await executor.fetchval("SELECT count(*) FROM p WHERE k > 300") == 8
    await fleet.assert_in_order()


async def test_the_check_reads_in_proportion_to_the_write(fleet):
    big = "INSERT INTO {} SELECT 3 * g + @, 0 FROM generate_series(10, 20000) g;"
    executor = await fleet.start(
        big.format("t")
        + big.format("u")
        + "DELETE FROM u WHERE k < 3000;"
        + trigger("BEFORE UPDATE ON t", "NEW.b := NEW.k")
        + trigger(
            "AFTER INSERT ON p",
            "UPDATE t SET a = a + 1 WHERE k = NEW.k; INSERT INTO u VALUES (NEW.k + NEW.a - 1)",
            name="g",
        )
        + "CREATE TABLE p_2 PARTITION OF p FOR VALUES IN (2)"
    )
    await executor.run("UPDATE t SET a = 1 WHERE k = 30")
    plain = (await executor.run("UPDATE t SET a = 1 WHERE k = 33")).stats.plan
    assert [node.scan.round_trips for node in plain.walk() if node.scan] == [1]
    read = (
        "SELECT sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_fetched(oid)) "
        "FROM pg_class WHERE relname IN ('t', 'u')"
    )
    async with executor.only("s0").transaction() as tx:
        [(_, before)] = (await tx.each(read)).rows()
        for _ in range(2):
            await tx.run("INSERT INTO p VALUES (30, 1), (30, 1)")
        await tx.each("UPDATE t SET a = 2 WHERE k = 36")
        assert (await tx.each(read)).rows()[0][1] - before < 15000
    # A new row may also go into room that VACUUM has made.
    await fleet.shards[0].execute("VACUUM u")
    fresh = await fleet.connect(fleet.dsns, **OPTIONS)
    await fleet.refused(fresh.run("INSERT INTO p VALUES (30, 2)"), "belongs on")


async def test_a_server_that_does_not_count_rows(fleet):
    executor = await fleet.start(
        trigger("BEFORE INSERT ON t", MOVE), settings={"track_counts": "off"}
    )
    await fleet.refused(executor.run("INSERT INTO t VALUES (9)"), "belongs on")
    await executor.each("UPDATE r SET at = clock_timestamp()")
    await fleet.assert_in_order()


async def test_with_no_method_equal_keys_stay_together(fleet):
    executor = await fleet.start()
    await fleet.refused(executor.each("INSERT INTO loose VALUES (9)"), "has that key on")
    move = "UPDATE loose SET k = 1 WHERE k = 3"
    await fleet.refused(executor.only("s0").each(move), 'has that key on "s1"')
    await executor.each("UPDATE loose SET k = k + 1")
    async with executor.transaction() as tx:
        await tx.only("s0").each("INSERT INTO loose VALUES (2)")
        await tx.only("s1").each("DELETE FROM loose WHERE k = 2")
    assert await executor.fetch("SELECT _shard FROM loose WHERE k = 2") == [("s0",)]


STAMP = trigger("BEFORE INSERT OR UPDATE ON r", "NEW.at := clock_timestamp()")
LOG = trigger("AFTER INSERT OR UPDATE OR DELETE ON r", "INSERT INTO history VALUES (1)", name="g")
SKEWED = "SELECT setval('r_id_seq', 10 + @);"
AS_OWNER = "DO $$ BEGIN CREATE ROLE keeper IN ROLE pg_read_all_data, pg_write_all_data; EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$;"


@pytest.mark.parametrize("role", [None, "keeper"])
@pytest.mark.one_in(2)
async def test_the_other_copies_get_what_the_first_stored(fleet, role):
    await fleet.shards[0].execute(AS_OWNER)
    owned = "".join(f"ALTER TABLE {name} OWNER TO keeper;" for name in ("r", "history", "t", "u"))
    executor = await fleet.start(
        STAMP
        + LOG
        + SKEWED
        + owned
        + "ALTER TABLE u ADD FOREIGN KEY (a) REFERENCES r ON DELETE CASCADE",
        settings={"role": role} if role else {},
    )
    await (await fleet.connect(fleet.dsns, **OPTIONS)).run("UPDATE t SET b = 1")  # for a decision
    [(at,)] = await executor.fetch("UPDATE r SET v = 0 WHERE id = 1 RETURNING at")
    assert await fleet.shards[2].fetchval("SELECT at FROM r WHERE id = 1") == at
    writes = [
        executor.run("INSERT INTO r (v) VALUES (1), (2)"),
        executor.copy("r", pa.table({"id": [50, 51]})),
        executor.run("DELETE FROM r WHERE id = 50"),
        executor.each("INSERT INTO r (v) VALUES (3), (4)"),
        executor.each("UPDATE r SET v = 1000 * random() WHERE id < 3", atomic=False),
        executor.each("ALTER TABLE r ADD c timestamptz DEFAULT now()"),
        executor.each("ALTER TABLE r ADD d uuid DEFAULT gen_random_uuid()", atomic=False),
        executor.each(
            "INSERT INTO r (v) VALUES (-1); UPDATE t SET a = (SELECT id FROM r WHERE v < 0)"
        ),
    ]
    for write in writes:
        assert not (await write).failures
        await fleet.assert_in_order()
    async with executor.transaction() as tx:
        for _ in range(2):
            await tx.run("UPDATE r SET v = v + 1 WHERE id = 2")
    await fleet.assert_in_order()
    counts = (
        "SELECT (SELECT count(*) FROM history), count(DISTINCT a), (SELECT count(*) FROM u) FROM t"
    )
    assert await executor.fetch(counts) == [(13, 1, 6)]


async def test_rows_of_a_copy_may_refer_to_later_ones(fleet):
    executor = await fleet.start(
        "ALTER TABLE r ADD next int REFERENCES r, ADD filler text DEFAULT repeat('x', 2000)"
    )
    await executor.run(
        "INSERT INTO r (id, next, v) SELECT g, 2000, random() FROM generate_series(10, 2000) g"
    )
    await fleet.assert_in_order()


async def test_a_trigger_of_a_copy_may_update_the_rows_beside_it(fleet):
    spread = trigger("AFTER UPDATE ON r", "UPDATE t SET a = NEW.v WHERE k = NEW.id", name="g")
    executor = await fleet.start(STAMP + spread)
    await executor.run("UPDATE r SET v = 7")
    assert await executor.fetchval("SELECT sum(a) FROM t") == 42
    await fleet.assert_in_order()


async def test_a_deferred_trigger_leaves_the_copies_equal(fleet):
    log = trigger("AFTER UPDATE ON r", "INSERT INTO history VALUES (NEW.id)", deferred=True)
    executor = await fleet.start(log)
    await executor.run("UPDATE r SET v = 0")
    async with executor.transaction() as tx:
        await tx.run("UPDATE r SET v = 1")
    await asyncio.gather(*(executor.each("UPDATE r SET v = 2 * v + $1", n) for n in range(4)))
    await fleet.assert_in_order()
    assert await executor.fetchval("SELECT count(*) FROM history") == 36


async def test_copies_that_cannot_be_made_equal_are_left_as_they_were(fleet):
    executor = await fleet.start(
        trigger("AFTER INSERT ON t", "UPDATE r SET v = v + 1") + function("DELETE FROM r", "g")
    )
    for write in (
        executor.run("INSERT INTO t VALUES (9)"),
        executor.run("INSERT INTO t VALUES (9), (10), (11)"),
        executor.each("INSERT INTO t SELECT max(k) + 3 FROM t"),
        executor.only("s1").run("SELECT g()"),
    ):
        await fleet.refused(write, "only the copy on its own shard")
    for write in (
        executor.each("UPDATE r SET v = (SELECT sum(k) FROM t)"),
        executor.each("INSERT INTO r SELECT k + 10 FROM t"),
        executor.each("DELETE FROM r WHERE id IN (SELECT k FROM t)"),
        executor.only("s1").each("UPDATE r SET v = 0"),
        executor.only("s0", "s1").each("DELETE FROM r WHERE id = 1", atomic=False),
        executor.only("s2").each("TRUNCATE r"),
        executor.run(ForeignScan("s0", "INSERT INTO r VALUES (9)")),
    ):
        await fleet.refused(write, 'replicated table "r" with other rows')

    async def copy_by_copy(*shards):
        async with executor.transaction() as tx:
            for shard in shards:
                await tx.only(shard).each("INSERT INTO r VALUES (9)")

    await fleet.refused(copy_by_copy("s0", "s1"), "other rows")
    await copy_by_copy("s0", "s1", "s2")
    await fleet.assert_in_order()


async def test_a_user_who_cannot_turn_triggers_off_is_told_how(fleet):
    await fleet.shards[0].execute(AS_OWNER)
    executor = await fleet.start(STAMP, settings={"role": "keeper"}, atomic=False)
    await fleet.refused(executor.run("UPDATE r SET v = 0"), "GRANT SET ON PARAMETER")


async def test_what_is_wrong_already_can_be_repaired(fleet):
    executor = await fleet.start(pool_size=1)
    await fleet.shards[0].execute("INSERT INTO u VALUES (7), (8); INSERT INTO r VALUES (8), (9)")
    await fleet.shards[1].execute("DELETE FROM r WHERE id = 1; UPDATE r SET v = 0 WHERE id = 2")
    await executor.each("UPDATE u SET a = 1")
    await executor.each("ALTER TABLE r ADD c int DEFAULT 1")
    await executor.only("s0").each("DELETE FROM u WHERE k = 7")
    await executor.only("s1").each("INSERT INTO u VALUES (7)")
    await executor.only("s0").each("UPDATE u SET k = 9 WHERE k = 8")
    await executor.each("DELETE FROM r WHERE id = 8")
    await executor.only("s1").each("INSERT INTO r VALUES (1, 1)")
    await executor.only("s0").each("DELETE FROM r WHERE id = 9")
    await executor.only("s1").each(
        "TRUNCATE r; INSERT INTO r SELECT g, g FROM generate_series(1, 6) g"
    )
    await fleet.assert_in_order()


async def test_a_function_that_a_trigger_calls_may_change(fleet):
    harmless = "CREATE FUNCTION g() RETURNS int IMMUTABLE LANGUAGE sql RETURN 1;"
    executor = await fleet.start(harmless + trigger("AFTER INSERT ON t", "PERFORM g()"))
    await executor.run("INSERT INTO t VALUES ($1)", 9)
    await fleet.shards[0].execute("DROP FUNCTION g;" + function("INSERT INTO u VALUES (1)", "g"))
    await fleet.refused(executor.run("INSERT INTO t VALUES ($1)", 12), "belongs on")


async def test_rows_that_a_policy_hides_cannot_be_vouched_for(fleet):
    await fleet.shards[0].execute(AS_OWNER)
    script = trigger("AFTER INSERT ON t", NEXT_DOOR) + "ALTER FUNCTION f SECURITY DEFINER; ALTER TABLE u ENABLE ROW LEVEL SECURITY"  # fmt: skip
    executor = await fleet.start(script, settings={"role": "keeper"})
    await fleet.refused(executor.run("INSERT INTO t VALUES (9)"), "row-level security hides rows")


async def test_setup_lets_a_trigger_write_what_its_user_may_not_read(fleet):
    await fleet.shards[0].execute(AS_OWNER + AS_OWNER.replace("keeper IN ROLE pg_read_all_data, pg_write_all_data", "clerk"))  # fmt: skip
    logs = "INSERT INTO u VALUES (NEW.k + NEW.a), (NULL); INSERT INTO p VALUES (NEW.k + NEW.b, 1)"
    script = f"""{trigger("AFTER INSERT ON t", logs)} ALTER FUNCTION f SECURITY DEFINER;
        GRANT ALL ON t, u TO clerk; ALTER TABLE u OWNER TO keeper;
        ALTER TABLE u ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"""
    owner = await fleet.start(script)
    clerk = owner.using(settings={"role": "clerk"})
    insert = "INSERT INTO t VALUES ($1, $2, $3)"
    assert "setup" in (await fleet.refused(clerk.run(insert, 9, 0, 0), "42501")).hint
    try:
        await owner.setup()
        assert not await owner.setup()
        await clerk.run(insert, 9, 0, 0)
        await fleet.refused(clerk.run(insert, 12, 1, 0), "belongs on")
        await fleet.refused(clerk.run(insert, 12, 0, 1), "belongs on")
        await fleet.assert_in_order()

        # A function gives no key of another transaction's, and reads no other table.
        shard, outcomes = fleet.shards[0], []
        named = "SELECT oid::regproc::text FROM pg_proc WHERE proname LIKE 'written_keys%'"
        for (name,) in await shard.fetch(named):
            with suppress(asyncpg.InsufficientPrivilegeError):
                outcomes.append(await shard.fetchval(f"SELECT key FROM {name}(9, 'u'::regclass)"))
        assert outcomes == [None]
    finally:
        for shard in fleet.shards:
            await shard.execute("DROP SCHEMA IF EXISTS asyncexec CASCADE")


async def test_mending_a_copy_leaves_no_sharded_row_out_of_step(fleet):
    executor = await fleet.start(
        "ALTER TABLE r ADD code uuid UNIQUE; UPDATE r SET code = md5(id::text)::uuid;"
        "ALTER TABLE u ADD code uuid REFERENCES r (code) ON UPDATE CASCADE; UPDATE u SET code = md5('1')::uuid"
    )  # fmt: skip
    await executor.each("UPDATE r SET code = gen_random_uuid()")
    assert await executor.fetchval("SELECT count(*) FROM u JOIN r USING (code)") == 6
    await fleet.assert_in_order()
    both = "DO $$ BEGIN INSERT INTO r (code) VALUES (gen_random_uuid()); UPDATE notes SET k = 1; END $$"
    await fleet.refused(executor.each(both), 'also writes "notes"')


async def test_a_value_that_each_copy_computes_is_not_handed_to_sharded_rows(fleet):
    body = "NEW.v := 1e9 * random(); UPDATE t SET a = NEW.v"
    executor = await fleet.start(trigger("BEFORE UPDATE ON r", body))
    await fleet.refused(executor.run("UPDATE r SET at = NULL WHERE id = 1"), 'also writes "t"')


async def test_a_total_is_not_kept_by_each_shard_for_its_own_rows(fleet):
    executor = await fleet.start(
        "UPDATE u SET a = 2; ALTER TABLE u ADD FOREIGN KEY (a) REFERENCES r ON DELETE CASCADE;"
        + trigger("AFTER DELETE ON u", "UPDATE r SET v = v - 1 WHERE id = 1")
    )
    await fleet.refused(
        executor.run("DELETE FROM r WHERE id = 2"), "only the copy on its own shard"
    )
    await fleet.refused(executor.each("DO $$ BEGIN DELETE FROM u; END $$"), "only the copy")


async def test_what_a_deferred_trigger_writes_is_checked_at_its_end(fleet):
    executor = await fleet.start(
        "ALTER TABLE u ADD FOREIGN KEY (a) REFERENCES t INITIALLY DEFERRED;"
        + trigger("AFTER INSERT ON notes", "INSERT INTO u VALUES (9, 9); INSERT INTO t VALUES (9)", deferred=True)
    )  # fmt: skip
    await executor.run("INSERT INTO s0.notes VALUES (1)")
    assert await executor.fetchval("SELECT a FROM u WHERE k = 9") == 9


async def test_a_history_with_random_keys_is_written_twice_in_a_transaction(fleet):
    executor = await fleet.start(LOG + "ALTER TABLE history ADD key uuid PRIMARY KEY DEFAULT gen_random_uuid()")  # fmt: skip
    async with executor.transaction() as tx:
        for _ in range(2):
            await tx.run("UPDATE r SET v = v + 1 WHERE id = 1")
    assert await executor.fetchval("SELECT count(*) FROM history") == 2
    await fleet.assert_in_order()
