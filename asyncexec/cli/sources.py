"""Finds the shards: on the command line, in the environment or in a file."""

import os
import re
import shlex
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncexec.cli.exits import UsageError
from asyncexec.config.arguments import read_with_file
from asyncexec.config.checks import looks_like_dsn
from asyncexec.config.toml_file import ConfigFile
from asyncexec.executor import Executor, connect
from asyncexec.postgres.connect import keywords
from asyncexec.topology.shard import UnknownShard, find_shard

DEFAULT_FILE = "asyncexec.toml"

_NAMED = re.compile(r"([\w.-]+)=(.*)", re.DOTALL)
_URI = re.compile(r"postgres[\w+]*://", re.IGNORECASE)
_PLAIN_OPTIONS = (
    "isolated",
    "memory_limit",
    "total_memory_limit",
    "connect_timeout",
    "timeout",
    "atomic",
    "consistent",
)


@dataclass
class Sources:
    """The arguments of `connect`, with any ${VARIABLE} still in them."""

    shards: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    file: ConfigFile | None = None

    def connect(self, *, writable: bool = False) -> Executor:
        """Only the command decides whether it may write, never a file."""
        read_with_file(self.file, self.shards, self.options)  # for its errors, which name a line
        return connect(self.shards, **{**self.options, "writable": writable})


def find_sources(arguments: Namespace, *, default_file: bool = True) -> Sources:
    path, listed = arguments.config, arguments.shard
    searches = arguments.schemas or arguments.databases
    if path is None and not listed and not (searches and arguments.dsn):
        path = os.environ.get("ASYNCEXEC_CONFIG") or None
        listed = [] if path else _listed_in_environment()
        if not (path or listed or searches) and default_file and os.path.exists(DEFAULT_FILE):
            path = DEFAULT_FILE
    if path is not None and looks_like_dsn(path):
        raise UsageError("a DSN goes after --shard, not in a file's name")
    sources = Sources() if path is None else _from_file(ConfigFile(os.path.expanduser(path)))
    given = [_split_name(text) for text in listed]
    if searches:
        servers = arguments.dsn
        if not servers:
            servers = [dsn for name, dsn in given if name is None]
            given = [(name, dsn) for name, dsn in given if name is not None]
        _add_searches(sources, arguments, servers)
    elif arguments.dsn or arguments.exclude:
        raise UsageError(
            "--dsn and --exclude go with --schemas or --databases",
            hint="Give a single database as --shard DSN.",
        )
    _add_shards(sources, given)
    _add_options(sources, arguments)
    if not (sources.shards or sources.options.get("discover") or sources.options.get("files")):
        read_with_file(sources.file, None, sources.options)  # [shards] may be misspelt
        raise UsageError(
            f"{path} names no shards" if path else "no shards are given",
            hint="Give --shard [NAME=]DSN for each, or --dsn DSN with --databases or --schemas. "
            f"With those, `asyncexec init` writes {DEFAULT_FILE}.",
        )
    return sources


def require_a_match(executor: Executor) -> None:
    """A search that finds nothing is most likely misspelt."""
    shards = executor.session.state.shards
    if not shards.searches or executor.shards or shards.blind_searches:
        return
    searches = shards.options.discover
    wanted = (
        f"no {'schema' if search.for_schemas else 'database'} matches "
        f"{' or '.join(search.patterns)} at {search.dsn.label}"
        for search in searches
    )
    hint = None
    if any("%" in pattern for search in searches for pattern in search.patterns):
        hint = "A pattern has * and ?, as in a shell, and not the % of LIKE."
    elif all(search.for_schemas for search in searches):
        hint = "Schemas are looked for in the DSN's own database. For databases, give --databases."
    raise UsageError("; ".join(wanted), hint=hint)


