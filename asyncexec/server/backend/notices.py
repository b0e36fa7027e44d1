"""Sends a client the notices of the shards, and its backend's own warnings."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from asyncexec.catalog.catalog import Catalog
from asyncexec.errors import Error
from asyncexec.execution.notices import Notices
from asyncexec.server import replies
from asyncexec.server.stream import ClientStream
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask
from asyncexec.session.session import Session
from asyncexec.topology.shard import Shard

# A shard's connection serves others too, so it cannot be kept waiting for a client to read these.
_MAX_UNREAD_BYTES = 4 << 20
_UNWANTED: dict[str | None, tuple[str, ...]] = {
    "warning": ("NOTICE",),
    "error": ("NOTICE", "WARNING"),
}
_SHARDS_OWN = "P"  # a position in the SQL that was written for the shard
_STATEMENT_TRIGGERS = """SELECT pg_catalog.to_json(pg_catalog.quote_ident(proname))
FROM pg_catalog.pg_trigger JOIN pg_catalog.pg_proc p ON p.oid = tgfoid
WHERE NOT tgisinternal GROUP BY proname HAVING pg_catalog.bool_and(tgtype & 1 = 0)"""

_statement_triggers: WeakKeyDictionary[Catalog, frozenset[str]] = WeakKeyDictionary()


async def expect_statement_triggers(context: StatementContext, shard: Shard) -> None:
    """Before a write on several shards, whose notices must be told from those about rows."""
    if context.notices is not None:
        if (names := _statement_triggers.get(catalog := context.planner.catalog)) is None:
            names = frozenset(await ask(context, shard, _STATEMENT_TRIGGERS))
            _statement_triggers[catalog] = names
        context.notices.statement_triggers = names


class Notifier:
    """Each is written at once, as it may tell of a long statement's progress."""

    def __init__(self, session: Session, stream: ClientStream) -> None:
        self._session = session
        self._stream = stream
        self._dropped = 0
        session.notices = self._notices = Notices(self._pass_on)

    def warn(self, message: str, sqlstate: str = "01000") -> None:
        if self._wants("WARNING"):
            fields = {"S": "WARNING", "V": "WARNING", "C": sqlstate, "M": message}
            self._stream.send(replies.notice(fields))

    def warn_of_unfinished(self, failures: Mapping[str, Error]) -> None:
        for shard in failures:
            self.warn(f'it is committed, but its writes on shard "{shard}" wait for a recovery')

    def end_statement(self) -> None:
        self._notices.forget()
        if self._dropped:
            self.warn(f"{self._dropped} notices were dropped, because the client did not read them")
            self._dropped = 0

    def close(self) -> None:
        self._session.notices = None

    def _wants(self, severity: str) -> bool:
        """A shard decides that too, except as it commits."""
        return severity not in _UNWANTED.get(self._session.settings.get("client_min_messages"), ())

    def _pass_on(self, fields: Mapping[str, str]) -> None:
        if not self._wants(fields.get("V", "")):
            return
        if self._stream.transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
            self._dropped += 1
            return
        self._stream.send(replies.notice({**fields, _SHARDS_OWN: None}))
        self._stream.flush()
