"""`currval` and `lastval`: asks the database that drew the value, and writes it in their place.

A pooled connection remembers what its earlier borrowers drew. But a transaction keeps a lock on
each sequence that it uses, which tells its own draws from theirs. Where several databases have
drawn, its statements tell which was last. A server's client remembers most values instead: see
`execution/drawn.py`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import dropwhile
from typing import NamedTuple

from asyncexec.errors import Option, Phrase, PlanError
from asyncexec.runtime.tasks import together
from asyncexec.session.context import StatementContext
from asyncexec.session.functions.calls import Calls, nodes
from asyncexec.session.preflight import ask
from asyncexec.session.transaction_block import PastScan
from asyncexec.sql import quote
from asyncexec.sql.code import read_code
from asyncexec.sql.parse import Token, parse, tokens
from asyncexec.sql.tree import Tree, unwrap

# The sequences that this transaction has used, each with the columns that it gives values to.
_USED = """SELECT pg_catalog.json_build_array(s.relname, ARRAY(
    SELECT pg_catalog.json_build_array(t.relname, attname) FROM (
        SELECT refobjid, refobjsubid FROM pg_catalog.pg_depend
        WHERE (classid, objid, deptype) = (s.tableoid, s.oid, 'i')
        UNION ALL
        SELECT adrelid, adnum FROM pg_catalog.pg_attrdef d
        JOIN pg_catalog.pg_depend ON (classid, objid) = (d.tableoid, d.oid)
        WHERE (refclassid, refobjid) = (s.tableoid, s.oid)) AS fed(owner, number)
    JOIN pg_catalog.pg_class t ON t.oid = owner
    JOIN pg_catalog.pg_attribute ON (attrelid, attnum) = (owner, number)))
