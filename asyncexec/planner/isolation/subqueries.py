"""Keeps a row from being compared with another tenant's rows in a subquery."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain, combinations, product

from asyncexec.planner.isolation.carriers import symbol_of
from asyncexec.planner.isolation.labels import Labels, Shape, in_byte_order, label_of, same_tenant
from asyncexec.planner.isolation.outputs import labelled, selected
from asyncexec.planner.logical.conditions import equals
from asyncexec.planner.logical.expressions import expression, identity_of, items_of, parsed
from asyncexec.planner.logical.operators import Project
from asyncexec.planner.logical.plan import is_volatile
from asyncexec.planner.logical.sources import SHARD, Aliases, Level, Term
from asyncexec.planner.logical.subqueries import Form, SubLink
from asyncexec.planner.logical.tree import Expr
from asyncexec.sql.tree import without

MATCHES = frozenset({"=", "<>", "@>", "<@", "&&"})  # they look for equal values
ORDERS = frozenset({"<", "<=", ">", ">="})
_COMPARISONS = MATCHES | ORDERS
_NULL_SAFE = ("AEXPR_DISTINCT", "AEXPR_NOT_DISTINCT")
_EITHER_WAY = "($1 >= $2 AND $1 <= $3 OR $1 >= $3 AND $1 <= $2)"
_WITH_OPERATORS = {
    "AEXPR_BETWEEN": "$1 >= $2 AND $1 <= $3",
    "AEXPR_NOT_BETWEEN": "NOT ($1 >= $2 AND $1 <= $3)",
    "AEXPR_BETWEEN_SYM": _EITHER_WAY,
    "AEXPR_NOT_BETWEEN_SYM": f"NOT {_EITHER_WAY}",
    "AEXPR_NULLIF": "CASE WHEN $1 = $2 THEN NULL ELSE $1 END",
}


def operator_of(node: Expr) -> str | None:
    """Of a comparison. IS DISTINCT FROM and NOT IN count as `<>`."""
    kind, fields = parsed(node)
    if kind != "A_Expr" or "lexpr" not in fields or fields["kind"] == "AEXPR_NULLIF":
        return None
    name = "<>" if fields["kind"] == "AEXPR_DISTINCT" else symbol_of(node)
    return name if name in _COMPARISONS else None


def as_comparisons(node: Expr) -> tuple[list[Expr], Expr] | None:
    """Of a form that compares values with no operator: those, and the same with operators."""
    kind, fields = parsed(node)
    if kind == "CaseExpr" and "arg" in fields:
        whens = [each["CaseWhen"] for each in fields["args"]]
        tests = [{"CaseWhen": w | {"expr": equals(fields["arg"], w["expr"])}} for w in whens]
        values = [fields["arg"], *(when["expr"] for when in whens)]
        return values, {kind: without(fields, "arg") | {"args": tests}}
    if kind != "A_Expr" or (form := _WITH_OPERATORS.get(fields["kind"])) is None:
        return None
    values = [fields["lexpr"], *(items_of(fields["rexpr"]) or [fields["rexpr"]])]
    return values, expression(form, *values)


def correlated_by_key(
    labels: Labels, values: Sequence[Expr], outer: Collection[Term]
) -> tuple[Term, Term] | None:
    """Of operands that bring ids of two blocks together: the inner column, and the outer."""
    if not outer or not labels.keys_in(values, outer):
        return None
    sides = [*map(labels.terms_in, values)]
    across = (pair for two in combinations(sides, 2) for pair in product(*two))
    beside = combinations([key[0].term for key in labels.keys_in(values, outer)], 2)
    pair = next(((a, b) for a, b in chain(across, beside) if a[0].level is not b[0].level), None)
    if pair is None or SHARD in (pair[0][1], pair[1][1]):
        return None
    return pair[::-1] if pair[0][0].level.depth < pair[1][0].level.depth else pair


def is_null_safe(node: Expr) -> bool:
    return parsed(node)[1]["kind"] in _NULL_SAFE


def compared_in_tenant(node: Expr, same: Expr) -> Expr:
    """Different tenants' ids are unequal, and have no order."""
    fields = parsed(node)[1]
    if fields["kind"] in _NULL_SAFE:  # NULL is no tenant's id
        same = expression("$1 OR $2 IS NULL", same, fields["lexpr"])
    # `>=` is OR NOT, except that a comparison with NULL stays unknown.
    form = "$1 >= $2" if operator_of(node) == "<>" else "$1 AND $2"
    return expression(form, node, same)


