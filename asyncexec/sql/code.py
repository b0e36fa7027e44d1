"""What some SQL or PL/pgSQL may do to tables, as far as its tokens tell.

It errs towards "may": a name that only looks like a table's or a function's is taken for one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import lru_cache
from itertools import count

from asyncexec.errors import PlanError
from asyncexec.sql.parse import tokens
from asyncexec.sql.quote import identifier

ANY_SETTING = "*"  # stands for one whose name is computed

_MAX_KEPT_CHARS = 20_000
_MAX_NAME_BYTES = 63
# Each is followed by the name of a relation, and those of the first kind by a list of them.
_BEFORE_LISTS = frozenset("from using table truncate lock vacuum analyze view sequence".split())
_BEFORE_NAMES = _BEFORE_LISTS | frozenset(
    "join into update on references like index of partition inherit inherits cluster copy".split()
)
_AFTER_LISTS = frozenset(
    "where group order having window returning select values set union except intersect "
    "add drop alter rename then loop to".split()
)
_FILLERS = frozenset("only if not exists concurrently lateral full freeze verbose".split())
_BEFORE_NO_UPDATE = frozenset("for on do key before after or of grant revoke ,".split())
_BEFORE_STATEMENTS = frozenset("; begin then else loop >> .".split())
# In PL/pgSQL, each is followed by variables that receive values.
_RECEIVERS = frozenset("into call for foreach diagnostics".split())
_REFILLING = frozenset("using default attach detach inherit serial bigserial identity".split())
_TAKE_A_RELATION = frozenset(
    "nextval setval currval to_regclass table_to_xml pg_relation_size pg_table_size "
    "pg_total_relation_size pg_indexes_size pg_get_serial_sequence".split()
)


@dataclass
class Code:
    """Every name is without its schema."""

    unqualified: set[str] = field(default_factory=set)  # the relations named with no schema
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    inserted: set[str] = field(default_factory=set)
    filled: set[tuple[str, str]] = field(default_factory=set)  # by INSERT; the column may be "*"
    # For each ON CONFLICT: its table, and the names in its target.
    arbiters: set[tuple[str, frozenset[str]]] = field(default_factory=set)
    altered: set[str] = field(default_factory=set)
    refilled: set[str] = field(default_factory=set)  # altered so that rows or values are new
    created: set[str] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)  # columns, by SET or as fields of NEW
    computed: set[str] = field(default_factory=set)  # fields of NEW that it sets
    passed_on: set[str] = field(default_factory=set)  # and those that it reads
    schemas: set[str] = field(default_factory=set)  # whatever stands before a dot
    called: set[str] = field(default_factory=set)
    settings: set[str] = field(default_factory=set)  # that it may change, by their whole names
    lasting_settings: set[str] = field(default_factory=set)  # of those, not only locally
    # Those that it draws from, as its text names them. None is one whose name is computed.
    sequences: set[str | None] = field(default_factory=set)
    dynamic: bool = False  # it runs SQL that is not in its text
    replaces_row: bool = False  # as a trigger, it may give another row than NEW or OLD

    @classmethod
    def of(cls, parts: Iterable[Code]) -> Code:
        whole = cls()
        for part in parts:
            whole.add(part)
        return whole

    def add(self, other: Code) -> None:
        for name in (one.name for one in fields(self)):
            setattr(self, name, getattr(self, name) | getattr(other, name))


def read_code(text: str | None, *, trigger: bool = False) -> Code:
    """None stands for code in another language. The result is shared, so do not change it."""
    if text is None:
        return Code(dynamic=True)
    return (_kept if len(text) <= _MAX_KEPT_CHARS else _read)(text, trigger)


def _read(text: str, trigger: bool) -> Code:
    try:
        raw = [token.text.decode() for token in tokens(text)]
    except PlanError:
        return Code(dynamic=True)
    code, words = Code(), _Words(raw)
    _note_relations(code, words)
    code.assigned.update(_set_columns(words))
    for setting, lasts in _changed_settings(words):
        code.settings.add(setting)
        code.lasting_settings.update([setting] * lasts)
    if not _REFILLING.isdisjoint(words.keys) and {"add", "type", "partition"} & {*words.keys}:
        code.refilled |= code.altered
    if trigger:
        _note_new_row(code, words)
    for at, word in enumerate(words.keys):
        is_a_name = words[at - 1] == "." or not _is_syntax(word)
        calls = words[at + 1] == "(" and is_a_name and words[at - 1] not in ("as", "into")
        if (calls or word == "current_schema") and (name := words.name(at)):
            code.called.add(name)
        if word == "nextval" and calls:
            code.sequences.add(_sequence_name(words, at + 2))
        if words[at + 1] == "." and (name := words.name(at)):
            code.schemas.add(name)
        code.dynamic |= word == "execute" and words[at + 1] not in ("function", "procedure", "on")
    for at in range(len(raw)):
        if (string := words.string(at)) is None:
            continue
        if words[0] == "do" or code.dynamic or words[at - 2] in ("query_to_xml", "ts_stat"):
            code.add(_read(string, False))
        names_one = words[at - 2] in _TAKE_A_RELATION or words[at + 2] == "regclass"
        if names_one or (code.dynamic and string.isidentifier()):
            code.unqualified.add(string[1:-1] if string.startswith('"') else string.lower())
    code.dynamic |= words[0] == "do" and "language" in words.keys and "plpgsql" not in text.lower()
    return code


def _sequence_name(words: _Words, at: int) -> str | None:
    while words[at] == "(":
        at += 1
    return words.string(at) if words[at + 1] in (")", "::") else None


def _is_syntax(word: str) -> bool:
    return word.isascii() and word.isidentifier() and identifier(word) != word


_kept = lru_cache(maxsize=512)(_read)


class _Words:
    """Tokens by position: in lower case unless quoted, and empty past either end."""

    def __init__(self, raw: list[str]) -> None:
        self.keys = [text if text[-1] in "\"'$" else text.lower() for text in raw]
        self.learns_from_writes = not {"returning", "found", "diagnostics"}.isdisjoint(self.keys)

    def __getitem__(self, at: int) -> str:
        return self.keys[at] if 0 <= at < len(self.keys) else ""

    def name(self, at: int) -> str | None:
        word = self[at]
        if word.startswith('"'):
            word = word[1:-1].replace('""', '"')
        elif not word.replace("$", "_").isidentifier() or word.startswith("$"):
            return None
        return word.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")

    def string(self, at: int) -> str | None:
        word = self[at]
        if word.endswith("'"):
            return word[word.index("'") + 1 : -1].replace("''", "'")
        if word.startswith("$") and word.endswith("$"):
            tag = word.index("$", 1) + 1
            return word[tag:-tag]
        return None


def _note_relations(code: Code, words: _Words) -> None:
    lists: list[int | None] = [None]  # for each open bracket, the word that began a list of names
    verb = ""
    for at, word in enumerate(words.keys):
        if word == "(":
            lists.append(lists[-1] if words[at - 1] in ("from", "join", "(") else None)
        elif word == ")" and len(lists) > 1:
            lists.pop()
        elif word == ";":
            lists, verb = [None], ""
        elif word in _AFTER_LISTS:
            lists[-1] = None
        elif word in _BEFORE_LISTS:
            lists[-1] = at
        if word in ("create", "alter", "drop", "comment"):
            verb = verb or word
        if word == "," and (began := lists[-1]) is not None:
            _note_relation(code, words, began, at + 1, verb)
        elif word in _BEFORE_NAMES or (word, verb) == ("column", "comment"):
            _note_relation(code, words, at, at + 1, verb)
        elif word == "schema" and words[at - 1] in ("create", "drop"):
            name = next((words.name(n) for n in count(at + 1) if words[n] not in _FILLERS), None)
            (code.created if verb == "create" else code.dropped).add(name or "")
        elif (words[at - 1], word) == ("rename", "to"):
            code.created.add(words.name(at + 1) or "")
            code.dropped.add(words.name(at - 2) or "")


def _note_relation(code: Code, words: _Words, lead: int, at: int, verb: str) -> None:
    """The name that starts near `at`, whose part is told by the word at `lead`."""
    before, word = words[lead - 1], words[lead]
    while words[at] in _FILLERS or (words[at] == "(" and word in ("from", "join", "inherits")):
        at += 1
    first = at
    while words[at + 1] == "." and not (word == "column" and words[at + 3] != "."):
        at += 2
    name = words.name(at)
    if name is None or words[at] in ("select", "set", "on", "table"):
        return
    if word == "update" and before in _BEFORE_NO_UPDATE:
        return
    if word == "into" and before not in ("insert", "merge"):
        return
    defines = word in ("table", "view", "sequence", "index") and before not in (
        "as",
        "(",
        "for",
        "on",
    )
    if defines and verb == "create":
        code.created.add(name)
        return
    if first == at:
        code.unqualified.add(name)
    if defines and verb in ("alter", "drop"):
        (code.altered if verb == "alter" else code.dropped).add(name)
    elif word in ("into", "copy"):
        code.inserted.add(name)
        code.filled.update((name, column) for column in _listed_columns(words, at + 1))
        code.arbiters.update((name, target) for target in _conflict_target(words, at))
        code.written.add(name)
    elif word in ("update", "truncate") or before in ("delete", "truncate"):
        code.written.add(name)
        code.read.update([name] * words.learns_from_writes)
    elif word in ("from", "join", "using", "table"):
        code.read.add(name)


def _conflict_target(words: _Words, at: int) -> Iterator[frozenset[str]]:
    """Of the INSERT that goes on from `at`, if it has ON CONFLICT."""
    while words[at] not in (";", "", "insert"):
        if (words[at], words[at + 1]) == ("on", "conflict"):
            end = next(n for n in count(at) if words[n] in ("do", ""))
            yield frozenset(filter(None, map(words.name, range(at + 2, end))))
        at += 1


def _listed_columns(words: _Words, at: int) -> Iterator[str]:
    """Of an INSERT whose table's name ends before `at`."""
    at += 2 * (words[at] == "as")
    if words[at] != "(" or words[at + 1] in ("select", "values", "with", "table", "("):
        yield from ["*"] * (words[at] != "default")
        return
    while words[at := at + 1] not in (")", ""):
        yield from filter(None, [words.name(at)])


