"""Gives each database, with an owner's privileges, what commits across databases work best with.

Nothing fails without it: a commit creates the same tables if it may, and else uses large objects.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from asyncexec.config.options import Options
from asyncexec.config.reserved_names import OWN_SCHEMA
from asyncexec.postgres import ledger
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.pipeline import Step
from asyncexec.runtime.tasks import Tasks, together
from asyncexec.transactions import decisions, key_finder, key_reader, own_schema
from asyncexec.transactions.gate import CREATING, LOCK_CLASS
from asyncexec.transactions.internal import autocommit
from asyncexec.transactions.own_schema import DECISIONS

_BEGIN = messages.command("BEGIN ISOLATION LEVEL READ COMMITTED")
_TAKE_A_TURN = messages.command(
    f"SELECT pg_catalog.pg_advisory_xact_lock({LOCK_CLASS}, {CREATING})"
)
_COMMIT = messages.command("COMMIT")
_TABLE = "(SELECT oid FROM pg_catalog.pg_class WHERE relnamespace = home AND relname = '{}')"
_WRITERS = {DECISIONS: "SELECT, INSERT, DELETE", ledger.TABLE: "INSERT, UPDATE"}
# A writer is a role that has been granted writes to some table here, or that owns one.
_ASK = messages.command(f"""
WITH own AS (
    SELECT home, {_TABLE.format("decisions")} AS decisions, {_TABLE.format("ledger")} AS ledger
    FROM (SELECT pg_catalog.to_regnamespace('{OWN_SCHEMA}')::oid) AS schema (home)),
writers AS (
    SELECT DISTINCT r.oid, rolname FROM own, pg_catalog.pg_class c,
        pg_catalog.aclexplode(COALESCE(relacl, pg_catalog.acldefault('r', relowner))) AS granted
    JOIN pg_catalog.pg_roles r ON r.oid = grantee
    WHERE relkind IN ('r', 'p') AND relpersistence <> 't' AND relnamespace IS DISTINCT FROM home
      AND privilege_type IN ('INSERT', 'UPDATE', 'DELETE') AND NOT rolsuper
      AND rolname <> CURRENT_USER)
SELECT home IS NOT NULL, decisions IS NOT NULL, ledger IS NOT NULL,
       pg_catalog.has_schema_privilege('public', home, 'USAGE'),
       pg_catalog.has_table_privilege('public', ledger, 'SELECT'), {own_schema.PUBLISHED},
       pg_catalog.quote_ident(rolname),
       (SELECT pg_catalog.bool_and(pg_catalog.has_table_privilege(w.oid, decisions, privilege))
        FROM pg_catalog.string_to_table('{_WRITERS[DECISIONS]}', ', ') AS privilege),
       (SELECT pg_catalog.bool_and(pg_catalog.has_table_privilege(w.oid, ledger, privilege))
        FROM pg_catalog.string_to_table('{_WRITERS[ledger.TABLE]}', ', ') AS privilege)
FROM own LEFT JOIN writers w ON true ORDER BY rolname""")


class Change(NamedTuple):
    """A statement that `setup` has run, or would run, in the database of `shard`."""

    shard: str
    sql: str


async def set_up(
    pools: Mapping[str, Pool], tasks: Tasks, options: Options, role: str | None, dry_run: bool
) -> list[Change]:
    """`pools` are by shard. Each database commits by itself."""
    shards = {pool: name for name, pool in reversed([*pools.items()])}
    keys = {table: key for each in options.placements for table, key in each.keys.items()}

    async def one(pool: Pool) -> list[Change]:
        async with autocommit(pool, shards[pool], tasks) as connection:
            opening = [_BEGIN, *([decisions.as_role(role)] if role else ())]
            found, owners = Step(_ASK), Step(messages.command(key_finder.ASK_OWNERS))
            unread = Step(messages.command(key_reader.ask_tables(keys)))
            opening += [_TAKE_A_TURN] * (not dry_run)
            await connection.begin([*map(Step, opening), found, owners, unread])
            finders = [sql for row in owners.rows for sql in key_finder.creation(row)]
            finders += [sql for row in unread.rows for sql in key_reader.creation(row)]
            wanted = [*_statements(found.rows, needs_schema=bool(finders)), *finders]
            payloads = [] if dry_run else map(messages.command, wanted)
            await connection.send([*map(Step, payloads), Step(_COMMIT)])
        return [Change(shards[pool], sql) for sql in wanted]

    in_order = dict.fromkeys(pools.values())
    return [change for own in await together(map(one, in_order)) for change in own]


def _statements(rows: Sequence[Sequence[str | None]], *, needs_schema: bool) -> Iterator[str]:
    has_schema, has_decisions, has_ledger, usable, readable, published = (
        value == "t" for value in rows[0][:6]
    )
    create_ledger, grant_usage, grant_reading = own_schema.CREATE_LEDGER
    if published:  # its subscribers would need the tables too
        if needs_schema:
            yield from [own_schema.CREATE_SCHEMA] * (not has_schema) + [grant_usage] * (not usable)
        return
    needed = {
        own_schema.CREATE_SCHEMA: has_schema,
        own_schema.CREATE_DECISIONS: has_decisions,
        create_ledger: has_ledger,
        grant_usage: usable,
        grant_reading: readable,
    }
    yield from (sql for sql, is_done in needed.items() if not is_done)
    for *_, writer, may_decide, may_enter in rows:
        for table, is_done in ((DECISIONS, may_decide), (ledger.TABLE, may_enter)):
            if writer is not None and is_done != "t":
                yield f"GRANT {_WRITERS[table]} ON {table} TO {writer}"
