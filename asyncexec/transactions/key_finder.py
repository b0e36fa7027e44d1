"""A function by which a user can learn that a key is taken by a row that it may not read.

`setup` makes one for each owner of such tables. It runs with that owner's privileges, and only on
that owner's tables, so an index's expressions gain nothing by it. It tells a caller who may write
the table what a failed INSERT would tell, and gives no value of any row.
"""

from collections.abc import Sequence

from asyncexec.postgres import unique_indexes as sql
from asyncexec.sql import quote
from asyncexec.transactions import owners_functions as owners
from asyncexec.transactions.owners_functions import OWNER

# Of the table `c`. The number is that of its format.
_NAME = f"'find_keys_1_' || pg_catalog.left(pg_catalog.md5({OWNER}), 16)"
FINDER = owners.seeing_all(_NAME)

_QUERY = sql.holders(
    sql.keys(sql.candidates("%1$s"), "%2$s", "%3$s"), "%4$s", "%5$s", "%3$s", "%6$s"
)
_BODY = f"""
DECLARE
    caller name := coalesce(nullif(current_setting('role'), 'none'), SESSION_USER);
    pieces json;
    source text;
BEGIN
    SELECT {sql.PIECES}, {sql.SOURCE} INTO pieces, source FROM {sql.INDEXES}
    WHERE i.indexrelid = $2 AND {OWNER} = @OWNER@ AND EXISTS (
        SELECT FROM (SELECT c.oid UNION SELECT pg_partition_ancestors(c.oid)
                     UNION SELECT relid FROM pg_partition_tree(c.oid)) AS kin(oid)
        WHERE has_any_column_privilege(
            caller, kin.oid, CASE WHEN $3 THEN 'UPDATE' ELSE 'INSERT, UPDATE' END));
    IF NOT FOUND THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for index ' || $2::regclass;
    END IF;
    RETURN QUERY EXECUTE format({quote.literal(_QUERY)},
        (SELECT string_agg(format('unnest(($1)[%s]::text[])::%s AS %I',
                                  n, one ->> 1, one ->> 0), ', ')
         FROM json_array_elements(pieces -> 'columns') WITH ORDINALITY AS listed(one, n)),
        pieces ->> 'values', pieces ->> 'predicate', source, pieces ->> 'match',
        CASE WHEN $3 THEN 'FOR NO KEY UPDATE' END) USING $1;
END"""

# The owners of tables with a unique index, whose rows some writer may not read.
ASK_OWNERS = f"""
SELECT {owners.needs(_NAME)}
FROM {sql.INDEXES} JOIN pg_catalog.pg_roles owner ON owner.oid = c.relowner
WHERE {owners.MAY_SET_UP} AND (c.relrowsecurity OR EXISTS (
    SELECT FROM (SELECT c.relacl UNION ALL
                 SELECT attacl FROM pg_catalog.pg_attribute WHERE attrelid = c.oid) AS lists(acl),
        pg_catalog.aclexplode(acl)
    WHERE privilege_type IN ('INSERT', 'UPDATE') AND NOT CASE grantee
        WHEN 0 THEN pg_catalog.has_table_privilege('public', c.oid, 'SELECT')
        ELSE pg_catalog.has_table_privilege(grantee, c.oid, 'SELECT') END))
GROUP BY c.relowner ORDER BY 1"""


def creation(row: Sequence[str | None]) -> list[str]:
    """For a row of `ASK_OWNERS`."""
    body = " ".join(_BODY.split()).replace("@OWNER@", quote.literal(str(row[0])))
    result = "TABLE (c0 int, c1 oid, c2 tid, c3 xid, c4 xid)"
    return owners.creation(row, "(text[], oid, bool)", result, body)
