"""An open connection and what has been prepared on it."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count

from asyncexec.postgres import messages
from asyncexec.postgres.driver import Backend
from asyncexec.postgres.flight import Flight
from asyncexec.values.types import Columns, PgType

MAX_KEPT_STATEMENTS = 256
MAX_KEPT_SQL_CHARS = 4 << 20


@dataclass
class Statement:
    """A prepared statement. The server refuses to run it once its columns would differ."""

    name: bytes
    sql: str
    parameter_oids: tuple[int, ...]
    parameter_types: tuple[PgType, ...]
    fields: tuple[messages.Field, ...] | None  # None until the server has seen it
    columns: Columns
    returns_rows: bool
    result_formats: bytes
    enum_oids: dict[int, int]  # by column position
    collations_known: bool


class Connection:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.wire = backend.wire
        self._statements: OrderedDict[Hashable, Statement] = OrderedDict()
        self._kept_chars = 0
        self._closings: list[bytes] = []
        self._portal_numbers = count()

    def send(self, flight: Flight) -> None:
        self.wire.send(flight, preface=b"".join(self._closings))
        self._closings.clear()

    def recall(self, key: Hashable) -> Statement | None:
        statement = self._statements.get(key)
        if statement is not None:
            self._statements.move_to_end(key)
        return statement

    def keep(self, key: Hashable, statement: Statement) -> None:
        self.forget(key)
        self._statements[key] = statement
        self._kept_chars += len(statement.sql)

    def forget(self, key: Hashable) -> None:
        if statement := self._statements.pop(key, None):
            self._kept_chars -= len(statement.sql)

    def trim(self) -> None:
        """Only between leases, so that no scan loses a statement that it has just prepared."""
        while len(self._statements) > MAX_KEPT_STATEMENTS or self._kept_chars > MAX_KEPT_SQL_CHARS:
            key, statement = next(iter(self._statements.items()))
            self.forget(key)
            self.close_later(messages.close_statement(statement.name))

    def new_portal(self) -> bytes:
        return b"asyncexec_%d" % next(self._portal_numbers)

    def close_later(self, message: bytes) -> None:
        """Send a Close with the next flight, where it costs no round trip."""
        self._closings.append(message)
