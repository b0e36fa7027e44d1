"""Plans a statement that writes, by itself or in its WITH."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from asyncexec.errors import Option, Phrase, UnsupportedError
from asyncexec.planner.logical.block import Block, With
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.relations import Scan
from asyncexec.planner.logical.sources import CteName
from asyncexec.planner.logical.subqueries import CteScan, with_ctes
from asyncexec.planner.logical.tree import find
from asyncexec.planner.logical.writes import Insert, Modify, writes_in
from asyncexec.planner.optimizer import Optimizer
from asyncexec.planner.writes.as_it_is import on_each_shard, on_one_shard
from asyncexec.planner.writes.part_order import Part, in_order
from asyncexec.planner.writes.parts import Parts
from asyncexec.planner.writes.plan import plan_write
from asyncexec.planner.writes.returning import only_columns
from asyncexec.planner.writes.steps import Steps


async def plan_statement(block: Block, optimizer: Optimizer) -> Subplan:
    context = optimizer.context
    if block.ctes is None or writes_in(block) == [block]:
        return await plan_write(block, optimizer)
    if whole := await on_one_shard(context, block) or await on_each_shard(context, block):
        return whole
    main, *others = _parts_of(block, block.ctes)
    if context.isolated:
        _refuse_mixing([main, *others])
    steps = Steps(context)
    parts = Parts(optimizer, steps, plan_write)
    ordered = await in_order(context, _as_one_server_runs(main, others))
    if main.write:
        await parts.run(ordered)
        rows = parts.rows[main.name].subplan
        return steps.then(await only_columns(optimizer, rows, range(len(context.columns))))
    query = await parts.run([part for part in ordered if part.name is not main.name], main.block)
    assert query is not None
    return steps.then(await optimizer.plan(query))


def _parts_of(statement: Block, ctes: With) -> list[Part]:
    """The main one, and then each write and each query that several of those read."""
    main = CteName("", None)
    blocks = {main: replace(statement, ctes=None)}
    readers = {scan.cte: {main} for scan in find(statement.root, CteScan)}
    for each in reversed(ctes.definitions):
        own = readers.get(each.name, set())
        if each.body.has(Modify) or (len(own) > 1 and not each.name.recursive):
            blocks[each.name], own = each.body, {each.name}
        for scan in find(each.body, CteScan):
            readers[scan.cte] = readers.get(scan.cte, set()) | own
    rest = replace(ctes, definitions=tuple(d for d in ctes.definitions if d.name not in blocks))
    outer = rest if rest.definitions else None
    return [Part(name, with_ctes(own, outer), name is main) for name, own in blocks.items()]


def _as_one_server_runs(main: Part, others: Sequence[Part]) -> list[Part]:
    """What the main part reads, then itself, and then those that nothing has read, last first."""

    def after_its_inputs(part: Part) -> Iterator[Part]:
        for other in reversed(others):
            if other not in seen and other.name in part.block.needs:
                seen.add(other)
                yield from after_its_inputs(other)
        yield part

    seen: set[Part] = set()
    return [*dict.fromkeys(each for part in (main, *others) for each in after_its_inputs(part))]


def _refuse_mixing(parts: Sequence[Part]) -> None:
    """A part's rows no longer tell their tenant, so nothing could keep the tenants apart."""
    for part in parts:
        filled = part.write.target if isinstance(part.write, Insert) else None
        scans = [scan for scan in find(part.block, Scan) if scan.source is not filled]
        earlier = [scan for scan in find(part.block, CteScan) if scan.cte in part.block.needs]
        inputs = [[s.table for s in scan.tables if s.of_tenants] for scan in (*scans, *earlier)]
        tenants = {shard for own in inputs for table in own for shard in table.holders.values()}
        if not (earlier and len(tenants) > 1 and sum(map(bool, inputs)) > 1):
            continue
        raise UnsupportedError(
            Phrase(
                "with ",
                Option.ISOLATED,
                ", rows that a WITH has written in several tenants cannot meet their tables",
            ),
            sqlstate="0A000",
            hint=Phrase(
                "Name one tenant with ", Option.ONLY, ", or use ", Option.ISOLATED_JOINS, "."
            ),
        )
