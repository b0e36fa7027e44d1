"""Whether a view's query gives the connecting user the rows that the view does.

A view reads its tables as its owner, and the query that is put in its place reads them as the user.
"""

_USER_IS_DENIED = "denied"
_OWNER_IS_DENIED = "owner denied"
_POLICIES_DIFFER = "policies"

# Of the view `c` with the rule `r`: text that changes with its query, and ends in any obstacle.
VERSION = f"""r.xmin::text || ' ' || CASE
    WHEN NOT pg_catalog.has_table_privilege(c.oid, 'SELECT') AND EXISTS (
        SELECT FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum > 0
            AND NOT pg_catalog.has_column_privilege(c.oid, attnum, 'SELECT'))
        THEN '{_USER_IS_DENIED}'
    WHEN pg_catalog.pg_get_userbyid(c.relowner) = CURRENT_USER OR EXISTS (
        SELECT FROM pg_catalog.pg_options_to_table(c.reloptions)
        WHERE CASE WHEN option_name = 'security_invoker' THEN option_value::bool END)
        THEN ''
    ELSE coalesce((
        SELECT max(CASE
            WHEN t.relkind <> 'S'
                AND NOT pg_catalog.has_any_column_privilege(o.oid, t.oid, 'SELECT')
                THEN '{_OWNER_IS_DENIED}'
            WHEN t.relrowsecurity AND (pg_catalog.row_security_active(t.oid) OR NOT (
                o.rolsuper OR o.rolbypassrls OR NOT t.relforcerowsecurity
                    AND pg_catalog.pg_has_role(o.oid, t.relowner, 'USAGE')))
                THEN '{_POLICIES_DIFFER}' END)
        FROM pg_catalog.pg_depend d
        JOIN pg_catalog.pg_class t ON t.oid = d.refobjid AND t.oid <> c.oid
        JOIN pg_catalog.pg_roles o ON o.oid = c.relowner
        WHERE d.classid = 'pg_catalog.pg_rewrite'::regclass AND d.objid = r.oid
            AND d.refclassid = 'pg_catalog.pg_class'::regclass), '') END"""

_OBSTACLES = {
    _USER_IS_DENIED: "this user may not read all of its columns",
    _OWNER_IS_DENIED: "its owner may not read its tables",
    _POLICIES_DIFFER: "row-level security applies to its tables as for its owner, not this user",
}


def obstacle(version: str) -> str | None:
    """Why the view of this `VERSION` must not be expanded."""
    return _OBSTACLES.get(version.partition(" ")[2])
