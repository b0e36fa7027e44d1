"""Sends the same messages to the server and to one PostgreSQL, and compares their replies."""

import struct
from urllib.parse import urlsplit

from asyncexec.postgres.protocol.messages import read_error, read_row_description
from tests.support.raw_client import message, query, raw_client

SYNC, FLUSH = message(b"S"), message(b"H")


def parse(sql, name="", oids=()):
    types = struct.pack(f"!H{len(oids)}I", len(oids), *oids)
    return message(b"P", f"{name}\0{sql}\0".encode() + types)


def bind(*values, statement="", portal="", formats=()):
    fields = (struct.pack("!i", len(text)) + text for text in (str(v).encode() for v in values))
    given = struct.pack("!HH", 0, len(values)) + b"".join(fields)
    wanted = struct.pack(f"!H{len(formats)}H", len(formats), *formats)
    return message(b"B", f"{portal}\0{statement}\0".encode() + given + wanted)


def describe(kind, name=""):
    return message(b"D", f"{kind}{name}\0".encode())


def execute(portal="", rows=0):
    return message(b"E", f"{portal}\0".encode() + struct.pack("!i", rows))


def close(kind, name=""):
    return message(b"C", f"{kind}{name}\0".encode())


def run(sql, *values, rows=0):
    """As libpq sends a statement with parameters, but for the Sync."""
    return parse(sql) + bind(*values) + describe("P") + execute(rows=rows)


def _gist(kind, body):
    """Without what differs between any two databases, or is worded differently on purpose."""
    if kind == b"T":
        return "T", [(field.name, field.type_oid) for field in read_row_description(body)]
    if kind == b"E":
        return "E", read_error(body)["C"]
    if kind == b"N":
        return "N", *map(read_error(body).get, "VCM")
    return kind.decode(), body


async def exchange(client, step):
    """A step is a simple query, or else messages to which a Sync is added."""
    client.send(query(step) if isinstance(step, str) else step + SYNC)
    replies = await client.replies()
    found = [_gist(*reply) for reply in replies]
    errors = [read_error(body)["M"] for kind, body in replies if kind == b"E"]
    # Notices and settings may come at any time, and in any order.
    return sorted(found, key=lambda one: one if one[0] in "NS" else ()), errors


class Twins:
    """A client of the server, and one of the oracle."""

    def __init__(self, ours, theirs):
        self.ours, self.theirs = ours, theirs

    @classmethod
    async def of(cls, resources, served_dsn, oracle_dsn, **parameters):
        clients = []
        for dsn in (served_dsn, oracle_dsn):
            client = await resources.enter_async_context(raw_client(dsn, logged_in=False))
            await client.log_in(database=urlsplit(dsn).path[1:], **parameters)
            clients.append(client)
        return cls(*clients)

    async def agree(self, *steps):
        differences = []
        for step in steps:
            (ours, errors), (theirs, _) = [
                await exchange(c, step) for c in (self.ours, self.theirs)
            ]
            if _unless_failed(ours) != _unless_failed(theirs):
                differences.append(f"{step!r}\n    ours {ours} {errors}\n  theirs {theirs}")
        assert not differences, "\n".join(differences)


def _unless_failed(replies):
    """The planner may find a statement's error a message sooner or later, and before its rows."""
    for at, reply in enumerate(replies):
        if reply[0] == "E":
            while at and replies[at - 1][0] in "12TnD":
                at -= 1
            return replies[:at] + replies[replies.index(reply) :]
    return replies
