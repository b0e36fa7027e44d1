"""Reads the settings that a client gives as it connects."""

import re
from collections.abc import Iterator, Mapping

from asyncexec.errors import PlanError, UnsupportedError

_WORD = re.compile(r"(?:\\.|[^\s\\])+", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_NO_SETTINGS = frozenset({"user", "database", "options", "replication"})


def first_settings(parameters: Mapping[str, str]) -> list[tuple[str, str]]:
    """In the order in which they are to be set."""
    if parameters.get("replication", "off").lower() not in ("off", "false", "no", "0"):
        hint = "Connect to each shard for that."
        raise UnsupportedError("replication is not supported", sqlstate="0A000", hint=hint)
    named = (pair for pair in parameters.items() if pair[0] not in _NO_SETTINGS)
    given = [*_in_options(parameters.get("options", "")), *named]
    return [(name.lower(), value) for name, value in given]


def _in_options(options: str) -> Iterator[tuple[str, str]]:
    words = (_ESCAPE.sub(r"\1", word) for word in _WORD.findall(options))
    for word in words:
        if word[:2] not in ("-c", "--"):
            message = f"invalid command-line argument for server process: {word}"
            raise PlanError(message, sqlstate="42601", hint="Write -c name=value.")
        name, equals, value = (word[2:] or next(words, "")).partition("=")
        if not equals:
            raise PlanError(f"-c {name} requires a value", sqlstate="42601")
        yield name.replace("-", "_"), value
