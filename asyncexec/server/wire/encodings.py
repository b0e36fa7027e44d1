"""The encodings of a client's text, and of the data of a COPY."""

import re

from asyncexec.errors import UnsupportedError
from asyncexec.server.requests import invalid_byte

UTF8 = "UTF8"
# PostgreSQL converts nothing for a client that names this one.
_UNCONVERTED = "SQL_ASCII"
_ISO_8859_PARTS = (1, 2, 3, 4, 9, 10, 13, 14, 15, 16)
# Those for which Python's table is PostgreSQL's, by PostgreSQL's names without punctuation.
_CODECS = {
    **dict.fromkeys(("utf8", "unicode", "sqlascii"), "utf-8"),
    **{f"latin{n}": f"iso8859-{part}" for n, part in enumerate(_ISO_8859_PARTS, 1)},
    **{f"iso8859{part}": f"iso8859-{part}" for part in (*_ISO_8859_PARTS, 5, 6, 7, 8)},
    **{f"{w}{n}": f"cp{n}" for n in (866, 874, *range(1250, 1259)) for w in ("win", "windows")},
    "koi8": "koi8-r",
    "koi8r": "koi8-r",
    "koi8u": "koi8-u",
}


def client_encoding(name: str) -> str:
    """The name to report for the one that a client asks for."""
    if _CODECS.get(_bare(name)) != "utf-8":
        raise UnsupportedError(
            f'client_encoding "{name}" is not supported',
            sqlstate="0A000",
            hint="Use UTF8. COPY takes other encodings in its ENCODING option.",
        )
    return _UNCONVERTED if _bare(name) == "sqlascii" else UTF8


def codec_of(name: str) -> str:
    """Python's name for an encoding of PostgreSQL's."""
    if (codec := _CODECS.get(_bare(name))) is None:
        raise UnsupportedError(
            f'the encoding "{name}" is not supported',
            sqlstate="0A000",
            hint="Use UTF8, or an encoding with one byte for each character.",
        )
    return codec


def decoded(raw: bytes) -> str:
    """Refuses what PostgreSQL's text cannot hold."""
    try:
        text = raw.decode()
    except UnicodeDecodeError as error:
        raise invalid_byte(raw[error.start]) from None
    if "\0" in text:
        raise invalid_byte(0)
    return text


def _bare(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())
