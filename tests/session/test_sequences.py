"""No two shards give out the same id."""

import asyncio
import itertools
from functools import partial

import pyarrow as pa
import pytest

import asyncexec
from asyncexec.catalog.sequences.passing import passing_sql
from asyncexec.testing import Link
from asyncexec.testing.workspace import free_port
from tests.support.soak import share

KINDS = """
CREATE SEQUENCE shared; CREATE SEQUENCE free; CREATE SEQUENCE "Down" INCREMENT -5;
CREATE DOMAIN ticket AS bigint DEFAULT nextval('shared');
CREATE TABLE t (id serial PRIMARY KEY, k int);
CREATE TABLE always (id bigint GENERATED ALWAYS AS IDENTITY (CACHE 5), k int);
CREATE TABLE small (id smallserial, k int);
CREATE TABLE one (id int DEFAULT nextval('shared'), k int);
CREATE TABLE other (id ticket, k int);
CREATE TABLE down (id int DEFAULT nextval('"Down"'), k int);
CREATE TABLE parts (id bigserial, k int) PARTITION BY RANGE (k);
CREATE TABLE part PARTITION OF parts DEFAULT;
CREATE TABLE copied (id serial PRIMARY KEY, k int);
"""
SHARDED = ("t", "always", "small", "one", "other", "down", "parts")
T = "CREATE TABLE t (id serial, k int); CREATE INDEX ON t (id);"
ADD = "INSERT INTO t (k) VALUES ($1) RETURNING id"


def by_k(*tables):
    return [{"keys": dict.fromkeys(tables, "k"), "method": "modulo"}]


def altered(changes):
    return [change for change in changes if change.sql.startswith("ALTER SEQUENCE")]


async def ids(fleet, table="t"):
    found = [
        row[0] for shard in fleet.shards for row in await shard.fetch(f"SELECT id FROM {table}")
    ]
    assert len(found) == len({*found}), f"{table}: {sorted(found)}"
    return found


async def add_to_each(executor, rounds=2):
    return [await executor.fetchval(ADD, k % 3) for k in range(3 * rounds)]


async def test_setup_interleaves_every_kind_beyond_the_values_in_use(fleet, connect):
    loaded = "".join(
        f"INSERT INTO {table} OVERRIDING SYSTEM VALUE SELECT {'-' * (table == 'down')}(g + {100 * n}), g "
        "FROM generate_series(1, 40) g WHERE owns(g);"
        for n, table in enumerate(SHARDED)
    )
    options = {"placements": by_k(*SHARDED), "replicated": ["copied"]}
    own = await fleet(KINDS + loaded, **options)
    planned = altered(await own.executor.setup(dry_run=True))
    assert len(planned) == 3 * 7 and not any("copied" in change.sql for change in planned)
    assert any("room for 195," in change.sql for change in planned)
    assert altered(await own.executor.setup()) == planned
    for (n, shard), table in itertools.product(enumerate(own.shards), SHARDED):
        before = await ids(own, table)
        rows = await shard.fetch(
            f"INSERT INTO {table} (k) SELECT {n} FROM generate_series(1, 9) RETURNING id"
        )
        assert min(abs(row[0]) for row in rows) > max(map(abs, before[:13]))
    await ids(own, "(TABLE one UNION ALL TABLE other) AS shared")
    assert all(value % 5 == 4 for value in await ids(own, "down") if value < -600)
    reversed_order = await connect(own.dsns[::-1], writable=True, **options)
    assert await own.executor.setup() == await reversed_order.setup() == []
    # Rows that were loaded past the executor are passed by the next run.
    await own.shards[0].execute("INSERT INTO t SELECT g, 0 FROM generate_series(5000, 5100) g")
    assert len(altered(await own.executor.setup())) == 3
    assert min(await add_to_each(own.executor)) > 5089


