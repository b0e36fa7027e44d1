"""`asyncexec recover`."""

from rich.console import Console

from asyncexec.executor import Executor
from asyncexec.explain import printable

_LEFT = {
    "running": "left prepared, since its writer has yet to decide",
    "unknown": "left prepared, since the database that decides is not among these shards",
}


async def run(executor: Executor, console: Console) -> int:
    """The exit code: 1 if something is left that running it again will not settle."""
    found = await executor.recover()
    lines = [f"{r.shard}: {r.transaction} {_LEFT.get(r.outcome, r.outcome)}" for r in found]
    for line in lines or ["Nothing was left prepared."]:
        console.print(printable(line), markup=False, highlight=False, soft_wrap=True)
    return int(any(recovered.outcome == "unknown" for recovered in found))
