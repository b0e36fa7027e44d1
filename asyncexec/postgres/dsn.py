"""A connection string that keeps its password to itself."""

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from asyncexec.errors import ConfigurationError

_SCHEMES = ("postgresql", "postgres")
_HOST_AND_PORT = re.compile(r"(\[[^\]]+\]|[^:\[\]]*)(:\d*)?")


@dataclass(frozen=True)
class Dsn:
    text: str = field(repr=False)

    @classmethod
    def parse(cls, text: object, owner: str) -> "Dsn":
        """No error repeats any part of `text`: in a malformed one, any part may be the password."""
        if not isinstance(text, str):
            raise ConfigurationError(f"the DSN of {owner} must be text, not {type(text).__name__}")
        problem = _problem(text)
        if problem:
            raise ConfigurationError(
                f"the DSN of {owner} {problem}",
                hint="Write postgresql://user:password@host:port/database, "
                "with any @ / ? # [ ] % in the password percent-encoded.",
            )
        return cls(text)

    def with_database(self, name: str) -> "Dsn":
        parts = urlsplit(self.text)
        query = "&".join(
            p for p in parts.query.split("&") if not p.startswith(("dbname=", "database="))
        )
        return Dsn(
            f"{parts.scheme}://{parts.netloc}/{quote(name, safe='')}" + (query and f"?{query}")
        )

    def redact(self, message: str) -> str:
        parts = urlsplit(self.text)
        secrets = [value for key, value in parse_qsl(parts.query) if key.endswith("password")]
        if parts.password:
            secrets += [parts.password, unquote(parts.password)]
        for secret in secrets:
            message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
        return message


def _problem(text: str) -> str | None:
    try:
        parts = urlsplit(text)
        if parts.query:
            parse_qsl(parts.query, strict_parsing=True)
    except ValueError:
        return "is not a valid URI"
    if parts.scheme not in _SCHEMES or not text[len(parts.scheme) :].startswith("://"):
        return "does not start with postgresql://"
    hosts = parts.netloc.rpartition("@")[2].split(",")
    if not all(map(_HOST_AND_PORT.fullmatch, hosts)):
        return "has a host or port that is not valid"
    if parts.netloc.count("@") > 1 or "@" in parts.path or parts.fragment:
        return "has a character that must be percent-encoded"
    return None
