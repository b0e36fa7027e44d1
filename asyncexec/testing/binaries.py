"""Finds PostgreSQL's server programs, and a user that they agree to run as."""

import os
import pwd
import re
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path
from typing import Any

from asyncexec.errors import ConfigurationError

VARIABLE = "ASYNCEXEC_POSTGRES_BIN"
OLDEST_VERSION = 14

_USUAL_PLACES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/local/pgsql/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
)


def server_user() -> dict[str, Any]:
    """Arguments for `subprocess`. PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    account = pwd.getpwnam("nobody")
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


def find_binaries(directory: str | os.PathLike[str] | None = None) -> Path:
    """`directory`, or the one that the variable names, or else the newest that can be found."""
    if chosen := directory or os.environ.get(VARIABLE):
        if _version(Path(chosen).absolute()) < OLDEST_VERSION:
            raise ConfigurationError(
                f"{os.fspath(chosen)} has no initdb and postgres of version {OLDEST_VERSION} or "
                "later that an unprivileged user can run"
            )
        return Path(chosen).absolute()
    candidates = [Path(path) for pattern in _USUAL_PLACES for path in glob(pattern)]
    candidates.append(Path(sys.prefix, "bin"))
    if on_path := shutil.which("initdb"):
        candidates.append(Path(on_path).resolve().parent)
    version, newest = max((_version(candidate), candidate) for candidate in set(candidates))
    if version < OLDEST_VERSION:
        raise ConfigurationError(
            f"no PostgreSQL server of version {OLDEST_VERSION} or later was found",
            hint=f"Install it (Debian: apt-get install postgresql), or set {VARIABLE} to the "
            "directory that holds initdb.",
        )
    return newest


def _version(directory: Path) -> int:
    if not (directory / "initdb").exists():
        return 0
    command = [str(directory / "postgres"), "--version"]
    try:
        banner = subprocess.run(command, capture_output=True, text=True, cwd="/", **server_user())
    except OSError:
        return 0
    found = re.search(r"\) (\d+)", banner.stdout)
    return int(found[1]) if found else 0
