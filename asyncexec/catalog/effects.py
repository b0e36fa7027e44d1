"""What a write to a table sets off: triggers, rules, functions and the actions of foreign keys."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any, NamedTuple

from asyncexec.sql.code import Code, read_code
from asyncexec.topology.shard import Shard

# Of the function `p`. Built-in functions and those of extensions write no table.
_SOURCE = """CASE (SELECT lanname FROM pg_catalog.pg_language WHERE oid = p.prolang)
    WHEN 'plpgsql' THEN p.prosrc
    WHEN 'sql' THEN coalesce(pg_catalog.pg_get_function_sqlbody(p.oid), p.prosrc)
    WHEN 'internal' THEN '' WHEN 'c' THEN '' END"""
_COLUMNS = """ARRAY(SELECT attname FROM pg_catalog.pg_attribute
    WHERE attrelid = f.{0}relid AND attnum = ANY (f.{0}key))"""
# Of the relation `c` and those that inherit from it. A compiled trigger, such as moddatetime,
# is taken to set the column that it is given first.
HOOKS = rf"""(
WITH RECURSIVE family(oid) AS (
    SELECT c.oid UNION
    SELECT inhrelid FROM pg_catalog.pg_inherits JOIN family ON inhparent = family.oid)
SELECT pg_catalog.jsonb_agg(DISTINCT hook) FROM family, LATERAL (
    SELECT pg_catalog.jsonb_build_array('trigger', CASE WHEN source <> '' OR source IS NULL
        THEN source ELSE pg_catalog.format('NEW.%I := NULL',
            pg_catalog.split_part(pg_catalog.encode(g.tgargs, 'escape'), E'\\000', 1)) END)
    FROM pg_catalog.pg_trigger g JOIN pg_catalog.pg_proc p ON p.oid = g.tgfoid,
        LATERAL (SELECT {_SOURCE}) AS s(source)
    WHERE g.tgrelid = family.oid AND NOT g.tgisinternal
    UNION ALL
    SELECT pg_catalog.jsonb_build_array('rule', NULL) FROM pg_catalog.pg_rewrite
    WHERE ev_class = family.oid
    UNION ALL
    SELECT pg_catalog.jsonb_build_array('function', {_SOURCE})
    FROM (SELECT tableoid, oid FROM pg_catalog.pg_attrdef WHERE adrelid = family.oid UNION ALL
          SELECT tableoid, oid FROM pg_catalog.pg_constraint WHERE conrelid = family.oid UNION ALL
          SELECT tableoid, oid FROM pg_catalog.pg_trigger
          WHERE tgrelid = family.oid AND tgqual IS NOT NULL) AS o
    JOIN pg_catalog.pg_depend d ON (d.classid, d.objid) = (o.tableoid, o.oid)
    JOIN pg_catalog.pg_proc p ON (d.refclassid, d.refobjid) = (p.tableoid, p.oid)
    WHERE p.provolatile = 'v' AND p.prorettype <> 'pg_catalog.trigger'::regtype
    UNION ALL
    SELECT pg_catalog.jsonb_build_array('action',
        (SELECT relname FROM pg_catalog.pg_class WHERE oid = f.conrelid),
        {_COLUMNS.format("con")}, {_COLUMNS.format("conf")},
        f.confupdtype IN ('c', 'n', 'd'), f.confdeltype IN ('c', 'n', 'd'),
        f.confdeltype IN ('n', 'd'))
    FROM pg_catalog.pg_trigger g JOIN pg_catalog.pg_constraint f ON f.oid = g.tgconstraint
    WHERE g.tgrelid = family.oid AND f.confrelid = family.oid
      AND (f.confupdtype IN ('c', 'n', 'd') OR f.confdeltype IN ('c', 'n', 'd'))
) AS h(hook))"""
_MATTERS = """{} NOT IN (SELECT oid FROM pg_catalog.pg_namespace
    WHERE nspname::text IN (SELECT pg_catalog.unnest($4::text[])))"""
# A trigger on a partition's parent is on the partition too.
_NEXT_STEP = f"""
SELECT pg_catalog.jsonb_build_array('written', c.relname, {HOOKS}, ARRAY(
    SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attgenerated <> ''),
    ARRAY(SELECT relname FROM pg_catalog.pg_partition_ancestors(c.oid)
          JOIN pg_catalog.pg_class ON oid = relid))::text
FROM pg_catalog.pg_class c WHERE c.relname = ANY ($1::text[]::name[])
    AND {_MATTERS.format("c.relnamespace")}
UNION
SELECT pg_catalog.jsonb_build_array('read', c.relname,
    CASE WHEN c.relkind = 'v' THEN pg_catalog.pg_get_viewdef(c.oid) END)::text
FROM pg_catalog.pg_class c WHERE c.relname = ANY ($2::text[]::name[])
    AND c.relkind IN ('r', 'p', 'v', 'm', 'f') AND {_MATTERS.format("c.relnamespace")}
UNION
SELECT pg_catalog.jsonb_build_array('called', p.proname, {_SOURCE})::text
FROM pg_catalog.pg_proc p WHERE p.proname = ANY ($3::text[]::name[])
    AND {_MATTERS.format("p.pronamespace")}
