"""Whether the rows that a function reads lie on the shard that calls it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.expressions import Reach, identity_of
from asyncexec.planner.logical.relations import Leaf, Scan, keys_of
from asyncexec.planner.logical.sources import Source, TableSource, Term
from asyncexec.planner.logical.subqueries import CteScan, SubqueryScan
from asyncexec.planner.logical.tree import find

Stored = tuple[TableSource, str]  # a column of a table


class Lineage:
    """Follows the columns of some blocks through their subqueries, to the tables that they scan."""

    def __init__(self, root: object) -> None:
        self._leaves: dict[Source, Leaf] = {leaf.source: leaf for leaf in find(root, Leaf)}

    def stored(self, term: Term | None) -> Stored | None:
        """The column of which it is a copy, unless it is NULL."""
        while term is not None:
            source, name = term
            match self._leaves.get(source):
                case Scan() as scan:
                    return None if scan.reads_files else (scan.source, name)
                case SubqueryScan(block=block) | CteScan(body=Block() as block) if (
                    source.names.count(name) == 1 and len(block.outputs) == len(source.names)
                ):
                    term = identity_of(block.outputs[source.names.index(name)])
                case _:
                    return None
        return None

    def is_local(self, reach: Reach, shards: Sequence[str], *, within_tenants: bool) -> bool:
        """For a call that `shards` run. `within_tenants`, only rows of one tenant ever pair."""
        if reach.only_shards and {*shards} <= {*reach.only_shards}:
            return True
        pairs: defaultdict[TableSource, set[tuple[Term, Term]]] = defaultdict(set)
        for column, value in zip(reach.columns, reach.values, strict=True):
            if stored := self.stored(identity_of(value)):
                pairs[stored[0]].add((stored, (reach.source, column)))
        return any(
            source.sharded and (within_tenants or lie_together(source, reach.source, equal))
            for source, equal in pairs.items()
        )


def lie_together(one: TableSource, other: TableSource, equal: Collection[object]) -> bool:
    """Whether their rows are on one shard if these pairs of their columns are `equal`."""
    return keys_of(one).meets(keys_of(other), equal)
