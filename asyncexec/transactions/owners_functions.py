"""Finds and makes the functions that read a table for the executor, with its owner's privileges.

The SQL here speaks of a table `c`. A `name` is an expression for a function's name.
"""

from collections.abc import Sequence

from asyncexec.config.reserved_names import OWN_SCHEMA
from asyncexec.sql import quote

OWNER = "pg_catalog.pg_get_userbyid(c.relowner)"
# With `owner`, its row of pg_roles.
MAY_SET_UP = f"""c.relpersistence <> 't' AND c.oid >= 16384
  AND (owner.rolname = CURRENT_USER OR pg_catalog.current_setting('is_superuser')::bool)
  AND c.relnamespace IS DISTINCT FROM pg_catalog.to_regnamespace('{OWN_SCHEMA}')"""


def _functions(name: str) -> str:
    return f"""FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_roles r ON r.oid = proowner
    WHERE proname = ({name})::name AND pronamespace = pg_catalog.to_regnamespace('{OWN_SCHEMA}')
      AND prosecdef AND pg_catalog.pg_has_role(proowner, c.relowner, 'USAGE')"""


def seeing_all(name: str) -> str:
    """The function's full name, if it exists and sees every row."""
    return f"""(SELECT '{OWN_SCHEMA}.' || proname {_functions(name)}
    AND (NOT c.relforcerowsecurity OR rolsuper OR rolbypassrls) LIMIT 1)"""


def needs(name: str) -> str:
    """The first columns of a row for `creation`, over the tables that share a function."""
    return f"""{OWNER}, {name}, pg_catalog.bool_or(EXISTS (SELECT {_functions(name)})),
    pg_catalog.bool_or({seeing_all(name)} IS NULL AND c.relforcerowsecurity
        AND NOT (owner.rolsuper OR owner.rolbypassrls)
        AND pg_catalog.current_setting('is_superuser')::bool)"""


def creation(row: Sequence[str | None], arguments: str, result: str, body: str) -> list[str]:
    """Where policies bind the owner too, a role of its own runs the function."""
    owner, name = map(str, row[:2])
    exists, bypasses = (value == "t" for value in row[2:4])
    function, runner = f"{OWN_SCHEMA}.{name}{arguments}", quote.identifier(owner)
    statements = []
    if not exists:
        statements += [
            f"CREATE FUNCTION {function} RETURNS {result} "
            "LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp "
            f"SET row_security = off AS {quote.literal(body)}",
            f"GRANT EXECUTE ON FUNCTION {function} TO PUBLIC",
        ]
    if bypasses:
        role = f"{OWN_SCHEMA}_{name}"
        # Another database of its server may be making it too, and then only a second try sees it.
        creating = (
            f"BEGIN FOR try IN 1..2 LOOP BEGIN CREATE ROLE {role} NOLOGIN BYPASSRLS "
            f"IN ROLE {runner}; EXIT; EXCEPTION WHEN duplicate_object OR unique_violation "
            "THEN NULL; END; END LOOP; END"
        )
        statements.append(f"DO {quote.literal(creating)}")
        runner = role
    if statements:
        statements.append(f"ALTER FUNCTION {function} OWNER TO {runner}")
    return statements
