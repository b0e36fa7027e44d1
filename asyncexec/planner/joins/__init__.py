"""Joins and subqueries that no one place can run.

`qualify` and `flatten` take a query apart, `graph` groups its tables into units that can each run
on the shards, `subqueries` turns subqueries into more units, `search` chooses an order and a
method by the estimates, and `build` makes the nodes. `batches` takes the subqueries that are left.
"""
