"""Speaks PostgreSQL's protocol, so that any client can use the shards as one database.

It is a front end on `Session`, and may import the executor and all below it. Read `listener.py`
first, and then what one client passes through:

    client          its task, from its first byte to its last
    stream          the client's socket, as messages, with backpressure both ways
    login           TLS, the protocol's version and the password; `accounts` says who may come
    connection      reads each message, and hands it on
    relay           or answers a repeated lookup with a shard's own bytes
    backend/        obeys the messages: statements, portals and the transaction
    wire/           values and their types, as a client sends and expects them

`requests` reads a client's messages, and `replies` writes the server's. `activity` tells what
clients are doing, and `peers` how the workers of one server reach each other.
"""

from asyncexec.server.listener import Server, serve

__all__ = ["Server", "serve"]
