"""The constants that a key can be, as far as the statement's text tells."""

from asyncexec.catalog.catalog import Table
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.conditions import equated
from asyncexec.planner.logical.expressions import Param, fields_of, identity_of, kind_of
from asyncexec.planner.logical.operators import Values
from asyncexec.planner.logical.relations import Join, Leaf, Scan, leaves
from asyncexec.planner.logical.sources import Source, TableSource
from asyncexec.planner.logical.subqueries import CteScan, SubqueryScan
from asyncexec.planner.logical.tree import Expr, find
from asyncexec.planner.logical.writes import Insert, Merge, Modify, key_changes


def known_values(block: Block, value: Expr | None, keyed: TableSource) -> list[Expr] | None:
    """Literals and parameters, of which `value` is one in each row of `block`.

    It follows a column through subqueries and CTEs, to VALUES or to a key like that of `keyed`.
    """
    if value is not None and _is_constant(value):
        return [value]
    if cast := fields_of(value, "TypeCast"):
        values = known_values(block, cast["arg"], keyed)
        return values and [{"TypeCast": cast | {"arg": each}} for each in values]
    term = identity_of(value)
    if term is None or any(join.kind != "inner" for join in find(block.items, Join)):
        return None
    source, name = term
    leaf = next((leaf for leaf in leaves(block.items) if leaf.source is source), None)
    if (inner := _block_of(leaf)) and source.names.count(name) == 1:
        return output_values(inner, source.names.index(name), keyed)
    if not (isinstance(leaf, Scan) and is_alike(leaf.table, keyed.table)):
        return None
    if leaf.source.real_names.get(name) != leaf.table.key:
        return None
    if (write := block.find(Modify)) and write.target is source:
        if isinstance(write, Merge) or key_changes(block):
            return None
        if isinstance(write, Insert):
            return inserted_keys(write)
    return None if block.has(Merge) else equal_values(block, source, name, keyed, directly=True)


def output_values(block: Block, position: int, keyed: TableSource) -> list[Expr] | None:
    """Likewise, for one of its outputs."""
    if block.names is None or position >= len(block.names) or block.has_grouping_sets:
        return None
    if isinstance(block.leaf, Values):
        items = [row[position] for row in block.leaf.rows if position < len(row)]
        return items if all(map(_is_constant, items)) else None
    return known_values(block, block.outputs[position], keyed) if block.outputs else None


def inserted_keys(insert: Insert) -> list[Expr] | None:
    key = insert.target.table.key
    if insert.source is None or key is None or key not in insert.given:
        return None
    if insert.override == "OVERRIDING_USER_VALUE" or not insert.routes_by(key):
        return None
    return output_values(insert.source, insert.given.index(key), insert.target)


def equal_values(
    block: Block, source: Source, name: str, keyed: TableSource, *, directly: bool = False
) -> list[Expr] | None:
    """Those with which the block's conditions equate a column, `directly` or through another."""
    for sides in filter(None, map(equated, block.conditions)):
        for own, other in (sides, sides[::-1]):
            if identity_of(own) == (source, name) and (_is_constant(other) or not directly):
                if values := known_values(block, other, keyed):
                    return values
    return None


def is_alike(ours: Table, theirs: Table) -> bool:
    """Whether their keys store and place a value in the same way."""
    a, b = ours.columns.get(ours.key or ""), theirs.columns.get(theirs.key or "")
    if ours.placement is not theirs.placement or a is None or b is None:
        return False
    return (a.type, a.modifier) == (b.type, b.modifier)


def _is_constant(value: Expr) -> bool:
    if cast := fields_of(value, "TypeCast"):
        return _is_constant(cast["arg"])
    return isinstance(value, Param) or kind_of(value) == "A_Const"


def _block_of(leaf: Leaf | None) -> Block | None:
    if isinstance(leaf, CteScan) and not leaf.cte.recursive:
        return leaf.body
    return leaf.block if isinstance(leaf, SubqueryScan) else None
