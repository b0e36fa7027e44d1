"""`asyncexec serve`: lets any PostgreSQL client use the shards as one database."""

import asyncio
import logging
import re
import resource
import signal
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress

from asyncexec.cli.exits import Exit, UsageError, harmless
from asyncexec.cli.sources import Sources, find_sources, restrict
from asyncexec.config.server import ServerOptions
from asyncexec.errors import ConfigurationError
from asyncexec.server.listener import Server, Share

_ADDRESS = re.compile(r"(?:(?:\[(?P<ip6>[^]]+)\]|(?P<host>[^:]*)):)?(?P<port>\d{1,5})", re.ASCII)
_MAX_OPEN_FILES = 1 << 20


async def run(arguments: Namespace) -> int:
    sources = find_sources(arguments)
    options = read_options(arguments, sources)
    prepare_process()
    if arguments.workers == 1:
        return await serve(arguments, sources, options, None, announce)
    from asyncexec.cli.workers import supervise

    return await supervise(arguments, sources, options)


def read_options(arguments: Namespace, sources: Sources) -> ServerOptions:
    stored = sources.file.content.get("server", {}) if sources.file else {}
    given = {"tls_certificate": arguments.tls_certificate, "tls_key": arguments.tls_key}
    if arguments.listen is not None:
        if not (address := _ADDRESS.fullmatch(arguments.listen)):
            raise UsageError("--listen takes HOST:PORT, such as 127.0.0.1:6543 or [::1]:6543")
        given |= {"host": address["ip6"] or address["host"] or None, "port": int(address["port"])}
    try:
        if not isinstance(stored, dict):
            raise ConfigurationError("server must be a table, written as [server]")
        merged = stored | {name: value for name, value in given.items() if value is not None}
        return ServerOptions.parse(merged)
    except ConfigurationError as error:
        if sources.file is None:
            raise
        in_use = merged if isinstance(stored, dict) else stored
        raise sources.file.with_line(error.under("server"), {"server": in_use}) from None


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
