"""Real PostgreSQL servers for tests, and a network link that can be made slow or broken."""

from asyncexec.testing.cluster import Cluster, Replica
from asyncexec.testing.link import Link

__all__ = ["Cluster", "Link", "Replica"]
