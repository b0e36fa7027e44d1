"""A process that stops a server and deletes its directory once its standard input closes.

That happens however its parent ends, even by SIGKILL. Run as a script, so it imports nothing of
the package.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

_PATIENCE_SECONDS = 10.0


def stop_server(pid_file: Path, ending: signal.Signals) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.suppress(OSError, ValueError):
        pid = abs(int(pid_file.read_text().partition("\n")[0]))
        os.kill(pid, ending)
        while ending != signal.SIGKILL and pid_file.exists() and time.monotonic() < deadline:
            os.kill(pid, 0)
            time.sleep(0.01)


def main(directory: Path, pid_file: Path, ending: signal.Signals) -> None:
    for stopping in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stopping, signal.SIG_IGN)
    sys.stdin.buffer.read()
    # An orphaned initdb, or a server that is just starting, may still be adding files.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while directory.exists() and time.monotonic() < deadline:
        stop_server(pid_file, ending)
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), signal.Signals[sys.argv[3]])
