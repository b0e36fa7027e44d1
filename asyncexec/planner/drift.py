"""Refuses a query that uses something which differs between the shards that it reads."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from asyncexec.catalog.catalog import Table
from asyncexec.catalog.database import Relation
from asyncexec.errors import PlanError
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.comparisons import ordered_columns
from asyncexec.planner.logical.sources import WHOLE_ROW
from asyncexec.sql.names import target_name
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import Tree, strings, transform, unwrap, without
from asyncexec.values.types import INTEGERS, Kind, unify

_MAX_LISTED_SHARDS = 5


def view_query(view: Table) -> str:
    """To be put in the view's place."""
    by_text = {relation.view_query: relation for relation in reversed(view.holders)}
    if len(by_text) > 1:
        forms: dict[str | None, str] = {None: "a table"}
        by_meaning: dict[str, str] = {}
        for text in filter(None, by_text):
            forms[text] = by_meaning.setdefault(_meaning(text), " ".join(text.split()))
        _require_same(view, f'the view "{view.name}"', lambda r: forms[r.view_query])
    return next(iter(view.holders)).view_query or ""


def _meaning(view: str) -> str:
    """The same however a server prints it. From version 16, a lone table's name is left out."""
    query = parse(view, generated=True)[0]["SelectStmt"]
    items = query.get("fromClause", ())
    lone = unwrap(items[0])[1] if len(items) == 1 else {}
    name = lone.get("alias", {}).get("aliasname") or lone.get("relname")

    def plain(kind: str, fields: Tree) -> Tree | None:
        if kind == "ColumnRef" and len(path := fields["fields"]) == 2 and "String" in path[1]:
            return {kind: {"fields": path[1:]}} if strings(path[:1]) == [name] else None
        if kind == "ResTarget" and fields.get("name") in ("?column?", target_name(bare(fields))):
            return {kind: transform(bare(fields), plain)}
        return None

    def bare(fields: Tree) -> Tree:
        return without(fields, "name")

    return repr(transform(query, plain))


def check_columns(bound: Bound) -> None:
    ordered = ordered_columns(bound.block)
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


def check_converted(table: Table, names: Iterable[str], *, binary: bool) -> None:
    """For columns whose new values are given one type before it is known where they go."""
    for name in (name for name in names if name in table.columns):
        found = [r.columns[name].type for r in table.holders if name in r.columns]
        kinds = {pg_type.kind for pg_type in found}
        alike = kinds == {Kind.TEXT} or (kinds <= {*INTEGERS} and not binary)
        differs = not alike and len({*map(str, found)}) > 1
        if differs or (binary and len(found) < len(table.holders)):
            _check_column(table, name, ordered=False)


def _check_column(table: Table, name: str, ordered: bool) -> None:
    def describe(relation: Relation) -> str:
        attribute = relation.columns.get(name)
        if attribute is None:
            return "missing"
        (declared, modifier), pg_type = attribute.declared_type, attribute.type
        text = str(pg_type)
        if pg_type.precision is None and modifier >= 0:
            text += f"({modifier - 4})" if "char" in declared else f" with modifier {modifier}"
        collation = (pg_type.element or pg_type).collation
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
        forms = (f"{form} on {list_shards(shards)}" for form, shards in shards_by_form.items())
        hint = "Finish the migration, or leave it or those shards out of the query."
        if any(" in collation " in form for form in shards_by_form):
            hint += ' To order by it, name a collation, as in COLLATE "C".'
        raise PlanError(
            f"{subject} differs between shards: {'; '.join(forms)}",
            sqlstate="42804",
            hint=hint,
        )


def list_shards(shards: list[str]) -> str:
    more = len(shards) - _MAX_LISTED_SHARDS
    return ", ".join(shards[:_MAX_LISTED_SHARDS]) + (f" and {more} more" if more > 0 else "")
