"""What the executor knows of its shards: as it was told, and as it has read from them.

Imports `postgres` and below.
"""
