"""One shard's sequence, and the SQL that reads and guards it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from asyncexec.sql import quote
from asyncexec.topology.shard import Shard

# A default that gives a sequence's very values, as a server prints it. Its group is the name.
BARE_DEFAULT = re.compile(r"^\(*nextval\('((?:[^']|'')*)'(?:::regclass)?\)\)*(?:::[a-z0-9_ ]+)?$")


def default_sequence(default: str) -> str | None:
    """The name, as SQL, of the sequence whose very values a default gives."""
    found = BARE_DEFAULT.match(default)
    return found and found[1].replace("''", "'")


class FedColumn(NamedTuple):
    """A column that takes values from a sequence. A partition's counts as its root's."""

    schema: str
    table: str
    name: str
    bits: int | None  # if it is a number that holds the very values, and else None
    is_indexed: bool
    is_readable: bool  # in every row, whatever row-level security there is
    is_known_empty: bool  # it is asked only where such security hides the rows


class Privileges(NamedTuple):
    owns: bool
    select: bool
    usage: bool
    update: bool


@dataclass(eq=False)
class Sequence:
    """As one role sees it. `shard` is one of its database: its tenant, if it has one."""

    shard: Shard
    database: str  # equal for two pools of one database, and for nothing else
    schema: str
    name: str
    privileges: Privileges
    columns: list[FedColumn]
    start: int
    minimum: int
    maximum: int
    increment: int
    cycles: bool
    cache: int
    next: int | None = None  # the value that it will give, if the role may know
    in_use: list[int] = field(default_factory=list)  # the furthest values in its columns

    @property
    def sql(self) -> str:
        return quote.qualified(self.schema, self.name)

    @property
    def sign(self) -> int:
        return 1 if self.increment > 0 else -1

    @property
    def bound(self) -> int:
        return self.maximum if self.increment > 0 else self.minimum

    @property
    def next_sql(self) -> str:
        """With USAGE alone, one that has been restarted looks unused."""
        if self.privileges.select:
            step = f"is_called::int * ({self.increment})"
            return f"(SELECT last_value::numeric + {step} FROM {self.sql})"
        if self.privileges.usage:
            return f"coalesce({self._last}::numeric + ({self.increment}), {self.start})"
        return "NULL::numeric"

    def has_left(self, lane: int) -> str:
        """A condition: it has been altered, or set to a value outside the lane or before it."""
        fields = self.start, self.minimum, self.maximum, self.increment
        definition = f"({', '.join(map(str, fields))}, {self.cycles})"
        if self.privileges.select or self.privileges.usage:
            # Unlike the catalog's table, this function is not bound to an old snapshot.
            altered = (
                "(SELECT (start_value, minimum_value, maximum_value, increment, cycle_option) <> "
                f"{definition} FROM pg_catalog.pg_sequence_parameters({self._oid}))"
            )
        else:
            return (
                "(SELECT (seqstart, seqmin, seqmax, seqincrement, seqcycle) <> "
                f"{definition} FROM pg_catalog.pg_sequence WHERE seqrelid = {self._oid})"
            )
        value = f"SELECT last_value FROM {self.sql}"
        if not self.privileges.select:  # only a draw shows where it was restarted
            value = f"SELECT coalesce({self._last}, pg_catalog.nextval({self._oid})) OFFSET 0"
        strayed = f"(v::numeric - ({lane})) % ({self.increment}) <> 0"
        if not self.cycles:
            strayed += f" OR v {'<' if self.increment > 0 else '>'} {self.start}"
        return f"({altered} OR (SELECT {strayed} FROM ({value}) AS own(v)))"

    @property
    def _oid(self) -> str:
        return f"{quote.literal(self.sql)}::pg_catalog.regclass"

    @property
    def _last(self) -> str:
        return f"pg_catalog.pg_sequence_last_value({self._oid})"
