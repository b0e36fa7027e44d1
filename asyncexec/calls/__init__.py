"""What the executor's methods do.

`call` takes a plan or SQL to a running query, and `restarts` decides whether one that failed starts
again. `work` is the life of a transaction. Imports `planner` and below.
"""
