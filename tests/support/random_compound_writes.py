"""Random statements that write in several steps across shards: key changes, WITH and MERGE.

None has an outcome that SQL leaves open, such as an UPDATE that several rows match.
"""

import random

import asyncpg
import pytest

import asyncexec
from tests.support.servers import assert_same_rows

TABLES = """
CREATE TABLE parents (k int PRIMARY KEY, n int);
CREATE TABLE children (k int NOT NULL REFERENCES parents, id int, v int);
CREATE TABLE toys (k int NOT NULL REFERENCES parents ON DELETE CASCADE, id int);
CREATE TABLE items (
    k int NOT NULL, id int, v numeric(6, 1) DEFAULT 7 CHECK (v < 900), note varchar(5),
    twice int GENERATED ALWAYS AS (k * 2) STORED);
CREATE TABLE archive (k int, id int NOT NULL, v numeric);
CREATE TABLE rates (code int PRIMARY KEY, rate int DEFAULT 3);
"""
ROWS = """
INSERT INTO parents SELECT g, g % 4 FROM generate_series(0, 11) g WHERE owns(g);
INSERT INTO children SELECT g % 7, g, g % 5 FROM generate_series(1, 12) g WHERE owns(g % 7);
INSERT INTO toys SELECT g % 11, g FROM generate_series(1, 14) g WHERE owns(g % 11);
INSERT INTO items SELECT g * 5 % 8, g, g % 6, 'n' FROM generate_series(1, 14) g WHERE owns(g * 5 % 8);
INSERT INTO archive SELECT g % 5, g, g FROM generate_series(9, 18) g WHERE owns(g);
INSERT INTO rates SELECT g, g * 2 FROM generate_series(2, 6) g;
"""
KEYS = {"parents": "k", "children": "k", "toys": "k", "items": "k", "archive": "id"}
OPTIONS = {
    "replicated": ["rates"],
    "placements": [
        {"keys": {"parents": "k", "children": "k", "toys": "k", "items": "k"}, "method": "modulo"},
        {"keys": {"archive": "id"}, "method": "modulo"},
    ],
}
_STORED = " UNION ALL ".join(
    f"SELECT '{table}', {KEYS.get(table, 'NULL')}, x::text FROM {table} x"
    for table in (*KEYS, "rates")
)
_REFILL = "".join(f"DELETE FROM {table};" for table in ("rates", *reversed(KEYS))) + ROWS


async def assert_same_outcome(fleet, sql, *args):
    """Its error, or its columns, rows and count. Gives whether it succeeded."""
    try:
        statement = await fleet.oracle.prepare(sql)
        rows = await statement.fetch(*args)
    except asyncpg.PostgresError as error:
        with pytest.raises(asyncexec.Error) as raised:
            await fleet.executor.run(sql, *args)
        assert raised.value.sqlstate == error.sqlstate, f"{sql}: {raised.value}, not {error}"
        return False
    result = await fleet.executor.run(sql, *args)
    assert result.columns == [attribute.name for attribute in statement.get_attributes()], sql
    assert result.rowcount == int(statement.get_statusmsg().split()[-1]), sql
    assert_same_rows(result.rows(), rows)
    return True


async def assert_agrees(fleet, sql, *args):
    """Its outcome and the rows that it leaves, each on its shard. They are then put back."""
    await assert_same_outcome(fleet, sql, *args)
    expected, held = sorted(map(tuple, await fleet.oracle.fetch(_STORED)), key=repr), []
    for number, shard in enumerate(fleet.shards):
        own = [*map(tuple, await shard.fetch(_STORED))]
        assert all(key is None or key % 3 == number for _, key, _ in own), sql
        copy = sorted((row for row in own if row[0] == "rates"), key=repr)
        assert copy == [row for row in expected if row[0] == "rates"], sql
        held += (row for row in own if row[0] != "rates" or not number)
    assert sorted(held, key=repr) == expected, sql
    for connection in (fleet.oracle, *fleet.shards):
        await connection.execute(_REFILL)


