"""Keeps unique keys unique across shards, where they lack the shard key.

A statement writes first, and its shards' own indexes do their part. The keys that it wrote are
then locked (`locks`) and looked up on every shard (`lookup`). One that two shards hold fails the
statement (`check`). ON CONFLICT looks first, and sends a row to where it conflicts (`arbiter`).

Read `keys` and then `check`. It imports the rest of `execution`, but not `audit`.
"""
