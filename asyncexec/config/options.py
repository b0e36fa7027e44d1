"""The options of `connect`, checked."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from asyncexec.config.checks import (
    byte_count,
    flag,
    is_storable,
    names,
    read_dsn,
    seconds,
    whole_number,
)
from asyncexec.config.discovery import ShardSearch, read_searches
from asyncexec.config.files import read_files
from asyncexec.config.placement.placements import Placement
from asyncexec.config.placement.reading import read_placements
from asyncexec.errors import ConfigurationError, Phrase, ValueKind, suggest, under_key
from asyncexec.postgres.connect.dsn import Dsn
from asyncexec.postgres.pool.endpoint import Limits
from asyncexec.postgres.pool.pools import Pools
from asyncexec.runtime.budget import default_total
from asyncexec.runtime.tasks import Tasks
from asyncexec.storage.sources import FileSource

Isolation = bool | Literal["joins"]

MAX_FETCH_SIZE = 2**31 - 1
MAX_PREFETCH = 1024
# The executor depends on these, or sets them itself.
_RESERVED_SETTINGS = frozenset(
    {"client_encoding", "transaction_isolation", "transaction_read_only", "transaction_deferrable"}
)


@dataclass(frozen=True)
class Options:
    """Every option of `connect`, with its default."""

    pool_size: int = 10
    fetch_size: int | None = None
    prefetch: int = 16
    memory_limit: int = 1 << 30
    total_memory_limit: int = field(default_factory=default_total)
    timeout: float | None = None
    connect_timeout: float = 5.0
    idle_timeout: float = 60.0
    host_connections: int | None = None
    hedge: bool | float = False
    settings: tuple[tuple[str, str], ...] = ()
    writable: bool = False
    atomic: bool = True
    consistent: bool = True
    replicated: frozenset[str] = frozenset()
    placements: tuple[Placement, ...] = ()
    discover: tuple[ShardSearch, ...] = ()
    refresh_interval: float = 60.0
    isolated: Isolation | None = None
    evaluator: str | Dsn | Literal[False] | None = None
    trusted_functions: frozenset[str] = frozenset()
    files: Mapping[str, FileSource] = field(default_factory=dict)

    @property
    def runs_per_tenant(self) -> bool:
        """Whether each tenant runs a query's joins and subqueries by itself."""
        return self.isolated is True

    def new_pools(self, tasks: Tasks) -> Pools:
        return Pools(
            Limits(self.pool_size, self.connect_timeout, self.idle_timeout, self.host_connections),
            tasks,
        )

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> "Options":
        read = {}
        for name, value in given.items():
            with under_key(name):
                if name not in _CHECKS:
                    raise ConfigurationError(f'unknown option "{name}"{suggest(name, _CHECKS)}')
                # None asks for the default, so that callers can pass on their optional arguments.
                if value is not None:
                    read[name] = _CHECKS[name](name, value)
        # A limit that was given outranks the other's default.
        if total := read.get("total_memory_limit"):
            read["memory_limit"] = min(read.get("memory_limit", cls.memory_limit), total)
        elif limit := read.get("memory_limit"):
            read["total_memory_limit"] = max(limit, default_total())
        return cls(**read)


def _settings(name: str, value: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping):
        raise ConfigurationError(
            f"{name} must map names to values, not be a {type(value).__name__}"
        )
    for key, setting in value.items():
        with under_key(key):
            _check_setting(key, setting)
    return tuple((k, str(v).lower() if isinstance(v, bool) else str(v)) for k, v in value.items())


def _check_setting(key: object, setting: object) -> None:
    if not isinstance(key, str) or not isinstance(setting, str | int | float):
        raise ConfigurationError(f"the setting {key!r} must be text, a number or a bool")
    if not is_storable(f"{key}{setting}"):
        raise ConfigurationError(f"the setting {key!r} has a NUL or is not valid Unicode")
    if key.lower() in _RESERVED_SETTINGS:
        raise ConfigurationError(f'the setting "{key}" is managed by the executor')


def _isolation(name: str, value: object) -> object:
    if not isinstance(value, bool) and value != "joins":
        message = Phrase(f"{name} must be ", ValueKind.BOOLEAN, f', or "joins", not {value!r}')
        raise ConfigurationError(message)
    return value


def _evaluator(name: str, value: object) -> object:
    if value is not False and not isinstance(value, str):
        raise ConfigurationError(f"{name} must be a shard's name, a DSN or False")
    return read_dsn(value, "the evaluator") if value and re.search(r"://|\$\{|=", value) else value


_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "pool_size": whole_number(1),
    "fetch_size": whole_number(1, MAX_FETCH_SIZE),
    "prefetch": whole_number(0, MAX_PREFETCH),
    "memory_limit": byte_count,
    "total_memory_limit": byte_count,
    "timeout": seconds,
    "connect_timeout": seconds,
    "idle_timeout": seconds,
    "host_connections": whole_number(1),
    "hedge": lambda name, value: value if isinstance(value, bool) else seconds(name, value),
    "settings": _settings,
    "writable": flag,
    "atomic": flag,
    "consistent": flag,
    "replicated": lambda name, value: frozenset(names(name, value)),
    "placements": lambda name, value: read_placements(value),
    "discover": lambda name, value: read_searches(value),
    "refresh_interval": seconds,
    "isolated": _isolation,
    "evaluator": _evaluator,
    "files": lambda name, value: read_files(value),
    "trusted_functions": lambda name, value: frozenset(names(name, value)),
}
