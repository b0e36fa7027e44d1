"""An executor's pools: one for each database."""

import asyncio
from collections.abc import Sequence

from asyncexec.postgres.dsn import Dsn
from asyncexec.postgres.pool import Pool


class Pools:
    def __init__(self, *, size: int, connect_timeout: float) -> None:
        self.by_dsn: dict[Dsn, Pool] = {}
        self._size = size
        self._connect_timeout = connect_timeout

    def get(self, dsn: Dsn, replicas: Sequence[Dsn] = ()) -> Pool:
        if dsn not in self.by_dsn:
            self.by_dsn[dsn] = Pool(dsn, size=self._size, connect_timeout=self._connect_timeout)
        return self.by_dsn[dsn]

    def refuse_new_connections(self) -> None:
        for pool in self.by_dsn.values():
            pool.closed = True

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self.by_dsn.values()))
