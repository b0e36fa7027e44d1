"""Speaks PostgreSQL's protocol, so that any client can use the shards as one database.

It is a front end on `Session`, and may import the executor and all below it. Read `listener.py`
first, and then what one client passes through:

    stream          the client's socket, as messages, with backpressure both ways
    login           TLS, the protocol's version and the password; `accounts` says who may come
    connection      reads each message, and hands it on
    backend/        obeys the messages: statements, portals and the transaction
    wire/           values and their types, as a client sends and expects them

`requests` reads a client's messages, and `replies` writes the server's. `activity` knows what
every client is doing.
"""

from asyncexec.server.listener import Server, serve

__all__ = ["Server", "serve"]
