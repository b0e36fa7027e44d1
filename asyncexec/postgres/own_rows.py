"""SQL that tells which rows the current transaction has written."""

OWN_XID = "(SELECT pg_catalog.pg_current_xact_id_if_assigned()::text::int8)"
_XMAX = "(SELECT pg_catalog.pg_snapshot_xmax(pg_catalog.pg_current_snapshot())::text::int8)"
# New rows are mostly in a table's last pages. These are searched first, then more, then all.
WIDENING = 64
ALL_PAGES = 1 << 32
_FIRST_PAGES = 8
_ROWS_IN_A_PAGE = 8


def likely_pages(rows: float) -> int:
    """How many of a table's last pages to search first for so many new rows."""
    return int(min(_FIRST_PAGES + rows / _ROWS_IN_A_PAGE, ALL_PAGES))


def is_own(xmin: str) -> str:
    """SQL for whether this transaction, or one of its subtransactions, wrote a visible row.

    A frozen row may show any id, and asking about one that is yet to come is an error.
    """
    xid = f"({OWN_XID} + (({xmin}::text::int8 - {OWN_XID}) & 4294967295))"
    return f"""coalesce(CASE WHEN pg_catalog.age({xmin}) > 0 THEN false
    WHEN {xmin} = (SELECT pg_catalog.pg_current_xact_id_if_assigned()::xid) THEN true
    WHEN {xid} >= {_XMAX} THEN {xid} < greatest({OWN_XID}, {_XMAX}) + 16777216
    ELSE pg_catalog.pg_xact_status({xid}::text::xid8) = 'in progress' END, false)"""
