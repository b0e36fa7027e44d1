"""What the executor is told about its shards. Imports `postgres` and below."""
