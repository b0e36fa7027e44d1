"""Tells what a statement asks for, without asking a shard."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from asyncexec.errors import PlanError
from asyncexec.runtime.time_slices import TimeSlicer
from asyncexec.server.backend.explain import ExplainOptions, read_options
from asyncexec.server.schema import CatalogQuery, Definition, recognise
from asyncexec.session.commands import Command, Show, read_command
from asyncexec.sql.parse import MAX_CHARS, Token, parse, split, tokens
from asyncexec.sql.tree import Tree, unwrap

_MAX_KEPT_CHARS = 10_000
_PLANNED = re.compile(
    r"(?:[\s(]|--[^\n\r]*+|/\*(?:[^*/]|\*(?!/)|/(?!\*))*+\*/)*+"
    r"(?:(select|values|table)|with|insert|update|delete|merge)\b",
    re.IGNORECASE,
)
# Its semicolons are all in plain quotes, or at its end.
_SURELY_ONE = re.compile(r"""(?:[^;'"$/-]++|'[^'\\]*+'|"[^"]*+"|\$\d|/(?!\*)|-(?!-))*+[;\s]*+""")
# Few statements have any of these, and the others are spared a closer look.
_PERSONAL = re.compile(
    r"_advisory_|pg_(?:backend_pid|cursors|prepared_st|settings)|set_config"
    r"|current_(?:setting|database|catalog)"
)
_LOCKS = re.compile(r"\bfor\s+(?:update|share|no|key)\b")
_BINARY, _SCROLL, _NO_SCROLL, _HOLD = 0x1, 0x2, 0x4, 0x20  # of a cursor's options

Direction = Literal["forward", "backward", "absolute", "relative"]


class Query(NamedTuple):
    """A statement for the planner, or with a `catalog` one for the system catalogs."""

    sql: str
    catalog: CatalogQuery | None = None
    is_personal: bool = False  # it may be about what only the client's own backend knows
    may_write: bool = False  # by its first word
    may_lock: bool = False


class Prepare(NamedTuple):
    name: str
    types: Sequence[str]
    sql: str


class Execute(NamedTuple):
    name: str
    arguments: Sequence[str]  # as SQL


class Deallocate(NamedTuple):
    name: str | None  # None for all


class Declare(NamedTuple):
    name: str
    query: Query
    holds: bool
    scrolls: bool | None  # None if it says neither
    is_binary: bool


class Fetch(NamedTuple):
    name: str
    direction: Direction
    rows: int
    only_moves: bool


class Close(NamedTuple):
    name: str | None  # None for all


class Explain(NamedTuple):
    subject: Query | Execute
    options: ExplainOptions


class Copy(NamedTuple):
    sql: str


class DiscardAll(NamedTuple):
    pass


class Nothing(NamedTuple):
    """The empty query, or a statement that has nothing to undo on a shard."""

    tag: str | None = None


class Refused(NamedTuple):
    message: str
    hint: str | None = None


Action = (
    Query
    | Command
    | Show
    | Prepare
    | Execute
    | Deallocate
    | Declare
    | Fetch
    | Close
    | Explain
    | Copy
    | Definition
    | DiscardAll
    | Nothing
    | Refused
)

EMPTY, DISCARD_SEQUENCES = Nothing(), Nothing("DISCARD SEQUENCES")
MAY_WRITE = Query | Execute | Explain | Copy | Definition


async def statements_of(script: str) -> list[tuple[int, str]]:
    """Each with its offset. A mistake of syntax in any of several keeps them all from running."""
    if ";" not in script.rstrip("; \t\r\n") or _SURELY_ONE.fullmatch(script):
        return [(0, script)]
    if len(script) > MAX_CHARS and _PLANNED.match(script):
        return [(0, script)]  # the planner takes one statement of that size, if it is mostly lists
    splitting = _split(script)
    return await (splitting if len(script) <= _MAX_KEPT_CHARS else TimeSlicer().run(splitting))


async def _split(script: str) -> list[tuple[int, str]]:
    found, end = [], 0
    for sql in split(script):
        end = (start := script.index(sql, end)) + len(sql)
        found.append((start, sql))
    return found or [(0, "")]


def read_action(sql: str) -> Action:
    """Of one statement."""
    if _PLANNED.match(sql):
        return read_query(sql)
    return (_kept if len(sql) <= _MAX_KEPT_CHARS else _read)(sql)


def read_query(sql: str) -> Query | Definition:
    if isinstance(known := recognise(sql), Definition):
        return known
    start = _PLANNED.match(sql)
    may_write, text = not (start and start[1]), sql.lower()
    may_lock = "for" in text and not may_write and bool(_LOCKS.search(text))
    return Query(sql, known, bool(_PERSONAL.search(text)), may_write, may_lock)


def gives_rows(action: Action) -> bool:
    """Whether it may. Only a plan tells that of a write."""
    is_fetch = isinstance(action, Fetch) and not action.only_moves
    return is_fetch or isinstance(action, Query | Show | Execute | Explain)


def commits_by_itself(action: Action) -> bool:
    """Whether it needs no transaction even at the head of a pipeline."""
    return isinstance(action, DiscardAll) or (
        isinstance(action, Definition) and action.commits_by_itself
    )


def _read(sql: str) -> Action:
    if len(sql) > MAX_CHARS:  # only the planner takes so much, if it is mostly literals
        return read_query(sql)
    if not (statements := parse(sql)):
        return EMPTY
    kind, fields = unwrap(statements[0])
    if kind in _READERS:
        return _READERS[kind](_Text(sql), fields)
    return read_command(sql) or read_query(sql)


_kept = lru_cache(maxsize=1024)(_read)


class _Text:
    """Gives parts of a statement as they were written, so that errors can point into them."""

    def __init__(self, sql: str) -> None:
        self.sql = sql

    def after(self, word: bytes) -> str:
        """All that follows it, where it first stands outside brackets."""
        outer = (token for token, depth in self._tokens() if not depth)
        return self.part(next(token for token in outer if token.text.upper() == word).end)

    def after_token(self, count: int) -> str:
        return self.part(tokens(self.sql)[count].end)

    def items(self) -> list[str]:
        """Those of its first list in brackets."""
        found, start = [], 0
        for token, depth in self._tokens():
            if (token.text, depth) in ((b",", 1), (b")", 0)):
                found.append(self.part(start, token.end - 1))
                if not depth:
                    break
            if (token.text, depth) in ((b",", 1), (b"(", 0)):
                start = token.end
        return found

    def part(self, start: int, end: int | None = None) -> str:
        return self.sql.encode()[start:end].decode()

    def _tokens(self) -> Iterator[tuple[Token, int]]:
        depth = 0
        for token in tokens(self.sql):
            depth -= token.text in (b")", b"]")
            yield token, depth
            depth += token.text in (b"(", b"[")


def _prepare(text: _Text, fields: Tree) -> Action:
    types = text.items() if "argtypes" in fields else []
    return Prepare(fields["name"], types, text.after(b"AS").strip())


def _execute(text: _Text, fields: Tree) -> Action:
    return Execute(fields["name"], text.items() if "params" in fields else [])


def _declare(text: _Text, fields: Tree) -> Action:
    options, query = fields.get("options", 0), read_query(text.after(b"FOR").strip())
    if options & _SCROLL and options & _NO_SCROLL:
        raise PlanError("cannot specify both SCROLL and NO SCROLL", sqlstate="42P11")
    if isinstance(query, Definition):
        raise PlanError("SELECT ... INTO is not allowed here", sqlstate="42601")
    scrolls = bool(options & _SCROLL) if options & (_SCROLL | _NO_SCROLL) else None
    holds, is_binary = bool(options & _HOLD), bool(options & _BINARY)
    return Declare(fields["portalname"], query, holds, scrolls, is_binary)


def _fetch(_: _Text, fields: Tree) -> Action:
    direction = fields["direction"].removeprefix("FETCH_").lower()
    return Fetch(fields["portalname"], direction, fields.get("howMany", 0), "ismove" in fields)


def _explain(text: _Text, fields: Tree) -> Action:
    given = fields.get("options", [])
    in_brackets = given and text.after_token(0).lstrip().startswith("(")
    subject = read_action(
        (text.after(b")") if in_brackets else text.after_token(len(given))).strip()
    )
    subject = subject.query if isinstance(subject, Declare) else subject
    if isinstance(subject, Query | Execute):
        return Explain(subject, read_options(given))
    return Refused("only queries and writes can be explained", "Explain the statement's query.")


def _discard(_: _Text, fields: Tree) -> Action:
    what = fields["target"].removeprefix("DISCARD_")
    return DiscardAll() if what == "ALL" else Nothing(f"DISCARD {what}")


def _notification(*_: object) -> Action:
    return Refused("LISTEN and NOTIFY are not supported", "Connect to one shard for them.")


_READERS: dict[str, Callable[[_Text, Tree], Action]] = {
    "PrepareStmt": _prepare,
    "ExecuteStmt": _execute,
    "DeallocateStmt": lambda _, fields: Deallocate(fields.get("name")),
    "DeclareCursorStmt": _declare,
    "FetchStmt": _fetch,
    "ClosePortalStmt": lambda _, fields: Close(fields.get("portalname")),
    "ExplainStmt": _explain,
    "CopyStmt": lambda text, _: Copy(text.sql),
    "DiscardStmt": _discard,
    "UnlistenStmt": lambda *_: Nothing("UNLISTEN"),
    "ListenStmt": _notification,
    "NotifyStmt": _notification,
}