def member_in_tenant(
    labels: Labels, link: SubLink, shape: Shape, level: Level, aliases: Aliases
) -> SubLink:
    """For IN, whose rows have this `shape`. It stands in a block of this `level`."""
    values, traits = link.tested_values, shape.traits
    ids = [key[0].term for key in labels.keys_in(values)]
    if (term := next(iter(ids or labels.terms_in(values)), None)) is None:
        return link
    witnessed = traits.always or any(n in traits.witnesses for n in range(len(values)))
    if not (witnessed and labels.is_witness(term)):
        block, source = selected(link.block, shape, aliases)
        outer = labels.of(term[0], block.level)
        assert outer is not None
        return replace(link, block=block.where([same_tenant(label_of(source), outer, sure=False)]))
    if labels.is_certain(term[0]):
        traits.note_same_tenant(labels.traits[term[0]])
    args = [*values, labels.of(term[0], level)]
    tested = {"RowExpr": {"args": args, "row_format": "COERCE_IMPLICIT_CAST"}}
    return replace(link, tested=tested, block=labelled(link.block, shape))


def equal_in_tenant(
    labels: Labels,
    node: Expr,
    value: Expr,
    link: SubLink,
    shape: Shape,
    level: Level,
    aliases: Aliases,
) -> Expr:
    """For `value = (SELECT id …)`, or `<>`."""
    terms, operator = labels.terms_in(value), operator_of(node)
    if not terms or not (shape.traits.keys or labels.keys_in([value])):
        return node
    if link.block.counted or not link.block.is_closed or is_volatile(link):
        # A second run might choose another row, so the pair is compared at once.
        among = SubLink(Form.ANY, link.block, value, ("=",))
        equal: Expr = member_in_tenant(labels, among, shape, level, aliases)
        if is_null_safe(node) or operator == "<>":
            # The planner knows a subquery by its level, so a second use needs one of its own.
            again = SubLink(Form.VALUE, selected(link.block, shape, aliases)[0])
            form = (
                "CASE WHEN $1 IS NULL THEN $2 IS NULL ELSE $3 IS TRUE END"
                if is_null_safe(node)
                else "CASE WHEN $1 IS NOT NULL AND $2 IS NOT NULL THEN $3 END"
            )
            equal = expression(form, value, again, equal)
        return expression("NOT $1", equal) if operator == "<>" else equal
    ours = labels.of(terms[0][0], level)
    assert ours is not None
    sure = labels.is_witness(identity_of(value)) and (
        shape.traits.always or 0 in shape.traits.witnesses
    )
    sure &= not is_null_safe(node)
    return compared_in_tenant(node, same_tenant(ours, _label(link, shape, aliases), sure=sure))


def ordered_by_tenant(
    labels: Labels,
    node: Expr,
    value: Expr,
    link: SubLink,
    shape: Shape,
    level: Level,
    aliases: Aliases,
) -> Expr:
    """For `id > (SELECT id …)` and its kin. Labels order equal ids, as in ORDER BY."""
    keys = labels.keys_in([value]) if identity_of(value) else ()
    if not (keys and shape.traits.keys and link.block.is_closed) or is_volatile(link):
        return node
    ours, fields = labels.of(keys[0][0].term[0], level), parsed(node)[1]
    assert ours is not None
    pair = [in_byte_order(ours), _label(link, shape, aliases)]
    symbol, sides = symbol_of(node), (fields["lexpr"], fields["rexpr"])
    form = f"$1 {symbol[0]}= $2 AND ($1 <> $2 OR coalesce($3 {symbol} $4, {'=' in symbol}))"
    return expression(form, *sides, *(pair if sides[1] is link else reversed(pair)))


def _label(link: SubLink, shape: Shape, aliases: Aliases) -> SubLink:
    """Of the one row that it finds."""
    block, source = selected(link.block, shape, aliases)
    label = label_of(source)
    return SubLink(Form.VALUE, replace(block.with_(Project((label,))), names=(label.name,)))
