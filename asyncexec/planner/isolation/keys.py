"""Which columns of a statement's tables hold a tenant's own ids."""

from collections.abc import Iterator, Sequence

from asyncexec.catalog.ancestry import references
from asyncexec.catalog.catalog import Catalog
from asyncexec.planner.logical.block import Block, SetOp
from asyncexec.planner.logical.conditions import equated
from asyncexec.planner.logical.expressions import identity_of, kind_of, parsed
from asyncexec.planner.logical.operators import Values
from asyncexec.planner.logical.relations import Join, Leaf
from asyncexec.planner.logical.sources import SHARD, Source, TableSource, Term
from asyncexec.planner.logical.subqueries import CteScan, Form, SubLink, SubqueryScan
from asyncexec.planner.logical.tree import Expr, find, walk

Keys = list[frozenset[str]]


def keys_of(catalog: Catalog, block: Block, sources: Sequence[TableSource]) -> dict[Source, Keys]:
    """The declared ones, and the columns that the statement itself uses as foreign keys."""
    declared: dict[Source, Keys] = {source: [*_declared(catalog, source)] for source in sources}
    found = {source: [*keys] for source, keys in declared.items()}
    leaves = {leaf.source: leaf for leaf in find(block, Leaf)}

    def origins(value: Expr) -> Iterator[Term]:
        if (term := identity_of(value)) is None:
            if kind_of(value) == "TypeCast":
                yield from origins(parsed(value)[1]["arg"])
            return
        leaf, (source, name) = leaves.get(term[0]), term
        if source in declared:
            yield term
        elif isinstance(leaf, SubqueryScan | CteScan) and name in source.names:
            inner = leaf.block if isinstance(leaf, SubqueryScan) else leaf.body
            for output in outputs_at(inner, source.names.index(name)) if inner else ():
                yield from origins(output)

    def is_an_id(term: Term) -> bool:
        source, name = term
        return frozenset([name]) in declared[source] or (name == "id" and not declared[source])

    for sides in _compared(block):
        terms = [term for side in sides for term in origins(side)]
        if len(terms) > 1 and any(map(is_an_id, terms)):
            for source, name in terms:
                found[source].append(frozenset([name]))
    return {source: [*dict.fromkeys([frozenset([SHARD]), *keys])] for source, keys in found.items()}


def _declared(catalog: Catalog, source: TableSource) -> Iterator[frozenset[str]]:
    """A foreign key to a table that the tenants share holds no id of theirs."""
    table, visible = source.table, {real: name for name, real in source.real_names.items()}
    if primary := [name for name, column in table.columns.items() if column.in_primary_key]:
        yield frozenset(map(visible.__getitem__, primary))
    for shard in {r.foreign_keys.declared: name for r, name in table.holders.items()}.values():
        for reference in references(catalog, table.on([shard])):
            yield frozenset(map(visible.__getitem__, reference.key.columns))


def _compared(block: Block) -> Iterator[Sequence[Expr]]:
    for node in walk(block):
        if isinstance(node, Join):
            yield from filter(None, map(equated, node.using_equalities))
        elif isinstance(node, SubLink) and node.form is Form.ANY and node.operator in ((), ("=",)):
            for position, value in enumerate(node.tested_values):
                yield [value, *outputs_at(node.block, position)]
        elif sides := equated(node):
            yield sides


def outputs_at(block: Block, position: int) -> Iterator[Expr]:
    if isinstance(block.leaf, Values):
        yield from (row[position] for row in block.leaf.rows if position < len(row))
    elif isinstance(block.leaf, SetOp):
        for branch in block.leaf.branches:
            yield from outputs_at(branch, position)
    elif block.names is not None:
        yield from block.outputs[position : position + 1]
