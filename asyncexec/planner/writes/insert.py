"""An INSERT goes as it is if its rows are known to stay where it runs; else they are routed."""

from collections.abc import Mapping, Sequence

from asyncexec.catalog.keys import NotAKey, read_key
from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.kernels.conversion import Target
from asyncexec.nodes.arguments import Arg
from asyncexec.nodes.base import Node
from asyncexec.nodes.writes.distribute import Destination, Distribute
from asyncexec.nodes.writes.routed import Given, Routed
from asyncexec.nodes.writes.router import Router
from asyncexec.planner import drift
from asyncexec.planner.bound import (
    SHARD,
    Block,
    Source,
    TableSource,
    has_note,
    outputs,
    tables_in,
    written_table,
)
from asyncexec.planner.context import Context, numbered
from asyncexec.planner.joins.origins import compare_alike
from asyncexec.planner.pieces import (
    Plan,
    column_of,
    new_query,
    piece_item,
    subquery_item,
    without_unused_ctes,
)
from asyncexec.planner.places import Key
from asyncexec.planner.rules.prune_shards import key_value
from asyncexec.planner.type_names import can_be_sent
from asyncexec.planner.writer import Piece
from asyncexec.planner.writes.change import on_each, with_all_it_reads
from asyncexec.planner.writes.probe import routes_as_written, value_rows
from asyncexec.planner.writes.replicated import to_every_copy
from asyncexec.planner.writes.scans import statements_of
from asyncexec.planner.writes.statement import (
    NULL,
    cast,
    column_types,
    given_names,
    with_typed_literals,
    without_shard_column,
    write_template,
)
from asyncexec.sql.parse import expression
from asyncexec.sql.tree import Tree, integer, strings, target, walk, without
from asyncexec.values import types
from asyncexec.values.types import INTEGERS, MOMENTS, NUMERICS, STRINGS, Kind, PgType

_READ_FROM_TEXT = (*INTEGERS, *NUMERICS, *MOMENTS, *STRINGS, Kind.UUID, Kind.ENUM)
MAX_FORMS = 32  # of the rows of one VALUES list, by which of their columns are DEFAULT


async def plan_insert(context: Context, probe: Tree, plan: Plan) -> Node:
    probe = without(probe, "whereClause")  # which was only there to prune by
    written, *others = probe["fromClause"]
    if written["Hole"]["_value"].table.files is not None:  # which are neither read nor written
        probe["fromClause"] = [{"Hole": written["Hole"] | {"_part": "shards"}}, *others]
    table, names = written_table(probe), given_names(probe)
    router = router_of(context, table, names)
    if router and router.key and probe["_write"].override == "OVERRIDING_USER_VALUE":
        if table.table.columns[router.key.name].default_varies:
            raise _no_key(table)
    holders = list(table.table.holders.values())
    source = _with_its_ctes(probe) if "source" in probe else None
    # Only the rows may keep it from going as it is.
    if (
        all(kind != "SelectStmt" for kind, _ in walk(without(probe, "source", "withClause")))
        or not source
    ):
        whole = without_shard_column(probe)[0]
        if source is None:
            whole = await with_all_it_reads(context, whole, plan)
        if router is None:
            if source is None or _runs_on(context, source, holders):
                return await to_every_copy(context, whole, context.columns)
        elif len(holders) == 1 and (source is None or _runs_on(context, source, holders)):
            if (checked := _checked_values(context, probe, router)) is not None:
                node = await on_each(context, whole, holders)
                return Routed(node, router, holders[0], *checked) if any(checked) else node
        elif source and (shards := await _shards_by_key(context, probe, source, router)):
            return await on_each(context, whole, shards)
    assert source is not None
    if context.options.isolated and router and len(holders) > 1:
        _refuse_tenants_functions(context, source)
    piece, forms = await _rows(context, probe, source, plan)
    rest = await with_all_it_reads(context, without_unused_ctes(without(probe, "source")), plan)
    return await distribute(context, rest, names[: len(piece.columns)], piece, router, forms)


def router_of(context: Context, source: TableSource, names: Sequence[str]) -> Router | None:
    """None for a replicated table."""
    table, catalog = source.table, context.catalog
    if table.replicated:
        return None
    holders = {shard: table.holders[relation] for shard, relation in table.relations.items()}
    locator = catalog.locator(table) if len(catalog.all_shards) > 1 else None
    if locator is None or table.key is None:
        if len(table.holders) > 1 and (SHARD not in names or SHARD in source.names):
            raise PlanError(
                f'the rows for "{table.name}" cannot be routed: it is on several shards, '
                "and has no placement with a method",
                sqlstate="0A000",
                hint=f"Give a value for _shard, or name one: with only() or as shard.{table.name}.",
            )
        return Router(table.name, holders, list(catalog.all_shards))
    if table.key not in names:
        raise _no_key(source)
    attribute = table.columns[table.key]
    modifier = attribute.declared_type[1] if attribute.type.precision is None else -1
    key = Target(table.key, attribute.type, modifier, in_utc=catalog.shards.conventions.in_utc)
    return Router(table.name, holders, list(catalog.all_shards), key, locator)


