"""The partition that PostgreSQL's hash partitioning gives a key, on a little-endian server.

PostgreSQL hashes with Bob Jenkins's lookup3, widened to 64 bits and given a seed.
"""

import datetime
import struct
import uuid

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
            # Folded so that equal integers of any width hash alike.
            high = key >> 32 if key >= 0 else ~(key >> 32)
            return struct.pack("<I", (key ^ high) & _WORD)
    return None


def _rotate(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & _WORD


def _add(state: list[int], block: bytes) -> None:
    for position, word in enumerate(struct.unpack("<3I", block)):
        state[position] = (state[position] + word) & _WORD


def _mix(state: list[int]) -> None:
    for step, bits in enumerate((4, 6, 8, 16, 19, 4)):
        x, y, z = step % 3, (step + 1) % 3, (step + 2) % 3
        state[x] = (state[x] - state[z]) & _WORD ^ _rotate(state[z], bits)
        state[z] = (state[z] + state[y]) & _WORD


def _lookup3(data: bytes) -> int:
    state = [(0x9E3779B9 + len(data) + 3923095) & _WORD] * 3
    _add(state, struct.pack("<3I", _SEED >> 32, _SEED & _WORD, 0))
    _mix(state)
    whole = len(data) - len(data) % 12
    for start in range(0, whole, 12):
        _add(state, data[start : start + 12])
        _mix(state)
    rest = data[whole:].ljust(11, b"\0")
    _add(state, rest[:8] + b"\0" + rest[8:])
    for step, bits in enumerate((14, 11, 25, 16, 4, 14, 24)):
        x, y = (step + 2) % 3, (step + 1) % 3
        state[x] = ((state[x] ^ state[y]) - _rotate(state[y], bits)) & _WORD
    return state[1] << 32 | state[2]
