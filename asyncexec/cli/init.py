"""`asyncexec init`: writes a commented configuration for the shards that it is given."""

import json
import os
import re
import shlex
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from asyncexec.cli.destination import Destination
from asyncexec.cli.exits import Exit, say
from asyncexec.cli.inputs import refuse_own_input
from asyncexec.cli.inspection import Inspector, grouped, table_names
from asyncexec.cli.lineage import declared, followers, read_edges
from asyncexec.cli.proposal import Proposal, propose
from asyncexec.cli.sources import DEFAULT_FILE, Sources, find_sources, require_a_match
from asyncexec.config.toml_file import is_relative_path
from asyncexec.errors import Error, listed

_OWNER_ONLY = 0o600
_MAX_SAMPLED_SHARDS = 16
_PASSWORD = re.compile(r"://[^/@]*:(?!\$\{)[^/@]+@|\bpassword\s*=\s*+(?!['\"]?\$\{)")
# Each option that is worth knowing of at the start: an example, and what it is for.
_OPTIONS: dict[str, tuple[Any, str]] = {
    "replicated": (["countries"], "Tables with the same rows in every database, read only once."),
    "isolated": ("joins", "For shards that are tenants: answers as if their ids did not collide."),
    "timeout": (30, "Seconds for a query. Without it there is no limit."),
    "memory_limit": ("1GB", "For one query. Sorts, groups and joins spill to disk past it."),
    "pool_size": (10, "Connections to each database."),
    "password": ("${SHARD_PASSWORD}", "For every shard, from this environment variable."),
    "settings": ({"TimeZone": "UTC"}, "Server settings for every query."),
}
_PLACEMENT = """\
# A placement is your promise that rows with equal keys are on one shard, which keeps their joins
# there. With a method (modulo, hash, range or list), a condition on the key also skips shards.
# `asyncexec check` tests the promise."""
_EXAMPLE = Proposal({"customers": "id", "orders": "customer_id"}, "modulo")


class _Findings(NamedTuple):
    alike: list[str]  # the small tables that have the same rows on every shard that was read
    proposal: Proposal | None
    followers: dict[str, list[str]]  # with their parents


async def run(arguments: Namespace) -> int:
    path = arguments.output
    sources = find_sources(arguments, default_file=False)
    refuse_own_input(arguments, sources)
    with Destination(path, force=arguments.force, mode=_OWNER_ONLY) as destination:
        text = "".join(f"{line}\n" for line in _lines(sources, await _inspect(sources), path))
        destination.write(text.encode(errors="replace"))
    if path != "-":
        config = "" if path == DEFAULT_FILE else f" --config {shlex.quote(path)}"
        say(f"Wrote {path}. Next: `asyncexec check{config}`, or `asyncexec shell{config}`.")
        if any(_PASSWORD.search(line) for line in text.split("\n") if not line.startswith("#")):
            say("It holds a password, so only you may read it. Use ${VARIABLE} before sharing it.")
    return Exit.SUCCESS


async def _inspect(sources: Sources) -> _Findings:
    executor = sources.connect()
    try:
        try:
            await executor.refresh()
            require_a_match(executor)
        except Error as error:
            say(f"warning: discovery failed: {error.message}")
        inspector = Inspector(executor)
        sample = list(inspector.shards.values())[:_MAX_SAMPLED_SHARDS]
        layouts = await inspector.on_each(inspector.layout, sample)
        for cause, shards in grouped({n: e.message for n, e in inspector.failures.items()}):
            say(f"warning: {listed(shards)}: {cause}")
        alike = [name for name in table_names(layouts) if await inspector.are_copies(name, layouts)]
        edges, (placed, replicated) = (
            await read_edges(inspector, layouts),
            declared(inspector, layouts),
        )
        replicated.update(() if replicated else alike)
        proposal = None
        if not (placed or inspector.options.isolated or inspector.has_tenants):
            with suppress(Error):  # it is only advice
                proposal = await propose(inspector, layouts, edges, replicated)
        following = followers(edges, proposal.keys if proposal else placed, replicated)
        return _Findings(alike, proposal, following)
    finally:
        await executor.close()


def _lines(sources: Sources, found: _Findings, path: str) -> Iterator[str]:
    options, alike = dict(sources.options), found.alike
    searches, placements, files = (
        options.pop(k, None) for k in ("discover", "placements", "files")
    )
    yield "# Shards and options for asyncexec. In a DSN, ${NAME} is that environment variable."
    yield "# Options go here, above the first [table]."
    for name, (example, purpose) in _OPTIONS.items():
        yield f"\n# {purpose}"
        if name in options:
            yield f"{name} = {_value(options.pop(name))}"
            continue
        if name == "replicated" and alike:
            yield "# These had the same rows everywhere. Until listed, each copy counts."
            example = [_unquoted(table) for table in alike]
        yield f"# {name} = {_value(example)}"
    yield from (f"\n{_key(name)} = {_value(value)}" for name, value in options.items())
    yield '\n# Each shard is a DSN, or { dsn = "...", schema = "...", replicas = ["..."] }.'
    yield from _table("[shards]", sources.shards)
    for search in searches if isinstance(searches, list) else filter(None, [searches]):
        yield "\n# Each schema or database that matches is a shard of that name."
        yield from _table("[[discover]]", search)
    if files:
        yield "\n# Files as tables. A relative path starts at this file's folder."
        yield from _table("[files]", {name: _from(path, file) for name, file in files.items()})
    if found.followers:
        yield "\n# With the placement below, these tables follow their parents, and need no entry:"
        for child, parents in found.followers.items():
            first, *others = (_value(_unquoted(name)) for name in (child, *parents))
            yield f"#   {first} follows {' and '.join(others)}"
    for placement in placements or ():
        yield ""
        yield from _table("[[placements]]", placement)
    if not placements:
        yield f"\n{_PLACEMENT}"
        if found.proposal:
            yield "# This one fits the foreign keys, and the rows that were sampled."
        keys, method = found.proposal or _EXAMPLE
        entries: dict[str, object] = {"keys": {_unquoted(t): _unquoted(k) for t, k in keys.items()}}
        entries |= {"method": method} if method else {}
        yield from (f"# {line}" for line in _table("[[placements]]", entries))


def _unquoted(name: str) -> str:
    return re.sub(r'"((?:[^"]|"")*)"', lambda quoted: quoted[1].replace('""', '"'), name)


def _from(path: str, source: object) -> object:
    """A file's path, which is relative to the current folder, as the configuration needs it."""
    if isinstance(source, str) and is_relative_path(source):
        return os.path.relpath(source, os.path.dirname(os.path.abspath(path)))
    return source


def _table(header: str, entries: Mapping[str, object]) -> Iterator[str]:
    yield header
    yield from (f"{_key(name)} = {_value(value)}" for name, value in entries.items())


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _value(name)


def _value(value: object) -> str:
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{_key(k)} = {_value(v)}' for k, v in value.items())} }}"
    return str(value)
