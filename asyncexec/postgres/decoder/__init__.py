"""Binary DataRow messages to Arrow arrays: compiled, or in plain Python where it was not built."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache

from asyncexec.postgres.decoder import plain
from asyncexec.postgres.decoder.contract import Decoder
from asyncexec.values.types import PgType


@cache
def _implementation() -> Callable[[Sequence[PgType]], Decoder]:
    try:
        from asyncexec.postgres.decoder._compiled import CompiledDecoder
    except ImportError:
        warnings.warn(
            "asyncexec was installed without its compiled decoder, so large results are read "
            "slowly; install a C compiler and then install asyncexec again",
            RuntimeWarning,
            stacklevel=1,
        )
        return plain.PlainDecoder
    return CompiledDecoder


def new_decoder(types: Sequence[PgType]) -> Decoder:
    return _implementation()(types)
