"""How the workers of one server reach each other, since any of them may get a client's cancel."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_PATIENCE_SECONDS = 2.0


class Peers(NamedTuple):
    """One worker's view of them all. Each has a Unix socket in a private folder."""

    number: int = 0
    paths: Sequence[str] = ("",)

    @property
    def others(self) -> list[int]:
        return [number for number in range(len(self.paths)) if number != self.number]

    async def listen(self, answer: Callable[..., object]) -> asyncio.Server:
        async def reply(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(OSError, ValueError):  # the worker that asked has ended
                writer.write(json.dumps(answer(*json.loads(await reader.read()))).encode())
            writer.close()

        return await asyncio.start_unix_server(reply, self.paths[self.number])

    async def ask(self, number: int, *question: object) -> Any:
        """None if that worker is not there."""
        with suppress(OSError, ValueError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                reader, writer = await asyncio.open_unix_connection(self.paths[number])
                try:
                    writer.write(json.dumps(question).encode())
                    writer.write_eof()
                    return json.loads(await reader.read())
                finally:
                    writer.close()
        return None
