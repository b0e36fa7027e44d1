"""Everything that asyncexec raises.

Error
├── ConfigurationError      a bad shard or option (also a ValueError)
├── PlanError               a plan, statement or argument that makes no sense (also a ValueError)
├── UnsupportedError        PostgreSQL's answer cannot be guaranteed, so none is given
├── DataError               a value that cannot be computed or represented here
├── ShardError              a shard refused a statement
│   └── ShardUnavailable    a shard could not be reached, or the connection broke
├── SerializationFailure    others' transactions were in the way; running it again may work
├── UnknownOutcome          a write may or may not be committed; it is never repeated
├── QueryTimeout            the time ran out (also a TimeoutError)
├── ResourceError           a stated limit was passed, or the disk is full
└── ClosedError             the executor or the stream is closed

An error is data: a class, a code, a summary, advice, and the options that help. Code decides by
those, and never by reading a message. Wherever Python, the command line and a TOML file would use
different words, the text holds a `Term`, and each front end renders it in its own spelling.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from enum import Enum
from typing import Any, ClassVar, Self

_MAX_SHOWN_SQL_CHARS = 2000
_MAX_LISTED_NAMES = 12
#: An ErrorResponse's fields that an error keeps as they came, with asyncpg's names for them.
SERVER_FIELDS = {
    "S": "severity",
    "V": "severity_en",
    "p": "internal_position",
    "q": "internal_query",
    "W": "context",
    "s": "schema_name",
    "t": "table_name",
    "c": "column_name",
    "d": "data_type_name",
    "n": "constraint_name",
    "F": "server_source_filename",
    "L": "server_source_line",
    "R": "server_source_function",
}


class Term(Enum):
    """Something that each front end spells in its own way. The value is Python's spelling."""


class Option(Term):
    """An option or a method that advice can point to."""

    WRITABLE = "writable=True"
    ISOLATED = "isolated=True"
    ISOLATED_JOINS = 'isolated="joins"'
    NOT_ISOLATED = "isolated=False"
    NOT_ATOMIC = "atomic=False"
    PARTIAL = "partial=True"
    SETTINGS = "connect(settings={name: value})"
    MEMORY_LIMIT = "memory_limit"
    TOTAL_MEMORY_LIMIT = "total_memory_limit"
    ONLY = "only()"
    EACH = "each()"
    EACH_NOT_ATOMIC = "each(…, atomic=False)"
    COPY = "executor.copy()"
    STREAM = "`executor.stream`"
    TRANSACTION = "`async with executor.transaction()`"
    RECOVER = "executor.recover() or `python -m asyncexec recover`"
    SETUP = "executor.setup()"
    NOT_CONSISTENT = "consistent=False"
    FOREIGN_SCAN = "a ForeignScan"


class ValueKind(Term):
    """What a value in the configuration should have been."""

    BOOLEAN = "True or False"
    MAPPING = "a dict"
    PASSWORD = "valid text or a function"
    SHARDS = "a list of DSNs, a dict from name to DSN, or the path of a TOML file"


# A front end's words for the terms in which it differs from Python; None for what it lacks.
Spelling = Mapping[Term, str | None]


class Phrase:
    """Text with terms in it, such as `Phrase("Connect with ", Option.WRITABLE, ".")`.

    A front end that lacks a term leaves out the innermost phrase that has it.
    """

    def __init__(self, *parts: "str | Term | Phrase") -> None:
        self.parts = parts

    def terms(self) -> Iterator[Term]:
        for part in self.parts:
            if isinstance(part, Phrase):
                yield from part.terms()
            elif isinstance(part, Term):
                yield part

    def render(self, spelling: Spelling) -> str:
        words = []
        for part in self.parts:
            if isinstance(part, Phrase):
                words.append(part.render(spelling))
            elif not isinstance(part, Term):
                words.append(part)
            elif (word := spelling.get(part, part.value)) is not None:
                words.append(word)
            else:
                return ""
        return "".join(words)

    def __str__(self) -> str:
        return self.render({})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Phrase) and self.parts == other.parts

    def __hash__(self) -> int:
        return hash(self.parts)


