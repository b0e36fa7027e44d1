"""How the new rows of a table are told which shard they belong on."""

from collections.abc import Sequence

from asyncexec.catalog.catalog import Table
from asyncexec.catalog.effects import read_hooks
from asyncexec.config.placement.keys import NotAKey
from asyncexec.config.placement.placements import Locator
from asyncexec.errors import Error, Option, Phrase, PlanError
from asyncexec.kernels.conversion import Target
from asyncexec.kernels.routing import Router, violates_not_null
from asyncexec.nodes.arguments import Arg
from asyncexec.nodes.writes.routed import Given
from asyncexec.planner.context import Context
from asyncexec.planner.logical.sources import SHARD, TableSource
from asyncexec.planner.logical.writes import Insert
from asyncexec.planner.pruning import key_value
from asyncexec.runtime.time_slices import paced
from asyncexec.values.types import INTEGERS, MOMENTS, NUMERICS, STRINGS, Kind, PgType

_READ_FROM_TEXT = (*INTEGERS, *NUMERICS, *MOMENTS, *STRINGS, Kind.UUID, Kind.ENUM)


def router_of(context: Context, source: TableSource, names: Sequence[str]) -> Router | None:
    """None for a replicated table."""
    table, catalog = source.table, context.catalog
    if table.replicated:
        return None
    holders = {shard: table.holders[relation] for shard, relation in table.relations.items()}
    locator = locator_of(context, table)
    if locator is None or table.key is None:
        if len(table.holders) > 1 and (SHARD not in names or SHARD in source.names):
            raise PlanError(
                f'the rows for "{table.name}" cannot be routed: it is on several shards, '
                "and has no placement with a method",
                sqlstate="0A000",
                hint=Phrase(
                    "Give a value for _shard, or name one: with ",
                    Option.ONLY,
                    f" or as shard.{table.name}.",
                ),
            )
        return Router(table.name, holders, list(catalog.all_shards))
    if table.key not in names:
        if SHARD in names and is_filled_by_a_trigger(table):
            return Router(table.name, holders, list(catalog.all_shards))
        raise no_key(table)
    context.read_if_up(locator.awaited)
    attribute, in_utc = table.columns[table.key], catalog.common_settings.in_utc
    key = Target(table.key, attribute.type, attribute.modifier, in_utc=in_utc)
    return Router(table.name, holders, list(catalog.all_shards), key, locator, _not_null_in(table))


def locator_of(context: Context, table: Table) -> Locator | None:
    """None unless its new rows are routed by their keys."""
    return context.catalog.locator(table) if len(context.catalog.all_shards) > 1 else None


def is_filled_by_a_trigger(table: Table) -> bool:
    """Whether a row that leaves out its key gets one on its shard, or else is refused there."""
    attribute = table.columns[key := table.key or ""]
    codes = (read_hooks(relation.hooks).code for relation in table.holders)
    has_default = any(key in relation.inserts.defaults for relation in table.holders)
    is_needed = attribute.not_null and not (attribute.generated or has_default)
    return is_needed and all(code.replaces_row or key in code.computed for code in codes)


def _not_null_in(table: Table) -> str | None:
    is_refused = table.columns[table.key or ""].not_null and not is_filled_by_a_trigger(table)
    return next(iter(table.holders)).schema if is_refused else None


def no_key(table: Table) -> Error:
    refusal = f'the rows for "{table.name}" cannot be routed'
    if table.columns[table.key or ""].generated:
        return PlanError(
            f'{refusal}: its shard key "{table.key}" is generated, so only a shard can compute it',
            sqlstate="0A000",
            hint="Make the key an ordinary column, with a CHECK that it equals the expression.",
        )
    if is_filled_by_a_trigger(table):
        return PlanError(
            f'{refusal}: they leave its shard key "{table.key}" to a trigger',
            sqlstate="0A000",
            hint="Give the key, or a NOT NULL foreign key to a row that has it. Or let the "
            "column's default compute it.",
        )
    cause = f'give no value for its shard key "{table.key}", which has no default'
    if schema := _not_null_in(table):
        hint = f"The rows {cause}."
        return violates_not_null(PlanError, schema, table.name, table.key or "", hint=hint)
    return PlanError(
        f"{refusal}: they {cause}",
        sqlstate="0A000",
        hint="Give the key, as a value or an expression.",
    )


def checked_values(
    context: Context, insert: Insert, router: Router
) -> tuple[list[Given], list[Given]] | None:
    """Each row's key and `_shard`, where they matter. None unless they are known before it runs."""
    names, rows = insert.given, insert.value_rows
    args = [Arg(number, pg_type) for number, pg_type in enumerate(context.parameters, 1)]
    found: list[list[Given]] = [[], []]
    for values, name in zip(found, (router.key and router.key.name, SHARD), strict=True):
        if not name or name not in names or (name == SHARD and name in insert.target.names):
            continue
        if rows is None:
            return None
        pg_type = router.key.type if router.key and name != SHARD else None
        if pg_type and pg_type.kind not in _READ_FROM_TEXT:
            return None
        for row in paced(rows):
            getter = key_value(row[names.index(name)], pg_type)
            if getter is None:
                return None
            value = getter(args)
            if pg_type and value is not None and not _can_be_read(router, value):
                return None
            values.append(value if value is None or isinstance(value, Arg) else str(value))
    return found[0], found[1]


def _can_be_read(router: Router, value: object) -> bool:
    """As the server will read it. A parameter may have its type from another use."""
    assert router.locator is not None and router.key is not None
    if isinstance(value, Arg):
        return _family(value.type) == _family(router.key.type)
    try:
        router.locator.stored(value, router.key.modifier)
    except NotAKey:
        return False
    return True


def _family(pg_type: PgType) -> object:
    return next((kinds for kinds in (INTEGERS, NUMERICS) if pg_type.kind in kinds), pg_type.kind)
