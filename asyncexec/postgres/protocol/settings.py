"""Settings that last for one transaction, and so are safe behind a pooler."""

import random
from functools import lru_cache

from asyncexec.postgres.protocol import messages

Settings = tuple[tuple[str, str | None], ...]  # None is the session's default


# For a deadlock across databases that cannot be looked for. They differ, so that one side survives.
_LOCK_TIMEOUT_MS = (60_000, 66_000)


@lru_cache(maxsize=4096)
def set_locally(settings: Settings) -> bytes:
    return messages.command(*setting_call(settings, "true"))


def set_for_the_session(settings: Settings) -> bytes:
    return messages.command(*setting_call(settings, "false"))


def limit_lock_waits() -> bytes:
    """Unless they are limited already."""
    return messages.command(
        "SELECT pg_catalog.set_config('lock_timeout', $1, true) "
        "WHERE pg_catalog.current_setting('lock_timeout') = '0'",
        [b"%d" % random.randint(*_LOCK_TIMEOUT_MS)],
    )


def setting_call(settings: Settings, locally: str) -> tuple[str, list[bytes | None]]:
    """A statement and its values."""
    calls = (
        f"pg_catalog.set_config(${2 * i + 1}, ${2 * i + 2}, {locally})"
        for i in range(len(settings))
    )
    values = [None if text is None else text.encode() for pair in settings for text in pair]
    return "SELECT " + ", ".join(calls), values
