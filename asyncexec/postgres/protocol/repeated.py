"""A step that executes its statement several times, each with parameters of its own."""

import re
from collections.abc import Iterable, Sequence
from typing import cast

from asyncexec.postgres.codec import parameters
from asyncexec.postgres.codec.rope import Payload
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.pipeline import RowSink, Step
from asyncexec.postgres.protocol.statement import PreparedStatement


class _Countdown:
    """Stands for a step's pattern, and gives a tag only for the last of some completions."""

    def __init__(self, count: int) -> None:
        self._left = count

    def match(self, data: bytes, offset: int) -> re.Match[bytes] | None:
        match = Step.completion.match
        while (found := match(data, offset)) and found[1] is not None:
            self._left -= 1
            if not self._left:
                break
            offset = found.end()
        return found


class RepeatedStep(Step):
    """`first` executes the portal that is open, and then each of `repeats` is bound and executed.

    Its tag is that of the last.
    """

    def __init__(
        self,
        first: Payload,
        sink: RowSink,
        statement: PreparedStatement,
        repeats: Sequence[Sequence[object]],
    ) -> None:
        name, types, formats = statement.name, statement.parameter_types, statement.result_formats
        # A guard may have replaced the unnamed statement.
        parse = b"" if name else messages.parse(b"", statement.sql)
        execute = messages.execute(b"")
        binds = (messages.bind(b"", name, parameters.encode(a, types), formats) for a in repeats)
        super().__init__(first + parse + execute.join(cast(Iterable[bytes], binds)) + execute, sink)
        self.completion = _Countdown(1 + len(repeats))  # type: ignore[assignment]
