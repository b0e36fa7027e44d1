"""Values and their types, as a client sends and expects them. Read `codec.py` first."""

from asyncexec.server.wire.codec import Codec
from asyncexec.server.wire.declared import Declared
from asyncexec.server.wire.encodings import client_encoding
from asyncexec.server.wire.rows import RowWriter
from asyncexec.server.wire.signature import Signature

__all__ = ["Codec", "Declared", "RowWriter", "Signature", "client_encoding"]
