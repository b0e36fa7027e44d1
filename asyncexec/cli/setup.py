"""`asyncexec setup`: creates the executor's own tables and grants, and interleaves sequences."""

import logging
import sys
from argparse import Namespace
from itertools import groupby
from logging.handlers import BufferingHandler

from asyncexec.cli.exits import Exit, harmless
from asyncexec.cli.sources import find_sources, require_a_match
from asyncexec.transactions.setup import Change


async def run(arguments: Namespace) -> int:
    # A sequence that is running out is reported there.
    log, warnings = logging.getLogger("asyncexec.sequences"), BufferingHandler(sys.maxsize)
    log.addHandler(warnings)
    try:
        changes = await _set_up(arguments)
    finally:
        log.removeHandler(warnings)
    for warning in warnings.buffer:
        print(harmless(f"warning: {warning.getMessage()}"), file=sys.stderr)
    lines = []
    for shard, own in groupby(changes, lambda change: change.shard):
        lines += [f"-- in the database of {shard!r}", *(f"{change.sql};" for change in own)]
    print(*map(harmless, lines or ["-- Nothing needs to be set up."]), sep="\n")
    return Exit.SUCCESS


async def _set_up(arguments: Namespace) -> list[Change]:
    async with find_sources(arguments).connect(writable=not arguments.dry_run) as executor:
        require_a_match(executor)
        return await executor.setup(dry_run=arguments.dry_run)
