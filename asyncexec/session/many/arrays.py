"""Passes the arguments of many rows as one array for each parameter."""

from collections.abc import Callable, Iterator, Sequence
from types import NoneType
from typing import NamedTuple

import pyarrow as pa

from asyncexec.errors import PlanError
from asyncexec.nodes import Node
from asyncexec.planner.logical.type_names import type_sql
from asyncexec.postgres.codec import parameters
from asyncexec.session.many.pipelining import Row
from asyncexec.sql.parse import tokens
from asyncexec.values.types import Kind, PgType


class Bulk(NamedTuple):
    """What stands for the statements of some rows."""

    query: str | Node
    args: Row = ()
    data: pa.Table | None = None  # of a COPY


def columns_of(rows: Sequence[Row], types: Sequence[PgType]) -> Iterator[tuple[Row, PgType, int]]:
    """Each parameter's values, type and number."""
    if {*map(len, rows)} != {len(types)}:
        raise PlanError("a row has the wrong number of arguments", sqlstate="08P01")
    return zip(zip(*rows, strict=True), types, range(1, len(types) + 1), strict=True)


def as_arrays(rows: Sequence[Row], types: Sequence[PgType]) -> Row:
    return tuple(_texts(*column) for column in columns_of(rows, types))


def unnested(number: int, pg_type: PgType) -> str:
    """The values of a parameter's array. Such calls in one row advance together."""
    own = type_sql(pg_type)
    if own.endswith("[]") or pg_type.kind is Kind.OTHER:  # an array of arrays would be flattened
        return f"pg_catalog.unnest(${number}::pg_catalog.text[])::{own}"
    return f"pg_catalog.unnest(${number}::{own}[])"


def with_parameters(sql: str, value_of: Callable[[int], str]) -> str:
    text = sql.encode()
    for word in reversed(tokens(sql)):
        if word.text.startswith(b"$") and word.text[1:].isdigit():
            value = f"({value_of(int(word.text[1:]))})".encode()
            text = text[: word.end - len(word.text)] + value + text[word.end :]
    return text.decode()


def _texts(values: Row, pg_type: PgType, number: int) -> Sequence[object]:
    if {int, str, NoneType}.issuperset(map(type, values)):
        return values
    return [parameters.write(value, pg_type, number) for value in values]