class Error(Exception):
    """The base of every error.

    `sqlstate` is set when PostgreSQL raised the error or would have. `shard` and `sql` are set
    when it came from a shard. `message` and `hint` are `summary` and `advice` in Python's words.
    `fields` are those of `SERVER_FIELDS`, by name.
    """

    default_code: ClassVar[str] = "XX000"

    query: str | None = None  # the caller's statement, wherever the error arose
    shard_sql: str | None = None  # what the shard was sent for it
    severity: str = "ERROR"
    severity_en: str = "ERROR"
    internal_position: str | None = None
    internal_query: str | None = None
    context: str | None = None
    schema_name: str | None = None
    table_name: str | None = None
    column_name: str | None = None
    data_type_name: str | None = None
    constraint_name: str | None = None
    server_source_filename: str | None = None
    server_source_line: str | None = None
    server_source_function: str | None = None

    def __init__(
        self,
        message: str | Phrase,
        *,
        sqlstate: str | None = None,
        shard: str | None = None,
        sql: str | None = None,
        detail: str | None = None,
        hint: str | Phrase | None = None,
        position: int | None = None,
        **fields: str | None,
    ) -> None:
        super().__init__(str(message))
        self.summary = Phrase(message)
        self.advice = Phrase(hint) if hint else None
        self.sqlstate = sqlstate
        self.shard = shard
        self.sql = sql
        self.detail = detail
        self.position = position  # in characters of `sql`, from 1
        for name, value in fields.items():
            if name not in SERVER_FIELDS.values():
                raise TypeError(f"an error has no field {name!r}")
            setattr(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (type(self), self.args), self.__dict__

    def response_fields(self) -> dict[str, str]:
        """As an ErrorResponse has them, by their letters."""
        own = {"C": self.code, "M": self.message, "D": self.detail, "H": self.hint}
        fields = {letter: getattr(self, name) for letter, name in SERVER_FIELDS.items()}
        fields |= own | {"P": self.position}
        return {letter: str(value) for letter, value in fields.items() if value is not None}

    def as_dict(self) -> dict[str, str]:
        """The fields that it has, as asyncpg's method of this name gives them."""
        names = (*SERVER_FIELDS.values(), "sqlstate", "message", "detail", "hint", "position")
        return {name: str(value) for name in names if (value := getattr(self, name)) is not None}

    @property
    def code(self) -> str:
        """A SQLSTATE for every error: `sqlstate`, or else the general one of its class."""
        return self.sqlstate or self.default_code

    @property
    def message(self) -> str:
        return str(self.summary)

    @property
    def hint(self) -> str | None:
        return str(self.advice) if self.advice else None

    @hint.setter
    def hint(self, advice: str | Phrase | None) -> None:
        self.advice = Phrase(advice) if advice else None

    @property
    def options(self) -> tuple[Option, ...]:
        """The options that help, in the order in which the advice gives them."""
        terms = self.advice.terms() if self.advice else ()
        return tuple(dict.fromkeys(term for term in terms if isinstance(term, Option)))

    def about(self, subject: str) -> Self:
        """The same error, whose summary now starts with what it concerns."""
        self.summary = Phrase(subject, ": ", self.summary)
        self.args = (self.message,)
        return self

    def __str__(self) -> str:
        source = "" if self.shard is None else f'shard "{self.shard}": '
        code = f" (SQLSTATE {self.sqlstate})" if self.sqlstate else ""
        lines = [source + self.message + code]
        if self.detail:
            lines.append(f"DETAIL: {self.detail}")
        if self.hint:
            lines.append(f"HINT: {self.hint}")
        if self.sql is not None:
            lines.extend(_show_sql(self.sql, self.position))
        return "\n".join(lines)


class ConfigurationError(Error, ValueError):
    """A shard or an option is not valid."""

    default_code = "F0000"
    #: The way to the value at fault, such as `("shards", "eu", "dsn")`. See `under_key`.
    keys: tuple[str | int, ...] = ()

    def under(self, *keys: str | int) -> Self:
        """The same error, whose value lies under these keys."""
        self.keys = (*keys, *self.keys)
        return self


class PlanError(Error, ValueError):
    """A plan, a statement or an argument makes no sense."""

    default_code = "42000"


class UnsupportedError(Error):
    """PostgreSQL's answer cannot be guaranteed, so none is given."""

    default_code = "0A000"


class DataError(Error):
    """A value cannot be computed or represented here."""

    default_code = "22000"


class ShardError(Error):
    """A shard refused a statement."""


class ShardUnavailable(ShardError):
    """A shard could not be reached, or its connection broke."""

    default_code = "08000"


class Deadlock(ShardError):
    """Transactions wait for each other in several databases, and this one has given way."""

    def __init__(self, shard: str) -> None:
        super().__init__(
            "deadlock detected",
            sqlstate="40P01",
            shard=shard,
            detail="It waited here for a transaction that waits for it in another database.",
            hint="Run the transaction again.",
        )


class QueryTimeout(Error, TimeoutError):
    """The query's time ran out."""

    default_code = "57014"


class ShardTimeout(ShardUnavailable, QueryTimeout):
    """In `failures`: a partial answer could not wait for the shard."""

    @classmethod
    def of(cls, shard: str, timeout: float) -> "ShardTimeout":
        return cls(
            f"no answer in time for the timeout of {timeout:g} s", sqlstate="57014", shard=shard
        )


class LockTimeout(ShardError, QueryTimeout):
    """A statement waited for a lock for longer than `lock_timeout`."""


class SerializationFailure(Error):
    """Other transactions kept this one from a right answer. Running it again may work."""

    default_code = "40001"


class TornRead(SerializationFailure):
    """Two databases have shown different parts of a commit. The executor reads them again."""

    is_final = False

    @classmethod
    def between(cls, first: str, second: str) -> Self:
        return cls(
            f"a commit that spans {first} and {second} was seen in only one of them",
            sqlstate="40001",
            hint=Phrase("Run it again. ", Option.NOT_CONSISTENT, " allows such an answer."),
        )

    def in_a_transaction(self) -> Self:
        self.is_final, self.hint = True, "Run the transaction again."
        return self

    def for_good(self, seconds: float) -> Self:
        self.is_final, self.detail = True, f"It was still so after {seconds:g} s."
        self.hint = Phrase(
            "If its writer has died, ",
            Option.RECOVER,
            " finishes it. ",
            Phrase(Option.NOT_CONSISTENT, " allows such an answer."),
        )
        return self


class UnknownOutcome(Error):
    """A write may or may not have been committed, or was committed and has no result to give."""

    default_code = "08007"

    @classmethod
    def of(cls, shard: str, cause: BaseException | None) -> "UnknownOutcome":
        return cls(
            "the commit got no answer, so the write may or may not be committed",
            sqlstate="08007",
            shard=shard,
            detail=cause.message if isinstance(cause, Error) else None,
            hint="Do not repeat it without checking.",
        )

    @classmethod
    def unreplicated(cls, shard: str) -> "UnknownOutcome":
        return cls(
            "the write is committed on the primary, but is not replicated to its synchronous "
            "standby, so a failover may undo it",
            sqlstate="08007",
            shard=shard,
            hint="Do not repeat it without checking.",
        )


class ResourceError(Error):
    """A stated limit was passed, or temporary storage failed."""

    default_code = "53000"


class ClosedError(Error):
    """The executor or the stream is closed."""

    default_code = "08003"


class StaleCatalog(PlanError):
    """A plan no longer fits the shards. The executor plans again, so users seldom see it."""

    def __init__(self, message: str = "a table changed while the query was starting") -> None:
        super().__init__(message, sqlstate="0A000")


@contextmanager
def under_key(*keys: str | int) -> Iterator[None]:
    """For reading one part of the configuration: its errors learn where they lie."""
    try:
        yield
    except ConfigurationError as error:
        error.under(*keys)
        raise


def read_only(what: str) -> PlanError:
    """For something that would write. `what` says so."""
    return PlanError(
        f"{what}, and the executor is read-only",
        sqlstate="25006",
        hint=Phrase("Connect with ", Option.WRITABLE, "."),
    )


def for_the_log(error: Error) -> str:
    """A server's message may quote a value, unless it is about the connection."""
    if isinstance(error, ShardUnavailable | QueryTimeout):
        return error.message
    return f"{type(error).__name__} (SQLSTATE {error.sqlstate})"


def listed(names: Sequence[str], most: int = 20) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, or else the choices."""
    choices = list(known)
    by_folded = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(str(name).lower(), by_folded, n=1):
        return f'; did you mean "{by_folded[close[0]]}"?'
    if not choices:
        return ""
    more = ", …" if len(choices) > _MAX_LISTED_NAMES else ""
    return f"; the choices are {', '.join(choices[:_MAX_LISTED_NAMES])}{more}"


def _restored(error_class: type[Error], args: tuple[object, ...]) -> Error:
    """Without `__init__`, whose parameters differ from class to class."""
    error = error_class.__new__(error_class)
    error.args = args
    return error


def _show_sql(sql: str, position: int | None) -> list[str]:
    offset = None if position is None else min(position - 1, len(sql))
    start = 0
    if offset is not None and len(sql) > _MAX_SHOWN_SQL_CHARS:
        start = max(0, offset - _MAX_SHOWN_SQL_CHARS // 2)
    end = start + _MAX_SHOWN_SQL_CHARS
    label = "SQL: …" if start else "SQL: "
    shown = label + sql[start:end] + ("…" if end < len(sql) else "")
    lines = shown.split("\n")
    if offset is not None:
        before = (label + sql[start:offset]).split("\n")
        lines.insert(len(before), " " * len(before[-1].expandtabs()) + "^")
    return lines
