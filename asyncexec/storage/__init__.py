"""Files as tables: finding them, reading them, their indexes, and the buffer pool and read stream.

Imports only `runtime`, `values` and `errors`.
"""
