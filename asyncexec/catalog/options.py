"""The options of `connect`, checked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from asyncexec.errors import ConfigurationError, suggest

MAX_FETCH_SIZE = 2**31 - 1
MAX_PREFETCH = 1024
# The executor depends on these, or sets them itself.
_RESERVED_SETTINGS = frozenset(
    {"client_encoding", "transaction_isolation", "transaction_read_only", "transaction_deferrable"}
)


@dataclass(frozen=True)
class Options:
    pool_size: int = 10
    fetch_size: int | None = None
    prefetch: int = 16
    timeout: float | None = None
    connect_timeout: float = 5.0
    settings: tuple[tuple[str, str], ...] = ()
    writable: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> "Options":
        for name in given:
            if name not in _CHECKS:
                raise ConfigurationError(f'unknown option "{name}"{suggest(name, _CHECKS)}')
        # None asks for the default, so that callers can pass their own optional arguments on.
        return cls(**{k: _CHECKS[k](k, value) for k, value in given.items() if value is not None})


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigurationError(f"{name} must be a number of seconds above zero, not {value!r}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigurationError(f"{name} must be True or False, not {value!r}")
    return value


def _whole_number(least: int, most: float = math.inf) -> Callable[[str, object], int]:
    def check(name: str, value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ConfigurationError(f"{name} must be a whole number {bounds}, not {value!r}")
        return value

    return check


def _settings(name: str, value: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping):
        raise ConfigurationError(
            f"{name} must map names to values, not be a {type(value).__name__}"
        )
    for key, setting in value.items():
        if not isinstance(key, str) or not isinstance(setting, str | int | float):
            raise ConfigurationError(f"the setting {key!r} must be text, a number or a bool")
        if key.lower() in _RESERVED_SETTINGS:
            raise ConfigurationError(f'the setting "{key}" is managed by the executor')
    return tuple((k, str(v).lower() if isinstance(v, bool) else str(v)) for k, v in value.items())


_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "pool_size": _whole_number(1),
    "fetch_size": _whole_number(1, MAX_FETCH_SIZE),
    "prefetch": _whole_number(0, MAX_PREFETCH),
    "timeout": seconds,
    "connect_timeout": seconds,
    "settings": _settings,
    "writable": flag,
}
