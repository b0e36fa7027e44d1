"""Which shards a client has, and how schemas that are shards appear to it.

A client of several tenants' schemas queries `users`, since `tenant_a.users` is one tenant's. So
the catalogs show their objects once, in `public`, and `public.users` has to mean `users`.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache

from asyncexec.errors import PlanError
from asyncexec.planner.shard_resolver import Attempt
from asyncexec.session.context import StatementContext
from asyncexec.session.tenant_names import is_a_tenant
from asyncexec.sql.parse import Token, tokens
from asyncexec.topology.shard import Shard, UnknownShard
from asyncexec.topology.shards import Shards

_MAX_KEPT_CHARS = 10_000
_BEFORE_COLUMN_LISTS = ("into", "copy")


async def shards_of(
    context: StatementContext, *, since: float | None = None, first_will_do: bool = False
) -> list[Shard]:
    """The client's, as a search found them at `since` or later. There is at least one."""
    shards, attempt, planner = context.shards, Attempt(), context.planner
    if context.only:
        await planner.find_shards(context.only, attempt)
    elif not (first_will_do and shards.configured):
        await shards.discover(since or planner.catalog.made_at, attempt)
        # A search that has never answered may have the first shard.
        for name in attempt.down if since else shards.blind_searches:
            raise attempt.down[name]
    if not (found := [*context.view().values()]):
        raise UnknownShard("there are no shards yet", sqlstate="3D000")
    return found


def merges_tenants(shards: Shards, only: tuple[str, ...] | None) -> bool:
    """Whether tenants' objects appear in `public`. A lone tenant's appear in its own schema."""
    if not shards.are_tenants or (only is not None and len(only) == 1):
        return False
    searches = shards.searches.values()
    return any(s.for_schemas for s in searches) or any(map(is_a_tenant, shards.by_name.values()))


def is_a_tenants_schema(shards: Shards, shard: Shard, schema: str) -> bool:
    """In the database of `shard`. It may be newer than the last search."""
    searches = (s for s in shards.searches.values() if s.for_schemas and s.dsn == shard.pool.dsn)
    return schema != "public" and (
        schema in shard.tenants or any(search.matches(schema) for search in searches)
    )


def without_public(sql: str, names: Collection[str] | None = None) -> str:
    """Blanks `public.` before these `names`, or else before all that are sure to mean the same."""
    if names is None and len(sql) <= _MAX_KEPT_CHARS:
        return _kept(sql)
    return _without_public(sql, names)


def _without_public(sql: str, names: Collection[str] | None = None) -> str:
    try:
        found = tokens(sql)
    except PlanError:
        return sql
    words, text = [*map(_word, found), "", "", ""], bytearray(sql.encode())
    # A bare name could be taken for a common table expression's.
    local = {words[at - 1] for at, word in enumerate(words) if word == "as"}
    local = local if "with" in words else set()
    for at, token in enumerate(found):
        if words[at : at + 2] != ["public", "."] or words[at - 1] == ".":
            continue
        name, calls = words[at + 2], words[at + 3] == "("
        if names is None:
            wanted = name not in local and (not calls or words[at - 1] in _BEFORE_COLUMN_LISTS)
        else:
            wanted = name in names
        if wanted:
            for blanked in (token, found[at + 1]):
                text[blanked.end - len(blanked.text) : blanked.end] = b" " * len(blanked.text)
    return text.decode()


_kept = lru_cache(maxsize=512)(_without_public)


def _word(token: Token) -> str:
    text = token.text.decode()
    return text[1:-1].replace('""', '"') if text.startswith('"') else text.lower()
