"""Reads the option `placements`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from asyncexec.config.checks import keyed, names, read_each
from asyncexec.config.placement.encodings import CODECS
from asyncexec.config.placement.placements import Placement
from asyncexec.errors import ConfigurationError, suggest, under_key

# Each method, and the key that describes it.
_METHODS = {"modulo": "shards", "hash": "shards", "range": "bounds", "list": "values"}


def read_placements(value: object) -> tuple[Placement, ...]:
    if not isinstance(value, list | tuple):
        raise ConfigurationError("placements must be a list")
    placements = read_each(value, _read_placement)
    tables = [table for placement in placements for table in placement.keys]
    if repeated := next((table for table in tables if tables.count(table) > 1), None):
        raise ConfigurationError(f'the table "{repeated}" is in two placements')
    return placements


def _read_placement(value: object) -> Placement:
    optional = ["method", "shards", "bounds", "values", "encoding", "follows", "unique"]
    fields = dict(keyed("a placement", value, ["keys"], optional))
    with under_key("follows"):
        follows = _read_follows(fields.pop("follows", {}))
    with under_key("unique"):
        unique = _read_unique(fields.pop("unique", ()))
    return replace(_read_keys_and_method(fields), follows=follows, unique=unique)


def _read_unique(value: object) -> frozenset[str]:
    promises = names("a placement's unique", value)
    for promise in promises:
        if not all(promise.rpartition(".")):
            raise ConfigurationError(
                f'a placement\'s unique has "{promise}", which is not of the form "table.column"'
            )
    return frozenset(promises)


def _read_follows(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ConfigurationError("a placement's follows must map each table to its parent")
    names("a placement's follows", [*value, *value.values()])
    return dict(value)


def _read_keys_and_method(fields: Mapping[str, Any]) -> Placement:
    with under_key("keys"):
        keys = _read_keys(fields["keys"])
    method = fields.get("method")
    if not (method is None or callable(method) or (isinstance(method, str) and method in _METHODS)):
        message = f'unknown placement method "{method}"{suggest(method, _METHODS)}'
        raise ConfigurationError(message).under("method")
    described_by = _METHODS[method] if isinstance(method, str) else "shards" if method else None
    for key in fields.keys() - {"keys", "method", described_by, method == "hash" and "encoding"}:
        message = f'a placement with the method {method!r} takes no "{key}"'
        raise ConfigurationError(message).under(key)
    if described_by in ("bounds", "values"):
        with under_key(described_by):
            return Placement(keys, method, (), _read_by_shard(method, fields.get(described_by)))
    with under_key("shards"):
        shards = names("a placement's shards", fields.get("shards", ()))
    encoding = fields.get("encoding")
    if encoding is not None and not (isinstance(encoding, str) and encoding in CODECS):
        message = f'unknown encoding "{encoding}"{suggest(encoding, CODECS)}'
        raise ConfigurationError(message).under("encoding")
    return Placement(keys, method, shards, encoding=encoding)


def _read_keys(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping) or not value:
        raise ConfigurationError("a placement's keys must map each table to its key column")
    names("a placement's keys", [*value, *value.values()])
    return dict(value)


def _read_by_shard(method: Any, value: object) -> dict[str, Sequence[object]]:
    if not isinstance(value, Mapping) or not all(
        isinstance(items, list | tuple | set | range) and (method == "list" or len(items) == 2)
        for items in value.values()
    ):
        form = "[from, to]" if method == "range" else "[value, …]"
        raise ConfigurationError(
            f'a {method} placement needs "{_METHODS[method]}": {{shard: {form}}}'
        )
    return {shard: tuple(items) for shard, items in value.items()}
