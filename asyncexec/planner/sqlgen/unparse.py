"""Turns the logical plan back into parse trees, and those into templates."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asyncexec.planner.logical.block import Block, SetOp, With
from asyncexec.planner.logical.builders import select
from asyncexec.planner.logical.conditions import conjunction
from asyncexec.planner.logical.expressions import (
    Call,
    ColumnRef,
    Ordering,
    OutputRef,
    Placeholder,
    UserCast,
)
from asyncexec.planner.logical.operators import (
    Aggregate,
    Distinct,
    Filter,
    Limit,
    Lock,
    LockClause,
    Operator,
    Project,
    Sort,
    Values,
    Window,
)
from asyncexec.planner.logical.plan import Plan, Subplan
from asyncexec.planner.logical.relations import (
    Arrays,
    From,
    FromItem,
    FunctionScan,
    Join,
    Leaf,
    Scan,
)
from asyncexec.planner.logical.sources import INPUT, Aliases, TableSource
from asyncexec.planner.logical.subqueries import CteScan, Form, SubLink, SubqueryScan
from asyncexec.planner.logical.tree import Expr, find, transform
from asyncexec.planner.logical.writes import (
    Assignment,
    Insert,
    Merge,
    Modify,
    OnConflict,
    Update,
    When,
    WrittenColumn,
)
from asyncexec.sql import tree
from asyncexec.sql.deparse import Holes, Template, deparse
from asyncexec.sql.tree import Tree, column, integer, string_nodes, target, without


class WrittenTable(NamedTuple):
    """In a template: the name of the table that its statement writes."""

    source: TableSource


def block_template(block: Block, *, checked: bool = True) -> Template:
    unparser = Unparser(_input_alias(block))
    return deparse(unparser.statement(block), unparser.holes, checked=checked)


def expression_template(value: Expr) -> Template:
    return _after("SELECT ", block_template(select([value])))


def sample_template(clause: Tree) -> Template:
    """From the fields of a RangeTableSample, without its relation."""
    unparser = Unparser()
    item = {"RangeTableSample": unparser.value(clause) | {"relation": {"RangeVar": _relation("t")}}}
    statement = {"SelectStmt": tree.select(fromClause=[item])}
    return _after("SELECT FROM t", deparse(statement, unparser.holes))


class Unparser:
    """What only a shard's renderer can write becomes one of `holes`."""

    def __init__(self, input_alias: str = INPUT.alias) -> None:
        self.holes = Holes()
        self._input_alias = input_alias

    def statement(self, block: Block) -> Tree:
        if write := block.find(Modify):
            return self._write(block, write)
        clauses = self._leaf(block.leaf) | {"withClause": self._with(block.ctes)}
        for op in block.operators:
            clauses |= self._operator(op)
        return {"SelectStmt": tree.select(**clauses)}

    def value(self, root: object) -> Any:
        """An expression or a list of them. None stays None."""
        return transform([*root] if isinstance(root, tuple) else root, self._typed_node)

    def _typed_node(self, node: Expr) -> Tree | None:
        match node:
            case dict():
                return None
            case ColumnRef() if node.source is INPUT:
                return column(self._input_alias, node.name)
            case ColumnRef():
                star: list[Tree] = [{"A_Star": {}}] if node.star else []
                return {"ColumnRef": {"fields": string_nodes(node.path) + star}}
            case Call():
                return {node.kind: self.value(node.fields)}
            case OutputRef():
                return column(node.name) if node.name else integer(node.position + 1)
            case Ordering():
                order = {"sortby_dir": node.direction, "sortby_nulls": node.nulls}
                operator = _filled(useOp=string_nodes(node.operator))
                return {"SortBy": {"node": self.value(node.value)} | order | operator}
            case SubLink(form=Form.JSON_ARRAY):
                return {
                    node.form.value: (node.options or {}) | {"query": self.statement(node.block)}
                }
            case SubLink():
                tested = _filled(
                    testexpr=self.value(node.tested), operName=string_nodes(node.operator)
                )
                query = {"subselect": self.statement(node.block)}
                return {"SubLink": {"subLinkType": node.form.value} | tested | query}
            case UserCast():
                name = {"names": string_nodes([self.holes.name(node.type)]), "typemod": -1}
                return {"TypeCast": {"arg": self.value(node.value), "typeName": name}}
        assert isinstance(node, Placeholder)
        return column(self.holes.name(node))

    def _leaf(self, leaf: Plan) -> Tree:
        match leaf:
            case From():
                return {"fromClause": [*map(self._item, leaf.items)]}
            case Values():
                return {"valuesLists": [{"List": {"items": self.value(row)}} for row in leaf.rows]}
            case SetOp():
                pairs = zip((None, *leaf.operators), leaf.branches, strict=True)
                branches = [_filled(joined_by=how, query=self.statement(b)) for how, b in pairs]
                return {"branches": branches}
        assert isinstance(leaf, Subplan)
        return {"fromClause": [{"RangeVar": self._hole(leaf, self._input_alias)}]}

    def _operator(self, op: Operator) -> Tree:
        match op:
            case Filter():
                return {"whereClause": self.value(op.condition)}
            case Aggregate():
                keys = {"groupClause": self.value(op.keys), "groupDistinct": op.distinct_sets}
                return keys | {"havingClause": self.value(op.having)}
            case Window():
                return {"windowClause": self.value(op.definitions)}
            case Project():
                return {"targetList": self._targets(op.labelled)}
            case Distinct():
                return {"distinctClause": self.value(op.on) or [{}]}
            case Sort():
                return {"sortClause": self.value(op.keys)}
            case Lock():
                return {"lockingClause": [*map(_locking, op.clauses)]}
        assert isinstance(op, Limit)
        option = "LIMIT_OPTION_WITH_TIES" if op.with_ties else "LIMIT_OPTION_COUNT"
        counts = {"limitCount": self.value(op.count), "limitOffset": self.value(op.offset)}
        return counts | {"limitOption": option}

    def _targets(self, labelled: Iterable[tuple[Expr, str | None]]) -> list[Tree]:
        return [target(self.value(value), label) for value, label in labelled]

    def _item(self, item: FromItem) -> Tree:
        match item:
            case Join():
                fields = _filled(
                    jointype=f"JOIN_{item.kind.upper()}",
                    isNatural=item.natural,
                    larg=self._item(item.left),
                    rarg=self._item(item.right),
                    usingClause=string_nodes(item.using),
                    join_using_alias=item.using_alias,
                    quals=self.value(item.on),
                    alias=item.alias,
                )
                return {"JoinExpr": fields}
            case SubqueryScan():
                alias = _filled(aliasname=item.alias, colnames=string_nodes(item.column_aliases))
                query = self.statement(item.block)
                return {
                    "RangeSubselect": _filled(lateral=item.lateral, subquery=query, alias=alias)
                }
            case CteScan():
                return {"RangeVar": _relation(item.cte.name) | _filled(alias=item.written_alias)}
            case FunctionScan():
                return {item.kind: self.value(item.fields)}
        assert isinstance(item, Scan | Arrays)
        return {
            "RangeVar": self._hole(item, self._input_alias if item.source is INPUT else item.alias)
        }

    def _hole(self, value: object, alias: str) -> Tree:
        return _relation(self.holes.name(value)) | {"alias": {"aliasname": alias}}

    def _with(self, clause: With | None) -> Tree | None:
        if clause is None:
            return None
        definitions = [
            {"CommonTableExpr": each.options | {"ctequery": self.statement(each.body)}}
            for each in clause.definitions
        ]
        return _filled(ctes=definitions, recursive=clause.recursive)

    def _write(self, block: Block, write: Modify) -> Tree:
        relation = self._hole(WrittenTable(write.target), write.target.alias)
        returned = block.named() if block.outputs and block.names is not None else block
        project = returned.find(Project)
        fields = _filled(
            relation=without(relation, "inh") if write.target.only else relation,
            withClause=self._with(block.ctes),
            returningClause=project
            and _filled(exprs=self._targets(project.labelled), options=[*write.returning_options]),
        )
        others, where = [*map(self._item, block.items[1:])], conjunction(block.conditions)
        if isinstance(write, Merge):
            whens = [{"MergeWhenClause": self._when(when)} for when in write.whens]
            own = {"sourceRelation": others[0], "joinCondition": self.value(where)}
            return {"MergeStmt": fields | own | {"mergeWhenClauses": whens}}
        if isinstance(write, Insert):
            own = _filled(
                cols=[*map(self._column, write.columns)],
                selectStmt=write.source and self.statement(write.source),
                onConflictClause=write.conflict and self._conflict(write.conflict),
                override=write.override,
            )
            return {"InsertStmt": fields | own}
        fields |= _filled(whereClause=self.value(where))
        if isinstance(write, Update):
            changes = self._assignments(write.assignments)
            return {"UpdateStmt": fields | _filled(targetList=changes, fromClause=others)}
        return {"DeleteStmt": fields | _filled(usingClause=others)}

    def _when(self, when: When) -> Tree:
        fields = {"targetList": self._assignments(when.assignments)}
        if when.command == "INSERT":
            fields = {
                "targetList": [self._column(each.column) for each in when.assignments],
                "values": [self.value(each.value) for each in when.assignments],
            }
        return _filled(
            matchKind=when.match.value,
            commandType=f"CMD_{when.command}",
            override=when.override,
            condition=self.value(when.condition),
            **fields,
        )

    def _column(self, written: WrittenColumn, value: Expr | None = None) -> Tree:
        path = self.value(written.path)
        return {"ResTarget": _filled(name=written.name, indirection=path, val=self.value(value))}

    def _assignments(self, assignments: Iterable[Assignment]) -> list[Tree]:
        return [self._column(each.column, each.value) for each in assignments]

    def _conflict(self, conflict: OnConflict) -> Tree:
        return _filled(
            action=conflict.action,
            infer=self.value(conflict.infer),
            targetList=self._assignments(conflict.assignments),
            whereClause=self.value(conflict.condition),
        )


def _input_alias(block: Block) -> str:
    """One that no item of the user's hides."""
    taken: set[str] = set()
    for item in find(block, FromItem):
        if isinstance(item, Join):
            taken.update(alias["aliasname"] for alias in (item.alias, item.using_alias) if alias)
        elif isinstance(item, Leaf) and item.source is not INPUT:
            taken.add(item.alias)
    return Aliases(taken).new(INPUT.alias) if INPUT.alias in taken else INPUT.alias


def _locking(clause: LockClause) -> Tree:
    tables = [{"RangeVar": _relation(alias)} for alias in clause.aliases]
    fields = _filled(lockedRels=tables, strength=clause.strength, waitPolicy=clause.wait_policy)
    return {"LockingClause": fields}


def _relation(name: str) -> Tree:
    return {"relname": name, "inh": True, "relpersistence": "p"}


def _filled(**fields: object) -> Tree:
    """Empty fields are left out, as the parser leaves them."""
    return {name: value for name, value in fields.items() if value}


def _after(prefix: str, template: Template) -> Template:
    return Template((template.texts[0].removeprefix(prefix), *template.texts[1:]), template.holes)
