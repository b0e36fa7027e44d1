"""LOCK TABLE of file tables, which pg_dump sends for every table that the catalogs show."""

from asyncexec.server.schema.ddl.definitions import Definition, Subject, read_definition
from asyncexec.server.schema.ddl.targets import Fleet
from asyncexec.session.context import StatementContext
from asyncexec.sql.deparse import Holes, deparse

_ACCESS_SHARE = 1


def without_files(context: StatementContext, lock: Definition, fleet: Fleet) -> Definition | None:
    """What is left for the shards, if anything. No statement can change files under a reader."""
    granted = {name for name, source in context.options.files.items() if source.is_granted}

    def is_made_of_files(subject: Subject) -> bool:
        return not (granted.isdisjoint(subject.spellings) or fleet.has(subject, lock))

    pairs = zip(lock.fields["relations"], lock.subjects, strict=True)
    kept = [relation for relation, subject in pairs if not is_made_of_files(subject)]
    if lock.fields["mode"] != _ACCESS_SHARE or len(kept) == len(lock.subjects):
        return lock
    statement = {lock.kind: lock.fields | {"relations": kept}}
    return read_definition(deparse(statement, Holes()).fill(str), statement) if kept else None
