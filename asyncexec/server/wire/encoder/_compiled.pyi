from collections.abc import Callable, Sequence

import pyarrow as pa

from asyncexec.server.wire.encoder.plain import Field

class Zone:
    def __init__(self, ask: Callable[[int], int]) -> None: ...

class CompiledEncoder:
    def __init__(self, fields: Sequence[Field], zone: Zone) -> None: ...
    def encode(self, arrays: Sequence[pa.Array], rows: int) -> bytes: ...
