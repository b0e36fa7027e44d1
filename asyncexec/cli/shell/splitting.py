"""Cuts what was typed into statements and backslash commands.

Not with the real parser, which refuses text that is unfinished or holds a backslash.
"""

import re

_LEXEME = re.compile(
    r"""
      (?P<blank> \s+ | --[^\n]* )
    | (?P<comment> /\* )
    | (?P<command> \\[^\n]* )
    | [eE]' (?: [^'\\] | \\. | '' )*+ '
    | ' [^']* ' | " [^"]* "
    | (?P<tag> \$ (?: [^\W\d]\w* )? \$ ) .*? (?P=tag)
    | (?P<unclosed> [eE]?' | " | \$ (?: [^\W\d]\w* )? \$ )
    | (?i: BEGIN \s+ ATOMIC \b ) | \w[\w$]* | .
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_BARE_COMMANDS = {"quit": "\\q", "exit": "\\q", "help": "\\?"}


def split(text: str) -> tuple[list[str], str]:
    """The complete entries, and a statement that is still open.

    As in psql, a command is lifted out of an open statement, which it must never run: that may be
    a DELETE whose WHERE is yet to come.
    """
    if command := _BARE_COMMANDS.get(text.strip().rstrip(";").lower()):
        return [command], ""
    entries: list[str] = []
    start: int | None = None
    position = depth = 0
    while lexeme := _LEXEME.match(text, position):
        position = lexeme.end()
        if lexeme["comment"]:
            position = _end_of_comment(text, lexeme.start())
        if lexeme["unclosed"] or position < 0:
            return entries, text[lexeme.start() if start is None else start :]
        if lexeme["command"]:
            entries.append(lexeme[0].strip().rstrip(";"))
            text, position = text[: lexeme.start()] + text[position:], lexeme.start()
        elif lexeme[0] == ";" and depth <= 0:
            if start is not None:
                entries.append(text[start : lexeme.start()])
            start, depth = None, 0
        elif not (lexeme["blank"] or lexeme["comment"]):
            start = lexeme.start() if start is None else start
            depth += _nesting(lexeme[0].upper(), depth)
    return entries, "" if start is None else text[start:]


def _nesting(word: str, depth: int) -> int:
    """Brackets, and the body of a function written as BEGIN ATOMIC … END."""
    if word == "(" or word.split() == ["BEGIN", "ATOMIC"] or (depth and word == "CASE"):
        return 1
    return -1 if depth and word in (")", "END") else 0


def _end_of_comment(text: str, start: int) -> int:
    depth = 0
    for mark in _COMMENT_MARK.finditer(text, start):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    return -1
