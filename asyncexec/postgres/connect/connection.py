"""An open connection and what has been prepared on it."""

from collections.abc import Hashable
from itertools import count

from asyncexec.postgres.connect.driver import Backend
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.kept_statements import KeptStatements
from asyncexec.postgres.protocol.pipeline import PipelinedRequest, Step
from asyncexec.postgres.protocol.statement import PreparedStatement

_LARGEST_PID = 1 << 22  # on Linux, and more than on other systems
_ASK_PID = messages.command("SELECT pg_catalog.pg_backend_pid()")


class Connection:
    """A backend, and the statements that are prepared on it.

    A pooler announces a made-up process id, so the first request asks for the real one.

    Nobody waits for the answer. Until it comes, the connection is used as if it had a pooler.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.wire = backend.wire
        self.statements, self.guards = KeptStatements(), KeptStatements()
        self.frames: set[int] = set()  # those prepared for lookups, by their numbers of settings
        self._closings: list[bytes] = []
        self._portal_numbers = count()
        self.is_direct = False  # known to have no pooler
        self.is_pooled = not 0 < backend.announced_pid <= _LARGEST_PID  # believed to have one
        self.wire.send(PipelinedRequest([Step(_ASK_PID)], self._learn_pid))

    @property
    def kept_guards(self) -> KeptStatements | None:
        """None unless it is direct, since a named statement would stay on a pooler's server."""
        return self.guards if self.is_direct else None

    def fail_like(self, request: PipelinedRequest) -> None:
        """Drop the connection, and give the error of a request that nobody awaits to the rest."""
        for later in self.wire.lock:
            later.error = later.error or request.error
        self.backend.close(request.error.fields.get("M", "") if request.error else "")

    def _learn_pid(self, request: PipelinedRequest) -> None:
        if request.error is not None and request.lost is not None:
            self.fail_like(request)
        elif rows := request.steps[0].rows:
            self.is_direct = rows == [[str(self.backend.announced_pid)]]
            self.is_pooled = self.wire.outbox.gathers = not self.is_direct
            if self.is_pooled:  # logging in timed only the way to the pooler
                self.wire.round_trip_seconds = request.finished_at - request.sent_at

    def send(self, request: PipelinedRequest) -> None:
        self.wire.send(request, preface=b"".join(self._closings))
        self._closings.clear()

    def recall(self, key: Hashable, *, may_run_twice: bool = False) -> PreparedStatement | None:
        """One that the server does not keep has already run when we see that it has changed."""
        statement = self.statements.recall(key)
        if statement is not None and not statement.name:
            if self.is_direct or (statement.returns_rows and not may_run_twice):
                return None
        return statement

    def trim(self) -> None:
        """Only between leases, so that no scan loses a statement that it has just prepared."""
        for kept in (self.statements, self.guards):
            while kept.is_overfull:
                if name := kept.forget_oldest().name:
                    self.close_later(messages.close_statement(name))

    def new_portal(self) -> bytes:
        return b"asyncexec_%d" % next(self._portal_numbers)

    def close_later(self, message: bytes) -> None:
        """Send a Close with the next request, where it costs no round trip."""
        self._closings.append(message)
