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

from asyncexec.config.placement.encodings import UNREAD, UTF8, common_encodings, encoded
from asyncexec.config.placement.hashing import (
    hash_remainder,
    hash_remainders,
    hash_remainders_of_bytes,
    hash_remainders_of_floats,
)
from asyncexec.config.placement.keys import (
    MAX_NAME_BYTES,
    VARLENA_HEADER,
    NotAKey,
    has_known_order,
    read_key,
    rounded,
)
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


@dataclass(frozen=True, eq=False)
class Placement:
    """Rows of the tables in `keys` that have equal keys live on one shard."""

    keys: Mapping[str, str]  # by table
    method: str | Callable[[Any], str] | None = None
    shards: tuple[str, ...] = ()
    by_shard: Mapping[str, Sequence[object]] = field(default_factory=dict)  # bounds or values
    encoding: str | None = None  # in which text keys are hashed, if not in the shards' own
    follows: Mapping[str, str] = field(default_factory=dict)  # by table, its one parent to ask
    unique: frozenset[str] = frozenset()  # "table.column" or "table.constraint", never repeated

    def shard_names(self, configured: Sequence[str]) -> Sequence[str]:
        """The shards on which it puts its tables."""
        if self.method in ("range", "list"):
            return tuple(self.by_shard)
        return (self.shards or tuple(configured)) if self.method else ()

    def locator(
        self,
        key_type: PgType,
        configured: Sequence[str],
        known: Collection[str],
        encoding_of: Callable[[str], str],
        is_confirmed: Callable[[], bool] = lambda: True,
    ) -> Locator:
        """`encoding_of` gives a shard's database encoding, or UNREAD. `is_confirmed` says whether
        the rows of every shard have been seen to lie as that encoding says."""
        order = self.shard_names(configured)
        return Locator(self, key_type, order, known, encoding_of, is_confirmed)

    def encodings(self, of_shards: Collection[str]) -> Sequence[str]:
        """Those in which its text keys may be placed, on shards with these encodings."""
        if self.method not in ("hash", "range"):
            return (UTF8,)
        return (self.encoding,) if self.encoding else common_encodings(of_shards)


class Undecided(NotAKey):
    """Its shard depends on what is not known yet of other shards."""


