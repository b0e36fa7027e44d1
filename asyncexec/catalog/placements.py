"""The user's promises about which shard holds which keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.catalog.checks import keyed, names
from asyncexec.catalog.hashing import (
    hash_remainder,
    hash_remainders,
    hash_remainders_of_bytes,
    hash_remainders_of_floats,
)
from asyncexec.catalog.keys import NotAKey, has_known_order, read_key
from asyncexec.errors import ConfigurationError, suggest
from asyncexec.values import buffers
from asyncexec.values.batch import Indices, Vector
from asyncexec.values.text import to_texts
from asyncexec.values.types import (
    FLOATS,
    INTEGERS,
    MICROSECONDS_PER_DAY,
    MOMENTS,
    POSTGRES_EPOCH_DAYS,
    STRINGS,
    Kind,
    PgType,
)

# Each method, and the key that describes it.
_METHODS = {"modulo": "shards", "hash": "shards", "range": "bounds", "list": "values"}


@dataclass(frozen=True, eq=False)
class Placement:
    """Rows of the tables in `keys` that have equal keys live on one shard."""

    keys: Mapping[str, str]  # by table
    method: str | Callable[[Any], str] | None = None
    shards: tuple[str, ...] = ()
    by_shard: Mapping[str, Sequence[object]] = field(default_factory=dict)  # bounds or values

    def locator(
        self, key_type: PgType, configured: Sequence[str], known: Collection[str]
    ) -> Locator:
        return Locator(self, key_type, self.shards or tuple(configured), known)


class Locator:
    """A placement, applied to keys of one type. It raises NotAKey where it cannot tell."""

    def __init__(
        self, placement: Placement, key_type: PgType, order: Sequence[str], known: Collection[str]
    ) -> None:
        self.key_type = key_type
        self._method = placement.method
        self._order = order
        self._known = frozenset(known)
        self._by_shard = {
            shard: [self._configured_key(shard, value) for value in values]
            for shard, values in placement.by_shard.items()
        }

    def shards_with(self, key: Any) -> set[str]:
        method = self._method
        if method == "modulo" and isinstance(key, int):
            return {self._order[key % len(self._order)]}
        if method == "hash" and self.key_type.kind is not Kind.ENUM:
            remainder = hash_remainder(key, len(self._order))
            if remainder is not None:
                return {self._order[remainder]}
        if method == "list":
            return {shard for shard, values in self._by_shard.items() if key in values}
        if method == "range":
            return self.shards_above(key) & self.shards_below(key, inclusive=True)
        if callable(method):
            shard = method(key)
            if not isinstance(shard, str) or shard not in self._known:
                raise ConfigurationError(
                    f"a placement's function gave {shard!r}, which is not a shard's name"
                    + suggest(shard, self._known)
                )
            return {shard}
        raise NotAKey

    def split(self, keys: Vector, shards: Sequence[str]) -> dict[str, Indices]:
        """The positions of the keys that each of `shards` may hold. None holds NULL for a join."""
        places: dict[str, list[int]] = {shard: [] for shard in shards}
        present = buffers.valid(keys.array)
        if keys.type.kind in INTEGERS and self._method in ("modulo", "hash"):
            numbers, count = buffers.numbers(keys.array.cast("int64"), np.int64), len(self._order)
            owners = (
                numbers % count if self._method == "modulo" else hash_remainders(numbers, count)
            )
            for place, shard in enumerate(self._order):
                places.get(shard, []).append(place)
        else:
            encoded = pc.dictionary_encode(keys.array)
            owners = buffers.numbers(encoded.indices, np.int32)
            for place, text in enumerate(to_texts(Vector(keys.type, encoded.dictionary))):
                for shard in self._possible_shards(text, shards):
                    places.get(shard, []).append(place)
        return {s: np.flatnonzero(np.isin(owners, own) & present) for s, own in places.items()}

    def owners(self, keys: Vector) -> tuple[Indices, Sequence[str]]:
        """For keys that are not NULL: each one's place among some shards, or -1 for none."""
        pg_type, array = keys
        if self._method == "hash" and (hashed := _hashed(keys, len(self._order))) is not None:
            return hashed.astype(np.intp), self._order
        if self._method == "modulo" and pg_type.kind in INTEGERS:
            return buffers.numbers(array.cast("int64"), np.int64) % len(self._order), self._order
        if self._method == "range" and pg_type.kind in (*INTEGERS, *MOMENTS, Kind.TEXT):
            found = np.full(len(array), -1)
            for place, (start, end) in reversed(list(enumerate(self._ranges().values()))):
                within = np.ones(len(array), bool)
                for bound, test in ((start, pc.greater_equal), (end, pc.less)):
                    within &= bound is None or buffers.is_true(test(array, bound))
                found[within] = place
            return found, list(self._by_shard)
        encoded, shards = pc.dictionary_encode(array), sorted(self._known)
        places = {shard: place for place, shard in enumerate(shards)}
        each = (read_key(text, pg_type) for text in to_texts(Vector(pg_type, encoded.dictionary)))
        own = np.array(
            [min(map(places.__getitem__, self.shards_with(key)), default=-1) for key in each],
            np.intp,
        )
        return own[buffers.numbers(encoded.indices, np.int32)], shards

    def _possible_shards(self, text: str | None, shards: Sequence[str]) -> Collection[str]:
        try:
            return self.shards_with(read_key(text, self.key_type))
        except Exception:
            # A user's function need not expect a key that is in none of the placement's tables.
            return shards

    def shards_above(self, key: Any) -> set[str]:
        return {s for s, (_, end) in self._ranges().items() if end is None or key < end}

    def shards_below(self, key: Any, *, inclusive: bool) -> set[str]:
        return {
            shard
            for shard, (start, _) in self._ranges().items()
            if start is None or start < key or (inclusive and start == key)
        }

    def _ranges(self) -> Mapping[str, Sequence[Any]]:
        if self._method != "range" or not has_known_order(self.key_type):
            raise NotAKey
        return self._by_shard

    def _configured_key(self, shard: str, value: object) -> Any:
        # TOML has no None, so an open end may be written as inf or -inf.
        if value is None or value in (math.inf, -math.inf):
            return None
        try:
            return read_key(value, self.key_type)
        except NotAKey:
            raise ConfigurationError(
                f'a placement gives shard "{shard}" {value!r}, '
                f"which cannot be compared here with a key of type {self.key_type}"
            ) from None


