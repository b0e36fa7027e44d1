"""Finds the sequences that a statement may draw from, and whether their values could repeat."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from asyncexec.catalog.catalog import Catalog
from asyncexec.catalog.database import Relation
from asyncexec.catalog.effects import ReachableCode, other_tenants, read_hooks
from asyncexec.catalog.sequences import survey
from asyncexec.catalog.sequences.family import Family
from asyncexec.catalog.sequences.lanes import looks_interleaved
from asyncexec.catalog.sequences.survey import Wanted
from asyncexec.errors import Error, ShardTimeout, ShardUnavailable, UnsupportedError
from asyncexec.execution.drawn import Reach
from asyncexec.nodes.base import Node, walk
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.planner.context import Context
from asyncexec.planner.logical import tree
from asyncexec.planner.logical.expressions import Call, fields_of, parsed
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.logical.writes import Insert, Merge, Modify, is_default
from asyncexec.postgres.metadata_query import MetadataQuery, answers, question
from asyncexec.postgres.pool.pool import Pool
from asyncexec.sql.code import Code, read_code
from asyncexec.sql.tree import strings
from asyncexec.topology.shard import Shard

_log = logging.getLogger("asyncexec.sequences")

# How long a statement waits for the sequences of a shard that it does not need otherwise.
_PATIENCE_SECONDS = 1.0
_MAX_WATCHED = 16
_DRAWING = ("nextval", "setval")
_LAST_NAME = re.compile(r'(?:"((?:[^"]|"")+)"|([^."\s]+))\s*$')

Connect = Callable[[Shard], AbstractAsyncContextManager[MetadataQuery]]

_found_apart: WeakKeyDictionary[Catalog, dict[Wanted | None, Draws]] = WeakKeyDictionary()


class Draws(NamedTuple):
    """The sequences that a statement may draw from. It must not run unless they `are_apart`."""

    families: Sequence[Family] = ()
    wanted: Wanted | None = Wanted()  # how they were found; None is all
    are_apart: bool = True
    sets_one: bool = False  # by `setval`, after which any family must be looked at again
    by_code: Wanted | None = Wanted()  # those that its triggers and functions may draw from
    reach: Reach | None = None  # for a session that remembers its draws

    def ids_drawn_by_code(self, shard: Shard) -> list[str]:
        """The sequences, as SQL names them there, from which such code may take a unique id."""
        return [
            member.sql
            for family in self.families
            if self.by_code and not (family.is_copied or family.fills_a_key)
            for member in family.members
            if member.shard.pool is shard.pool
            and (member.shard == shard or member.schema != member.shard.schema)
            if self.by_code.has(member) and any(column.is_indexed for column in member.columns)
        ]

    def conditions(self, shards: Sequence[Shard]) -> list[str]:
        """For the guard of a statement that runs for these shards of one database."""
        if not self.are_apart:
            return ["true"]
        return [
            member.has_left(lane)
            for family in self.families
            if not family.is_copied and (family.members[1:] or family.unseen)
            for member, lane in (family.lanes() or {}).items()
            if member.shard.pool is shards[0].pool
            and (member.shard in shards or member.schema != member.shard.schema)
        ]


def names_sequence(call: Call, sequence: str, table: str, column: str) -> bool:
    """Whether literals show its first argument to be that sequence, which fills that column."""
    argument = _uncast(next(iter(call.fields.get("args", ())), None))
    if (name := _text(argument)) is not None:
        return _bare(name) == _bare(sequence)
    given = [_text(_uncast(one)) for one in parsed(argument)[1].get("args", ())]
    return _named_by(call) == Wanted(tables=frozenset([table])) and given[1:] == [column]


def has_hand_made_lanes(catalog: Catalog, sequence: str) -> bool:
    """For one that `find_draws` has looked at."""
    found = (
        family for draws in _found_apart.get(catalog, {}).values() for family in draws.families
    )
    return any(
        member.name == _bare(sequence) and not looks_interleaved(member, len(family.members))
        for family in found
        for member in family.members
    )


async def find_draws(context: Context) -> Draws:
    bound, catalog = context.bound, context.catalog
    if not (bound.may_write or bound.writes):
        return Draws()
    calls, writes = [*tree.find(bound.block, Call)], [*tree.find(bound.block, Modify)]
    named = [_named_by(call) for call in calls if call.name == "nextval"]
    code = Code(called={call.name for call in calls if call.opaque and call.volatile})
    for write in writes:
        named += _in_defaults(write)
        code.add(_set_off_by(context, write))
    reach = _reach(calls, writes, code)
    if not may_overlap(catalog):
        return Draws(reach=reach)

    def connect(shard: Shard) -> AbstractAsyncContextManager[MetadataQuery]:
        return context.metadata_query(shard, ("jit", "off"))

    by_code = await reached_by(code, catalog, [*context.shards.values()], connect)
    wanted, known = _together([*named, by_code]), _found_apart.setdefault(catalog, {})
    draws = known.get(wanted) or await look_at(wanted, catalog, context.shards.values(), connect)
    if draws.are_apart:  # from now on a guard tells if that changes
        known[wanted] = draws
    sets_one = any(call.name == "setval" for call in calls)
    return draws._replace(sets_one=sets_one, by_code=by_code, reach=reach)


def may_overlap(catalog: Catalog) -> bool:
    options = catalog.options
    several = len(catalog.all_shards) > 1 or bool(catalog.shards.blind_searches)
    placed = bool(options.placements)
    return (
        options.writable
        and several
        and not survey.has_own_keys(catalog.shards, options, placed=placed)
    )


async def reached_by(
    code: Code, catalog: Catalog, shards: Sequence[Shard], connect: Connect
) -> Wanted | None:
    """The sequences that some SQL may draw from, with the functions and triggers that it runs."""

    async def ask(sql: str, *lists: Iterable[str]) -> list[Any]:
        async with connect(shards[0]) as asking:
            await asking.ask(step := question(sql, *lists))
        return answers(step)

    if shards and (code.written or code.called):
        strangers = other_tenants(catalog.all_shards.values(), shards[:1])
        reach = await ReachableCode.of(code, ask, strangers)
        code = Code.of([reach.code, Code(inserted=reach.with_ancestors(reach.code.inserted))])
    if None in code.sequences or code.dynamic:
        return None
    return Wanted(frozenset(map(_bare, filter(None, code.sequences))), frozenset(code.inserted))


async def look_at(
    wanted: Wanted | None, catalog: Catalog, needed: Iterable[Shard], connect: Connect
) -> Draws:
    """On every shard that answers."""
    if wanted == Wanted():
        return Draws()
    asker = _PatientAsker(catalog, {shard.pool for shard in needed}, connect)
    families = await survey.find_families(catalog.shards, catalog.options, asker.ask, wanted)
    shared = [family for family in families if not family.is_copied]
    await survey.read_state(shared, asker.ask, thorough=False)
    for family in families:
        family.unseen = asker.failure_before(family.members[0].shard if family.is_copied else None)
        for warning in family.shortages():
            _log.warning("%s", warning)
    return Draws(families, wanted, all(_is_apart(f, len(catalog.all_shards)) for f in shared))


def check_copies(context: Context, draws: Draws, plan: Node) -> None:
    """A replicated table takes its ids from the first copy's sequence, so no other may be used."""
    if not draws.families or any(write.target.table.replicated for write in context.bound.writes):
        return
    named = _together(
        _named_by(call) for call in tree.find(context.bound.block, Call) if call.name == "nextval"
    )
    for family in draws.families:
        first = family.members[0]
        if not (family.is_copied and named and named.has(first)):
            continue
        if family.unseen:
            raise family.unseen
        for scan in walk(plan):
            if isinstance(scan, PlannedScan) and "nextval" in scan.sql:
                if context.catalog.all_shards.get(scan.shard, first.shard).pool != first.shard.pool:
                    raise UnsupportedError(
                        f'the sequence "{first.name}" fills a replicated table, so it can be drawn '
                        f'from only on "{first.shard.name}"',
                        sqlstate="0A000",
                        hint="Draw the value in a statement of its own, and pass it on.",
                    )


