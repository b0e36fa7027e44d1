"""`now()` is one instant for a statement, and for a transaction, on every shard."""

import datetime

import pyarrow as pa
import pytest

TABLES = """
CREATE DOMAIN stamp AS timestamptz DEFAULT CURRENT_TIMESTAMP;
CREATE TABLE t (
    k int PRIMARY KEY, n int, at timestamptz DEFAULT now(), own stamp,
    later timestamp DEFAULT ((transaction_timestamp() + '1 day') AT TIME ZONE 'UTC'),
    old timestamp DEFAULT ('now'::text)::timestamp(6));
CREATE TABLE r (LIKE t INCLUDING ALL);
CREATE SEQUENCE numbers;
CREATE TABLE mixed (k int, label text DEFAULT now() || '/' || nextval('numbers'));
CREATE TABLE touched (k int, at timestamptz DEFAULT now(), seen timestamptz);
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.seen = now(); RETURN NEW; END';
CREATE TRIGGER touch BEFORE INSERT ON touched FOR EACH ROW EXECUTE FUNCTION touch();
"""
OPTIONS = {
    "writable": True,
    "replicated": ["r"],
    "placements": [{"keys": dict.fromkeys(["t", "mixed", "touched"], "k"), "method": "modulo"}],
}
INSTANTS = """SELECT DISTINCT unnest(ARRAY[at, own, later - interval '1 day', old])
    FROM (TABLE t UNION ALL TABLE r) s"""
WRITES = [
    "INSERT INTO t (k) VALUES (0), (1), (2)",
    "INSERT INTO t VALUES (3)",
    "INSERT INTO t VALUES (4, 0, DEFAULT), (7, 0, now())",
    "INSERT INTO t VALUES (5, 0, DEFAULT), (6, 0, now())",
    "INSERT INTO t SELECT g, '1' FROM generate_series(10, 15) g",
    "INSERT INTO t SELECT DISTINCT 16",
    "INSERT INTO r VALUES (1), (2)",
    "INSERT INTO r SELECT 3 UNION SELECT 4",
]
RESET = "at = DEFAULT, (own, later) = (DEFAULT, DEFAULT), old = DEFAULT"


@pytest.fixture
async def executor(shop, connect):
    for shard in shop.shards:
        await shard.execute(TABLES)
    return await connect(shop.dsns, **OPTIONS)


async def instants(shop):
    return {instant for rows in await shop.on_each(INSTANTS) for (instant,) in rows}


async def test_a_statement_has_one_instant(shop, executor):
    seen = set()
    for sql in [*WRITES, WRITES[0], "t", "r"]:
        await executor.each("TRUNCATE t, r")
        await (executor.run(sql) if " " in sql else executor.copy(sql, pa.table({"k": range(9)})))
        [instant] = await instants(shop)
        assert instant not in seen, sql
        seen.add(instant)
    await executor.each("TRUNCATE r")
    for sql in (
        WRITES[0],
        f"UPDATE t SET {RESET}",
        f"{WRITES[0]}, (3) ON CONFLICT (k) DO UPDATE SET {RESET}",
    ):
        await executor.run(sql)
        [instant] = await instants(shop)
        assert instant not in seen, sql
        seen.add(instant)


@pytest.mark.parametrize(
    "first",
    [
        "SELECT now()",
        "SELECT now() FROM t WHERE k = 40 FOR UPDATE",
        "INSERT INTO t VALUES (50) RETURNING at",
    ],
)
async def test_a_transaction_has_one_instant(shop, executor, first):
    await executor.run("INSERT INTO t VALUES (40), (41)")
    async with executor.transaction() as tx:
        now = await tx.fetchval(first)
        for sql in [*WRITES, *(f"UPDATE t SET {RESET} WHERE k = {k}" for k in (40, 41))]:
            await tx.run(sql)
        await tx.copy("t", pa.table({"k": range(20, 29)}))
        await tx.only("s1").copy("t", pa.table({"k": [31]}))
        for k in range(3):
            row = await tx.fetchrow(
                "SELECT CURRENT_TIMESTAMP, g, statement_timestamp(), LOCALTIME(6) "
                "FROM t, generate_series(now(), now(), '1 h') g WHERE k = $1",
                k,
            )
            assert (row[0], row[1], row[3]) == (now, now, now.time()) and row[2] > now
        sql = "SELECT DISTINCT statement_timestamp() FROM t"
        [(earlier,)], [(later,)] = await tx.fetch(sql), await tx.fetch(sql)
        assert now < earlier < later
    assert await instants(shop) == {now}