async def test_every_kind_of_write_sets_up_what_it_draws_from(fleet):
    script = """CREATE TABLE log (id bigserial, k int); CREATE TABLE noted (k int);
        CREATE TABLE called (id bigint, k int);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN INSERT INTO log (k) VALUES (NEW.k); RETURN NEW; END $$;
        CREATE SEQUENCE inside; CREATE FUNCTION next_id() RETURNS bigint LANGUAGE sql
        RETURN nextval('inside');
        CREATE TRIGGER note AFTER INSERT ON noted FOR EACH ROW EXECUTE FUNCTION note();"""
    placements = by_k(*SHARDED, "log", "noted", "called")
    own = await fleet(KINDS + script, placements=placements, replicated=["copied"])
    executor, six = own.executor, "(k) SELECT generate_series(1, 6)"
    await executor.explain(ADD, 1)
    assert await own.shards[0].fetchval("SELECT max(seqincrement) FROM pg_sequence") == 1

    async def in_a_transaction():
        with pytest.raises(ZeroDivisionError):
            async with executor.transaction() as transaction:
                await transaction.run(f"INSERT INTO other {six}")
                await executor.run(f"INSERT INTO other {six}")  # it does not wait for that
                raise ZeroDivisionError

    async def by_update():
        await executor.run("INSERT INTO down SELECT g, g FROM generate_series(1, 6) g")
        await executor.run("UPDATE down SET id = DEFAULT")

    defaults = ", ".join(f"(DEFAULT, {k})" for k in range(6))
    writes = [
        ("always", partial(executor.copy, "always", pa.table({"k": range(6)}))),
        ("one", partial(executor.run, "INSERT INTO one SELECT nextval('free'), k FROM t")),
        ("called", partial(executor.run, "INSERT INTO called SELECT next_id(), k FROM t")),
        ("parts", partial(executor.run, f"INSERT INTO part VALUES {defaults}")),
        ("log", partial(executor.run, f"INSERT INTO noted {six}")),
        ("small", partial(executor.each, "INSERT INTO small (k) SELECT k FROM t")),
        ("down", by_update),
        ("other", in_a_transaction),
    ]
    await asyncio.gather(*(executor.run(ADD, k) for k in range(6)))
    assert len(await ids(own)) == 6
    for table, write in share(writes, 2, "writes"):
        await write()
        assert len(await ids(own, table)) == 6
    rows = await executor.fetch("INSERT INTO copied (k) VALUES (1), (2) RETURNING id")
    assert rows == [(1,), (2,)]


async def test_a_table_is_filled_in_the_transaction_that_makes_it(fleet):
    own = await fleet("", placements=by_k("t"))
    async with own.executor.transaction() as transaction:
        await transaction.each(T)
        with pytest.raises(ZeroDivisionError):
            async with transaction.transaction():
                await add_to_each(transaction)
                raise ZeroDivisionError
        await add_to_each(transaction)
    await add_to_each(own.executor)
    assert len(await ids(own)) == 12


async def test_a_script_draws_from_what_it_has_made(fleet):
    own = await fleet("CREATE TABLE old AS SELECT 0 AS k", placements=[])
    await own.executor.each(f"{T} -- its rows\nINSERT INTO t (k) SELECT k FROM old")
    for column in ("serial", "int GENERATED ALWAYS AS IDENTITY"):
        with pytest.raises(asyncexec.UnsupportedError, match="same numbers"):
            await own.executor.each(f"ALTER TABLE old ADD id {column}")
    await own.executor.each("CREATE SEQUENCE s; ALTER TABLE old ADD id int DEFAULT nextval('s')")
    with pytest.raises(asyncexec.ShardError):
        await own.executor.each("CREATE TABLE u (id serial); INSERT INTO u VALUES (1 / 0)")
    await own.executor.each("CREATE TABLE u (); ALTER TABLE u ADD id serial")
    assert len(await ids(own)) == len(await ids(own, "old")) == 3


async def test_what_undoes_it_is_noticed(fleet):
    own = await fleet(T, placements=by_k("t"))
    executor = own.executor
    await add_to_each(executor)
    undoings = (
        "SELECT setval('t_id_seq', 1000)",
        "SELECT setval('t_id_seq', 1, false)",
        "ALTER SEQUENCE t_id_seq RESTART WITH 1",
        "ALTER SEQUENCE t_id_seq INCREMENT 1",
    )
    await own.shards[0].execute("SELECT setval('t_id_seq', 500)")
    await add_to_each(executor)
    for undoing in share(undoings, 2, "undoings"):
        await own.migrate(undoing)
        await add_to_each(executor)
        await ids(own)
    async with executor.transaction(isolation="repeatable_read") as transaction:
        await transaction.run("SELECT setval('t_id_seq', 50000)")
        assert min(await add_to_each(transaction)) > 50_000
    await own.shards[1].execute("TRUNCATE t RESTART IDENTITY")
    await add_to_each(executor)
    await ids(own)


