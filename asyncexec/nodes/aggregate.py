from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from asyncexec.errors import PlanError, suggest
from asyncexec.kernels.aggregates import FUNCTIONS
from asyncexec.kernels.grouping import Groups, KeyIndex
from asyncexec.kernels.keys import equality_key
from asyncexec.nodes.base import Input, Node, Operator, check, check_each
from asyncexec.nodes.scope import Scope
from asyncexec.values import types
from asyncexec.values.batch import BATCH_ROWS, Batch, Vector

_MAX_HELD_BATCHES = 1024


@dataclass(frozen=True)
class Aggregate(Operator):
    """One row for each group, in no set order: the `group_by` columns, then the `aggregates`.

    `aggregates` maps each new column's name to a function and a column, as in `("sum", "a")` or
    `("count", "*")`. Without `group_by` there is exactly one row. Holds about two rows for each
    group, and one batch.
    """

    child: Node
    group_by: Sequence[str] = ()
    aggregates: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check(self.child, Node, "Aggregate's child")
        calls = {}
        for name, call in check(self.aggregates, Mapping, "Aggregate's aggregates").items():
            check(name, str, "an aggregate's name")
            if not isinstance(call, tuple | list) or [type(part) for part in call] != [str, str]:
                raise PlanError(f'the aggregate "{name}" must be a pair such as ("sum", "a")')
            function, column = call[0].lower(), call[1]
            if function not in FUNCTIONS:
                raise PlanError(
                    f'unknown aggregate function "{function}"{suggest(function, FUNCTIONS)}',
                    sqlstate="42883",
                )
            if column == "*" and function != "count":
                raise PlanError(f"{function}(*) does not exist", sqlstate="42883")
            calls[name] = (function, column)
        self._set(group_by=check_each(self.group_by, str, "Aggregate's group_by"), aggregates=calls)

    def inputs(self) -> Sequence[Input]:
        orders = any(function in ("min", "max") for function, _ in self.aggregates.values())
        return [Input(self.child, compared=orders or bool(self.group_by))]

    def column_names(self) -> Sequence[str]:
        return [*self.group_by, *self.aggregates]

    def details(self) -> str:
        calls = ", ".join(f"{function}({column})" for function, column in self.aggregates.values())
        return f"{calls} by {', '.join(self.group_by)}".strip() if self.group_by else calls

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        used = list(
            dict.fromkeys([*self.group_by, *(c for _, c in self.aggregates.values() if c != "*")])
        )
        inputs: list[Batch] = []
        states: list[Batch] = []
        input_rows = state_rows = 0
        async with scope.read(self.child) as batches:
            async for batch in batches:
                inputs.append(Batch.of(used, list(map(batch.named, used)), batch.num_rows))
                input_rows += batch.num_rows
                if input_rows < BATCH_ROWS // 2 and len(inputs) < _MAX_HELD_BATCHES:
                    continue
                states.append(await scope.compute(input_rows, self._start, inputs))
                inputs, input_rows = [], 0
                state_rows += states[-1].num_rows
                # Merging only when the states have doubled keeps the total work linear.
                if (
                    state_rows > 2 * states[0].num_rows + BATCH_ROWS
                    or len(states) > _MAX_HELD_BATCHES
                ):
                    states = [await scope.compute(state_rows, self._merge, states)]
                    state_rows = states[0].num_rows
        if inputs:
            states.append(await scope.compute(input_rows, self._start, inputs))
        result = await scope.compute(state_rows + input_rows, self._finish, states)
        if scope.describe_only:
            result = result.slice(0, 0)
        for start in range(0, result.num_rows or 1, BATCH_ROWS):
            yield result.slice(start, BATCH_ROWS)

    def _group(self, rows: Batch, keys: Sequence[Vector]) -> tuple[Groups, list[Vector]]:
        if not keys:
            return Groups.single(rows.num_rows), []
        named = zip(keys, self.group_by, strict=True)
        groups = KeyIndex([equality_key(key, f'column "{name}"') for key, name in named]).groups
        first_rows = groups.first_rows()
        return groups, [key.take(first_rows) for key in keys]

    def _start(self, inputs: list[Batch]) -> Batch:
        rows = Batch.concat(inputs)
        groups, state = self._group(rows, list(map(rows.named, self.group_by)))
        for function, column in self.aggregates.values():
            if column == "*":
                state.append(Vector(types.INT8, pa.array(groups.counts(), pa.int64())))
            else:
                values, subject = rows.named(column), f'column "{column}"'
                state += (step(values, groups, subject) for step in FUNCTIONS[function].start)
        return Batch.of(["state"] * len(state), state, groups.size)

    def _merge(self, states: list[Batch]) -> Batch:
        rows = Batch.concat(states)
        columns = map(rows.vector, range(len(rows.columns)))
        groups, state = self._group(rows, [next(columns) for _ in self.group_by])
        for function, column in self.aggregates.values():
            subject = f'column "{column}"'
            state += (step(next(columns), groups, subject) for step in FUNCTIONS[function].merge)
        return Batch.of(rows.names, state, groups.size)

    def _finish(self, states: list[Batch]) -> Batch:
        if not states:
            return self._of_nothing()
        rows = states[0] if len(states) == 1 else self._merge(states)
        columns = map(rows.vector, range(len(rows.columns)))
        results = [next(columns) for _ in self.group_by]
        for name, _ in self.aggregates.values():
            function = FUNCTIONS[name]
            results.append(function.finish(*(next(columns) for _ in function.merge)))
        return Batch.of(self.column_names(), results, rows.num_rows)

    def _of_nothing(self) -> Batch:
        """For a child that gave no batch at all. As in PostgreSQL, a NULL of no type is text."""
        count = 0 if self.group_by else 1
        null = Vector(types.TEXT, pa.nulls(count, pa.string()))
        zero = Vector(types.INT8, pa.array([0] * count, pa.int64()))
        results = [
            zero if function == "count" else null for function, _ in self.aggregates.values()
        ]
        return Batch.of(self.column_names(), [*[null] * len(self.group_by), *results], count)
