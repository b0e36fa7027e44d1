"""The ways in which rows come to the executor, and what it does with them there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from asyncexec.kernels.conversion import Target
from asyncexec.kernels.sorting import SortKey
from asyncexec.nodes.arguments import Arg
from asyncexec.nodes.sent_rows import Route
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.relations import Scan, subplans_in
from asyncexec.planner.logical.sources import TableSource
from asyncexec.planner.logical.tree import Expr, find
from asyncexec.storage.file_set import FileSet
from asyncexec.values.caching import cached_property
from asyncexec.values.types import PgType


class Merge(NamedTuple):
    """Streams that are each in this order are merged in it."""

    keys: tuple[SortKey, ...]
    ranked_because: str | None = None  # if only the evaluator can compare the keys


@dataclass(frozen=True, eq=False, kw_only=True)
class Remote(Subplan):
    """A block that servers run. They are sent the rows of the subplans in it."""

    block: Block
    shards: tuple[str, ...]

    @cached_property
    def inputs(self) -> Sequence[Subplan]:
        return [*dict.fromkeys(subplans_in(self.block))]

    @property
    def reads_tables(self) -> bool:
        return any(not scan.table.vacant for scan in find(self.block, Scan))


@dataclass(frozen=True, eq=False, kw_only=True)
class Exchange(Remote):
    """Each of `shards` runs the block, and their rows are appended or merged."""

    statements: tuple[tuple[str, ...], ...]  # the shards, as they share statements
    merge: Merge | None = None
    routes: Mapping[Subplan, Route] = field(default_factory=dict)  # else each gets all the rows
    required: tuple[Subplan, ...] = ()  # a shard that gets no row of these has none to give


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation(Remote):
    """The evaluator runs the block."""

    reason: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Local(Subplan):
    """The kernels run the block, which reads one subplan or a join of two."""

    block: Block

    @property
    def inputs(self) -> Sequence[Subplan]:
        return subplans_in(self.block)


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Subplan):
    """The rows of all its parts, in its own types."""

    branches: tuple[Subplan, ...]
    merge: Merge | None = None

    @property
    def inputs(self) -> Sequence[Subplan]:
        return self.branches


@dataclass(frozen=True, eq=False, kw_only=True)
class Compared(Subplan):
    """The INTERSECT or EXCEPT of two subplans, in its own types."""

    left: Subplan
    right: Subplan
    kind: str
    all: bool

    @property
    def inputs(self) -> Sequence[Subplan]:
        return self.left, self.right


@dataclass(frozen=True, eq=False, kw_only=True)
class Derived(Subplan):
    input: Subplan

    @property
    def inputs(self) -> Sequence[Subplan]:
        return (self.input,)


@dataclass(frozen=True, eq=False, kw_only=True)
class UniqueKeys(Derived):
    """One row for each combination of the `keys`: those, and then any value of the `others`."""

    keys: tuple[int, ...]
    others: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class OneRow(Derived):
    """What a subquery that is used as a value gives: NULLs for no row, and an error for two."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Shared(Derived):
    """Its input runs once, however many parts of the plan read it."""

    number: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Offered(Subplan):
    """Stands for the rows that a node further up offers, which are some of those of `origin`."""

    number: int
    origin: Subplan | None = None
    goes_home: bool = False  # routed by name, each row returns to the shard that it came from

    @property
    def inputs(self) -> Sequence[Subplan]:
        return (self.origin,) if self.origin else ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Batched(Derived):
    """Runs `body` for each batch of its input, which it offers as `batch`."""

    batch: Offered
    body: Subplan
    max_rows: int
    label: str
    numbered_by: tuple[str, ...] | None = None  # rows that agree in these get the same number

    @property
    def inputs(self) -> Sequence[Subplan]:
        return self.input, self.body


@dataclass(frozen=True, eq=False, kw_only=True)
class Choice(Subplan):
    """`if_few` if each of `watched` ends within its number of rows, and else `otherwise`."""

    watched: tuple[tuple[Offered, int], ...]
    max_bytes: int
    if_few: Subplan
    otherwise: Subplan
    expects_few: bool = True
    head_start: bool = False  # `otherwise` starts at once

    @property
    def inputs(self) -> Sequence[Subplan]:
        return *(rows for rows, _ in self.watched), self.if_few, self.otherwise


class IndexUse(NamedTuple):
    column: str
    order: str | None = None
    enough: tuple[int | Arg, ...] = ()  # it may stop after the sum of these
    ties: bool = False  # but only at the next key


class Constant(NamedTuple):
    """A part of a condition on files that is the same for every row."""

    value: Expr
    type: PgType
    arg: Arg | None  # if it is a parameter, which may be read without a server


@dataclass(frozen=True, eq=False, kw_only=True)
class FileRead(Subplan):
    """Some columns of the rows in a table's files that meet `condition`."""

    source: TableSource
    names: tuple[str, ...]  # as the files call them
    targets: Mapping[str, Target]  # every column that is read
    condition: str | None = None
    constants: tuple[Constant, ...] = ()  # the condition's $1, $2, …
    index: IndexUse | None = None
    remark: str = ""  # why an index is not used

    @property
    def files(self) -> FileSet:
        assert self.source.table.files is not None
        return self.source.table.files


def descendants(subplans: Iterable[Subplan]) -> Iterator[Subplan]:
    """These, and all whose rows go into them."""
    pending, seen = [*subplans], set()
    while pending:
        if (subplan := pending.pop()) not in seen:
            seen.add(subplan)
            yield subplan
            pending += subplan.inputs
