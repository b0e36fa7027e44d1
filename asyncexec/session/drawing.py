"""Keeps a statement from drawing a value that another shard gives too."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from asyncexec.catalog.sequences import survey
from asyncexec.catalog.sequences.family import Family
from asyncexec.catalog.sequences.survey import Wanted
from asyncexec.errors import PlanError, ShardUnavailable
from asyncexec.execution.audit import asking
from asyncexec.execution.environment import Environment
from asyncexec.execution.query import Query
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.planner import sequences
from asyncexec.planner.sequences import Draws
from asyncexec.postgres.metadata_query import Description, MetadataQuery
from asyncexec.session.context import StatementContext
from asyncexec.session.interleaving import Channel, Interleaver, needs_setup
from asyncexec.session.new_sequences import refuse_numbering
from asyncexec.session.transaction_block import TransactionBlock, databases_of
from asyncexec.sql import quote
from asyncexec.sql.code import Code, read_code
from asyncexec.topology.shard import Shard, by_database
from asyncexec.topology.shards import Shards
from asyncexec.transactions.internal import metadata_query
from asyncexec.values.batch import Batch

_HAS_DRAWN = """SELECT pg_catalog.to_json(true) FROM pg_catalog.pg_locks
WHERE pid = pg_catalog.pg_backend_pid() AND mode <> 'AccessShareLock'
  AND relation = pg_catalog.to_regclass({})"""
_MAX_TRIES = 4
_NO_ROWS = Description((), ())

# An executor's statements take turns, so that all but the first find the work done.
_turns: WeakKeyDictionary[Shards, asyncio.Lock] = WeakKeyDictionary()


async def set_apart(context: StatementContext, draws: Draws, *, tries: int = 1) -> None:
    """Does what `setup` would for these sequences, or says to run it.

    A transaction does it itself if others cannot see its sequences yet, or would wait for it.
    """
    if context.is_read_only:
        raise PlanError("cannot execute nextval() in a read-only transaction", sqlstate="25006")
    suspects = [family for family in draws.families if not family.is_copied]
    suspect = next((family for family in suspects if family.fault()), suspects[0])
    if tries > _MAX_TRIES:
        raise suspect.unseen or needs_setup(suspect, "it keeps being changed")
    block = context.block
    interleaver = Interleaver(context.shards, context.planner.catalog.options, context.settings)

    async def ask(shard: Shard, sql: str) -> list[Any]:
        with context.lending():
            return await interleaver.ask(shard, sql)

    async def overlapping() -> list[Family]:
        try:
            found = [f for f in await interleaver.find(draws.wanted, ask) if not f.is_copied]
            await survey.read_state(found, ask, thorough=False)
        except ShardUnavailable as error:
            raise needs_setup(suspect, f'the shard "{error.shard}" is down') from error
        return [family for family in found if family.fault()]

    async def is_held(family: Family) -> bool:
        for member in family.members:
            if await ask(member.shard, _HAS_DRAWN.format(quote.literal(member.sql))):
                return True
        return False

    any_left = block is None
    if block is not None:
        for family in await overlapping():
            if block.has_migrated or await is_held(family):
                reached = databases_of(context.state, block.only)
                if any(member.shard.pool not in reached for member in family.members):
                    raise needs_setup(family, "this transaction is confined to some of the shards")
                await block.make_way(writes=True)
                block.changed_the_catalog()
                await interleaver.interleave_in(family, _channel_of(context, block))
            else:
                any_left = True
    if any_left:
        async with _turns.setdefault(context.shards, asyncio.Lock()):
            for family in await overlapping():
                await interleaver.interleave(family)


async def prepare_script(
    context: StatementContext, statements: Sequence[str], shards: Sequence[Shard]
) -> None:
    """For SQL that the planner does not see. It has no guard, so its sequences are read anew."""
    catalog = context.planner.catalog
    if not sequences.may_overlap(catalog):
        return
    await refuse_numbering(context, statements, shards)
    code = Code.of(map(read_code, dict.fromkeys(statements)))
    # Most of what looks like a call in a migration is a type, and its EXECUTE is more DDL.
    called = set() if code.created or code.altered else code.called
    code = Code(
        written=code.written, inserted=code.inserted, called=called, sequences=code.sequences
    )
    doubts = context.shards.health.doubts

    def connect(shard: Shard) -> AbstractAsyncContextManager[MetadataQuery]:
        settings = context.settings.under((*shard.default_path, ("jit", "off")))
        return metadata_query(shard.pool, shard.name, settings, context.shards.tasks)

    with context.lending():
        wanted: Wanted | None = Wanted()
        for shard, *_ in sorted(by_database(shards), key=lambda group: doubts(group[0])):
            with suppress(ShardUnavailable):  # which the script will find out for itself
                wanted = await sequences.reached_by(code, catalog, [shard], connect)
                break
        draws = await sequences.look_at(wanted, catalog, (), connect)
    if not draws.are_apart:
        await set_apart(context, draws)


def _channel_of(context: StatementContext, block: TransactionBlock) -> Channel:
    shards = context.shards
    environment = Environment(
        shards.by_name,
        shards.options,
        shards.tasks,
        {},
        shards.store,
        {},
        None,
        shards.budget,
        context.settings,
    )

    async def ask(shard: Shard, sql: str) -> list[Any]:
        batches = await collect(
            asking.question(shard, f"SELECT answer::text FROM ({sql}) AS own(answer)")
        )
        return [json.loads(text) for batch in batches for text in batch.arrays[0].to_pylist()]

    async def run(shard: Shard, sql: str) -> None:
        await collect(PlannedScan(shard.name, sql, known=_NO_ROWS, settings=(), effect="repeats"))

    async def collect(scan: PlannedScan) -> list[Batch]:
        block.watch(query := Query(scan, environment, transaction=block.transaction))
        return await query.collect()

    return Channel(ask, run)
