"""LOCK TABLE of tables that lie in different places, as pg_dump sends it for all that it sees."""

from itertools import groupby

from asyncexec.server.schema.ddl.definitions import Definition, read_definition
from asyncexec.server.schema.ddl.targets import Fleet
from asyncexec.session.context import StatementContext
from asyncexec.sql.deparse import Holes, deparse

_ACCESS_SHARE = 1


def parts_of_lock(context: StatementContext, lock: Definition, fleet: Fleet) -> list[Definition]:
    """One for each run of tables on the same shards. No statement changes files under a reader."""
    granted = {name for name, source in context.options.files.items() if source.is_granted}
    skipped = granted if lock.fields["mode"] == _ACCESS_SHARE else set()
    places = [
        (fleet.holders(subject, lock), subject, relation)
        for subject, relation in zip(lock.subjects, lock.fields["relations"], strict=True)
    ]
    kept = (one for one in places if one[0] or skipped.isdisjoint(one[1].spellings))
    runs = [[one[2] for one in run] for _, run in groupby(kept, key=lambda one: one[0])]
    if runs == [lock.fields["relations"]]:
        return [lock]
    statements = ({lock.kind: lock.fields | {"relations": run}} for run in runs)
    parts = (read_definition(deparse(one, Holes()).fill(str), one) for one in statements)
    return [*filter(None, parts)]
