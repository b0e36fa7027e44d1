"""A client's transaction: one that BEGIN opens, or the implicit one of a script or a pipeline."""

from asyncexec.errors import Error, PlanError
from asyncexec.server.backend.actions import Action
from asyncexec.server.backend.interrupts import Interrupts
from asyncexec.server.backend.named import Portals
from asyncexec.server.backend.notices import Notifier
from asyncexec.server.backend.settings import Only
from asyncexec.session.commands import Command, CommandKind
from asyncexec.session.session import Session
from asyncexec.session.transaction_block import TransactionOptions

_DEFAULTS = TransactionOptions()
_EXITS = (CommandKind.COMMIT, CommandKind.ROLLBACK, CommandKind.ROLLBACK_TO)


class Transaction:
    """A lone statement has none: it commits by itself, which saves a round trip."""

    def __init__(
        self, session: Session, portals: Portals, notifier: Notifier, interrupts: Interrupts
    ) -> None:
        self.is_explicit = False
        # The session may know sooner, but the client must hear of a failure before it counts.
        self.has_failed = False
        self._session = session
        self._portals = portals
        self._notifier = notifier
        self._interrupts = interrupts

    @property
    def status(self) -> str:
        return "E" if self.has_failed else "T" if self.is_explicit else "I"

    def check_allows(self, action: Action) -> None:
        if self.has_failed and not (isinstance(action, Command) and action.kind in _EXITS):
            raise PlanError(
                "current transaction is aborted, commands ignored until end of transaction block",
                sqlstate="25P02",
            )

    def begin(self, only: Only) -> None:
        """An implicit one, unless one is open. It costs nothing until a shard is used."""
        if self._session.block is None:
            self._session.begin(_DEFAULTS, only)

    async def obey(self, command: Command, only: Only) -> str:
        """For a command that begins or ends one, or is about a savepoint. Gives its tag."""
        kind, session = command.kind, self._session
        if kind is CommandKind.BEGIN:
            if self.is_explicit:
                self._notifier.warn("there is already a transaction in progress", "25001")
            self.begin(only)
            await session.set_modes(command.settings)
            self.is_explicit = True
            return command.tag
        if not self.is_explicit:
            if command.chain or not kind.delimits:
                what = command.spelling + " AND CHAIN" * command.chain
                raise PlanError(f"{what} can only be used in transaction blocks", sqlstate="25P01")
            self._notifier.warn("there is no transaction in progress", "25P01")
        if kind.delimits:
            commits = kind is CommandKind.COMMIT and not self.has_failed
            await self._end(command if commits else command._replace(kind=CommandKind.ROLLBACK))
            return "COMMIT" if commits else "ROLLBACK"
        await session.obey(command)
        if kind is CommandKind.ROLLBACK_TO and session.block is not None:
            self.has_failed, mark = False, session.block.marks[-1]
            await self._portals.close_those(lambda portal: mark in portal.marks)
        return command.tag

    async def end_implicit(self) -> None:
        if not self.is_explicit:
            await self._end(Command(CommandKind.COMMIT))

    async def fail(self, error: Error) -> None:
        if self.is_explicit:
            self.has_failed = True
            self._session.fail(error)
        else:
            await self._end(Command(CommandKind.ROLLBACK))

    async def _end(self, command: Command) -> None:
        """If this fails, so does what is left of the transaction, which is then implicit."""
        session, portals = self._session, self._portals
        self.is_explicit = self.has_failed = False
        commits = command.kind is CommandKind.COMMIT
        if commits:
            await portals.before_commit()
        else:
            await portals.close_those(lambda portal: not portal.is_committed)
        if session.block is not None:
            outcome = await session.obey(command)
            self._interrupts.disarm()
            self._notifier.warn_of_unfinished(outcome.failures)
        if commits:
            portals.after_commit()
        self.is_explicit = command.chain
