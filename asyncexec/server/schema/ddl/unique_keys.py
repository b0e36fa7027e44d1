"""Checks a new unique key against the rows that a table already has on several shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from asyncexec.catalog.sequences.survey import has_own_keys
from asyncexec.errors import DataError, Error
from asyncexec.runtime.tasks import together
from asyncexec.server.schema.ddl.definitions import Definition
from asyncexec.server.schema.ddl.targets import Targets
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask
from asyncexec.sql.quote import identifier, qualified
from asyncexec.sql.tree import walk
from asyncexec.topology.shard import Shard
from asyncexec.values.batch import Batch

_MAY_ADD_A_KEY = frozenset({"CONSTR_PRIMARY", "CONSTR_UNIQUE", "AT_AlterColumnType"})
# Whether the table may have rows, and its unique indexes.
_BEFORE = """
SELECT pg_catalog.json_build_array(
    EXISTS (SELECT
            FROM (SELECT t::oid UNION SELECT relid FROM pg_catalog.pg_partition_tree(t)) AS part(id)
            WHERE pg_catalog.pg_relation_size(id) > 0),
    ARRAY(SELECT indexrelid::text FROM pg_catalog.pg_index WHERE indrelid = t AND indisunique))
FROM pg_catalog.to_regclass(($1::text[])[1]) AS t"""
_AFTER = """
SELECT pg_catalog.json_build_array(
    nspname, t.relname, (SELECT relname FROM pg_catalog.pg_class WHERE oid = indexrelid),
    ARRAY(SELECT pg_catalog.pg_get_indexdef(indexrelid, n, true)
          FROM pg_catalog.generate_series(1, indnkeyatts) AS n),
    pg_catalog.pg_get_expr(indpred, indrelid),
    coalesce(pg_catalog.to_jsonb(i) -> 'indnullsnotdistinct', 'false'))
FROM pg_catalog.pg_index i JOIN pg_catalog.pg_class t ON t.oid = indrelid
JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE indrelid = pg_catalog.to_regclass(($1::text[])[1]) AND indisunique
  AND indexrelid::text <> ALL ($2::text[])"""


class Key(NamedTuple):
    """A unique index."""

    table: str  # as the client's SQL names it
    schema: str
    table_name: str
    name: str
    parts: Sequence[str]
    predicate: str | None
    nulls_collide: bool

    @property
    def query(self) -> str:
        """For one value that repeats."""
        parts = [f"({part})" for part in self.parts]
        conditions = [self.predicate or "true"]
        conditions += (f"num_nulls({part}) = 0" for part in parts if not self.nulls_collide)
        return (
            f"SELECT {', '.join(f'{part}::text' for part in parts)} FROM {self.table} "
            f"WHERE {' AND '.join(conditions)} GROUP BY {', '.join(parts)} "
            "HAVING count(*) > 1 LIMIT 1"
        )

    @property
    def removal(self) -> str:
        return f"DROP INDEX CONCURRENTLY IF EXISTS {qualified(self.schema, self.name)}"

    def failure(self, batches: Sequence[Batch]) -> Error | None:
        """From the rows of its `query`."""
        for batch in (batch for batch in batches if batch.num_rows):
            values = (array[0].as_py() for array in batch.arrays)
            shown = ", ".join("null" if value is None else value for value in values)
            return DataError(
                f'could not create unique index "{self.name}"',
                sqlstate="23505",
                detail=f"Key ({', '.join(self.parts)})=({shown}) is duplicated.",
                schema_name=self.schema,
                table_name=self.table_name,
                constraint_name=self.name,
            )
        return None


class NewKeys(NamedTuple):
    """A table as it was before a statement that may give it unique keys."""

    table: str
    shard: Shard
    indexes: Sequence[str]

    @classmethod
    async def before(
        cls, context: StatementContext, definition: Definition, targets: Targets
    ) -> NewKeys | None:
        """None if each shard's own check is enough."""
        commands = walk(definition.fields.get("cmds"))
        traits = {fields.get("contype") or fields.get("subtype") for _, fields in commands}
        if not (traits & _MAY_ADD_A_KEY or definition.fields.get("unique")):
            return None
        [subject] = definition.subjects
        options = context.options
        replicated = {name.rpartition(".")[2] for name in options.replicated}
        is_placed = any(subject.name in placement.keys for placement in options.placements)
        if subject.name in replicated or has_own_keys(context.shards, options, placed=is_placed):
            return None
        if len(targets.shards) < 2 or (is_placed and context.block is not None):
            return None  # the audit checks a placed table's new keys
        table = ".".join(map(identifier, filter(None, [subject.schema, subject.name])))
        answers = await together(
            ask(context, shard, _BEFORE, [table], own_path=True) for shard in targets.shards
        )
        if sum(has_rows for [(has_rows, _)] in answers) < 2:
            return None
        return cls(table, targets.shards[0], answers[0][0][1])

    async def after(self, context: StatementContext) -> list[Key]:
        found = await ask(context, self.shard, _AFTER, [self.table], self.indexes, own_path=True)
        return [Key(self.table, *row) for row in found]
