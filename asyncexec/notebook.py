"""A result as a small HTML table."""

from collections.abc import Sequence
from html import escape

from asyncexec.errors import listed
from asyncexec.values.batch import Batch, Vector
from asyncexec.values.printing import Style, printed
from asyncexec.values.types import Columns

_MAX_ROWS = 20
_MAX_COLUMNS = 40
_MAX_CELL_CHARS = 120
# Jupyter and Colab would otherwise typeset whatever lies between two dollar signs.
_NO_MATHEMATICS = "tex2jax_ignore mathjax_ignore"


def table(columns: Columns, batches: Sequence[Batch], rowcount: int, failed: Sequence[str]) -> str:
    """Converts only the cells that it shows."""
    shown = columns[:_MAX_COLUMNS]
    rows: list[tuple[str | None, ...]] = []
    for batch in batches:
        if shown and len(rows) < _MAX_ROWS:
            top = batch.slice(0, _MAX_ROWS - len(rows))
            vectors = (Vector(c.type, array) for c, array in zip(shown, top.arrays, strict=False))
            rows += zip(*(printed(v, Style()).to_pylist() for v in vectors), strict=True)
    head = "".join(
        f"<th>{_text(c.name)}<br><small>{_text(str(c.type))}</small></th>" for c in shown
    )
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    notes = [_count(rowcount, len(rows) if shown else rowcount, "row")]
    if len(shown) < len(columns):
        notes.append(_count(len(columns), len(shown), "column"))
    if failed:
        notes.append(f"<strong>partial: without {_text(listed(failed, 5))}</strong>")
    return (
        f'<div class="{_NO_MATHEMATICS}"><table><thead><tr>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table><p>{'; '.join(notes)}</p></div>"
    )


def _cell(text: str | None) -> str:
    return "<td><i>NULL</i></td>" if text is None else f"<td>{_text(text)}</td>"


def _text(text: str) -> str:
    return escape(text if len(text) <= _MAX_CELL_CHARS else text[:_MAX_CELL_CHARS] + "…")


def _count(total: int, shown: int, noun: str) -> str:
    words = f"{total:,} {noun}{'' if total == 1 else 's'}"
    return words if shown >= total else f"the first {shown} of {words}"
