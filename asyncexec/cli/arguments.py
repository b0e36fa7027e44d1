"""The commands and their options. It imports nothing slow, so that --help answers at once."""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NoReturn

from asyncexec.cli.exits import Exit

FORMATS = ("table", "csv", "json", "jsonl", "parquet", "arrow")
TERMINAL_ROWS = 1000
MAX_WORKERS = 256

STARTS_AS_A_DSN = re.compile(r"\s*([\w.-]+=)?(postgres[\w+]*://|host=)")

_EPILOG = """\
example:
  asyncexec query --shard eu=postgresql://eu/shop --shard us=postgresql://us/shop \\
      "SELECT status, count(*) FROM orders GROUP BY 1"

exit codes: 0 success, 1 failure, 2 wrong usage or configuration, 3 a partial answer"""
_WHERE_SHARDS_COME_FROM = (
    "Without --config, --shard or a pattern: the file named by ASYNCEXEC_CONFIG, "
    "the list in ASYNCEXEC_SHARDS, or ./asyncexec.toml."
)
_ISOLATED_JOINS = "--isolated=joins"


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """So that a word is refused by the command that it follows, which knows its own options."""
        words: list[str] = []
        for word in sys.argv[1:] if args is None else args:
            if (*words[-1:], word) == ("--isolated", "joins"):
                words[-1] = _ISOLATED_JOINS
            else:
                words.append(word)
        namespace, extras = super().parse_known_args(words, namespace)
        if extras:
            self.error(self._fault(extras, getattr(namespace, "sql", None)))
        return namespace, extras

    def _fault(self, extras: Sequence[str], sql: str | None) -> str:
        """Repeats only an option's name, since any value may be a password."""
        for word in extras:
            if option := re.match(r"--[A-Za-z][\w-]*|-[A-Za-z]", word):
                close = get_close_matches(option[0], self._option_string_actions, 1, 0.7)
                return f"unknown option {option[0]}" + "".join(
                    f"; did you mean {c}?" for c in close
                )
        if any(map(STARTS_AS_A_DSN.match, [*extras, sql or ""])):
            return "too many arguments; put --shard before each DSN"
        return "too many arguments" + "; put the statement between quotes" * (sql is not None)

    def error(self, message: str) -> NoReturn:
        # argparse repeats a value that it refuses, and that may be a DSN.
        message = re.sub(
            r"(?is)(://|password\s*=).*?(?=.( \(choose from| is not a )|$)", r"\1...", message
        )
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
        self.exit(Exit.USAGE, f"error: {shown}\nSee `{self.prog} --help`.\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print("asyncexec", version("asyncexec"))
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="asyncexec",
        description="Query many PostgreSQL databases as one.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")

    def command(name: str, purpose: str, usage: str = "") -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            usage=f"asyncexec {name} [options] {usage}",
            prog=f"asyncexec {name}",
            allow_abbrev=False,
        )

    query = command("query", "run a statement and print or save its rows", "[SQL]")
    _add_statement(query)
    _add_output(query)

    shell = command("shell", "run statements interactively")
    _add_running(shell)
    _add_max_rows(shell)

    _add_serving(command("serve", "let any PostgreSQL client use the shards as one database"))

    explain = command("explain", "show a statement's plan, and where its time goes", "[SQL]")
    explain.add_argument("--analyze", action="store_true", help="run it, and draw its timeline")
    explain.add_argument(
        "--format",
        choices=("text", "json", "trace"),
        type=str.lower,
        help="trace is for ui.perfetto.dev, and needs --analyze",
    )
    explain.add_argument("-o", "--output", metavar="PATH", help="write to this file")
    _add_force(explain)
    _add_statement(explain)

    check = command("check", "look for shards that are down, differ or hold the wrong rows")
    check.add_argument("--quick", action="store_true", help="skip the checks that read tables")
    check.add_argument("--write", action="store_true", help="also check that writes can commit")
    check.add_argument("--format", choices=("text", "json"), type=str.lower, default="text")
    _add_timeout(check)

    init = command("init", "write a commented configuration for the shards given")
    init.add_argument(
        "-o", "--output", metavar="PATH", default="asyncexec.toml", help="or - to print it"
    )
    _add_force(init)

    index = command("index", "write an index of a Parquet table's column", "TABLE COLUMN")
    index.add_argument("table", metavar="TABLE", help="a name given to --file, or under [files]")
    index.add_argument("column", metavar="COLUMN")

    command("recover", "finish the commits that a crash has left prepared")
    setup = command("setup", "interleave sequences, and create the executor's own tables")
    setup.add_argument("--dry-run", action="store_true", help="only print the SQL")

    for needs_shards in commands.choices.values():
        _add_shards(needs_shards)

    demo = command("demo", "query four throwaway shards behind slow links, in turn and at once")
    demo.add_argument("--svg", metavar="PATH", help="also save the timelines as a picture")
    _add_force(demo)
    demo.add_argument("--psql", action="store_true", help="serve the shards, and open psql on them")
    return parser


