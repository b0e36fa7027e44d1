"""Queries of the system catalogs, which one database answers for all.

Read `scan.py` first. `survey` finds how the fleet differs from that database, `overlay` says that
in SQL, and `rewrite` puts it into the client's query. So nothing is created on any shard.
"""
