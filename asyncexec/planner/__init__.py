"""SQL to plan.

`binder` resolves names, `places` says where a piece of a query can run, and each of `rules` moves
some work to the shards. What no rule takes is gathered and left to an Evaluate node, so every rule
is only an optimisation. PostgreSQL itself gives the types and the errors (`context`).
Imports `nodes` and below.
"""
