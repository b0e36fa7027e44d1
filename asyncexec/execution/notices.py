"""Passes on the notices of a statement's scans, as often as one server would give them."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from asyncexec.postgres.protocol import messages

_MAX_COUNTED = 10_000


class Notices:
    """Gives `listener` each notice's fields, by the protocol's letters, as soon as it comes.

    Several sources may do the same work: shards that run one script or keep copies of one table,
    or the tries of one statement. So a notice passes as often as any one source has given it.
    """

    def __init__(self, listener: Callable[[Mapping[str, str]], None]) -> None:
        self._listener = listener
        self._heard: Counter[tuple[Hashable, int]] = Counter()
        self._passed: Counter[int] = Counter()
        self._leader: Hashable = None

    def hear(self, source: Hashable, body: bytes) -> None:
        fields = messages.read_error(body)
        # The other fields differ with a server's version, and with the SQL that a shard was sent.
        key = hash(tuple(map(fields.get, "VCMDH")))
        if len(self._heard) < _MAX_COUNTED or key in self._passed:
            self._heard[source, key] += 1
            if self._heard[source, key] <= self._passed[key]:
                return
            self._passed[key] += 1
            self._leader = source
        elif source != self._leader:  # of so many, those of one source must do
            return
        self._listener(fields)

    def forget(self) -> None:
        """Before the next statement."""
        self._heard.clear()
        self._passed.clear()
