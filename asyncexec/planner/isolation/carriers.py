"""Which operands an expression passes on, so that its value is an id if theirs is.

Any other expression gives a plain value, such as a truth, a sum or the bucket `id % 10`.
"""

from collections.abc import Sequence

from asyncexec.planner.logical.expressions import Call, fields_of, items_of, parsed
from asyncexec.planner.logical.tree import Expr
from asyncexec.sql.tree import strings

EXTREMES = frozenset({"min", "max"})  # of several tenants' ids, they are plain numbers
PICK_A_VALUE = EXTREMES | {"any_value"}
_OF_OTHER_ROWS = PICK_A_VALUE | frozenset(
    "lag lead first_value last_value nth_value mode percentile_disc array_agg string_agg "
    "json_agg jsonb_agg json_object_agg jsonb_object_agg".split()
)
# Their results tell different arguments apart.
_OF_ALL_ARGUMENTS = frozenset(
    "concat concat_ws format json_build_object jsonb_build_object json_build_array "
    "jsonb_build_array array_append array_prepend array_cat unnest int4range int8range".split()
)
_OF_THE_FIRST = frozenset(
    "abs md5 sha224 sha256 sha384 sha512 encode decode convert_to to_hex lpad rpad btrim ltrim "
    "rtrim lower upper reverse replace quote_literal quote_ident text int4 int8 numeric to_json "
    "to_jsonb row_to_json array_to_json array_remove array_replace array_to_string trim_array "
    "array_sort array_reverse string_to_array string_to_table json_array_elements "
    "jsonb_array_elements json_array_elements_text jsonb_array_elements_text".split()
)
_OPERATORS = frozenset({"||", "+", "-", "*", "#", "<<", "~", "@"})


def carried(value: Expr) -> Sequence[Expr]:
    kind, fields = parsed(value)
    match kind:
        case "TypeCast" | "CollateClause" | "A_Indirection" | "NamedArgExpr":
            return [fields["arg"]]
        case "RowExpr" | "CoalesceExpr" | "MinMaxExpr":
            return [*fields.get("args", ())]
        case "A_ArrayExpr":
            return [*fields.get("elements", ())]
        case "CaseExpr":
            results = [each["CaseWhen"]["result"] for each in fields["args"]]
            return [*filter(None, [*results, fields.get("defresult")])]
        case "A_Expr":
            return _of_an_operator(value)
        case "FuncCall":
            name, arguments = strings(fields["funcname"])[-1], [*fields.get("args", ())]
            if name in _OF_OTHER_ROWS and fields.get("agg_within_group"):
                return [_sorted_by(key) for key in fields["agg_order"]]
            if name in _OF_ALL_ARGUMENTS or name in _OF_OTHER_ROWS:
                return arguments
            return arguments[:1] if name in _OF_THE_FIRST else ()
    return items_of(value)


def chooses(value: Expr) -> bool:
    """Whether it may be NULL, or another row's, though what it carries is not."""
    kind, fields = parsed(value)
    if isinstance(value, Call):
        return value.spans_rows
    return kind in ("CaseExpr", "A_Indirection") or fields.get("kind") == "AEXPR_NULLIF"


def operands(value: Expr) -> list[Expr]:
    """Of an operator, or of a function of one row."""
    kind, fields = parsed(value)
    if kind == "A_Expr":
        return [fields[side] for side in ("lexpr", "rexpr") if side in fields]
    is_plain = kind == "FuncCall" and not (isinstance(value, Call) and value.spans_rows)
    return [*fields.get("args", ())] if is_plain else []


def symbol_of(value: Expr) -> str:
    """Of an operator."""
    return "".join(strings(fields_of(value, "A_Expr").get("name", ()))[-1:])


def _of_an_operator(value: Expr) -> Sequence[Expr]:
    form, symbol, sides = parsed(value)[1]["kind"], symbol_of(value), operands(value)
    if form == "AEXPR_NULLIF":
        return sides[:1]
    is_a_match = symbol == "~" and len(sides) == 2
    return sides if form == "AEXPR_OP" and symbol in _OPERATORS and not is_a_match else ()


def _sorted_by(key: Expr) -> Expr:
    value: Expr = fields_of(key, "SortBy")["node"]
    return value
