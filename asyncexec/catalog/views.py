"""Whether a view's query gives the connecting user the rows that the view does.

A view reads its tables as its owner, and the query that is put in its place reads them as the user.
"""

from enum import StrEnum


class Trait(StrEnum):
    USER_IS_DENIED = "denied"
    OWNER_IS_DENIED = "owner-denied"
    HIDES_ITS_TABLES = "hides"
    POLICIES_DIFFER = "policies"
    OWNERS_POLICIES_READ = "owners-policies"  # they have a subquery, or call a user's function
    IS_A_BARRIER = "barrier"


_OPTION = """EXISTS (SELECT FROM pg_catalog.pg_options_to_table(c.reloptions)
    WHERE CASE WHEN option_name = '{}' THEN option_value::bool END)"""
_OWNER_HAS_POLICIES = """t.relrowsecurity AND NOT (o.rolsuper OR o.rolbypassrls
    OR NOT t.relforcerowsecurity AND pg_catalog.pg_has_role(o.oid, t.relowner, 'USAGE'))"""
_USES = "FROM pg_catalog.pg_depend d {} WHERE (d.classid, d.objid) = (r.tableoid, r.oid)"
_TABLES = """JOIN pg_catalog.pg_class t ON (t.tableoid, t.oid) = (d.refclassid, d.refobjid)
    AND t.oid <> c.oid AND t.relkind NOT IN ('S', 'c')
    JOIN pg_catalog.pg_roles o ON o.oid = c.relowner"""

# Of the view `c` with the rule `r`: text that changes with its query, and goes on with its traits.
VERSION = f"""pg_catalog.concat_ws(' ', r.xmin,
    CASE WHEN NOT pg_catalog.has_table_privilege(c.oid, 'SELECT') AND EXISTS (
        SELECT FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum > 0
            AND NOT pg_catalog.has_column_privilege(c.oid, attnum, 'SELECT'))
        THEN '{Trait.USER_IS_DENIED}' END,
    CASE WHEN c.reloptions IS NOT NULL AND {_OPTION.format("security_barrier")}
        THEN '{Trait.IS_A_BARRIER}' END,
    CASE WHEN pg_catalog.pg_get_userbyid(c.relowner) <> CURRENT_USER THEN pg_catalog.concat_ws(' ',
        (SELECT '{Trait.HIDES_ITS_TABLES}' {_USES.format("")}
         AND NOT pg_catalog.has_schema_privilege(pg_catalog.to_regnamespace(
            (pg_catalog.pg_identify_object(d.refclassid, d.refobjid, 0)).schema), 'USAGE') LIMIT 1),
        (SELECT pg_catalog.string_agg(DISTINCT CASE
            WHEN NOT pg_catalog.has_any_column_privilege(o.oid, t.oid, 'SELECT')
                THEN '{Trait.OWNER_IS_DENIED}'
            WHEN {_OWNER_HAS_POLICIES} AND EXISTS (
                SELECT FROM pg_catalog.pg_policy
                WHERE polrelid = t.oid AND polcmd IN ('r', '*') AND EXISTS (
                    SELECT FROM pg_catalog.unnest(polroles) AS role WHERE CASE role WHEN 0 THEN true
                        ELSE pg_catalog.pg_has_role(o.oid, role, 'USAGE') END)
                  AND polqual::text ~ '[{{](SUBLINK |FUNCEXPR :funcid [0-9]{{5}})')
                THEN '{Trait.OWNERS_POLICIES_READ}'
            WHEN {_OWNER_HAS_POLICIES} OR pg_catalog.row_security_active(t.oid)
                THEN '{Trait.POLICIES_DIFFER}'
            WHEN NOT CASE d.refobjsubid
                WHEN 0 THEN pg_catalog.has_table_privilege(t.oid, 'SELECT')
                ELSE pg_catalog.has_column_privilege(t.oid, d.refobjsubid::int2, 'SELECT') END
                THEN '{Trait.HIDES_ITS_TABLES}' END, ' ')
         {_USES.format(_TABLES)} AND NOT {_OPTION.format("security_invoker")})) END)"""

_OBSTACLES = {
    Trait.USER_IS_DENIED: "this user may not read all of its columns",
    Trait.OWNER_IS_DENIED: "its owner may not read its tables",
    Trait.OWNERS_POLICIES_READ: "policies that read other tables apply to its owner",
    Trait.POLICIES_DIFFER: "row-level security applies to its tables as for its owner",
    Trait.HIDES_ITS_TABLES: "this user may not read its tables",
}


def traits(version: str | None) -> set[Trait]:
    """From the value of `VERSION`."""
    return {*map(Trait, (version or "").split()[1:])}


def obstacle(found: set[Trait]) -> str | None:
    """Why a view with these traits must not be expanded."""
    return next((reason for trait, reason in _OBSTACLES.items() if trait in found), None)
