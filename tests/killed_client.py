"""`python -m tests.killed_client STEP DSN...` makes two transfers, and is killed in the second."""

import asyncio
import os
import signal
import sys

import asyncexec
from asyncexec.postgres.commit import Commit

OPTIONS = {"writable": True, "placements": [{"keys": {"accounts": "id"}, "method": "modulo"}]}
# Each is a method of the commit, and whether it has been done.
STEPS = {
    "before preparing": ("_prepare", False),
    "once one is prepared": ("_prepare", True),
    "before the decision": ("_decide", False),
    "after the decision": ("_decide", True),
    "once one is finished": ("_finish", True),
}


async def transfer(executor):
    async with executor.transaction() as tx:
        await tx.run("UPDATE accounts SET balance = balance - 2 WHERE id = 0")
        await tx.run("UPDATE accounts SET balance = balance + 1 WHERE id > 0")


def at_step(step, action, set_attribute=setattr):
    name, after = STEPS[step]
    original = getattr(Commit, name)

    async def interrupted(*args, **kwargs):
        after or await action()
        result = await original(*args, **kwargs)
        after and await action()
        return result

    set_attribute(Commit, name, interrupted)


async def main(step, *dsns):
    async def die():
        os.kill(os.getpid(), signal.SIGKILL)

    async with asyncexec.connect(list(dsns), **OPTIONS) as executor:
        await transfer(executor)
        at_step(step, die)
        await transfer(executor)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
