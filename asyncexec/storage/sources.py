"""Where a table's files are, and how to reach them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote

import pyarrow as pa
from pyarrow import fs

from asyncexec.errors import ConfigurationError, suggest
from asyncexec.storage.csv.options import CsvOptions
from asyncexec.values.caching import cached_property

Format = Literal["parquet", "arrow", "csv"]
FORMATS: tuple[Format, ...] = ("parquet", "arrow", "csv")
# Each setting of an S3 bucket, and pyarrow's name for it, which a URL may use as well.
S3_SETTINGS = {
    "endpoint": "endpoint_override",
    "region": "region",
    "scheme": "scheme",
    "access_key": "access_key",
    "secret_key": "secret_key",
    "session_token": "session_token",
    "anonymous": "anonymous",
}

_URL = re.compile(r"([a-z][a-z0-9+.-]*)://(.*)", re.IGNORECASE | re.DOTALL)
# A `?` is also a wildcard, so only one before `name=` starts the settings.
_QUERY = re.compile(r"\?(?=\w+=)")
# A secret key may hold a slash, which a bucket's name cannot, nor a colon.
_KEYS = re.compile(r"([^/:@]+):([^@]*)@(.*)", re.DOTALL)
_USER = re.compile(r"^[^/]*@")
_IN_URLS = S3_SETTINGS | {name: name for name in S3_SETTINGS.values()}
_NEARLY = 0.75
_IGNORED_IN_URLS = ("allow_bucket_creation", "allow_bucket_deletion")
# For each of three attempts. Nothing can interrupt a request, and Python waits for it at exit.
_SILENCE_SECONDS = 10


@dataclass(frozen=True, eq=False)
class FileSource:
    """One entry of the `files` option: a `path` on some file system, or else `rows`."""

    table: str
    path: str = ""  # of a file or a folder, or a glob
    rows: pa.Table | None = field(default=None, repr=False)
    format: Format | None = None
    csv: CsvOptions = field(default_factory=CsvOptions)
    ignore_log: bool = False  # of a table format
    may_be_encoded: bool = False  # the path is from a URL, and perhaps percent-encoded
    s3: Mapping[str, Any] | None = field(default=None, repr=False)  # pyarrow's arguments
    given_filesystem: fs.FileSystem | None = field(default=None, repr=False)
    is_granted: bool = True  # else only its name is known, to a user who may not read it

    @classmethod
    def at(cls, table: str, place: str, s3: Mapping[str, Any], **fields: Any) -> FileSource:
        """`place` is a path or a URL. `s3` has settings under the names of `S3_SETTINGS`."""
        url = _URL.fullmatch(place)
        scheme = url[1].lower() if url else "file"
        if s3 and scheme != "s3":
            message = f'the files of "{table}" take "{min(s3)}" only with s3://'
            raise ConfigurationError(message).under(min(s3))
        if fields.get("given_filesystem") is not None:
            path = _path_alone(scheme, url[2]) if url else place
            return cls(table, path, may_be_encoded=bool(url), **fields)
        if url and scheme == "s3":
            path, settings = _read_s3_url(table, url[2])
            settings |= {S3_SETTINGS[name]: value for name, value in s3.items()}
            settings = _checked(table, settings)
            return cls(table, path.strip("/"), may_be_encoded=True, s3=settings, **fields)
        if scheme != "file":
            raise ConfigurationError(
                f'the files of "{table}" are at a {scheme}:// URL, and only s3:// is known',
                hint='Give {"path": …, "filesystem": …} with any pyarrow.fs.FileSystem.',
            )
        return cls(
            table, os.path.abspath(os.path.expanduser(unquote(url[2]) if url else place)), **fields
        )

    @property
    def is_local(self) -> bool:
        given = self.given_filesystem
        return self.s3 is None and (given is None or isinstance(given, fs.LocalFileSystem))

    @cached_property
    def filesystem(self) -> fs.FileSystem:
        """Making one may block."""
        if self.s3 is not None:
            return fs.S3FileSystem(request_timeout=_SILENCE_SECONDS, **self.s3)
        return self.given_filesystem or fs.LocalFileSystem()

    def label(self, path: str) -> str:
        """For messages. It has no keys."""
        if self.rows is not None:
            return f'the Arrow table "{self.table}"'
        return path if self.s3 is None else f"s3://{path}"


def _path_alone(scheme: str, rest: str) -> str:
    """Without the keys and settings of a URL, which a given file system has no use for."""
    keys = _KEYS.fullmatch(rest) if scheme == "s3" else None
    return _split_settings(keys[3] if keys else _USER.sub("", rest))[0]


def _split_settings(text: str) -> tuple[str, list[tuple[str, str]]]:
    """What follows a `?` is part of the key, unless it names a setting or nearly does."""
    for mark in _QUERY.finditer(text):
        pairs = parse_qsl(text[mark.end() :].replace("+", "%2B"), keep_blank_values=True)
        known = [*_IN_URLS, *_IGNORED_IN_URLS]
        if any(get_close_matches(name, known, cutoff=_NEARLY) for name, _ in pairs):
            return text[: mark.start()], [(name, value) for name, value in pairs if value]
    return text, []


def _read_s3_url(table: str, rest: str) -> tuple[str, dict[str, Any]]:
    settings: dict[str, Any] = {}
    if keys := _KEYS.fullmatch(rest):
        settings = {"access_key": unquote(keys[1]), "secret_key": unquote(keys[2])}
        rest = keys[3]
    path, pairs = _split_settings(rest)
    for name, value in pairs:
        if name in _IN_URLS:
            settings[_IN_URLS[name]] = value
        elif name not in _IGNORED_IN_URLS:
            raise ConfigurationError(
                f'the URL of "{table}" has the unknown setting "{name}"{suggest(name, _IN_URLS)}'
            )
    if not re.fullmatch(r"[\w.-]+", path.partition("/")[0]):
        raise ConfigurationError(
            f'the URL of "{table}" must look like s3://bucket/path, with no wildcard in the bucket'
        )
    return path, settings


def _checked(table: str, settings: dict[str, Any]) -> dict[str, Any]:
    if ("access_key" in settings) != ("secret_key" in settings):
        raise ConfigurationError(f'the files of "{table}" need both access_key and secret_key')
    if "anonymous" in settings:
        settings["anonymous"] = str(settings["anonymous"]).lower() in ("true", "1")
    if endpoint := _URL.fullmatch(settings.get("endpoint_override", "")):
        settings |= {"scheme": endpoint[1], "endpoint_override": endpoint[2].rstrip("/")}
    if "endpoint_override" in settings:
        settings.setdefault("region", "us-east-1")  # else the SDK goes looking for one
    return settings
