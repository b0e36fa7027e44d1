"""Tables that are files, or that have files beside their shards.

Such a table has no place. `split` runs a query once over its shards and once over its files,
and `scan` makes the node for a query over the files of one table. Every other query reaches
those two through the join planner, or by gathering its tables.
"""
