"""The values that a node's `$1`, `$2`, … stand for. Some are known only as it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.kernels import constants
from asyncexec.kernels.expressions import Value
from asyncexec.nodes.scope import Scope
from asyncexec.postgres.codec import parameters
from asyncexec.sql.lifted import Lifted
from asyncexec.values import types
from asyncexec.values.batch import Vector
from asyncexec.values.text import to_texts
from asyncexec.values.types import INT64_RANGE, PgType


class Late:
    """An argument whose value is found in the scope of a run."""

    def for_server(self, scope: Scope) -> object:
        raise NotImplementedError

    def for_expression(self, scope: Scope) -> Value:
        return constants.from_python(self.for_server(scope))

    def placeholder(self) -> Value:
        """A NULL of its type."""
        raise UnsupportedError(f"the type of {self} is known only once it runs")


@dataclass(frozen=True)
class Outer(Late):
    """In `args`: this column of the current left row of the nearest NestedLoop above."""

    column: str

    def for_server(self, scope: Scope) -> object:
        vector = self.for_expression(scope)
        return parameters.Typed(vector.type, to_texts(vector)[0])

    def for_expression(self, scope: Scope) -> Vector:
        if scope.outer_row is None:
            raise PlanError(f'Outer("{self.column}") is not on the right side of a NestedLoop')
        return scope.outer_row.named(self.column)


@dataclass(frozen=True)
class Arg(Late):
    """A parameter of the planned statement."""

    number: int
    type: PgType

    def text(self, scope: Scope) -> str | None:
        return self.text_among(scope.args)

    def text_among(self, args: Sequence[object]) -> str | None:
        return parameters.write(args[self.number - 1], self.type, self.number)

    def for_server(self, scope: Scope) -> object:
        return self.text_among(scope.args)

    def for_expression(self, scope: Scope) -> Vector:
        return constants.from_text(self.text(scope), self.type)

    def placeholder(self) -> Vector:
        return constants.from_text(None, self.type)


@dataclass(frozen=True)
class Untyped(Late):
    """One of the `args` that the parent has put in its child's scope, as it is."""

    position: int

    def for_server(self, scope: Scope) -> object:
        return scope.args[self.position]


@dataclass(frozen=True)
class RowBound(Late):
    """How many rows a LIMIT and its OFFSET can need from one shard."""

    count: int | Arg
    offset: int | Arg

    def for_server(self, scope: Scope) -> object:
        count, offset = row_count(self.count, scope), row_count(self.offset, scope) or 0
        if count is None:
            return None
        bound = max(0, min(count + offset, INT64_RANGE[1]))
        given = (arg.text(scope) for arg in (self.count, self.offset) if isinstance(arg, Arg))
        return Lifted(bound) if any(isinstance(text, Lifted) for text in given) else bound


@dataclass(frozen=True)
class InputColumn(Late):
    """A column of a table of the nearest Send: all its rows, or those routed to `shard`."""

    table: int
    column: int
    shard: str | None = None

    def for_server(self, scope: Scope) -> object:
        return scope.inputs[self.table][self.shard].columns[self.column]


@dataclass(frozen=True)
class InputRows(Late):
    """The number of rows in a table of the nearest Send, or of those routed to `shard`."""

    table: int
    shard: str | None = None

    def for_server(self, scope: Scope) -> object:
        return scope.inputs[self.table][self.shard].rows


class Instant(Late):
    """What stands for `now()` or one of its kin in a planned statement: a timestamptz.

    It is NULL where the server's own answer will do, since its triggers and functions see that one.
    """


@dataclass(frozen=True)
class TransactionStart(Instant):
    """The value of `now()`."""

    def for_server(self, scope: Scope) -> object:
        return scope.transaction_start()


@dataclass(frozen=True)
class StatementStart(Instant):
    """The value of `statement_timestamp()`."""

    def for_server(self, scope: Scope) -> object:
        return scope.statement_start()


def instant_sql(sql: str, type_name: str, argument: Callable[[Instant], str]) -> str:
    """For `now()` or one of its kin, which is written as `sql` and has that type."""
    now = f"COALESCE({argument(TransactionStart())}, pg_catalog.now())"
    if sql == "statement_timestamp()":
        # The two may be read from different clocks.
        return f"GREATEST(COALESCE({argument(StatementStart())}, pg_catalog.{sql}), {now})"
    return now if type_name == "timestamptz" else f"CAST({now} AS {type_name})"


def row_count(value: int | Arg | None, scope: Scope) -> int | None:
    if not isinstance(value, Arg):
        return value
    count: int | None = constants.from_text(value.text(scope), types.INT8).array[0].as_py()
    return count


def for_server(args: Sequence[object], scope: Scope) -> list[object]:
    return [arg.for_server(scope) if isinstance(arg, Late) else arg for arg in args]


def for_each_run(
    args: Sequence[object], runs: Sequence[Sequence[object]], scope: Scope
) -> list[list[object]]:
    """`for_server`, with each of `runs` as the planned statement's arguments."""
    fixed = for_server([None if isinstance(arg, Arg) else arg for arg in args], scope)
    found = [fixed.copy() for _ in runs]
    for at, arg in enumerate(args):
        if isinstance(arg, Arg):
            for values, text in zip(found, map(arg.text_among, runs), strict=True):
                values[at] = text
    return found


def placeholders(args: Sequence[object]) -> list[Value]:
    """For asking a kernel what it supports, before there is a run."""
    return [a.placeholder() if isinstance(a, Late) else constants.from_python(a) for a in args]


def for_expression(args: Sequence[object], scope: Scope) -> list[Value]:
    return [
        a.for_expression(scope) if isinstance(a, Late) else constants.from_python(a) for a in args
    ]
