"""`executemany`: one statement for many rows of arguments, as one transaction.

runner      takes the rows a chunk at a time, and finds the first that fails
bulk        makes one statement of a chunk, where no server could tell the difference
joined      is that statement for an UPDATE
arrays      passes the rows to such a statement
pipelining  else sends each shard its rows' statements in one request
"""
