"""The partition that PostgreSQL's hash partitioning gives a key, on a little-endian server.

PostgreSQL hashes with Bob Jenkins's lookup3, widened to 64 bits and given a seed.
"""

import datetime
import struct
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

_SEED = 0x7A5B22367996DCFD
_COMBINING_CONSTANT = 0x49A0F4DD15E5A8E3
_WORD = 0xFFFFFFFF
_EPOCH = datetime.datetime(2000, 1, 1)


def hash_remainder(key: object, modulus: int) -> int | None:
    """None for a type whose hash is not known here."""
    data = _hashed_bytes(key)
    if data is None:
        return None
    return (_lookup3(data) + _COMBINING_CONSTANT) % 2**64 % modulus


def hash_remainders(keys: npt.NDArray[np.int64], modulus: int) -> npt.NDArray[np.uint64]:
    """The same for many integers at once."""
    state = _start(4)
    _add(state, [_folded(keys).astype(np.uint64)])
    remainders: npt.NDArray[np.uint64] = (_finish(state) + _COMBINING_CONSTANT) % modulus
    return remainders


def _folded(key: Any) -> Any:
    """So that equal integers of any width hash alike."""
    return (key ^ (key >> 32) ^ (key >> 63)) & _WORD


def _hashed_bytes(key: object) -> bytes | None:
    match key:
        case str():
            return key.encode()
        case uuid.UUID():
            return key.bytes
        case datetime.datetime():
            epoch = _EPOCH.replace(tzinfo=key.tzinfo and datetime.UTC)
            return _hashed_bytes((key - epoch) // datetime.timedelta(microseconds=1))
        case datetime.date():
            return _hashed_bytes((key - _EPOCH.date()).days)
        case int():
            return struct.pack("<I", _folded(key))
    return None


def _rotate(word: Any, bits: int) -> Any:
    return (word << bits | word >> (32 - bits)) & _WORD


def _add(state: list[Any], words: Sequence[Any]) -> None:
    """A word is an integer, or an array with one for each key."""
    for position, word in enumerate(words):
        state[position] = (state[position] + word) & _WORD


def _mix(state: list[Any]) -> None:
    for step, bits in enumerate((4, 6, 8, 16, 19, 4)):
        x, y, z = step % 3, (step + 1) % 3, (step + 2) % 3
        state[x] = (state[x] - state[z]) & _WORD ^ _rotate(state[z], bits)
        state[z] = (state[z] + state[y]) & _WORD


def _start(length: int) -> list[Any]:
    state = [(0x9E3779B9 + length + 3923095) & _WORD] * 3
    _add(state, (_SEED >> 32, _SEED & _WORD))
    _mix(state)
    return state


def _finish(state: list[Any]) -> Any:
    for step, bits in enumerate((14, 11, 25, 16, 4, 14, 24)):
        x, y = (step + 2) % 3, (step + 1) % 3
        state[x] = ((state[x] ^ state[y]) - _rotate(state[y], bits)) & _WORD
    return state[1] << 32 | state[2]


def _lookup3(data: bytes) -> int:
    state = _start(len(data))
    whole = len(data) - len(data) % 12
    for start in range(0, whole, 12):
        _add(state, struct.unpack_from("<3I", data, start))
        _mix(state)
    rest = data[whole:].ljust(11, b"\0")
    _add(state, struct.unpack("<3I", rest[:8] + b"\0" + rest[8:]))
    return int(_finish(state))
