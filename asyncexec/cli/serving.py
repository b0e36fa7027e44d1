"""One process of `asyncexec serve`: the only one, or a worker."""

import asyncio
import logging
import resource
import signal
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress

from asyncexec.cli.exits import Exit, harmless
from asyncexec.cli.sources import Sources, restrict
from asyncexec.config.server import ServerOptions
from asyncexec.server.listener import Server, Share

_MAX_OPEN_FILES = 1 << 20


def prepare_process() -> None:
    class Harmless(logging.Formatter):
        def formatMessage(self, record: logging.LogRecord) -> str:
            return harmless(super().formatMessage(record))

    handler = logging.StreamHandler()
    handler.setFormatter(Harmless("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("asyncexec").addHandler(handler)
    logging.getLogger("asyncexec.server").setLevel(logging.INFO)
    # Each client is an open file, and a shell often allows only 1,024.
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if most == resource.RLIM_INFINITY else most
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, wanted), most))


async def serve(
    arguments: Namespace,
    sources: Sources,
    options: ServerOptions,
    share: Share | None,
    on_ready: Callable[[str], None],
) -> int:
    """Until SIGTERM, after which the clients may finish."""
    async with (
        sources.connect(writable=arguments.write) as executor,
        Server(restrict(executor, arguments.only), options, share) as server,
    ):
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        on_ready(server.dsn)
        await terminated.wait()
        logging.getLogger("asyncexec.server").info("draining %d clients", len(server.activity()))
        await server.drain()
    return Exit.SUCCESS


def announce(dsn: str) -> None:
    print(dsn, flush=True)
