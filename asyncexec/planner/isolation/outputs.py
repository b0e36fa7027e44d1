"""Makes subqueries pass their rows' labels on, but only those whose labels are used."""

from dataclasses import replace

from asyncexec.planner.isolation.labels import LABEL, Shape, Traits, label_of, refusal
from asyncexec.planner.logical.block import Block, Cte, SetOp, stacked
from asyncexec.planner.logical.builders import subquery_scan
from asyncexec.planner.logical.expressions import ColumnRef, expression
from asyncexec.planner.logical.operators import Project, Values
from asyncexec.planner.logical.relations import From
from asyncexec.planner.logical.sources import Aliases, Binding, CteName, Level, Source, column_names
from asyncexec.planner.logical.subqueries import CteScan, SubqueryScan
from asyncexec.planner.logical.tree import Expr, find, transform, transform_parts

_NO_TENANT = expression("NULL::text")


def labelled(block: Block, shape: Shape | None) -> Block:
    """With its rows' labels as one more output."""
    leaf, label = block.leaf, (shape and shape.label) or _NO_TENANT
    names = None if block.names is None else (*block.names, LABEL)
    if isinstance(leaf, SetOp):
        shapes = shape.branches if shape else [None] * len(leaf.branches)
        leaf = replace(leaf, branches=tuple(map(labelled, leaf.branches, shapes)))
    elif isinstance(leaf, Values):
        leaf = Values(tuple((*row, label) for row in leaf.rows))
    else:
        project = block.find(Project) or Project(())
        given = [name for _, name in project.labelled]
        block = block.with_(Project((*project.values, label), (*given, LABEL)))
    return replace(block, root=stacked(leaf, block.operators), names=names)


def selected(block: Block, shape: Shape, aliases: Aliases) -> tuple[Block, Source]:
    """Its own outputs, from a subquery that has its labels too; and that subquery."""
    if block.names is None:
        raise unknown_columns()
    level = Level(block.level.depth, block.level.outermost)
    names = column_names(len(block.names))
    source = Source(aliases.new("labelled"), [*names, LABEL], level)
    level.sources.append(source)
    source.used.update(source.names)
    item = subquery_scan(replace(labelled(block, shape), ctes=None), source)
    values = tuple(ColumnRef(Binding(source, name), (source.alias, name)) for name in names)
    project = Project(values, block.names, input=From((item,)))
    return Block(project, block.names, level, block.ctes), source


def by_name(traits: Traits, source: Source) -> Traits:
    """Those of a block's outputs, as the traits of the source that reads it."""
    names = dict[object, str](enumerate(source.names))
    return replace(
        traits,
        keys=[frozenset(map(names.get, key)) for key in traits.keys],
        witnesses={*map(names.get, traits.witnesses)},
        required={*map(names.get, traits.required)},
    )


def unknown_columns() -> Exception:
    return refusal(
        "a row's tenant cannot be passed on beside a whole row, or a * whose columns only a "
        "server knows",
        "List the columns instead.",
    )


def with_labels_passed_on(
    root: Block, shapes: dict[Source | CteName, Shape], forced: set[CteName]
) -> Block:
    """`shapes` are of the subqueries and common table expressions that could pass them on."""
    wanted: set[Source | CteName] = {*forced}

    def add(node: Expr) -> Expr | None:
        if isinstance(node, SubqueryScan) and node.source in wanted:
            inner = transform_parts(node, add)
            _widen(node.source.names if node.block.names is not None else [])
            return replace(inner, block=labelled(inner.block, shapes[node.source]))
        if isinstance(node, Cte) and node.name in wanted:
            if node.name.columns is None:
                raise unknown_columns()
            _widen(node.name.columns)
            return replace(node, body=labelled(transform(node.body, add), shapes[node.name]))
        if isinstance(node, CteScan) and node.cte in wanted:
            _widen(node.source.names)
        return None

    while True:
        ctes = {scan.source: scan.cte for scan in find(root, CteScan)}
        used = {c.source for c in find(root, ColumnRef) if c.term == label_of(c.source).term}
        wanted |= {ctes.get(source, source) for source in used} & shapes.keys()
        if not wanted:
            break
        root = transform(root, add)
        shapes = {each: shape for each, shape in shapes.items() if each not in wanted}
        wanted.clear()
    for source in used:
        source.used.add(label_of(source).name)
    for column in find(root, ColumnRef):
        for source in column.binding.rivals:
            widened = source in used or LABEL in source.names
            if widened and (column.star or column.name == source.alias):
                raise unknown_columns()
    return root


def _widen(names: list[str]) -> None:
    """Once, though the rewriting may have put a subquery in two places."""
    if LABEL not in names:
        names.append(LABEL)
