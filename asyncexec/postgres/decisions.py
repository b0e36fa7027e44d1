"""What a two-phase commit leaves on the servers, so that anyone can finish it.

One participant, the decider, is not prepared. It commits last of all, with a row in
`asyncexec.decisions`. So once its transaction has ended, that row says what the others must do.
"""

from __future__ import annotations

import asyncio
import hashlib
import re
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from asyncexec.errors import ShardError
from asyncexec.postgres import messages
from asyncexec.postgres.connection import Facts
from asyncexec.postgres.outside import Outside
from asyncexec.sql import quote
from asyncexec.values import arrays

SCHEMA = "asyncexec"
# The number after the first colon is the version of the name's format, and of the table's.
_PREPARED = re.compile(r"(asyncexec:1:(-?\d+\.\d+):(\d+):([0-9a-f]{8}):[0-9a-f]{16}):\d+")
_HAS_TABLE = f"""EXISTS (
    SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relname = 'decisions' AND n.nspname = '{SCHEMA}')"""
FACTS = f"""
SELECT system_identifier || '.' || d.oid, pg_catalog.current_setting('max_prepared_transactions'),
       {_HAS_TABLE}
FROM pg_catalog.pg_control_system(), pg_catalog.pg_database d
WHERE d.datname = pg_catalog.current_database()"""
DEFINITION = (
    f"CREATE SCHEMA {SCHEMA}",
    f"CREATE TABLE {SCHEMA}.decisions (name text PRIMARY KEY, participants text[] NOT NULL, "
    "decided timestamptz NOT NULL DEFAULT now())",
)
# Another commit may be creating them at this moment.
_CREATE = f"""DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = '{SCHEMA}') THEN
        BEGIN {DEFINITION[0]}; EXCEPTION WHEN duplicate_schema OR unique_violation THEN NULL; END;
    END IF;
    IF NOT {_HAS_TABLE} THEN
        BEGIN {DEFINITION[1]};
        EXCEPTION WHEN duplicate_table OR duplicate_object OR unique_violation THEN NULL; END;
    END IF;
END $$"""
# The others are told to commit as soon as the decision returns, so a crash must not undo it.
_DURABLY = """SELECT pg_catalog.set_config('synchronous_commit', 'on', true)
WHERE pg_catalog.current_setting('synchronous_commit') = 'off'"""
_RECORD = f"INSERT INTO {SCHEMA}.decisions (name, participants) VALUES ($1, $2)"
FORGET = f"""DELETE FROM {SCHEMA}.decisions
WHERE name = $1 AND pg_catalog.set_config('synchronous_commit', 'off', true) IS NOT NULL"""
# A transaction holds this lock until others can see what it did. A standby cannot tell.
_IS_RUNNING = """SELECT pg_catalog.pg_is_in_recovery() OR EXISTS (
    SELECT FROM pg_catalog.pg_locks WHERE locktype = 'transactionid' AND granted
    AND mode = 'ExclusiveLock' AND transactionid = $1::xid)"""
_GONE, _BUSY = "42704", "55000"
_BUSY_TRIES, _BUSY_SECONDS = 100, 0.01


class Decision(NamedTuple):
    """All of it can be read from the name of each prepared transaction."""

    name: str
    database: str  # the decider's system identifier and OID, which a copy of it shares
    xid: str
    shard_digest: str  # of the decider's name, which tells such copies apart

    @classmethod
    def new(cls, database: str, xid: str, shard: str) -> Decision:
        digest = shard_digest(shard)
        return cls(
            f"asyncexec:1:{database}:{xid}:{digest}:{secrets.token_hex(8)}", database, xid, digest
        )

    @classmethod
    def of(cls, prepared: str) -> Decision | None:
        found = _PREPARED.fullmatch(prepared)
        return cls(*found.groups()) if found else None

    def prepared_name(self, number: int) -> str:
        return f"{self.name}:{number}"

    def record(self, participants: Sequence[str], *, has_table: bool) -> list[bytes]:
        values = [self.name.encode(), arrays.literal(list(participants)).encode()]
        before = [_DURABLY] if has_table else [_DURABLY, _CREATE]
        return [*map(messages.command, before), messages.command(_RECORD, values)]

    async def is_committed(self, decider: Outside) -> bool | None:
        """None while that is open."""
        if await decider.rows(_IS_RUNNING, str(int(self.xid) % 2**32)) == [["t"]]:
            return None
        if await decider.rows(f"SELECT {_HAS_TABLE}") == [["f"]]:
            return False
        return bool(
            await decider.rows(f"SELECT 1 FROM {SCHEMA}.decisions WHERE name = $1", self.name)
        )


def shard_digest(shard: str) -> str:
    return hashlib.sha256(shard.encode()).hexdigest()[:8]


def read_facts(row: Sequence[str]) -> Facts:
    return Facts(row[0], int(row[1]), row[2] == "t")


def ending(prepared: str, *, commit: bool) -> str:
    return f"{'COMMIT' if commit else 'ROLLBACK'} PREPARED {quote.literal(prepared)}"


async def finish(participant: Outside, prepared: str, *, commit: bool) -> bool:
    """False if someone else has done it."""
    for tries_left in reversed(range(_BUSY_TRIES)):
        try:
            await participant.rows(ending(prepared, commit=commit))
            return True
        except ShardError as error:
            if error.sqlstate == _GONE:
                break
            if error.sqlstate != _BUSY or not tries_left:
                raise
        await asyncio.sleep(_BUSY_SECONDS)
    return False
