"""Reads the arguments of `connect`, and the TOML file that they may name."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from asyncexec.config.checks import (
    is_storable,
    keyed,
    looks_like_dsn,
    read_password,
    read_servers,
    shards_by_name,
)
from asyncexec.config.options import Options
from asyncexec.config.toml_file import ConfigFile
from asyncexec.errors import ConfigurationError, Phrase, ValueKind, under_key
from asyncexec.postgres.connect.dsn import Dsn, Password

ShardsArgument = Sequence[str] | Mapping[str, str | Mapping[str, object]] | str | os.PathLike[str]


@dataclass(frozen=True)
class ShardSpec:
    """A shard as it is configured or discovered, before it has a pool."""

    name: str
    dsn: Dsn
    schema: str | None = None
    replicas: tuple[Dsn, ...] = ()


def read_config(
    shards: ShardsArgument | None, options: Mapping[str, object]
) -> tuple[list[ShardSpec], Options]:
    if not isinstance(shards, str | os.PathLike):
        return _read(shards, options)
    file = ConfigFile(os.fspath(shards))
    stored = {name: value for name, value in file.content.items() if name != "server"}
    return read_with_file(file, stored.pop("shards", None), {**stored, **options})


def read_with_file(
    file: ConfigFile | None, shards: object, options: Mapping[str, object]
) -> tuple[list[ShardSpec], Options]:
    """Some of `shards` and `options` come from `file`. An error in those names its line."""
    try:
        return _read(shards, options)
    except ConfigurationError as error:
        if file is None:
            raise
        raise file.with_line(error, {**options, "shards": shards_by_name(shards)}) from None


def _read(given: object, options: Mapping[str, object]) -> tuple[list[ShardSpec], Options]:
    with under_key("password"):
        password = read_password(options.get("password"), "connect")
    parsed = Options.parse({name: value for name, value in options.items() if name != "password"})
    searches = tuple(search.with_default_password(password) for search in parsed.discover)
    parsed = replace(parsed, discover=searches)
    if isinstance(parsed.evaluator, Dsn):
        parsed = replace(parsed, evaluator=parsed.evaluator.with_password(password))
    with under_key("shards"):
        return _read_shards(shards_by_name(given), password), parsed


def _read_shards(given: object, password: Password | None) -> list[ShardSpec]:
    if given is not None and not isinstance(given, Mapping):
        raise ConfigurationError(Phrase("shards must be ", ValueKind.SHARDS))
    specs = []
    for name, shard in (given or {}).items():
        if not isinstance(name, str) or not name or not is_storable(name) or looks_like_dsn(name):
            raise ConfigurationError(
                "each shard's name must be text that is not empty and not a DSN"
            )
        with under_key(name):
            specs.append(_read_shard(name, shard, password))
    return specs


def _read_shard(name: str, shard: object, password: Password | None) -> ShardSpec:
    owner = f'shard "{name}"'
    given = shard if isinstance(shard, Mapping) else {"dsn": shard}
    fields = keyed(owner, given, ["dsn"], ["schema", "replicas", "password"])
    schema = fields.get("schema")
    if schema is not None and (
        not isinstance(schema, str) or not schema or not is_storable(schema)
    ):
        message = f"the schema of {owner} must be text that is not empty"
        raise ConfigurationError(message).under("schema")
    dsn, replicas = read_servers(fields, owner, password)
    return ShardSpec(name, dsn, schema, replicas)
