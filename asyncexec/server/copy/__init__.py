"""COPY between a client and the shards. `statement.py` reads it; `load.py` and `dump.py` run it."""

from asyncexec.server.copy.dump import dump
from asyncexec.server.copy.load import load
from asyncexec.server.copy.statement import Copy, read_copy
from asyncexec.server.stream import ClientStream
from asyncexec.server.wire import Codec
from asyncexec.session.session import ExecuteOptions

__all__ = ["Copy", "read_copy", "run_copy"]


async def run_copy(
    copy: Copy,
    codec: Codec,
    stream: ClientStream,
    only: tuple[str, ...] | None,
    options: ExecuteOptions,
) -> int:
    """Speaks the protocol up to CommandComplete, and gives the number of rows for that."""
    return await (load if copy.is_load else dump)(copy, codec, stream, only, options)
