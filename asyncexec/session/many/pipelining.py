"""Plans each row of arguments by itself, and gives each shard its rows' statements at once.

That needs statements which read nothing of other shards, so that only a shard's own order counts.
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from asyncexec.errors import Error
from asyncexec.execution.unique.nodes import CheckUnique
from asyncexec.nodes import Append, Node
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.writes.effects import Effects
from asyncexec.nodes.writes.routed import Routed
from asyncexec.planner.planning import Planned
from asyncexec.planner.shard_resolver import Attempt
from asyncexec.session.functions.calls import calls_in
from asyncexec.session.session import Session
from asyncexec.session.statement import Statement

Row = tuple[object, ...]

_ROWS_IN_A_TURN = 512  # of the event loop


class _Part(NamedTuple):
    """One shard's statement in a plan."""

    queue: Hashable  # the statements of one queue must run in order
    text: Hashable  # equal for statements that can share a request
    scan: PlannedScan
    above: tuple[Any, ...]  # the nodes that only say something of it, outermost first
    routed: Routed | None


class Pipeliner:
    def __init__(self, session: Session, statement: Statement) -> None:
        self._session = session
        self._statement = statement

    async def plan(self, rows: Sequence[Row], start: int) -> tuple[Node | None, int]:
        """A plan for the rows from `start`, and where they end. None is for one row by itself."""
        session, (sql, only, *_) = self._session, self._statement
        assert session.block is not None
        if not isinstance(sql, str) or calls_in(sql):
            return None, start + 1
        planner, attempt = (
            session.block.planner_for(session.settings),
            Attempt(settings=session.settings),
        )
        known: dict[int, tuple[Planned, Sequence[_Part]]] = {}
        queues: dict[Hashable, tuple[_Part, list[Sequence[object]]]] = {}
        end = start
        with session.block.transaction.lending():
            while end < len(rows):
                try:
                    planned, args, *_ = await planner.plan(
                        sql, rows[end], only, attempt, as_written=True
                    )
                    if id(planned) not in known:
                        known[id(planned)] = planned, _parts_of(planned)
                    parts = known[id(planned)][1]
                    if not (
                        parts and len(args) == len(planned.parameters) and _fit(parts, queues, args)
                    ):
                        break
                except Error:
                    break  # it is raised again, or cured, when that row runs by itself
                for part in parts:
                    queues.setdefault(part.queue, (part, []))[1].append(args)
                end += 1
                if not end % _ROWS_IN_A_TURN:
                    await asyncio.sleep(0)
        if end - start < 2:
            return None, start + 1
        return Append([_repeated(part, runs) for part, runs in queues.values()]), end


def _fit(
    parts: Sequence[_Part], queues: dict[Hashable, tuple[_Part, Any]], args: Sequence[object]
) -> bool:
    """Whether each can join the request of its queue. Raises for a row that no shard takes."""
    for part in parts:
        if part.queue in queues and queues[part.queue][0].text != part.text:
            return False
        if part.routed is not None:
            part.routed.check(args)
    return True


def _parts_of(planned: Planned) -> Sequence[_Part]:
    """Empty unless it is a write that only sends each of its shards one statement."""
    root = planned.watchful_plan
    if root.guard or not planned.draws.are_apart or planned.parsed.explain:
        return ()
    node: Any = root.child
    above, routed = [], None
    # Keys are checked after the last row, by when a later update could have hidden a duplicate.
    insert = planned.parsed.statement.get("InsertStmt")
    only_adds = insert is not None and "onConflictClause" not in insert
    while isinstance(node, Effects | Routed) or (only_adds and isinstance(node, CheckUnique)):
        if isinstance(node, Routed):
            routed = node
        else:
            above.append(node)
        node = node.child
    scans: Sequence[Any] = node.children if isinstance(node, Append) and node.concurrent else [node]
    if not all(isinstance(scan, PlannedScan) and scan.effect == "writes" for scan in scans):
        return ()
    # Triggers of several tenants may write one table of their database.
    shared = any(isinstance(one, Effects) for one in above)
    parts = [
        _Part(
            planned.shards[scan.shard].pool if shared else scan.shard,
            (scan.shard, scan.sql, scan.args),
            scan,
            (*above,),
            routed,
        )
        for scan in scans
    ]
    return parts if len({part.queue for part in parts}) == len(parts) else ()


def _repeated(part: _Part, runs: Sequence[Sequence[object]]) -> Node:
    node: Node = replace(part.scan, runs=runs)
    for one in reversed(part.above):
        node = replace(one, child=node)
    return node
