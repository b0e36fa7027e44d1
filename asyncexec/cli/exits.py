"""How a command ends: its exit code, and its error in a few lines."""

import enum
import re
import sys
from collections.abc import Mapping

from asyncexec.config.reserved_names import title_of
from asyncexec.errors import (
    ConfigurationError,
    Error,
    Option,
    QueryTimeout,
    ShardUnavailable,
    Spelling,
    listed,
)

_SQL_WIDTH = 100
_MAX_LINE_CHARS = 1000
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PASSWORDS = re.compile(
    r"(://[^/:\s]*:)\S+(?=@)|(\bpassword\s*=\s*)(?:'(?:[^'\\]|\\.)*'|[^\s&\"]+)", re.IGNORECASE
)
FLAGS: Spelling = {
    Option.WRITABLE: "--write",
    Option.ISOLATED: "--isolated",
    Option.ISOLATED_JOINS: "--isolated=joins",
    Option.NOT_ISOLATED: "--no-isolated",
    Option.NOT_ATOMIC: "--no-atomic",
    Option.PARTIAL: "--partial",
    Option.SETTINGS: "--set NAME=VALUE",
    Option.MEMORY_LIMIT: "--memory-limit",
    Option.TOTAL_MEMORY_LIMIT: "--total-memory-limit",
    Option.ONLY: "--only",
    Option.EACH: "--each",
    Option.EACH_NOT_ATOMIC: "--each --no-atomic",
    Option.COPY: "an INSERT from a table given as --file NAME=PATH",
    Option.STREAM: None,
    Option.TRANSACTION: "BEGIN and COMMIT in `asyncexec shell`",
    Option.RECOVER: "`asyncexec recover`",
    Option.SETUP: "`asyncexec setup`",
    Option.NOT_CONSISTENT: "--no-consistent",
    Option.FOREIGN_SCAN: None,
}


class Exit(enum.IntEnum):
    SUCCESS = 0
    FAILURE = 1
    USAGE = 2
    PARTIAL = 3
    # As a shell reports a process that the signal ended.
    HUNG_UP = 129
    INTERRUPTED = 130
    PIPE_CLOSED = 141
    TERMINATED = 143


class UsageError(ConfigurationError):
    """The command line asks for something that makes no sense."""


def harmless(text: str) -> str:
    """On one line, with anything that a terminal would obey written as an escape."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shard_title(name: str, companions: Mapping[str, int]) -> str:
    return harmless(name) + (f" +{companions[name]}" if name in companions else "")


def say(*lines: str) -> None:
    """On standard error."""
    for line in lines:
        cut = line if len(line) <= _MAX_LINE_CHARS else line[:_MAX_LINE_CHARS] + "..."
        print(harmless(cut), file=sys.stderr, flush=True)


def report(error: Error) -> Exit:
    source = "" if error.shard is None else f"{title_of(error.shard)}: "
    code = f" (SQLSTATE {error.sqlstate})" if error.sqlstate else ""
    message = error.summary.render(FLAGS)
    if not error.sqlstate:  # it is not about the SQL, and may quote a DSN that was put astray
        message = _without_passwords(message)
    say(f"error: {source}{message}{code}")
    is_about_the_sql = not isinstance(error, ShardUnavailable | QueryTimeout)
    if error.sql and is_about_the_sql:
        say(*_excerpt(error.sql, error.position))
    if error.detail:
        say(*f"detail: {error.detail}".splitlines())
    if advice := _advice(error):
        say(*f"hint: {advice}".splitlines())
    return Exit.USAGE if isinstance(error, ConfigurationError) else Exit.FAILURE


def report_left_out(failures: Mapping[str, Error]) -> Exit:
    by_cause: dict[tuple[str, str], list[str]] = {}
    for shard, error in failures.items():
        by_cause.setdefault((error.summary.render(FLAGS), _advice(error)), []).append(shard)
    for (cause, hint), shards in by_cause.items():
        say(f"warning: the answer is partial, without {listed(shards)}: {cause}")
        if hint:  # which may be that a write is committed all the same
            say(f"hint: {hint}")
    return Exit.PARTIAL if failures else Exit.SUCCESS


def _without_passwords(text: str) -> str:
    return _PASSWORDS.sub(r"\1\2...", text)


def _advice(error: Error) -> str:
    return error.advice.render(FLAGS) if error.advice else ""


def _excerpt(sql: str, position: int | None) -> list[str]:
    if position is None:
        flat = " ".join(sql.split())
        return [f"  SQL: {flat[:_SQL_WIDTH]}{'...' * (len(flat) > _SQL_WIDTH)}"]
    sql = sql.replace("\t", " ").replace("\r", " ").rstrip()
    *earlier, before = sql[: position - 1].split("\n")
    after = sql[position - 1 :].partition("\n")[0]
    half = _SQL_WIDTH // 2
    label = f"  LINE {len(earlier) + 1}: {'...' * (len(before) > half)}{harmless(before[-half:])}"
    return [f"{label}{after[:half]}{'...' * (len(after) > half)}", " " * len(label) + "^"]
