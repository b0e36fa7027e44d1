"""Works out how a block's outputs bear on the labels of its rows."""

from collections.abc import Sequence
from dataclasses import replace

from asyncexec.planner.isolation.grouping import with_ties_broken
from asyncexec.planner.isolation.labels import Label, Labels, Shape, Traits, label_of, refusal
from asyncexec.planner.isolation.outputs import by_name, selected
from asyncexec.planner.logical.block import Block, SetOp, stacked
from asyncexec.planner.logical.expressions import ColumnRef, OutputRef, expression, identity_of
from asyncexec.planner.logical.operators import Distinct, Limit, Sort
from asyncexec.planner.logical.plan import is_volatile
from asyncexec.planner.logical.sources import SHARD, Aliases
from asyncexec.planner.logical.tree import Expr, signature


def shape_of(labels: Labels, block: Block, label: Label) -> Shape:
    """Of a SELECT whose rows, or groups, have this label."""
    outputs = block.outputs if block.names is not None else ()
    source = label.value.source if isinstance(label.value, ColumnRef) else None
    terms = [*map(identity_of, outputs)]
    keys = [frozenset[object]([n]) for n, value in enumerate(outputs) if labels.keys_in([value])]
    for key in labels.keys_in(outputs):
        if len(key) > 1 and all(each.term in terms for each in key):
            keys.append(frozenset(terms.index(each.term) for each in key))
    # A group has a label only by its keys.
    candidates = {*range(len(outputs))} if not block.aggregated else set().union(*keys)
    witnesses = {n for n, term in enumerate(terms) if n in candidates and labels.is_witness(term)}
    required = {
        position
        for position, term in enumerate(terms)
        if term and term[0] in label.members and not block.has_grouping_sets
        if term[1] in (SHARD, *labels.traits[term[0]].required)
        if term[0] is source or labels.is_certain(term[0])
    }
    inner = labels.traits[source] if source and source.level is block.level else Traits()
    whole_rows = not (block.windowed or block.has_grouping_sets or block.has(Limit, Distinct))
    transparent = inner.transparent and whole_rows
    traits = Traits(keys, label.always, witnesses, required, inner.origin, transparent)
    return Shape(label.value, traits)


def shape_of_branches(shapes: Sequence[Shape | None]) -> Shape | None:
    """Of their rows put together."""
    known = [shape.traits for shape in shapes if shape]
    if not known:
        return None
    keys = [*dict.fromkeys(key for traits in known for key in traits.keys)]
    whole = len(known) == len(shapes)
    columns = {n for traits in known for n in traits.witnesses}
    witnesses = {n for n in columns if whole and all(t.always or n in t.witnesses for t in known)}
    required = set.intersection(*({*traits.required} for traits in known))
    always = whole and all(traits.always for traits in known)
    return Shape(None, Traits(keys, always, witnesses, required), shapes)


def distinct_by_tenant(
    labels: Labels, block: Block, shape: Shape, aliases: Aliases
) -> tuple[Block, Shape]:
    """For DISTINCT or a set operation that must also compare the label, and not return it."""
    sort, limit = block.find(Sort), block.find(Limit)
    positions = {signature(value): n for n, value in reversed([*enumerate(block.outputs)])}
    order = []
    for key in sort.keys if sort else ():
        found = (
            key.value.position
            if isinstance(key.value, OutputRef)
            else positions.get(signature(key.value))
        )
        if found is None:
            return block, shape  # for a server to refuse
        order.append(key.by(OutputRef(found)))
    outer, source = selected(block.without(Sort, Limit), shape, aliases)
    labels.traits[source] = by_name(shape.traits, source)
    outer = with_ties_broken(labels, outer.with_(Sort((*order,)) if order else None, limit))
    return outer, shape_of(labels, outer, Label(label_of(source), shape.traits.always, (source,)))


def compared_by_tenant(
    labels: Labels, block: Block, shape: Shape, aliases: Aliases
) -> tuple[Block, Shape | None]:
    """For a set operation that compares rows. Those that hold no id belong to no tenant."""
    leaf, columns = (
        block.leaf,
        sorted({n for k in shape.traits.keys for n in k if isinstance(n, int)}),
    )
    assert isinstance(leaf, SetOp)
    if not columns:
        return block, None
    for position, operator in enumerate(leaf.operators, 1):
        if not operator.startswith("UNION"):
            if not any(shape.branches[:position]):  # such rows are found in any tenant
                return block, None
            if not all(shape.branches[: position + 1]):
                raise refusal(
                    f"{operator} would compare tenants' ids with values of no tenant",
                    "Use IN or NOT IN instead.",
                )
    branches, shapes = [], []
    for branch, own in zip(leaf.branches, shape.branches, strict=True):
        if own and {*columns}.isdisjoint(own.traits.required):
            branch, own = _labelled_where_ids(branch, own, columns, aliases)
        branches.append(branch)
        shapes.append(own)
    leaf = replace(leaf, branches=tuple(branches))
    whole = shape_of_branches(shapes)
    assert whole is not None
    block = replace(block, root=stacked(leaf, block.operators))
    return distinct_by_tenant(labels, block, whole, aliases)


def _labelled_where_ids(
    block: Block, shape: Shape, columns: Sequence[int], aliases: Aliases
) -> tuple[Block, Shape]:
    label, traits = shape.label, shape.traits
    if label is None or block.names is None or is_volatile(block.outputs) or block.has(Distinct):
        block, source = selected(block, shape, aliases)
        label = label_of(source)
    values: list[Expr] = [block.outputs[n] for n in columns if n < len(block.outputs)]
    tests = " OR ".join(f"${n + 2} IS NOT NULL" for n in range(len(values))) or "false"
    witnesses = [n for n in columns if traits.always or n in traits.witnesses]
    label = expression(f"CASE WHEN {tests} THEN $1 END", label, *values)
    return block, Shape(label, Traits(traits.keys, False, witnesses, traits.required))
