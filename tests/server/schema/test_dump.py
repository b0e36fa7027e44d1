"""What each shard has a part of is shown whole, so that pg_dump can take the fleet for one."""

from urllib.parse import urlsplit

import pyarrow as pa
import pytest

from tests.support.programs import psql, run

SCHEMA = """
CREATE TABLE t (k int PRIMARY KEY, id serial, down int); CREATE TABLE kinds (id int);
CREATE SEQUENCE down INCREMENT -1;
INSERT INTO t (k, down) SELECT 2 * g + (g > 3)::int, nextval('down') FROM generate_series(1, 9) g;
INSERT INTO kinds VALUES (1), (2); ANALYZE t, kinds
"""
OPTIONS = {"replicated": ["kinds"], "files": {"visits": pa.table({"n": [1], "page": ["a"]})}}
ROWS = ("SELECT * FROM t ORDER BY k", "TABLE kinds", "TABLE visits", r"\d+ visits", r"\d rare")


async def test_parts_are_shown_whole(pair, serve, session):
    shop = await pair(**OPTIONS)
    client = await session(dsn := (await serve(shop.executor)).dsn)
    await client.execute(SCHEMA)

    async def parts(sql):
        return [await shard.fetchval(sql) for shard in shop.shards]

    for sql, whole in {
        "SELECT last_value FROM t_id_seq": max,
        "SELECT d.last_value FROM public.down d": min,
        "SELECT pg_sequence_last_value('t_id_seq')": max,
        "SELECT last_value FROM pg_sequences WHERE sequencename = 't_id_seq'": max,
        "SELECT pg_total_relation_size('t')": sum,
        "SELECT pg_relation_size(oid) FROM pg_class WHERE relname = 't_pkey'": sum,
        "SELECT reltuples FROM pg_class WHERE relname = 't'": sum,
        "SELECT reltuples FROM pg_class WHERE relname = 'kinds'": max,
    }.items():
        expected = whole(filter(None, await parts(sql)))
        assert [value for (value,) in await client.fetch(sql)] == [expected], sql
    assert len(await client.fetch("SELECT _shard, last_value FROM down")) == 2
    assert await client.fetchval("SELECT pg_table_size('visits')") is None
    names = await client.fetch("SELECT DISTINCT current_database(), current_catalog FROM t")
    assert [*map(tuple, names)] == [(urlsplit(dsn).path[1:],) * 2]


@pytest.mark.clients
async def test_a_dump_restores_on_one_server(pair, serve, session, new_database, tmp_path):
    shop = await pair(**OPTIONS)
    dsn, dump = (await serve(shop.executor)).dsn, tmp_path / "dump.sql"
    assert "ERROR" not in await psql(dsn, SCHEMA)
    await shop.shards[1].execute("CREATE TABLE rare (k int REFERENCES t)")
    assert "ERROR" not in await psql(dsn, "BEGIN; LOCK t, visits, rare IN ACCESS SHARE MODE")
    await run("pg_dump", "-f", dump, dsn)
    await run("psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", dump, copy := await new_database())
    assert await psql(dsn, *ROWS) == await psql(copy, *ROWS)
    goes_on = "SELECT nextval('t_id_seq') > max(id) AND nextval('down') < min(down) FROM t"
    assert await (await session(copy)).fetchval(goes_on)


@pytest.mark.clients
async def test_a_tenants_dump_restores(new_database, connect, serve, tmp_path):
    table = "CREATE TABLE u (id serial PRIMARY KEY, parent int REFERENCES u)"
    source = await new_database(f"CREATE SCHEMA a {table}; CREATE SCHEMA b {table}")
    tenants = await connect({name: {"dsn": source, "schema": name} for name in "ab"})
    await run("pg_dump", "-f", dump := tmp_path / "dump.sql", (await serve(tenants.only("b"))).dsn)
    await run("psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", dump, copy := await new_database())
    assert await psql(copy, r"\d b.u") == await psql(source, r"\d b.u")
    assert "SCHEMA a" not in dump.read_text()
