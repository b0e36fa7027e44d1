"""Defaults that a write spells out, because a shard left to itself would use its own clock."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from asyncexec.catalog.database import Relation
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import select_all, values_block
from asyncexec.planner.logical.expressions import (
    DefaultOf,
    Moment,
    Verbatim,
    expression,
    parsed,
    parsed_nodes,
)
from asyncexec.planner.logical.moments import moment_of
from asyncexec.planner.logical.operators import Distinct, Project
from asyncexec.planner.logical.sources import Source
from asyncexec.planner.logical.subqueries import SubqueryScan
from asyncexec.planner.logical.tree import Expr, contains, find, transform
from asyncexec.planner.logical.writes import Assignment, Insert, WrittenColumn, is_default, write_of
from asyncexec.planner.sqlgen.unparse import expression_template
from asyncexec.sql.deparse import Template
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import strings

Defaults = tuple[tuple[str, str], ...]  # columns, and the SQL of their defaults

# How PostgreSQL 9 stored CURRENT_DATE and its kin, which a dump has carried on.
_OLD_NOW = expression("'now'::text")
# They give the same for every row, on every shard.
_FIXED_FUNCTIONS = frozenset(
    "date date_bin date_part date_trunc daterange extract floor make_interval round timezone "
    "to_char tsrange tstzrange".split()
)


def defaults_to_spell(block: Block) -> dict[Relation, Defaults]:
    """For each relation that the write may reach."""
    write, insert = write_of(block), block.find(Insert)
    relations = write.target.table.holders
    outputs = insert.source.outputs if insert and insert.source else ()
    marked = [default.column for default in find(outputs, DefaultOf)]
    if not any(relation.inserts.defaults for relation in relations):
        return dict.fromkeys(relations, tuple((name, "NULL") for name in marked))
    given = [column.name for column in insert.columns] if insert else []
    asked = {each.name for each in write.changes if is_default(each.value)}
    for row in (insert and insert.value_rows) or ():
        asked.update(name for name, value in zip(given, row, strict=False) if is_default(value))

    def spelt(relation: Relation) -> Defaults:
        found = dict.fromkeys(marked, "NULL")
        for name, (sql, may_insert, _) in relation.inserts.defaults.items():
            omitted = insert is not None and may_insert and name not in given
            if name in marked or ((omitted or name in asked) and reads_the_clock(sql)):
                found[name] = sql
        return tuple(found.items())

    return {relation: spelt(relation) for relation in relations}


def with_defaults(block: Block, defaults: Defaults) -> Block:
    """The write, in which these columns no longer need their own."""
    if not defaults:
        return block
    # Written beforehand, so that each is deparsed once however many rows there are.
    values: dict[str, Expr] = {name: Verbatim(_written(sql)) for name, sql in defaults}

    def spell(node: Expr) -> Expr | None:
        if isinstance(node, Assignment) and is_default(node.value) and node.name in values:
            return replace(node, value=values[node.name])
        return values[node.column] if isinstance(node, DefaultOf) else None

    block = transform(block, spell)
    if (insert := block.find(Insert)) is None:
        return block
    given = [column.name for column in insert.columns]
    added = {name: value for name, value in values.items() if name not in given}
    if insert.source is None or insert.value_rows:

        def filled(row: Sequence[Expr]) -> Iterator[Expr]:
            for name, item in zip(given, row, strict=True):
                yield values.get(name, item) if is_default(item) else item
            yield from added.values()

        source = values_block(map(filled, insert.value_rows or [()]))
    else:
        source = with_outputs(insert.source, [*added.values()])
    columns = (*insert.columns, *map(WrittenColumn, added))
    return block.with_(replace(insert, columns=columns, source=source))


@lru_cache(maxsize=1024)
def default_value(sql: str) -> Expr:
    """With a Moment for each `now()` or its kin."""

    def bind(node: Expr) -> Expr | None:
        kind, fields = parsed(node)
        if kind == "TypeCast" and fields["arg"] == _OLD_NOW:
            return {kind: fields | {"arg": Moment("now()", "timestamptz")}}
        return moment_of(kind, fields)

    [output] = parse(f"SELECT {sql}", generated=True)[0]["SelectStmt"]["targetList"]
    value: Expr = transform(output["ResTarget"]["val"], bind)
    return value


def reads_the_clock(sql: str) -> bool:
    words = sql.lower()
    if not any(word in words for word in ("now", "time", "current_date")):
        return False
    return contains(default_value(sql), Moment)


def is_fixed(sql: str) -> bool:
    """Whether one shard can compute it once, for all the rows of a statement."""
    return all(
        kind != "SQLValueFunction"
        and (kind != "FuncCall" or _is_fixed_function(strings(fields["funcname"])))
        for kind, fields in parsed_nodes(default_value(sql))
    )


def _written(sql: str) -> Template:
    """In parentheses, since it may be cast."""
    written = expression_template(default_value(sql))
    texts = ["(" + written.texts[0], *written.texts[1:]]
    return Template((*texts[:-1], texts[-1] + ")"), written.holes)


def _is_fixed_function(path: list[str]) -> bool:
    return path[-1] in _FIXED_FUNCTIONS and path[:-1] in ([], ["pg_catalog"])


def with_outputs(block: Block, added: Sequence[Expr]) -> Block:
    """In the block's own list where that changes nothing, since its literals then stay untyped."""
    if not added:
        return block
    distinct = block.find(Distinct)
    if not block.is_select or (distinct and not distinct.on):
        block = select_all(SubqueryScan(Source("given"), "given", block))
    own = [*(block.find(Project) or Project(())).labelled]
    values, labels = zip(*own, *((v, f"_default{n}") for n, v in enumerate(added)), strict=True)
    return replace(block.with_(Project(values, labels)), names=None)
