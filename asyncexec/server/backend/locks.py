"""A client's advisory locks that outlast its transactions.

They are taken in a transaction of their own, which keeps one connection while any is held. That
works behind a pooler too, and however it ends, the locks go with it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

from asyncexec.errors import Error, ResourceError, ShardUnavailable, UnsupportedError
from asyncexec.server.backend.answers import HeldAnswer
from asyncexec.server.stream import Hangup
from asyncexec.session.executor_state import ExecutorState
from asyncexec.session.functions.calls import Calls
from asyncexec.session.preflight import ask_as_it_stands
from asyncexec.session.session import Session
from asyncexec.session.statement import Statement
from asyncexec.session.transaction_block import TransactionBlock, TransactionOptions
from asyncexec.transactions.savepoints import local_transactions
from asyncexec.values.types import Column, Kind, PgType

_SHARED = ("", "_shared")
_WAITING = frozenset(f"pg_advisory_lock{shared}" for shared in _SHARED)
_TAKING = _WAITING | {f"pg_try_advisory_lock{shared}" for shared in _SHARED}
_UNLOCK_ALL = "pg_advisory_unlock_all"
_FREEING = frozenset({_UNLOCK_ALL, *(f"pg_advisory_unlock{shared}" for shared in _SHARED)})
_FOR_A_TRANSACTION = frozenset(name.replace("_lock", "_xact_lock") for name in _TAKING)
_VOID = PgType(Kind.OTHER, "void")
# The one that names its transaction to the search for deadlocks does not count.
_HOLDS_ANY = """SELECT pg_catalog.to_json(EXISTS (SELECT FROM pg_catalog.pg_locks
WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()
    AND pg_catalog.to_hex(classid::int8 << 32 | objid::int8) <> ALL ($1::text[])))"""
_NO_TIMEOUTS = """SELECT pg_catalog.count(pg_catalog.set_config(name, '0', true))
FROM pg_catalog.unnest(ARRAY['idle_in_transaction_session_timeout', 'transaction_timeout']) AS name
WHERE pg_catalog.current_setting(name, true) <> '0'"""

_turns: WeakKeyDictionary[ExecutorState, asyncio.Semaphore] = WeakKeyDictionary()
_waiting: WeakKeyDictionary[ExecutorState, set[SessionLocks]] = WeakKeyDictionary()


class SessionLocks:
    """Half of a pool's connections may hold such locks, so that the holders can still work."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._holder: Session | None = None

    @property
    def are_held(self) -> bool:
        return self._holder is not None

    def check_held(self) -> None:
        """A client that has lost its locks must not go on as if it had them."""
        if self._holder is not None and (block := self._holder.block) is not None:
            held = local_transactions(block.transaction)
            if block.has_failed or not (held and all(local.is_open for local in held)):
                message = "terminating connection because its advisory locks were lost"
                raise Hangup(ShardUnavailable(message, sqlstate="08006"))

    async def answer(self, calls: Calls, sql: str, args: Sequence[object]) -> HeldAnswer | None:
        """None for a statement that is to run as any other."""
        names, block = calls.by_name.keys(), self._session.block
        takes, frees = not _TAKING.isdisjoint(names), not _FREEING.isdisjoint(names)
        for_a_transaction = not _FOR_A_TRANSACTION.isdisjoint(names)
        if self._holder is None and not takes:
            return _unlocked_all(calls)
        # On two connections, a client could wait for itself.
        if for_a_transaction or (takes and block is not None and block.takes_advisory_locks):
            raise UnsupportedError(
                "a client cannot hold advisory locks of its session and of a transaction at once",
                sqlstate="0A000",
            )
        if not (takes or frees):
            return None
        if calls.tables or calls.writes:
            raise UnsupportedError(
                "a statement that takes or frees a session's advisory lock cannot use tables",
                sqlstate="0A000",
                hint="Give the lock a SELECT of its own, or use pg_advisory_xact_lock().",
            )
        waits = not _WAITING.isdisjoint(names)
        with self._among_the_waiting(waits or self._holder is None):
            return await self._run(sql, args, waits=waits)

    async def free_all(self) -> None:
        holder, self._holder = self._holder, None
        if holder is not None:
            try:
                await holder.close()
            finally:
                _turns[holder.state].release()

    @contextmanager
    def _among_the_waiting(self, may_wait: bool) -> Iterator[None]:
        """Transactions that wait here keep their connections, and must not have them all."""
        session = self._session
        if not (may_wait and session.block is not None and session.block.has_begun):
            yield
            return
        waiting = _waiting.setdefault(session.state, set())
        if len(waiting) >= (most := max((session.options.pool_size - 1) // 2, 1)):
            raise ResourceError(
                f"at most {most} transactions can wait for a session's advisory lock at once",
                sqlstate="53400",
                hint="Take the lock before the transaction, or use pg_advisory_xact_lock().",
            )
        waiting.add(self)
        try:
            yield
        finally:
            waiting.remove(self)

    async def _run(self, sql: str, args: Sequence[object], *, waits: bool) -> HeldAnswer:
        is_first = self._holder is None
        holder = self._holder or await self._new_holder(waits)
        block = holder.block
        assert block is not None
        try:
            mark = await block.save(None)
        except BaseException:
            await self.free_all()
            raise
        try:
            block.settings = self._session.settings
            portal = holder.bind(Statement(sql), args)
            outcome = await portal.collect()
            assert portal.description is not None
            return HeldAnswer(portal.description, outcome.batches, "SELECT {}")
        finally:
            # No rollback frees a session's locks. After a failure, `check_held` tells of them.
            with suppress(Error):
                await block.roll_back_to(mark)
                block.release(mark)
                if (shard := await _shard_with_locks(holder, block)) is None:
                    await self.free_all()
                elif is_first:
                    await holder.execute(Statement(_NO_TIMEOUTS, (shard,)))

    async def _new_holder(self, waits: bool) -> Session:
        state = self._session.state
        most = state.shards.options.pool_size // 2
        turns = _turns.setdefault(state, asyncio.Semaphore(most))
        if not most or (turns.locked() and not waits):
            raise ResourceError(
                f"at most {most} clients can hold a session's advisory locks at once",
                sqlstate="53400",
                hint="That is half of the server's pool_size.",
            )
        await turns.acquire()
        self._holder = holder = Session(state, state.settings, shared=False)
        holder.notices = self._session.notices
        # It uses one database, so it does not count among the open transactions.
        holder.begin(TransactionOptions("read_committed"), (*state.shards.by_name,)[:1])
        return holder


async def _shard_with_locks(holder: Session, block: TransactionBlock) -> str | None:
    context, transaction = holder.context(), block.transaction
    for name in [*transaction.leases.shards.values()]:
        shard = context.shards.by_name[name]
        if await ask_as_it_stands(context, shard, _HOLDS_ANY, [transaction.name]) == [True]:
            return name
    return None


def _unlocked_all(calls: Calls) -> HeldAnswer | None:
    """Pools send this for every connection that comes back, and it has nothing to do."""
    match calls.statement:
        case {"SelectStmt": {"targetList": [{"ResTarget": target}], **rest}}:
            is_lone = rest.keys() <= {"op", "limitOption"} and calls.by_name.keys() == {_UNLOCK_ALL}
            if is_lone and target["val"].get("FuncCall", {"args": ()}).get("args") is None:
                columns = (Column(target.get("name", _UNLOCK_ALL), _VOID),)
                return HeldAnswer.of_texts(columns, [""], "SELECT {}")
    return None
