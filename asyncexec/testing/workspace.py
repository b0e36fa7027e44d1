"""A directory for one server, which outlives neither its `close` nor this process."""

import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from asyncexec.errors import ResourceError
from asyncexec.testing import warden
from asyncexec.testing.binaries import server_user

LOOPBACK = "127.0.0.1"


class Workspace:
    """If this process dies, the server that wrote `pid_file` is sent `ending`."""

    def __init__(self, pid_file: str, ending: signal.Signals) -> None:
        self._user = server_user()
        parent = Path(tempfile.gettempdir()).resolve()
        # Root's own temporary directory may be closed to the server's user.
        if self._user and not all(
            p.stat().st_mode & stat.S_IXOTH for p in (parent, *parent.parents)
        ):
            parent = Path("/tmp")
        self.path = Path(tempfile.mkdtemp(prefix="asyncexec-", dir=parent))
        self.pid_file = self.path / pid_file
        try:
            self._hand_over(self.path)
            self._warden = subprocess.Popen(
                [sys.executable, "-I", warden.__file__, self.path, self.pid_file, ending.name],
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
        except BaseException:
            self.path.rmdir()
            raise

    def close(self) -> None:
        self._warden.communicate()

    def write(self, name: str, text: str) -> Path:
        path = self.path / name
        path.write_text(text)
        self._hand_over(path)
        return path

    def launch(self, *command: str | Path, **environment: str) -> subprocess.Popen[bytes]:
        with (self.path / "log").open("ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.path,
                env={"PATH": os.defpath, "LC_ALL": "C", **environment},
                start_new_session=True,
                **self._user,
            )

    def run(self, program: Path, *options: str | Path, **environment: str) -> None:
        with self.launch(program, *options, **environment) as process:
            if process.wait():
                raise self.failure(f"{program.name} failed")

    def log(self) -> str:
        return (self.path / "log").read_text(errors="replace")

    def failure(self, what: str) -> ResourceError:
        return ResourceError(what, detail=self.log()[-2000:].strip())

    def _hand_over(self, path: Path) -> None:
        if self._user:
            os.chown(path, self._user["user"], self._user["group"])


def free_port() -> int:
    """Another process may yet take it first."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        port: int = listener.getsockname()[1]
        return port
