"""DDL and the other utility statements, with one server's outcome.

Read `migration.py` first. `definitions` says what a statement is about, `targets` which shards
are to run it, and `checks` what they could not see, each by itself.
"""
