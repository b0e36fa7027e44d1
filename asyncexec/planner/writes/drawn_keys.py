"""A shard key that an INSERT leaves to its default is computed first, so that rows can be routed.

One shard computes it for all the rows, so serial keys ascend as they would on one server. But a
lane that the user has made may hold only one shard's keys, so such sequences share the rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from asyncexec.catalog.catalog import Table
from asyncexec.catalog.inserts import Default
from asyncexec.catalog.sequences.sequence import default_sequence
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import (
    rows_of,
    select,
    subplan_scan,
    table_columns,
    values_block,
)
from asyncexec.planner.logical.expressions import NULL, Call, terms_in
from asyncexec.planner.logical.inserts import DEFAULT
from asyncexec.planner.logical.operators import Project
from asyncexec.planner.logical.plan import numbered
from asyncexec.planner.logical.tree import Expr, transform
from asyncexec.planner.logical.type_names import cast
from asyncexec.planner.logical.write_subplans import DrawnKeys
from asyncexec.planner.logical.writes import Copy, Insert, WrittenColumn, insert_of, is_default
from asyncexec.planner.sequences import has_hand_made_lanes, may_overlap, names_sequence
from asyncexec.planner.sqlgen.defaults import default_value, with_outputs
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.planner.writes.following import defaulted_foreign_key
from asyncexec.planner.writes.new_rows import NewRows
from asyncexec.planner.writes.routing import locator_of, no_key
from asyncexec.values import types
from asyncexec.values.types import Column

_USER_VALUE, _SYSTEM_VALUE = "OVERRIDING_USER_VALUE", "OVERRIDING_SYSTEM_VALUE"
_PLAIN = Default("", may_insert=True, is_identity=False)


@dataclass(frozen=True)
class KeyDefault:
    """How the rows of an INSERT get their keys. `block` is that INSERT, which now lists the key."""

    block: Block
    key: str
    by_shard: Mapping[str, str]  # the default's SQL, on each shard that computes it
    ignored: tuple[int, ...]  # the identity columns, whose values OVERRIDING USER VALUE ignores
    is_fresh: bool = False  # every row gets a value that no other shard has

    def applied(self, context: Context, rows: NewRows) -> NewRows:
        """The key's column is filled in, or added if it is the last and `rows` lack it."""
        insert = insert_of(self.block)
        table = insert.target.table
        at, key_type = insert.given.index(self.key), table.columns[self.key].type
        count = context.sharing.offer(None, ())
        each_row = rows_of([subplan_scan(count, context.aliases.new("new"), sent=True)])
        key, columns = Column("", key_type), rows.subplan.columns
        values = {s: cast(default_value(sql), key_type) for s, sql in self.by_shard.items()}
        draws = (
            dispatch(context, select([value], each_row), [shard], (key,), "reads")
            for shard, value in values.items()
        )
        subplan = DrawnKeys(
            input=rows.subplan,
            count=count,
            draws=(*draws,),
            position=at,
            where_marked=at in rows.partly_default and at not in self.ignored,
            columns=numbered([*columns[:at], key, *columns[at + 1 :]]),
        )
        default = {*rows.default, *self.ignored} - {at}
        partly = [n for n in rows.partly_default if n != at]
        return NewRows(subplan, sorted(default), partly, (*rows.fresh, *[at] * self.is_fresh))


def key_default(context: Context, block: Block) -> KeyDefault | None:
    """None if the rows are not routed by a key, or if each gives one."""
    insert = insert_of(block)
    table, names, key = insert.target.table, insert.given, insert.target.table.key
    if key is None or locator_of(context, table) is None:
        if (key := defaulted_foreign_key(context, insert)) is None:
            return None
    elif not insert.routes_by(key):
        raise no_key(table)
    relation, shard = next(iter(table.holders.items()))
    defaults = relation.inserts.defaults
    default, ignored = defaults.get(key), list[int]()
    if default and default.is_identity and insert.override == _USER_VALUE:
        ignored = [n for n, name in enumerate(names) if defaults.get(name, _PLAIN).is_identity]
    marked = [is_default(row[names.index(key)]) for row in insert.value_rows or () if key in names]
    if key in names and not any(marked) and names.index(key) not in ignored:
        return None
    if default is None and key not in names:  # a trigger may fill it in
        return None
    if default is None:
        raise no_key(table)
    if key not in names:
        insert = _listing(insert, key)
    # A server has checked that the statement gives no value that it may not.
    if default.is_identity:
        insert = replace(insert, override=_SYSTEM_VALUE)
    block = block.with_(insert)
    by_shard = {shard: default.sql}
    if sequence := default_sequence(default.sql):
        block = _returning_drawn(block, table, key, sequence) if all(marked) else block
        if has_hand_made_lanes(context.catalog, sequence):
            by_shard = {
                s: r.inserts.defaults.get(key, default).sql for r, s in table.holders.items()
            }
    return KeyDefault(block, key, by_shard, (*ignored,))


def ordered_id(context: Context, block: Block) -> KeyDefault | None:
    """The serial id that an INSERT with an ORDER BY returns, if its rows go to several shards.

    SQLAlchemy sorts the returned rows by it, to tell which is which. So one lane gives them all.
    """
    insert = insert_of(block)
    table, is_ordered = insert.target.table, insert.source and insert.source.order
    if not is_ordered or len(table.holders) < 2 or insert.override == _USER_VALUE:
        return None
    if table.replicated or not may_overlap(context.catalog):
        return None
    relation, shard = next(iter(table.holders.items()))
    returned = {name for source, name in terms_in(block.outputs) if source is insert.target}
    ids = (n for n in relation.inserts.defaults if n in returned and n not in insert.given)
    ids = (name for name in ids if default_sequence(relation.inserts.defaults[name].sql))
    name = max(ids, key=lambda name: table.columns[name].in_primary_key, default=None)
    if name is None or not (default := relation.inserts.defaults[name]).may_insert:
        return None
    insert = _listing(insert, name)
    if default.is_identity:
        insert = replace(insert, override=_SYSTEM_VALUE)
    return KeyDefault(block.with_(insert), name, {shard: default.sql}, (), is_fresh=True)


def _listing(insert: Insert, key: str) -> Insert:
    """With the key as its last column, and a stand-in for it in its rows."""
    if isinstance(insert, Copy):
        return insert.into([*insert.given, key])
    listed, source = insert if insert.columns else insert.into(insert.given), insert.source
    if source is None or insert.value_rows:
        source = values_block((*row, DEFAULT) for row in insert.value_rows or [()])
    else:
        source = with_outputs(source, [cast(NULL, insert.target.table.columns[key].type)])
    return replace(listed, columns=(*listed.columns, WrittenColumn(key)), source=source)


def _returning_drawn(block: Block, table: Table, key: str, sequence: str) -> Block:
    """`currval` and `lastval` are the row's key, though the shard that stores it drew nothing."""
    insert, returning = insert_of(block), block.find(Project)
    if returning is None:
        return block
    order, defaults = [*table.columns], next(iter(table.holders)).inserts.defaults
    later = (name for name in order[order.index(key) + 1 :] if name not in insert.given)
    is_last = not any("nextval" in defaults.get(name, _PLAIN).sql for name in later)

    def drawn(node: Expr) -> Expr | None:
        if isinstance(node, Call) and (
            (node.name == "lastval" and is_last)
            or (node.name == "currval" and names_sequence(node, sequence, table.name, key))
        ):
            return cast(table_columns(insert.scan, [key])[0], types.INT8)
        return None

    return block.with_(replace(returning, values=transform(returning.values, drawn)))
