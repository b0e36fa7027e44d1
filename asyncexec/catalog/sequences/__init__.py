"""Keeps the shards' sequences apart, by giving each shard a lane of its own in their values.

sequence   one shard's sequence, and the SQL that reads and guards it
family     the sequences that would be one on one server, and whether they overlap
lanes      the statements that interleave a family
survey     finds the families in the databases
passing    moves a sequence past values that were written explicitly

Nothing is stored. A lane is a sequence's increment and the remainder of its start.
"""
