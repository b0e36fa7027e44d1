"""The session, as one of its statements sees it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from asyncexec.config.options import Options
from asyncexec.execution.drawn import Drawn
from asyncexec.execution.notices import Notices
from asyncexec.planner.planner import Planner
from asyncexec.planner.workers.request import PartitionRequest
from asyncexec.session.executor_state import ExecutorState
from asyncexec.session.transaction_block import TransactionBlock
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import Shard
from asyncexec.topology.shards import Shards


class StatementContext(NamedTuple):
    """Fixed when the statement is bound, so what the session does later cannot change it."""

    state: ExecutorState
    settings: SessionSettings
    block: TransactionBlock | None
    only: tuple[str, ...] | None
    timeout: float | None
    partial: bool
    atomic: bool | None  # None leaves it to the option
    partitions: PartitionRequest | None = None
    # Takes a name, a value and whether it is local, if the session keeps what a query sets.
    change_setting: Callable[[str, str | None, bool], None] | None = None
    notices: Notices | None = None
    fetch_size: int | None = None  # unless the option gives one
    drawn: Drawn | None = None

    @property
    def shards(self) -> Shards:
        return self.state.shards

    @property
    def options(self) -> Options:
        return self.state.shards.options

    @property
    def planner(self) -> Planner:
        return (self.block or self.state).planner_for(self.settings)

    @property
    def is_read_only(self) -> bool:
        """By the session's own choice, or the executor's."""
        if self.block is not None:
            return self.block.is_read_only
        return self.settings.get("default_transaction_read_only") == "on"

    @property
    def is_atomic(self) -> bool:
        return self.options.atomic if self.atomic is None else self.atomic

    def view(self) -> Mapping[str, Shard]:
        return self.state.view(self.only)

    def lending(self) -> AbstractContextManager[None]:
        """The catalog is then asked inside the transaction, which sees its own changes."""
        return self.block.transaction.lending() if self.block else nullcontext()
