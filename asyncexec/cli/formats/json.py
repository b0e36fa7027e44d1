"""JSON and JSON Lines: an object for each row, as `row_to_json` writes it."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.cli.destination import Destination
from asyncexec.cli.exits import say
from asyncexec.cli.formats.lines import holds_any, write_text
from asyncexec.values import arrays, decimals
from asyncexec.values.batch import Batch, Vector
from asyncexec.values.printing import Style, printed, text_bytes
from asyncexec.values.printing.style import XSD
from asyncexec.values.types import FLOATS, INTEGERS, NUMERICS, Kind

_ESCAPED = b'\\"' + bytes(range(32))  # the backslash first, since the others add more


class JsonWriter:
    def __init__(self, destination: Destination, *, as_lines: bool) -> None:
        self._destination = destination
        self._as_lines = as_lines
        self._any_rows = False
        self._names: Sequence[str] = ()

    def write(self, batch: Batch, style: Style) -> None:
        if not batch.num_rows:
            return
        style = replace(style, dates=XSD)
        self._names = batch.names
        parts: list[Any] = ["{" if self._as_lines else ",\n{"]
        for position, name in enumerate(batch.names):
            key = json.dumps(name, ensure_ascii=False)
            parts += (f"{',' * bool(position)}{key}:", _values(batch.vector(position), style))
        if not batch.names:
            parts.append(pa.repeat("", batch.num_rows))
        lines = pc.binary_join_element_wise(*parts, "}\n" if self._as_lines else "}", "")
        if not (self._as_lines or self._any_rows):
            first = pc.binary_replace_slice(lines[:1], 0, 1, "[")
            write_text(self._destination, text_bytes(first))
            lines = lines[1:]
        self._any_rows = True
        write_text(self._destination, text_bytes(lines))

    def finish(self) -> None:
        if not self._as_lines:
            self._destination.write(b"\n]\n" if self._any_rows else b"[]\n")
        for name, count in Counter(self._names).items():
            if count > 1:
                self._destination.before_showing()
                say(f'warning: {count} columns are named "{name}", and most readers keep only one')


def _values(vector: Vector, style: Style) -> pa.Array:
    kind = vector.type.kind
    if kind is Kind.ARRAY:
        nested = arrays.nested(vector, lambda items: _values(items, style).to_pylist())
        return pa.array([_array(items) for items, _ in nested], pa.string())
    texts = vector.array.cast(pa.string()) if kind is Kind.BOOL else printed(vector, style)
    if kind in FLOATS or kind in NUMERICS:
        if (special := decimals.special_mask(texts)).any():
            texts = pc.if_else(special, _strings(texts), texts)
    elif kind is Kind.JSON:
        for line_end in holds_any(texts, b"\n\r"):  # in valid JSON, only ever between tokens
            texts = pc.replace_substring(texts, line_end, " ")
    elif kind is Kind.OTHER and vector.type.name.endswith("[]"):
        delimiter = ";" if vector.type.name == "box[]" else ","
        texts = pa.array(
            [t and _from_literal(t, delimiter) for t in texts.to_pylist()], pa.string()
        )
    elif kind not in (Kind.BOOL, Kind.JSONB, *INTEGERS):
        texts = _strings(texts)
    return texts.fill_null("null") if texts.null_count else texts


def _strings(texts: pa.Array) -> pa.Array:
    for character in holds_any(texts, _ESCAPED):
        texts = pc.replace_substring(texts, character, json.dumps(character)[1:-1])
    return pc.binary_join_element_wise('"', texts, '"', "")


def _from_literal(text: str, delimiter: str) -> str:
    """An array that only PostgreSQL can decode, as an array of its items' texts."""

    def translate(token: re.Match[str]) -> str:
        quoted, bare = token.groups()
        if quoted is not None:
            return json.dumps(re.sub(r"(?s)\\(.)", r"\1", quoted), ensure_ascii=False)
        if bare is not None:
            return "null" if bare == "NULL" else json.dumps(bare, ensure_ascii=False)
        return {"{": "[", "}": "]"}.get(token[0], ",")

    tokens = rf'(?s)"((?:[^"\\]|\\.)*+)"|([^{{}}{delimiter}]+)|.'
    return re.sub(tokens, translate, text[text.index("{") :])  # after any bounds


def _array(item: list[Any] | str | None) -> str:
    if isinstance(item, list):
        return f"[{','.join(map(_array, item))}]"
    return "null" if item is None else item
