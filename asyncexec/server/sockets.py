"""The sockets on which a server listens."""

import socket
from contextlib import ExitStack

from asyncexec.config.server import ServerOptions
from asyncexec.errors import ConfigurationError

BACKLOG = 4096
# The kernel gives up a client that has vanished without a word after about a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def listen(options: ServerOptions, count: int = 1) -> list[socket.socket]:
    """All on one port. The kernel deals new clients among them."""
    host, port = options.host, options.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with ExitStack() as opened:
            # A socket that shares its port would not notice that another server has it.
            with socket.create_server((host, port), family=family) as trial:
                address = trial.getsockname()
            sockets = [
                opened.enter_context(
                    socket.create_server(
                        address, family=family, backlog=BACKLOG, reuse_port=count > 1
                    )
                )
                for _ in range(count)
            ]
            opened.pop_all()
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise ConfigurationError(f"could not listen on {spelled(host, port)}: {cause}") from None
    for listening in sockets:  # the clients' sockets inherit these
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                listening.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sockets


def spelled(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
