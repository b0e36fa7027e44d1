"""Binds INSERT, UPDATE, DELETE, MERGE and the COPY that `executor.copy` stands for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.planner.bind.ctes import Ctes
from asyncexec.planner.bind.from_clause import AS_IT_IS, path_of
from asyncexec.planner.bind.namespace import Namespace, check_hidden_columns_stay_hidden
from asyncexec.planner.bind.queries import Binder, note_conditions
from asyncexec.planner.bind.written_views import in_parts
from asyncexec.planner.logical.block import Block, stacked
from asyncexec.planner.logical.conditions import conjunction, equals
from asyncexec.planner.logical.expressions import ColumnRef, is_star
from asyncexec.planner.logical.known_values import equal_values, inserted_keys, known_values
from asyncexec.planner.logical.operators import Filter
from asyncexec.planner.logical.sources import Binding, Level, TableSource
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.logical.writes import (
    Assignment,
    Copy,
    Delete,
    Insert,
    Match,
    Merge,
    Modify,
    OnConflict,
    Update,
    When,
    WrittenColumn,
    changes_of,
    is_default,
    key_changes,
    write_of,
    writes_in,
)
from asyncexec.sql import names, tree
from asyncexec.sql.tree import Tree, strings, target, without


def bind_write(binder: Binder, kind: str, fields: Tree, outer: Ctes) -> Block:
    level = Level()
    clause, ctes = binder.with_clause(fields, None, outer, level)
    query = fields.get("selectStmt", {}).get("SelectStmt")
    source = binder.select(_without_lone_star_row(query), None, ctes, None) if query else None
    others = fields.get("fromClause") or fields.get("usingClause", ())
    relation = fields["relation"]
    if view := in_parts(binder.tables, binder.tables.find(path_of(relation)), kind, fields):
        relation = relation | {AS_IT_IS: view}
    items = [
        {"RangeVar": relation},
        *others,
        *filter(None, [fields.get("sourceRelation")]),
    ]
    rows, space = binder.from_clause(items, level, None, ctes, writes_first=True)
    condition = fields.get("whereClause") or fields.get("joinCondition")
    where = None if kind == "CopyStmt" else binder.expression(condition, space)

    write: Modify
    match kind:
        case "InsertStmt":
            conflict = fields.get("onConflictClause")
            columns = tuple(_column(binder, n["ResTarget"], space) for n in fields.get("cols", ()))
            on_conflict = _on_conflict(binder, conflict, space) if conflict else None
            write = Insert(columns, source, on_conflict, fields["override"])
        case "CopyStmt":
            write = Copy().into(strings(fields.get("attlist", ())))
        case "UpdateStmt":
            write = Update(_assignments(binder, fields, space))
        case "MergeStmt":
            whens = (node["MergeWhenClause"] for node in fields["mergeWhenClauses"])
            write = Merge(tuple(_when(binder, when, space) for when in whens))
        case _:
            write = Delete()
    returning = fields.get("returningClause", {})
    write = replace(write, returning_options=(*returning.get("options", ()),))
    # The `*` of a MERGE has the source's columns first.
    seen = replace(space, items=space.items[::-1]) if isinstance(write, Merge) else space
    project = binder.project([*_returned(returning.get("exprs", ()), write, space)], seen)
    operators = [where and Filter(where), write, project if project.values else None]
    block = Block(stacked(rows, operators), space.draft.names, level, clause)
    if insert := block.find(Insert):
        note_conditions(level, _true_of_new_rows(insert))
    elif merge := block.find(Merge):
        _note_merged_rows(block, merge)
    else:
        note_conditions(level, block.conditions)
    check_hidden_columns_stay_hidden(space.draft)
    return _with_arrivals(binder, block, fields["relation"])


def note_inserted_keys(statement: Block) -> None:
    """For an INSERT that gains by needing one shard: it is one of several parts, or is ordered."""
    writes = writes_in(statement)
    for insert in filter(None, (write.find(Insert) for write in writes)):
        insert.target.read_whole = True
        gains = writes != [statement] or (insert.source and insert.source.order)
        if gains and (keys := inserted_keys(insert)):
            insert.target.conditions.append(_is_among(insert.target, insert.target.table.key, keys))


def _column(binder: Binder, target: Tree, space: Namespace) -> WrittenColumn:
    path = binder.expression(target.get("indirection", []), space)
    return WrittenColumn(target["name"], (*path,))


def _assignments(binder: Binder, owner: Tree, space: Namespace) -> tuple[Assignment, ...]:
    return tuple(
        Assignment(_column(binder, each, space), binder.expression(each["val"], space))
        for each in _one_by_one(owner.get("targetList", ()))
    )


def _on_conflict(binder: Binder, conflict: Tree, space: Namespace) -> OnConflict:
    infer = binder.expression(conflict.get("infer"), space)
    changes = _assignments(binder, conflict, space)
    condition = binder.expression(conflict.get("whereClause"), space)
    return OnConflict(conflict["action"], infer, changes, condition)


def _when(binder: Binder, fields: Tree, both: Namespace) -> When:
    match, command = Match(fields["matchKind"]), fields["commandType"].removeprefix("CMD_")
    table, source = both.items
    sides = {Match.TARGET_ONLY: [table], Match.SOURCE_ONLY: [source]}
    space = replace(both, items=sides.get(match, both.items))
    condition = binder.expression(fields.get("condition"), space)
    if command != "INSERT":
        return When(match, command, condition, _assignments(binder, fields, space))
    values = binder.project([*map(target, fields.get("values", ()))], space).values
    listed = [_column(binder, node["ResTarget"], space) for node in fields.get("targetList", ())]
    columns = listed or [WrittenColumn(each.name) for each in table.fields[: len(values)]]
    if any(map(is_star, values)):
        raise UnsupportedError(
            "the columns of * are not known in this MERGE",
            sqlstate="0A000",
            hint="List the values that it inserts.",
        )
    if len(values) != len(columns):
        more, less = ("expressions", "target columns")[:: 1 if len(values) > len(columns) else -1]
        raise PlanError(f"INSERT has more {more} than {less}", sqlstate="42601")
    return When(match, command, condition, (*map(Assignment, columns, values),), fields["override"])


def _returned(targets: Sequence[Tree], write: Modify, space: Namespace) -> Iterator[Tree]:
    """With `old.*` and `new.*` written out."""
    for node in targets:
        value = node["ResTarget"]["val"]
        path = value.get("ColumnRef", {}).get("fields", ())
        row = strings(path[:1])[0] if len(path) == 2 and names.is_star(value) else None
        if row in (write.row_name("old"), write.row_name("new")) and not space.find_item([row]):
            space.items[0].pin_all()
            yield from (target(tree.column(row, each.name)) for each in space.items[0].fields)
        else:
            yield node


def _note_merged_rows(block: Block, merge: Merge) -> None:
    """ON narrows a side only if no clause acts on its rows that have no match."""
    written, key = merge.target, merge.target.table.key
    on = [*block.conditions]
    if key and (keys := equal_values(block, written, key, written)):
        on.append(_is_among(written, key, keys))
    acting = [when for when in merge.whens if when.command != "NOTHING"]
    either = [conjunction(on), *(w.condition for w in acting if w.match is Match.TARGET_ONLY)]
    if not either[1:]:
        written.conditions += on
        block.level.filters = on
    elif all(either):
        written.conditions.append({"BoolExpr": {"boolop": "OR_EXPR", "args": either}})
    for source in () if merge.doing("INSERT") else block.level.sources[1:]:
        source.conditions += block.conditions


def _with_arrivals(binder: Binder, block: Block, reference: Tree) -> Block:
    """So that the shards to which its rows may go are a part of the statement."""
    write = write_of(block)
    table = write.target.table
    values: list[Expr | None] = []
    if isinstance(write, Merge):
        values += (when.value_of(table.key) for when in write.doing("INSERT"))
    if not isinstance(write, Insert) and table.placement and table.placement.method:
        values += (None if each.column.path else each.value for each in key_changes(block))
    if isinstance(write, Update | Merge) and not table.placement:
        followed = (name for each in binder.tables.followed(table) for name in each.key.columns)
        values += (None for name in followed if changes_of(block, name))
    if not values:
        return block
    arrivals = binder.tables.source(table, reference, write.target.alias, Level())
    arrivals.read_whole, arrivals.only = True, False
    keys = [known_values(block, value, arrivals) for value in values]
    if table.key and all(keys):
        arrivals.conditions.append(_is_among(arrivals, table.key, chain(*filter(None, keys))))
    return block.with_(replace(write, arrivals=arrivals))


def _true_of_new_rows(insert: Insert) -> list[Expr]:
    """So that the shards that get none are pruned."""
    rows = insert.value_rows or ()
    return [
        _is_among(insert.target, name, (row[position] for row in rows))
        for position, name in enumerate(insert.fillable if rows else ())
        if insert.routes_by(name) and all(position < len(row) for row in rows)
    ]


def _is_among(table: TableSource, name: str | None, values: Iterable[Expr]) -> Expr:
    assert name is not None
    test = equals(
        ColumnRef(Binding(table, name), (table.alias, name)), {"List": {"items": [*values]}}
    )
    return {"A_Expr": test["A_Expr"] | {"kind": "AEXPR_IN"}}


def _without_lone_star_row(query: Tree) -> Tree:
    """One row with a `(f()).*` is a SELECT, whose literals likewise take their columns' types."""
    if query.keys() != {"valuesLists", "op", "limitOption"} or len(query["valuesLists"]) > 1:
        return query
    items = query["valuesLists"][0]["List"]["items"]
    starred = any("A_Indirection" in item and names.is_star(item) for item in items)
    if not starred or any(map(is_default, items)):
        return query
    return tree.select(targetList=[*map(target, items)])


def _one_by_one(assignments: Sequence[Tree]) -> Iterator[Tree]:
    """The parser repeats the right side of `(a, b) = …` for each column. Here it stands once."""
    for fields in (node["ResTarget"] for node in assignments):
        if several := fields["val"].get("MultiAssignRef"):
            row = several["source"].get("RowExpr", {}).get("args", ())
            if len(row) == several["ncolumns"]:
                fields = fields | {"val": row[several["colno"] - 1]}
            elif several["colno"] > 1:
                fields = fields | {"val": {"MultiAssignRef": without(several, "source")}}
        yield fields