class Generator:
    def __init__(self, seed, version):
        self._pick = random.Random(seed)
        self._version = version
        self.args = []

    def one(self, *choices):
        chosen = self._pick.choice(choices)
        return chosen() if callable(chosen) else chosen

    def since(self, version, *choices):
        return choices if self._version >= version else ()

    def number(self):
        value = self._pick.randint(0, 12)
        if self._pick.random() < 0.6:
            return str(value)
        self.args.append(value)
        return f"${len(self.args)}::int"

    def of_items(self, t="items"):
        n = self.number
        return self.one(
            lambda: f"{t}.id = {n()}",
            lambda: f"{t}.k = {n()}",
            lambda: f"{t}.k IN ({n()}, {n()}) AND {t}.v < 4",
            lambda: f"{t}.v > {n()} / 3",
            f"{t}.id IN (SELECT id FROM archive)",
            f"{t}.v < (SELECT avg(v) FROM items)",
            f"EXISTS (SELECT FROM items o WHERE o.k = {t}.k AND o.id > {t}.id)",
            f"{t}.id IN (SELECT id FROM items ORDER BY id DESC LIMIT 3 FOR UPDATE)",
            f"{t}.k IN (SELECT code FROM rates)",
        )

    def key_change(self):
        n, joined = self.number, self.one(False, False, True)
        key = self.one(
            n,
            n,
            lambda: f"items.k + {n()}",
            "items.k",
            "items.id % 5 + 0.6",
            "(SELECT max(k) FROM items)",
            lambda: f"CASE WHEN items.id < 5 THEN {n()} ELSE items.k END",
            *["a.k", "a.id"] * joined,
        )
        more = self.one(
            "",
            ", v = DEFAULT",
            ", v = items.v + items.k / 4.0, note = 'moved'",
            ", note = NULL, id = (SELECT count(*) FROM items o WHERE o.k = items.k)",
            ", v = items.v * 200",
            ", note = items.note || 'too long'",
        )
        returning = self.one(
            "",
            " RETURNING *",
            " RETURNING items.twice + 1 AS more, note, items::text",
            *[" RETURNING a.v + items.k, a.id"] * joined,
            *self.since(18, " RETURNING old.k, new.k, old.twice - new.twice", " RETURNING old.*"),
        )
        where = "FROM archive a WHERE a.id = items.id AND" if joined else "WHERE"
        return f"UPDATE items SET k = {key}{more} {where} {self.of_items()}{returning}"

    def _write(self, source):
        """One that may read the k, id and v of `source`, and could return its own."""
        n = self.number

        def where():
            reads = [f"items.id IN (SELECT id + 1 FROM {source})"] * 2 * bool(source)
            return self.one(self.of_items, *reads)

        return self.one(
            lambda: f"DELETE FROM items WHERE {where()}",
            lambda: f"UPDATE items SET v = v + 1 WHERE {where()}",
            lambda: f"UPDATE items SET k = k + 1, id = id + 1 WHERE {where()}",
            lambda: f"UPDATE items SET k = {n()} WHERE {where()}",
            lambda: f"INSERT INTO archive SELECT k, id, v FROM items WHERE {where()}",
            lambda: f"INSERT INTO archive SELECT k, id, v FROM {source or 'items'}",
            lambda: f"INSERT INTO items (k, id, v) SELECT k + 1, id, v FROM {source or 'archive'}",
            lambda: f"INSERT INTO items (k, id) VALUES ({n()}, {n()}), ({n()}, 3)",
            lambda: f"DELETE FROM archive WHERE k IN (SELECT k FROM {source or 'children'})",
        )

    def with_writes(self):
        return self.one(self._chain, self._chain, self._chain, self._typical, self._typical)

    def _chain(self):
        """Each part reads all of the one before it, so one server runs them in order too."""
        parts, last = [], None
        for name in "abc"[: self.one(1, 1, 2, 2, 3)]:
            if last and self.one(True, False, False):
                body = f"SELECT x.k, x.id, i.v FROM {last} x JOIN items i ON i.id = x.id + 1"
            else:
                body = f"{self._after(last)} RETURNING k, id, v"
            parts.append(f"{name} AS ({body})")
            last = name
        main = self.one(
            f"SELECT * FROM {last}",
            f"SELECT count(*), sum(v), (SELECT sum(v) FROM items), (SELECT count(*) FROM a) FROM {last}",
            f"SELECT x.id, x.v, i.v FROM {last} x LEFT JOIN items i USING (id)",
            f"SELECT to_jsonb(x)::text FROM {last} x ORDER BY id, k, v LIMIT 2",
            f"SELECT id FROM {last} UNION ALL SELECT id FROM archive",
            f"SELECT k, count(*) FROM items WHERE k NOT IN (SELECT k FROM {last}) GROUP BY 1",
            lambda: self._after(last),
            lambda: f"{self._after(last)} RETURNING id, v",
        )
        return f"WITH {', '.join(parts)} {main}"

    def _after(self, source):
        # Which rows a lock passes over depends on when the server runs the other parts.
        write = self._write(source).replace(" FOR UPDATE", "")
        if not source or "VALUES" in write:
            return write.replace(", 3)", f", (SELECT count(*) FROM {source or 'rates'}))")
        joint = "AND" if " WHERE " in write else "WHERE"
        return f"{write} {joint} (SELECT count(*) FROM {source}) >= 0"

    def _typical(self):
        n = self.number
        either = self.one(lambda: f"k = {n()}", lambda: f"k < {n()}", "k % 2 = 0")
        return self.one(
            f"WITH p AS (DELETE FROM parents WHERE {either} RETURNING k) DELETE FROM children WHERE k IN (TABLE p) RETURNING id",
            f"WITH c AS (DELETE FROM children WHERE {either}) DELETE FROM parents WHERE {either}",
            f"WITH p AS (DELETE FROM parents WHERE {either} RETURNING *), c AS (DELETE FROM children USING p WHERE p.k = children.k RETURNING n, id), t AS (DELETE FROM toys WHERE k IN (SELECT k FROM p) RETURNING 1) SELECT n, id, (SELECT count(*) FROM t) FROM c",
            f"WITH p AS (INSERT INTO parents SELECT k + 12, n FROM parents WHERE {either}) INSERT INTO children SELECT k + 12, 1, 1 FROM parents WHERE {either}",
            f"WITH d AS (DELETE FROM items WHERE {either} RETURNING *) INSERT INTO children SELECT k, id, v FROM d RETURNING *",
            f"WITH d AS (DELETE FROM items WHERE {either} RETURNING k) SELECT 1 FROM d LIMIT 0",
            f"WITH d AS (UPDATE items SET v = 0 WHERE {either}) SELECT sum(v) FROM items",
            f"WITH u AS (UPDATE rates SET rate = rate + 1 WHERE code IN (SELECT k FROM items WHERE {either}) RETURNING *), i AS (INSERT INTO rates VALUES (9), (10)) UPDATE items SET v = u.rate + (SELECT max(rate) FROM rates) FROM u WHERE u.code = k",
            f"WITH i AS (INSERT INTO rates SELECT k + 7 FROM parents WHERE {either} RETURNING code) UPDATE rates SET rate = (SELECT count(*) FROM i) RETURNING *",
            f"WITH x AS (SELECT id FROM items WHERE {either} ORDER BY id LIMIT 3), a AS (DELETE FROM items WHERE id IN (TABLE x)) DELETE FROM children WHERE id IN (TABLE x)",
            lambda: (
                f"WITH p AS (INSERT INTO parents SELECT k + {n()}, n FROM parents WHERE {either} ON CONFLICT (k) DO UPDATE SET n = 9, k = excluded.k RETURNING k) INSERT INTO children SELECT k, g FROM p, generate_series(1, 2) g"
            ),
            lambda: (
                f"WITH p(key) AS (INSERT INTO parents VALUES (9 + {n()}, 1) RETURNING k) INSERT INTO children SELECT key, k FROM p, parents WHERE {either}"
            ),
            lambda: (
                f"WITH new(key, x) AS (VALUES ({n()}, 1), (20, 2)), u AS (UPDATE parents SET n = x FROM new WHERE k = key AND {either} RETURNING k) INSERT INTO parents SELECT * FROM new WHERE NOT EXISTS (SELECT FROM u WHERE k = key)"
            ),
        )

    def merge(self):
        n = self.number
        table, key, value = self.one(*[("items", "k", "v")] * 3, ("rates", "code", "rate"))
        source = self.one(
            lambda: f"(VALUES ({n()}, {n()}, 2)) s(k, id, v)",
            lambda: f"(VALUES ({n()}, 1, 2), (20, 30, 1), (21, {n()}, 4)) s(k, id, v)",
            "archive s",
            "children s",
            "(SELECT k + 9 * (n / 3) AS k, k AS id, n AS v FROM parents) s",
            "(SELECT k, max(id) + 3 AS id, sum(v) AS v FROM items GROUP BY 1) s",
            "(SELECT id AS k, id, v FROM archive WHERE random() < 2) s",
            "unnest(ARRAY[1, 5, 15], ARRAY[5, 2, 16], ARRAY[1, 2, 3]) s(k, id, v)",
        )
        on = self.one("t.code = s.k", "t.code = s.id")
        if table == "items":
            on = self.one("t.k = s.k", "t.id = s.id", "t.k = s.k AND t.id = s.id AND s.v > 1")
        changes = [f"UPDATE SET {value} = DEFAULT", "DELETE", "DO NOTHING"]
        changes.append(f"UPDATE SET {value} = t.{value} + (SELECT count(*) FROM {table})")
        changes.append(
            "UPDATE SET k = t.k + 1" if table == "items" else "UPDATE SET rate = 5 + 0 * random()"
        )
        inserts = [f"INSERT ({key}, {value}) VALUES (s.k, s.v)", "DO NOTHING"]
        inserts += ["INSERT VALUES (id + 30, DEFAULT)", f"INSERT ({key}) VALUES (k)"]
        joint = [f"UPDATE SET {value} = s.v + t.{value}", f"UPDATE SET {key} = s.k"]
        kinds = [
            ("MATCHED", f"s.v > t.{value} / 2", changes + joint[: 1 + (table == "items")]),
            ("NOT MATCHED", "v < 3", inserts),
            *self.since(17, ("NOT MATCHED BY SOURCE", f"{key} IN (3, 6)", changes)),
        ]
        whens = []
        for kind, condition, actions in self._pick.sample(kinds, self._pick.randint(1, len(kinds))):
            for test in self.one([""], [f" AND {condition}"], [f" AND {condition}", ""]):
                whens.append(f"WHEN {kind}{test} THEN {self.one(*actions)}")
        merge = f"MERGE INTO {table} t USING {source} ON {on} {' '.join(whens)}"
        every = "t.*, s.id" if "unnest" in source else "*"
        return self.one(
            merge,
            *self.since(
                17,
                f"{merge} RETURNING merge_action(), {every}",
                f"{merge} RETURNING t.{key} + s.id, lower(merge_action())",
                f"WITH m AS ({merge} RETURNING merge_action() a, t.{key} x) SELECT a, sum(x) FROM m GROUP BY 1",
            ),
            *self.since(18, f"{merge} RETURNING old.{value}, new.{value}, s.v"),
        )


def random_statement(kind, seed, version):
    """`kind` names a method of Generator, and `version` is the servers' major one."""
    generator = Generator(seed, version)
    return getattr(generator, kind)(), generator.args