async def test_the_rest_of_a_default_is_computed_for_each_row(executor):
    async with executor.transaction() as tx:
        await tx.run("INSERT INTO mixed SELECT generate_series(0, 5)")
        await tx.copy("mixed", pa.table({"k": range(6)}))
        now = await tx.fetchval("SELECT now()::text")
    labels = await executor.fetch("SELECT DISTINCT label FROM mixed")
    assert [label.partition("/")[0] for (label,) in labels] == [now] * 12


async def test_work_in_one_database_shares_its_instant_with_triggers(executor):
    await executor.run("INSERT INTO touched VALUES (1)")
    await executor.only("s1").copy("touched", pa.table({"k": [4]}))
    async with executor.transaction() as tx:
        await tx.fetch("SELECT FROM t WHERE k = 2")
        for key in (2, 5):
            await tx.run("INSERT INTO touched VALUES ($1)", key)
    async with executor.transaction() as tx:
        seen = await tx.fetchval("INSERT INTO touched VALUES (7, NULL) RETURNING seen")
        assert (
            await tx.fetchval("UPDATE touched SET at = now() WHERE k IN (7, 8) RETURNING at")
            == seen
        )
    async with executor.only("s0").transaction() as tx:
        now = await tx.fetchval("SELECT now()")
        assert await tx.fetchval("INSERT INTO touched VALUES (0) RETURNING seen") == now
    assert await executor.fetch("SELECT at = seen FROM touched") == [(True,)] * 6


async def test_each_shard_keeps_its_own_defaults(shop, executor):
    await executor.run(WRITES[0])
    await shop.shards[1].execute("ALTER TABLE t ALTER at SET DEFAULT now() + '1 h'")
    await shop.shards[2].execute("ALTER TABLE t ALTER at DROP DEFAULT, ADD more date DEFAULT now()")
    await executor.run("DELETE FROM t")
    await executor.run(WRITES[0])
    await executor.copy("t", pa.table({"k": [3, 4, 5]}))
    expected = [datetime.timedelta(0), datetime.timedelta(hours=1), None]
    assert await shop.on_each("SELECT DISTINCT at - own FROM t") == [[(gap,)] for gap in expected]


async def test_a_user_who_may_not_name_the_column_can_still_insert(shop, executor, connect):
    await shop.oracle.execute("DROP ROLE IF EXISTS stamper; CREATE ROLE stamper")
    await executor.each(
        "GRANT USAGE ON SCHEMA public TO stamper; GRANT SELECT, INSERT (k) ON t TO stamper"
    )
    limited = await connect(shop.dsns, **OPTIONS, settings={"role": "stamper"}, atomic=False)
    await limited.run(WRITES[0])
    await limited.copy("t", pa.table({"k": [3, 4]}))
    assert await executor.fetchval("SELECT count(at) FROM t") == 5
    await executor.each("DROP OWNED BY stamper")


async def test_a_routed_write_with_such_defaults_takes_one_round_trip(executor):
    async def round_trips(through, key):
        result = await through.run("INSERT INTO t VALUES ($1)", key)
        return [scan.round_trips for scan in result.stats.scans]

    assert [await round_trips(executor, key) for key in range(6)][3:] == [[1]] * 3
    async with executor.transaction() as tx:
        assert [await round_trips(tx, key) for key in range(6, 9)] == [[1]] * 3
