"""The line editor: its keys and its history."""

import os
import re
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer
from pygments.lexers.sql import SqlLexer  # type: ignore[import-untyped]

from asyncexec.cli.shell.completion import Names
from asyncexec.cli.shell.splitting import split

_SECRET = re.compile(r"\bpassword\b|://[^/\s]*:[^/\s]*@", re.IGNORECASE)


def new_prompt(names: Names) -> PromptSession[str]:
    keys = KeyBindings()

    @keys.add("enter")
    def run_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        entries, rest = split(buffer.text)
        if rest and not (entries and entries[-1].startswith("\\")):
            buffer.newline(copy_margin=False)
        else:
            buffer.validate_and_handle()

    return PromptSession(
        multiline=True,
        prompt_continuation=lambda width, *_: "-> ".rjust(width),
        key_bindings=keys,
        completer=names,
        complete_while_typing=False,
        history=_history(),
        lexer=PygmentsLexer(SqlLexer),
    )


class _DiscreetHistory(FileHistory):
    """An entry that may hold a password lasts only as long as the shell."""

    def store_string(self, string: str) -> None:
        if not _SECRET.search(string):
            with suppress(OSError, UnicodeError):
                super().store_string(string)


def _history() -> History:
    try:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        path = Path(state, "asyncexec", "history")
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except (OSError, RuntimeError):
        return InMemoryHistory()
    return _DiscreetHistory(path)
