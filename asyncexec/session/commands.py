"""Reads the statements that are about the session itself, and so are not planned."""

from __future__ import annotations

from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from asyncexec.errors import Option, Phrase, PlanError, UnsupportedError
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.sql import quote
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import Tree, unwrap

# Text that starts so is no command, and is left for the planner to parse, or to find in its cache.
_QUERY_PREFIXES = frozenset({"SELE", "INSE", "UPDA", "DELE", "WITH", "VALU", "TABL", "EXPL"})
_MAX_COMMAND_CHARS = 10_000
# Each item of these is a name, which SET quotes.
_LISTS_OF_NAMES = frozenset(
    "search_path temp_tablespaces local_preload_libraries session_preload_libraries".split()
)
_SPELLINGS = {name.lower(): name for name in ("DateStyle", "IntervalStyle", "TimeZone")}
_SHOW_ALL = """SELECT name, pg_catalog.current_setting(name) AS setting, short_desc AS description
FROM pg_catalog.pg_show_all_settings()"""


class CommandKind(Enum):
    """What a command does, as it is spelled."""

    BEGIN = "BEGIN"
    COMMIT = "COMMIT"
    ROLLBACK = "ROLLBACK"
    SAVEPOINT = "SAVEPOINT"
    RELEASE = "RELEASE"
    ROLLBACK_TO = "ROLLBACK TO"
    TWO_PHASE = "PREPARE TRANSACTION"
    SET = "SET"
    RESET = "RESET"
    RESET_ALL = "RESET ALL"
    SET_CONSTRAINTS = "SET CONSTRAINTS"

    @property
    def tag(self) -> str:
        """As PostgreSQL reports it."""
        return self.value.removesuffix(" TO").removesuffix(" ALL")

    @property
    def delimits(self) -> bool:
        """Whether it begins or ends a transaction."""
        return self.name in ("BEGIN", "COMMIT", "ROLLBACK", "TWO_PHASE")


class Command(NamedTuple):
    """A statement that the session obeys. A transaction's modes are among its `settings`."""

    kind: CommandKind
    settings: Settings = ()  # None resets one
    local: bool = False  # they last only to the transaction's end
    savepoint: str = ""
    chain: bool = False
    constraints: tuple[tuple[str, ...], ...] = ()  # none stands for all
    deferred: bool = False
    unsupported: str | None = None  # a clause that cannot be obeyed
    is_start: bool = False  # it is a BEGIN that is written START TRANSACTION

    @property
    def tag(self) -> str:
        return "START TRANSACTION" if self.is_start else self.kind.tag

    @property
    def spelling(self) -> str:
        """As PostgreSQL's errors name it."""
        is_short = self.kind in (CommandKind.RELEASE, CommandKind.ROLLBACK_TO)
        return self.kind.value + " SAVEPOINT" * is_short

    def refusal(self) -> UnsupportedError:
        """For one that a session cannot obey, or that its client does not pass on."""
        hint: str | Phrase
        if self.unsupported:
            hint = f"Leave out {self.unsupported}."
        elif self.kind.tag in ("SET", "RESET"):
            hint = Phrase(
                "Give a setting as ", Option.SETTINGS, ", or set it in ", Option.TRANSACTION, "."
            )
        else:
            hint = Phrase("Use ", Option.TRANSACTION, ".")
        message = f"{self.kind.value} cannot be run here"
        return UnsupportedError(message, sqlstate="0A000", hint=hint)


class Show(NamedTuple):
    """SHOW, which a query answers."""

    name: str

    @property
    def title(self) -> str:
        """Of its column."""
        return _SPELLINGS.get(self.name, self.name)

    def query(self, value: str | None = None) -> str:
        """The `value` is one that only the session knows."""
        if self.name == "all":
            return _SHOW_ALL
        asked = f"pg_catalog.current_setting({quote.literal(self.name)})"
        shown = asked if value is None else f"{quote.literal(value)}::text"
        return f"SELECT {shown} AS {quote.identifier(self.title)}"


