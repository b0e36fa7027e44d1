"""COPY between a client and the shards. `statement.py` reads it; `load.py` and `dump.py` run it.

Both speak the protocol up to CommandComplete, and give the number of rows for that.
"""

from asyncexec.server.copy.dump import dump, query_of
from asyncexec.server.copy.load import load
from asyncexec.server.copy.statement import read_copy

__all__ = ["dump", "load", "query_of", "read_copy"]
