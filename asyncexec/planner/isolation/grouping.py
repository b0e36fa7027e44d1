"""Groups a key, and makes it distinct, together with its label."""

from collections.abc import Sequence
from dataclasses import replace

from asyncexec.planner.isolation.carriers import PICK_A_VALUE
from asyncexec.planner.isolation.labels import Labels, first_of, in_byte_order, refusal
from asyncexec.planner.isolation.strays import check_grouped
from asyncexec.planner.logical.aggregates import function_of
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.expressions import (
    Call,
    ColumnRef,
    Ordering,
    expression,
    fields_of,
    identity_of,
    kind_of,
    parsed,
)
from asyncexec.planner.logical.operators import (
    Distinct,
    Limit,
    Sort,
    group_members,
    members_field,
    resolved,
)
from asyncexec.planner.logical.sources import SHARD, Term
from asyncexec.planner.logical.tree import Expr, signature
from asyncexec.sql.tree import Tree

_IGNORE_REPEATS = PICK_A_VALUE | {"bit_and", "bit_or"}
_RANGE, _OFFSETS = 0x2, 0x7800  # in a window's frameOptions


def grouped_by_tenant(
    labels: Labels, block: Block, keys: Sequence[Expr]
) -> tuple[list[Expr], Expr | None]:
    """The items of its GROUP BY, and the label of its groups."""
    plain = [key for key in keys if kind_of(key) != "GroupingSet"]
    values = [resolved(key, block.outputs) for key in group_members(plain)]
    check_grouped(labels, block.group_keys)
    found = [label] if (label := labels.of_keys(values)) else []
    before: set[Term] = {term for term in map(identity_of, values) if term}

    def in_a_set(key: Expr) -> Expr:
        kind, fields = parsed(key)
        if kind == "GroupingSet":
            members = [*map(in_a_set, fields.get("content", ()))]
            return {kind: fields | {"content": members}} if members else key
        own = [resolved(member, block.outputs) for member in group_members([key])]
        needed = labels.of_keys(own, before)
        before.update(filter(None, map(identity_of, own)))
        if needed is None:
            return key
        found.append(needed)
        members = parsed(key)[1]["args"] if members_field(key) else [key]
        return {"RowExpr": {"args": [*members, needed], "row_format": "COERCE_IMPLICIT_CAST"}}

    items = [in_a_set(key) if kind_of(key) == "GroupingSet" else key for key in keys]
    if label and signature(label) not in map(signature, values):
        items.append(label)
    return items, first_of([*{signature(each): each for each in found}.values()])


def with_distinct_ids(labels: Labels, call: Call) -> Call:
    """For an aggregate with DISTINCT, whose rows may be of several tenants."""
    [value, *_], name = call.fields["args"], function_of(call) or call.name
    if name not in _IGNORE_REPEATS:
        check_grouped(labels, [value])
    label = labels.of_keys([value])
    only_names = all(key[0].term[1] == SHARD for key in labels.keys_in([value]))
    if label is None or only_names or name in _IGNORE_REPEATS:
        return call
    if name != "count":
        raise refusal(
            f"{name}(DISTINCT …) would take equal ids of different tenants for one",
            "Group by _shard too, or make the ids distinct in a subquery.",
        )
    if row := fields_of(value, "RowExpr"):
        counted = {"RowExpr": row | {"args": [*row["args"], label]}}
        return replace(call, fields=call.fields | {"args": [counted]})
    test = expression("$1 IS NOT NULL", value)
    if given := call.fields.get("agg_filter"):
        test = expression("$1 AND $2", given, test)
    if (term := identity_of(value)) and (own := labels.of(term[0])):
        label = own  # no NULL is counted
    changes = {"args": [expression("ROW($1, $2)", value, label)], "agg_filter": test}
    return replace(call, fields=call.fields | changes)


def window_by_tenant(labels: Labels, window: Tree) -> Tree:
    """Equal ids of different tenants are neither in one partition, nor peers in its order."""
    keys, order = window.get("partitionClause", ()), window.get("orderClause", ())
    check_grouped(labels, keys)
    if label := labels.of_keys(keys):
        if signature(label) not in map(signature, keys):
            window = window | {"partitionClause": [*keys, label]}
        if isinstance(label, ColumnRef):
            return window
    values = [key["SortBy"]["node"] for key in order]
    for end in range(1, len(order) + 1):
        label = labels.of_keys(values[:end])
        if label is None or signature(label) in map(signature, values[:end]):
            continue
        frame = window.get("frameOptions", 0)
        if frame & _RANGE and frame & _OFFSETS:  # it takes one key, and measures distances in it
            break
        last = order[end - 1]["SortBy"]
        direction = "SORTBY_DESC" if last.get("sortby_dir") == "SORTBY_DESC" else "SORTBY_DEFAULT"
        own = {"node": in_byte_order(label), "sortby_dir": direction}
        added = {"SortBy": own | {"sortby_nulls": "SORTBY_NULLS_DEFAULT"}}
        return window | {"orderClause": [*order[:end], added, *order[end:]]}
    return window


def distinct_on_tenant(labels: Labels, block: Block, distinct: Distinct) -> Block:
    """ORDER BY must start with the items of DISTINCT ON."""
    values = [resolved(key, block.outputs) for key in distinct.on]
    check_grouped(labels, values)
    known, label = {*map(signature, values)}, labels.of_keys(values)
    if label is None or signature(label) in known:
        return block
    label, order = in_byte_order(label), [*block.order]
    others = (
        n
        for n, key in enumerate(order)
        if signature(resolved(key.value, block.outputs)) not in known
    )
    if (position := next(others, None)) is not None:
        order.insert(position, Ordering(label))
    return block.with_(Distinct((*distinct.on, label)), Sort((*order,)) if order else None)


def with_ties_broken(labels: Labels, block: Block) -> Block:
    """An order by ids is total on one server, and a page of rows relies on that."""
    if not block.has(Limit) or block.has(Distinct) or not block.is_select:
        return block
    values = [resolved(key.value, block.outputs) for key in block.order]
    label = labels.of_keys(values)
    if label is None or signature(label) in map(signature, values):
        return block
    return block.with_(Sort((*block.order, Ordering(in_byte_order(label)))))
