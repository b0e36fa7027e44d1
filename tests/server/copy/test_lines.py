"""The compiled reader and writer of COPY's formats agree with their plain twins."""

import random

import pytest

from asyncexec.server.copy import lines
from asyncexec.server.copy.lines import plain
from asyncexec.server.copy.lines.dialect import Dialect
from asyncexec.server.wire.binary.containers import sized
from tests.support.raw_client import message
from tests.support.soak import SOAKING

DIALECTS = [
    Dialect(False, False, *b'\t""', b"\\N"),
    Dialect(False, False, *b',""', b""),
    Dialect(False, True, *b',""', b""),
    Dialect(False, True, *b"\t'\\", b"N"),
    Dialect(True, False, *b'\t""', b"\\N"),
]
TEXT = [*(bytes([byte]) for byte in b"\t\t,,\"'\\\\.\n\n\rNx71gtn\b"), b"\r\n", b"\\N"]
BINARY = [b"\0\1", b"\0\0", b"\0\0\0\1a", b"\0\0\0\0", b"\xff" * 4, b"\xff\xff", b"\x80", b"\0"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_twins_agree_on_any_bytes(dialect):
    rng = random.Random(0)

    def noise(most):
        return b"".join(rng.choices(BINARY if dialect.binary else TEXT, k=rng.randrange(most)))

    for _ in range(200_000 if SOAKING else 1000):
        given = (
            noise(12),
            dialect,
            rng.choice([b"", b"", b"\n", b"\r", b"\r\n"]),
            rng.random() < 0.5,
        )
        assert lines.split(*given) == plain.split(*given), given
        quoted = bytes(rng.random() < 0.2 for _ in range(rng.randrange(3)))
        values = [None if rng.random() < 0.2 else noise(4) for _ in quoted]
        rows = 2 * message(b"D", len(values).to_bytes(2) + b"".join(map(sized, values)))
        assert lines.join(rows, dialect, quoted) == plain.join(rows, dialect, quoted), values
