"""The contract of a plan node: what it gives, and what it says of itself before it runs."""

from __future__ import annotations

from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import pyarrow as pa

from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.nodes.scope import Scope
from asyncexec.topology.shard import Shard
from asyncexec.values.batch import Batch
from asyncexec.values.export import exported
from asyncexec.values.types import Columns

T = TypeVar("T")

_REMEMBERED = "_remembered"


class Node:
    """A step of a plan. Subclass it and write `batches` as an async generator.

    - Read a child with `async with scope.open(child) as batches`, and keep children in attributes.
    - Keep the state of a run in the generator: a node may run many times, even at once.
    - The generator may be closed at any `yield` and cancelled at any `await`.
    - Ask the scope for tasks. Never yield inside a TaskGroup or an `asyncio.timeout`.
    - Yield batches with one schema. With no rows, yield an empty one so that it is known.
    """

    def batches(self, scope: Scope) -> AsyncIterator[pa.RecordBatch]:
        raise PlanError(f"{type(self).__name__} must define `async def batches(self, scope)`")


class Input(NamedTuple):
    """A child, and how its parent runs it."""

    node: Node
    late: bool = False  # it starts only after other work
    repeated: bool = False
    optional: bool = False  # the parent may finish without its last rows
    compared: bool = False  # the parent compares its values
    caught: bool = False  # the parent may outlive its error

    @classmethod
    def of_users_node(cls, node: Node) -> Input:
        """Nothing is known of how a user's node runs a child, so allow for everything."""
        return cls(node, late=True, repeated=True, optional=True, caught=True)


# It `peeks` if its locks are released at once, and `repeats` a write on a replicated table's copy.
Effect = Literal["reads", "peeks", "locks", "writes", "repeats"]


@dataclass(slots=True)
class ShardUse:
    """What a node's statement does on its shard. The defaults allow for SQL that a user wrote."""

    shard: str
    effect: Effect = "reads"
    planned: bool = False
    volatile: bool = True  # it may call a function that writes
    needs_snapshot: bool = True
    tables_to_lock: Collection[str] = ()  # before the snapshot is taken
    frees_locks: bool = False  # as soon as it has ended, if it only reads
    essential: bool = False  # a partial answer cannot do without it
    guards: bool = False  # its rows are no part of the answer
    copies: bool = False  # it only inserts rows that it reads there
    beyond: Shard | None = None  # its shard, which it reaches even if `only` leaves that out

    may_write: bool = field(init=False)  # or keep locks on rows
    takes_locks: bool = field(init=False)  # for which it must run on the primary
    only_reads: bool = field(init=False)
    changes_rows: bool = field(init=False)  # for certain
    is_checked: bool = field(init=False)  # against the query's other reads, for one snapshot

    def __post_init__(self) -> None:
        self.may_write = self.effect not in ("reads", "peeks")
        self.takes_locks = self.effect != "reads"
        self.only_reads = not (self.volatile or self.takes_locks)
        self.is_checked = self.needs_snapshot and not (self.takes_locks or self.guards)
        self.changes_rows = self.effect in ("writes", "repeats")


