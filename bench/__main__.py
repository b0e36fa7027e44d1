"""`python -m bench [--against COMMIT] [SUITE ...]`. Exits with 1 if a target is missed.

A suite is a module. Its `run(fixtures, report)` times today's code beside other tools. Its
`compare(fixtures, comparison)`, if it has one, times today's code beside an earlier commit's.
"""

import argparse
import gc
import os
import sys
from contextlib import nullcontext
from importlib import import_module

import asyncpg
import uvloop

from asyncexec.testing import Cluster
from bench.comparison import Comparison
from bench.fixtures import Fixtures
from bench.harness import Report
from bench.versions import checkout

SUITES = (
    "reading",
    "overlap",
    "latency",
    "memory",
    "sql",
    "release",
    "planning",
    "joins",
    "kernels",
    "spilling",
    "crowd",
    "tpch",
    "warehouse",
    "analytics",
    "dask",
    "load",
    "tenants",
    "prefetch",
    "files",
    "writes",
    "application",
    "foreign_keys",
    "consistency",
    "export",
    "server",
    "server_rows",
)
SETTINGS = {
    "shared_buffers": "1GB",
    "jit": "off",
    "autovacuum": "off",
    "max_connections": 300,
    "max_prepared_transactions": 32,
}


async def run(cluster, suites, report, earlier):
    connection = await asyncpg.connect(cluster.dsn())
    version = await connection.fetchval("SHOW server_version")
    # Hashed as a real server would, so that connecting costs what it does there.
    await connection.execute(f"ALTER ROLE postgres PASSWORD '{cluster.password}'")
    await connection.close()
    report.console.print(f"PostgreSQL {version}, {os.cpu_count()} cores. Ratios are ours / peer.\n")
    fixtures = Fixtures(cluster)
    for suite in suites:
        if earlier is None:
            await suite.run(fixtures, report)
        else:
            await suite.compare(fixtures, Comparison(report, earlier))
        report.flush()


def main():
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--against", metavar="COMMIT", help="compare with this commit's code")
    arguments = parser.parse_args()
    names = arguments.suites or SUITES
    if unknown := set(names) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}")
    suites = [import_module(f"bench.{name}") for name in names]
    if arguments.against:
        suites = [suite for suite in suites if hasattr(suite, "compare")]
        if arguments.suites and len(suites) < len(names):
            parser.error("not all of these suites have cases to compare with a commit")
    gc.freeze()  # so that collecting between runs is quick
    report = Report()
    with (
        checkout(arguments.against) if arguments.against else nullcontext() as earlier,
        Cluster(settings=SETTINGS) as cluster,
    ):
        uvloop.run(run(cluster, suites, report, earlier))
    report.console.print(
        f"Missed: {'; '.join(report.missed)}" if report.missed else "All targets met."
    )
    return bool(report.missed)


if __name__ == "__main__":
    sys.exit(main())
