"""Keeps a tenant's rows off other tenants' servers, whose logs would hold what they are sent."""

from collections.abc import Iterable

from asyncexec.catalog.catalog import Catalog
from asyncexec.errors import Option, Phrase, UnsupportedError
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.subplans import Remote, descendants
from asyncexec.planner.logical.writes import Insert
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.topology.shard import Shard
from asyncexec.values.caching import cached_property


class Borders:
    """Tenants that share a server share its log already, so rows may pass between those."""

    def __init__(self, catalog: Catalog, bound: Bound) -> None:
        self._catalog = catalog
        self._bound = bound

    @cached_property
    def closed(self) -> bool:
        """Whether the statement reads tenants of several servers, so that joins are made here."""
        return len(set(self._servers.values())) > 1

    def check_evaluator(self, sent: Iterable[Subplan], evaluator: Shard, reason: str) -> None:
        if not self._catalog.options.evaluator and (tenant := self._stranger(sent, evaluator)):
            raise UnsupportedError(
                f"this query needs a server to finish it, because {reason}; that would send rows "
                f'of the tenant "{tenant}" to the server of "{evaluator.name}"',
                sqlstate="0A000",
                hint=Phrase(
                    "Name an evaluator that may see every tenant's rows, or narrow the query to "
                    "the tenants of one server. If the shards are not tenants, connect with ",
                    Option.NOT_ISOLATED,
                    ".",
                ),
            )

    def check_shard(self, sent: Iterable[Subplan], shard: Shard) -> None:
        if (tenant := self._stranger(sent, shard)) and not self._is_destination(shard):
            raise UnsupportedError(
                f'this statement would send rows of the tenant "{tenant}" '
                f'to the server of "{shard.name}"',
                sqlstate="0A000",
                hint=Phrase(
                    "Read those rows first, and pass what is needed of them as parameters. If "
                    "the shards are not tenants, connect with ",
                    Option.NOT_ISOLATED,
                    ".",
                ),
            )

    def _is_destination(self, shard: Shard) -> bool:
        """A write names its tenants. It does not name the copies of a replicated table."""
        return any(
            shard.name in write.target.table.relations
            and (isinstance(write, Insert) or not write.target.table.replicated)
            for write in self._bound.writes
        )

    @cached_property
    def _servers(self) -> dict[str, object]:
        if not are_kept_apart(self._catalog):
            return {}
        bound, shards = self._bound, self._catalog.all_shards
        read = [name for s in bound.tables if s.sharded for name in s.table.holders.values()]
        return {name: self._server(shards[name]) for name in (*read, *bound.called_on)}

    def _server(self, shard: Shard) -> object:
        """One pooler may stand for several servers, which then tell their own addresses."""
        return shard.pool.dsn.hosts, self._catalog.database(shard).address

    def _stranger(self, sent: Iterable[Subplan], destination: Shard) -> str | None:
        """A tenant of another server whose rows have gone into those that are `sent`."""
        if not self._servers:
            return None
        server = self._server(destination)
        remotes = (each for each in descendants(sent) if isinstance(each, Remote))
        origins = (
            name for r in remotes if self._bound.called_on or r.reads_tables for name in r.shards
        )
        return next((name for name in origins if self._servers.get(name, server) != server), None)
