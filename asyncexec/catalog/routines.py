"""The definitions of the user's functions. They are read when a statement first calls one.

An aggregate, an operator, a cast and a domain's check each stand here as a SQL function that calls
what they do.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# With no more than this, all are read at once, so that a nested call costs no round trip.
_FEW = 300
_CALLED = "()"
#: After a type's name: what a cast to it runs, and what may run wherever a value of it is used.
OF_A_CAST, OF_A_VALUE = "::", ":"


def catalog_name(function: str) -> str:
    """Under which the catalog is asked for it, among the names of tables."""
    return function + _CALLED


def functions_among(names: Iterable[str]) -> list[str]:
    return [name.removesuffix(_CALLED) for name in names if name.endswith(_CALLED)]


def is_users(alias: str) -> str:
    """Of a row of a system catalog: it is neither built in nor an extension's."""
    return f"""({alias}.oid >= 16384 AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend
        WHERE (classid, objid) = ({alias}.tableoid, {alias}.oid) AND deptype = 'e'))"""


def _calls(oids: str) -> str:
    return f"""(SELECT 'SELECT ' || pg_catalog.string_agg(pg_catalog.format('%s(%s)',
        f.oid::regproc, pg_catalog.array_to_string(
            pg_catalog.array_fill('NULL'::text, ARRAY[f.pronargs::int]), ', ')), ', ')
        FROM pg_catalog.pg_proc f WHERE f.oid = ANY (ARRAY[{oids}]::oid[]))"""


def _typed(name: str, oid: str, mode: str = "'o'", modifier: str = "-1") -> str:
    return f"""(SELECT pg_catalog.json_build_array({name}, {mode},
        pg_catalog.format_type(t.oid, {modifier}), t.typname, coalesce(b.typname, t.typname),
        t.typtype = 'p')
        FROM pg_catalog.pg_type t LEFT JOIN pg_catalog.pg_type b ON b.oid = t.typbasetype
        WHERE t.oid = {oid})"""


_HAS_A_BUILT_IN_NAME = (
    "EXISTS (SELECT FROM pg_catalog.pg_operator WHERE oprname = o.oprname AND oprnamespace = 11)"
)
# Each name, its schema, and the function or the check that it runs with no call in the text.
_OF_TYPES = f"""
SELECT t.typname || suffix, t.typnamespace, function, test
FROM (
    SELECT type, '{OF_A_VALUE}', c.castfunc, NULL::pg_catalog.pg_node_tree
    FROM pg_catalog.pg_cast c, pg_catalog.unnest(ARRAY[c.castsource, c.casttarget]) AS type
    WHERE c.castfunc >= 16384 AND {is_users("c")}
    UNION ALL
    SELECT type, '{OF_A_VALUE}', o.oprcode::oid, NULL
    FROM pg_catalog.pg_operator o, pg_catalog.unnest(ARRAY[o.oprleft, o.oprright]) AS type
    WHERE {is_users("o")} AND {_HAS_A_BUILT_IN_NAME}
    UNION ALL
    SELECT contypid, '{OF_A_CAST}', NULL, conbin FROM pg_catalog.pg_constraint
    WHERE contypid >= 16384 AND conbin::text ~ ':(op)?funcid [0-9]{{5}}'
) AS u(type, suffix, function, test)
JOIN pg_catalog.pg_type t ON t.oid = u.type AND t.oid >= 16384
"""
#: False if there is none of that, as is cheap to tell.
MAY_BE_OF_TYPES = """EXISTS (SELECT FROM pg_catalog.pg_cast WHERE oid >= 16384)
    OR EXISTS (SELECT FROM pg_catalog.pg_operator WHERE oid >= 16384)
    OR EXISTS (SELECT FROM pg_catalog.pg_constraint WHERE contypid >= 16384)"""
_AGGREGATES_PARTS = "aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn"
_FUNCTION = f"""pg_catalog.json_build_object(
    'language', CASE p.prokind WHEN 'a' THEN 'sql' ELSE
        (SELECT lanname FROM pg_catalog.pg_language WHERE oid = p.prolang) END,
    'source', CASE p.prokind
        WHEN 'a' THEN (SELECT {_calls(_AGGREGATES_PARTS)}
                       FROM pg_catalog.pg_aggregate WHERE aggfnoid = p.oid)
        ELSE coalesce(pg_catalog.pg_get_function_sqlbody(p.oid), p.prosrc) END,
    'kind', p.prokind, 'is_parsed', p.prosqlbody IS NOT NULL, 'label', p.provolatile,
    'returns_set', p.proretset, 'is_strict', p.proisstrict,
    'parameters', (
        SELECT pg_catalog.json_agg(
            {_typed("coalesce(a.name, '')", "a.type", "coalesce(a.mode, 'i')")} ORDER BY position)
        FROM ROWS FROM (
            pg_catalog.unnest(coalesce(p.proallargtypes, p.proargtypes::oid[])),
            pg_catalog.unnest(p.proargnames), pg_catalog.unnest(p.proargmodes)
        ) WITH ORDINALITY AS a(type, name, mode, position)),
    'result', {_typed("''", "p.prorettype")},
    'fields', (
        SELECT pg_catalog.json_agg(
            {_typed("a.attname", "a.atttypid", modifier="a.atttypmod")} ORDER BY a.attnum)
        FROM pg_catalog.pg_type r JOIN pg_catalog.pg_attribute a ON a.attrelid = r.typrelid
        WHERE r.oid = p.prorettype AND a.attnum > 0 AND NOT a.attisdropped),
    'defaults', pg_catalog.pg_get_expr(p.proargdefaults, 0), 'optional', p.pronargdefaults,
    'settings', p.proconfig,
    'runs_as_another', p.prosecdef AND pg_catalog.pg_get_userbyid(p.proowner) <> CURRENT_USER,
    'may_be_called', pg_catalog.has_function_privilege(p.oid, 'EXECUTE'),
    'has_rival', EXISTS (
        SELECT FROM pg_catalog.pg_proc r WHERE r.proname = p.proname AND NOT {is_users("r")}))"""
