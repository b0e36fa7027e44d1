"""Has a write tell the keys that it stores, so that they can be looked up on the other shards."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from asyncexec.catalog.catalog import Table
from asyncexec.errors import UnsupportedError
from asyncexec.execution.unique.keys import Keys
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import select, table_columns
from asyncexec.planner.logical.expressions import NULL, DefaultOf
from asyncexec.planner.logical.operators import Project
from asyncexec.planner.logical.plan import Plan, Subplan, numbered
from asyncexec.planner.logical.tree import Expr, contains, transform
from asyncexec.planner.logical.type_names import cast
from asyncexec.planner.logical.unique_subplans import (
    Foresight,
    KeptUnique,
    Screening,
    exported_types,
)
from asyncexec.planner.logical.write_subplans import CheckedInsert, Dispatch
from asyncexec.planner.logical.writes import Insert, OnConflict, insert_of, write_of
from asyncexec.planner.spanning_keys import given_columns
from asyncexec.planner.sqlgen.defaults import default_value, is_fixed
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.planner.writes.keys_at_risk import AtRisk, keys_at_risk
from asyncexec.values.types import INTEGERS, STRINGS, Column, PgType


async def kept_unique(context: Context, write: Subplan) -> Subplan:
    """For a write that goes to its shards as it is."""
    if not isinstance(write, Dispatch | CheckedInsert):
        return write
    statement = write if isinstance(write, Dispatch) else write.insert
    block = statement.block
    if (risk := await keys_at_risk(context, block, given_columns(write_of(block)))) is None:
        return write
    if risk.arbiters is not None:
        raise UnsupportedError(
            f'ON CONFLICT cannot look on other shards for "{risk.arbiters.keys[0].first.name}", '
            "because this statement's rows are not known before they are stored",
            sqlstate="0A000",
            hint="Give the key's columns their values, in an INSERT of its own.",
        )
    statement = returning_keys(statement, risk.keys)
    write = statement if isinstance(write, Dispatch) else replace(write, insert=statement)
    return KeptUnique(input=write, keys=risk.keys, columns=write.columns)


async def must_see_rows(context: Context, block: Block) -> bool:
    """Whether the executor must have the rows of an INSERT before any shard stores them."""
    insert = insert_of(block)
    risk = await keys_at_risk(context, block, given_columns(insert)) if insert.source else None
    return risk is not None and (risk.arbiters is not None or not risk.is_readable)


def returning_keys(statement: Dispatch, keys: Keys) -> Dispatch:
    block, own = statement.block, statement.block.find(Project) or Project(())
    hidden = _exported(block, table_columns(write_of(block).scan, keys.columns), keys)
    project = Project((*own.values, *hidden), own.labels)
    return replace(statement, block=replace(block.with_(project), names=None), keys=keys)


class Offer(NamedTuple):
    """The new rows of an INSERT, as a shard is sent them."""

    rows: Plan
    values: Mapping[str, Expr]  # of the columns that it gives
    plain: Mapping[str, tuple[int, PgType | None]]  # those that a row holds, with their types there
    in_parts: frozenset[str] = frozenset()  # those of which it gives only fields or elements


def plain_foresight(table: Table, risk: AtRisk, keys: Keys, offer: Offer) -> Foresight | None:
    """If the rows hold the columns as they will be stored. A type of None is the column's text."""
    positions: list[int | None] = []
    for name in keys.columns:
        position, given = offer.plain.get(name, (None, None))
        if name in risk.computed or (given and not _stores_alike(given, table.columns[name].type)):
            return None
        if position is None and (name in offer.values or _defaults(table, name) != {None}):
            return None
        positions.append(position)
    return Foresight(keys, positions)


def screening(
    context: Context,
    block: Block,
    risk: AtRisk,
    offer: Offer,
    inserting: Callable[[OnConflict], Insert],
) -> Screening:
    """`inserting` gives the INSERT of the offered rows, with another ON CONFLICT."""
    insert = insert_of(block)
    table, conflict = insert.target.table, insert.conflict

    def foresight(keys: Keys) -> Foresight | None:
        ignores = insert.override == "OVERRIDING_USER_VALUE"
        if ignores or not offer.in_parts.isdisjoint(keys.columns):
            return None
        plain = plain_foresight(table, risk, keys, offer)
        return plain or _computed_foresight(context, block, risk, keys, offer)

    # RETURNING needs the privilege to read, and holds new rows to the policies for reading.
    changes_keys = any(each.name in key.inputs for each in insert.changes for key in risk.keys.keys)
    unreturned = None if risk.is_readable or changes_keys else foresight(risk.keys)
    if risk.arbiters is None or conflict is None:
        return Screening(None, unreturned)
    if (arbiters := foresight(risk.arbiters)) is None:
        bare = block.without(Project).with_(
            inserting(OnConflict("ONCONFLICT_NOTHING", conflict.infer))
        )
        statement = dispatch(context, bare, table.holders.values(), (), "peeks")
        hidden = returning_keys(statement, risk.arbiters).block
        trial = replace(statement, block=hidden, columns=_columns(table, risk.arbiters))
        arbiters = Foresight(risk.arbiters, trial=trial)
    moves = any(each.name == table.key and each.takes_the_new_value for each in insert.changes)
    return Screening(arbiters, unreturned, bool(insert.changes), risk.assigned, moves)


def _computed_foresight(
    context: Context, block: Block, risk: AtRisk, keys: Keys, offer: Offer
) -> Foresight | None:
    """One shard can tell, if only casts and constant defaults stand between."""
    table, spelt = insert_of(block).target.table, dict[str, Expr]()
    for name in keys.columns:
        if name in risk.computed:
            return None
        if name not in offer.values or contains(offer.values[name], DefaultOf):
            default, *others = _defaults(table, name)
            if others or (default is not None and not is_fixed(default)):
                return None
            spelt[name] = NULL if default is None else default_value(default)

    def spell(node: Expr) -> Expr | None:
        return spelt[node.column] if isinstance(node, DefaultOf) else None

    values = [
        cast(transform(offer.values.get(name, DefaultOf(name)), spell), table.columns[name].type)
        for name in keys.columns
    ]
    rows = select(_exported(block, values, keys), offer.rows)
    shard = next(iter(table.holders.values()))
    return Foresight(
        keys, computes=dispatch(context, rows, [shard], _columns(table, keys), "peeks")
    )


def _exported(block: Block, values: Sequence[Expr], keys: Keys) -> list[Expr]:
    return [*map(cast, values, exported_types(write_of(block).target.table, keys))]


def _columns(table: Table, keys: Keys) -> tuple[Column, ...]:
    return numbered(Column("", pg_type) for pg_type in exported_types(table, keys))


def _defaults(table: Table, name: str) -> set[str | None]:
    found = (relation.inserts.defaults.get(name) for relation in table.holders)
    return {default and default.sql for default in found}


def _stores_alike(given: PgType, stored: PgType) -> bool:
    """Whether the column makes the same of the value as of its text."""
    if given.kind in INTEGERS:
        return stored.kind in (*INTEGERS, *STRINGS)
    return given.name == stored.name or (
        given.name in ("text", "varchar") and stored.kind in STRINGS
    )
