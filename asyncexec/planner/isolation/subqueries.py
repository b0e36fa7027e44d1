"""Keeps a row from being compared with another tenant's rows in a subquery."""

from collections.abc import Collection
from dataclasses import replace

from asyncexec.planner.isolation.labels import Labels, Shape, label_of, same_tenant
from asyncexec.planner.isolation.outputs import labelled, selected
from asyncexec.planner.logical.expressions import expression, identity_of, parsed
from asyncexec.planner.logical.operators import Project
from asyncexec.planner.logical.plan import is_volatile
from asyncexec.planner.logical.sources import SHARD, Aliases, Level, Term
from asyncexec.planner.logical.subqueries import Form, SubLink
from asyncexec.planner.logical.tree import Expr
from asyncexec.sql.tree import strings

_COMPARISONS = frozenset({"=", "<>", "<", "<=", ">", ">="})


def operator_of(node: Expr) -> str | None:
    """Of a comparison. IS DISTINCT FROM and NOT IN count as `<>`."""
    kind, fields = parsed(node)
    if kind != "A_Expr" or "lexpr" not in fields or fields["kind"] == "AEXPR_NULLIF":
        return None
    name = "<>" if fields["kind"] == "AEXPR_DISTINCT" else strings(fields["name"])[-1]
    return name if name in _COMPARISONS else None


def correlated_by_key(
    labels: Labels, node: Expr, outer: Collection[Term]
) -> tuple[Term, Term] | None:
    """Of a comparison between ids of two blocks: the inner one's column, and the outer one's."""
    sides = [parsed(node)[1][side] for side in ("lexpr", "rexpr")]
    left, right = map(labels.terms_in, sides)
    pairs = ((a, b) for a in left for b in right if a[0].level is not b[0].level)
    pair = next(pairs, None)
    if pair is None or SHARD in (pair[0][1], pair[1][1]) or not labels.keys_in(sides, outer):
        return None
    return pair[::-1] if pair[0] in outer and pair[1] not in outer else pair


def compared_in_tenant(node: Expr, same: Expr) -> Expr:
    """Different tenants' ids are unequal, and have no order."""
    fields = parsed(node)[1]
    if fields["kind"] in ("AEXPR_DISTINCT", "AEXPR_NOT_DISTINCT"):  # NULL is no tenant's id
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
        among = SubLink(Form.ANY, link.block, value, (operator or "=",))
        return member_in_tenant(labels, among, shape, level, aliases)
    block, source = selected(link.block, shape, aliases)
    theirs = replace(block.with_(Project((label_of(source),))), names=(label_of(source).name,))
    ours = labels.of(terms[0][0], level)
    assert ours is not None
    sure = labels.is_witness(identity_of(value)) and (
        shape.traits.always or 0 in shape.traits.witnesses
    )
    return compared_in_tenant(node, same_tenant(ours, SubLink(Form.VALUE, theirs), sure=sure))
