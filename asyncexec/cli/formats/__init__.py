"""The formats that rows are written in, one to a file. Each holds a bounded number of rows."""

from typing import Protocol

from asyncexec.values.batch import Batch
from asyncexec.values.printing import Style


class Writer(Protocol):
    """Its methods may block. It is given at least one batch, which may be empty."""

    def write(self, batch: Batch, style: Style) -> None: ...

    def finish(self) -> None:
        """Called only if every row has come, so that a failure never looks complete."""
