"""Breaks the cycles of waiting for connections that no server can see.

Waits in the order of `admission` close none. One that leaves that order, or that is behind a plan
which waits for the application, is looked at now and then. A limiter then lets in one more than
its size. Only if that does not help does a waiter fail, with SQLSTATE 40P01.
"""

import asyncio
from collections.abc import Awaitable, Callable

from asyncexec.errors import ResourceError
from asyncexec.postgres.pool.host_limiter import Ticket
from asyncexec.postgres.pool.lease import Lease, Owner
from asyncexec.postgres.pool.limiter import CapacityLimiter, Holder
from asyncexec.transactions.lease_set import LeaseSet

CHECK_SECONDS = 0.2
STALLED_SECONDS = 1.0
# A plan that waits this long for the application may be waiting for the very query that it blocks.
SUSPECT_SECONDS = 2.0
# With no overflow left to give, the waiter must fail, so that takes longer.
SURE_SECONDS = 30.0


async def wait(granted: Callable[[], Awaitable[None]], check: Callable[[], None]) -> None:
    """Until it is `granted`. Meanwhile `check` may bring that about, or raise."""
    while True:
        try:
            async with asyncio.timeout(CHECK_SECONDS):
                return await granted()
        except TimeoutError:
            check()


def check_transaction_limit(limiter: CapacityLimiter, waiter: Holder) -> None:
    if _is_stuck(limiter, waiter):
        raise ResourceError(
            f"all {len(limiter.holders)} transactions that pool_size allows are open and idle",
            sqlstate="40P01",
            hint="End one before starting another inside it, or raise pool_size.",
        )


def check_pool(leases: LeaseSet, waiter: Lease, in_order: bool) -> None:
    if in_order or not _is_in_a_cycle(waiter):
        if (
            not in_order
            and waiter.mode.writes
            and all(map(_is_a_stalled_writer, waiter.pool.holders))
        ):
            waiter.pool.overflow(waiter)  # they may be waiting for its locks on some server
        if _is_stuck(waiter.pool, waiter):
            raise _all_are_waiting(waiter.pool.dsn.label, "Raise pool_size.")
    elif not waiter.pool.overflow(waiter):
        leases.gave_way = True
        raise ResourceError(
            "every connection to a database is held by a query that waits for this one",
            sqlstate="40P01",
            hint="Raise pool_size, or keep a node's scans in its fields, "
            "where the executor can see them before it starts.",
        )


def check_host(ticket: Ticket, in_order: bool) -> None:
    """For a limit that the user has fixed, which has no overflow."""
    holders = [holder for holder in ticket.server.quota.slots if isinstance(holder, Lease)]
    suspect = not in_order or any(holder.runs_user_code for holder in holders)
    patience = SURE_SECONDS if in_order else SUSPECT_SECONDS
    if suspect and not ticket.granted.done() and all(h.idle_seconds > patience for h in holders):
        raise _all_are_waiting(ticket.server.name, "Raise host_connections.")


def _is_stuck(limiter: CapacityLimiter, waiter: Holder) -> bool:
    """If the holders wait for the application, the first waiter gets any overflow."""
    if waiter not in limiter.waiters or not any(h.runs_user_code for h in limiter.holders):
        return False
    first = next(iter(limiter.waiters))
    idle_seconds = min(holder.idle_seconds for holder in limiter.holders)
    if idle_seconds <= SUSPECT_SECONDS or limiter.overflow(first):
        return False
    # The failure of the first may free the others, unless its statement was given up already.
    return idle_seconds > SURE_SECONDS * (1 if waiter is first else 2)


def _is_a_stalled_writer(holder: Holder) -> bool:
    if not (isinstance(holder, Lease) and holder.mode.writes):
        return False
    silent_seconds = holder.current.connection.wire.silent_seconds if holder.current else 0
    return max(holder.idle_seconds, silent_seconds) > STALLED_SECONDS


def _is_in_a_cycle(awaited: Lease) -> bool:
    def blockers(lease: Lease) -> set[Owner | None]:
        """None stands for those that will give their connections back by themselves."""
        holders = (holder for holder in lease.pool.holders if isinstance(holder, Lease))
        return {holder.owner if holder.held else None for holder in holders}

    stuck: set[Owner] = set()
    frontier = [awaited]
    while frontier:
        for owner in blockers(frontier.pop()) - stuck:
            if owner is not None:
                stuck.add(owner)
                frontier.extend(owner.waits())
    while free := {o for o in stuck if not any(blockers(w) <= stuck for w in o.waits())}:
        stuck -= free
    return not awaited.granted and blockers(awaited) <= stuck


def _all_are_waiting(where: str, hint: str) -> ResourceError:
    return ResourceError(
        f"every connection to {where} is held by a query or a transaction that is waiting",
        sqlstate="40P01",
        hint=hint,
    )
