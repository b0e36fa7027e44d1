"""DO and CALL, whose code each shard runs by itself."""

from __future__ import annotations

import re

from asyncexec.errors import Option, Phrase, UnsupportedError
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.runtime.tasks import together
from asyncexec.server.schema.ddl.definitions import Definition, Extent
from asyncexec.server.schema.ddl.targets import Fleet, Targets
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import reach_of
from asyncexec.sql.code import read_code
from asyncexec.topology.shard import by_database

_ROLES = re.compile(r"\b(?:create|alter|drop)\s+(?:role|user(?!\s+mapping)|group)\b", re.IGNORECASE)
_GRANTS = re.compile(r"\b(?:grant|revoke)\b[^;]*\bon\b", re.IGNORECASE)
_EFFECTS = frozenset({"nextval", "setval", "pg_notify"})
_ONE_SHARD = Phrase("Run it on one shard at a time, with ", Option.ONLY, ".")


async def targets_of_code(
    context: StatementContext, definition: Definition, fleet: Fleet, targets: Targets
) -> Targets:
    """Refuses code that would not do on the shards together what it does on one server."""
    code, sql = read_code(definition.sql), definition.sql
    servers = fleet.one_for_each(Extent.SERVER)
    if _ROLES.search(sql) and len(servers) < len(targets.shards):
        if code.created or code.altered or code.dropped or code.written or _GRANTS.search(sql):
            raise UnsupportedError(
                "this code changes both roles, which shards share, and what each has of its own",
                sqlstate="0A000",
                hint="Give the roles a statement of their own.",
            )
        targets = targets._replace(shards=servers, shared=True)
    if len(targets.shards) < 2 or are_kept_apart(context.planner.catalog):
        return targets
    replicated = {name.rpartition(".")[2] for name in context.options.replicated}
    groups = by_database(targets.shards)
    for reach in await together(reach_of(context, code, group) for group in groups):
        if tables := (code.inserted | reach.code.inserted) - replicated:
            problem = f'inserts into "{min(tables)}", and every shard would store the rows'
        elif tables := reach.tables_read - replicated:
            problem = f'reads "{min(tables)}", and each shard would see only its own rows'
        elif calls := reach.code.called & _EFFECTS:
            problem = f"calls {min(calls)}, which every shard would do"
        else:
            continue
        raise UnsupportedError(
            f"this code {problem}",
            sqlstate="0A000",
            hint=Phrase("Use plain statements in a transaction. ", _ONE_SHARD),
        )
    return targets
