"""What a write reads of other shards is read before it starts, and sent along with it.

The rows to be written or locked are still found by their own shard, which rechecks one that has
changed meanwhile.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

from asyncexec.planner.context import Context
from asyncexec.planner.files.isolated import with_files_sent
from asyncexec.planner.logical.block import Block, With
from asyncexec.planner.logical.builders import as_needed
from asyncexec.planner.logical.distribution import Distribution
from asyncexec.planner.logical.expressions import parsed_nodes
from asyncexec.planner.logical.implications import Filters, take_filters
from asyncexec.planner.logical.operators import Lock
from asyncexec.planner.logical.relations import Scan, leaves
from asyncexec.planner.logical.sources import TableSource
from asyncexec.planner.logical.subqueries import SubLink, relinked, with_ctes
from asyncexec.planner.logical.tree import Expr, find, replace_nodes, walk
from asyncexec.planner.optimizer import Optimizer
from asyncexec.planner.sent_tables import sent_block, with_functions_sent, with_tables_sent
from asyncexec.sql.tree import string_nodes

_REASON = "it reads rows of other shards than those that it writes or locks"
_WRITTEN_ROWS = string_nodes(["excluded", "old", "new"])


async def read_first(
    block: Block,
    optimizer: Optimizer,
    kept: Collection[TableSource],
    fits: Callable[[Distribution], bool],
) -> Block:
    """As little as it takes for its rows' distribution to fit, if anything can. `kept` stay."""
    placements = {source.table.placement for source in kept} - {None}
    if not fits(block.row_distribution):
        optimizer.context.require_sending(_REASON)
        block = await _with_subqueries_sent(block, optimizer, kept)
        block = await with_functions_sent(optimizer, block)
    if not fits(block.row_distribution):
        block = await _with_others_sent(
            block, optimizer, lambda s: s in kept or s.table.placement in placements
        )
    if not fits(block.row_distribution):
        block = await _with_others_sent(block, optimizer, lambda s: s in kept)
    # What reads a common table expression can run by itself once that has been sent.
    for _ in block.ctes.definitions if block.ctes else ():
        if not fits(block.row_distribution) and (ctes := _ctes_anywhere(optimizer.context, block)):
            block = await _with_subqueries_sent(block, optimizer, kept, ctes)
    return block


async def within_each_tenant(block: Block, optimizer: Optimizer) -> Block:
    """With `isolated=True`, only files and tables on a named shard come from elsewhere."""
    block = await with_files_sent(block, optimizer)
    own = block.items[0].tables if block.items and isinstance(block.items[0], Scan) else ()
    return await _with_others_sent(block, optimizer, lambda s: s in own or not s.table.named_shard)


def locked_tables(block: Block) -> list[TableSource]:
    """Those that its own FOR UPDATE, or the like, locks rows of."""
    if (lock := block.find(Lock)) is None:
        return []
    aliases = {alias for clause in lock.clauses for alias in clause.aliases}
    everything = not all(clause.aliases for clause in lock.clauses)
    chosen = [leaf for leaf in leaves(block.items) if everything or leaf.alias in aliases]
    inside = walk(chosen, lambda node: not isinstance(node, SubLink))
    return [node.source for node in inside if isinstance(node, Scan)]


def _ctes_anywhere(context: Context, block: Block) -> With | None:
    """Those that give the same rows wherever they run."""
    definitions = block.ctes.definitions if block.ctes else ()
    found = tuple(each for each in definitions if context.is_anywhere(each.distribution))
    return replace(block.ctes, definitions=found) if block.ctes and found else None


async def _with_subqueries_sent(
    block: Block, optimizer: Optimizer, kept: Collection[TableSource], ctes: With | None = None
) -> Block:
    """Those that need nothing around them but `ctes`."""

    def alone(inner: Block) -> Block:
        return inner if inner.ctes else with_ctes(inner, ctes)

    def runs_alone(node: Expr) -> bool:
        if not isinstance(node, Block) or node.names is None or not alone(node).is_closed:
            return False
        is_elsewhere = not optimizer.context.is_anywhere(node.distribution)
        return is_elsewhere and {*kept}.isdisjoint(node.tables) and not reads_a_written_row(node)

    found = [*walk(block.parts, lambda node: not runs_alone(node))]
    forms = {node.block: node.form for node in found if isinstance(node, SubLink)}
    sent = []
    for inner in found:
        if isinstance(inner, Block) and runs_alone(inner):
            needed = as_needed(alone(inner), forms.get(inner))
            sent.append((inner, await sent_block(optimizer, needed, needed.names or ())))
    return relinked(replace_nodes(block, sent))


async def _with_others_sent(
    block: Block, optimizer: Optimizer, stays: Callable[[TableSource], bool]
) -> Block:
    filters: Filters = defaultdict(list)
    locked: set[TableSource] = set()  # whose rows a copy could not lock
    for inner in find(block, Block):
        filters |= take_filters(inner)[1]
        locked.update(locked_tables(inner))
    scans = [
        (scan, [part for part in filters[scan.source] if not reads_a_written_row(part)])
        for scan in find(block, Scan)
        if scan.source not in locked
        and not (stays(scan.source) or optimizer.context.is_anywhere(scan.distribution))
    ]
    return await with_tables_sent(optimizer, block, scans)


def reads_a_written_row(root: Expr) -> bool:
    """As `excluded`, or RETURNING's `old` or `new`, whose columns are not bound."""
    paths = (fields["fields"] for kind, fields in parsed_nodes(root) if kind == "ColumnRef")
    return any(len(path) > 1 or path[0] in _WRITTEN_ROWS for path in paths)
