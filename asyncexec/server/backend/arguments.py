"""Computes the arguments that EXECUTE gives a prepared statement."""

import re
from collections.abc import Awaitable, Callable, Sequence

from asyncexec.errors import PlanError
from asyncexec.server.backend.actions import Execute
from asyncexec.server.backend.answers import Answer
from asyncexec.server.wire.types import WireType

_STRING = re.compile(r"'((?:[^']|'')*+)'")
_INTEGER = re.compile(r"-?[1-9][0-9]{0,17}|0")
_NUMBER_OIDS = frozenset({20, 21, 23, 700, 701, 1700})


async def values_of(
    execute: Execute, parameters: Sequence[WireType], compute: Callable[[str], Awaitable[Answer]]
) -> list[bytes | None]:
    """As text. A shard is asked only for those that are no plain literals."""
    if parameters and len(execute.arguments) != len(parameters):
        raise PlanError(
            f'wrong number of parameters for prepared statement "{execute.name}"',
            sqlstate="42601",
            detail=f"Expected {len(parameters)} parameters but got {len(execute.arguments)}.",
        )
    texts, computed = dict[int, str | None](), dict[int, str]()
    for position, (sql, parameter) in enumerate(zip(execute.arguments, parameters, strict=False)):
        if string := _STRING.fullmatch(sql.strip()):
            texts[position] = string[1].replace("''", "'")
        elif parameter.oid in _NUMBER_OIDS and _INTEGER.fullmatch(sql.strip()):
            texts[position] = sql.strip()
        else:
            computed[position] = f"CAST(({sql}) AS {parameter.sql})::pg_catalog.text"
    if computed:
        answer = await compute(f"SELECT {', '.join(computed.values())}")
        try:
            row = await answer.fetch()
            if row is None or row.num_rows > 1 or await answer.fetch() is not None:
                message = "set-returning functions are not allowed in EXECUTE parameters"
                raise PlanError(message, sqlstate="0A000")
        finally:
            await answer.close()
        texts.update(zip(computed, (array[0].as_py() for array in row.arrays), strict=True))
    return [None if text is None else text.encode() for _, text in sorted(texts.items())]
