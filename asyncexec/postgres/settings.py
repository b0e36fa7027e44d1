"""Settings that last for one transaction, and so are safe behind a pooler."""

from functools import lru_cache

from asyncexec.postgres import messages

Settings = tuple[tuple[str, str | None], ...]  # None is the session's default


@lru_cache(maxsize=4096)
def set_locally(settings: Settings) -> bytes:
    calls = (
        f"pg_catalog.set_config(${2 * i + 1}, ${2 * i + 2}, true)" for i in range(len(settings))
    )
    values = [None if text is None else text.encode() for pair in settings for text in pair]
    return messages.command("SELECT " + ", ".join(calls), values)
