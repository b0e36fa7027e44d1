"""Sends a client the notices of the shards, and its backend's own warnings."""

from collections.abc import Mapping

from asyncexec.errors import Error
from asyncexec.execution.notices import Notices
from asyncexec.server import replies
from asyncexec.server.stream import ClientStream
from asyncexec.session.session import Session

# A shard's connection serves others too, so it cannot be kept waiting for a client to read these.
_MAX_UNREAD_BYTES = 4 << 20
_SHARDS_OWN = "P"  # a position in the SQL that was written for the shard


class Notifier:
    def __init__(self, session: Session, stream: ClientStream) -> None:
        self._session = session
        self._stream = stream
        self._dropped = 0
        session.notices = self._notices = Notices(self._pass_on)

    def warn(self, message: str, sqlstate: str = "01000") -> None:
        if self._session.settings.get("client_min_messages") != "error":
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

    def _pass_on(self, fields: Mapping[str, str]) -> None:
        if self._stream.transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
            self._dropped += 1
            return
        self._stream.send(replies.notice({**fields, _SHARDS_OWN: None}))
        self._stream.flush()
