"""`asyncexec setup`: creates the executor's own tables and grants, and interleaves sequences."""

from argparse import Namespace
from itertools import groupby

from asyncexec.cli.exits import Exit, harmless
from asyncexec.cli.sources import find_sources, require_a_match


async def run(arguments: Namespace) -> int:
    async with find_sources(arguments).connect(writable=not arguments.dry_run) as executor:
        require_a_match(executor)
        changes = await executor.setup(dry_run=arguments.dry_run)
    lines = []
    for shard, own in groupby(changes, lambda change: change.shard):
        lines += [f"-- in the database of {shard!r}", *(f"{change.sql};" for change in own)]
    print(*map(harmless, lines or ["-- Nothing needs to be set up."]), sep="\n")
    return Exit.SUCCESS
