"""The names that PostgreSQL gives to result columns."""

from asyncexec.sql.tree import Tree, list_items, strings, unwrap

_UNNAMED = "?column?"
_NAMELESS = frozenset(
    {"A_Const", "ParamRef", "BoolExpr", "NullTest", "BooleanTest", "OperatorChain"}
)
_NAMED_BY_KIND = {
    "A_ArrayExpr": "array",
    "RowExpr": "row",
    "CoalesceExpr": "coalesce",
    "GroupingFunc": "grouping",
    "MergeSupportFunc": "merge_action",
}


class _Unknown(Exception):
    pass


def output_names(select: Tree) -> tuple[str, ...] | None:
    """None where only the server knows them."""
    while "branches" in select:
        select = select["branches"][0]["query"]["SelectStmt"]
    if rows := select.get("valuesLists"):
        values = list_items(rows[0])
        known = not any(map(is_star, values))
        return tuple(f"column{i + 1}" for i in range(len(values))) if known else None
    names = [target_name(target["ResTarget"]) for target in select.get("targetList", ())]
    return None if None in names else tuple(filter(None, names))


def is_star(node: Tree) -> bool:
    kind, fields = unwrap(node)
    path = fields.get("fields" if kind == "ColumnRef" else "indirection")
    return bool(path and "A_Star" in path[-1])


def target_name(target: Tree) -> str | None:
    """From the fields of a ResTarget."""
    if is_star(target["val"]):
        return None
    try:
        name: str = target.get("name") or _suggested_name(target["val"])[0]
    except _Unknown:
        return None
    return name


def _suggested_name(node: Tree) -> tuple[str, bool]:
    """A name, and whether it is strong enough to survive a cast or a CASE around it."""
    kind, fields = unwrap(node)
    match kind:
        case "ColumnRef" | "A_Indirection":
            path = fields.get("fields") or fields["indirection"]
            if names := strings([part for part in path if "String" in part]):
                return names[-1], True
            return _suggested_name(fields["arg"]) if "arg" in fields else (_UNNAMED, False)
        case "FuncCall":
            return strings(fields["funcname"])[-1], True
        case "A_Expr":
            return ("nullif", True) if fields["kind"] == "AEXPR_NULLIF" else (_UNNAMED, False)
        case "TypeCast":
            name, strong = _suggested_name(fields["arg"])
            return (name, True) if strong else (strings(fields["typeName"]["names"])[-1], False)
        case "CollateClause":
            return _suggested_name(fields["arg"])
        case "CaseExpr":
            default = fields.get("defresult")
            name, strong = _suggested_name(default) if default else (_UNNAMED, False)
            return (name, True) if strong else ("case", False)
        case "MinMaxExpr":
            return fields["op"].removeprefix("IS_").lower(), True
        case "SQLValueFunction":
            return fields["op"].removeprefix("SVFOP_").removesuffix("_N").lower(), True
        case "SubLink":
            return _sublink_name(fields)
    if kind in _NAMED_BY_KIND:
        return _NAMED_BY_KIND[kind], True
    if kind in _NAMELESS:
        return _UNNAMED, False
    raise _Unknown


def _sublink_name(sublink: Tree) -> tuple[str, bool]:
    match sublink["subLinkType"]:
        case "EXISTS_SUBLINK":
            return "exists", True
        case "ARRAY_SUBLINK":
            return "array", True
        case "EXPR_SUBLINK":
            if names := output_names(sublink["subselect"]["SelectStmt"]):
                return names[0], True
            raise _Unknown
    return _UNNAMED, False