class Operator(Node):
    """A built-in node, which passes PostgreSQL's values on without loss.

    Its properties say what it needs, so a query and EXPLAIN know no operator by its class.
    """

    # Of the root of a plan.
    writes: bool = False  # or locks rows, even if no shard is left to do so
    commits_at_once: bool = False  # its one statement may be sent with the COMMIT

    _estimated_rows: float | None = None

    def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        """As `Node.batches`. A later batch may have more exact column types than an earlier one."""
        raise NotImplementedError

    async def batches(self, scope: Scope) -> AsyncIterator[pa.RecordBatch]:
        async with (
            aclosing(self.exact_batches(scope)) as exact,
            aclosing(exported(exact)) as batches,
        ):
            async for batch in batches:
                yield batch

    def inputs(self) -> Sequence[Input]:
        return ()

    def column_names(self) -> Sequence[str] | None:
        """None if they are not known before it runs."""
        inputs = self.inputs()
        return column_names(inputs[0].node) if inputs else None

    def output_columns(self) -> Columns:
        """Its columns, found without running it. Raises if its kernels do not support its input.

        Call the function of this name instead, which remembers the answer.
        """
        if not (inputs := self.inputs()):
            raise _columns_unknown(self)
        return output_columns(inputs[0].node)

    @property
    def label(self) -> str:
        return type(self).__name__

    def details(self) -> str:
        """What EXPLAIN shows after the node's name."""
        return ""

    def child_titles(self) -> Sequence[str]:
        """What EXPLAIN shows before each child, if they play different parts."""
        return ()

    def notes(self) -> Sequence[str]:
        """The lines that EXPLAIN shows under the node."""
        return ()

    @property
    def shard_use(self) -> ShardUse | None:
        """If it runs a statement by `Scope.scan`, so that a connection can be kept for it."""
        return None

    @property
    def works_in_bulk(self) -> bool:
        """Whether it holds large parts that cannot spill, such as the row groups of files."""
        return False

    @property
    def waits_for_the_caller(self) -> bool:
        """Whether it can wait for the application's own code."""
        return False

    @property
    def spills(self) -> bool:
        """Whether it holds its input, in a workspace."""
        return False

    def _set(self, **fields: object) -> None:
        """For `__post_init__`, which copies the caller's lists so that the plan cannot change."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != _REMEMBERED}


def remembered(node: Node, find: Callable[[Any], T]) -> T:
    """`find(node)`, called once for each node. Only for one that cannot change."""
    try:
        found: T = node.__dict__[_REMEMBERED][find]
    except KeyError:
        pass
    else:
        return found
    found = node.__dict__.setdefault(_REMEMBERED, {})[find] = find(node)
    return found


def output_columns(node: Node) -> Columns:
    """The columns that a planned node will give. It asks no server, and needs no event loop.

    Each operator shows its kernels the types of its input, so this raises the UnsupportedError or
    PlanError that a run would raise for those types.
    """
    if not is_built_in(node):
        raise _columns_unknown(node)
    return remembered(node, _ask_for_columns)


def _ask_for_columns(node: Operator) -> Columns:
    return node.output_columns()


def _columns_unknown(node: Node) -> UnsupportedError:
    return UnsupportedError(f"the columns of {type(node).__name__} are known only once it runs")


def no_rows(node: Node) -> Batch:
    """What a kernel is given, to say whether it supports the node's columns."""
    return Batch.nulls(output_columns(node))


def estimated_rows(node: Node) -> float | None:
    return node._estimated_rows if isinstance(node, Operator) else None


def note_estimate(node: Node, rows: float | None) -> None:
    """For the planner, while the node is still its own."""
    if isinstance(node, Operator):
        node._set(_estimated_rows=rows)


def is_built_in(node: Node) -> bool:
    return type(node).batches is Operator.batches


def column_names(node: Node) -> Sequence[str] | None:
    return node.column_names() if isinstance(node, Operator) and is_built_in(node) else None


def label_of(node: Node) -> str:
    return node.label if isinstance(node, Operator) else type(node).__name__


def title(node: Node) -> str:
    """As EXPLAIN shows it."""
    return f"{label_of(node)} {node.details() if isinstance(node, Operator) else ''}".strip()


def walk(plan: Node) -> Iterator[Node]:
    """The node and all below it, in plan order."""
    pending = [plan]
    while pending:
        yield (node := pending.pop())
        pending += (child.node for child in reversed(inputs_of(node)))


def inputs_of(node: Node) -> Sequence[Input]:
    if isinstance(node, Operator) and is_built_in(node):
        return node.inputs()
    slots = (name for cls in type(node).__mro__ for name in getattr(cls, "__slots__", ()))
    values = [*getattr(node, "__dict__", {}).values(), *(getattr(node, n, None) for n in slots)]
    found: list[Any] = []
    for value in values:
        members = list(value.values()) if isinstance(value, Mapping) else value
        found += members if isinstance(members, list | tuple) else [value]
    return [Input.of_users_node(child) for child in found if isinstance(child, Node)]


def check(value: T, expected: type, what: str) -> T:
    if not isinstance(value, expected) or (expected is int and isinstance(value, bool)):
        raise PlanError(f"{what} must be of type {expected.__name__}, not {type(value).__name__}")
    return value


def check_each(values: Iterable[T], expected: type, what: str) -> tuple[T, ...]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise PlanError(f"{what} must be a list, not {type(values).__name__}")
    return tuple(check(value, expected, f"each of {what}") for value in values)
