"""One statement for one shard, and how it is to be run."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from asyncexec.postgres.codec.parameters import declared_oid
from asyncexec.postgres.ledger import Marker
from asyncexec.postgres.local_transaction import LocalTransaction
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.protocol.guard import Guard
from asyncexec.postgres.protocol.pipeline import OnNotice, PipelinedRequest, Step
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.sql.lifted import Lifted


class StatementKey(NamedTuple):
    """Equal for scans that can use one prepared statement."""

    sql: str
    declared_oids: tuple[int, ...]
    settings: Settings
    # A name may mean something new to a new plan, and still the old to a kept statement.
    assumed: bytes | bool
    # A server plans an unnamed statement for its values, and never settles on a generic plan.
    is_custom: bool


class Witness(Protocol):
    """Checks that a read sees the same commits as the others of its query."""

    def wants_marker(self, local: LocalTransaction) -> bool: ...

    def after_snapshot(self, local: LocalTransaction) -> list[Step]:
        """To be run as soon as the statement has its snapshot."""

    def holds_back_commits(self, local: LocalTransaction) -> bool: ...

    def hurry(self, steps: list[Step]) -> list[Step]:
        """While it does, its steps are not to wait for a table's lock."""

    def gives_way(self, request: PipelinedRequest) -> bool:
        """Whether that has failed for its hurry. It can then be sent again, and wait."""

    def saw(self, markers: Sequence[Marker], fixed: LocalTransaction | None) -> None:
        """Before the first batch. `fixed` will show the same for as long as it lasts."""


@dataclass(slots=True)
class ScanSpec:
    """What a `Scan` is to run."""

    shard: str
    sql: str
    args: Sequence[object]
    settings: Settings
    fetch_size: int | None = None
    prefetch: int = 0
    max_rows: int = 0  # of a streamed statement; 0 is all
    compared: bool = False  # a node above needs to know its collations
    writes: bool = False  # or locks rows; it runs to its end
    may_write: bool = False  # so its database takes part in the commit if it did
    volatile: bool = False  # it may call a function that takes a session's lock
    may_leave_objects: bool = False  # in its session, by such a function
    undone: bool = False
    final: bool = False  # its failure ends its transaction, so it needs no savepoint
    data: bytes = b""  # of a COPY
    repeats: Sequence[Sequence[object]] = ()  # `args` for more runs of a write, in the same request
    describe_only: bool = False  # only its columns are wanted
    drains: bool = False  # nobody reads its rows before the last has come
    known: Description | None = None  # which saves asking the server, and which it must confirm
    not_before: float = 0.0  # a statement that was prepared earlier may have read its names wrongly
    first: str = ""  # SQL to run just ahead of it, in the same request
    first_args: Sequence[bytes] = ()  # as text
    around: tuple[bytes, bytes] | None = None  # commands for before and after each of its requests
    guard: Guard | None = None
    witness: Witness | None = None
    on_notice: OnNotice | None = None
    name_hint: str | None = None  # for an error that may mean that a name was not found
    tables: Callable[[], Collection[str]] = tuple  # that it reads, as SQL names them

    @property
    def statement_key(self) -> StatementKey:
        declared = tuple(map(declared_oid, self.args))
        return StatementKey(
            self.sql,
            declared if any(declared) else (),
            # A server's many clients each have a name, on which no statement's meaning depends.
            self.settings and tuple(s for s in self.settings if s[0] != "application_name"),
            self.guard.name if self.guard else self.known is None,
            any(isinstance(arg, Lifted) for arg in self.args),
        )
