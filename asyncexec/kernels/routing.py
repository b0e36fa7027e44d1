"""Which shard takes each new row."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.config.placement.encodings import NotEncoded
from asyncexec.config.placement.keys import MAX_NAME_BYTES, NotAKey, rounded
from asyncexec.config.placement.placements import Locator, Undecided
from asyncexec.errors import (
    DataError,
    Error,
    PlanError,
    ShardUnavailable,
    UnsupportedError,
    listed,
    suggest,
)
from asyncexec.kernels import casts
from asyncexec.kernels.conversion import NeedsParsing, Target
from asyncexec.values import buffers, types
from asyncexec.values.batch import Indices, Vector
from asyncexec.values.text import to_texts
from asyncexec.values.types import FLOATS, MOMENTS, NUMERICS, Kind, PgType

NO_SHARD = "23514"  # as for a row that no partition takes


class NoSuchHolder(DataError):
    """A row's shard, or its table there, may be newer than the catalog."""


def violates_not_null(kind: type[Error], schema: str, table: str, key: str, *, hint: str) -> Error:
    """As a server words it, for a row that reaches none."""
    return kind(
        f'null value in column "{key}" of relation "{table}" violates not-null constraint',
        sqlstate="23502",
        hint=hint,
        schema_name=schema,
        table_name=table,
        column_name=key,
    )