def restrict(executor: Executor, only: Sequence[str]) -> Executor:
    """Each of `only` is a shard's name, or several with commas between them."""
    require_a_match(executor)
    known, shards = dict.fromkeys(executor.shards), executor.session.state.shards
    names = [n.strip() for text in only for n in ([text] if text in known else text.split(","))]
    try:
        # While a search is failing, the query will tell whether a name exists.
        for name in () if shards.blind_searches else names:
            find_shard(known, name)
    except UnknownShard as error:
        raise UsageError(error.message) from None
    return executor.only(*names) if names else executor


def _listed_in_environment() -> list[str]:
    text = os.environ.get("ASYNCEXEC_SHARDS", "")
    try:
        words = shlex.split(text)
    except ValueError:
        raise UsageError("ASYNCEXEC_SHARDS has a quote that is not closed") from None
    if len(words) > 1 and all(_is_keyword(word.partition("=")[0], word) for word in words):
        return [text]  # one DSN of key=value pairs
    # A comma may also part them, though a URI has commas between its hosts.
    between = re.compile(rf",(?=([\w.-]+=)?{_URI.pattern}|$)", re.IGNORECASE)
    return [part for word in words for part in between.split(word)[::2] if part]


def _is_keyword(name: str, text: str) -> bool:
    return name in keywords.KNOWN and not _URI.match(text, len(name) + 1)


def _split_name(text: str) -> tuple[str | None, str]:
    named = _NAMED.fullmatch(text)
    return (named[1], named[2]) if named and not _is_keyword(named[1], text) else (None, text)


def _from_file(file: ConfigFile) -> Sources:
    options = dict(file.content)
    shards = options.pop("shards", {})
    options.pop("server", None)
    if not isinstance(shards, dict):
        read_with_file(file, shards, {})
    return Sources(dict(shards), options, file)


def _add_shards(sources: Sources, given: Sequence[tuple[str | None, str]]) -> None:
    """One with the name of a shard in the file takes its place."""
    seen = set()
    for name, dsn in given:
        if name in seen:
            raise UsageError(f'two shards are named "{name}"')
        name = name or f"s{len(sources.shards)}"
        if name in seen:
            raise UsageError(f'a shard with no name would be "{name}", which is taken')
        seen.add(name)
        sources.shards[name] = dsn


def _add_searches(sources: Sources, arguments: Namespace, servers: Sequence[str]) -> None:
    if not servers:
        raise UsageError(
            "--schemas and --databases need --dsn, which says where to look",
            hint="--dsn postgresql:// leaves it all to the PG* variables.",
        )
    excluded = {"exclude": arguments.exclude} if arguments.exclude else {}
    searches = [
        {"dsn": dsn, kind: patterns, **excluded}
        for dsn in servers
        for kind in ("schemas", "databases")
        if (patterns := getattr(arguments, kind))
    ]
    stored = sources.options.get("discover", [])
    sources.options["discover"] = [*(stored if isinstance(stored, list) else [stored]), *searches]


def _add_options(sources: Sources, arguments: Namespace) -> None:
    options = sources.options
    for name in _PLAIN_OPTIONS:
        if (value := getattr(arguments, name, None)) is not None:
            options[name] = value
    for name, added in (
        ("files", _pairs("--file", "NAME=PATH", arguments.file)),
        ("settings", _pairs("--set", "NAME=VALUE", arguments.set)),
    ):
        # A value of the wrong type is left for `connect` to refuse.
        if added and isinstance(stored := options.get(name, {}), dict):
            options[name] = {**stored, **added}
    if arguments.replicated and isinstance(stored := options.get("replicated", []), list):
        options["replicated"] = [*stored, *arguments.replicated]


def _pairs(flag: str, form: str, texts: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals):
            hint = "A statement's file goes after --from-file." if text.endswith(".sql") else None
            raise UsageError(f"{flag} takes {form}", hint=hint)
        if name in pairs and flag == "--file":
            raise UsageError(
                f'two files are named "{name}"', hint="A glob makes one table of both."
            )
        pairs[name] = value
    return pairs
