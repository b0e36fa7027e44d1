"""The tables that a statement names."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from asyncexec.errors import PlanError
from asyncexec.sql.parse import parse
from asyncexec.sql.quote import identifier
from asyncexec.sql.tree import Tree, unwrap, walk, without

_MAX_REMEMBERED_CHARS = 10_000


def relations_in(sql: str) -> Sequence[str]:
    """As SQL writes them. Some may be its own common table expressions."""
    return (_remembered if len(sql) <= _MAX_REMEMBERED_CHARS else _find)(sql)


def table_references(root: object, ctes: frozenset[str] = frozenset()) -> Iterator[Tree]:
    """The fields of each RangeVar that does not name a common table expression."""
    for kind, fields in walk(root, lambda _, fields: "withClause" not in fields):
        if kind == "RangeVar" and ("schemaname" in fields or fields["relname"] not in ctes):
            yield fields
        elif clause := fields.get("withClause"):
            definitions = [each["CommonTableExpr"] for each in clause["ctes"]]
            names = [each["ctename"] for each in definitions]
            for position, each in enumerate(definitions):
                visible = names if clause.get("recursive") else names[:position]
                yield from table_references(each["ctequery"], ctes.union(visible))
            yield from table_references(without(fields, "withClause"), ctes.union(names))


def written_references(statement: Tree) -> Iterator[Tree]:
    """Likewise of the tables that it writes, by itself or in its WITH."""
    fields = unwrap(statement)[1]
    yield from filter(None, [fields.get("relation")])
    for each in fields.get("withClause", {}).get("ctes", ()):
        yield from written_references(each["CommonTableExpr"]["ctequery"])


def _find(sql: str) -> Sequence[str]:
    try:
        references = (fields for kind, fields in walk(parse(sql)) if kind == "RangeVar")
    except PlanError:
        return ()  # the shard will say what is wrong with it
    paths = ([f[part] for part in ("schemaname", "relname") if part in f] for f in references)
    return sorted({".".join(map(identifier, path)) for path in paths})


_remembered = lru_cache(maxsize=256)(_find)
