"""Reads the arguments of `connect`, and the TOML file that they may name."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from asyncexec.catalog.checks import is_storable, keyed, read_dsn
from asyncexec.catalog.options import Options
from asyncexec.errors import ConfigurationError
from asyncexec.postgres.dsn import Dsn

ShardsArgument = Sequence[str] | Mapping[str, str | Mapping[str, object]] | str | os.PathLike[str]


@dataclass(frozen=True)
class ShardSpec:
    name: str
    dsn: Dsn
    schema: str | None = None
    replicas: tuple[Dsn, ...] = ()


def read_config(
    shards: ShardsArgument | None, options: Mapping[str, object]
) -> tuple[list[ShardSpec], Options]:
    given: object = shards
    if isinstance(shards, str | os.PathLike):
        stored = _read_file(os.fspath(shards))
        given = stored.pop("shards", None)
        options = {**stored, **options}
    parsed = Options.parse(options)
    if isinstance(given, Sequence) and not isinstance(given, str | bytes):
        given = {f"s{number}": shard for number, shard in enumerate(given)}
    if given is not None and not isinstance(given, Mapping):
        raise ConfigurationError(
            "shards must be a list of DSNs, a dict from name to DSN, or the path of a TOML file"
        )
    return [_read_shard(name, shard) for name, shard in (given or {}).items()], parsed


def _read_file(path: str) -> dict[str, object]:
    # Checked first, so that a DSN given by mistake is never repeated in a message.
    if "://" in path or "=" in Path(path).name or "password=" in path:
        raise ConfigurationError("a single DSN goes in a list: connect([dsn])")
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigurationError(f"could not read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"{path} is not saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f"{path} is not valid TOML: {error}") from None


def _read_shard(name: object, shard: object) -> ShardSpec:
    if not isinstance(name, str) or not name or not is_storable(name) or "://" in name:
        raise ConfigurationError("each shard's name must be text that is not empty and not a DSN")
    owner = f'shard "{name}"'
    fields = keyed(
        owner, shard if isinstance(shard, Mapping) else {"dsn": shard}, ["dsn"], ["schema"]
    )
    schema = fields.get("schema")
    if schema is not None and (
        not isinstance(schema, str) or not schema or not is_storable(schema)
    ):
        raise ConfigurationError(f"the schema of {owner} must be text that is not empty")
    return ShardSpec(name, read_dsn(fields["dsn"], owner), schema)
