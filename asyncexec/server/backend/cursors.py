"""DECLARE, FETCH and MOVE. A cursor is a portal, so either can be read as the other."""

from collections.abc import Sequence
from contextlib import aclosing

from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.server.backend.actions import Declare, Fetch, Query
from asyncexec.server.backend.answers import Answer
from asyncexec.server.backend.named import ClientPortal, Portals, Prepared
from asyncexec.server.backend.queries import IN_TURNS, Queries
from asyncexec.server.backend.settings import ClientSettings
from asyncexec.server.backend.transaction import Transaction
from asyncexec.server.backend.window import FetchAnswer, Window
from asyncexec.server.wire import Declared

# Each keeps some batches of every shard in memory, which no limit counts.
_MAX_READING = 4


class Cursors:
    def __init__(
        self, settings: ClientSettings, portals: Portals, transaction: Transaction, queries: Queries
    ) -> None:
        self._settings = settings
        self._session = settings.session
        self._portals = portals
        self._transaction = transaction
        self._queries = queries

    def add(
        self,
        name: str,
        prepared: Prepared,
        args: Sequence[object],
        formats: Sequence[bool],
        size: int,
    ) -> ClientPortal:
        block = self._session.block
        portal = ClientPortal(prepared, args, formats, (*block.marks,) if block else (), size)
        self._portals.add(name, portal)
        return portal

    async def declare(self, declare: Declare, sql: str, args: Sequence[object]) -> None:
        if self._session.block is None and not declare.holds:
            message = "DECLARE CURSOR can only be used in transaction blocks"
            raise PlanError(message, sqlstate="25P01")
        self._transaction.begin(self._settings.only)
        prepared = Prepared(sql, declare.query, Declared(declare.query.sql))
        portal = self.add(declare.name, prepared, args, [declare.is_binary], len(sql))
        portal.is_held = declare.holds
        await (await self.window_of(portal, scrolls=declare.scrolls)).start()

    async def fetch(self, fetch: Fetch) -> Answer | str:
        portal = self._portals.find(fetch.name, "cursor")
        if portal.has_failed:
            raise PlanError(f'portal "{fetch.name}" cannot be run', sqlstate="55000")
        window = await self.window_of(portal)
        if not fetch.only_moves:
            return FetchAnswer(window, fetch, is_binary=any(portal.formats))
        if not fetch.rows and fetch.direction != "absolute":
            return f"MOVE {int(window.is_on_a_row)}"
        async with aclosing(window.travel(fetch.direction, fetch.rows)) as batches:
            return f"MOVE {sum([batch.num_rows async for batch in batches])}"

    async def window_of(self, portal: ClientPortal, *, scrolls: bool | None = False) -> Window:
        if portal.window is None:
            prepared = portal.prepared
            await self._make_room()
            if portal.answer is None:
                if not isinstance(prepared.action, Query):
                    message = "only the portal of a query can be read as a cursor"
                    raise UnsupportedError(message, sqlstate="0A000")
                portal.answer = await self._queries.start(
                    prepared.action, portal.args, prepared.check, IN_TURNS
                )
            portal.window = Window(portal.answer, self._session.state.shards, scrolls=scrolls)
        return portal.window

    async def _make_room(self) -> None:
        """The oldest cursors read the rest of their rows into their files."""
        windows = (portal.window for portal in self._portals.by_name.values())
        reading = [window for window in windows if window and window.is_reading]
        for window in reading[: 1 - _MAX_READING]:
            await window.read_all()
