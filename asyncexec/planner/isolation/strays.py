"""Refuses to compare or group a *stray*: an id that has been parted from its row's label.

An array of several tenants' ids holds strays, and so does a `lag` from one tenant's row to
another's. They may be returned, ordered and computed with.
"""

from collections.abc import Iterable, Sequence

from asyncexec.planner.isolation.labels import Labels, Rewritten, refusal
from asyncexec.planner.logical.subqueries import SubLink
from asyncexec.planner.logical.tree import Expr


def check_compared(labels: Labels, sides: Sequence[Expr]) -> None:
    """For a test of equality. Beside a constant, a stray means what any id does."""
    for cause in filter(None, map(labels.stray_in, sides)):
        if sum(bool(labels.stray_in(side) or labels.terms_in(side)) for side in sides) > 1:
            raise lost(cause, "compared")


def check_found(labels: Labels, values: Sequence[Expr], found: Rewritten) -> None:
    """For values that are compared with a subquery's outputs."""
    outputs = labels.stray_outputs[found.block.level]
    for position, value in enumerate(values):
        ours, theirs = labels.stray_in(value), outputs.get(position)
        if ours and (theirs or found.shape):
            raise lost(ours, "compared")
        if theirs and labels.terms_in(value):
            raise lost(theirs, "compared")


def check_grouped(labels: Labels, keys: Sequence[Expr]) -> None:
    """For GROUP BY, PARTITION BY and DISTINCT."""
    for cause in filter(None, map(labels.stray_in, _splitting(labels, keys))):
        raise lost(cause, "grouped or made distinct")


def lost(cause: str, use: str) -> Exception:
    return refusal(
        f"the ids from {cause} have lost their tenants, so they cannot be {use}",
        "Use a join or IN (SELECT …) instead, or add _shard to the GROUP BY or PARTITION BY "
        "that they come from.",
    )


def _splitting(labels: Labels, keys: Sequence[Expr]) -> Iterable[Expr]:
    """Without the subqueries whose value the other keys decide."""
    grouped = {key[0].term[0] for key in labels.keys_in(keys)}
    return (
        key
        for key in keys
        if not isinstance(key, SubLink)
        or not grouped.issuperset(source for source, _ in key.block.outer_terms)
    )