FROM pg_catalog.pg_locks JOIN pg_catalog.pg_class s ON s.oid = relation AND relkind = 'S'
WHERE pid = pg_catalog.pg_backend_pid() AND mode = 'RowExclusiveLock' AND {}"""
_OID = "SELECT pg_catalog.to_json(coalesce(pg_catalog.to_regclass(({})::text)::oid::int8, 0))"


class _Used(NamedTuple):
    name: str
    columns: Sequence[Sequence[str]]  # each with its table's name first


async def with_values_written(
    context: StatementContext, calls: Calls, sql: str, args: Sequence[object]
) -> str:
    """A call is left alone if its own statement may draw the value, or name a sequence by row."""
    found = [*calls.by_name.get("currval", ()), *calls.by_name.get("lastval", ())]
    if not found:
        return sql
    text, words = sql.encode(), tokens(sql)
    fields = unwrap(calls.statement)[1]
    returned = [*nodes([fields.get("returningList"), fields.get("returningClause")], "FuncCall")]
    titles = [*_column_titles(calls.statement)]
    for call in sorted(found, key=lambda call: -call["location"]):
        given, name = call.get("args", []), call["funcname"][-1]["String"]["sval"]
        numbers = {parameter.get("number", 0) for parameter in nodes(given, "ParamRef")}
        well_formed = len(given) == (name == "currval") and all(0 < n <= len(args) for n in numbers)
        by_row = any(nodes(given, "ColumnRef")) or any(nodes(given, "SubLink"))
        if not well_formed or by_row or (call in returned and "InsertStmt" in calls.statement):
            continue
        if _draws_it_itself(calls, given):
            continue
        inside, end = _argument(words, call["location"])
        sequence = " ".join(_with_argument(word.text.decode(), args) for word in inside)
        value = str(await _value(context, sequence or None))
        for number in numbers:  # a parameter that is not used has no type
            value = f"CASE WHEN ${number}::text IS NOT NULL THEN {value} END"
        value = f"CAST({value} AS pg_catalog.int8)"
        value = f"(SELECT {value} AS {name})" if call in titles else value
        text = text[: call["location"]] + value.encode() + text[end:]
    return text.decode()


def _draws_it_itself(calls: Calls, given: list[Tree]) -> bool:
    draws = [*calls.by_name.get("nextval", ()), *calls.by_name.get("setval", ())]
    wanted = _sequence_name(given)
    return any(
        wanted is None or _sequence_name(draw.get("args", [])) in (wanted, None) for draw in draws
    )


def _sequence_name(given: list[Tree]) -> str | None:
    """If a literal tells it."""
    node = given[0].get("TypeCast", {}).get("arg", given[0]) if given else {}
    text: str | None = node.get("A_Const", {}).get("sval", {}).get("sval")
    return text and text.rpartition(".")[2].strip('"').lower()


def _column_titles(statement: Tree) -> Iterator[Tree]:
    """The calls after which a column is named."""
    for target in nodes(statement, "ResTarget"):
        value = {} if "name" in target else target.get("val", {})
        while "TypeCast" in value:
            value = value["TypeCast"]["arg"]
        if "FuncCall" in value:
            yield value["FuncCall"]


def _argument(words: Sequence[Token], start: int) -> tuple[list[Token], int]:
    """Of the call that starts there: what is between its brackets, and where it ends."""
    rest, depth = [*dropwhile(lambda w: w.end <= start or w.text != b"(", words)], 0
    for at, word in enumerate(rest):
        depth += (word.text == b"(") - (word.text == b")")
        if not depth:
            return rest[1:at], word.end
    raise AssertionError("the statement has been parsed")


def _with_argument(word: str, args: Sequence[object]) -> str:
    is_parameter = word.startswith("$") and word[1:].isdigit()
    return quote.literal(str(args[int(word[1:]) - 1])) if is_parameter else word


async def _value(context: StatementContext, sequence: str | None) -> int:
    """`sequence` is SQL for its name. With none, it is the last value of any."""
    if (remembered := await _remembered(context, sequence)) is not None:
        return remembered
    known = context.view() if sequence else context.shards.by_name
    past = [
        scan
        for scan in reversed(context.block.past if context.block else {})
        # Being watched has locked its sequences, and has shown that it drew nothing.
        if scan.shard in known and not (context.drawn and scan.is_empty)
    ]
    wanted = f"s.oid = pg_catalog.to_regclass(({sequence})::text)" if sequence else "true"
    shards = [*dict.fromkeys(scan.shard for scan in past)]
    answers = await together(
        ask(context, known[shard], _USED.format(wanted), own_path=True) for shard in shards
    )
    used = {
        shard: [_Used(*row) for row in rows] for shard, rows in zip(shards, answers, strict=True)
    }
    past = [scan for scan in past if used[scan.shard]]
    if not past:
        subject = f"currval of sequence {sequence}" if sequence else "lastval"
        raise PlanError(
            f"{subject} is not yet defined in this session",
            sqlstate="55000",
            hint=None
            if context.block
            else Phrase("Draw the value in the same ", Option.TRANSACTION, ", or use RETURNING."),
        )
    last = next((scan for scan in past if _draws(scan, used[scan.shard])), past[0])
    call = f"currval({sequence})" if sequence else "lastval()"
    sql = f"SELECT pg_catalog.to_json(pg_catalog.{call})"
    [value] = await ask(context, known[last.shard], sql, own_path=True)
    return int(value)


async def _remembered(context: StatementContext, sequence: str | None) -> int | None:
    if context.drawn is None or sequence is None:
        return context.drawn.last if context.drawn else None
    sql = _OID.format(sequence)
    view, oids = context.view(), dict[str, list[int]]()
    for (shard, oid), value in reversed([*context.drawn.current.items()]):
        if shard in view and shard not in oids:
            oids[shard] = await ask(context, view[shard], sql, own_path=True)
        if oids.get(shard) == [oid]:
            return value
    return None


def _draws(scan: PastScan, sequences: Sequence[_Used]) -> bool:
    """Whether its text shows that it draws from one of them. A trigger's draws do not show."""
    code = read_code(scan.sql)
    if scan.is_empty:
        return False
    if {"nextval", "setval"} & code.called:
        if "$" in scan.sql or any(one.name in scan.sql for one in sequences):
            return True
    if not code.inserted:
        return False
    fields = unwrap(parse(scan.sql, generated=True)[0])[1]
    table = fields.get("relation", {}).get("relname")
    given = {one["ResTarget"]["name"] for one in fields.get("cols", ())}
    given |= {one["String"]["sval"] for one in fields.get("attlist", ())}
    if any(nodes(fields, "SetToDefault")):
        given.clear()
    fed = (pair for one in sequences for pair in one.columns)
    return any(owner == table and column not in given for owner, column in fed)
