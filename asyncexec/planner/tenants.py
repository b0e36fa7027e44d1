"""Keeps tenants apart: mixing their rows must never be an accident."""

from collections.abc import Iterator

from asyncexec.catalog.catalog import Catalog
from asyncexec.errors import Option, Phrase, PlanError, UnsupportedError
from asyncexec.planner.logical.block import Block, Cte, SetOp
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.distribution import Distribution
from asyncexec.planner.logical.expressions import Call, identity_of
from asyncexec.planner.logical.plan import own_calls, own_nodes, tables_in
from asyncexec.planner.logical.relations import (
    FunctionScan,
    Join,
    Scan,
    leaves,
    never_null_extended,
)
from asyncexec.planner.logical.sources import SHARD, CteName, TableSource
from asyncexec.planner.logical.subqueries import CteScan, SubqueryScan, with_recursions_linked
from asyncexec.planner.logical.tree import Expr, find, walk
from asyncexec.planner.logical.writes import Insert, without_source


def are_kept_apart(catalog: Catalog) -> bool:
    """Whether the shards are tenants whose rows the user has not agreed to mix."""
    isolated = catalog.options.isolated
    return catalog.shards.are_tenants if isolated is None else bool(isolated)


def refuse_mixing(bound: Bound) -> None:
    """For tenants about which `isolated` says nothing."""
    for block in find(with_recursions_linked(bound.block), Block):
        if block.is_set_operation:
            continue
        own = own_nodes(without_source(block).root)
        parts = [node for node in own if isinstance(node, Block | CteScan | Scan)]
        tables = [[source.table for source in part.tables if source.sharded] for part in parts]
        if sum(map(bool, tables)) < 2 or all(t.named_shard for part in tables for t in part):
            continue
        if block.row_distribution.on_shards:
            continue
        names = ", ".join(dict.fromkeys(table.name for part in tables for table in part))
        raise PlanError(
            f"this query would combine rows of different tenants (in {names})",
            hint=Phrase(
                "Connect with ",
                Option.ISOLATED_JOINS,
                " to pair rows only within a tenant. ",
                Option.ISOLATED,
                " also runs each subquery once in each tenant, and ",
                Option.NOT_ISOLATED,
                " pairs any rows. Or join on _shard too.",
            ),
        )


def require_a_tenant(bound: Bound, block: Block, shard: str) -> None:
    """For a block that is to run under the names of `shard`, whosever rows it is given."""
    if bound.tenants != {shard}:
        for name in filter(None, (call.needs_tenant for call in block.calls)):
            raise UnsupportedError(
                f"{name} means something else in each tenant, and here it is in none of them",
                sqlstate="0A000",
                hint=Phrase(
                    "Name the tenant with ",
                    Option.ONLY,
                    ", or use it in a subquery in FROM that reads a "
                    "tenant's table. Give a shared sequence or table its schema, and list a "
                    "function that gives the same in every tenant in trusted_functions.",
                ),
            )


def is_shard_name(node: Expr) -> bool:
    """Whether it is a table's `_shard`."""
    source, name = identity_of(node) or (None, "")
    return isinstance(source, TableSource) and name == SHARD and SHARD not in source.names


def has_tenants_rows(block: Block) -> bool:
    """Whether its own rows come from the tenants, so that it runs within each."""
    return any(isinstance(s, Call) or s.of_tenants for s in _row_sources(block, set()))


def reads_tenants(root: object) -> bool:
    """Whether any block in it has."""
    return any(map(has_tenants_rows, find(root, Block)))


def mark_outermost_blocks(bound: Bound) -> None:
    """With `isolated=True`, the subqueries of a block that is in no tenant are outermost too."""
    insert = bound.block.find(Insert)
    source = insert.source if insert else None
    if bound.write and not source and not bound.write.target.of_tenants:
        _refuse_mixing_in_a_shared_write(bound.block)
    # The tables of a common table expression are wanted in the tenants of all who refer to it.
    shared = {inner.level for cte in find(bound.block, Cte) for inner in find(cte, Block)}
    pending = [bound.block]
    while pending:
        block = pending.pop()
        if block.is_set_operation or not has_tenants_rows(block):
            pending += block.subqueries
            continue
        bound.called_on.update(_called_on(block) or ())
        if block.level.outermost and block.level not in shared and block.is_closed:
            for inner in find(block, Block):
                inner.level.outermost = None if inner is block else block.level
        pending += [source] if source and block is bound.block else []


