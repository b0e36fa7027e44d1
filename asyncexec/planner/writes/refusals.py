"""The writes that are refused before anything is written."""

from collections.abc import Sequence

from asyncexec.errors import Option, Phrase, PlanError, UnsupportedError
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.expressions import terms_in
from asyncexec.planner.logical.operators import Project
from asyncexec.planner.logical.sources import SHARD
from asyncexec.planner.logical.writes import Insert, Modify, write_of, writes_in
from asyncexec.planner.pruning import Kept


def check_table(context: Context, write: Modify) -> None:
    source, everything = write.target, context.catalog.all_shards
    table, changes = source.table, not isinstance(write, Insert)
    if table.files is not None and (changes or not table.relations):
        raise UnsupportedError(
            f'"{table.name}" {"has rows in" if table.relations else "is made of"} files, '
            "which cannot be written",
            sqlstate="0A000",
            hint=Phrase(
                "For the shards' rows alone, use ",
                Option.EACH,
                f" or name one, as in shard.{table.name}.",
            )
            if table.relations
            else None,
        )
    is_a_view = any(relation.view_query for relation in table.holders)
    # Beside another write, a view's rows have no versions by which the two could be told apart.
    if is_a_view and len(table.holders) > 1 and (context.bound.writes[1:] or not table.is_a_part):
        raise UnsupportedError(
            f'the view "{table.name}" spans shards, so it cannot be written',
            sqlstate="0A000",
            detail="A view can be if each of its rows is made of one shard's own rows, but not by "
            "MERGE, ON CONFLICT, copy or a statement with several writes.",
            hint="Write its table, or name one shard.",
        )
    if table.replicated:
        reached = {(everything[s].pool, r.schema) for s, r in table.relations.items()}
        for name in everything.keys() - table.relations.keys() - table.missing.keys():
            shard = everything[name]
            if not {(shard.pool, s) for s in context.catalog.search_path(shard)} & reached:
                raise UnsupportedError(
                    f'"{table.name}" is replicated, so a write to it must reach every database, '
                    f'and this one leaves out "{name}"',
                    sqlstate="0A000",
                    hint=Phrase(
                        "Write it without ",
                        Option.ONLY,
                        " or a shard's name. ",
                        Option.EACH,
                        " can repair one copy.",
                    ),
                )
    if SHARD not in source.names and any(each.name == SHARD for each in write.changes):
        raise UnsupportedError(
            f'"{SHARD}" tells which shard holds a row of "{table.name}", so it cannot be updated',
            sqlstate="0A000",
            hint="Update its shard key, or delete the row and insert it again in one transaction.",
        )


def check_tenants_are_named(context: Context, kept: Sequence[Kept]) -> None:
    """For a statement without `only`. `kept` are the shards that conditions leave each table."""
    for block in writes_in(context.bound.block):
        if kept[context.bound.tables.index(write_of(block).target)] is None:
            _check_has_no_tenants(context, block)


def _check_has_no_tenants(context: Context, block: Block) -> None:
    source, shards = write_of(block).target, context.catalog.shards
    table = source.table
    if block.has(Insert) or table.named_shard:
        return
    is_shared = len(table.holders) == 1 and len(table.relations) + len(table.missing) > 1
    if (shards.are_tenants or context.options.isolated) and not (table.replicated or is_shared):
        mentioned = any(name == SHARD for _, name in terms_in(block.conditions))
        raise PlanError(
            f'this statement would change "{table.name}" in every tenant, since it names no shard',
            sqlstate="0A000",
            hint=Phrase(
                "Say which are meant, with ",
                Option.ONLY,
                " or a condition on _shard",
                " that compares it with names" * mentioned,
                ". For all of them, use ",
                Option.EACH,
                ".",
            ),
        )


def check_ctids(before: Block, after: Block) -> None:
    """Each shard numbers its own rows. `after` is the write once what it reads first is gone."""
    source = write_of(before).target
    if (source, "ctid") not in terms_in(before.without(Project)):
        return
    others = {s for s in before.tables if s is not source and "ctid" in s.used}
    paired = source.sharded and all(SHARD in s.used for s in (source, *others))
    stay_on_their_shard = others <= {*after.tables}
    if not (paired or (stay_on_their_shard and (others or len(source.table.holders) == 1))):
        raise UnsupportedError(
            f'the same ctid names a different row of "{source.table.name}" on each shard',
            sqlstate="0A000",
            hint=Phrase(
                "Compare (_shard, ctid) as a pair, or the primary key; or use ", Option.EACH, "."
            ),
        )
