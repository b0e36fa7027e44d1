"""A throwaway PostgreSQL server."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self
from urllib.parse import quote

import asyncpg

from asyncexec.errors import ClosedError, ResourceError
from asyncexec.sql.quote import identifier
from asyncexec.testing import warden
from asyncexec.testing.binaries import find_binaries, server_user

_HOST = "127.0.0.1"
_START_SECONDS = 60.0
_START_ATTEMPTS = 3
_SETTINGS = {
    "listen_addresses": _HOST,
    "unix_socket_directories": "",
    "max_connections": 200,
    "fsync": "off",
    "synchronous_commit": "off",
    "full_page_writes": "off",
    "TimeZone": "UTC",
}


class Cluster:
    """A server on loopback with a random password, deleted on leaving or when the process ends.

        with Cluster() as cluster:
            dsn = await cluster.create_database("eu", "CREATE TABLE t (a int)")

    `settings` are server settings. `binaries` is the directory that holds initdb.
    """

    def __init__(
        self,
        *,
        settings: Mapping[str, object] | None = None,
        binaries: str | os.PathLike[str] | None = None,
    ) -> None:
        self.port = 0
        self._binaries = find_binaries(binaries)
        self._settings = {**_SETTINGS, **(settings or {})}
        self._password = secrets.token_hex(16)
        self._directory = Path()
        self._warden: subprocess.Popen[bytes] | None = None
        self._server: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        user = server_user()
        # Root's own temporary directory may be closed to the server's user.
        self._directory = Path(tempfile.mkdtemp(prefix="asyncexec-", dir="/tmp" if user else None))
        try:
            self._warden = subprocess.Popen(
                [sys.executable, "-I", warden.__file__, self._directory],
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            password_file = self._directory / "password"
            password_file.write_text(self._password)
            if user:
                for path in (self._directory, password_file):
                    os.chown(path, user["user"], user["group"])
            options = ["--username=postgres", "--auth=scram-sha-256", f"--pwfile={password_file}"]
            options += ["--encoding=UTF8", "--locale=C", "--no-sync"]
            with self._launch("initdb", *options) as initdb:
                if initdb.wait():
                    raise self._failure("initdb failed")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop(signal.SIGQUIT)
        if self._warden is not None:
            self._warden.communicate()
            self._warden = None

    def start(self) -> None:
        """Start the server again after `stop`, on the same port."""
        if self._warden is None:
            raise ClosedError("enter the cluster first: `with Cluster() as cluster:`")
        if self._server is not None:
            return
        for _ in range(_START_ATTEMPTS):
            port = self.port or _free_port()  # which another process may take first
            settings = {**self._settings, "port": port}
            self._server = self._launch("postgres", *(f"--{k}={v}" for k, v in settings.items()))
            if self._became_ready(self._server):
                self.port = port
                return
            self._stop(signal.SIGQUIT)
        raise self._failure("PostgreSQL did not start")

    def stop(self) -> None:
        """Shut the server down, ending its sessions, and keep its data."""
        self._stop(signal.SIGINT)

    def dsn(self, database: str = "postgres") -> str:
        path = quote(database, safe="")
        return f"postgresql://postgres:{self._password}@{_HOST}:{self.port}/{path}"

    async def execute(self, sql: str, database: str = "postgres") -> None:
        """Run a script on a connection of its own."""
        connection = await asyncpg.connect(self.dsn(database))
        try:
            await connection.execute(sql)
        finally:
            await connection.close()

    async def create_database(self, name: str, script: str = "") -> str:
        """Create a database, run `script` in it, and return its DSN."""
        await self.execute(f"CREATE DATABASE {identifier(name)}")
        if script:
            await self.execute(script, name)
        return self.dsn(name)

    def _launch(self, program: str, *options: str) -> subprocess.Popen[bytes]:
        with (self._directory / "log").open("ab") as log:
            return subprocess.Popen(
                [self._binaries / program, "-D", self._directory / "data", *options],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._directory,
                env={"PATH": os.defpath, "LC_ALL": "C"},
                start_new_session=True,
                **server_user(),
            )

    def _became_ready(self, server: subprocess.Popen[bytes]) -> bool:
        pid_file = self._directory / "data" / "postmaster.pid"
        deadline = time.monotonic() + _START_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            try:
                if pid_file.read_text().split()[-1:] == ["ready"]:
                    return True
            except FileNotFoundError:
                pass
            time.sleep(0.01)
        return False

    def _stop(self, how: signal.Signals) -> None:
        if self._server is not None:
            self._server.send_signal(how)
            self._server.wait()
            self._server = None

    def _failure(self, what: str) -> ResourceError:
        log = (self._directory / "log").read_text(errors="replace")
        return ResourceError(what, detail=log[-2000:].strip())


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        port: int = listener.getsockname()[1]
        return port
