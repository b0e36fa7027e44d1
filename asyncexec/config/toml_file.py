"""Reads a TOML file of shards and options, and finds the line that an error is about."""

import os
import re
import tomllib
from bisect import bisect_left
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from asyncexec.config.checks import looks_like_dsn, shards_by_name
from asyncexec.config.options import Options
from asyncexec.errors import ConfigurationError, Phrase, Spelling, ValueKind, suggest

Keys = tuple[str | int, ...]  # the way from the top of the file to a value

_TOP_KEYS = ("shards", "password", "server", *sorted(field.name for field in fields(Options)))
_SPELLING: Spelling = {
    ValueKind.BOOLEAN: "true or false",
    ValueKind.MAPPING: "a table",
    ValueKind.PASSWORD: "valid text",
    ValueKind.SHARDS: "a list of DSNs or a [shards] table",
}
_NOT_TEXT = re.compile(r"(?i)true|false|[\d.]+ ?(m?s|min)?")
_RAW_PASSWORD = re.compile(r"://.*:.*[@%].*@")
# For an error of syntax, by what its line holds. No message shows the line: it may hold a password.
_SYNTAX_HINTS = (
    ("[\u201c\u201d\u201e\u2018\u2019]", "Write straight quotes, not typographic ones."),
    ("[\u00a0\u200b\ufeff]", "The line has an invisible character, such as a no-break space."),
    (r"=\s*(?!true|false)(?i:true|false)\b", "Write true and false in lower case."),
    (r'"[^"]*\\', "A backslash escapes between double quotes; write the text between single ones."),
    ("^```", "Remove the lines of ``` that were copied with it."),
    (r"^\s*(;|//|--)", "A comment starts with #."),
    (r"^\s*[\w-]+\s*:", "Write name = value."),
    (r"=\s*(?!true|false|inf)([A-Za-z$/~.]|\d+\s*[A-Za-z])", "Write text between quotes."),
)


