"""Parts of a query that have become nodes, and how the rest of the query refers to them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from asyncexec.planner.bound import Binding, Block, Cte, Source, outputs
from asyncexec.planner.namespace import bound_column
from asyncexec.planner.places import Place
from asyncexec.planner.writer import Piece
from asyncexec.sql.deparse import hole
from asyncexec.sql.tree import Tree, integer, select, target, walk, without

ALIAS = "_rows"


class Candidate(NamedTuple):
    """A query that can run by itself, as the rules see it."""

    query: Tree
    rows: Place | None  # of its FROM and WHERE
    body: Place | None  # of all but its ORDER BY and LIMIT


class Split(NamedTuple):
    """What each shard runs, and the query that finishes the work, given a FROM."""

    on_shards: Tree
    finish: Tree
    reason: str  # for which it may need Evaluate


def input_column(position: int, block: Block) -> Tree:
    name = f"c{position}"
    return bound_column(Binding(Source(ALIAS, block), name), ALIAS, name)


def reading(piece: Piece, finish: Tree) -> Tree:
    return finish | {"fromClause": [hole(piece, ALIAS)]}


def as_query(piece: Piece, names: Sequence[str]) -> Tree:
    block = Block(0, names=list(names))
    targets = [target(input_column(i, block), name) for i, name in enumerate(names)]
    return reading(piece, select(targetList=targets, _block=block, _piece=piece))


def renamed_targets(query: Tree, rewrite: Callable[[Tree], Tree]) -> list[Tree]:
    named = zip(outputs(query), query["_block"].names, strict=True)
    return [target(rewrite(value), name) for value, name in named]


def ordinal(position: int) -> Tree:
    return {"A_Const": integer(position + 1)["A_Const"] | {"_output": position}}


def shard_query(query: Tree, values: Sequence[Tree], **clauses: object) -> Tree:
    """`values`, from the FROM and WHERE of `query`."""
    block = Block(query["_block"].depth, names=[f"c{i}" for i in range(len(values))])
    kept = {name: query.get(name) for name in ("withClause", "fromClause", "whereClause")}
    targets = [target(value) for value in values]
    return without_unused_ctes(select(**kept, **clauses, targetList=targets, _block=block))


def without_unused_ctes(query: Tree) -> Tree:
    if "withClause" not in query:
        return query
    definitions = {node["CommonTableExpr"]["_cte"]: node for node in query["withClause"]["ctes"]}
    body = without(query, "withClause")
    used: set[Cte] = set()
    pending = [body]
    while pending:
        for kind, fields in walk(pending.pop()):
            if kind == "RangeVar" and (cte := fields["_cte"]) in definitions and cte not in used:
                used.add(cte)
                pending.append(definitions[cte])
    kept = [node for cte, node in definitions.items() if cte in used]
    return body | {"withClause": query["withClause"] | {"ctes": kept}} if kept else body
