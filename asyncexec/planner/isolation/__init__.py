"""`isolated="joins"`: rewrites a bound statement to mean what it would if no ids collided.

A row's *label* is the name of its tenant. Joins, IN and EXISTS also compare labels, and a key is
grouped with its label. The result is planned like any statement that a user has written so.

An id that has lost its label is a *stray*, and may not be compared or grouped.

Read `labels` first, then `rewrite`. Imports only the logical plan.
"""
