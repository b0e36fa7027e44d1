"""`asyncexec index TABLE COLUMN`."""

from rich.console import Console

from asyncexec.executor import Executor
from asyncexec.explain import printable
from asyncexec.indexing import write_index


async def run(executor: Executor, table: str, column: str, console: Console) -> None:
    written = await write_index(executor._shared, table, column)
    files = f"{written.files:,} file{'s' * (written.files != 1)}"
    line = f"Indexed {written.rows:,} rows of {files} in {written.path} ({written.nbytes:,} bytes)."
    console.print(printable(line), markup=False, highlight=False, soft_wrap=True)
