"""Each part of the rows is aggregated by itself, and the partial results are combined."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from asyncexec.planner.context import Context
from asyncexec.planner.local.built_ins import BuiltIns
from asyncexec.planner.logical.aggregates import (
    PAIRS,
    SELF_MERGING,
    SPREADS,
    as_counts,
    counted_fields,
    filtered,
    from_states,
    function_of,
    splittable_function,
)
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import aggregate, group_by, select_from
from asyncexec.planner.logical.conditions import conjuncts
from asyncexec.planner.logical.distribution import Distribution
from asyncexec.planner.logical.expressions import (
    Call,
    ColumnRef,
    OutputRef,
    Outputs,
    Param,
    expression,
    identity_of,
    input_column,
    kind_of,
    parsed,
)
from asyncexec.planner.logical.grouping import (
    after_grouping,
    has_twins,
    rewritten_after_grouping,
    sets_can_tell_twins_apart,
)
from asyncexec.planner.logical.operators import NO_ROWS, members_field, resolved
from asyncexec.planner.logical.plan import (
    Plan,
    calls_in,
    computed_beside,
    is_volatile,
    reads_shards,
)
from asyncexec.planner.logical.relations import subplans_in
from asyncexec.planner.logical.sources import TableSource
from asyncexec.planner.logical.tree import Expr, TreeNode, signature, transform
from asyncexec.planner.logical.type_names import is_users
from asyncexec.planner.optimizer import Split
from asyncexec.planner.tenants import is_shard_name
from asyncexec.values.types import FLOATS, INTEGERS, NUMERICS, Kind, PgType

_SKIP_NULLS = SELF_MERGING | SPREADS | PAIRS | {"count", "regr_count", "sum", "avg", "string_agg"}
_KEEP_NULLS = frozenset({"array_agg", "json_agg", "jsonb_agg"})
_COMPUTED_ONCE = SELF_MERGING | {"count", "sum"}
# After the count, in the order of the kernels' state. PostgreSQL keeps one state for all five.
_PAIR_STATE = ("regr_avgy", "regr_avgx", "regr_syy", "regr_sxy", "regr_sxx")


class _NoPartialForm(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _Total(TreeNode):
    """The sum of a partial result, whose type is not known yet."""

    position: int
    narrow: bool  # it stands for a sum of integers, which may be smaller than bigint


async def split_aggregates(context: Context, block: Block, rows: Distribution) -> Split | None:
    if not block.aggregated or block.names is None or sets_can_tell_twins_apart(block):
        return None
    calls = [call for call in calls_in(after_grouping(block)) if call.aggregate_of is block.level]
    if context.bound.volatile and _changes_volatile_calls(block, calls):
        return None
    if not (context.isolated or computed_beside(rows, [calls, block.group_keys]).on_shards):
        return None
    # Extensions add their own min and sum, which merge as PostgreSQL's do. A user's corr may not.
    unusual = (call for call in calls if not splittable_function(call))
    if any(map(BuiltIns(context).may_call_another, unusual)):
        return None
    with suppress(_NoPartialForm):
        return await _split(context, block, calls, rows)
    return None


async def _split(context: Context, block: Block, calls: list[Call], rows: Distribution) -> Split:
    shard = rows.shards[0]
    types = await _argument_types(context, block, calls, shard)
    splitter = _Splitter(block, types, adds_counts=_distinct_counts_add_up(block, calls, rows))
    named = block.named().over(NO_ROWS)
    finish = named.with_(*rewritten_after_grouping(named, splitter.combined, splitter.regroup))
    if context.isolated and reads_shards(finish.root):
        raise _NoPartialForm
    if not splitter.values:
        splitter.position(aggregate("count(*)"))
    if block.has_grouping_sets and len(splitter.grouped) > 1:
        keys = select_from(block, [splitter.values[position] for position in splitter.grouped])
        found = [column.type for column in await context.describe(keys, on=shard)]
        # One may only hash and another only sort, and then no one set can hold both.
        if len({t for t in found if (t.element or t).kind is Kind.OTHER}) > 1:
            raise _NoPartialForm
    part = select_from(block, splitter.values, group_by(splitter.grouped))
    columns = await context.describe(part, on=shard)

    def summed(node: Expr) -> Expr | None:
        if not isinstance(node, _Total):
            return None
        pg_type, call = columns[node.position].type, splitter.merging("sum", node.position)
        if is_users(pg_type):
            raise _NoPartialForm
        # A sum of bigints is numeric.
        return expression("$1::int8", call) if pg_type.kind is Kind.INT8 and node.narrow else call

    reason = "its aggregates are finished by a server"
    return Split(part, replace(transform(finish, summed), reason=reason))


def _distinct_counts_add_up(block: Block, calls: list[Call], rows: Distribution) -> bool:
    """Whether no row that one counts is in two of the partial groups that make one group.

    Rows that are sent may come in batches. Grouping sets, and any other DISTINCT, split groups.
    """
    return not (subplans_in(block) or block.has_grouping_sets) and all(
        rows.keeps_together([*filter(None, map(identity_of, counted_fields(call)))])
        for call in calls
        if "agg_distinct" in call.fields or as_counts(call, block)
    )


def _changes_volatile_calls(block: Block, calls: list[Call]) -> bool:
    """Whether the shards would compute one twice for a row, or two that look alike only once."""
    volatile = [*filter(is_volatile, calls)]
    if any(splittable_function(c) not in _COMPUTED_ONCE or counted_fields(c) for c in volatile):
        return True
    return has_twins(volatile) or has_twins([*filter(is_volatile, block.outputs)])


def _known_type(value: Expr) -> PgType | None:
    if isinstance(value, ColumnRef) and value.binding.direct:
        if isinstance(source := value.source, TableSource):
            attribute = source.table.columns.get(source.real_names.get(value.name, ""))
            return attribute.type if attribute else None
    return None


async def _argument_types(
    context: Context, block: Block, calls: list[Call], shard: str
) -> dict[Hashable, PgType]:
    """Only variance and its kin are split differently for each type."""
    wanted = [call.fields["args"][0] for call in calls if splittable_function(call) in SPREADS]
    found = {signature(value): known for value in wanted if (known := _known_type(value))}
    if unknown := [value for value in wanted if signature(value) not in found]:
        columns = await context.describe(select_from(block, unknown), on=shard)
        found |= {signature(v): column.type for v, column in zip(unknown, columns, strict=True)}
    return found


class _Splitter(Outputs):
    """Gathers the `values` that each part gives, while it rewrites what uses them."""

    def __init__(
        self, block: Block, argument_types: dict[Hashable, PgType], *, adds_counts: bool
    ) -> None:
        super().__init__()
        self._adds_counts = adds_counts
        self.grouped: list[int] = []
        self._block = block
        self._types = argument_types
        self._keys = {signature(key): input_column(self._group_by(key)) for key in block.group_keys}

    def regroup(self, keys: Iterable[Expr]) -> list[Expr]:
        regrouped: list[Expr] = []
        for key in keys:
            kind, fields = parsed(key)
            if part := members_field(key):
                regrouped.append({kind: fields | {part: self.regroup(fields.get(part, []))}})
            else:
                regrouped.append(self._keys[signature(resolved(key, self._block.outputs))])
        return regrouped

    def combined(self, node: Expr) -> Expr | None:
        if isinstance(node, OutputRef | Plan):
            return None
        if isinstance(node, Call) and node.aggregate_of is self._block.level:
            if node.kind != "GroupingFunc":
                return self._combine(node)
            return replace(
                node, fields={"args": [self._keys[signature(a)] for a in node.fields["args"]]}
            )
        if key := self._keys and self._keys.get(signature(node)):
            if kind_of(node) != "A_Const":
                return key
            if self._block.has_grouping_sets:
                raise _NoPartialForm  # it is NULL in the sets that leave it out
        if isinstance(node, ColumnRef) and node.source in self._block.sources:
            raise _NoPartialForm
        return None

    def merging(self, function: str, position: int) -> Call:
        call = aggregate(f"{function}($1)", input_column(position), of=self._block.level)
        return replace(call, merges=True)

    def _group_by(self, value: Expr) -> int:
        position = self.position(value)
        if position not in self.grouped:
            self.grouped.append(position)
        return position

    def _total(self, partial: Expr, *, narrow: bool = False) -> Expr:
        return _Total(self.position(partial), narrow)

    def _combine(self, call: Call) -> Expr:
        function, fields = function_of(call), call.fields
        if counts := as_counts(call, self._block):
            return transform(counts, self.combined)
        ignores_repeats = function in SELF_MERGING and function != "bit_xor"
        if "agg_distinct" in fields and self._adds_counts:
            return self._count(self._within_shards(call))
        if "agg_distinct" in fields and not ignores_repeats:
            return self._of_distinct_values(call)
        if function in (*PAIRS, "regr_count") and "agg_order" not in fields:
            return self._of_pairs(call)
        if not splittable_function(call):
            raise _NoPartialForm
        arguments = fields.get("args", ())
        if function in SELF_MERGING:
            return self.merging(function, self.position(_partial(call, function, *arguments)))
        count = _partial(call, "count", *arguments)
        if function == "count":
            return self._count(count)
        [argument] = arguments
        if function == "sum":
            return self._total(_partial(call, "sum", argument), narrow=True)
        if function == "avg":
            counted, known = self._total(count), _known_type(argument)
            # A real is summed as a real but averaged in double precision, which `* 1` makes it.
            is_wide = known and known.kind is not Kind.FLOAT4
            widened = argument if is_wide else expression("$1 * 1", argument)
            return expression("$1 / $2", self._total(_partial(call, "sum", widened)), counted)
        kind = self._types[signature(argument)].kind
        if kind in FLOATS:
            mean, variance = (_partial(call, name, argument) for name in ("avg", "var_pop"))
            return self._finished(function, count, mean, expression("$1 * $2", variance, count))
        if kind not in INTEGERS + NUMERICS:
            raise _NoPartialForm
        wide = "int8" if kind in (Kind.INT2, Kind.INT4) else "numeric"
        squares = _partial(call, "sum", expression(f"$1::{wide} * $1", argument))
        return self._finished(function, count, _partial(call, "sum", argument), squares, exact=True)

    def _count(self, partial: Expr) -> Expr:
        return expression("coalesce($1, 0)", self._total(partial, narrow=True))

    def _within_shards(self, call: Call) -> Call:
        """A server counts `a` for each `_shard` much faster than pairs of the two."""
        fields, tests = counted_fields(call), conjuncts(call.fields.get("agg_filter"))
        if len(fields) != 2 or not is_shard_name(fields[1]):
            return call
        if signature(expression("$1 IS NOT NULL", fields[0])) not in map(signature, tests):
            return call  # a pair with a NULL is counted too
        self._group_by(fields[1])
        return replace(call, fields=call.fields | {"args": [fields[0]]})

    def _finished(self, function: str, *state: Expr, exact: bool = False) -> Expr:
        columns = [input_column(self.position(each)) for each in state]
        return from_states(function, columns, self._block, exact=exact)

    def _of_pairs(self, call: Call) -> Expr:
        function, arguments = function_of(call), call.fields["args"]
        # regr_count would cast both to float8 once more.
        both = filtered(call, expression("$1 IS NOT NULL AND $2 IS NOT NULL", *arguments))
        count = aggregate("count(*) FILTER (WHERE $1)", both)
        if function == "regr_count":
            return self._count(count)
        return self._finished(
            function, count, *(_partial(call, f, *arguments) for f in _PAIR_STATE)
        )

    def _of_distinct_values(self, call: Call) -> Call:
        """The parts group by its arguments too, and it is applied to what they give."""
        function, fields, row = function_of(call), dict(call.fields), counted_fields(call)
        if function not in _SKIP_NULLS | _KEEP_NULLS:
            raise _NoPartialForm
        first, *others = fields["args"]

        def grouped(value: Expr) -> Expr:
            return input_column(self._group_by(filtered(call, value)))

        moved = {signature(v): v if _is_constant(v) else grouped(v) for v in others}
        moved[signature(first)] = (
            {"RowExpr": parsed(first)[1] | {"args": [*map(grouped, row)]}}
            if row
            else grouped(first)
        )

        def move(value: Expr) -> Expr:
            if signature(value) not in moved:
                raise _NoPartialForm
            return moved[signature(value)]

        fields["args"] = [*map(move, fields["args"])]
        if order := [item["SortBy"] for item in fields.get("agg_order", ())]:
            fields["agg_order"] = [{"SortBy": key | {"node": move(key["node"])}} for key in order]
        if (condition := fields.pop("agg_filter", None)) and (row or function in _KEEP_NULLS):
            fields["agg_filter"] = input_column(self._group_by(condition))
        return Call(call.kind, fields, aggregate_of=call.aggregate_of, merges=True)


def _is_constant(value: Expr) -> bool:
    return kind_of(value) == "A_Const" or isinstance(value, Param)


def _partial(call: Call, function: str, *arguments: Expr) -> Call:
    """Another aggregate, with the FILTER of `call`."""
    operands = ", ".join(f"${n + 1}" for n in range(len(arguments))) or "*"
    plain = aggregate(f"{function}({operands})", *arguments)
    condition = call.fields.get("agg_filter")
    return replace(plain, fields=plain.fields | {"agg_filter": condition}) if condition else plain