def _add_shards(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("shards", _WHERE_SHARDS_COME_FROM)

    def repeated(*flags: str, metavar: str, help: str) -> None:
        group.add_argument(*flags, action="append", default=[], metavar=metavar, help=help)

    group.add_argument("-c", "--config", metavar="PATH", help="a TOML file of shards and options")
    repeated("-s", "--shard", metavar="[NAME=]DSN", help="a shard; repeat it for each")
    repeated("--schemas", metavar="PATTERN", help="each schema that matches is a shard")
    repeated("--databases", metavar="PATTERN", help="each database that matches is a shard")
    repeated("--dsn", metavar="DSN", help="where to look for those schemas or databases")
    repeated("--exclude", metavar="PATTERN", help="schemas or databases to leave out")
    repeated("--file", metavar="NAME=PATH", help="a Parquet, Arrow or CSV file as a table")
    repeated("--replicated", metavar="TABLE", help="a table with the same rows on every shard")
    repeated("--set", metavar="NAME=VALUE", help="a server setting, such as TimeZone=UTC")
    # An optional value would swallow the statement after a bare --isolated.
    group.add_argument(
        _ISOLATED_JOINS,
        dest="isolated",
        action="store_const",
        const="joins",
        help="the shards are tenants: answer as if their ids did not collide",
    )
    group.add_argument(
        "--isolated",
        action=argparse.BooleanOptionalAction,
        help="whether joins and whole subqueries run within each shard",
    )
    group.add_argument("--memory-limit", metavar="SIZE", help="for one query, such as 256MB")
    group.add_argument("--total-memory-limit", metavar="SIZE", help="for all queries together")
    group.add_argument(
        "--connect-timeout", type=_seconds, metavar="SECONDS", help="for each host (default: 5)"
    )


def _add_statement(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "sql", nargs="?", metavar="SQL", help="the statement, or a .sql file; else standard input"
    )
    source.add_argument("-f", "--from-file", metavar="PATH", help="read the statement from a file")
    parser.add_argument(
        "-p",
        "--param",
        action="append",
        default=[],
        metavar="VALUE",
        help="the next of $1, $2, ..., as text that PostgreSQL reads as the type it needs",
    )
    parser.add_argument(
        "--null-param", dest="param", action="append_const", const=None, help="the next is NULL"
    )
    _add_running(parser)


def _add_serving(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server", "Users and limits go under [server] in the file.")
    group.add_argument("--listen", metavar="HOST:PORT", help="(default: 127.0.0.1:6543)")
    group.add_argument("--tls-certificate", metavar="PATH", help="in PEM")
    group.add_argument("--tls-key", metavar="PATH", help="unless it is in the certificate's file")
    group.add_argument(
        "--workers", type=_workers, default=1, metavar="N", help="processes that share the port"
    )
    _add_executing(parser)


def _add_running(parser: argparse.ArgumentParser) -> None:
    def switch(*flags: str, help: str) -> None:
        parser.add_argument(*flags, action="store_true", help=help)

    switch("--each", help="run it as it is on every shard, with _shard as the first column")
    switch("--partial", help="leave out the shards that fail, and exit with 3")
    switch("--no-progress", help="do not show each shard's progress")
    _add_executing(parser)


def _add_executing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", action="append", default=[], metavar="NAMES", help="use just these shards: eu,us"
    )
    _add_timeout(parser)
    parser.add_argument("--write", action="store_true", help="allow statements that write")
    parser.add_argument(
        "--no-atomic",
        dest="atomic",
        action="store_const",
        const=False,
        help="commit each database by itself, with no two-phase commit",
    )
    parser.add_argument(
        "--no-consistent",
        dest="consistent",
        action="store_const",
        const=False,
        help="allow a read to see only a part of a commit that spans databases",
    )


def _add_timeout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=_seconds, metavar="SECONDS", help="for each statement")


def _add_output(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument(
        "--format",
        choices=FORMATS,
        type=str.lower,
        help="by default, what the file's name says; a table on a terminal; or else csv",
    )
    group.add_argument("-o", "--output", metavar="PATH", help="a file, put in place once complete")
    _add_force(group)
    group.add_argument("--no-header", action="store_true", help="csv: no line of column names")
    group.add_argument(
        "--escape-formulas",
        action=argparse.BooleanOptionalAction,
        help="csv: put ' before a cell that a spreadsheet would run (the default), or write "
        "exactly what COPY does",
    )
    group.add_argument(
        "--numeric",
        metavar="float|P,S",
        help="parquet, arrow: the type for a numeric with no scale (default: text)",
    )
    group.add_argument("-x", "--expanded", action="store_true", help="table: a line for each cell")
    _add_max_rows(group)


def _add_force(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--force", action="store_true", help="replace a file that exists")


def _add_max_rows(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--max-rows",
        type=_count,
        metavar="N",
        help=f"table: the most rows to show, or 0 for all (default: {TERMINAL_ROWS} on a terminal)",
    )


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text.removesuffix("s"))) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above zero")


def _workers(text: str) -> int:
    if not 1 <= (count := _count(text)) <= MAX_WORKERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {MAX_WORKERS}")
    return count


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)
