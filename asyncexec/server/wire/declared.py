"""Gives a statement's parameters the types that its client declares.

They are written into its text as casts. So plans are kept apart by them, and a condition prunes
shards only if the cast leaves its key as it is.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from asyncexec.errors import PlanError
from asyncexec.server.wire.types import WireType
from asyncexec.sql.parse import check_parameter, raw_statements, tokens
from asyncexec.sql.tree import walk

_PARAMETER = re.compile(rb"\$\d+")
_MAX_KEPT_CHARS = 4000


class Declared(NamedTuple):
    """A statement as it is to be prepared."""

    sql: str
    types: tuple[WireType | None, ...] = ()  # None for those that a server is to infer
    unused: frozenset[int] = frozenset()  # the positions of those that `sql` goes without


def declare(sql: str, types: tuple[WireType | None, ...]) -> Declared:
    return (_kept if len(sql) <= _MAX_KEPT_CHARS else _declare)(sql, types)


def _declare(sql: str, types: tuple[WireType | None, ...]) -> Declared:
    text, scanned = sql.encode(), tokens(sql)
    places = {
        at: check_parameter(int(token.text[1:12])) - 1
        for at, token in enumerate(scanned)
        if _PARAMETER.fullmatch(token.text)
    }
    unused = frozenset(range(len(types))) - {*places.values()}
    for position in sorted(unused):
        if types[position] is None:
            message = f"could not determine data type of parameter ${position + 1}"
            raise PlanError(message, sqlstate="42P18")
    nameless, edits = dict(_nameless_columns(sql)), []
    for at, position in places.items():
        start, end = scanned[at].end - len(scanned[at].text), scanned[at].end
        written = f"${position + 1 - sum(other < position for other in unused)}"
        if 0 <= position < len(types) and (own := types[position]):
            written = f"({written}::{own.sql})"
            if start in nameless:  # a cast would give the column its type's name
                depth = sum(t.end > nameless[start] for t in scanned[max(at - 8, 0) : at])
                edits.append((scanned[at + depth].end, scanned[at + depth].end, ' AS "?column?" '))
        edits.append((start, end, written))
    return Declared(_edited(text, sorted(edits)), types, unused)


_kept = lru_cache(maxsize=1024)(_declare)


def _nameless_columns(sql: str) -> Iterator[tuple[int, int]]:
    """Where each parameter that is a whole column starts, and where its parentheses do."""
    for kind, fields in walk(raw_statements(sql)):
        if kind == "ResTarget" and "name" not in fields and "ParamRef" in fields.get("val", ()):
            yield fields["val"]["ParamRef"]["location"], fields["location"]


def _edited(text: bytes, edits: Sequence[tuple[int, int, str]]) -> str:
    pieces, done = list[bytes](), 0
    for start, end, written in edits:
        pieces += text[done:start], written.encode()
        done = end
    return b"".join([*pieces, text[done:]]).decode()
