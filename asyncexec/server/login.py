"""A connection's first messages: TLS, the protocol's version, and the password."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from scramp import ScramException, ScramMechanism

from asyncexec.config.server import ServerOptions
from asyncexec.errors import ConfigurationError, Error
from asyncexec.server import replies
from asyncexec.server.accounts import Credentials
from asyncexec.server.requests import PASSWORD, Fields, ProtocolViolation, read_parameters
from asyncexec.server.stream import ClientStream

MAX_LOGIN_MESSAGE_BYTES = 10_000  # as in PostgreSQL
_CANCEL, _TLS, _GSS = (1234, 5678), (1234, 5679), (1234, 5680)
_SCRAM, _SCRAM_PLUS = "SCRAM-SHA-256", "SCRAM-SHA-256-PLUS"
_OK, _SASL, _SASL_CONTINUE, _SASL_FINAL = 0, 10, 11, 12


class Tls(NamedTuple):
    context: ssl.SSLContext
    certificate: str  # as PEM, to which a password's proof can be bound


class CancelRequest(NamedTuple):
    process_id: int
    secret: bytes


class Startup(NamedTuple):
    user: str
    parameters: Mapping[str, str]  # the database, `options`, and any settings
    is_encrypted: bool


def load_tls(options: ServerOptions) -> Tls | None:
    if options.tls_certificate is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["postgresql"])
    try:
        # With no password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(options.tls_certificate, options.tls_key, password="")
        return Tls(context, Path(options.tls_certificate).read_text("ascii", "ignore"))
    except OSError as error:
        files = " and ".join(filter(None, (options.tls_certificate, options.tls_key)))
        cause = error.strerror
        if isinstance(error, ssl.SSLError):
            cause = "a certificate and its unencrypted key are needed, in PEM"
        raise ConfigurationError(f"could not use {files} for TLS: {cause}") from None


async def read_startup(stream: ClientStream, tls: Tls | None) -> Startup | CancelRequest:
    asked, is_encrypted = set(), False
    while True:
        fields = Fields(await stream.receive_unmarked(MAX_LOGIN_MESSAGE_BYTES))
        version = fields.count(), fields.count()
        if version == _CANCEL:
            return CancelRequest(fields.int32(), fields.take(4))
        if version not in (_TLS, _GSS) or version in asked or is_encrypted:
            break
        asked.add(version)
        if version == _TLS and tls is not None:
            await stream.start_tls(tls.context)
            is_encrypted = True
        else:
            stream.send(b"N")
    major, minor = version
    if major != 3:
        message = f"unsupported frontend protocol {major}.{minor}: server supports 3.0"
        raise Error(message, sqlstate="0A000")
    parameters = read_parameters(fields)
    extensions = [name for name in parameters if name.startswith("_pq_.")]
    if minor or extensions:
        stream.send(replies.negotiate_version(0, extensions))
    if not (user := parameters.pop("user", "")):
        raise Error("no PostgreSQL user name specified in startup packet", sqlstate="28000")
    known = {name: value for name, value in parameters.items() if name not in extensions}
    return Startup(user, known, is_encrypted)


async def authenticate(
    stream: ClientStream, startup: Startup, credentials: Credentials, tls: Tls | None
) -> None:
    binding = ("tls-server-end-point", tls.certificate) if tls and startup.is_encrypted else None
    offered = [_SCRAM_PLUS, _SCRAM] if binding else [_SCRAM]
    stream.send(replies.authentication(_SASL, b"".join(map(replies.string, [*offered, ""]))))
    first = Fields(await _answer(stream))
    if (mechanism := first.text()) not in offered:
        raise ProtocolViolation("client selected an invalid SASL authentication mechanism")
    verifier = credentials.verifier(startup.user)
    try:
        exchange = ScramMechanism(mechanism).make_server(lambda _: verifier, binding)
        # libpq gives no name here, which scramp refuses. The proof is of what was really sent.
        flag, identity, bare = (first.value() or b"").decode().split(",", 2)
        exchange.set_client_first(f"{flag},{identity},n=any,{bare.partition(',')[2]}")
        exchange.client_first_bare = bare
        stream.send(replies.authentication(_SASL_CONTINUE, exchange.get_server_first().encode()))
        exchange.set_client_final((await _answer(stream)).decode())
        stream.send(replies.authentication(_SASL_FINAL, exchange.get_server_final().encode()))
    except (ScramException, ValueError):
        message = f'password authentication failed for user "{startup.user}"'
        raise Error(message, sqlstate="28P01") from None
    stream.send(replies.authentication(_OK))


async def _answer(stream: ClientStream) -> bytes:
    kind, body = await stream.receive()
    if kind != PASSWORD:
        raise ProtocolViolation(f"expected SASL response, got message type {kind}")
    return body
