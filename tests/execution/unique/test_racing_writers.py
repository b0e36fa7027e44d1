"""Seeded random writes from several executors at once leave no duplicate and no misplaced row."""

import asyncio
import random
from collections import Counter

import pyarrow as pa
import pytest

import asyncexec
from tests.support.soak import SOAKING
from tests.support.unique_keys import by_k

TABLES = """
CREATE TABLE t (k int, id serial PRIMARY KEY, email text, n int DEFAULT 0);
CREATE UNIQUE INDEX ON t (lower(email));
CREATE TABLE seats (k int, seat int UNIQUE DEFERRABLE INITIALLY DEFERRED);
CREATE TABLE requests (k int, email text);
CREATE FUNCTION sign_up() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN INSERT INTO t (k, email) VALUES (NEW.k, NEW.email); RETURN NULL; END';
CREATE TRIGGER sign_up AFTER INSERT ON requests FOR EACH ROW EXECUTE FUNCTION sign_up();
"""
NEW = "INSERT INTO t (k, email)"
MANY = f"""{NEW} SELECT {{k}} + g, concat('{{a}}', '-' || nullif(g, 1))
    FROM generate_series(1, 70) g"""
WRITES = [
    f"{NEW} VALUES ({{k}}, '{{a}}')",
    f"{NEW} VALUES ({{k}}, '{{a}}'), ({{j}}, '{{b}}')",
    f"{NEW} VALUES ({{k}}, '{{a}}'), ({{j}}, '{{b}}') ON CONFLICT DO NOTHING",
    f"{NEW} VALUES ({{k}}, '{{a}}') ON CONFLICT (lower(email)) DO UPDATE SET n = t.n + 1",
    f"{NEW} VALUES ({{k}}, '{{a}}') ON CONFLICT (lower(email)) DO UPDATE SET email = '{{b}}'",
    MANY,
    f"{MANY} ON CONFLICT DO NOTHING",
    "INSERT INTO t (k, id) VALUES ({k}, (SELECT coalesce(max(id), 0) + {j} FROM t))",
    "INSERT INTO t (k, id) SELECT {k}, coalesce(max(id), 0) + 31 FROM t ON CONFLICT DO NOTHING",
    "INSERT INTO requests VALUES ({k}, '{a}')",
    "UPDATE t SET email = '{a}' WHERE lower(email) = lower('{b}')",
    "UPDATE t SET k = {k} WHERE lower(email) = lower('{a}')",
    "DELETE FROM t WHERE lower(email) = lower('{a}')",
    "WITH gone AS (DELETE FROM t WHERE email = '{a}' RETURNING email) "
    f"{NEW} SELECT {{k}}, email FROM gone",
    "INSERT INTO seats VALUES ({k}, {j})",
    "UPDATE seats SET seat = {j} WHERE seat = {k}",
]
MERGE = """MERGE INTO t USING (VALUES ({k}, '{a}')) AS s(k, email) ON t.email = s.email
    WHEN MATCHED THEN UPDATE SET email = '{b}'
    WHEN NOT MATCHED THEN INSERT (k, email) VALUES (s.k, s.email)"""
# As on one server: a duplicate, a snapshot that is too old, or a deadlock.
EXPECTED = {"23505", "40001", "40P01"}


async def write(through, chance, statements):
    a, b = (chance.choice("eE") + str(chance.randrange(5)) for _ in range(2))
    k, j = chance.randrange(6), chance.randrange(6)
    if chance.random() < 0.1:
        await through.copy("t", pa.table({"k": [k, j], "email": [a, b]}))
    elif chance.random() < 0.1:
        upsert = f"{NEW} VALUES ($1, $2) ON CONFLICT (lower(email)) DO UPDATE SET n = t.n + 1"
        await through.executemany(upsert, [(k, a), (j, b)])
    else:
        await through.run(chance.choice(statements).format(a=a, b=b, k=k, j=j))


async def act(executor, chance, statements):
    try:
        if chance.random() < 0.7:
            await write(executor, chance, statements)
        else:
            isolation = chance.choice([None, None, "repeatable_read", "serializable"])
            async with executor.transaction(isolation=isolation) as tx:
                for _ in range(2):
                    await write(tx, chance, statements)
    except asyncexec.Error as error:
        if error.code not in EXPECTED:
            raise
        return error.code
    return "ok"


@pytest.mark.parametrize("seed", range(20 if SOAKING else 1))
async def test_racing_writers(fleet, connect, seed):
    options = {"placements": by_k("t", "seats", "requests"), "settings": {"deadlock_timeout": "50"}}
    made = await fleet(TABLES, **options)
    await made.executor.setup()
    executors = [made.executor] + [
        await connect(dsns, writable=True, **options) for dsns in [made.dsns] * 2
    ]
    statements = WRITES + [MERGE] * (made.oracle.get_server_version().major >= 15)
    outcomes = Counter()
    for step in range(60 if SOAKING else 3):
        chances = (random.Random(f"{seed} {step} {n}") for n in range(6))
        racers = (act(executors[n % 3], chance, statements) for n, chance in enumerate(chances))
        outcomes.update(await asyncio.gather(*racers))
        for table, key in (("t", "lower(email)"), ("t", "id"), ("seats", "seat")):
            sql = f"SELECT {key}, k % 3 FROM {table} WHERE {key} IS NOT NULL"
            held = [await shard.fetch(sql) for shard in made.shards]
            keys = Counter(value for rows in held for value, _ in rows)
            assert [value for value, count in keys.items() if count > 1] == [], step
            assert all(home == n for n, rows in enumerate(held) for _, home in rows), step
        for shard in made.shards if step % 3 == 2 else ():  # so that keys are free to race for
            await shard.execute("DELETE FROM t; DELETE FROM seats")
    assert outcomes["ok"]
    for shard in made.shards:
        await shard.execute("DROP SCHEMA asyncexec CASCADE")
