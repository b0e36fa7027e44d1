"""Query many PostgreSQL databases as one, from asyncio. Plan nodes are in `asyncexec.nodes`."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING

from asyncexec.errors import (
    ClosedError,
    ConfigurationError,
    DataError,
    Error,
    PlanError,
    QueryTimeout,
    ResourceError,
    SerializationFailure,
    ShardError,
    ShardUnavailable,
    UnknownOutcome,
    UnsupportedError,
)

if TYPE_CHECKING:
    from asyncexec import sync as sync
    from asyncexec.executor import Executor, connect
    from asyncexec.nodes import Node
    from asyncexec.result import Result, Row, Stream
    from asyncexec.storage.prefetch.buffer_pool import BufferPool
    from asyncexec.storage.prefetch.read_stream import ReadStream
    from asyncexec.transaction import Transaction

__all__ = [
    "BufferPool",
    "ClosedError",
    "ConfigurationError",
    "DataError",
    "Error",
    "Executor",
    "Node",
    "PlanError",
    "QueryTimeout",
    "ReadStream",
    "ResourceError",
    "Result",
    "Row",
    "SerializationFailure",
    "ShardError",
    "ShardUnavailable",
    "Stream",
    "Transaction",
    "UnknownOutcome",
    "UnsupportedError",
    "connect",
]

# Imported on first use, so that `asyncexec --help` need not wait for Arrow.
_MODULES = {
    "Executor": "executor",
    "connect": "executor",
    "Node": "nodes",
    "Result": "result",
    "Row": "result",
    "Stream": "result",
    "Transaction": "transaction",
    "BufferPool": "storage.prefetch.buffer_pool",
    "ReadStream": "storage.prefetch.read_stream",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("dask", "nodes", "server", "sync", "testing"):
            return import_module(f"{__name__}.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


logging.getLogger(__name__).addHandler(logging.NullHandler())