@dataclass(frozen=True)
class Router:
    """Finds the shard of each new row of one table, or says why it has none."""

    table: str
    # Each shard that may be written, and the one under whose name its table is.
    holders: Mapping[str, str]
    known: Sequence[str]  # all the shards, for messages
    key: Target | None = None
    locator: Locator | None = None
    # The table's schema, if a server would refuse a NULL key too.
    not_null_in: str | None = None

    def split(self, keys: Vector | None, names: Vector | None, rows: int) -> dict[str, Indices]:
        """The positions of each holder's rows, by their `keys` and their values for `_shard`."""
        holders = list(dict.fromkeys(self.holders.values()))
        owners = np.zeros(rows, np.intp)
        if names is not None:
            encoded = pc.dictionary_encode(names.array, null_encoding="encode")
            given = to_texts(Vector(names.type, encoded.dictionary))
            places = np.array([holders.index(self._named(name)) for name in given], np.intp)
            owners = places[buffers.numbers(encoded.indices, np.int32)]
        if keys is not None and self.locator is not None:
            try:
                keys = self.as_keys(keys)
                codes, shards = self.locator.owners(keys)
            except NotAKey as reason:
                raise self._unencoded(reason) or self._no_place(keys.type) from None
            known = [holders.index(self.holders[s]) if s in self.holders else -1 for s in shards]
            placed = np.array([*known, -1], np.intp)[codes]
            wrong = placed < 0 if names is None else placed != owners
            if wrong.any():
                row = int(wrong.argmax())
                [key] = to_texts(Vector(keys.type, keys.array.slice(row, 1)))
                owner = shards[codes[row]] if codes[row] >= 0 else None
                raise self._misplaced(key, owner, None if names is None else holders[owners[row]])
            owners = placed
        order = np.argsort(owners.astype(np.min_scalar_type(len(holders))), kind="stable")
        parts = np.split(order, np.cumsum(np.bincount(owners, minlength=len(holders)))[:-1])
        return {holder: part for holder, part in zip(holders, parts, strict=True) if len(part)}

    def check_name(self, name: str | None, holder: str) -> None:
        if self._named(name) != holder:
            raise PlanError(f'this plan was made for the shard "{holder}", not "{name}"')

    def check_key(self, text: str | None, holder: str, named: str | None) -> None:
        assert self.locator is not None and self.key is not None
        if text is None:
            raise self._null_key()
        try:
            owner = self.locator.shard_for(self.locator.stored(text, self.key.modifier))
        except NotAKey as reason:
            raise self._unencoded(reason) or self._unreadable(text) from None
        if not (self.holders.get(owner or "") == holder if named is None else owner == named):
            raise self._misplaced(text, owner, named)

    def as_keys(self, values: Vector) -> Vector:
        """As the column will hold them, after any rounding."""
        assert self.key is not None and self.locator is not None
        key, locator, kind = self.key, self.locator, self.key.type.kind
        if values.array.null_count:
            raise self._null_key()
        if values.type.kind is Kind.BPCHAR:
            values = casts.cast(values, types.TEXT)
        elif values.type.kind in casts.NUMBERS and kind in FLOATS:
            values = casts.cast(values, key.type)
        try:
            if kind is Kind.TEXT:
                texts = replace(key, modifier=-1).convert(values.array, values.type)
                if _may_be_cut(texts, key):
                    texts = _changed(texts, lambda text: locator.fitted(text, key.modifier))
                return Vector(key.type, texts)
            if kind is not Kind.NUMERIC or key.type.precision is not None:
                return Vector(key.type, key.convert(values.array, values.type))
            is_numeric = values.type.kind is Kind.NUMERIC
            texts = values.array if is_numeric else key.convert(values.array, values.type)
        except NeedsParsing:
            raise self._unreadable(values.type) from None
        if key.modifier >= 0:  # which no Arrow decimal can declare
            texts = _changed(texts, lambda text: f"{rounded(Decimal(text), key.modifier):f}")
        return Vector(key.type, texts)

    def _named(self, name: str | None) -> str:
        if name is None:
            raise DataError(f'a row for "{self.table}" has NULL for _shard', sqlstate="23502")
        if name not in self.holders:
            raise NoSuchHolder(
                f'no shard takes a row of "{self.table}" whose _shard is "{name}"'
                + (
                    ", which lacks it or is left out"
                    if name in self.known
                    else suggest(name, self.known)
                ),
                sqlstate=NO_SHARD,
            )
        return self.holders[name]

    def _null_key(self) -> Error:
        assert self.key is not None
        cause = f'row for "{self.table}" has NULL for its shard key "{self.key.name}"'
        if self.not_null_in is None:
            return DataError(f"a {cause}", sqlstate="23502")
        return violates_not_null(
            DataError, self.not_null_in, self.table, self.key.name, hint=f"A {cause}."
        )

    def _unreadable(self, given: object) -> Error:
        assert self.key is not None
        return DataError(
            f'a row for "{self.table}" cannot be routed: its placement cannot be applied to '
            f'{given} as a value of "{self.key.name}", which is {self.key.type}',
            sqlstate="22P02",
            hint="Give the key in the column's own type, and a moment as 2024-01-31 12:00+00.",
        )

    def _unencoded(self, reason: NotAKey) -> Error | None:
        refusal = f'a row for "{self.table}" cannot be routed'
        if isinstance(reason, NotEncoded):
            return DataError(
                f'{refusal}: its key "{reason.text}" has a character that is not known in the '
                f"shards' encoding, {reason.encoding}",
                sqlstate="22P05",
                hint='If they can hold it, place the table by hash with "encoding": "UTF8".',
            )
        if isinstance(reason, Undecided):
            assert self.locator is not None
            unread = self.locator.awaited
            return ShardUnavailable(
                f"{refusal}: its key is not ASCII, so its place depends on the encoding of "
                f"{listed(unread)}, which could not be read",
                shard=next(iter(unread), None),
                hint='A placement by hash needs no other shard if it has an "encoding".',
            )
        return None

    def _no_place(self, pg_type: PgType) -> Error:
        special = ", such as NaN or an infinity" * (pg_type.kind in (*NUMERICS, *MOMENTS))
        return UnsupportedError(
            f'a row for "{self.table}" cannot be routed: its placement\'s method cannot place '
            f"this key of type {pg_type}{special}",
            sqlstate="0A000",
            hint="Use another method, or none and a value for _shard.",
        )

    def _misplaced(self, key: str | None, owner: str | None, named: str | None) -> Error:
        assert self.key is not None
        row = f'a row of "{self.table}" whose {self.key.name} is {key}'
        if owner is None:
            return DataError(f"no shard takes {row}", sqlstate=NO_SHARD)
        why = f'not on "{named}"' if named else "which lacks the table or is left out"
        kind = DataError if named else NoSuchHolder
        return kind(f'{row} belongs on the shard "{owner}", {why}', sqlstate=NO_SHARD)


def _may_be_cut(texts: pa.Array, key: Target) -> bool:
    if key.type.name == "name":
        return bool(pc.any(pc.greater(pc.binary_length(texts), MAX_NAME_BYTES // 2)).as_py())
    return key.modifier >= 0 and bool(pc.any(pc.ends_with(texts, " ")).as_py())


def _changed(texts: pa.Array, change: Callable[[str], str]) -> pa.Array:
    distinct = pc.dictionary_encode(texts)
    changed = pa.array(map(change, distinct.dictionary.to_pylist()), pa.string())
    return changed.take(distinct.indices)
