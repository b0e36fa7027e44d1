"""Reads what a set of databases holds, straight from them, in a form that has no ids."""

from collections import Counter, defaultdict
from functools import cache

import asyncpg
from clients import comparable

TABLES = """SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'public'::regnamespace
            AND relkind IN ('r', 'p') AND NOT relispartition"""
REFERENCES = """SELECT conrelid::regclass::text, attname, confrelid::regclass::text
                FROM pg_constraint JOIN pg_attribute ON (attrelid, attnum) = (conrelid, conkey[1])
                WHERE contype = 'f' AND attname LIKE '%\\_id'"""


async def stored_rows(dsns, replicated=()):
    """Counts each table's rows. A foreign key is replaced by the row that it refers to."""
    tables = defaultdict(list)
    for dsn in dsns:
        connection = await asyncpg.connect(dsn)
        parents = {
            (table, key): parent for table, key, parent in await connection.fetch(REFERENCES)
        }
        for (table,) in await connection.fetch(TABLES):
            for row in await connection.fetch(f"TABLE {table}"):
                # Equal copies count once.
                if table not in replicated or row not in tables[table]:
                    tables[table].append(row)
        await connection.close()

    @cache
    def by_id(table):
        return {row["id"]: row for row in tables[table]}

    def content(table, row):
        return tuple(
            content(parent, by_id(parent)[value])
            if value is not None and (parent := parents.get((table, column)))
            else comparable(column, value)
            for column, value in row.items()
        )

    for table, rows in tables.items():
        if rows and "id" in rows[0].keys() and len(by_id(table)) < len(rows):  # noqa: SIM118 (not a dict)
            raise AssertionError(f"{table} has an id twice")
    counted = {name: Counter(content(name, row) for row in rows) for name, rows in tables.items()}
    return defaultdict(Counter, counted)
