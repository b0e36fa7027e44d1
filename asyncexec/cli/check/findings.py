"""What a check found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from asyncexec.cli.inspection import Inspector, grouped
from asyncexec.errors import listed

_MAX_NAMES = 8


class Finding(NamedTuple):
    message: str
    is_problem: bool  # else it is worth knowing, but changes no answer


@dataclass
class Section:
    title: str
    when_well: str
    findings: list[Finding] = field(default_factory=list)

    def problem(self, message: str) -> None:
        self.findings.append(Finding(message, is_problem=True))

    def note(self, message: str) -> None:
        self.findings.append(Finding(message, is_problem=False))

    def take_failures(self, inspector: Inspector, subject: str) -> None:
        for cause, shards in grouped({n: e.message for n, e in inspector.failures.items()}):
            self.problem(f"could not check {subject} on {names(shards)}: {cause}")
        inspector.failures.clear()


def names(shards: Sequence[str]) -> str:
    return listed(shards, _MAX_NAMES)


def difference(by_shard: Mapping[str, str]) -> str | None:
    """Who has which value; None if all have the same."""
    groups = grouped(by_shard)
    if len(groups) < 2:
        return None
    return "; ".join(f"{value} on {names(shards)}" for value, shards in groups)
