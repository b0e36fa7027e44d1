"""What HashJoin and NestedLoop share."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from asyncexec.errors import Error, PlanError, suggest
from asyncexec.kernels.expressions import Rows
from asyncexec.kernels.joining import KINDS, Condition, Matcher
from asyncexec.nodes.arguments import for_expression
from asyncexec.nodes.base import Node, Operator, check, check_each, column_names
from asyncexec.nodes.scope import Scope
from asyncexec.sql.expression import parse_expression
from asyncexec.values.batch import BATCH_ROWS, Batch
from asyncexec.values.types import Columns


class Join(Operator):
    """The left columns, then the right ones unless `kind` is semi or anti.

    In the SQL `condition`, `l.a` is the left child's `a` and `r.a` the right child's.
    """

    left: Node
    right: Node
    kind: str
    condition: str | None
    args: Sequence[object]

    def __post_init__(self) -> None:
        name = type(self).__name__
        check(self.left, Node, f"{name}'s left")
        check(self.right, Node, f"{name}'s right")
        if self.kind not in KINDS:
            raise PlanError(f'unknown kind of join "{self.kind}"{suggest(self.kind, KINDS)}')
        if self.condition is not None:
            parse_expression(check(self.condition, str, f"{name}'s condition"))
        self._set(args=check_each(self.args, object, f"{name}'s args"))

    @property
    def gives_pairs(self) -> bool:
        return self.kind not in ("semi", "anti")

    def column_names(self) -> Sequence[str] | None:
        left, right = column_names(self.left), column_names(self.right) if self.gives_pairs else ()
        return None if left is None or right is None else [*left, *right]

    def _bind_condition(self, scope: Scope) -> Condition | None:
        if self.condition is None:
            return None
        condition, args = parse_expression(self.condition), for_expression(self.args, scope)
        return lambda pairs, left_width: Rows(pairs, args, left_width).where(condition)

    def _columns_unknown(self, scope: Scope, side: str) -> Error:
        if failures := scope.query.failures:
            return next(iter(failures.values()))
        return PlanError(
            f"the {side} child of a {self.kind} join gave no batch, so its columns are not known",
            hint="A node with no rows should yield one empty batch.",
        )

    async def _join_with_all_of_right(
        self, scope: Scope, keys: Sequence[tuple[str, str]]
    ) -> AsyncGenerator[Batch, None]:
        left = scope.below(self.left).prefetch()
        try:
            async with scope.read(self.right) as batches:
                held = [batch async for batch in batches]
            if not held:
                if self.kind in ("left", "full"):
                    raise self._columns_unknown(scope, "right")
                async for batch in left:
                    if self.kind == "anti":
                        yield batch
                return
            right = await scope.compute(sum(b.num_rows for b in held), Batch.concat, held)
            held.clear()
            matcher = Matcher(self.kind, right, keys, self._bind_condition(scope))

            columns: Columns | None = None
            # Looking keys up costs time in proportion to the right side too, so do it in bulk.
            least_rows = right.num_rows // 4 if keys and right.num_rows > BATCH_ROWS else 0
            while held := await _at_least(least_rows, left):
                rows = Batch.concat(held)
                columns = rows.columns
                pieces = matcher.join(rows)
                work = rows.num_rows * right.num_rows
                work = max(rows.num_rows, right.num_rows, min(work, BATCH_ROWS))
                while (piece := await scope.compute(work, next, pieces, None)) is not None:
                    yield piece
            if self.kind in ("right", "full"):
                if columns is None:
                    raise self._columns_unknown(scope, "left")
                for piece in matcher.unmatched_right(columns):
                    yield piece
        finally:
            await scope.stop([left.task])


async def _at_least(rows: int, source: AsyncIterator[Batch]) -> list[Batch]:
    taken = []
    async for batch in source:
        taken.append(batch)
        rows -= batch.num_rows
        if rows <= 0:
            break
    return taken
