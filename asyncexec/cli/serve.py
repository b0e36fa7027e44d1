"""`asyncexec serve`: lets any PostgreSQL client use the shards as one database."""

import re
from argparse import Namespace

from asyncexec.cli.exits import UsageError
from asyncexec.cli.serving import announce, prepare_process, serve
from asyncexec.cli.sources import Sources, find_sources
from asyncexec.cli.workers import supervise
from asyncexec.config.server import ServerOptions
from asyncexec.errors import ConfigurationError

_ADDRESS = re.compile(r"(?:(?:\[(?P<ip6>[^]]+)\]|(?P<host>[^:]*)):)?(?P<port>\d{1,5})", re.ASCII)


async def run(arguments: Namespace) -> int:
    sources = find_sources(arguments)
    options = read_options(arguments, sources)
    prepare_process()
    if arguments.workers == 1:
        return await serve(arguments, sources, options, None, announce)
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
