"""A sequence that is read as a table. Each shard has a row of it, and a client expects one."""

from collections.abc import Collection

from asyncexec.sql.deparse import Holes, deparse
from asyncexec.sql.parse import parse
from asyncexec.sql.quote import identifier
from asyncexec.sql.relations import table_references
from asyncexec.sql.tree import Tree, transform

# No shard has given a value beyond this one's, so it is safe to go on from there.
_FURTHEST = """(
    SELECT last_value, log_cnt, is_called FROM {}
    ORDER BY last_value * pg_catalog.sign(
        (pg_catalog.pg_sequence_parameters(tableoid)).increment::pg_catalog.numeric) DESC,
        is_called DESC, _shard
    LIMIT 1)"""


def with_furthest_rows(sql: str, sequences: Collection[str]) -> str | None:
    """None if the statement does not name any of them itself."""
    [statement], holes = parse(sql), Holes()
    named = {id(one) for one in table_references(statement) if one["relname"] in sequences}

    def replace(kind: str, fields: Tree) -> Tree | None:
        if id(fields) not in named:
            return None
        path = filter(None, [fields.get("schemaname"), fields["relname"]])
        hole = holes.name(_FURTHEST.format(".".join(map(identifier, path))))
        alias = fields.get("alias", {"aliasname": fields["relname"]})
        return {kind: {"relname": hole, "inh": True, "relpersistence": "p", "alias": alias}}

    return deparse(transform(statement, replace), holes).fill(str) if named else None
