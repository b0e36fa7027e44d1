"""Query many PostgreSQL databases as one, from asyncio. Plan nodes are in `asyncexec.nodes`."""

import logging

from asyncexec.errors import (
    ClosedError,
    ConfigurationError,
    DataError,
    Error,
    PlanError,
    QueryTimeout,
    ResourceError,
    ShardError,
    ShardUnavailable,
    UnsupportedError,
)
from asyncexec.executor import Executor, connect
from asyncexec.nodes import Node
from asyncexec.result import Result, Row, Stream

__all__ = [
    "ClosedError",
    "ConfigurationError",
    "DataError",
    "Error",
    "Executor",
    "Node",
    "PlanError",
    "QueryTimeout",
    "ResourceError",
    "Result",
    "Row",
    "ShardError",
    "ShardUnavailable",
    "Stream",
    "UnsupportedError",
    "connect",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
