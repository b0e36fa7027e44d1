"""What the formats with a line for each row share."""

import re

import pyarrow as pa

from asyncexec.cli.destination import Destination
from asyncexec.values.printing import text_bytes

_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def holds_any(texts: pa.Array, characters: bytes) -> list[str]:
    """Those of `characters` that occur, found much faster than by a look at each string."""
    whole = text_bytes(texts).to_pybytes()
    return [chr(character) for character in characters if character in whole]


def write_text(destination: Destination, data: pa.Buffer) -> None:
    """A terminal gets escapes in place of what it would obey."""
    if destination.is_terminal:
        text = data.to_pybytes().decode(errors="replace")
        data = _CONTROLS.sub(lambda control: f"\\u{ord(control[0]):04x}", text).encode()
    destination.write(data)
