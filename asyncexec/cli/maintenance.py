"""The commands whose work is done on an open executor, by a module of their own."""

from argparse import Namespace

from asyncexec.cli import index as indexing
from asyncexec.cli import recover as recovering
from asyncexec.cli.drawing import new_console
from asyncexec.cli.exits import Exit
from asyncexec.cli.sources import find_sources


async def index(arguments: Namespace) -> int:
    async with find_sources(arguments).connect() as executor:
        await indexing.run(executor, arguments.table, arguments.column, new_console())
    return Exit.SUCCESS


async def recover(arguments: Namespace) -> int:
    async with find_sources(arguments).connect(writable=True) as executor:
        return await recovering.run(executor, new_console())
