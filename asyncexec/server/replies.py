"""Writes the messages that a server sends, other than those with rows and types."""

import struct
from collections.abc import Mapping, Sequence

from asyncexec.errors import Error, Option, ShardUnavailable, Spelling

_HEADER = struct.Struct("!ci").pack

# A client can change few of the executor's options, and knows no Python.
SPELLING: Spelling = dict.fromkeys(Option) | {
    Option.WRITABLE: "a server that was started with --write",
    Option.SETTINGS: "SET",
    Option.ONLY: "the setting asyncexec.shards",
    Option.ISOLATED: "asyncexec.isolated=on",
    Option.ISOLATED_JOINS: "asyncexec.isolated=joins",
    Option.NOT_ISOLATED: "asyncexec.isolated=off",
    Option.TRANSACTION: "BEGIN and COMMIT",
    Option.COPY: "COPY … FROM STDIN",
    Option.MEMORY_LIMIT: "the server's memory_limit",
    Option.TOTAL_MEMORY_LIMIT: "the server's total_memory_limit",
    Option.RECOVER: "`asyncexec recover`",
    Option.SETUP: "`asyncexec setup`",
}


def message(kind: bytes, body: bytes = b"") -> bytes:
    return _HEADER(kind, len(body) + 4) + body


PARSE_COMPLETE, BIND_COMPLETE, CLOSE_COMPLETE = message(b"1"), message(b"2"), message(b"3")
NO_DATA, PORTAL_SUSPENDED, EMPTY_QUERY = message(b"n"), message(b"s"), message(b"I")
READY = {status: message(b"Z", status.encode()) for status in "ITE"}


def string(text: str) -> bytes:
    return text.encode(errors="replace").replace(b"\0", b"?") + b"\0"


def authentication(code: int, data: bytes = b"") -> bytes:
    return message(b"R", code.to_bytes(4) + data)


def negotiate_version(minor: int, unknown_options: Sequence[str]) -> bytes:
    counts = struct.pack("!HHi", 3, minor, len(unknown_options))
    return message(b"v", counts + b"".join(map(string, unknown_options)))


def backend_key(process_id: int, secret: bytes) -> bytes:
    return message(b"K", process_id.to_bytes(4) + secret)


def parameter_status(name: str, value: str) -> bytes:
    return message(b"S", string(name) + string(value))


def command_complete(tag: str) -> bytes:
    return message(b"C", string(tag))


def notice(fields: Mapping[str, str | None]) -> bytes:
    """`fields` are by the protocol's letters."""
    return _report(b"N", fields)


def error_response(error: Error, severity: str = "ERROR") -> bytes:
    text = error.summary.render(SPELLING) or error.message
    if isinstance(error, ShardUnavailable) and error.shard:  # else it would seem to be the server
        text = f'shard "{error.shard}": {text}'
    return _report(
        b"E",
        {
            **error.response_fields(),
            "S": severity,
            "V": severity,
            "M": text,
            "H": error.advice.render(SPELLING) if error.advice else None,
        },
    )


def _report(kind: bytes, fields: Mapping[str, str | None]) -> bytes:
    parts = (letter.encode() + string(value) for letter, value in fields.items() if value)
    return message(kind, b"".join(parts) + b"\0")
