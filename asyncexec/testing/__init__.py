"""Real PostgreSQL servers and poolers for tests, and a link that can be made slow or broken."""

from asyncexec.testing.cluster import Cluster, Replica
from asyncexec.testing.link import Link
from asyncexec.testing.pgbouncer import PgBouncer

__all__ = ["Cluster", "Link", "PgBouncer", "Replica"]