def _set_columns(words: _Words) -> Iterator[str]:
    """The names to the left of each `=` in the lists that SET begins."""
    depth, began, left = 0, list[int](), False
    for at, word in enumerate(words.keys):
        depth += (word in ("(", "[")) - (word in (")", "]"))
        if word == "set":
            began, left = [*began, depth], True
        elif word == ";":
            began, left = [], False
        elif began and (depth < began[-1] or (depth == began[-1] and word == "returning")):
            began, left = began[:-1], False
        elif began and depth == began[-1] and word in (",", "="):
            left = word == ","
        elif left and (name := words.name(at)):
            yield name


def _changed_settings(words: _Words) -> Iterator[tuple[str, bool]]:
    """Each with whether the change surely outlasts its transaction."""
    for at, word in enumerate(words.keys):
        if word == "set_config" and words[at + 1] == "(":
            name = words.string(at + 2) if words[at + 3] in (",", "::") else None
            is_local = _last_argument(words, at + 1).strip("'")
            yield name.lower() if name else ANY_SETTING, is_local in ("false", "f", "off", "0")
        elif word in ("set", "reset") and (not at or words[at - 1] in _BEFORE_STATEMENTS):
            first = last = at + 1 + (words[at + 1] in ("local", "session"))
            while words[last + 1] == ".":
                last += 2
            name = ".".join(words.name(n) or "" for n in range(first, last + 1, 2))
            yield "timezone" if name == "time" else name.lower(), words[at + 1] != "local"