async def test_a_replicated_tables_sequence_is_the_first_shards(fleet, connect):
    own = await fleet("CREATE TABLE copied (id serial PRIMARY KEY)", placements=[])
    async with Link(own.dsns[0], round_trip=0.02) as slow:
        executor = await connect([slow.dsn, *own.dsns[1:]], writable=True, replicated=["copied"])
        for value in (5, 7):  # each makes it read the catalogs again
            await executor.run(f"SELECT setval('copied_id_seq', {value})")
        assert await own.shards[0].fetchval("SELECT last_value FROM copied_id_seq") == 7
        assert await executor.fetchval("SELECT nextval('copied_id_seq')") == 8
        await executor.close()


async def test_shards_that_are_down_added_or_cloned(fleet, connect, session):
    own = await fleet(T + "CREATE SEQUENCE free; CREATE TABLE copied (id serial)", placements=[])
    down = f"postgresql://127.0.0.1:{free_port()}/db"
    lame = await connect([down, own.dsns[1]], writable=True, replicated=["copied"])
    with pytest.raises(asyncexec.Error, match=r'"s0" is down[\s\S]*setup'):
        await lame.fetchval("SELECT nextval('free')")
    pair = await connect(own.dsns[:2], writable=True, replicated=["copied"])
    await pair.setup()
    given = [await one.fetchval("SELECT nextval('free')") for one in (pair, lame, pair, lame)]
    assert len({*given}) == 4
    with pytest.raises(asyncexec.ShardUnavailable):
        await lame.fetchval("SELECT nextval('copied_id_seq')")
    # The third is made as a dump of the first would make it.
    await pair.run("INSERT INTO t (k, _shard) VALUES (0, 's0'), (1, 's1')")
    [[start, step]] = await own.shards[0].fetch(
        "SELECT seqstart, seqincrement FROM pg_sequence WHERE seqrelid = 't_id_seq'::regclass"
    )
    await own.shards[2].execute(f"ALTER SEQUENCE t_id_seq INCREMENT {step} START {start} RESTART")
    for name in ("s2", "s0", "s1", "s2"):
        await own.executor.only(name).run(ADD, 0)
        await pair.only("s0").run(ADD, 0)
    assert len(await ids(own)) == 10
    assert await own.shards[2].fetchval("SELECT max(increment_by) FROM pg_sequences") == step


async def test_setup_beside_writers(fleet):
    own = await fleet(T, placements=by_k("t"))
    setup = asyncio.ensure_future(own.executor.setup())

    async def write(shard):
        before, after = set(), []
        while len(after) < 20:
            done = setup.done()
            value = await shard.fetchval(ADD, 0)
            after.append(value) if done else before.add(value)
        return before, after

    results = await asyncio.gather(*map(write, own.shards))
    await setup
    later = [value for _, after in results for value in after]
    assert len({*later}) == 60 and not any(before.intersection(later) for before, _ in results)


async def test_a_role_that_does_not_own_them(fleet, connect, cluster):
    await cluster.execute(
        "DO $$ BEGIN CREATE ROLE drawer; EXCEPTION WHEN duplicate_object THEN END $$"
    )
    script = """CREATE TABLE t (id int GENERATED BY DEFAULT AS IDENTITY, k int);
                GRANT SELECT, INSERT ON t TO drawer"""
    own = await fleet(script, placements=by_k("t"))
    app = await connect(own.dsns, writable=True, placements=by_k("t"), settings={"role": "drawer"})
    with pytest.raises(asyncexec.Error, match=r"same values[\s\S]*setup") as raised:
        await app.run(ADD, 1)
    assert raised.value.sqlstate == "55000"
    await own.executor.setup()
    await add_to_each(app)
    await own.migrate("ALTER TABLE t ALTER id RESTART WITH 5")
    with pytest.raises(asyncexec.Error, match="other shards' values"):
        await add_to_each(app)
    assert len(await ids(own)) == 6


