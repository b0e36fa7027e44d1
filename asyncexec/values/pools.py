"""Which allocator the kernels that make large arrays use.

Arrow's default one is the faster, but each thread keeps tens of megabytes of what it has freed.
That would dwarf a small `memory_limit`, and the default is the application's to choose.
"""

import ctypes
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache

import pyarrow as pa

SYSTEM = pa.system_memory_pool()

# None is Arrow's default. A query sets it for its own tasks and threads.
CURRENT: ContextVar[pa.MemoryPool | None] = ContextVar("asyncexec memory pool", default=None)


def give_back_unused() -> None:
    """Return freed pages to the operating system."""
    pa.default_memory_pool().release_unused()
    # `SYSTEM.release_unused()` leaves glibc's free pages resident.
    if (trim := _malloc_trim()) is not None:
        trim(ctypes.c_size_t(0))


@cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
