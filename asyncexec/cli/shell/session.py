"""What a shell remembers between its entries, and how it runs a statement."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from time import perf_counter

from asyncexec.cli.destination import Destination
from asyncexec.cli.drawing import console_on
from asyncexec.cli.exits import harmless, report_left_out
from asyncexec.cli.progress import showing_progress
from asyncexec.cli.query import deliver, row_count, table_writer
from asyncexec.cli.shell import transactions
from asyncexec.cli.shell.completion import Names
from asyncexec.cli.sources import restrict
from asyncexec.cli.statement import Run, Statement, Styles, refuse_session_command
from asyncexec.errors import Error, listed
from asyncexec.executor import Executor
from asyncexec.sql.outline import outline

_CHANGE_TABLES = ("CREATE", "ALTER", "DROP", "COMMIT", "END")


class Session:
    def __init__(
        self,
        executor: Executor,
        arguments: Namespace,
        destination: Destination,
        commands: Iterable[str],
    ) -> None:
        self.whole = executor
        self.executor = restrict(executor, arguments.only)
        self.console = console_on(destination)
        self.names = Names(commands)
        self.writable: bool = arguments.write
        self.switches = {
            "timing": False,
            "x": False,
            "each": arguments.each,
            "partial": arguments.partial,
        }
        self.ended = self.any_partial = False
        self._arguments = arguments
        self._styles = Styles(executor)
        self._transactions = transactions.Transactions(executor)

    @property
    def prompt(self) -> str:
        name = "asyncexec" if self.executor is self.whole else listed(self.executor.shards, 3)
        return harmless(f"{name}{' (each)' * self.switches['each']}{self._transactions.mark}=> ")

    async def run(self, sql: str) -> None:
        statement = Statement(sql, each=self.switches["each"], partial=self.switches["partial"])
        started, command = perf_counter(), outline(sql).command
        if command in transactions.COMMANDS:
            if not self._transactions.is_open:  # later, it may hold every connection
                await self._styles.prepare(replace(statement, each=True))
            word, failures = await self._transactions.obey(sql)
            self.console.print(word)
            self.any_partial |= bool(report_left_out(failures))
        else:
            try:
                refuse_session_command(sql)
            except Error as error:
                self._transactions.fail(error)
                raise
            await self.show(statement)
        if self.switches["timing"]:
            self.console.print(f"Time: {(perf_counter() - started) * 1000:,.1f} ms")
        if command in _CHANGE_TABLES and not self._transactions.is_open:
            self.names.reload(self.whole)

    async def show(self, statement: Statement) -> None:
        arguments, running = (
            self._arguments,
            Run(self._transactions.target(self.executor), statement),
        )
        # A destination of its own, so that a cancelled table is not drawn over the next prompt.
        with (
            Destination(None) as destination,
            showing_progress(running, wanted=not arguments.no_progress) as stop_progress,
        ):
            destination.before_showing = stop_progress
            writer = table_writer(destination, arguments.max_rows, expanded=self.switches["x"])
            await self._styles.prepare(statement)
            await deliver(running, writer, self._styles)
        if not running.gives_rows:
            self.console.print(row_count(running))
        self.any_partial |= bool(report_left_out(running.stream.failures))

    async def refresh(self) -> None:
        await self.whole.refresh()
        self.names.reload(self.whole)

    async def aclose(self) -> None:
        await self.names.close()
        await self._transactions.close()
