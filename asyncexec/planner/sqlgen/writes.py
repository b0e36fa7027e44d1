"""The templates of writes, and of the statements that have them in WITH."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from asyncexec.catalog.database import Relation
from asyncexec.planner.logical.block import Block, Cte, With
from asyncexec.planner.logical.builders import rows_of, select, values_block
from asyncexec.planner.logical.expressions import NULL, TRUE, ColumnRef, ShardName, expression
from asyncexec.planner.logical.inserts import without_shard_column
from asyncexec.planner.logical.sources import SHARD, TABLE_NAME, WHOLE_ROW, CteName, TableSource
from asyncexec.planner.logical.tree import Expr, find, transform
from asyncexec.planner.logical.writes import (
    Assignment,
    Copy,
    Insert,
    Merge,
    Modify,
    Update,
    When,
    with_each_write,
    write_of,
    writes_in,
)
from asyncexec.planner.sqlgen.defaults import defaults_to_spell, with_defaults
from asyncexec.planner.sqlgen.unparse import block_template
from asyncexec.sql.deparse import Template
from asyncexec.sql.tree import column


class ByShard(NamedTuple):
    """In a template: a statement that is another on some shards than on others."""

    templates: Mapping[str, Template]


def write_template(block: Block) -> Template:
    """For any shard of its tables."""
    spelt: dict[TableSource, Mapping[Relation, object]] = {}
    for each in writes_in(block):
        spelt[write_of(each).target] = _defaults_by_relation(replace(each, ctes=None))
    forms: dict[object, Template] = {}

    def on(shard: str) -> Template:
        def spell(write: Block) -> Block:
            return _with_defaults(write, write_of(write).target.table.relations[shard])

        form = tuple(own[source.table.relations[shard]] for source, own in spelt.items())
        if form not in forms:
            forms[form] = _template(with_each_write(block, spell))
        return forms[form]

    first, *others = (source.table.relations for source in spelt)
    templates = {shard: on(shard) for shard in first if all(shard in own for own in others)}
    return forms.popitem()[1] if len(forms) == 1 else Template(("", ""), (ByShard(templates),))


def _defaults_by_relation(write: Block) -> Mapping[Relation, object]:
    if (merge := write.find(Merge)) is None:
        return defaults_to_spell(write)
    each = [defaults_to_spell(_as_a_write(merge, when)) for when in merge.whens]
    return {held: tuple(own[held] for own in each) for held in merge.target.table.holders}


def _with_defaults(write: Block, relation: Relation) -> Block:
    if (merge := write.find(Merge)) is None:
        return with_defaults(write, defaults_to_spell(write)[relation])

    def spelt(when: When) -> When:
        found = write_of(_with_defaults(_as_a_write(merge, when), relation))
        if not isinstance(found, Insert):
            return replace(when, assignments=(*found.changes,))
        [row] = found.value_rows or [()]
        return replace(when, assignments=(*map(Assignment, found.columns, row),))

    return write.with_(replace(merge, whens=(*map(spelt, merge.whens),)))


def _as_a_write(merge: Merge, when: When) -> Block:
    """One that takes the same defaults."""
    rows = rows_of([merge.scan])
    if when.command != "INSERT":
        return Block(Update(when.assignments, input=rows), ())
    columns, values = [a.column for a in when.assignments], [a.value for a in when.assignments]
    return Block(Insert((*columns,), values_block([values]) if values else None, input=rows), ())


def template_to_check(block: Block) -> Template:
    """What a server can prepare, to find the statement's errors and types."""
    if ctes := block.ctes:
        parts = (replace(each, body=_to_check(each.body)) for each in ctes.definitions)
        block = replace(block, ctes=replace(ctes, definitions=(*parts,)))
    return _template(_to_check(block))


def _to_check(block: Block) -> Block:
    if merge := block.find(Merge):
        whens = (_without_shard_value(merge, when) for when in merge.whens)
        return block.with_(replace(merge, whens=(*whens,)))
    if (insert := block.find(Insert)) is None:
        return block
    if isinstance(insert, Copy):
        names = insert.given
        nulls = values_block([[NULL] * len(names)])
        insert = replace(insert.into(names), source=nulls) if names else Insert(input=insert.input)
    insert, unused = without_shard_column(insert)
    if unused:  # the server is to look at them, and not compute them
        tests = [expression("$1 IS NULL", value) for value in unused]
        # An INSERT's one row may call a function that returns a set.
        rows = select(tests) if len(tests) == 1 else values_block([test] for test in tests)
        options = {"ctename": "_unused", "ctematerialized": "CTEMaterializeDefault"}
        more = With((Cte(CteName("_unused", None), rows, options),))
        block = replace(block, ctes=block.ctes.followed_by(more) if block.ctes else more)
    return block.with_(insert)


def _without_shard_value(merge: Merge, when: When) -> When:
    named = when.command == "INSERT" and merge.target.sharded and SHARD not in merge.target.names
    if not named or (value := when.value_of(SHARD)) is None:
        return when
    condition = expression("$1 AND $2::text IS NULL", when.condition or TRUE, value)
    others = tuple(each for each in when.assignments if each.name != SHARD)
    return replace(when, condition=condition, assignments=others)


def _template(block: Block) -> Template:
    written = {write.target for write in find(block, Modify)}

    def of_the_table_itself(node: Expr) -> Expr | None:
        """The table that is written stands in no subquery, which would give it hidden columns."""
        if not isinstance(node, ColumnRef) or not isinstance(table := node.source, TableSource):
            return None
        if table not in written or node.name in table.names:
            return None
        computed: dict[str, Expr] = {
            SHARD: ShardName(table),
            WHOLE_ROW: column(table.alias),
            TABLE_NAME: expression("$1::regclass", column(table.alias, "tableoid")),
        }
        return computed.get(node.name)

    return block_template(transform(block, of_the_table_itself))
