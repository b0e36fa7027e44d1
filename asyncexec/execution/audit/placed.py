"""Checks that the rows written in a placed table lie where its placement says."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing

import numpy as np
import pyarrow.compute as pc

from asyncexec.catalog.catalog import Catalog
from asyncexec.config.placement.keys import NotAKey
from asyncexec.config.placement.placements import Undecided
from asyncexec.errors import DataError, Option, Phrase, ShardError
from asyncexec.execution.audit.asking import Asker, UntypedScan, question
from asyncexec.execution.audit.ledger import Change, HeldTable, Layout, unreadable
from asyncexec.kernels.routing import NO_SHARD
from asyncexec.postgres.own_rows import ALL_PAGES, WIDENING, is_own, likely_pages
from asyncexec.runtime.tasks import together
from asyncexec.sql import quote
from asyncexec.transactions import key_reader
from asyncexec.values.batch import Batch, Indices, Vector
from asyncexec.values.text import to_texts

_MAX_TABLES_IN_A_QUESTION = 100
_ENCODING = "SELECT pg_catalog.to_json(pg_catalog.getdatabaseencoding())::text"
_HINT = (
    "To change a row's key, delete the row and insert it again, in one transaction. "
    "Write new rows with INSERT or copy(), which route them."
)
_TO_READ = Phrase(
    "Rows that a trigger, a function or ",
    Option.EACH,
    " writes in a placed table are read back, to see that they are on the right shard. Run ",
    Option.SETUP,
    " as the table's owner, or let the user read them.",
)


class PlacedRows:
    """The rows of one relation that the transaction has written: `versions` at most."""

    def __init__(
        self, asker: Asker, layout: Layout, catalog: Catalog, change: Change, versions: float
    ) -> None:
        self._asker = asker
        self._layout = layout
        self._catalog = catalog
        self._encodings: dict[str, str] = {}  # of the shards that the catalog has not read
        self._change = change
        self._versions = versions
        self._placement = layout.placements[change.entry.declared]
        self._key = self._placement.keys[change.entry.declared]
        self._holders = layout.holders(change.pool, change.entry.schema)
        self._reader = None if change.reshaped else change.entry.reader
        self._kin: dict[bool, list[HeldTable]] = {}  # by whether they are on this shard

    @property
    def is_routed(self) -> bool:
        """Whether a key tells its shard. Else the other shards must be asked about it."""
        return bool(self._placement.method) and len(self._holders) == 1

    async def check(self, may_have_moved: Callable[[Sequence[str], str], Awaitable[bool]]) -> None:
        """`may_have_moved` tells whether the statement can have given any row its key."""
        change = self._change
        if change.entry.shape is None:  # it has no such column, or is no longer a part
            return
        if change.reshaped:
            await self._search(ALL_PAGES)
            return
        pages = likely_pages(self._versions)
        try:
            if self.is_routed and pages < ALL_PAGES and await self._search(pages):
                return
        except (DataError, ShardError) as error:
            # A row that was misplaced before may still be updated, and an unread table written.
            excusable = error.sqlstate in (NO_SHARD, "42501")
            if not excusable or await may_have_moved(change.entry.names, self._key):
                raise
            return
        if await may_have_moved(change.entry.names, self._key):
            if not await self._search(pages * (WIDENING if self.is_routed else 1)):
                await self._search(ALL_PAGES)

    async def _search(self, pages: int) -> bool:
        """Checks the last `pages`. True if every row that was written is known to be there."""
        found, size = 0, 0
        try:
            async with aclosing(self._keys(pages)) as batches:
                async for batch in batches:
                    if batch.num_rows:
                        found += pc.sum(batch.arrays[1]).as_py() or 0
                        size = batch.arrays[2][0].as_py()
                        # No shard is pruned for NULL, so it may be anywhere.
                        await self._check(
                            Vector(batch.columns[0].type, batch.arrays[0].drop_null())
                        )
        except ShardError as error:
            if error.sqlstate == "42501":
                error.hint = _TO_READ
            raise
        if size <= pages and not self._reader and self._change.hides_rows(found):
            raise unreadable(self._change.entry.names[0], self._holders[0], _TO_READ)
        return found >= self._versions or size <= pages

    def _keys(self, pages: int) -> AsyncGenerator[Batch, None]:
        entry = self._change.entry
        if self._reader:
            function, key_type = self._reader
            sql = key_reader.through(function, entry.oid, key_type)
        else:
            sql = key_reader.KEYS.format(
                oid=entry.oid,
                key=quote.identifier(self._key),
                source=entry.source,
                condition="true" if self._change.reshaped else is_own("x.xmin"),
            )
        like = question(self._asker.shard(self._change.pool), sql)
        return self._asker.run(
            UntypedScan(
                like.shard, sql, [pages], known=like.known, settings=like.settings, effect="peeks"
            )
        )

    async def _check(self, keys: Vector) -> None:
        if not len(keys.array):
            return
        if not self.is_routed:
            await self._check_together(to_texts(keys))
            return
        try:
            codes, shards = await self._owners(keys)
        except NotAKey:
            await self._check_together(to_texts(keys))
            return
        wrong = ~np.array([*(shard in self._holders for shard in shards), False])[codes]
        if wrong.any():
            row = int(wrong.argmax())
            [key] = to_texts(Vector(keys.type, keys.array.slice(row, 1)))
            owner = shards[codes[row]] if codes[row] >= 0 else None
            raise self._misplaced(key, f'it belongs on "{owner}"' if owner else "no shard takes it")

    async def _owners(self, keys: Vector) -> tuple[Indices, Sequence[str]]:
        catalog, shards = self._catalog, self._layout.shards
        locator = self._placement.locator(
            *(keys.type, catalog.shards.configured, shards),
            lambda name: self._encodings.get(name) or catalog.encoding_of(name),
        )
        try:
            return locator.owners(keys)
        except Undecided:
            for name in locator.awaited:
                [self._encodings[name]] = await self._asker.ask(shards[name].pool, _ENCODING)
            return locator.owners(keys)

    async def _check_together(self, texts: Sequence[str | None]) -> None:
        """No other shard may have one of these keys, unless this one had it before."""
        keys = [text for text in texts if text is not None]
        witnesses = (
            f"AND NOT EXISTS (SELECT FROM {one.sql} AS x WHERE x.{self._key_of(one)} = "
            f"given::{self._type_of(one)} AND NOT {is_own('x.xmin')})"
            for one in await self._holdings(here=True)
            if one.columns[self._placement.keys[one.declared]].leads_an_index
            if not self._change.reshaped
        )
        sql = "SELECT pg_catalog.to_json(given)::text FROM pg_catalog.unnest($1::text[]) AS given"
        keys = await self._asker.ask_about_keys(
            self._change.pool, f"{sql} WHERE true {' '.join(witnesses)}", keys
        )
        others = await self._holdings(here=False) if keys else []
        await together(
            self._check_absent(keys, [one for one in others if one.pool is pool])
            for pool in dict.fromkeys(one.pool for one in others)
        )

    async def _check_absent(self, keys: Sequence[str], tables: Sequence[HeldTable]) -> None:
        for start in range(0, len(tables), _MAX_TABLES_IN_A_QUESTION):
            sql = " UNION ALL ".join(
                f"(SELECT pg_catalog.json_build_array({number}, {self._key_of(one)}::text)::text "
                f"FROM {one.sql} WHERE {self._key_of(one)} = "
                f"ANY ($1::text[]::{self._type_of(one)}[]) LIMIT 1)"
                for number, one in enumerate(tables[start:][:_MAX_TABLES_IN_A_QUESTION], start)
            )
            for number, key in await self._asker.ask_about_keys(tables[0].pool, sql, keys):
                other = tables[number]
                raise self._misplaced(key, f'"{other.name}" has that key on "{other.shard}"')

    async def _holdings(self, *, here: bool) -> list[HeldTable]:
        """The placement's tables on this shard, or on the others."""
        if here not in self._kin:
            layout, keys = self._layout, self._placement.keys
            # A tenant's keys are not for another's server to see.
            private = (
                self._catalog.shards.are_tenants and self._catalog.options.isolated is not False
            )
            pools = [self._change.pool] if here or private else layout.pools
            self._kin[here] = [
                one
                for one in await layout.census(self._asker, keys, pools)
                if keys[one.declared] in one.columns
                if here == (one.pool is self._change.pool and not self._is_apart(one))
            ]
        return self._kin[here]

    def _is_apart(self, table: HeldTable) -> bool:
        return {*self._holders}.isdisjoint(self._layout.holders(table.pool, table.schema))

    def _key_of(self, table: HeldTable) -> str:
        return quote.identifier(self._placement.keys[table.declared])

    def _type_of(self, table: HeldTable) -> str:
        """One that can hold another table's keys."""
        name = table.columns[self._placement.keys[table.declared]].type
        if name.startswith(("character", "numeric")):
            return {"character": "bpchar"}.get(base := name.partition("(")[0], base)
        return "bigint" if name in ("smallint", "integer") else name

    def _misplaced(self, key: str | None, why: str) -> DataError:
        return DataError(
            f'this would leave a row of "{self._change.entry.names[0]}" whose {self._key} is '
            f'{key} on the shard "{self._holders[0]}", but {why}',
            sqlstate=NO_SHARD,
            shard=self._holders[0],
            detail="Triggers, cascades, rules, functions and each() write on their own shard "
            "only. The transaction is rolled back.",
            hint=_HINT,
        )