def _last_argument(words: _Words, bracket: int) -> str:
    """Its first word, of the call whose arguments begin at `bracket`."""
    depth, last = 0, bracket
    for at in range(bracket, len(words.keys)):
        depth += (words[at] in ("(", "[")) - (words[at] in (")", "]"))
        if not depth:
            break
        last = at if depth == 1 and words[at] == "," else last
    return words[last + 1]


def _note_new_row(code: Code, words: _Words) -> None:
    receiving = False
    for at, word in enumerate(words.keys):
        if word == ";":
            receiving = False
        elif word in _RECEIVERS and words[at - 1] not in ("insert", "merge"):
            receiving = True
        elif word == "return":
            code.replaces_row |= not _gives_its_row(words, at + 1)
        elif words.name(at) in ("new", "old"):
            end = at + 2 if words[at + 1] == "." else at
            starts = words[at - 1] in _BEFORE_STATEMENTS
            if receiving or starts or words[end + 1] == ":=":
                code.replaces_row |= end == at
                code.assigned.add(words.name(end) or "")
                code.computed.add(words.name(end) or "")
            elif end > at and words.name(at) == "new":
                code.passed_on.add(words.name(end) or "")


def _gives_its_row(words: _Words, at: int) -> bool:
    while words[at] in ("new", "old", "null", "coalesce", "(", ",", ")"):
        at += 1
    return words[at] == ";"