def _hashed(keys: Vector, modulus: int) -> npt.NDArray[np.uint64] | None:
    """None for a type whose keys must be hashed one by one."""
    pg_type, array = keys
    if pg_type.kind in (*INTEGERS, Kind.BOOL, Kind.OID, Kind.TIME):
        return hash_remainders(buffers.numbers(array.cast("int64"), np.int64), modulus)
    if pg_type.kind in FLOATS:
        return hash_remainders_of_floats(buffers.numbers(array.cast("float64"), "<f8"), modulus)
    if pg_type.kind is Kind.UUID:
        return hash_remainders_of_bytes(
            buffers.numbers(array, "V16").view(np.uint8).reshape(-1, 16), modulus
        )
    if pg_type.kind in MOMENTS:
        ticks = buffers.numbers(array, f"i{array.type.byte_width}")
        infinite = np.isin(ticks, (np.iinfo(ticks.dtype).min, np.iinfo(ticks.dtype).max))
        epoch = POSTGRES_EPOCH_DAYS * (1 if pg_type.kind is Kind.DATE else MICROSECONDS_PER_DAY)
        return hash_remainders(np.where(infinite, ticks, ticks - epoch).astype(np.int64), modulus)
    bytewise = not pg_type.collation or pg_type.collation.deterministic
    if pg_type.kind not in (*STRINGS, Kind.BYTEA) or not bytewise:
        return None
    texts = pc.ascii_rtrim(array, " ") if pg_type.kind is Kind.BPCHAR else array
    lengths = buffers.numbers(pc.binary_length(texts), np.int32)
    found = np.empty(len(texts), np.uint64)
    for length in np.unique(lengths).tolist():
        own = np.flatnonzero(lengths == length)
        alike = texts.take(own).cast(pa.binary(length))
        data = (
            buffers.numbers(alike, f"V{length}").view(np.uint8) if length else np.empty(0, np.uint8)
        )
        found[own] = hash_remainders_of_bytes(data.reshape(len(own), length), modulus)
    return found


def read_placements(value: object) -> tuple[Placement, ...]:
    if not isinstance(value, list | tuple):
        raise ConfigurationError("placements must be a list")
    placements = tuple(map(_read_placement, value))
    tables = [table for placement in placements for table in placement.keys]
    if repeated := next((table for table in tables if tables.count(table) > 1), None):
        raise ConfigurationError(f'the table "{repeated}" is in two placements')
    return placements


def _read_placement(value: object) -> Placement:
    fields = keyed("a placement", value, ["keys"], ["method", "shards", "bounds", "values"])
    keys, method = fields["keys"], fields.get("method")
    if not isinstance(keys, Mapping) or not keys:
        raise ConfigurationError("a placement's keys must map each table to its key column")
    names("a placement's keys", [*keys, *keys.values()])
    if not (method is None or callable(method) or (isinstance(method, str) and method in _METHODS)):
        raise ConfigurationError(f'unknown placement method "{method}"{suggest(method, _METHODS)}')
    described_by = _METHODS[method] if isinstance(method, str) else None
    for key in fields.keys() - {"keys", "method", described_by}:
        raise ConfigurationError(f'a placement with the method {method!r} takes no "{key}"')
    if described_by in (None, "shards"):
        shards = names("a placement's shards", fields.get("shards", ()))
        return Placement(dict(keys), method, shards)
    by_shard = fields.get(described_by or "")
    if not isinstance(by_shard, Mapping) or not all(
        isinstance(items, list | tuple | set | range) and (method == "list" or len(items) == 2)
        for items in by_shard.values()
    ):
        form = "[from, to]" if method == "range" else "[value, …]"
        raise ConfigurationError(f'a {method} placement needs "{described_by}": {{shard: {form}}}')
    return Placement(dict(keys), method, (), {s: tuple(items) for s, items in by_shard.items()})
