"""Refuses a query that uses something which differs between the shards that it reads."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from asyncexec.catalog.catalog import Table
from asyncexec.catalog.database import Relation
from asyncexec.errors import PlanError
from asyncexec.planner.bound import WHOLE_ROW, Bound, TableSource, bindings, resolved
from asyncexec.sql.tree import Tree, strings, walk
from asyncexec.values.types import unify

_MAX_LISTED_SHARDS = 5
_ORDERING = frozenset({"<", "<=", ">", ">=", "BETWEEN", "NOT BETWEEN", "min", "max"})


def view_query(view: Table) -> str:
    _require_same(
        view,
        f'the view "{view.name}"',
        lambda relation: " ".join((relation.view_query or "a table").split()),
    )
    # Servers of different versions may print one query differently, which this takes for drift.
    return next(iter(view.holders)).view_query or ""


def check_columns(bound: Bound) -> None:
    ordered = ordered_columns(bound.query)
    for source in bound.tables:
        table = source.table
        if len(table.holders) < 2:
            continue
        used = source.used
        if WHOLE_ROW in used:
            used = set(source.names)
            _require_same(
                table, f'the row of table "{table.name}"', lambda r: f"({', '.join(r.columns)})"
            )
        for name, real in source.real_names.items():
            if name in used:
                _check_column(table, real, ordered(source, name))


def ordered_columns(query: Tree) -> Callable[[TableSource, str], bool]:
    """Tells whether the statement may depend on the order of a column's values."""
    compared: list[Tree] = []
    for kind, fields in [("SelectStmt", query), *walk(query)]:
        if kind == "SelectStmt":
            keys = [item["SortBy"]["node"] for item in fields.get("sortClause", ())]
            if keys and (fields["_block"].names is None or "branches" in fields):
                return lambda source, name: True
            compared += (resolved(key, fields) for key in keys)
        elif kind in ("SortBy", "MinMaxExpr"):
            compared.append(fields)
        elif kind in ("A_Expr", "FuncCall"):
            if strings(fields.get("name") or fields["funcname"])[-1] in _ORDERING:
                compared.append(fields)
    found = {(binding.source, binding.name) for binding in bindings(compared)}
    indirect = any(not isinstance(source, TableSource) for source, _ in found)
    return lambda source, name: indirect or bool({(source, name), (source, WHOLE_ROW)} & found)


def _check_column(table: Table, name: str, ordered: bool) -> None:
    def describe(relation: Relation) -> str:
        attribute = relation.columns.get(name)
        if attribute is None:
            return "missing"
        (declared, modifier), pg_type = attribute.declared_type, attribute.type
        text = str(pg_type)
        if pg_type.precision is None and modifier >= 0:
            text += f"({modifier - 4})" if "char" in declared else f" with modifier {modifier}"
        collation = pg_type.collation
        if collation and (not collation.deterministic or (ordered and not collation.bytewise)):
            text += f" in collation {collation.locale}"
        return text

    subject = f'column "{name}" of table "{table.name}"'
    _require_same(table, subject, describe)
    first, *others = (relation.columns[name].type for relation in table.holders)
    if first.labels and ordered:
        for other in others:
            if not ((common := unify(first, other)) and common.labels):
                _require_same(table, subject, lambda r: f"an enum of {r.columns[name].type.labels}")


def _require_same(table: Table, subject: str, describe: Callable[[Relation], Any]) -> None:
    shards_by_form = defaultdict(list)
    for relation, shard in table.holders.items():
        shards_by_form[describe(relation)].append(shard)
    if len(shards_by_form) > 1:
        forms = (f"{form} on {_list(shards)}" for form, shards in shards_by_form.items())
        raise PlanError(
            f"{subject} differs between shards: {'; '.join(forms)}",
            sqlstate="42804",
            hint="Finish the migration, or leave it or those shards out of the query.",
        )


def _list(shards: list[str]) -> str:
    more = len(shards) - _MAX_LISTED_SHARDS
    return ", ".join(shards[:_MAX_LISTED_SHARDS]) + (f" and {more} more" if more > 0 else "")
