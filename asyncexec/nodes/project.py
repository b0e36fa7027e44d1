from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass

from asyncexec.kernels.expressions import Rows
from asyncexec.nodes.arguments import for_expression
from asyncexec.nodes.base import Input, Node, Operator, check, check_each
from asyncexec.nodes.scope import Scope
from asyncexec.sql.expression import Call, parse_target
from asyncexec.sql.quote import identifier
from asyncexec.values.batch import Batch


@dataclass(frozen=True)
class Project(Operator):
    """New columns for each of the child's rows, in their order. Holds one batch.

    `columns` is a select list, such as `["id", "price * 2 AS double"]`, or a dict from each name
    to its SQL expression.
    """

    child: Node
    columns: Sequence[str] | Mapping[str, str]
    args: Sequence[object] = ()

    def __post_init__(self) -> None:
        check(self.child, Node, "Project's child")
        columns = self.columns
        if isinstance(columns, Mapping):
            check_each([*columns, *columns.values()], str, "Project's names and expressions")
            columns = [f"{sql}\nAS {identifier(name)}" for name, sql in columns.items()]
        self._set(
            columns=check_each(columns, str, "Project's columns"),
            args=check_each(self.args, object, "Project's args"),
        )
        self.column_names()

    def inputs(self) -> Sequence[Input]:
        computes = any(isinstance(parse_target(item)[1], Call) for item in self.columns)
        return [Input(self.child, compared=computes)]

    def column_names(self) -> Sequence[str]:
        return [parse_target(item)[0] for item in self.columns]

    def details(self) -> str:
        return ", ".join(self.columns)

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        names = self.column_names()
        expressions = [parse_target(item)[1] for item in self.columns]
        args = for_expression(self.args, scope)

        def project(batch: Batch) -> Batch:
            return Batch.of(
                names, list(map(Rows(batch, args).evaluate, expressions)), batch.num_rows
            )

        async with scope.read(self.child) as batches:
            async for batch in batches:
                yield await scope.compute(batch.num_rows, project, batch)
