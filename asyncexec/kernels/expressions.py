"""Computes an expression for every row of a batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.kernels import casts, constants, operators
from asyncexec.sql.expression import Call, ColumnRef, Constant, Expression, Parameter
from asyncexec.values import buffers, types
from asyncexec.values.batch import Batch, Indices, Vector, find_column
from asyncexec.values.types import Kind, PgType

# A vector; or the text of a quoted literal, or None for NULL, which have no type yet.
Value = Vector | str | None

_CAST_TARGETS = {
    pg_type.kind.value: pg_type
    for pg_type in (
        *(types.BOOL, types.INT2, types.INT4, types.INT8, types.FLOAT4, types.FLOAT8),
        *(types.NUMERIC, types.TEXT, types.UUID),
        *(types.DATE, types.TIME, types.TIMESTAMP, types.TIMESTAMPTZ),
    )
}


@dataclass(frozen=True)
class Rows:
    """The rows that an expression sees.

    In a join the first `left_width` columns are `l`'s and the rest `r`'s. A branch of AND, OR,
    CASE or COALESCE sees only the `selection` that reaches it, so `b <> 0 AND a / b > 1` is safe.
    """

    batch: Batch
    args: Sequence[Value] = ()  # vectors of one row
    left_width: int | None = None
    selection: Indices | None = None

    def __len__(self) -> int:
        return self.batch.num_rows if self.selection is None else len(self.selection)

    def evaluate(self, expression: Expression) -> Vector:
        return self._typed(self._value(expression), types.TEXT)

    def where(self, condition: Expression) -> buffers.Mask:
        return buffers.is_true(self._boolean(condition))

    def items(self, parameter: Expression) -> Vector:
        """Of an argument that is an array. One that is NULL counts as having a NULL."""
        array = Rows(Batch((), [], 1), self.args)._value(parameter)
        if not isinstance(array, Vector) or (element := array.type.element) is None:
            raise UnsupportedError("ANY takes a list here, and only a server can read its text")
        lists = array.array.flatten()[0]
        return Vector(
            element, pa.nulls(1, element.storage) if lists.null_count else lists.flatten()
        )

    def candidates(self, subject: Value, listed: Sequence[Expression]) -> list[Value]:
        """Of an IN. As in PostgreSQL, several constants take one type, together with `subject`."""
        values = list(map(self._value, listed))
        fixed = [n for n, item in enumerate(listed) if not any(columns_in(item))]
        known = [v.type for v in (subject, *(values[n] for n in fixed)) if isinstance(v, Vector)]
        kinds = {pg_type.kind for pg_type in known}
        if len(fixed) > 1 and len(kinds) > 1:
            if kinds <= {*casts.NUMBERS} or kinds <= {*types.STRINGS}:
                common = casts.common_type(known, "IN", as_result=True)
                for n in fixed:
                    value = self._typed(values[n], common)
                    inexact = common.kind in (*types.FLOATS, *types.STRINGS)
                    values[n] = casts.cast(value, common) if inexact else value
        return values

    def _only(self, positions: Indices) -> Rows:
        if len(positions) == len(self):
            return self
        chosen = positions if self.selection is None else self.selection[positions]
        return replace(self, selection=chosen)

    def _value(self, expression: Expression) -> Value:
        match expression:
            case ColumnRef():
                vector = self.batch.vector(self._position(expression))
                return vector if self.selection is None else vector.take(self.selection)
            case Constant(str(text), "number"):
                return self._repeat(constants.number(text))
            case Constant(text, kind):
                return self._typed(text, types.BOOL) if kind else text
            case Parameter(number):
                if not 1 <= number <= len(self.args):
                    raise PlanError(f"there is no parameter ${number}", sqlstate="42P02")
                arg = self.args[number - 1]
                return self._repeat(arg) if isinstance(arg, Vector) else arg
            case Call(name, args):
                return self._call(name, args)

    def _position(self, column: ColumnRef) -> int:
        columns, split = self.batch.columns, self.left_width
        if column.side is None:
            return find_column(columns, column.name)
        if split is not None and column.side == "l":
            return find_column(columns[:split], column.name)
        if split is not None and column.side == "r":
            return split + find_column(columns[split:], column.name)
        raise PlanError(
            f'"{column.side}" names no input; only a join has any, and they are l and r',
            sqlstate="42P01",
        )

    def _repeat(self, one: Vector) -> Vector:
        return one.take(np.zeros(len(self), np.int32))

    def _typed(self, value: Value, pg_type: PgType) -> Vector:
        if isinstance(value, Vector):
            return value
        return self._repeat(constants.from_text(value, pg_type))

    def _pair(self, left: Value, right: Value) -> tuple[Vector, Vector]:
        context = next((v.type for v in (left, right) if isinstance(v, Vector)), types.TEXT)
        return self._typed(left, context), self._typed(right, context)

    def _boolean(self, expression: Expression) -> pa.Array:
        vector = self._typed(self._value(expression), types.BOOL)
        if vector.type.kind is not Kind.BOOL:
            raise PlanError(f"a condition must be boolean, not {vector.type}", sqlstate="42804")
        return vector.array

    def _call(self, name: str, args: Sequence[Expression]) -> Vector:
        match name:
            case "and" | "or":
                return self._connective(args, decisive=name == "or")
            case "not":
                return Vector(types.BOOL, pc.invert(self._boolean(args[0])))
            case "case":
                return self._case(args)
            case "coalesce":
                return self._coalesce(args)
            case "negate":
                return operators.negate(self.evaluate(args[0]))
            case "in":
                return self._in(args)
            case "any":
                return operators.is_among(self.evaluate(args[0]), self.items(args[1]))
            case "||":
                return operators.concatenate(*map(self.evaluate, args))
            case "~~" | "!~~":
                matches = operators.like(*map(self.evaluate, args))
                return matches if name == "~~" else Vector(types.BOOL, pc.invert(matches.array))
        if name.endswith("()"):
            return operators.FUNCTIONS[name](*map(self.evaluate, args))
        if name.startswith("::"):
            return self._cast(self._value(args[0]), name.removeprefix("::"))
        if len(args) == 1:
            return self._test(name, args[0])
        return _binary(name, *self._pair(*map(self._value, args)))

    def _cast(self, value: Value, type_name: str) -> Vector:
        if type_name not in _CAST_TARGETS:
            raise UnsupportedError(f"a cast to {type_name} cannot be computed here")
        target = _CAST_TARGETS[type_name]
        vector = self._typed(value, target)
        if target.kind is Kind.TEXT and vector.type.kind in types.STRINGS:
            target = replace(target, collation=vector.type.collation)
        return casts.cast(vector, target)

    def _test(self, name: str, operand: Expression) -> Vector:
        match name.split()[-1]:
            case "null":
                vector = self.evaluate(operand)
                if vector.type.composite:
                    raise UnsupportedError(f"IS NULL on {vector.type} cannot be computed here")
                holds = vector.array.is_null()
            case "unknown":
                holds = self._boolean(operand).is_null()
            case wanted:
                holds = pc.equal(self._boolean(operand), wanted == "true").fill_null(False)
        return Vector(types.BOOL, pc.invert(holds) if " not " in name else holds)

    def _connective(self, operands: Sequence[Expression], decisive: bool) -> Vector:
        decided, unknown = np.zeros(len(self), bool), np.zeros(len(self), bool)
        for operand in operands:
            open_rows = np.flatnonzero(~decided)
            values = self._only(open_rows)._boolean(operand)
            decided[open_rows] = buffers.is_true(values if decisive else pc.invert(values))
            unknown[open_rows] |= ~buffers.valid(values)
        return Vector(types.BOOL, pa.array(decided == decisive, mask=unknown & ~decided))

    def _in(self, args: Sequence[Expression]) -> Vector:
        subject = self._value(args[0])
        found = pa.repeat(False, len(self))
        for candidate in self.candidates(subject, args[1:]):
            equal = operators.compare("=", *self._pair(subject, candidate))
            found = pc.or_kleene(found, equal.array)
        return Vector(types.BOOL, found)

    def _case(self, args: Sequence[Expression]) -> Vector:
        branches = []
        remaining = np.arange(len(self))
        for condition, result in zip(args[:-1:2], args[1::2], strict=True):
            taken = self._only(remaining).where(condition)
            branches.append((remaining[taken], self._only(remaining[taken])._value(result)))
            remaining = remaining[~taken]
        # PostgreSQL looks at ELSE first when it chooses the type.
        return self._assemble(
            "CASE", [(remaining, self._only(remaining)._value(args[-1])), *branches]
        )

    def _coalesce(self, args: Sequence[Expression]) -> Vector:
        branches: list[tuple[Indices, Value]] = []
        remaining = np.arange(len(self))
        for arg in args:
            value = self._only(remaining)._value(arg)
            if isinstance(value, Vector):
                present = buffers.valid(value.array)
                value = Vector(value.type, value.array.drop_null())
            else:
                present = np.full(len(remaining), value is not None)
            branches.append((remaining[present], value))
            remaining = remaining[~present]
        return self._assemble("COALESCE", [*branches, (remaining, None)])

    def _assemble(self, form: str, branches: Sequence[tuple[Indices, Value]]) -> Vector:
        """One vector from branches that each gave the values of some of the rows."""
        known = [value.type for _, value in branches if isinstance(value, Vector)]
        common = casts.common_type(known or [types.TEXT], form, as_result=True)
        if common.kind is Kind.DECIMAL and any(isinstance(v, str) for _, v in branches):
            common = types.NUMERIC
        parts = [
            casts.cast(self._only(rows)._typed(v, common), common).array for rows, v in branches
        ]
        order = np.empty(len(self), np.intp)
        order[np.concatenate([rows for rows, _ in branches])] = np.arange(len(self))
        return Vector(common, pa.concat_arrays(parts).take(order))


def columns_in(expression: Expression) -> Iterator[str]:
    if isinstance(expression, ColumnRef):
        yield expression.name
    elif isinstance(expression, Call):
        for operand in expression.args:
            yield from columns_in(operand)


def _binary(name: str, left: Vector, right: Vector) -> Vector:
    if name in operators.COMPARISONS:
        return operators.compare(name, left, right)
    if name == "is distinct":
        differ = operators.compare("<>", left, right).array
        one_is_null = pc.xor(left.array.is_null(), right.array.is_null())
        return Vector(types.BOOL, pc.coalesce(differ, one_is_null))
    if name == "nullif":
        equal = buffers.is_true(operators.compare("=", left, right).array)
        common = casts.common_type([left.type, right.type], "NULLIF")
        same_family = any(
            left.type.kind in family and right.type.kind in family
            for family in (types.INTEGERS, types.FLOATS)
        )
        kept = left if same_family else casts.cast(left, common)
        return kept.take(pa.array(np.arange(len(equal)), mask=equal))
    return operators.calculate(name, left, right)
