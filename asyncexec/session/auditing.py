"""Puts a plan under an audit, if it may write rows that the planner has not routed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from asyncexec.execution.audit.audit import Audit, is_needed
from asyncexec.execution.requirements import requirements_of
from asyncexec.execution.unique.nodes import CheckUnique, KeysChecked
from asyncexec.execution.unique.state import KeyState
from asyncexec.nodes import ForeignScan, Node
from asyncexec.nodes.base import walk
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.writes.effects import Cause, Effects
from asyncexec.nodes.writes.replicate import Replicate
from asyncexec.planner.planning import Planned
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import calls_a_writer
from asyncexec.session.tenant_names import refuse_fall_through
from asyncexec.sql.code import Code, read_code
from asyncexec.sql.outline import outline
from asyncexec.topology.shard import Shard

_ROW_CHANGES = frozenset({"INSERT", "UPDATE", "DELETE", "MERGE", "WITH", "SET", "LOCK", "NOTIFY"})


def audit_for(context: StatementContext) -> Audit:
    return context.block.audit if context.block else Audit(context.planner.catalog)


def cause_of(statements: Iterable[str]) -> Cause:
    texts = dict.fromkeys(statements)
    migrates = any(s.may_write and s.command not in _ROW_CHANGES for s in map(outline, texts))
    return Cause(Code.of(map(read_code, texts)), migrates=migrates)


async def audited(
    plan: Node, context: StatementContext, shards: Mapping[str, Shard], planned: Planned | None
) -> Node:
    """The plan itself if it needs no audit."""
    needed = is_needed(context.shards)
    if not (needed or (context.options.writable and not planned)):
        return plan
    nodes = list(walk(plan))
    scans = [node for node in nodes if isinstance(node, ForeignScan) and not node.only_reads]
    scans = [scan for scan in scans if scan.shard in shards]
    causes = [node.cause for node in nodes if isinstance(node, Effects)]
    unplanned = [scan for scan in scans if not isinstance(scan, PlannedScan)]
    await refuse_fall_through(context, [(shards[s.shard], s.sql) for s in unplanned if s.may_write])
    if not needed:
        return plan
    open_ended = requirements_of(plan).open_ended
    if any(scan.may_write for scan in unplanned):
        causes.append(cause_of(scan.sql for scan in unplanned))
    elif planned is None or planned.plan.command == "Select":
        queries = [
            scan for scan in scans if outline(scan.sql).command in ("SELECT", "WITH", "VALUES")
        ]
        whole = Code.of(read_code(scan.sql) for scan in queries)
        code = Code(called=whole.called, read=whole.read)
        if await calls_a_writer(context, code, [shards[scan.shard] for scan in queries]):
            on_each = bool(unplanned) or any(isinstance(node, Replicate) for node in nodes)
            causes.append(Cause(code, planned=not unplanned, reaches_copies=on_each))
    if not (causes or open_ended):
        has_keys = any(isinstance(node, CheckUnique) for node in nodes)
        state = context.block.audit.keys if context.block else KeyState()
        return KeysChecked(plan, state) if has_keys else plan
    written = [shards[scan.shard] for scan in scans] if causes else []
    # Nothing is known of the statements that a user's node makes up.
    cause = Cause.of([*causes, *[Cause(Code(dynamic=True))] * open_ended])
    return audit_for(context).of([(plan, cause)], written)
