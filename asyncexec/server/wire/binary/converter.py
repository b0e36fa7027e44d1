"""Converts columns of values between text and binary.

Arrays, records and ranges are taken apart here, because their binary forms hold OIDs. Their parts
are converted here too if `scalars` knows how, and else by a server, all in one round trip.
"""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice
from typing import Any, TypeVar

from asyncexec.errors import DataError, Option, Phrase, PlanError, ResourceError, UnsupportedError
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.postgres.codec.parameters import Binary
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.pipeline import BytesStep
from asyncexec.server.wire.binary import containers
from asyncexec.server.wire.binary.containers import Texts, Values
from asyncexec.server.wire.binary.scalars import RECEIVERS, SENDERS, STYLED_SENDERS, implied_digits
from asyncexec.server.wire.directory import Directory
from asyncexec.server.wire.types import FIRST_ASSIGNED_OID, RECORD, WireType
from asyncexec.session.session import Session
from asyncexec.topology.shard import Shard
from asyncexec.values import arrays
from asyncexec.values.printing import Style

A = TypeVar("A")
B = TypeVar("B")

# Under these, a server prints what any server reads back exactly.
_LOSSLESS = (("DateStyle", "ISO"), ("IntervalStyle", "iso_8601"), ("extra_float_digits", "3"))
_VALUES_AT_ONCE = 1000
_FEW_VALUES = 5000
_MAX_IMPLIED_DIGITS = 64 << 20


class Converter:
    """`shard` has all the types. `only` are the shards whose values these may be."""

    def __init__(self, directory: Directory, shard: Shard, only: Sequence[str] | None) -> None:
        self.directory = directory
        self._shard = shard
        self._only = only
        self._spare_digits = _MAX_IMPLIED_DIGITS

    async def to_binary(self, texts: Texts, of: WireType, style: Style) -> Values:
        """From what a server has printed under the session's settings."""
        return await _skipping_nulls(texts, lambda present: self._send(present, of, style))

    async def to_text(self, values: Values, of: WireType) -> Texts:
        """From what a client has sent."""
        if of.form == "numeric":
            self._spare_digits -= sum(map(implied_digits, filter(None, values)))
            if self._spare_digits < 0:
                raise ResourceError("these numerics have too many digits", sqlstate="54000")
        return await _skipping_nulls(values, lambda present: self._receive(present, of))

    async def read_by_a_server(self, texts: Texts, of: WireType) -> Values:
        """As `to_binary`, but from any spelling, and for a type that has no parts."""
        sql = f"SELECT pg_catalog.unnest($1::pg_catalog.text[])::{of.sql}"
        return await self._ask(of, sql, [[arrays.literal(texts).encode()]], binary=True)

    async def _send(self, texts: list[str], of: WireType, style: Style) -> Sequence[bytes | None]:
        def inner(part: WireType) -> Callable[[Texts], Awaitable[Values]]:
            return lambda members: self.to_binary(members, part, style)

        try:
            if send := SENDERS.get(of.form):
                return [*map(send, texts)]
            if styled := STYLED_SENDERS.get(of.form):
                return [styled(text, style) for text in texts]
        except (ValueError, OverflowError, struct.error):
            raise _differs(of) from None
        match of.form, of.parts:
            case "array", [item]:
                parsed = [containers.parse_array(text, item.delimiter) for text in texts]
                sent = await _with_members(parsed, inner(item))
                return [containers.send_array(shape, items, item.oid) for shape, items in sent]
            case "range", [bound]:
                ranges = await _with_members([*map(containers.parse_range, texts)], inner(bound))
                return [containers.send_range(*each) for each in ranges]
            case "multirange", [one]:
                lists = [(None, containers.parse_multirange(text)) for text in texts]
                done = await _with_members(lists, inner(one))
                return [containers.send_multirange(members) for _, members in done]
            case "record", parts:
                if of is RECORD:
                    raise _unknown_fields()
                rows = [containers.parse_record(text) for text in texts]
                if parts and any(len(row) != len(parts) for row in rows):
                    raise _differs(of)
                columns = [await inner(p)([row[n] for row in rows]) for n, p in enumerate(parts)]
                oids = [part.oid for part in parts]
                return [containers.send_record(row, oids) for row in _rows(columns, len(rows))]
        return await self.read_by_a_server([*texts], of)

    async def _receive(self, values: list[bytes], of: WireType) -> Sequence[str | None]:
        def inner(part: WireType) -> Callable[[Values], Awaitable[Texts]]:
            return lambda members: self.to_text(members, part)

        if receive := RECEIVERS.get(of.form):
            return await in_a_thread_if_many(len(values), lambda: [*map(receive, values)])
        match of.form, of.parts:
            case "array", [item]:
                found = await _with_members([items_of(v, item) for v in values], inner(item))
                return [containers.print_array(*each, item.delimiter) for each in found]
            case "range", [bound]:
                ranges = await _with_members([*map(containers.receive_range, values)], inner(bound))
                return [containers.print_range(*each) for each in ranges]
            case "multirange", [one]:
                lists = [(None, containers.receive_multirange(value)) for value in values]
                done = await _with_members(lists, inner(one))
                return [containers.print_multirange(members) for _, members in done]
            case "record", parts:
                if of is RECORD:
                    message = "input of anonymous composite types is not implemented"
                    raise UnsupportedError(message, sqlstate="0A000")
                rows = [containers.receive_record(value, len(parts)) for value in values]
                columns = [
                    await inner(part)([_checked(*row[n], part) for row in rows])
                    for n, part in enumerate(parts)
                ]
                return [*map(containers.print_record, _rows(columns, len(rows)))]
        texts: list[str | None] = []
        for start in range(0, len(values), _VALUES_AT_ONCE):
            each = [[Binary(value)] for value in values[start : start + _VALUES_AT_ONCE]]
            printed = await self._ask(of, f"SELECT $1::{of.sql}", each, binary=False)
            texts += (None if text is None else text.decode() for text in printed)
        return texts

    async def _ask(
        self, of: WireType, sql: str, calls: Sequence[Sequence[bytes]], *, binary: bool
    ) -> Values:
        """The one column of `sql`, which is run once for each list of parameters."""
        if not of.form:
            message = f"no binary function available for type {of.name}"
            raise PlanError(message, sqlstate="42883")
        directory, formats = self.directory, messages.result_formats([binary])
        # Such a value is an OID in binary, and a name in text.
        shard = directory.home if of.form.startswith("reg") else self._server_for(of)
        settings = (*directory.settings_on(shard), *(() if binary else _LOSSLESS))
        steps = [
            BytesStep(
                messages.parse(b"", sql) * (not n)
                + messages.open_portal(b"", b"", parameters, formats)
                + messages.execute(b"")
            )
            for n, parameters in enumerate(calls)
        ]
        async with directory.asking(shard, settings) as asking:
            await asking.ask(*steps)
        return [value for step in steps for (value,) in step.rows]

    def _server_for(self, of: WireType) -> Shard:
        """No tenant's values go to another tenant's server."""
        session = self.directory.session
        shards = session.state.shards
        if not crosses_borders(session, self._only):
            view = session.state.view(self._only)
            return view.get(self._shard.name) or next(iter(view.values()))
        if chosen := shards.options.evaluator:
            named = shards.by_name.get(chosen) if isinstance(chosen, str) else None
            return named or next(iter(shards.outside.values()), self._shard)
        raise UnsupportedError(
            f"only a server can convert values of {of.name}, and it might be another tenant's",
            sqlstate="0A000",
            hint=Phrase(
                "Use the text format, or narrow the session to one tenant. If the shards are "
                "not tenants, connect with ",
                Option.NOT_ISOLATED,
                ".",
            ),
        )


