"""Collects the keys that one statement writes, and checks them when it ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from asyncexec.errors import UnsupportedError
from asyncexec.execution.query_state import QueryState
from asyncexec.execution.scope import QueryScope
from asyncexec.execution.unique import sequences, sweep
from asyncexec.execution.unique.keys import Keys, UniqueKey
from asyncexec.execution.unique.lookup import Locking, Lookup
from asyncexec.execution.unique.state import MAX_VALUE_LOCKS, KeyState
from asyncexec.execution.unique.violations import first_clash, violation
from asyncexec.nodes.scope import Scope
from asyncexec.runtime.batch_buffer import rebatched
from asyncexec.runtime.kept import KeptRows
from asyncexec.values import types
from asyncexec.values.batch import Batch
from asyncexec.values.text import to_text_array
from asyncexec.values.types import Column

_ROWS_IN_A_LOOKUP = 16_384
# To look one key up on one shard costs about as much as to hash this much of a table.
_BYTES_FOR_A_LOOKUP = 800

_running: WeakKeyDictionary[QueryState, KeyCheck] = WeakKeyDictionary()


class KeyCheck:
    """Inside its `with`, the nodes of the query find it by `of`."""

    def __init__(self, scope: QueryScope, state: KeyState) -> None:
        self.scope = scope
        self.state = state
        # Keys that ON CONFLICT has dealt with, and whether that leaves nothing to check.
        self.arbitrated: dict[UniqueKey, bool] = {}
        self._written: dict[Keys, KeptRows] = {}
        self._whole: list[tuple[Keys, bool]] = []
        self._kept: list[KeptRows] = []

    def __enter__(self) -> KeyCheck:
        _running[self.scope.query] = self
        return self

    def __exit__(self, *_: object) -> None:
        del _running[self.scope.query]
        for rows in self._kept:
            rows.discard()

    @staticmethod
    def of(scope: Scope) -> KeyCheck:
        assert isinstance(scope, QueryScope)
        return _running[scope.query]

    @staticmethod
    def of_query(query: QueryState) -> KeyCheck:
        return _running[query]

    async def add(self, keys: Keys, candidates: Batch) -> None:
        """They may have rows that were not written after all."""
        if candidates.num_rows:
            texts = await self.scope.compute(candidates.num_rows, as_texts, candidates)
            if keys not in self._written:
                self._written[keys] = self._new_rows()
            await self._written[keys].put(texts)

    def add_whole(self, keys: Keys, *, is_new: bool) -> None:
        """For any row that the transaction has written; or for every row, if the index `is_new`."""
        self._whole.append((keys, is_new))

    async def finish(self, *, last: bool) -> None:
        """Unless the statement is the transaction's `last`, some keys may be left for later."""
        state = self.state
        state.environment = None if last else replace(self.scope.query.environment, copied=None)
        for keys, rows in sorted(self._written.items(), key=lambda item: item[0].table):
            rows.end()
            wanted = [key for key in keys.keys if not self.arbitrated.get(key)]
            if sequences.lanes_of(keys, wanted):
                async with aclosing(self._chunks(rows)) as chunks:
                    async for chunk in chunks:
                        await sequences.move_past(self.scope, keys, wanted, chunk)
            deferred = [] if last else [*filter(state.is_deferred, wanted)]
            await self._postpone(keys, deferred, rows)
            await self._check(keys, {*wanted} - {*deferred}, rows, last=last)
        for keys, is_new in self._whole:
            await self._check_whole(keys, is_new=is_new)
        if last:
            await self.catch_up(lambda _: True)

    async def catch_up(self, is_due: Callable[[UniqueKey], bool]) -> None:
        """Checks what earlier statements have left."""
        alike: defaultdict[tuple[Keys, frozenset[UniqueKey]], list[Batch | None]] = defaultdict(
            list
        )
        for keys, candidates, chosen in self.state.take(is_due):
            alike[keys, chosen].append(candidates)
        for (keys, chosen), batches in sorted(alike.items(), key=lambda item: item[0][0].table):
            if None in batches:
                await self._check_whole(keys.where(chosen.__contains__) or keys, is_new=False)
                continue
            rows = self._new_rows()
            await rows.put(Batch.concat([batch for batch in batches if batch is not None]))
            rows.end()
            await self._check(keys, chosen, rows, last=True)

    def _new_rows(self) -> KeptRows:
        self._kept.append(KeptRows(self.scope.spill, self.scope.stats))
        return self._kept[-1]

    def _chunks(self, rows: KeptRows) -> AsyncGenerator[Batch, None]:
        return rebatched(rows.read(), _ROWS_IN_A_LOOKUP, self.scope.memory.batch_bytes)

    def _fits(self, rows: KeptRows) -> bool:
        return self.state.has_room(rows.nbytes, self.scope.sources.options.memory_limit)

    async def _postpone(self, keys: Keys, chosen: Collection[UniqueKey], rows: KeptRows) -> None:
        if chosen:
            kept = (
                Batch.concat([batch async for batch in rows.read()]) if self._fits(rows) else None
            )
            self.state.postpone(keys, chosen, kept)

    async def _check(
        self, every: Keys, chosen: Collection[UniqueKey], rows: KeptRows, *, last: bool
    ) -> None:
        """Keys that are too many to lock are looked up now, and again under the gate at the commit.

        So an open transaction seldom keeps the table's other writers waiting.
        """
        if (keys := every.where(chosen.__contains__)) is None:
            return
        locking = self.state.lock(keys, rows.rows, can_wait=not last and self._fits(rows))
        lookup = Lookup(self.scope, keys, locking)
        if locking is Locking.NOTHING:
            await self._postpone(every, chosen, rows)
        elif rows.rows > _ROWS_IN_A_LOOKUP and await self._is_most_of_it(lookup, rows.rows):
            await self._check_whole(keys, is_new=False)
            return
        await self._look_up(lookup, rows, [every.columns.index(name) for name in keys.columns])

    async def _is_most_of_it(self, lookup: Lookup, rows: int) -> bool:
        indexes = [index for key in lookup.keys.keys for index in key.indexes]
        if not all(index.holder.readable for index in indexes):
            return False
        nbytes = sum(survey.nbytes for survey in (await lookup.surveys()).values())
        return nbytes * len(lookup.keys.keys) < rows * len(indexes) * _BYTES_FOR_A_LOOKUP

    async def _check_whole(self, keys: Keys, *, is_new: bool) -> None:
        for key in keys.keys:
            one = keys.where({key}.__contains__) or keys
            lookup = Lookup(self.scope, one, self.state.lock(one, MAX_VALUE_LOCKS + 1))
            surveys = await lookup.surveys()
            if any(survey.nbytes for survey in surveys.values()):
                key.refuse_if_unchecked(whole=True)
                await sweep.suspects(
                    self.scope, key, surveys, rows := self._new_rows(), own=not is_new
                )
                rows.end()
                await self._look_up(lookup, rows, range(len(one.columns)), is_new=is_new)

    async def _look_up(
        self, lookup: Lookup, rows: KeptRows, columns: Collection[int], *, is_new: bool = False
    ) -> None:
        scope = self.scope
        async with aclosing(self._chunks(rows)) as chunks:
            async for chunk in chunks:
                candidates = some_columns(chunk, columns)
                found = await lookup.find(candidates)
                if clash := first_clash(found, own=not is_new):
                    key = lookup.keys.keys[found.key[clash.new]]
                    if key in self.arbitrated:
                        raise _unforeseen_conflict(key)
                    raise await violation(
                        scope, lookup.keys, candidates, found, clash, is_new=is_new
                    )


def as_texts(rows: Batch) -> Batch:
    """With buffers of its own, so that it keeps no other column in memory."""
    columns = tuple(Column(f"c{n}", types.TEXT) for n in range(len(rows.columns)))
    texts = [to_text_array(rows.vector(n)) for n in range(len(columns))]
    return Batch(columns, texts, rows.num_rows).take(np.arange(rows.num_rows))


def some_columns(rows: Batch, positions: Collection[int]) -> Batch:
    columns = tuple(rows.columns[n] for n in positions)
    return Batch(columns, [rows.arrays[n] for n in positions], rows.num_rows)


def _unforeseen_conflict(key: UniqueKey) -> UnsupportedError:
    return UnsupportedError(
        f'ON CONFLICT cannot act on a conflict in "{key.first.name}" between rows on two shards, '
        "because it showed only once they were written",
        sqlstate="0A000",
        detail="The transaction is rolled back.",
        hint="Run the INSERT by itself, and not from a trigger, a function or a script. "
        "Insert rows that conflict with each other by separate statements.",
    )
