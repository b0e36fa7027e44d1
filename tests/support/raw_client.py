"""A client that sends the protocol's messages as it is told, for what no driver would send."""

import asyncio
import hmac
import secrets
import struct
from base64 import b64decode, b64encode
from contextlib import asynccontextmanager, suppress
from hashlib import pbkdf2_hmac, sha256
from urllib.parse import urlsplit

from asyncexec.postgres.protocol.messages import read_error, read_text_row
from tests.support.servers import PATIENCE_SECONDS


def message(kind, body=b""):
    return kind + struct.pack("!i", len(body) + 4) + body


def query(sql):
    return message(b"Q", sql.encode() + b"\0")


def startup(version=(3, 0), **parameters):
    pairs = b"".join(f"{name}\0{value}\0".encode() for name, value in parameters.items())
    return message(b"", struct.pack("!HH", *version) + pairs + b"\0")


class RawClient:
    def __init__(self, dsn, reader, writer):
        self.dsn, self.reader, self.writer = dsn, reader, writer
        self.key = None

    def send(self, *messages):
        self.writer.write(b"".join(messages))

    async def receive(self):
        """A kind and a body, or None once the server has closed the connection."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            try:
                kind, size = struct.unpack("!ci", await self.reader.readexactly(5))
                return kind, await self.reader.readexactly(size - 4)
            except (asyncio.IncompleteReadError, ConnectionError):
                return None

    async def replies(self, until=b"Z"):
        """Up to a message of that kind, or to the end of the connection."""
        found = []
        while reply := await self.receive():
            found.append(reply)
            if reply[0] == until:
                break
        return found

    async def farewell(self):
        """The SQLSTATE with which the server ends the connection."""
        *_, (kind, body) = await self.replies(until=None)
        assert (kind, read_error(body)["S"]) == (b"E", "FATAL")
        return read_error(body)["C"]

    async def rows(self, sql):
        self.send(query(sql))
        replies = await self.replies()
        assert not [body for kind, body in replies if kind == b"E"]
        return [read_text_row(body) for kind, body in replies if kind == b"D"]

    async def log_in(self, version=(3, 0), **parameters):
        """Gives what came before the request for a password."""
        self.send(startup(version, user=self.dsn.username, **parameters))
        *earlier, (_, request) = await self.replies(until=b"R")
        if request != bytes(4):
            await self._prove()
        self.key = dict(await self.replies())[b"K"]
        return earlier

    async def _prove(self):
        """By hand, since scramp refuses the few iterations of a test's PostgreSQL."""
        first = b"n=someone,r=" + secrets.token_hex(12).encode()
        length = struct.pack("!i", len(first) + 3)
        self.send(message(b"p", b"SCRAM-SHA-256\0" + length + b"n,," + first))
        challenge = (await self.receive())[1][4:]
        nonce, salt, iterations = (field[2:] for field in challenge.split(b","))
        salted = pbkdf2_hmac("sha256", self.dsn.password.encode(), b64decode(salt), int(iterations))
        key, final = hmac.digest(salted, b"Client Key", "sha256"), b"c=biws,r=" + nonce
        signed = hmac.digest(sha256(key).digest(), b",".join([first, challenge, final]), "sha256")
        proof = bytes(a ^ b for a, b in zip(key, signed, strict=True))
        self.send(message(b"p", final + b",p=" + b64encode(proof)))
        assert (await self.receive())[0] == b"R"

    async def cancel(self, key=None):
        async with raw_client(self.dsn.geturl(), logged_in=False) as other:
            other.send(message(b"", struct.pack("!HH", 1234, 5678) + (key or self.key)))
            assert await other.receive() is None


@asynccontextmanager
async def raw_client(dsn, *, logged_in=True, **parameters):
    dsn = urlsplit(dsn)
    client = RawClient(dsn, *await asyncio.open_connection(dsn.hostname, dsn.port))
    try:
        if logged_in:
            await client.log_in(**parameters)
        yield client
    finally:
        client.writer.transport.abort()
        with suppress(ConnectionError):
            await client.writer.wait_closed()


def sqlstates(replies):
    return [read_error(body)["C"] for kind, body in replies if kind == b"E"]
