"""Remembers what a session has drawn from sequences, on connections that then serve others.

A connection's `currval` may be an earlier borrower's. So it is read before and after a statement
that may draw, in the same request. What has changed is the statement's own.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from asyncexec.postgres.protocol import messages
from asyncexec.postgres.scan_spec import ScanSpec
from asyncexec.sql import quote

_MAX_KEPT = 1000
_BEFORE, _AFTER = "AXD01", "AXD02"  # the SQLSTATEs of the notices that carry the values
_ANY = 0  # in place of an OID, for `lastval`


class Reach(NamedTuple):
    """The sequences that a statement may draw from."""

    names: frozenset[str]  # as SQL writes them
    has_others: bool


class Drawn:
    """It forgets a value rather than give one that may not be the latest."""

    def __init__(self) -> None:
        self.last: int | None = None
        self.current: dict[tuple[str, int], int] = {}  # by shard and OID, the latest last

    def forget(self) -> None:
        self.last = None
        self.current.clear()

    def expect(self, reach: Reach) -> None:
        """Before such a statement."""
        self.last = None
        if reach.has_others:
            self.current.clear()

    def watch(self, spec: ScanSpec, reach: Reach) -> None:
        """For one of its scans."""
        before: dict[int, int] = {}
        pass_on = spec.on_notice

        def hear(body: bytes, planning: bool) -> None:
            nonlocal before
            fields = messages.read_error(body)
            if fields.get("C") == _BEFORE:
                before = _values(fields["M"])
            elif fields.get("C") == _AFTER:
                self._note(spec.shard, before, _values(fields["M"]))
            elif pass_on is not None:
                pass_on(body, planning)

        spec.on_notice = hear
        spec.around = _reading(reach.names, _BEFORE), _reading(reach.names, _AFTER)

    def _note(self, shard: str, before: dict[int, int], after: dict[int, int]) -> None:
        changed = {oid: value for oid, value in after.items() if before.get(oid) != value}
        # Two sequences may give the same number, and `setval` changes one without a draw.
        if after.get(_ANY) in changed.values():
            self.last = after[_ANY]
        for oid in changed.keys() - {_ANY}:
            self.current.pop((shard, oid), None)
            self.current[shard, oid] = changed[oid]
        while len(self.current) > _MAX_KEPT:
            del self.current[next(iter(self.current))]


def _values(report: str) -> dict[int, int]:
    numbers = [*map(int, report.split())]
    return dict(zip(numbers[::2], numbers[1::2], strict=True))


@lru_cache(maxsize=256)
def _reading(names: frozenset[str], sqlstate: str) -> bytes:
    """Only PL/pgSQL can try a value that may not be defined. INFO is always sent."""
    calls = [
        (f"pg_catalog.to_regclass({name})::pg_catalog.oid", f"currval({name})")
        for name in map(quote.literal, sorted(names))
    ]
    tries = "".join(
        f"BEGIN seen := pg_catalog.format('%s %s %s', seen, {oid}, pg_catalog.{call}); "
        "EXCEPTION WHEN OTHERS THEN END; "
        for oid, call in (*calls, (_ANY, "lastval()"))
    )
    report = f"RAISE INFO USING ERRCODE = '{sqlstate}', MESSAGE = seen;"
    body = f"DECLARE seen pg_catalog.text := ' '; BEGIN {tries}{report} END"
    return messages.command(f"DO {quote.literal(body)}")