async def test_schemas_as_shards_and_tenants(fleet, connect):
    names = [f"t{number}" for number in range(3)]
    own = await fleet(
        "".join(
            f"DROP SCHEMA IF EXISTS {name} CASCADE; CREATE SCHEMA {name}; "
            f"CREATE TABLE {name}.t (id serial, k int);"
            for name in names
        )
    )
    shards = {name: {"dsn": own.dsns[n // 2], "schema": name} for n, name in enumerate(names)}
    try:
        for options in share([{}, {"isolated": True}, {"isolated": "joins"}], 3, "tenants"):
            tenants = await connect(shards, writable=True, **options)
            assert not altered(await tenants.setup())
            assert len({await tenants.only(name).fetchval(ADD, 0) for name in names}) == 1
        await tenants.each("TRUNCATE t")
        placed = await connect(shards, writable=True, placements=by_k("t"))
        added = await add_to_each(placed)
        assert len({*added}) == 6 and min(added) > 1
    finally:
        await own.migrate(f"DROP SCHEMA {', '.join(names)} CASCADE")


async def test_room_is_reported_and_hand_made_lanes_stay(fleet, caplog):
    own = await fleet(T + "CREATE SEQUENCE ranges; CREATE SEQUENCE lanes", placements=by_k("t"))
    for n, shard in enumerate(own.shards):
        await shard.execute(
            f"""ALTER SEQUENCE ranges MINVALUE {n}000001 MAXVALUE {n + 1}000000 START {n}000001
                RESTART; ALTER SEQUENCE lanes INCREMENT 3 RESTART {n + 1}"""
        )
    await own.shards[0].execute("INSERT INTO t VALUES (2147483646, 0)")
    with pytest.raises(asyncexec.DataError, match=r"no room[\s\S]*bigint"):
        await own.executor.run(ADD, 1)
    await own.shards[0].execute("UPDATE t SET id = 2000000000")
    assert all("t_id_seq" in change.sql for change in altered(await own.executor.setup()))
    await own.executor.run(ADD, 1)
    assert '"t_id_seq" is running out' in caplog.text


async def test_a_sequence_passes_explicit_values(fleet):
    own = await fleet("CREATE SEQUENCE up INCREMENT 10 START 3; CREATE SEQUENCE down INCREMENT -10")
    shard = own.shards[0]
    for name, values, refused, following in (
        ("up", [1, 24], None, 3),
        ("up", [3, 43, 55, None], None, 53),
        ("up", [13], None, 63),
        ("up", [10_000_003], None, 10_000_013),
        ("up", [9 * 10**18 + 3], 9 * 10**18 + 3, 10_000_023),
        ("down", [-31, 9, -50], None, -41),
        ("down", [-9_000_001], None, -9_000_011),
    ):
        assert await shard.fetchval(passing_sql(name), values) == refused
        assert await shard.fetchval("SELECT nextval($1::text)", name) == following
    assert not await shard.fetch(
        "SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND objsubid = 2"
    )


async def test_a_cached_value_does_not_repeat_an_explicit_id(fleet):
    schema = "CREATE TABLE t (id int GENERATED BY DEFAULT AS IDENTITY (CACHE 9) PRIMARY KEY, k int)"
    shards = await fleet(schema, placements=by_k("t"), writable=True, pool_size=1)
    run = shards.executor.run
    await run(ADD, 0)
    await run("INSERT INTO t VALUES (12, 1)")  # the next of the first shard's lane
    await run(ADD, 0)
    await shards.executor.each("ALTER SEQUENCE t_id_seq CACHE 9")
    await run("INSERT INTO t VALUES ($1, 1)", await shards.executor.fetchval(ADD, 0) + 11)
    with pytest.raises(asyncexec.ShardError, match="t_pkey"):
        await run(ADD, 0)
    assert len(await ids(shards)) == 5