class ConfigFile:
    """The arguments of `connect`, from a file.

    `content` has its keywords in lower case, its shards by name and its files' paths absolute.
    """

    def __init__(self, path: str) -> None:
        # Checked first, so that a DSN given by mistake is never repeated in a message.
        if looks_like_dsn(path) or "=" in Path(path).name:
            raise ConfigurationError("a single DSN goes in a list: connect([dsn])")
        self.path = path
        self._lines = self._read().split("\n")
        try:
            self.content = self._parse(len(self._lines))
        except tomllib.TOMLDecodeError as error:
            raise self._syntax_error(str(error)) from None
        except ValueError:  # which Python raises for thousands of digits
            raise ConfigurationError(f"{path} has a number that is too long") from None
        except RecursionError:
            raise ConfigurationError(f"{path} is nested too deeply") from None
        for key in self.content:
            if key not in _TOP_KEYS:
                raise self._error(self._line_of((key,)), _unknown(key))
        folder = os.path.dirname(os.path.abspath(path))
        if isinstance(files := self.content.get("files"), dict):
            self.content["files"] = {name: _anchored(v, folder) for name, v in files.items()}
        if isinstance(server := self.content.get("server"), dict):
            for name in server.keys() & {"tls_certificate", "tls_key"}:
                server[name] = _anchored(server[name], folder)

    def with_line(self, error: ConfigurationError, given: object) -> ConfigurationError:
        """`error` is about `given`, in which arguments may have replaced this file's values."""
        keys, value = _descend(self.content, error.keys)
        _, at_fault = _descend(given, keys)
        if not keys or not (value is at_fault or value == at_fault):
            return error
        hint = _hint(keys, value, error.keys[-1]) or error.advice
        located = self._error(self._line_of(keys), error.summary.render(_SPELLING), hint)
        return located.under(*error.keys)

    def _read(self) -> str:
        try:
            return Path(self.path).read_text(encoding="utf-8-sig")
        except OSError as error:
            raise ConfigurationError(f"could not read {self.path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise self._error(line, "the file is not saved as UTF-8") from None

    def _parse(self, line_count: int) -> dict[str, Any]:
        content = _folded(tomllib.loads("\n".join(self._lines[:line_count])))
        if "shards" in content:
            content["shards"] = shards_by_name(content["shards"])
        for key, value in content.items():
            if key in ("shards", "files") and isinstance(value, dict):
                content[key] = {name: _folded(entry) for name, entry in value.items()}
            elif key in ("discover", "placements", "server"):
                content[key] = [*map(_folded, value)] if isinstance(value, list) else _folded(value)
        return dict(content)

    def _line_of(self, keys: Keys) -> int:
        """The parser keeps no positions, so this looks for the shortest start that has the keys."""

        def whole_statements(line_count: int) -> tuple[int, dict[str, Any]]:
            for count in range(line_count, 0, -1):
                with suppress(tomllib.TOMLDecodeError):
                    return count, self._parse(count)
            return 0, {}

        def has_keys(line_count: int) -> bool:
            return _descend(whole_statements(line_count)[1], keys)[0] == keys

        last = bisect_left(range(len(self._lines)), True, key=has_keys)
        return whole_statements(last - 1)[0] + 1

    def _syntax_error(self, message: str) -> ConfigurationError:
        cause, _, place = message.rpartition(" (at ")
        found = re.match(r"line (\d+)", place)
        line = int(found[1]) if found else len("\n".join(self._lines).rstrip().split("\n"))
        text = self._lines[line - 1]
        hint = next((hint for sign, hint in _SYNTAX_HINTS if re.search(sign, text)), None)
        if re.match("Cannot (overwrite|declare|redefine|mutate)|Duplicate", cause):
            # These would repeat the name, where a DSN may stand by mistake.
            cause, hint = "This name is given twice", None
        elif cause == "Illegal character '\\n'":
            cause = "A closing quote is missing"
        return self._error(line, f"not valid TOML: {cause[:1].lower()}{cause[1:]}", hint)

    def _error(
        self, line: int, message: str, hint: str | Phrase | None = None
    ) -> ConfigurationError:
        return ConfigurationError(f"{self.path}, line {line}: {message}", hint=hint)


def _folded(table: Any) -> Any:
    """For a table whose keys are keywords. One that is also there in lower case stays an error."""
    if not isinstance(table, dict):
        return table
    folded = {}
    for key, value in table.items():
        keyword = key.strip().lower().replace("-", "_")
        keyword = key if keyword in table or keyword in folded else keyword
        folded[keyword] = value.lower() if keyword == "method" and isinstance(value, str) else value
    return folded


def is_relative_path(text: str) -> bool:
    return bool(text) and not os.path.isabs(text) and not re.match(r"\w[\w+.-]*://|\$\{|~", text)


def _anchored(source: object, folder: str) -> object:
    if isinstance(source, dict) and "path" in source:
        return {**source, "path": _anchored(source["path"], folder)}
    if isinstance(source, str) and is_relative_path(source):
        return os.path.join(folder, source)
    return source


def _descend(value: Any, keys: Keys) -> tuple[Keys, object]:
    """As many of the keys as lead somewhere, and the value there."""
    for depth, key in enumerate(keys):
        try:
            value = value[key]
        except (LookupError, TypeError):
            return keys[:depth], value
    return keys, value


def _unknown(key: str) -> str:
    if looks_like_dsn(key):
        return "a DSN stands where a name should"
    return f'unknown option "{key}"{suggest(key, _TOP_KEYS)}'


def _hint(keys: Keys, value: object, field: str | int) -> str | None:
    """For the slips that TOML invites."""
    option, *inner = keys
    if {*_TOP_KEYS}.intersection(inner) - {"shards", "password"} and keys[1:2] != ("users",):
        return "An option goes at the top of the file, above the first [table]."
    if keys == ("placements",) and isinstance(value, dict):
        return "Write [[placements]], with two brackets."
    if option == "settings" and inner and isinstance(value, dict):
        return "Write a name that has a dot between quotes."
    if not inner and isinstance(value, str) and _NOT_TEXT.fullmatch(value):
        return "Write numbers, true and false with no quotes. A time is a number of seconds."
    if field in ("dsn", "replicas", "evaluator") and _RAW_PASSWORD.search(repr(value)):
        return (
            "In a URI, a password's @ and % are percent-encoded, as %40 and %25. "
            'Or give it as it is: { dsn = "...", password = "..." }.'
        )
    return None