class _PatientAsker:
    """A database that is not `needed` gives no rows if it is down, or slow."""

    def __init__(self, catalog: Catalog, needed: Collection[Pool], connect: Connect) -> None:
        self._catalog = catalog
        self._needed = needed
        self._connect = connect
        self._failures: dict[Pool, Error] = {}

    async def ask(self, shard: Shard, sql: str) -> list[Any]:
        if shard.pool in self._failures:
            return []
        is_needed = shard.pool in self._needed
        try:
            async with asyncio.timeout(None if is_needed else _PATIENCE_SECONDS):
                async with self._connect(shard) as asking:
                    await asking.ask(step := question(sql))
            return answers(step)
        except (ShardUnavailable, TimeoutError) as error:
            if is_needed:
                raise
            slow = ShardTimeout.of(shard.name, _PATIENCE_SECONDS)
            self._failures[shard.pool] = error if isinstance(error, Error) else slow
            return []

    def failure_before(self, last: Shard | None) -> Error | None:
        """Of any shard, or of one that is listed before `last`."""
        for shard in self._catalog.all_shards.values():
            if shard == last:
                return None
            if shard.pool in self._failures:
                return self._failures[shard.pool]
        blind = self._catalog.shards.blind_searches
        return ShardUnavailable(f"{blind[0]} could not be searched") if blind else None


