"""A client's prepared statements and portals. SQL and the protocol share their names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import time

from asyncexec.errors import Error, PlanError, ResourceError
from asyncexec.planner.planning import Planned
from asyncexec.postgres.metadata_query import Description
from asyncexec.server.backend.actions import Action
from asyncexec.server.backend.answers import Answer
from asyncexec.server.backend.window import Window
from asyncexec.server.wire import Declared, Signature
from asyncexec.server.wire.rows import changed_result_type
from asyncexec.session.transaction_block import Mark
from asyncexec.values.types import Columns, Kind

MAX_PORTALS = 1000
MAX_KEPT_BYTES = 256 << 20  # of one client's statements, and as much of its portals' arguments
_MAX_NAME_BYTES = 63
USERS_TYPES = (Kind.ENUM, Kind.OTHER)


@dataclass(eq=False, slots=True)
class Prepared:
    """A statement. Once the client knows its columns, it runs only while they stay the same."""

    sql: str  # as the client wrote it
    action: Action
    declared: Declared
    parameter_oids: Sequence[int] = ()
    is_from_sql: bool = False
    made_at: float = field(default_factory=time)
    signature: Signature | None = None  # once it has been described
    has_rows: bool = False
    columns: Columns | None = None  # once they are fixed

    def check(self, planned: Planned) -> None:
        if self.columns is not None and planned.columns is not self.columns:
            if _shape(planned.columns) != _shape(self.columns):
                raise changed_result_type()
            self.columns = planned.columns

    def fix(self, description: Description) -> None:
        if self.columns is None:
            self.columns = description.columns


def _shape(columns: Columns) -> list[object]:
    """Each tenant may have a type of its own for one column."""
    return [
        (name, of.kind if (of.element or of).kind in USERS_TYPES else of.name)
        for name, of in columns
    ]


class Statements:
    """The unnamed one has the empty name."""

    def __init__(self, limit: int) -> None:
        self.by_name: dict[str, Prepared] = {}
        self._limit = limit
        self._chars = 0

    def __getitem__(self, name: str) -> Prepared:
        if (prepared := self.by_name.get(name) or self.by_name.get(_cut(name))) is None:
            which = f'prepared statement "{name}"' if name else "unnamed prepared statement"
            error = PlanError(f"{which} does not exist", sqlstate="26000")
            error.server_source_function = "FetchPreparedStatement"
            raise error
        return prepared

    def add(self, name: str, prepared: Prepared) -> None:
        if name := _cut(name):
            if name in self.by_name:
                raise PlanError(f'prepared statement "{name}" already exists', sqlstate="42P05")
            if len(self.by_name) - ("" in self.by_name) >= self._limit:
                raise _too_much(f"{self._limit} prepared statements", "DEALLOCATE")
            if self._chars + len(prepared.sql) > MAX_KEPT_BYTES:
                raise _too_much(f"{MAX_KEPT_BYTES >> 20} MB of prepared statements", "DEALLOCATE")
            self._chars += len(prepared.sql)
        self.by_name[name] = prepared

    def drop(self, name: str) -> None:
        if (prepared := self.by_name.pop(_cut(name), None)) and name:
            self._chars -= len(prepared.sql)

    def deallocate(self, name: str) -> None:
        if self[name]:
            self.drop(name)

    def drop_named(self) -> None:
        for name in [*filter(None, self.by_name)]:
            self.drop(name)


@dataclass(eq=False, slots=True)
class ClientPortal:
    """A statement with its arguments, or a cursor."""

    prepared: Prepared
    args: Sequence[object]
    formats: Sequence[bool]
    marks: Sequence[Mark]  # the savepoints that were open when it was made
    size: int = 0
    answer: Answer | None = None  # once it has begun
    window: Window | None = None  # if its rows are read a few at a time
    is_held: bool = False  # it is to outlast its transaction
    is_committed: bool = False
    is_spent: bool = False  # it has failed, or has run and has no rows to give
    made_at: float = field(default_factory=time)

    @property
    def has_failed(self) -> bool:
        return self.is_spent or (self.window is not None and self.window.has_failed)


class Portals:
    """They end with their transaction, unless they are held."""

    def __init__(self) -> None:
        self.by_name: dict[str, ClientPortal] = {}
        self._size = 0

    def find(self, name: str, noun: str) -> ClientPortal:
        if (portal := self.by_name.get(name) or self.by_name.get(_cut(name))) is None:
            raise PlanError(f'{noun} "{name}" does not exist', sqlstate="34000")
        return portal

    def add(self, name: str, portal: ClientPortal) -> None:
        if name := _cut(name):
            if name in self.by_name:
                raise PlanError(f'cursor "{name}" already exists', sqlstate="42P03")
            if len(self.by_name) - ("" in self.by_name) >= MAX_PORTALS:
                raise _too_much(f"{MAX_PORTALS} cursors and portals", "CLOSE")
            if self._size + portal.size > MAX_KEPT_BYTES:
                raise _too_much(f"{MAX_KEPT_BYTES >> 20} MB of portals", "CLOSE")
        self.by_name[name] = portal
        self._size += portal.size

    async def close(self, name: str) -> None:
        if (portal := self.by_name.pop(_cut(name), None)) is not None:
            self._size -= portal.size
            if rows := portal.window or portal.answer:
                await rows.close()

    async def close_those(self, that: Callable[[ClientPortal], bool]) -> None:
        for name in [name for name, portal in self.by_name.items() if that(portal)]:
            await self.close(name)

    async def before_commit(self) -> None:
        await self.close_those(lambda portal: portal.has_failed or not portal.is_held)
        for portal in self.by_name.values():
            if portal.window is not None:
                await portal.window.read_all()

    def after_commit(self) -> None:
        for portal in self.by_name.values():
            portal.is_committed, portal.marks = True, ()


def _cut(name: str) -> str:
    return name if len(name) < 16 else name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")


def _too_much(what: str, remedy: str) -> Error:
    hint = f"{remedy} those that are no longer needed."
    return ResourceError(f"a client can have at most {what}", sqlstate="53400", hint=hint)
