"""ON CONFLICT across shards: finds the row that each new one conflicts with, before any is sent.

Under DO UPDATE a new row goes to that row's shard, whose own INSERT then meets the conflict. Under
DO NOTHING it is left out. A key that no shard has is locked, so none can get it meanwhile.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from asyncexec.errors import DataError, Option, Phrase, UnsupportedError
from asyncexec.execution.unique import sequences, statements
from asyncexec.execution.unique.check import KeyCheck, as_texts
from asyncexec.execution.unique.keys import Keys
from asyncexec.execution.unique.lookup import Found, Locking, Lookup, concurrent_update, run
from asyncexec.nodes.base import Input, Node
from asyncexec.nodes.reuse import offer
from asyncexec.nodes.scope import Scope
from asyncexec.nodes.writes.screen import Parts
from asyncexec.values import types
from asyncexec.values.batch import Batch, Indices, Vector

_NOWHERE, _OUT_OF_REACH = -1, -2


@dataclass(frozen=True)
class Proposal:
    """How the candidates of `keys` are known before their rows are stored.

    They are at these `positions` of the rows, where None is NULL. Or else a shard `computes` them.
    Or else only `trials` tell: each inserts one row on a holder, and takes it back.
    """

    keys: Keys
    positions: Sequence[int | None] = ()
    number: int = 0  # under which those statements are offered the rows
    computes: Node | None = None
    trials: Mapping[str | None, Node] = field(default_factory=dict)

    def inputs(self) -> list[Input]:
        nodes = [*filter(None, [self.computes]), *self.trials.values()]
        return [Input(node, late=True, repeated=True) for node in nodes]

    async def candidates(self, scope: Scope, rows: Batch) -> Batch:
        if self.computes is not None:
            return await self._ask(scope, self.computes, rows)
        null = Vector(types.TEXT, pa.nulls(rows.num_rows, pa.string()))
        vectors = [null if n is None else rows.vector(n) for n in self.positions]
        return Batch.of(self.keys.columns, vectors, rows.num_rows)

    async def tried(self, scope: Scope, rows: Batch, row: int, holder: str | None) -> Batch:
        """Empty if that holder would not store the row."""
        return await self._ask(scope, self.trials[holder], rows.slice(row, 1))

    async def _ask(self, scope: Scope, node: Node, rows: Batch) -> Batch:
        return (await scope.collect([scope.below(node, offer(self.number, rows))]))[0]


@dataclass(frozen=True)
class Arbiter:
    """`holders` are those that the INSERT can run on."""

    proposal: Proposal
    holders: Sequence[str]
    updates: bool
    assigned: frozenset[str] = frozenset()  # by DO UPDATE, other than to the new row's value
    moves: bool = False  # it gives the old row the new one's shard key

    async def dealt(self, scope: Scope, rows: Batch, parts: Parts) -> Parts:
        check, keys = KeyCheck.of(scope), self.proposal.keys
        targets = np.empty(rows.num_rows, np.intp)
        for holder, own in parts.items():
            targets[own] = self.holders.index(holder)
        asked, candidates = await self._candidates(scope, rows, targets)
        if len(asked):
            homes = targets[asked]
            taken = await self._taken(check, candidates, homes)
            twins = await self._twins(check, candidates)
            decide = self._to_update if self.updates else self._to_skip
            targets[asked] = await scope.compute(len(asked), decide, homes, taken, twins)
            await self._confirm(scope, rows, asked[targets[asked] != homes], targets)
            # A row that is left to meet its conflict at home may find it gone. And an earlier
            # chunk's rows may be waiting to be stored.
            is_sure = not self.proposal.trials and (self.updates or not (taken == homes).any())
            for key in keys.keys:
                if self.assigned.isdisjoint(key.inputs):
                    check.arbitrated[key] = is_sure and key not in check.arbitrated
        found = {holder: np.flatnonzero(targets == n) for n, holder in enumerate(self.holders)}
        return {holder: own for holder, own in found.items() if len(own)}

    async def _candidates(self, scope: Scope, rows: Batch, homes: Indices) -> tuple[Indices, Batch]:
        """Of the rows at those positions. The others are sure to meet a conflict at home."""
        asked: Indices = np.arange(rows.num_rows)
        if not self.proposal.trials:
            found = await self.proposal.candidates(scope, rows)
        else:
            tried = [
                await self.proposal.tried(scope, rows, n, self.holders[homes[n]])
                for n in range(len(asked))
            ]
            asked, found = np.flatnonzero([one.num_rows for one in tried]), Batch.concat(tried)
        return asked, await scope.compute(found.num_rows, as_texts, found)

    async def _taken(self, check: KeyCheck, candidates: Batch, homes: Indices) -> Indices:
        """For each, the holder of a row that it conflicts with. Only free keys need a lock."""
        keys, taken = self.proposal.keys, np.full(candidates.num_rows, _NOWHERE, np.intp)
        free, locking = np.arange(candidates.num_rows), Locking.NOTHING
        while True:
            lookup = Lookup(check.scope, keys, locking)
            found = await lookup.find(candidates.take(free), for_update=self.updates)
            if found.unseen.any():
                raise concurrent_update()
            rows, holders = free[found.candidate], self._holders_of(found)
            taken[rows] = holders
            taken[rows[holders == homes[rows]]] = holders[holders == homes[rows]]
            free = np.flatnonzero(taken == _NOWHERE)
            if locking is not Locking.NOTHING or not len(free):
                return taken
            await sequences.move_past(check.scope, keys, keys.keys, candidates.take(free))
            locking = check.state.lock(keys, len(free))

    def _holders_of(self, found: Found) -> Indices:
        numbers = {holder: n for n, holder in enumerate(self.holders)}
        own = [numbers.get(index.holder.shard.name, _OUT_OF_REACH) for _, index in found.indexes]
        return np.array(own)[found.position]

    async def _twins(self, check: KeyCheck, candidates: Batch) -> Indices:
        """For each key and each candidate, the first candidate with the same value."""
        keys, count = self.proposal.keys, candidates.num_rows
        firsts = np.tile(np.arange(count), (len(keys.keys), 1))
        if count > 1:
            given = await check.scope.compute(count, statements.as_argument, candidates)
            found = await run(check.scope, statements.twins(keys), given)
            key, row, first = (array.to_numpy() for array in found.arrays)
            firsts[key, row] = first
        return firsts

    def _to_skip(self, homes: Indices, taken: Indices, twins: Indices) -> Indices:
        targets = np.where((taken == _NOWHERE) | (taken == homes), homes, _NOWHERE)
        has_a_twin = np.any([np.bincount(firsts)[firsts] > 1 for firsts in twins], axis=0)
        claims: dict[tuple[int, int], int] = {}
        for row in np.flatnonzero(has_a_twin & (taken == _NOWHERE)):
            values = [*enumerate(twins[:, row].tolist())]
            earlier = {claims[value] for value in values if value in claims}
            if not earlier:
                claims |= dict.fromkeys(values, homes[row])
            elif homes[row] not in earlier:
                targets[row] = _NOWHERE
        return targets

    def _to_update(self, homes: Indices, taken: Indices, twins: Indices) -> Indices:
        targets = np.where(taken == _NOWHERE, homes, taken)
        is_away, keys = targets != homes, self.proposal.keys
        if (targets == _OUT_OF_REACH).any():
            raise UnsupportedError(
                f'ON CONFLICT would update a row of "{keys.table}" on a shard that this statement '
                "leaves out",
                sqlstate="0A000",
                hint=Phrase("Name the table with no shard, and without ", Option.ONLY, "."),
            )
        if self.moves and is_away.any():
            raise UnsupportedError(
                f'ON CONFLICT would move a row of "{keys.table}" to another shard',
                sqlstate="0A000",
                hint="Leave the shard key out of DO UPDATE, and change it by an UPDATE.",
            )
        for key, firsts in zip(keys.keys, twins, strict=True):
            # If the first changes the old row's key, the second would be stored where it is sent.
            unsafe = is_away & (not self.assigned.isdisjoint(key.columns))
            is_later = firsts != np.arange(len(firsts))
            if (is_later & ((targets != targets[firsts]) | unsafe)).any():
                raise DataError(
                    "ON CONFLICT DO UPDATE command cannot affect row a second time",
                    sqlstate="21000",
                    hint="Ensure that no rows proposed for insertion within the same command have "
                    "duplicate constrained values.",
                )
        return targets

    async def _confirm(self, scope: Scope, rows: Batch, away: Indices, targets: Indices) -> None:
        """A trigger may compute another key on another shard, which would then store the row."""
        for row in away if self.proposal.trials and self.updates else ():
            if (await self.proposal.tried(scope, rows, row, self.holders[targets[row]])).num_rows:
                raise UnsupportedError(
                    f'ON CONFLICT cannot update a row of "{self.proposal.keys.table}" on another '
                    "shard, because a trigger gives the new row another key there",
                    sqlstate="0A000",
                    hint="Give the key's columns their values in the statement.",
                )


@dataclass(frozen=True)
class KeyScreen:
    """Has the `arbiter` deal the new rows, and notes the keys that no RETURNING will tell."""

    arbiter: Arbiter | None
    unreturned: Proposal | None

    def inputs(self) -> Sequence[Input]:
        proposals = (self.arbiter and self.arbiter.proposal, self.unreturned)
        return [each for proposal in proposals if proposal for each in proposal.inputs()]

    async def screened(self, scope: Scope, rows: Batch, parts: Parts) -> Parts:
        if self.arbiter is not None:
            parts = await self.arbiter.dealt(scope, rows, parts)
        if (proposal := self.unreturned) is not None and (parts or self.arbiter is None):
            kept = rows.take(np.concatenate([*parts.values()])) if self.arbiter else rows
            await KeyCheck.of(scope).add(proposal.keys, await proposal.candidates(scope, kept))
        return parts