"""

# Asks a database a question whose parameters are arrays of text, and whose rows are JSON.
Ask = Callable[..., Awaitable[list[Any]]]


def other_tenants(every: Iterable[Shard], own: Collection[Shard]) -> list[str]:
    """The schemas of the other shards in the databases of these."""
    pools, schemas = {shard.pool for shard in own}, {None, "public", *(s.schema for s in own)}
    return [s.schema for s in every if s.schema and s.pool in pools and s.schema not in schemas]


class Action(NamedTuple):
    """A foreign key that changes its own table when the referenced one is changed."""

    table: str
    columns: list[str]
    referenced: list[str]
    on_update: bool
    on_delete: bool
    sets_on_delete: bool


class Hooks(NamedTuple):
    """What a write to one table sets off directly."""

    code: Code  # of its triggers, and of the volatile functions in its defaults and constraints
    actions: list[Action]
    has_triggers: bool
    is_rewritten: bool  # by a rule, or as a view


def read_hooks(found: Iterable[list[Any]] | None) -> Hooks:
    """From the value of `HOOKS`."""
    code, actions, kinds = Code(), [], set()
    for kind, *rest in found or ():
        kinds.add(kind)
        if kind == "action":
            actions.append(Action(*rest))
        elif kind != "rule":
            code.add(read_code(rest[0], trigger=kind == "trigger"))
    return Hooks(code, actions, "trigger" in kinds, "rule" in kinds)


class ReachableCode:
    """All the code that a statement may set off in one database."""

    def __init__(self, code: Code) -> None:
        self.code = Code.of([code])
        self.tables_read: set[str] = set()
        self.writes_of_triggers: dict[str, set[str]] = {}  # by the table that they are on
        self.written_by_code: set[str] = set()  # and not by the statement or a foreign key
        self._actions: list[Action] = []
        self._rewritten = False
        self._ancestors: dict[str, set[str]] = {}

    @classmethod
    async def of(cls, code: Code, ask: Ask, others: Collection[str]) -> ReachableCode:
        """The schemas of `others` count only where the code names them."""
        reach = cls(code)
        asked: list[set[str]] = [set(), set(), set()]
        while True:
            found = reach.code.written | reach.code.refilled, reach.code.read, reach.code.called
            new = [names - known for names, known in zip(found, asked, strict=True)]
            if not any(new):
                return reach
            asked = list(map(set, found))
            ignored = ["pg_catalog", "information_schema", *{*others} - reach.code.schemas]
            for kind, name, *rest in await ask(_NEXT_STEP, *map(sorted, new), ignored):
                reach._learn(kind, name, *rest)

    @property
    def may_write(self) -> bool:
        code = self.code
        return bool(code.dynamic or code.written or code.altered or code.created)

    def with_ancestors(self, names: Collection[str]) -> set[str]:
        """With the tables of which those that are written are partitions."""
        return {*names}.union(*(self._ancestors.get(name, ()) for name in names))

    def family(self, name: str) -> set[str]:
        """With its partitions that are written by name."""
        return {name, *(part for part, above in self._ancestors.items() if name in above)}

    def only_the_statement_writes(self, names: Collection[str]) -> bool:
        """Itself, or through foreign keys: no trigger, function or rule may write these tables."""
        return not (self.code.dynamic or self._rewritten) and self.written_by_code.isdisjoint(names)

    def may_place_rows(self, names: Collection[str], key: str) -> bool:
        """Whether it may insert into a table that has one of these `names`, or change a `key`."""
        code = self.code
        if code.dynamic or code.replaces_row or self._rewritten:
            return True
        return not code.inserted.isdisjoint(names) or key in self._changed_columns()

    def may_write_key(
        self, names: Collection[str], columns: Collection[str], fresh: Collection[str]
    ) -> bool:
        """Whether it may give a row a key of these `columns`, with no default in a `fresh` one."""
        code, changed = self.code, self._changed_columns()
        if code.dynamic or code.replaces_row or self._rewritten or changed & {*columns}:
            return True
        given = {column for table, column in code.filled if table in names}
        return not code.inserted.isdisjoint(names) and ("*" in given or given >= {*fresh})

    def cascades_to(self, names: Collection[str]) -> bool:
        return any(action.table in names for action in self._actions)

    def _changed_columns(self) -> set[str]:
        changed, count = set(self.code.assigned), -1
        while count < len(changed):
            count = len(changed)
            for action in self._actions:
                follows = action.on_update and not changed.isdisjoint(action.referenced)
                changed.update(action.columns if follows or action.sets_on_delete else ())
        return changed

    def _learn(self, kind: str, name: str, body: Any, *more: list[str]) -> None:
        if kind == "written":
            generated, ancestors = more
            self._ancestors.setdefault(name, set()).update(ancestors)
            hooks = read_hooks(body)
            self.code.add(hooks.code)
            self.code.add(Code(written={a.table for a in hooks.actions}, assigned={*generated}))
            self.writes_of_triggers.setdefault(name, set()).update(hooks.code.written)
            self.written_by_code |= hooks.code.written
            self._actions += hooks.actions
            self._rewritten |= hooks.is_rewritten
        elif kind == "read" and body is None:
            self.tables_read.add(name)
        else:
            self.code.add(code := read_code(body))
            self.written_by_code |= code.written
