"""INSERT, UPDATE, DELETE, COPY and SELECT … FOR UPDATE.

`probe` makes a SELECT of a write, which the binder, the pruner and `places` treat as any other.
`statement` makes a write of it again. Whatever it reads that does not lie with the rows to be
written is read first and sent along, by `read_first`.
"""
