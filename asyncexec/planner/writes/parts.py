"""Runs the parts of one statement across shards, each as a plain write or query."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from asyncexec.errors import Error, ShardError, UnsupportedError
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import rows_of, subplan_scan
from asyncexec.planner.logical.expressions import columns_of
from asyncexec.planner.logical.operators import Project
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.sources import CteName
from asyncexec.planner.logical.step_subplans import Translated
from asyncexec.planner.logical.subplans import UniqueKeys
from asyncexec.planner.logical.subqueries import CteScan, SubqueryScan, relinked
from asyncexec.planner.logical.tree import Expr, transform
from asyncexec.planner.logical.writes import Delete, write_of
from asyncexec.planner.optimizer import Optimizer
from asyncexec.planner.writes import returning, snapshot
from asyncexec.planner.writes.change import in_place, with_all_it_reads
from asyncexec.planner.writes.locked_rows import found_again, locked_rows
from asyncexec.planner.writes.part_order import HINT, Part
from asyncexec.planner.writes.steps import PlanWrite, Steps, for_part
from asyncexec.sql.tree import strings

_ROW_ID = 3  # columns


class Rows(NamedTuple):
    """What a part has given. Its own columns are the first of `subplan`."""

    subplan: Subplan
    names: Sequence[str]


class Parts:
    """Adds a step for each part, and gives later ones its rows."""

    def __init__(self, optimizer: Optimizer, steps: Steps, plan_write: PlanWrite) -> None:
        self.rows: dict[CteName, Rows] = {}
        self._optimizer = optimizer
        self._context = optimizer.context
        self._steps = steps
        self._plan_write = plan_write
        self._locked: dict[CteName, Subplan] = {}

    async def run(self, parts: Sequence[Part], last: Block | None = None) -> Block | None:
        """They are in order. Gives the query that comes `last`, ready to be planned."""
        blocks, meets = [], dict[Part, list[Part]]()
        for place, part in enumerate(parts):
            before = {each: each.write for each in parts[:place] if each.write}
            blocks.append(
                part.block if part.finishes else await self._unseeing(part.block, [*before])
            )
            for earlier in before.values() if part.write else ():
                snapshot.check_triggers(earlier, write_of(part.block))
            if (part.write or part.only_locks) and not part.finishes:
                own = write_of(part.block)
                meets[part] = [each for each in before if snapshot.would_meet(before[each], own)]
        last = last and await self._unseeing(last, parts)
        for part, block in zip(parts, blocks, strict=True):
            block = _reading(self._context, block, self.rows)
            for each in meets.get(part, ()):
                block = snapshot.passing_over(self._context, block, self.rows[each.name].subplan)
            if part.finishes:
                await self._finish(part)
            elif part.write or part.only_locks:
                is_met = any(part in earlier for earlier in meets.values())
                await self._write(part, block, tells_versions=is_met)
            else:
                await self._read(part, block)
        return last and _reading(self._context, last, self.rows)

    async def _unseeing(self, block: Block, before: Sequence[Part]) -> Block:
        earlier = [part.write for part in before if part.write]
        return await snapshot.read_beforehand(block, earlier, self._optimizer, self._steps)

    async def _read(self, part: Part, block: Block) -> None:
        names = block.names or [column.name for column in await self._context.describe(block)]
        self.rows[part.name] = Rows(self._steps.add(await self._optimizer.plan(block)), names)

    async def _write(self, part: Part, block: Block, *, tells_versions: bool) -> None:
        columns = await returning.returned_columns(self._context, block)
        names = [column.name for column in columns]
        if tells_versions:
            version = snapshot.version_of(write_of(block))
            told = returning.with_outputs(block, version)
            columns += await returning.returned_columns(self._context, told)
            block = returning.with_more_outputs(block, version)
        optimizer = for_part(self._optimizer, block, columns)
        if part.only_locks:
            rows = await self._lock(part, block, optimizer)
        else:
            rows = self._add_write(part, await self._plan_write(block, optimizer))
        self.rows[part.name] = Rows(rows, names)

    async def _lock(self, part: Part, block: Block, optimizer: Optimizer) -> Subplan:
        block, target = await with_all_it_reads(block, optimizer), write_of(block).target
        outputs = returning.of_table(returning.with_rows_named(block), returning.OLD, target)
        rows: Subplan = await locked_rows(optimizer.context, block, outputs)
        keys, others = range(_ROW_ID), range(_ROW_ID, len(rows.columns))
        if block.items[1:]:  # of which several rows may match
            rows = UniqueKeys(input=rows, keys=(*keys,), others=(*others,), columns=rows.columns)
        self._locked[part.name] = locked = self._steps.add(rows)
        return self._steps.add(await returning.only_columns(optimizer, locked, others))

    async def _finish(self, part: Part) -> None:
        scan = write_of(part.block).scan
        ids = await returning.only_columns(self._optimizer, self._locked[part.name], range(_ROW_ID))
        block = Block(Delete(input=found_again(self._context, scan, ids)[0]), ())
        context = for_part(self._optimizer, block, ()).context
        self._add_write(part, await in_place(context, block, [*scan.table.holders.values()]))

    def _add_write(self, part: Part, write: Subplan) -> Subplan:
        if part.premature:
            write = Translated(
                input=write, sqlstate="23503", error=_too_soon, columns=write.columns
            )
        return self._steps.add(write, counted=part.counted)


def _reading(context: Context, block: Block, made: Mapping[CteName, Rows]) -> Block:
    """With the rows of the parts that it refers to."""

    def read(node: Expr) -> Expr | None:
        if not (isinstance(node, CteScan) and node.cte in made):
            return None
        subplan, own = made[node.cte]
        given = node.cte.columns or ()
        scan, names = (
            subplan_scan(subplan, context.aliases.new("part")),
            (*given, *own[len(given) :]),
        )
        values = (*columns_of(scan.source)[: len(names)],)
        rows = Block(Project(values, names, input=rows_of([scan])), names)
        aliases = strings((node.written_alias or {}).get("colnames", ()))
        return SubqueryScan(node.source, node.alias, rows, (*aliases,))

    return relinked(transform(block, read))


def _too_soon(error: ShardError) -> Error:
    return UnsupportedError(
        "across shards a foreign key is checked after each part of a statement, and this one "
        f"does not hold before the later parts have run: {error.summary}",
        sqlstate="0A000",
        hint=f"Make it INITIALLY DEFERRED. {HINT}",
    )
