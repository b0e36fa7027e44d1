"""Passes on the notices of a statement's scans, as often as one server would give them."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping

from asyncexec.postgres.protocol import messages

_MAX_COUNTED = 10_000
# The last line of a context names the function that the statement itself has set off.
_OUTERMOST = re.compile(r'("[^"]+"|[^\s."]+)\(\)[^\n]*\Z')


class Notices:
    """Gives `listener` each notice's fields, by the protocol's letters, as soon as it comes.

    Several sources may do the same work: shards that run one script or keep copies of one table,
    or the tries of one statement. So a notice passes as often as any one source has given it.
    """

    def __init__(self, listener: Callable[[Mapping[str, str]], None]) -> None:
        #: The names of the trigger functions that run once for a statement, on each of its shards.
        self.statement_triggers: Collection[str] = ()
        self._listener = listener
        self._heard: Counter[tuple[Hashable, int]] = Counter()
        self._passed: Counter[int] = Counter()
        self._leader: Hashable = None

    def hear(self, shard: str, run: Hashable, body: bytes) -> None:
        """The scans of one `run` have rows of their own. With none, each shard does the same."""
        fields = messages.read_error(body)
        caller = _OUTERMOST.search(fields.get("W", "")) if self.statement_triggers else None
        repeats = run is None or (caller and caller[1] in self.statement_triggers)
        source = shard if repeats else run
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
