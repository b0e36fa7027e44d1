"""The executor, and `connect`, which makes one."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import Any, Self

from asyncexec.config import checks
from asyncexec.config.arguments import ShardsArgument, read_config
from asyncexec.config.options import Isolation
from asyncexec.nodes.base import Node
from asyncexec.queries import Queries
from asyncexec.runtime.stats import ExecutorStats
from asyncexec.session.executor_state import ExecutorState
from asyncexec.session.extent import Extent
from asyncexec.session.session import ExecuteOptions, Session
from asyncexec.session.statement import Sql
from asyncexec.session.transaction_block import TransactionOptions
from asyncexec.transaction import Transaction
from asyncexec.transactions.recovery import Recovered
from asyncexec.transactions.setup import Change


def connect(shards: ShardsArgument | None = None, **options: Any) -> Executor:
    """An executor over `shards`, to be awaited or entered. It connects when it first needs to.

    `shards` is a list of DSNs (named s0, s1, …), a dict from name to a DSN or to
    `{"dsn", "schema", "replicas", "password"}`, or the path of a TOML file.
    docs/configuration.md lists the options.
    """
    return Executor(Session(ExecutorState(*read_config(shards, options))))


class Executor(Queries):
    """Runs queries over the shards. Many tasks may use one at once, all on one event loop."""

    def __init__(
        self, session: Session, restriction: tuple[str, ...] | None = None, *, is_view: bool = False
    ) -> None:
        super().__init__(session, restriction)
        self._is_view = is_view

    def only(self, *names: str) -> Executor:
        """This executor, restricted to some shards. It shares connections and needs no close."""
        return Executor(self.session, self._narrowed(names), is_view=True)

    def using(
        self, *, settings: Mapping[str, object] | None = None, isolated: Isolation | None = None
    ) -> Executor:
        """This executor, with more server `settings`, or another value of `isolated`.

        It shares connections and needs no close. No other view's statements see its settings.
        """
        session = self.session.fork(settings, isolated=isolated, shared=True)
        return Executor(session, self.restriction, is_view=True)

    async def plan(self, sql: Sql, /, *args: object, timeout: float | None = None) -> Node:
        """Without `args`, they are given to `run` and prune nothing."""
        return await self._bind(sql, args, ExecuteOptions(timeout)).plan()

    def transaction(
        self,
        *,
        isolation: str | None = None,
        timeout: float | None = None,
        atomic: bool | None = None,
        readonly: bool = False,
    ) -> Transaction:
        """For an `async with`. `timeout` is for each statement, and for the commit.

        Inside another, in the same task, it is a savepoint.
        """
        session, options = (
            self.session.fork(),
            TransactionOptions(isolation, timeout, atomic, readonly),
        )
        return Transaction(session, self.restriction, Extent(session, options))

    async def recover(self) -> list[Recovered]:
        """Finish the commits that a crash has left prepared. `only` does not narrow it."""
        return await self.session.state.recover()

    async def setup(self, *, dry_run: bool = False) -> list[Change]:
        """Create the executor's own tables and their grants, as an owner. Gives what that took."""
        return await self.session.state.setup(
            self.restriction, dry_run=checks.flag("dry_run", dry_run)
        )

    def stats(self) -> ExecutorStats:
        """Each pool's use and waits, at this moment."""
        return self.session.state.stats(self.restriction)

    async def refresh(self) -> None:
        """Discover the shards again, and forget the catalog and every plan."""
        await self.session.state.refresh()

    async def close(self) -> None:
        """Stop every query and close every connection."""
        if not self._is_view:
            await self.session.state.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self.session.state.check_usable()
        if self.session.state.undiscovered:
            try:
                await self.refresh()
            except BaseException:
                await self.close()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<Executor shards={self.shards}>"