_KINDS = {
    "BEGIN": CommandKind.BEGIN,
    "START": CommandKind.BEGIN,
    "COMMIT": CommandKind.COMMIT,
    "ROLLBACK": CommandKind.ROLLBACK,
    "SAVEPOINT": CommandKind.SAVEPOINT,
    "RELEASE": CommandKind.RELEASE,
    "ROLLBACK_TO": CommandKind.ROLLBACK_TO,
}


def read_command(sql: str) -> Command | Show | None:
    """None for a query, and for anything that is not one well-formed statement."""
    start = sql[:_MAX_COMMAND_CHARS].lstrip()[:4].upper()
    if len(sql) > _MAX_COMMAND_CHARS:
        return _parse_command(sql) if start.rstrip() == "SET" else None
    return None if start in _QUERY_PREFIXES else _kept_command(sql)


def _parse_command(sql: str) -> Command | Show | None:
    try:
        statements = parse(sql)
    except PlanError:
        return None  # running it reports the mistake, and fails the transaction
    match [unwrap(statement) for statement in statements]:
        case [("TransactionStmt", fields)]:
            return Command(
                _KINDS.get(fields["kind"].removeprefix("TRANS_STMT_"), CommandKind.TWO_PHASE),
                _modes(fields.get("options", [])),
                savepoint=fields.get("savepoint_name", ""),
                chain=fields.get("chain", False),
                is_start=fields["kind"] == "TRANS_STMT_START",
            )
        case [("VariableSetStmt", fields)]:
            return _set_command(fields)
        case [("VariableShowStmt", fields)]:
            return Show(fields["name"].lower())
        case [("ConstraintsSetStmt", fields)]:
            names = (node["RangeVar"] for node in fields.get("constraints", ()))
            paths = ((*filter(None, [name.get("schemaname")]), name["relname"]) for name in names)
            deferred = fields.get("deferred", False)
            return Command(CommandKind.SET_CONSTRAINTS, constraints=(*paths,), deferred=deferred)
    return None


_kept_command = lru_cache(maxsize=1024)(_parse_command)


def _set_command(fields: Tree) -> Command:
    name, args = fields.get("name", "").lower(), fields.get("args", [])
    command = Command(CommandKind.SET, local=fields.get("is_local", False))
    match fields["kind"].removeprefix("VAR_"), name:
        case "RESET_ALL", _:
            return Command(CommandKind.RESET_ALL)
        case "RESET", _:
            return Command(CommandKind.RESET, ((name, None),))
        case "SET_DEFAULT", _:
            return command._replace(settings=((name, None),))
        case "SET_VALUE", _:
            items = [_value(arg, is_a_name=name in _LISTS_OF_NAMES) for arg in args]
            if len(items) > 1 and name not in (*_LISTS_OF_NAMES, "datestyle", "asyncexec.shards"):
                return command._replace(unsupported="all but one value")
            return command._replace(settings=((name, ", ".join(items)),))
        case "SET_MULTI", "transaction":
            return command._replace(settings=_modes(args))
        case "SET_MULTI", "session characteristics":
            return command._replace(settings=_modes(args, "default_"))
    return command._replace(unsupported="SNAPSHOT" if args else "FROM CURRENT")


def _modes(options: list[Tree], prefix: str = "") -> Settings:
    pairs = ((one["defname"], _value(one["arg"])) for one in (o["DefElem"] for o in options))
    return tuple((prefix + name, value) for name, value in pairs)


def _value(arg: Tree, *, is_a_name: bool = False) -> str:
    if cast := arg.get("TypeCast"):  # SET TIME ZONE INTERVAL '1' HOUR
        text = _value(cast["arg"])
        bare_hours = cast["typeName"].get("typmods") and text.lstrip("+-").isdigit()
        return f"INTERVAL {quote.literal(f'{text} hours' if bare_hours else text)}"
    kind, fields = unwrap(arg["A_Const"])
    text = str(fields.get(kind, "" if kind == "sval" else 0))
    return quote.identifier(text) if is_a_name and kind == "sval" else text
