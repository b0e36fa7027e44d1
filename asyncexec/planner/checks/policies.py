"""A shard applies a policy by itself, so the rows that the policy reads must lie there.

The same goes for the functions in a default or a CHECK.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from asyncexec.catalog.catalog import Table
from asyncexec.errors import Option, Phrase, UnsupportedError
from asyncexec.planner.bind.binder import bind
from asyncexec.planner.checks.functions import check_obstacles, out_of_reach, refusal
from asyncexec.planner.context import Context
from asyncexec.planner.logical.bound import Bound, Reached
from asyncexec.planner.logical.expressions import Call, Reach, terms_in
from asyncexec.planner.logical.tree import walk
from asyncexec.planner.logical.writes import Delete, Insert, Modify, is_default
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.sql import quote
from asyncexec.sql.parse import parse
from asyncexec.topology.shard import Shard

_QUALIFIED_CALL = re.compile(r'\.(\w+|"[^"]+")\(')  # as any is that is not built in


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
    for write in bound.writes:
        for subject, sql in dict.fromkeys(_computed_for_rows(write)):
            inner = bind(parse(sql, generated=True)[0], catalog, shards, left_out=left_out)
            for call, reach in out_of_reach(context, inner.block, (*write.target.table.relations,)):
                if not _is_by_a_key(reach):
                    raise _refusal(subject, call, reach)
            reached |= inner.reached
    return reached


def _computed_for_rows(write: Modify) -> Iterator[tuple[str, str]]:
    """The defaults and checks that may call a function of the user's, each as a query."""
    table = write.target.table
    if isinstance(write, Delete) or table.named_shard:
        return
    given = write.given if isinstance(write, Insert) else table.columns
    for relation in table.holders:
        rows = quote.qualified(relation.schema, relation.name)
        for test in relation.inserts.checks:
            yield f'a check of "{table.name}"', f"SELECT {test} FROM {rows}"
        for name, default in relation.inserts.defaults.items():
            calls = _QUALIFIED_CALL.search(default.sql)
            if calls and (name not in given or any(map(is_default, walk(write)))):
                yield f'the default of "{name}"', f"SELECT {default.sql} FROM {rows}"


def _is_by_a_key(reach: Reach) -> bool:
    """Then its rows are taken to be those of the new row's tenant, as a trigger's are."""
    table = reach.source.table
    known = {name for _, name in terms_in(reach.source.conditions)}
    keys = [{name for name, column in table.columns.items() if column.in_primary_key}]
    keys += ({*key.columns} for held in table.holders for key in held.foreign_keys.declared)
    return table.key in known or any(key and key <= known for key in keys)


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
        raise _refusal("a policy", call, reach)


def _refusal(subject: str, call: Call, reach: Reach) -> UnsupportedError:
    """Unlike a statement's own call, this one cannot be moved to its rows."""
    error = refusal(f"{subject} calls {call.name}(), which", call, reach)
    return UnsupportedError(error.summary, sqlstate=error.sqlstate, hint=error.advice)
