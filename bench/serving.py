"""`asyncexec serve` in a process of its own, for the suites that measure it."""

import asyncio
import json
import sys
import tempfile
from contextlib import asynccontextmanager


@asynccontextmanager
async def served(dsns, settings="", *flags):
    """Gives the DSN and the process. `settings` are lines of TOML."""
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        print(f"shards = {json.dumps(dsns)}\n{settings}", file=file, flush=True)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "asyncexec", "serve", "--config", file.name),
            *("--listen", "127.0.0.1:0", *flags),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            yield (await process.stdout.readline()).decode().strip(), process
        finally:
            process.terminate()
            await process.wait()