def crosses_borders(session: Session, only: Sequence[str] | None) -> bool:
    """Whether these shards are tenants of several servers."""
    if not are_kept_apart(session.state.planner_for(session.settings).catalog):
        return False
    return len({shard.pool.dsn.hosts for shard in session.state.view(only).values()}) > 1


async def in_a_thread_if_many(values: int, work: Callable[[], A]) -> A:
    """So that other clients get their turns."""
    return work() if values <= _FEW_VALUES else await asyncio.to_thread(work)


def items_of(array: bytes, item: WireType) -> tuple[arrays.Dimensions, Values]:
    """Of an array that a client has sent."""
    dimensions, oid, items = containers.receive_array(array)
    _checked(oid, None, item)
    return dimensions, items


def _checked(oid: int, value: bytes | None, expected: WireType) -> bytes | None:
    """As in PostgreSQL, only the OIDs that are the same everywhere must agree."""
    if oid != expected.oid and max(oid, expected.oid) < FIRST_ASSIGNED_OID:
        raise DataError(
            f"binary data has type {oid} instead of expected {expected.oid} ({expected.name})",
            sqlstate="42804",
        )
    return value


def _differs(of: WireType) -> UnsupportedError:
    return UnsupportedError(
        f"a value cannot be sent in binary, because it is not the {of.name} that was described",
        sqlstate="0A000",
        hint="A type may have changed, or differ between rows or shards. Use the text format.",
    )


def _unknown_fields() -> UnsupportedError:
    return UnsupportedError(
        "an anonymous record cannot be sent in binary, because its fields' types are not known",
        sqlstate="0A000",
        hint="Cast it to a composite type, or use to_jsonb, or the text format.",
    )


async def _skipping_nulls(
    values: list[A | None], convert: Callable[[list[A]], Awaitable[Sequence[B | None]]]
) -> list[B | None]:
    """Each distinct value is converted once."""
    distinct = [value for value in dict.fromkeys(values) if value is not None]
    results: dict[A | None, B | None] = {}
    if distinct:
        results.update(zip(distinct, await convert(distinct), strict=True))
    return [*map(results.get, values)]


async def _with_members(
    wholes: Sequence[tuple[Any, list[A]]], convert: Callable[[list[A]], Awaitable[list[B]]]
) -> list[tuple[Any, list[B]]]:
    """Converts the members of all of them together."""
    members = iter(await convert([member for _, own in wholes for member in own]))
    return [(head, list(islice(members, len(own)))) for head, own in wholes]


def _rows(columns: Sequence[Sequence[A]], count: int) -> list[list[A]]:
    return [[column[n] for column in columns] for n in range(count)]
