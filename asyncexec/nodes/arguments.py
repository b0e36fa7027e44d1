"""The values that a node's `$1`, `$2`, … stand for."""

from collections.abc import Sequence
from dataclasses import dataclass

from asyncexec.errors import PlanError
from asyncexec.kernels import constants
from asyncexec.kernels.expressions import Value
from asyncexec.nodes.scope import Scope
from asyncexec.postgres.parameters import Typed
from asyncexec.values.batch import Vector
from asyncexec.values.text import to_texts


@dataclass(frozen=True)
class Outer:
    """In `args`: this column of the current left row of the nearest NestedLoop above."""

    column: str

    def value(self, scope: Scope) -> Vector:
        if scope.outer_row is None:
            raise PlanError(f'Outer("{self.column}") is not on the right side of a NestedLoop')
        return scope.outer_row.named(self.column)


def for_server(args: Sequence[object], scope: Scope) -> list[object]:
    def as_text(vector: Vector) -> Typed:
        return Typed(vector.type, to_texts(vector)[0])

    return [as_text(arg.value(scope)) if isinstance(arg, Outer) else arg for arg in args]


def for_expression(args: Sequence[object], scope: Scope) -> list[Value]:
    return [a.value(scope) if isinstance(a, Outer) else constants.from_python(a) for a in args]