async def distribute(
    context: Context,
    probe: Tree,
    names: Sequence[str],
    piece: Piece,
    router: Router | None,
    forms: Sequence[frozenset[int]] = (frozenset(),),
    as_text: bool = False,
) -> Node:
    """`piece` has a column for each of `names`, and with several `forms`, each row's number."""
    table, write = written_table(probe), probe["_write"]
    drift.check_converted(table.table, names, binary=False)
    number, chunk = context.sharing.stand_in(piece)
    item, values = piece_item(chunk, context.new_alias("new"), sent=True)
    if as_text:
        values = list(map(cast, values, column_types(table, names)))
    shard_column = names.index(SHARD) if SHARD in names and SHARD not in table.names else None
    columns = write.columns or [{"ResTarget": {"name": name}} for name in names]
    statements: dict[Destination, Node] = {}
    for form, defaults in enumerate(forms):
        given = [n for n in range(len(names)) if n not in defaults and n != shard_column]
        rows = {"SelectStmt": new_query([values[n] for n in given], [item])}
        own = write._replace(
            kind="InsertStmt",
            columns=[columns[n] for n in given],
            converted=[names[n] for n in given],
        )
        insert = probe | {"source": rows, "_write": own}
        if router is None:
            statements[None, form] = await to_every_copy(context, insert, context.columns)
            continue
        holders = list(table.table.holders.values())
        found = await statements_of(
            context, write_template(insert), holders, context.columns, "writes"
        )
        statements |= {(scan.shard, form): found.supplied(scan) for scan in found.scans}
    key_column = names.index(router.key.name) if router and router.key else None
    defaults_column = len(names) if len(forms) > 1 else None
    returning = numbered(context.columns)
    return Distribute(
        piece.node, number, statements, returning, router, key_column, shard_column, defaults_column
    )


def _refuse_tenants_functions(context: Context, source: Tree) -> None:
    """Rows that come from no tenant's table are computed in any one, whichever they are for."""
    if any(table.sharded for table in tables_in(source)):
        return
    called = (strings(fields["funcname"]) for kind, fields in walk(source) if kind == "FuncCall")
    for name, *qualified in called:
        if not qualified and name in context.bound.opaque_functions:
            raise UnsupportedError(
                f"the function {name}() would run in one tenant for the rows of them all",
                sqlstate="0A000",
                hint="Insert each tenant's rows by themselves. If it gives the same in every "
                f'tenant, list "{name}" in trusted_functions.',
            )


def _no_key(source: TableSource) -> PlanError:
    return PlanError(
        f'the rows for "{source.table.name}" cannot be routed: they give no value for its shard '
        f'key "{source.table.key}", and a default would be computed too late',
        sqlstate="0A000",
        hint="Give the key, as a value or an expression.",
    )


def _with_its_ctes(probe: Tree) -> Tree:
    source: Tree = probe["source"]["SelectStmt"]
    if "withClause" not in probe:
        return source
    outer, own = probe["withClause"], source.get("withClause", {})
    names = [cte["CommonTableExpr"]["ctename"] for cte in (*outer["ctes"], *own.get("ctes", ()))]
    if len({*names}) < len(names) and source["_block"].names is not None:
        source, own = _selected_from(source, {}), {}
    clause = outer | own | {"ctes": outer["ctes"] + own.get("ctes", [])}
    return without_unused_ctes(source | {"withClause": clause})


def _selected_from(query: Tree, casts: Mapping[int, PgType]) -> Tree:
    """The same rows, from a subquery."""
    inner = Source("given", Block(0), [f"c{n}" for n in range(len(query["_block"].names))])
    values = [column_of((inner, name)) for name in inner.names]
    values = [cast(value, casts[n]) if n in casts else value for n, value in enumerate(values)]
    return new_query(values, [subquery_item(query, inner)])


async def _with_server_casts(
    context: Context, query: Tree, wanted: Sequence[PgType], key: int | None
) -> Tree:
    """For a key that depends on the time zone, and an anonymous record, which cannot be sent."""
    if query["_block"].names is None:
        return query
    given = [column.type for column in await context.describe(query)]
    casts = {
        n: ours
        for n, (theirs, ours) in enumerate(zip(given, wanted, strict=False))
        if not can_be_sent(theirs)
        or (n == key and ours.kind in MOMENTS and theirs.kind is not ours.kind)
    }
    return _selected_from(query, casts) if casts else query


def _runs_on(context: Context, source: Tree, holders: Sequence[str]) -> bool:
    """Whether each of them would give all the same rows, but for volatile functions."""
    place = context.places.of_query(source)
    if place is None or place.spread or not {*holders} <= {*place.shards}:
        return False
    return len(holders) == 1 or place.repeatable or has_note(source, "_volatile")


