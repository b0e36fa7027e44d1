"""Makes an error speak of the caller's statement, and not of the SQL that was made from it."""

import re
from contextlib import suppress
from itertools import takewhile

from asyncexec.errors import Error
from asyncexec.sql.parse import ALWAYS_SAFE_CHARS, tokens

# These lines of a context count the parameters or the rows of what one shard was sent.
_PARAMETER = re.compile(r'(unnamed portal|portal ".*") (with )?parameter')
_COPIED_ROW = re.compile(r"COPY .*, line \d")
_MAX_SEARCHED_CHARS = 10 * ALWAYS_SAFE_CHARS
_COMPARED_WORDS = 8
# The deparser spells these in its own way.
_SYNONYMS = {b"!=": b"<>"}


def restate(error: Error, text: str) -> None:
    """`text` is the statement as the caller wrote it. Doing this twice does no harm."""
    error.query, sent = text, error.sql
    if error.context is not None and sent is not None:
        *inner, outermost = error.context.split("\n")
        if _COPIED_ROW.match(outermost) or (sent != text and _PARAMETER.match(outermost)):
            error.context = "\n".join(inner) or None
    if sent is None or sent == text:
        return
    error.sql, error.shard_sql = text, error.shard_sql or sent
    position, error.position = error.position, None
    if position is not None and max(len(sent), len(text)) <= _MAX_SEARCHED_CHARS:
        with suppress(Error):  # a text that cannot even be split into words
            error.position = _same_place(sent, position, text)


def withhold_sql(error: Error) -> None:
    """For a command, whose own text no shard was sent."""
    error.shard_sql = error.shard_sql or error.sql
    error.sql = error.position = error.context = None


def _same_place(sent: str, position: int, text: str) -> int | None:
    """Of the same word with the most neighbours in common; None if that leaves a doubt."""
    sent_words, sent_starts = _words(sent)
    words, starts = _words(text)
    offset = len(sent[: position - 1].encode())
    if offset not in sent_starts:
        return None
    at = sent_starts.index(offset)
    # The caller may have left out the schema or the table that qualifies a name.
    while sent_words[at + 1 : at + 2] == [b"."] and not _has(words, sent_words[at : at + 3]):
        at += 2

    def likeness(among: list[bytes], index: int) -> int:
        after = _in_common(among[index:][:_COMPARED_WORDS], sent_words[at:])
        before = among[max(index - _COMPARED_WORDS, 0) : index]
        return after + _in_common(before[::-1], sent_words[:at][::-1])

    scores = {i: likeness(words, i) for i, word in enumerate(words) if word == sent_words[at]}
    if not scores:
        return None
    most = max(scores.values())
    best = [index for index, score in scores.items() if score == most]
    if len(best) > 1:
        twins = [i for i, word in enumerate(sent_words) if word == sent_words[at]]
        if len(twins) != len(scores):
            return None
        best = [list(scores)[twins.index(at)]]
    return len(text.encode()[: starts[best[0]]].decode()) + 1


def _words(sql: str) -> tuple[list[bytes], list[int]]:
    """Its tokens in one spelling, and the bytes at which they start."""
    found = tokens(sql)
    words = [_SYNONYMS.get(token.text, token.text.strip(b'"').lower()) for token in found]
    return words, [token.end - len(token.text) for token in found]


def _has(words: list[bytes], run: list[bytes]) -> bool:
    return any(words[i : i + len(run)] == run for i, word in enumerate(words) if word == run[0])


def _in_common(left: list[bytes], right: list[bytes]) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(left, right, strict=False))))