def groups_lie_within_tenants(block: Block) -> bool:
    """Whether all its groups and windows are by `_shard`."""
    labels = {
        (source, SHARD)
        for source in never_null_extended(block.items)
        if len(source.table.holders) == len(source.table.relations) > 1
        and SHARD not in source.names
    }
    return all(labels.intersection(map(identity_of, group)) for group in block.groupings())


def isolated_distribution(block: Block) -> Distribution | None:
    """The tenants in each of which a block's FROM, WHERE and subqueries run by themselves."""
    if (called_on := _called_on(block)) is not None:
        if not called_on:
            raise PlanError("no tenant has all the functions of this query", sqlstate="42883")
        return Distribution.over(called_on)
    tables = [source.table for source in block.tables if source.table.relations]
    sharded = [table for table in tables if not table.replicated]
    if all(table.named_shard for table in sharded):
        return None
    candidates = dict.fromkeys(shard for table in sharded for shard in table.relations)
    # Tenants that see the very same tables count once.
    by_relations: dict[object, str] = {}
    own = [table for table in sharded if len(table.holders) == len(table.relations)]
    in_from = {source.table for source in tables_in(block.items)}
    own.sort(key=lambda table: table not in in_from)
    joins = {join.kind for join in find(block, Join)}
    # Otherwise a tenant that lacks one of the tables has no rows to give.
    may_have_rows = bool(block.subqueries or joins - {"inner"})
    for shard in candidates:
        if lacking := [table.name for table in tables if shard not in table.relations]:
            if may_have_rows and (
                shard in (own or sharded)[0].relations or joins & {"right", "full"}
            ):
                raise PlanError(
                    f'relation "{lacking[0]}" does not exist', sqlstate="42P01", shard=shard
                )
            continue
        by_relations.setdefault(tuple(table.relations[shard] for table in sharded), shard)
    if not by_relations:
        raise PlanError("no tenant has all the tables of this query", sqlstate="42P01")
    return Distribution.over(by_relations.values())


def _refuse_mixing_in_a_shared_write(write: Block) -> None:
    """It is in no tenant, and is sent each table that no subquery reads by itself."""
    nodes = walk(write.parts, lambda node: not (isinstance(node, Block) and node.is_closed))
    tables = [node.table for node in nodes if isinstance(node, Scan) and node.source.of_tenants]
    if len(tables) > 1 and any(len(table.holders) > 1 for table in tables):
        raise UnsupportedError(
            Phrase(
                "with ",
                Option.ISOLATED,
                ", a write to a table that tenants share cannot join their tables",
            ),
            sqlstate="0A000",
            hint="Join them in a subquery that does not refer to the written row.",
        )


def _row_sources(block: Block, seen: set[CteName]) -> Iterator[TableSource | Call]:
    """The tables that its rows are made of, and the calls that may read a tenant's."""
    for branch in block.leaf.branches if isinstance(block.leaf, SetOp) else ():
        yield from _row_sources(branch, seen)
    for leaf in reversed([*leaves(block.items)]):
        match leaf:
            case Scan():
                yield leaf.source
            case SubqueryScan():
                yield from _row_sources(leaf.block, seen)
            case CteScan(body=Block() as body) if leaf.cte not in seen:
                seen.add(leaf.cte)
                yield from _row_sources(body, seen)
            case FunctionScan():
                yield from leaf.tenants_calls
    for call in own_calls(block.outputs):
        if call.runs_in is not None and (call.returns_set or call.names_tenant):
            yield call


def _called_on(block: Block) -> list[str] | None:
    """The tenants of a block whose rows come from their functions, if no table tells them."""
    calls = [source for source in _row_sources(block, set()) if isinstance(source, Call)]
    if not calls or any(source.of_tenants for source in block.tables):
        return None
    tables = [source.table for source in block.tables if source.table.relations]
    first, *others = (call.runs_in or () for call in calls)
    wanted = [*map(set, others), *({*table.relations, *table.unread} for table in tables)]
    found = [name for name in first if all(name in names for names in wanted)]
    # Several that are named are like tables on named shards.
    return None if not found and all(call.names_tenant for call in calls) else found
