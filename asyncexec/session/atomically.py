"""One transaction around the several statements that one call of the user's stands for."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asyncexec.session.session import Session
from asyncexec.session.transaction_block import TransactionOptions


@asynccontextmanager
async def atomically(
    session: Session, only: tuple[str, ...] | None, timeout: float | None, atomic: bool | None
) -> AsyncIterator[Session]:
    """Gives the session itself if it has a transaction open, and else a new one that has."""
    if session.block is not None:
        yield session
        return
    own = session.fork()
    own.begin(TransactionOptions(timeout=timeout, atomic=atomic), only)
    try:
        yield own
        await own.commit()
    finally:
        await own.close()
