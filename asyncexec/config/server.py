"""The options of `serve`, checked. In a TOML file they are the table `[server]`."""

import base64
import binascii
import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncexec.config import checks
from asyncexec.errors import ConfigurationError, suggest, under_key
from asyncexec.postgres.codec.parameters import MAX_MESSAGE_BYTES
from asyncexec.postgres.connect.dsn import Password

_VERIFIER = re.compile(r"SCRAM-SHA-256\$(\d{1,9}):([^$]+)\$([^:]+):(.+)")


class Verifier(NamedTuple):
    """What a server keeps of a password, as in `pg_authid`."""

    salt: bytes
    stored_key: bytes
    server_key: bytes
    iterations: int


@dataclass(frozen=True)
class User:
    """Someone who may log in, and as whom the shards then see them."""

    password: str | Verifier = field(repr=False)
    shard_user: str
    shard_password: Password | None = field(repr=False)
    files: frozenset[str] = frozenset()
    writable: bool = True  # if the server is


@dataclass(frozen=True)
class ServerOptions:
    """Every option of `serve`, with its default."""

    host: str = "127.0.0.1"
    port: int = 6543
    users: Mapping[str, User] = field(default_factory=dict)
    tls_certificate: str | None = None
    tls_key: str | None = None
    max_clients: int = 5000
    max_message_size: int = 256 << 20
    max_prepared_statements: int = 10_000
    login_timeout: float = 10.0
    stall_timeout: float = 300.0
    drain_timeout: float = 25.0
    slow_statement: float = 1.0

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> "ServerOptions":
        read = {}
        for name, value in given.items():
            with under_key(name):
                if name not in _CHECKS:
                    hint = suggest(name, _CHECKS)
                    raise ConfigurationError(f'the server has no option "{name}"{hint}')
                if value is not None:
                    read[name] = _CHECKS[name](name, value)
        options = cls(**read)
        options._check_together()
        return options

    @property
    def is_on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def _check_together(self) -> None:
        if self.tls_key and not self.tls_certificate:
            raise ConfigurationError("tls_key needs a tls_certificate").under("tls_key")
        lacking = [name for name in ("users", "tls_certificate") if not getattr(self, name)]
        if lacking and not self.is_on_loopback:
            raise ConfigurationError(
                f"to listen on {self.host}, the server needs {' and '.join(lacking)}",
                hint="Any address but the loopback needs TLS and configured users.",
            ).under("host")


def _text(name: str, value: object) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value or not checks.is_storable(value):
        raise ConfigurationError(f"{name} must be text that is not empty")
    return value


def _expanded(name: str, value: object) -> str:
    return _text(name, checks.expand_variables(_text(name, value), name))


def _path(name: str, value: object) -> str:
    return os.path.expanduser(_expanded(name, value))


def _message_size(name: str, value: object) -> int:
    if (size := checks.byte_count(name, value)) > MAX_MESSAGE_BYTES:
        raise ConfigurationError(f"{name} must be less than 1GB")
    return size


def _users(option: str, value: object) -> dict[str, User]:
    if not isinstance(value, Mapping):
        raise ConfigurationError(f"{option} must map each user's name to its password and more")
    users = {}
    for name, given in value.items():
        with under_key(name):
            users[name] = _user(_text("a user's name", name), given)
    return users


def _user(name: str, given: object) -> User:
    owner = f'user "{name}"'
    optional = ["shard_user", "shard_password", "files", "writable"]
    fields = checks.keyed(owner, given, ["password"], optional)
    with under_key("password"):
        password = _secret(checks.read_password(fields["password"], owner), owner)
    with under_key("shard_password"):
        on_shards = checks.read_password(fields.get("shard_password"), f"{owner} on the shards")
    if on_shards is None and isinstance(password, str):
        on_shards = password
    with under_key("shard_user"):
        role = _expanded(f"the shard_user of {owner}", fields.get("shard_user", name))
    with under_key("files"):
        files = checks.names(f"the files of {owner}", fields.get("files", ()))
    with under_key("writable"):
        writable = checks.flag(f"writable of {owner}", fields.get("writable", True))
    return User(password, role, on_shards, frozenset(files), writable)


def _secret(password: object, owner: str) -> str | Verifier:
    if not isinstance(password, str) or not password:
        raise ConfigurationError(f"the password of {owner} must be text that is not empty")
    if not (parts := _VERIFIER.fullmatch(password)):
        return password
    try:
        salt, stored_key, server_key = (
            base64.b64decode(part, validate=True) for part in parts.groups()[1:]
        )
    except binascii.Error:
        raise ConfigurationError(f"the SCRAM verifier of {owner} is damaged") from None
    return Verifier(salt, stored_key, server_key, int(parts[1]))


_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "host": _expanded,
    "port": checks.whole_number(0, 65535),
    "users": _users,
    "tls_certificate": _path,
    "tls_key": _path,
    "max_clients": checks.whole_number(1),
    "max_message_size": _message_size,
    "max_prepared_statements": checks.whole_number(1),
    "login_timeout": checks.seconds,
    "stall_timeout": checks.seconds,
    "drain_timeout": checks.seconds,
    "slow_statement": checks.seconds,
}