class Locator:
    """A placement, applied to keys of one type. It raises NotAKey where it cannot tell.

    Text is placed by its bytes in the shards' encoding, but another program may have placed it by
    its UTF-8 bytes. Until the rows confirm the encoding, a key may lie where either puts it.
    """

    def __init__(
        self,
        placement: Placement,
        key_type: PgType,
        order: Sequence[str],
        known: Collection[str],
        encoding_of: Callable[[str], str],
        is_confirmed: Callable[[], bool],
    ) -> None:
        self.key_type = key_type
        self._placement = placement
        self._method = placement.method
        self._order = order
        self._known = frozenset(placement.shards or known)
        # All that it can name.
        self.shards = self._known if callable(placement.method) else frozenset(order)
        self._encoding_of = encoding_of
        self._is_confirmed = is_confirmed
        self._confirmed = placement.encoding is not None
        self._settled: str | None = None
        self._by_shard = {
            shard: [self._configured_key(shard, value) for value in values]
            for shard, values in placement.by_shard.items()
        }

    def __getstate__(self) -> dict[str, object]:
        """For a plan that another process runs: what the catalog says now, and not the catalog."""
        encodings = {shard: self._encoding_of(shard) for shard in self._order}
        confirmed = self._confirmed or self._is_confirmed()
        return vars(self) | {"_encoding_of": encodings.get, "_is_confirmed": confirmed.__bool__}

    def shards_with(self, key: Any) -> set[str]:
        """Those that may hold it."""
        if not isinstance(key, str):
            return self._owners_in(UTF8, key)
        return set().union(*(self._owners_in(e, key) for e in self._possible_encodings(key)))

    def shard_for(self, key: Any) -> str | None:
        """The one that takes a new row, if any does."""
        return self._only_owner(key, self._encodings_for(key))

    def confirmed_shard_for(self, key: Any) -> str | None:
        """The same, but Undecided while the rows of other shards could still contradict it."""
        return self._only_owner(key, self._possible_encodings(key))

    def shards_above(self, key: Any) -> set[str]:
        return {
            shard
            for encoding in self._possible_encodings(key)
            for shard, (_, end) in self._ranges().items()
            if end is None or _precedes(key, end, encoding)
        }

    def shards_below(self, key: Any, *, inclusive: bool) -> set[str]:
        return {
            shard
            for encoding in self._possible_encodings(key)
            for shard, (start, _) in self._ranges().items()
            if start is None or _precedes(start, key, encoding) or (inclusive and start == key)
        }

    @property
    def awaited(self) -> list[str]:
        """The unread shards on whose encoding it depends where some keys belong."""
        shards = self._order if self.infers_encoding else ()
        return [shard for shard in shards if self._encoding_of(shard) == UNREAD]

    @property
    def infers_encoding(self) -> bool:
        """Whether its keys may be placed in an encoding that is neither UTF8 nor configured."""
        is_text = self.key_type.kind in STRINGS
        return is_text and not self._placement.encoding and self._encodings() != (UTF8,)

    def stored(self, value: object, modifier: int) -> Any:
        """The key that a column with this modifier makes of a Python value or PostgreSQL's text."""
        key = read_key(value, self.key_type)
        is_text = self.key_type.kind is Kind.TEXT
        return self.fitted(key, modifier) if is_text else rounded(key, modifier)

    def fitted(self, text: str, modifier: int) -> str:
        """As a text column will hold it: a name is cut short, and so are excess spaces."""
        if self.key_type.name == "name":
            text = text[:MAX_NAME_BYTES]
            while len(encoded(text, self._stored_encoding(text))) > MAX_NAME_BYTES:
                text = text[:-1]
        elif modifier >= VARLENA_HEADER and text.endswith(" "):
            counts_bytes = self._stored_encoding(text) == "SQL_ASCII"
            excess = len(text.encode() if counts_bytes else text) - (modifier - VARLENA_HEADER)
            text = text[: max(len(text) - max(excess, 0), len(text.rstrip(" ")))]
        return text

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
            distinct = pc.dictionary_encode(keys.array)
            owners = buffers.numbers(distinct.indices, np.int32)
            for place, text in enumerate(to_texts(Vector(keys.type, distinct.dictionary))):
                for shard in self._possible_shards(text, shards):
                    places.get(shard, []).append(place)
        return {s: np.flatnonzero(np.isin(owners, own) & present) for s, own in places.items()}

    def owners(self, keys: Vector) -> tuple[Indices, Sequence[str]]:
        """For keys that are not NULL: each one's place among some shards, or -1 for none."""
        pg_type, array = keys
        as_utf8 = (
            pg_type.kind not in STRINGS
            or self._encodings() == (UTF8,)
            or pc.all(pc.string_is_ascii(array)).as_py()
        )
        if self._method == "hash" and as_utf8:
            if (hashed := _hashed(keys, len(self._order))) is not None:
                return hashed.astype(np.intp), self._order
        if self._method == "modulo" and pg_type.kind in INTEGERS:
            return buffers.numbers(array.cast("int64"), np.int64) % len(self._order), self._order
        if self._method == "range" and as_utf8 and pg_type.kind in (*INTEGERS, *MOMENTS, Kind.TEXT):
            found = np.full(len(array), -1)
            for place, (start, end) in reversed(list(enumerate(self._ranges().values()))):
                within = np.ones(len(array), bool)
                for bound, test in ((start, pc.greater_equal), (end, pc.less)):
                    within &= bound is None or buffers.is_true(test(array, bound))
                found[within] = place
            return found, list(self._by_shard)
        distinct = pc.dictionary_encode(array)
        texts = to_texts(Vector(pg_type, distinct.dictionary))
        each = [self.shard_for(read_key(text, pg_type)) for text in texts]
        shards = sorted({shard for shard in each if shard is not None})
        places = {None: -1} | {shard: place for place, shard in enumerate(shards)}
        own = np.array([places[shard] for shard in each], np.intp)
        return own[buffers.numbers(distinct.indices, np.int32)], shards

    def _possible_shards(self, text: str | None, shards: Sequence[str]) -> Collection[str]:
        try:
            return self.shards_with(read_key(text, self.key_type))
        except Exception:
            # A user's function need not expect a key that is in none of the placement's tables.
            return shards

    def _only_owner(self, key: Any, encodings: Sequence[str]) -> str | None:
        found = {min(self._owners_in(encoding, key), default=None) for encoding in encodings}
        if len(found) > 1:
            raise Undecided
        return found.pop()

    def _owners_in(self, encoding: str, key: Any) -> set[str]:
        method = self._method
        if method == "modulo" and isinstance(key, int):
            return {self._order[key % len(self._order)]}
        if method == "hash" and self.key_type.kind is not Kind.ENUM:
            hashed = encoded(key, encoding) if isinstance(key, str) else key
            if (remainder := hash_remainder(hashed, len(self._order))) is not None:
                return {self._order[remainder]}
        if method == "list":
            return {shard for shard, values in self._by_shard.items() if key in values}
        if method == "range":
            return {
                shard
                for shard, (start, end) in self._ranges().items()
                if start is None or not _precedes(key, start, encoding)
                if end is None or _precedes(key, end, encoding)
            }
        if callable(method):
            shard = method(key)
            if not isinstance(shard, str) or shard not in self._known:
                raise ConfigurationError(
                    f"a placement's function gave {shard!r}, which is not a shard's name"
                    + suggest(shard, self._known)
                ).under("placements")
            return {shard}
        raise NotAKey

    def _possible_encodings(self, key: Any) -> Sequence[str]:
        """In which a row with this key may have been placed."""
        found = self._encodings_for(key)
        if UTF8 in found:
            return found
        self._confirmed = self._confirmed or self._is_confirmed()
        return found if self._confirmed else (*found, UTF8)

    def _encodings_for(self, key: Any) -> Sequence[str]:
        if not isinstance(key, str) or key.isascii():
            return (UTF8,)
        if not (found := self._encodings()):
            raise Undecided
        return found

    def _encodings(self) -> Sequence[str]:
        """More shards may have been read since it was made."""
        if self._settled is None:
            found = self._placement.encodings({*map(self._encoding_of, self._order)})
            if len(found) != 1:
                return found
            [self._settled] = found
        return (self._settled,)

    def _stored_encoding(self, text: str) -> str:
        if text.isascii():
            return UTF8
        read = {*map(self._encoding_of, self._order)} - {UNREAD}
        return read.pop() if len(read) == 1 else UTF8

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
            ).under("placements") from None


def _precedes(a: Any, b: Any, encoding: str) -> bool:
    """ASCII comes first in every encoding, and Python orders text as UTF8 does."""
    if encoding == UTF8 or a.isascii() or b.isascii():
        return bool(a < b)
    return encoded(a, encoding) < encoded(b, encoding)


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
