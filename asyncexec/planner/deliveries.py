"""Which of the rows that a statement is sent each shard needs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from asyncexec.config.placement.placements import Locator
from asyncexec.nodes.sent_rows import BY_NAME, ByName, Route
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.conditions import equalities, negated
from asyncexec.planner.logical.distribution import Distribution
from asyncexec.planner.logical.origins import compare_alike
from asyncexec.planner.logical.plan import Subplan, tables_in
from asyncexec.planner.logical.relations import FromItem, Join, SubplanScan, subplans_in
from asyncexec.planner.logical.sources import SHARD, Term
from asyncexec.planner.logical.subqueries import LinkOrigin, SubLink, SubqueryScan
from asyncexec.planner.logical.tree import Expr


class _Use(NamedTuple):
    """A row of `scan` has no effect unless it meets `conditions`."""

    scan: SubplanScan
    conditions: Sequence[Expr]
    required: bool  # without its rows, a shard has none to give


def deliveries(
    context: Context, block: Block, shards: Sequence[str]
) -> tuple[dict[Subplan, Route], tuple[Subplan, ...]]:
    """For a block that each of `shards` runs on its own rows: an Exchange's routes and required."""
    subplans = subplans_in(block)
    if not subplans or block.is_set_operation or not block.rows.distribution.spread:
        return {}, ()
    filters, keys = block.conditions, routable_keys(context, block.rows.distribution, block.items)
    for inner in (item.block for item in block.items if isinstance(item, SubqueryScan)):
        if inner.batched and inner.rows.distribution.on_shards:
            filters += inner.conditions
            keys |= routable_keys(context, inner.rows.distribution, inner.items)
    routes: dict[Subplan, Route] = {}
    needed = []
    for scan, conditions, is_required in _uses(block, filters):
        if subplans.count(scan.subplan) > 1:
            continue
        needed += [scan.subplan] * is_required
        for (source, name), other in equalities(conditions):
            known = routes.get(scan.subplan)
            if source is scan.source and other in keys and not (known and known.locator is BY_NAME):
                column = source.names.index(name)
                if compare_alike(scan.subplan.columns[column].type, keys[other].key_type):
                    routes[scan.subplan] = Route(column, keys[other], (*shards,))
    return routes, (*needed,)


def routable_keys(
    context: Context, rows: Distribution, items: object
) -> dict[Term, Locator | ByName]:
    """The columns of `items` whose value tells which shard the row is on."""
    keys: dict[Term, Locator | ByName] = {}
    for key in rows.keys:
        if key.family == SHARD and isinstance(key.column, tuple) and not context.isolated:
            keys[key.column] = BY_NAME
        tables = [s.table for s in tables_in(items) if s.table.placement is key.family]
        locators = list(map(context.catalog.locator, tables))
        if isinstance(key.column, tuple) and locators and (first := locators[0]):
            if all(other and compare_alike(first.key_type, other.key_type) for other in locators):
                keys[key.column] = first
    return keys


def _uses(block: Block, filters: list[Expr]) -> Iterator[_Use]:
    for item in block.items:
        yield from _uses_in_item(item, filters, is_required=True)
    for condition in block.conditions:
        link = negated(condition) or condition
        if isinstance(link, SubLink) and link.origin is LinkOrigin.SEMI_JOIN:
            inner = link.block
            yield from _uses_in_item(
                inner.items[0], inner.conditions, is_required=link is condition
            )


def _uses_in_item(item: FromItem, conditions: list[Expr], *, is_required: bool) -> Iterator[_Use]:
    match item:
        case SubplanScan(sent=True):
            yield _Use(item, conditions, is_required)
        case Join(kind="inner"):
            for side in (item.left, item.right):
                yield from _uses_in_item(
                    side, conditions + item.conditions, is_required=is_required
                )
        case Join(kind="left"):
            yield from _uses_in_item(item.left, conditions, is_required=is_required)
            if isinstance(item.right, SubplanScan):
                yield from _uses_in_item(item.right, item.conditions, is_required=False)
