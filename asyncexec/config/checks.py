"""Checks of single values in the configuration."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from asyncexec.errors import ConfigurationError, Phrase, ValueKind, suggest, under_key
from asyncexec.postgres.connect.dsn import Dsn, Password
from asyncexec.runtime.deadline import MAX_SECONDS

T = TypeVar("T")

# Less is surely a number that was meant to have a unit.
_MIN_BYTES = 1024
_SIZE = re.compile(
    r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])i?b|b)?\s*", re.IGNORECASE | re.ASCII
)
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_DSN_SIGNS = re.compile(
    r"://|:.*@|password\s*=|(^|\s)(host|hostaddr|dbname|user|service)\s*=", re.I
)


def seconds(name: str, value: object) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not 0 < value <= MAX_SECONDS
    ):
        raise ConfigurationError(f"{name} must be above zero and at most {MAX_SECONDS} seconds")
    return float(value)


def whole_number(least: int, most: float = math.inf) -> Callable[[str, object], int]:
    def check(name: str, value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ConfigurationError(f"{name} must be a whole number {bounds}, not {value!r}")
        return value

    return check


def byte_count(name: str, value: object) -> int:
    """As in PostgreSQL, a kB is 1024 bytes."""
    count = value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        count = int(Decimal(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))
    if not isinstance(count, int) or count < _MIN_BYTES:
        raise ConfigurationError(
            f'{name} must be a whole number of bytes or a size such as "256MB", '
            f"and at least {_MIN_BYTES} bytes, not {value!r}"
        )
    return count


def is_storable(text: str) -> bool:
    return "\0" not in text and text.encode(errors="replace").decode() == text


def looks_like_dsn(text: str) -> bool:
    """Even a malformed one, which no message may repeat."""
    return bool(_DSN_SIGNS.search(text))


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigurationError(Phrase(f"{name} must be ", ValueKind.BOOLEAN, f", not {value!r}"))
    return value


def names(name: str, value: object) -> tuple[str, ...]:
    listed = isinstance(value, Collection) and not isinstance(value, str | Mapping)
    items = tuple(value) if isinstance(value, Collection) else ()
    if not listed or not all(isinstance(item, str) and is_storable(item) for item in items):
        raise ConfigurationError(f"{name} must be a list of names")
    return items


def keyed(
    owner: str, value: object, required: Sequence[str], optional: Sequence[str]
) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        given = type(value).__name__
        raise ConfigurationError(Phrase(f"{owner} must be ", ValueKind.MAPPING, f", not {given}"))
    known = [*required, *optional]
    for key in value:
        if key not in known:
            if looks_like_dsn(str(key)):  # which must not get into the error's keys either
                raise ConfigurationError(f'{owner} has a DSN as a key; write {{"dsn": …}}')
            message = f'{owner} has an unknown key "{key}"{suggest(key, known)}'
            raise ConfigurationError(message).under(key)
    for key in required:
        if key not in value:
            raise ConfigurationError(f'{owner} has no "{key}"')
    return value


def read_each(items: Iterable[object], read: Callable[[object], T]) -> tuple[T, ...]:
    """An error learns the position of its item."""
    found = []
    for position, item in enumerate(items):
        with under_key(position):
            found.append(read(item))
    return tuple(found)


def shards_by_name(value: object) -> object:
    """Those of a list are named s0, s1 and so on."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return {f"s{number}": shard for number, shard in enumerate(value)}
    return value


def read_password(value: object, owner: str) -> Password | None:
    if isinstance(value, str) and is_storable(value):
        # Only the whole value can name a variable, since a password may hold any characters.
        return (
            expand_variables(value, f"the password of {owner}")
            if _VARIABLE.fullmatch(value)
            else value
        )
    if value is None or callable(value):
        return value
    raise ConfigurationError(Phrase(f"the password of {owner} must be ", ValueKind.PASSWORD))


def read_servers(
    fields: Mapping[str, Any], owner: str, password: Password | None
) -> tuple[Dsn, tuple[Dsn, ...]]:
    """The "dsn" and "replicas" of a dict, under its "password" or else the one given."""
    with under_key("password"):
        if (own := read_password(fields.get("password"), owner)) is not None:
            password = own
    with under_key("dsn"):
        dsn = read_dsn(fields["dsn"], owner)
    with under_key("replicas"):
        listed = fields.get("replicas")
        if listed is not None and not isinstance(listed, list | tuple):
            raise ConfigurationError(f"the replicas of {owner} must be a list of DSNs")
        replicas = [read_dsn(text, f"a replica of {owner}") for text in listed or ()]
    return dsn.with_password(password), tuple(each.with_password(password) for each in replicas)


def read_dsn(text: object, owner: str) -> Dsn:
    return Dsn.parse(
        expand_variables(text, f"the DSN of {owner}") if isinstance(text, str) else text, owner
    )


def expand_variables(text: str, what: str) -> str:
    def look_up(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ConfigurationError(
                f"{what} uses the environment variable {match[1]}, which is not set"
            )
        return os.environ[match[1]]

    return _VARIABLE.sub(look_up, text)
