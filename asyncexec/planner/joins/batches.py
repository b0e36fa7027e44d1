"""Runs correlated subqueries and lateral items for a batch of outer rows at a time.

The shards run each subquery's own part for all the batch's different values in one statement. The
evaluator then finishes each subquery, for each outer row, over just that row's matches.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence

from asyncexec.nodes.aggregate import Aggregate
from asyncexec.nodes.base import note_estimate
from asyncexec.nodes.in_batches import InBatches
from asyncexec.nodes.project import Project
from asyncexec.planner.bound import (
    Block,
    Source,
    Term,
    hole_value,
    outer_terms,
    substitute,
)
from asyncexec.planner.context import Context, numbered
from asyncexec.planner.joins.graph import Graph
from asyncexec.planner.joins.qualify import qualified
from asyncexec.planner.joins.rows import Brought, Rows
from asyncexec.planner.local_sql import NeedsAServer
from asyncexec.planner.pieces import (
    ALIAS,
    Candidate,
    Plan,
    Split,
    at_most,
    column_of,
    new_query,
    subquery_item,
)
from asyncexec.planner.places import Place
from asyncexec.planner.rules.append_branches import has_untyped_output
from asyncexec.planner.rules.compute_rows import compute_rows
from asyncexec.planner.rules.gather_rows import gather_rows
from asyncexec.planner.rules.split_aggregates import split_aggregates
from asyncexec.planner.type_names import can_be_sent
from asyncexec.planner.writer import Matches, OuterValue, Piece, WithMatches
from asyncexec.sql.deparse import hole
from asyncexec.sql.tree import Tree, transform, walk
from asyncexec.values import types
from asyncexec.values.types import Column

OUTER_ROWS = 4096  # in a batch
REASON = "its subqueries are finished for each outer row"


def late_terms(graph: Graph, wanted: Sequence[Term]) -> list[Term]:
    """The columns of the joined units that the late parts need, to give `wanted`."""
    lateral = [graph.lateral.items, graph.lateral.on] if graph.lateral else []
    used = outer_terms([lateral, graph.late_conditions, list(graph.late_values.values())])
    return [term for term in dict.fromkeys([*wanted, *used]) if graph.owners(column_of(term))]


async def in_batches(
    graph: Graph,
    outer: Brought,
    wanted: Sequence[Term],
    plan: Plan,
    evaluate: Callable[[Tree, str], Awaitable[Piece]],
) -> Piece:
    """The `wanted` columns of the rows that the graph's late parts make of `outer`."""
    context = graph.context
    context.require_sending(REASON)
    if not context.allows("batch_subqueries"):
        raise NeedsAServer
    # The batch's own item is filled in once it is known what the shards give it.
    alias = context.new_alias("outer")
    source = Source(alias, Block(0), [column.name for column in outer.piece.columns])
    values = {
        term: column_of((source, n)) for term, n in zip(outer.terms, source.names, strict=True)
    }
    rows = Rows([{"Hole": hole(None, alias)["Hole"] | {"_source": source}}], [], values)
    if lateral := graph.lateral:
        rows = rows.join(Rows(substitute(lateral.items, values), [], {}), lateral.kind, lateral.on)
    query = rows.with_values(graph.late_values).where(graph.late_conditions).select(wanted)

    query = transform(query, _one_row_for_exists)
    subqueries = list(_to_split(context, query))
    used = [
        term for term in outer_terms([{"SelectStmt": f} for f in subqueries]) if term[0] is source
    ]
    columns = numbered((*outer.piece.columns, *[Column("", types.INT4)] * 2))
    number, batch = context.sharing.stand_in(Piece(outer.piece.node, columns))
    asking = _Asking(context, batch, used, plan)
    finishes = {}
    for position, subquery in enumerate(subqueries):
        finish, piece = await asking.split(subquery)
        reads = hole(Matches(alias, position, piece), ALIAS)
        finishes[subquery["_block"]] = finish | {"fromClause": [reads]}

    def fill(kind: str, fields: Tree) -> Tree | None:
        if fields.get("_source") is source:
            return {kind: fields | {"_value": WithMatches(batch, tuple(asking.matches))}}
        finish = finishes.get(fields.get("_block"))
        return finish and {kind: finish}

    body = await evaluate(transform(query, fill), REASON)
    node = InBatches(
        outer.piece.node,
        number,
        context.sharing.enclose(body.node, [number]),
        OUTER_ROWS,
        "Lateral",
        [name for _, name in used],
    )
    return Piece(node, body.columns)


