"""New rows that have no shard key go to the shard of the row that their foreign key refers to."""

from collections.abc import Collection, Sequence

from asyncexec.catalog.ancestry import Reference, anchors
from asyncexec.errors import ConfigurationError, Option, Phrase, UnsupportedError
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.plan import numbered
from asyncexec.planner.logical.sources import SHARD, TableSource
from asyncexec.planner.logical.write_subplans import Following, Located
from asyncexec.planner.logical.writes import Insert, changes_of, is_default, write_of
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.planner.writes.keys_at_risk import hidden_indexes
from asyncexec.planner.writes.new_rows import NewRows
from asyncexec.planner.writes.routing import is_filled_by_a_trigger
from asyncexec.values import types
from asyncexec.values.types import Column


async def following(context: Context, insert: Insert) -> Following | None:
    """None if its rows are routed in another way, or in none."""
    source, names, catalog = insert.target, insert.given, context.catalog
    if not (found := _followed(context, source, names)):
        return None
    partial = {column.name for column in insert.columns if column.path}
    given = [each for each in found if {*names} - partial >= {*each.key.columns}]
    # Whatever a row's other keys come to, they must agree with one that is never NULL.
    if not any(all(map(source.is_never_null, each.key.columns)) for each in given):
        _refuse_computed_keys(source, [each for each in found if each not in given], names)
    if not given and are_kept_apart(catalog):
        return None
    return await along(context, source, names, given)


async def along(
    context: Context, source: TableSource, names: Sequence[str], references: Sequence[Reference]
) -> Following:
    source.relies_on_keys_of.append(source.table)
    hidden = [await hidden_indexes(context, each) for each in references]
    return Following(source, (*names,), (*references,), (*hidden,))


def defaulted_foreign_key(context: Context, insert: Insert) -> str | None:
    """A column that every row leaves to its default, and that must be known to find its parent."""
    source, names, rows = insert.target, insert.given, insert.value_rows or ()
    marked = {
        name
        for name, column in zip(names, zip(*rows, strict=False), strict=False)
        if all(map(is_default, column))
    }
    missing = {
        each.key: [name for name in each.key.columns if name not in names or name in marked]
        for each in _followed(context, source, names)
    }
    if any(not own and all(map(source.is_never_null, key.columns)) for key, own in missing.items()):
        return None
    defaults = next(iter(source.table.holders)).inserts.defaults if missing else {}
    return next((own[0] for own in missing.values() if len(own) == 1 and own[0] in defaults), None)


def located(rows: NewRows, plan: Following) -> NewRows:
    """With a column for `_shard`, after those that the INSERT gives."""
    defaulted = {plan.names[n] for n in (*rows.default, *rows.partly_default)}
    known = [each for each in plan.references if defaulted.isdisjoint(each.key.columns)]
    if not any(all(map(plan.target.is_never_null, each.key.columns)) for each in known):
        _refuse_computed_keys(plan.target, plan.references, {*plan.names} - defaulted)
    columns = [*rows.subplan.columns]
    columns.insert(len(plan.names), Column(SHARD, types.TEXT))
    return rows._replace(subplan=Located(input=rows.subplan, by=plan, columns=numbered(columns)))


def shards_of_parents(plan: Following, source: Block | None) -> Sequence[str]:
    """Those on which an INSERT can run as it is, since each row is read beside its parent."""
    if source is None:  # one row of defaults, which has no parent
        return [*plan.target.table.holders.values()][:1]
    rows, target = source.distribution, plan.target
    beside = any(
        link.family == family and link.columns == tuple(map(plan.names.index, names))
        for link in rows.links
        for family, names in target.links
        if {*names} <= {*plan.names}
    )
    return rows.shards if beside and {*rows.shards} <= {*target.table.holders.values()} else ()


def changed_references(context: Context, block: Block) -> list[Reference]:
    """Those by which an UPDATE may give a row a parent on another shard."""
    arrivals = write_of(block).arrivals
    if arrivals is None or arrivals.table.placement or are_kept_apart(context.catalog):
        return []
    found = _followed(context, arrivals)
    return [each for each in found if any(changes_of(block, name) for name in each.key.columns)]


def _followed(context: Context, source: TableSource, given: Sequence[str] = ()) -> list[Reference]:
    catalog, table = context.catalog, source.table
    if len(table.holders) < 2 or SHARD in (*given, *source.names):
        return []
    if catalog.locator(table):
        return _by_other_keys(context, source, {*given})
    if table.placement and not table.placed_by:
        return []
    found = anchors(catalog, table)
    return found and _chosen(context, source, found)


def _by_other_keys(context: Context, source: TableSource, given: set[str]) -> list[Reference]:
    """For rows whose shard key a trigger fills in. They can lie only by their parents anyway."""
    if source.table.key in given or not is_filled_by_a_trigger(source.table):
        return []
    return [
        each
        for each in anchors(context.catalog, source.table)
        if given >= {*each.key.columns} and all(map(source.is_never_null, each.key.columns))
    ]


def _chosen(context: Context, source: TableSource, found: list[Reference]) -> list[Reference]:
    """All of them, unless a placement's `follows` names one by its table or a column."""
    table = source.table
    spellings = [table.name, *(f"{r.schema}.{r.name}" for r in table.holders)]
    for placement in context.options.placements:
        for wanted in filter(None, map(placement.follows.get, spellings)):
            if chosen := [r for r in found if wanted in (r.key.parent, *r.key.columns)]:
                return chosen
            raise ConfigurationError(
                f'a placement says that "{table.name}" follows "{wanted}", which is neither a '
                "placed table that it has a foreign key to, nor a column of such a key"
            )
    return found


def _refuse_computed_keys(
    source: TableSource, references: Sequence[Reference], given: Collection[str]
) -> None:
    """A column that is left out and has no default is NULL, which needs no parent."""
    table = source.table
    for key in (each.key for each in references):
        missing = [name for name in key.columns if name not in given]
        computed = [
            name
            for name in missing
            if table.columns[name].generated
            or any(name in relation.inserts.defaults for relation in table.holders)
        ]
        if missing and computed == missing:
            raise UnsupportedError(
                f'the rows for "{table.name}" cannot be routed: they follow "{key.parent}" by '
                f'"{missing[0]}", which only a shard would compute',
                sqlstate="0A000",
                hint=Phrase("Give that column or _shard, or name a shard with ", Option.ONLY, "."),
            )
