"""A function by which the audit reads shard keys that the user may not, as in an audit log.

`setup` makes one for each such table's name, key and owner. It runs with that owner's privileges.
It gives that one column, and only of the rows that the caller's own transaction has written.
"""

from collections.abc import Mapping, Sequence

from asyncexec.config.reserved_names import OWN_SCHEMA
from asyncexec.postgres.own_rows import is_own
from asyncexec.sql import quote
from asyncexec.transactions import owners_functions as owners

# The keys among the rows of the last $1 pages, each with its count and the relation's size.
KEYS = """
SELECT key, rows, pages FROM (
    SELECT pg_catalog.pg_relation_size({oid}::oid) / pg_catalog.current_setting('block_size')::int
    OFFSET 0) AS size(pages)
LEFT JOIN LATERAL (
    SELECT x.{key}, pg_catalog.count(*) FROM {source} AS x
    WHERE x.ctid >= pg_catalog.format('(%s,0)', greatest(pages - $1::int8, 0))::tid
      AND x.tableoid = {oid}::oid AND {condition}
    GROUP BY 1) AS written(key, rows) ON true"""
_OWN = KEYS.format(oid="$2", key="@KEY@", source="ONLY @TABLE@", condition=is_own("x.xmin"))
# As text, since a cast or a domain's check would run as the owner.
_QUERY = f"""SELECT CASE WHEN key IS NOT NULL THEN format('%s', key) END, rows, pages
    FROM ({_OWN}) AS own"""
_BODY = """BEGIN
    IF NOT EXISTS (
        WITH RECURSIVE up(oid) AS (
            SELECT $2 UNION SELECT inhparent FROM up JOIN pg_inherits ON inhrelid = up.oid)
        SELECT FROM up JOIN pg_class root USING (oid), pg_class c
        WHERE root.relname = {table} AND c.oid = $2 AND c.relkind = 'r'
          AND pg_get_userbyid(c.relowner) = {owner})
    THEN RAISE insufficient_privilege; END IF;
    RETURN QUERY EXECUTE {before} || $2::regclass || {after} USING $1, $2;
END"""


def _name(table: str, key: str) -> str:
    """For the relation `c`. The number is that of its format."""
    named = f"ARRAY[{owners.OWNER}, {table}, {key}]::text"
    return f"'written_keys_1_' || pg_catalog.left(pg_catalog.md5({named}), 16)"


def reader(table: str, key: str) -> str:
    """SQL for the function's name, if there is one that sees every row of the relation `c`."""
    return owners.seeing_all(_name(table, key))


def through(function: str, oid: int, key_type: str) -> str:
    """`KEYS`, by that function."""
    return f"SELECT key::{key_type}, rows, pages FROM {function}($1::int8, {oid}::oid)"


def ask_tables(keys: Mapping[str, str]) -> str:
    """The placed tables whose key some role that writes here may not read. `keys` are by table."""
    declared, columns = (
        f"ARRAY[{', '.join(map(quote.literal, names))}]::text[]" for names in (keys, keys.values())
    )
    return f"""
SELECT {owners.needs(_name("c.relname", "d.key"))}, c.relname, d.key
FROM ROWS FROM (pg_catalog.unnest({declared}), pg_catalog.unnest({columns})) AS d(declared, key)
JOIN pg_catalog.pg_class c ON c.relname = ANY (ARRAY[
    d.declared, pg_catalog.substring(d.declared, '[.](.*)')]::name[])
JOIN pg_catalog.pg_roles owner ON owner.oid = c.relowner
WHERE c.relkind IN ('r', 'p') AND {owners.MAY_SET_UP} AND (c.relrowsecurity OR EXISTS (
    SELECT FROM (
        SELECT DISTINCT grantee FROM pg_catalog.pg_class, pg_catalog.aclexplode(relacl)
        WHERE privilege_type IN ('INSERT', 'UPDATE', 'DELETE') AND oid >= 16384 UNION
        SELECT grantee FROM pg_catalog.pg_proc,
            pg_catalog.aclexplode(coalesce(proacl, pg_catalog.acldefault('f', proowner)))
        WHERE prosecdef AND oid >= 16384
          AND pronamespace IS DISTINCT FROM pg_catalog.to_regnamespace('{OWN_SCHEMA}')) AS writers
    WHERE NOT CASE grantee WHEN 0 THEN pg_catalog.has_table_privilege('public', c.oid, 'SELECT')
        ELSE pg_catalog.has_table_privilege(grantee, c.oid, 'SELECT') END))
GROUP BY c.relowner, c.relname, d.key ORDER BY c.relname, 1"""


def creation(row: Sequence[str | None]) -> list[str]:
    """For a row of `ask_tables`."""
    owner, *_, table, key = map(str, row)
    before, after = (
        quote.literal(part.replace("@KEY@", quote.identifier(key)))
        for part in " ".join(_QUERY.split()).split("@TABLE@")
    )
    body = " ".join(_BODY.split()).format(
        table=quote.literal(table),
        owner=quote.literal(owner),
        before=before,
        after=after,
    )
    return owners.creation(row, "(int8, oid)", "TABLE (key text, rows int8, pages int8)", body)
