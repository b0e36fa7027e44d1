"""The shards' schemas as one database's: DDL, and queries of the system catalogs.

Read `schema.py` first. `catalogs/` answers the queries, and `ddl/` runs the statements. Nothing
here knows of the protocol.
"""

from asyncexec.server.schema.catalogs.queries import CatalogQuery
from asyncexec.server.schema.ddl.definitions import Definition
from asyncexec.server.schema.schema import Schema, recognise
from asyncexec.server.schema.sequences import with_furthest_rows

__all__ = ["CatalogQuery", "Definition", "Schema", "recognise", "with_furthest_rows"]