def _one_row_for_exists(kind: str, fields: Tree) -> Tree | None:
    if fields.get("subLinkType") != "EXISTS_SUBLINK":
        return None
    return {
        kind: fields | {"subselect": {"SelectStmt": at_most(fields["subselect"]["SelectStmt"], 1)}}
    }


def _to_split(context: Context, query: Tree) -> Iterator[Tree]:
    """Its subqueries that the evaluator cannot run; for a set operation, each such branch."""
    for kind, fields in walk(query, lambda kind, _: kind != "SelectStmt"):
        if kind == "SelectStmt" and (
            context.needs_shards(fields) or not context.places.of_query(fields)
        ):
            # What has been split once would only be split the same way again.
            if "_batched" in fields or ("branches" in query and has_untyped_output(fields)):
                raise NeedsAServer
            yield from _to_split(context, fields) if "branches" in fields else [fields]


class _Asking:
    """Plans what the shards are asked for the different values that `used` have in a batch."""

    def __init__(self, context: Context, batch: Piece, used: list[Term], plan: Plan) -> None:
        self.matches: list[Piece] = []
        self._context = context
        self._plan = plan
        self._used = used
        number, types_by_name = batch.columns[-1], dict(batch.columns)
        names = [name for _, name in used]
        firsts = Aggregate(batch.node, [number.name], {name: ("any_value", name) for name in names})
        node = Project(firsts, {f"c{i}": name for i, name in enumerate([number.name, *names])})
        note_estimate(node, OUTER_ROWS)
        columns = (number, *(Column(name, types_by_name[name]) for name in names))
        self._values = Piece(node, numbered(columns))

    async def split(self, subquery: Tree) -> tuple[Tree, Piece]:
        """The query that finishes it, given a FROM, and the rows for that with their numbers."""
        context = self._context
        if (query := qualified(context, subquery)) is None or "fromClause" not in query:
            raise NeedsAServer
        place = context.places.of_rows(query)
        split = await self._split(query, place)
        numbered_term: Term = (Source("", Block(0)), "number")
        values = Rows.of(
            context, Brought(self._values, [numbered_term, *self._used]), sent=bool(place)
        )
        on_shards = substitute(split.on_shards, values.values)
        on_shards |= {"_batched": True} | ({"_partial": True} if place else {})
        source = Source(context.new_alias("found"), Block(0), on_shards["_block"].names)
        columns = [values.values[numbered_term], *(column_of((source, n)) for n in source.names)]
        asked = new_query(columns, [*values.items, subquery_item(on_shards, source)])
        piece = await self._plan(asked | {"_joined": True} if place else asked)
        if not all(can_be_sent(column.type) for column in piece.columns):
            raise NeedsAServer
        self.matches.append(piece)
        return split.finish, piece

    async def _split(self, query: Tree, place: Place | None) -> Split:
        context = self._context
        types_in_order = (column.type for column in self._values.columns[1:])
        held = {
            t: hole(OuterValue(t, its)) for t, its in zip(self._used, types_in_order, strict=True)
        }
        spread = (place or context.places.anywhere)._replace(spread=True)
        candidate = Candidate(substitute(query, held), spread, None)

        def restore(kind: str, fields: Tree) -> Tree | None:
            value = hole_value({kind: fields})
            return column_of(value.term) if isinstance(value, OuterValue) else None

        for rule in (split_aggregates, compute_rows, gather_rows) if place else (gather_rows,):
            if split := await rule(context, candidate):
                on_shards, finish = transform([split.on_shards, split.finish], restore)
                return Split(on_shards, finish, split.reason)
        raise NeedsAServer