def _checked_values(
    context: Context, probe: Tree, router: Router
) -> tuple[list[Given], list[Given]] | None:
    """Each row's key and `_shard`, where they matter. None unless they are known before it runs."""
    table, names, rows = written_table(probe), given_names(probe), value_rows(probe)
    args = [Arg(number, pg_type) for number, pg_type in enumerate(context.parameters, 1)]
    found: list[list[Given]] = [[], []]
    for values, name in zip(found, (router.key and router.key.name, SHARD), strict=True):
        if not name or name not in names or (name == SHARD and name in table.names):
            continue
        if rows is None or not routes_as_written(table, name):
            return None
        pg_type = router.key.type if router.key and name != SHARD else None
        if pg_type and pg_type.kind not in _READ_FROM_TEXT:
            return None
        for row in rows:
            getter = key_value(row[names.index(name)], pg_type)
            if getter is None:
                return None
            value = getter(args)
            if value is not None and not isinstance(value, Arg):
                try:
                    read_key(value, pg_type or types.TEXT)
                except NotAKey:
                    return None
            values.append(value if value is None or isinstance(value, Arg) else str(value))
    return found[0], found[1]


async def _shards_by_key(context: Context, probe: Tree, source: Tree, router: Router) -> list[str]:
    """Those on which it can run as it is, because each row comes from where its key belongs."""
    table, names = written_table(probe), given_names(probe)
    place = context.places.of_query(source)
    if router.key is None or SHARD in names or place is None or context.options.isolated:
        return []
    position = names.index(router.key.name)
    if Key(table.table.placement, position, True) not in place.keys:
        return []
    given = (await context.describe(source))[position].type
    exact = routes_as_written(table, router.key.name) and router.key.modifier < 0
    fits = exact and compare_alike(given, router.key.type)
    return [*place.shards] if fits and {*place.shards} <= {*router.holders.values()} else []


def _with_interval_fields(
    row: Sequence[Tree], table: TableSource, names: Sequence[str]
) -> list[Tree]:
    """A bare literal is read by its column's fields: in `interval hour`, '5' is five hours."""

    def read(value: Tree, name: str) -> Tree:
        column = table.table.columns.get(name)
        if column and column.type.kind is Kind.INTERVAL and "sval" in value.get("A_Const", ()):
            modifier = integer(column.declared_type[1])
            return expression("pg_catalog.interval_in($1, 0, $2)", value, modifier)
        return value

    return list(map(read, row, names))


async def _rows(
    context: Context, probe: Tree, source: Tree, plan: Plan
) -> tuple[Piece, list[frozenset[int]]]:
    """With the forms that they have: the positions of the values that are DEFAULT."""
    table, names, rows = written_table(probe), given_names(probe), value_rows(probe)
    # The column rounds them, to the scale that it has by then.
    wanted = [
        types.NUMERIC if pg_type.kind is Kind.DECIMAL and name != table.table.key else pg_type
        for name, pg_type in zip(names, column_types(table, names), strict=True)
    ]
    if any("indirection" in node["ResTarget"] for node in probe["_write"].columns):
        raise UnsupportedError("an INSERT into a part of a column must name one shard")
    if rows is None:
        key = names.index(table.table.key) if table.table.key in names else None
        if "targetList" in source and len(source["_block"].names or ()) == len(names):
            values = _with_interval_fields(outputs(source), table, names)
            source = source | {"targetList": list(map(target, values, source["_block"].names))}
        typed = await _with_server_casts(context, with_typed_literals(source, wanted), wanted, key)
        return await plan(typed), [frozenset()]
    defaults = [frozenset(n for n, v in enumerate(row) if "SetToDefault" in v) for row in rows]
    forms = list(dict.fromkeys(defaults))
    if any(names[n] == table.table.key for form in forms for n in form):
        raise _no_key(table)
    if len(forms) > MAX_FORMS:
        raise UnsupportedError(
            f"one INSERT's rows can have DEFAULT in at most {MAX_FORMS} different sets of columns",
            sqlstate="54000",
        )
    lists = []
    for row, form in zip(rows, defaults, strict=True):
        values = _with_interval_fields(row, table, names)
        items = [
            cast(NULL if n in form else v, t)
            for n, (v, t) in enumerate(zip(values, wanted, strict=True))
        ]
        lists.append({"List": {"items": items + [integer(forms.index(form))] * (len(forms) > 1)}})
    if len(rows) == 1 and has_note(rows, "_set"):  # which only an INSERT's VALUES may call
        query = new_query(lists[0]["List"]["items"], [])
        return await plan(without(source, "valuesLists") | query), forms
    block = Block(0, names=[f"column{n + 1}" for n in range(len(lists[0]["List"]["items"]))])
    return await plan(source | {"valuesLists": lists, "_block": block}), forms
