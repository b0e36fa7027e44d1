"""`asyncexec recover`: finishes the commits that a crash has left prepared."""

from argparse import Namespace

from asyncexec.cli.exits import Exit, harmless
from asyncexec.cli.sources import find_sources, require_a_match

_LEFT = {
    "running": "left prepared, since its writer has yet to decide",
    "unknown": "left prepared, since the database that decides is not among these shards",
}


async def run(arguments: Namespace) -> int:
    """It fails if something is left that running it again will not settle."""
    async with find_sources(arguments).connect(writable=True) as executor:
        require_a_match(executor)
        found = await executor.recover()
    lines = [f"{r.shard}: {r.transaction} {_LEFT.get(r.outcome, r.outcome)}" for r in found]
    print(*map(harmless, lines or ["Nothing was left prepared."]), sep="\n")
    return Exit.FAILURE if any(r.outcome == "unknown" for r in found) else Exit.SUCCESS
