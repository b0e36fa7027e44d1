"""Other people's programs, run as clients of a server."""

import asyncio
from pathlib import Path

ROOT = Path(__file__).parents[2]


async def run(*command, check=True):
    """Gives what it printed, with its complaints."""
    process = await asyncio.create_subprocess_exec(
        *command, cwd=ROOT, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )
    try:
        output = (await process.communicate())[0].decode()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    assert not (check and process.returncode), output[-3000:]
    return output


async def psql(dsn, *commands):
    """Each command's output follows the command. An error does not stop it."""
    each = (word for command in commands for word in ("-c", command))
    return await run("psql", "-X", "--echo-all", *each, dsn, check=False)
