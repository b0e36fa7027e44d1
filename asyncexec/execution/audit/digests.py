"""Compares the copies of a replicated table without fetching their rows."""

from collections.abc import Collection, Sequence

from asyncexec.execution.audit.ledger import HeldTable
from asyncexec.postgres.own_rows import is_own
from asyncexec.sql import quote

_HASH = """('x' || pg_catalog.encode(pg_catalog.substr(pg_catalog.sha256(
    pg_catalog.convert_to(ROW({})::text, 'UTF8')), 1, 8), 'hex'))::bit(64)::int8"""


def common_columns(copies: Sequence[HeldTable]) -> list[str]:
    """Those that all have with one type. In the middle of a migration there may be others."""
    typed = [{(name, field.signature) for name, field in c.columns.items()} for c in copies]
    return sorted(name for name, _ in set.intersection(*typed))


def altered_columns(copies: Sequence[HeldTable]) -> set[str]:
    return {name for copy in copies for name, field in copy.columns.items() if field.altered}


def rows_of(copy: HeldTable, *, whole: bool) -> str:
    """SQL for all its rows, or for those that this transaction wrote."""
    return f"{copy.sql} AS x WHERE {'true' if whole else is_own('x.xmin')}"


def digest(copy: HeldTable, *columns: Collection[str], whole: bool, distinct: bool = False) -> str:
    """SQL for the number of rows, and a sum of hashes for each set of `columns`."""
    rows = (", ".join(f"x.{quote.identifier(name)}" for name in names) for names in columns)
    sums = (
        f"pg_catalog.sum({'DISTINCT ' * distinct}{_HASH.format(row)})" if row else "0"
        for row in rows
    )
    return (
        f"SELECT pg_catalog.json_build_array(pg_catalog.count(*), {', '.join(sums)})::text "
        f"FROM {rows_of(copy, whole=whole)}"
    )