# Of the names in $1. As with a view, a tenant's own schema, which is in $2, is not printed.
QUERY = f"""
WITH own AS MATERIALIZED (
    SELECT p.proname::text AS name, p.pronamespace AS schema, p.oid AS defined,
           NULL::oid AS function, NULL::pg_catalog.pg_node_tree AS test
    FROM pg_catalog.pg_proc p WHERE {is_users("p")} AND p.prorettype <> 'trigger'::regtype
    UNION ALL
    SELECT o.oprname, o.oprnamespace, NULL, o.oprcode::oid, NULL FROM pg_catalog.pg_operator o
    WHERE {is_users("o")} AND NOT {_HAS_A_BUILT_IN_NAME}
    UNION ALL
    SELECT name, schema, NULL, function, test FROM ({_OF_TYPES}) AS t(name, schema, function, test))
SELECT pg_catalog.json_build_array(own.name, n.nspname,
    CASE WHEN pg_catalog.set_config('search_path', CASE WHEN n.nspname = ANY ($2::text[])
              THEN pg_catalog.quote_ident(n.nspname) ELSE '' END, true) IS NULL THEN NULL
    WHEN defined IS NOT NULL THEN
        (SELECT {_FUNCTION} FROM pg_catalog.pg_proc p WHERE p.oid = defined)
    ELSE pg_catalog.json_build_object('source', coalesce(
        'SELECT ' || pg_catalog.pg_get_expr(test, 0), {_calls("own.function")}, 'SELECT')) END,
    (SELECT count(*) <= {_FEW} FROM own))
FROM own JOIN pg_catalog.pg_namespace n ON n.oid = own.schema
WHERE own.name = ANY ($1::text[]) OR (SELECT count(*) <= {_FEW} FROM own)
"""


class Parameter(NamedTuple):
    """Or a column of a result."""

    name: str
    mode: str
    type_sql: str
    type_name: str
    base_type_name: str  # under a domain
    is_pseudo: bool  # its type is polymorphic, or `record` or `void`

    @property
    def is_input(self) -> bool:
        return self.mode in "ibv"

    @property
    def is_output(self) -> bool:
        return self.mode in "obt"


@dataclass(frozen=True)
class Routine:
    """One overload. Those that mean the same are equal, whichever shard or tenant has them."""

    name: str
    schema: str = field(compare=False)
    source: str
    language: str = "sql"
    kind: str = ""  # as in pg_proc; empty for what stands for an operator, a cast or a check
    is_parsed: bool = True  # its names were resolved when it was made
    label: str = "i"  # the volatility that it claims
    returns_set: bool = False
    is_strict: bool = False
    parameters: tuple[Parameter, ...] = ()
    result: Parameter | None = None
    fields: tuple[Parameter, ...] = ()  # of a composite result
    defaults: str | None = None  # a list, for the last `optional` inputs
    optional: int = 0
    path: tuple[str, ...] | None = None  # the search_path that it sets
    has_settings: bool = False  # others
    runs_as_another: bool = False
    may_be_called: bool = True
    has_rival: bool = False  # a built-in function or an extension's has its name

    @property
    def inputs(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.is_input]

    @property
    def outputs(self) -> list[Parameter]:
        """The columns that it gives in FROM; none for a nameless scalar."""
        return [parameter for parameter in self.parameters if parameter.is_output] or [*self.fields]

    @property
    def takes_its_inputs(self) -> bool:
        """As the arguments of a call. An aggregate does not, nor a procedure with outputs."""
        return self.kind in ("f", "w") or (self.kind == "p" and self.inputs == [*self.parameters])

    @property
    def gives_a_record(self) -> bool:
        """Its fields are then known only where it is called by its name."""
        return self.result is not None and self.result.type_name == "record"


def read_routine(name: str, schema: str, row: dict[str, Any], *, of_a_tenant: bool) -> Routine:
    settings = dict(each.split("=", 1) for each in row.pop("settings", None) or ())
    if (path := settings.pop("search_path", None)) is not None:
        names = (part.strip() for part in path.split(","))
        schemas = tuple(n[1:-1].replace('""', '"') if n.startswith('"') else n for n in names)
        # That is the path under which the tenant's statements run anyway.
        row["path"] = None if of_a_tenant and schemas[0] == schema else schemas
    for listed in ("parameters", "fields"):
        row[listed] = tuple(Parameter(*each) for each in row.get(listed) or ())
    if "result" in row:
        row["result"] = Parameter(*row["result"])
    return Routine(name, schema, has_settings=bool(settings), **row)
