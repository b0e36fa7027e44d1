"""Sends a statement's rows to the client."""

import asyncio
from collections.abc import Sequence

from asyncexec.server import replies
from asyncexec.server.backend.answers import Answer
from asyncexec.server.stream import ClientStream
from asyncexec.server.wire import Codec, RowWriter, Signature
from asyncexec.server.wire.rows import PIECE_BYTES
from asyncexec.values.batch import Batch

_NO_COLUMNS = replies.message(b"T", bytes(2))


def row_description(signature: Signature, formats: Sequence[bool], has_rows: bool) -> bytes:
    return _NO_COLUMNS if has_rows and not signature.columns else signature.row_description(formats)


class Reply:
    """The rows of one Execute or one simple statement, after their description if it `describes`.

    That is sent only with the first rows, because a plan that proves stale is made again.
    """

    def __init__(
        self,
        stream: ClientStream,
        codec: Codec,
        answer: Answer,
        formats: Sequence[bool],
        only: tuple[str, ...] | None,
        limit: int,
        *,
        describes: bool,
    ) -> None:
        self.count = self.nbytes = 0
        self._stream = stream
        self._codec = codec
        self._answer = answer
        self._formats = formats
        self._only = only
        self._limit = limit
        self._describes = describes
        self._writer: RowWriter | None = None

    async def add(self, batch: Batch) -> None:
        batch = batch.slice(0, self._limit - self.count)
        if not (batch.num_rows and self._answer.has_rows):
            return
        if self._writer is None:
            signature = await self._describe()
            self._writer = await self._codec.writer(signature, self._formats, self._only)
        for piece in batch.pieces(PIECE_BYTES):
            if self.count:
                await asyncio.sleep(0)
            self._stream.send(rows := await self._writer.encode(piece))
            self.nbytes += len(rows)
            self.count += piece.num_rows
            await self._stream.drain()

    async def end(self) -> None:
        if self._describes:
            await self._describe()

    async def _describe(self) -> Signature:
        signature = await self._codec.signature(self._answer.description)
        if self._describes:
            self._describes = False
            self._stream.send(row_description(signature, self._formats, self._answer.has_rows))
        return signature
