"""A shard applies a policy by itself, so the rows that the policy reads must lie there."""

from collections.abc import Collection, Iterator, Mapping

from asyncexec.catalog.catalog import Table
from asyncexec.errors import Option, Phrase, UnsupportedError
from asyncexec.planner.bind.binder import bind
from asyncexec.planner.checks.functions import check_obstacles, out_of_reach, refusal
from asyncexec.planner.context import Context
from asyncexec.planner.logical.bound import Bound, Reached
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.sql import quote
from asyncexec.sql.parse import parse
from asyncexec.topology.shard import Shard


def check_policies(
    context: Context, shards: Mapping[str, Shard], left_out: Collection[str]
) -> Reached:
    """Of the statement's tables, and of those that its functions and its policies read.

    Gives what those policies read and call.
    """
    bound, catalog = context.bound, context.catalog
    reached, seen = Reached(), set[str]()
    if bound.names_one_shard or are_kept_apart(catalog):
        return reached
    pending = _judged(bound)
    while pending:
        table = pending.pop()
        for sql in {*_tests(table)} - seen:
            seen.add(sql)
            statement = parse(sql, generated=True)[0]
            inner = bind(statement, catalog, shards, left_out=left_out)
            _check(context, table, inner)
            pending += _judged(inner)
            reached |= inner.reached | Reached(frozenset(s.table for s in inner.tables[1:]))
    return reached


def _judged(bound: Bound) -> list[Table]:
    tables = [source.table for source in bound.tables if not source.is_implied]
    return [table for table in (*tables, *bound.reached.as_the_user) if not table.named_shard]


def _tests(table: Table) -> Iterator[str]:
    for relation in table.holders:
        for is_for_reads, test in relation.policies:
            if is_for_reads or table.written:
                yield f"SELECT FROM {quote.qualified(relation.schema, relation.name)} WHERE {test}"


def _check(context: Context, table: Table, test: Bound) -> None:
    check_obstacles(test)
    rows = test.block.distribution
    if not rows.on_shards:
        others = ", ".join(dict.fromkeys(s.table.name for s in test.tables[1:]))
        raise UnsupportedError(
            f'a policy of "{table.name}" reads {others}, and would see only one shard\'s rows',
            sqlstate="0A000",
            hint=Phrase(
                "Place those tables by the key that the policy joins on, or replicate "
                "them. If each shard's own rows are meant, use ",
                Option.ISOLATED_JOINS,
                " or ",
                Option.ONLY,
                ".",
            ),
        )
    for call, reach in out_of_reach(context, test.block, (*table.relations,)):
        error = refusal(f"a policy calls {call.name}(), which", call, reach)
        raise UnsupportedError(error.summary, sqlstate=error.sqlstate, hint=error.advice)
