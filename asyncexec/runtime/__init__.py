"""What a running query owns: its tasks, queues, memory, temporary file and measurements.

Knows nothing of PostgreSQL or of plans. Imports `values` and `errors`.
"""