def _is_apart(family: Family, shards: int) -> bool:
    first, *others = family.members
    if others:
        return family.fault() is None
    if family.unseen is None:
        return True
    return looks_interleaved(first, shards) and not family.strayed({first: first.start})


def _reach(calls: Sequence[Call], writes: Sequence[Modify], code: Code) -> Reach | None:
    """`code` is what the statement sets off."""
    names = {*code.sequences, *(_sequence_of(call) for call in calls if call.name in _DRAWING)}
    for write in writes:
        for relation, column in _left_to_defaults(write):
            default = relation.inserts.defaults.get(column)
            if default and "nextval" in default.sql:
                names |= read_code(default.sql).sequences
            elif not default and relation.columns[column].default_varies:
                names.add(None)
    # A value that is set again leaves no trace.
    sets_one = any(call.name == "setval" for call in calls)
    known = frozenset(sorted(filter(None, names))[:_MAX_WATCHED])
    has_others = bool(names - known or code.written or code.called or code.dynamic or sets_one)
    return Reach(known, has_others) if known or has_others else None


def _in_defaults(write: Modify) -> Iterator[Wanted | None]:
    for relation, name in () if write.target.table.replicated else _left_to_defaults(write):
        defaults = relation.inserts.defaults
        if name in defaults and "nextval" in defaults[name].sql:
            names = read_code(defaults[name].sql).sequences
            yield None if None in names else Wanted(frozenset(_bare(n) for n in names if n))
        elif name not in defaults and relation.columns[name].default_varies:
            # A partition uses its parent's identity.
            yield Wanted(tables=frozenset(parent for _, parent in relation.ancestors))


def _left_to_defaults(write: Modify) -> Iterator[tuple[Relation, str]]:
    given: set[str] | None = None  # the columns that never take their defaults; None is all
    merges_rows = isinstance(write, Merge) and write.doing("INSERT")
    if merges_rows or any(is_default(node) for node in tree.walk(write)):
        given = set()
    elif isinstance(write, Insert):
        given = set() if write.override == "OVERRIDING_USER_VALUE" else {*write.given}
    for relation in write.target.table.holders if given is not None else ():
        for name in relation.columns.keys() - (given or set()):
            yield relation, name


def _set_off_by(context: Context, write: Modify) -> Code:
    """The code of its triggers and the like. Most only set a column, and so need no closer look."""
    table, code = write.target.table, Code()
    for hooks in map(read_hooks, {repr(r.hooks): r.hooks for r in table.holders}.values()):
        own, shards = hooks.code, context.shards.values()
        called = {
            name
            for name in own.called
            if any(f.opaque and f.volatile for f in context.catalog.functions([name], shards))
            or own.schemas - {"new", "old"}
        }
        code.add(Code(written=own.written, inserted=own.inserted, called=called))
        code.add(Code(sequences=own.sequences, dynamic=own.dynamic))
        code.written.update(action.table for action in hooks.actions if write.COMMAND != "Insert")
        if hooks.is_rewritten:
            code.add(Code(written={table.name}, sequences={None}))
    return code


def _named_by(call: Call) -> Wanted | None:
    """None unless literals tell which sequence its first argument is."""
    argument = _uncast(next(iter(call.fields.get("args", ())), None))
    if (name := _text(argument)) is not None:
        return Wanted(frozenset([_bare(name)]))
    kind, fields = parsed(argument)
    if kind == "FuncCall" and strings(fields["funcname"])[-1] == "pg_get_serial_sequence":
        if (table := _text(_uncast(fields["args"][0]))) is not None:
            return Wanted(tables=frozenset([_bare(table)]))
    return None


def _sequence_of(call: Call) -> str | None:
    return _text(_uncast(next(iter(call.fields.get("args", ())), None)))


def _uncast(value: Expr | None) -> Expr | None:
    while cast := fields_of(value, "TypeCast"):
        value = cast["arg"]
    return value


def _text(value: Expr | None) -> str | None:
    text: str | None = fields_of(value, "A_Const").get("sval", {}).get("sval")
    return text


def _bare(name: str) -> str:
    """A relation's own name, from one as SQL writes it."""
    found = _LAST_NAME.search(name)
    return name if found is None else found[1].replace('""', '"') if found[1] else found[2].lower()


def _together(parts: Iterable[Wanted | None]) -> Wanted | None:
    whole = Wanted()
    for part in parts:
        if part is None:
            return None
        whole = Wanted(whole.names | part.names, whole.tables | part.tables)
    return whole
