"""Holds writes to one server's outcome, down to the fields of its errors."""

import asyncpg
import pytest

import asyncexec
from tests.support.servers import assert_same_rows

FIELDS = ("sqlstate", "message", "detail", "constraint_name", "table_name", "schema_name")


def by_k(*tables, **more):
    return [{"keys": dict.fromkeys(tables, "k"), "method": "modulo"} | more]


async def same_outcome(oracle, executor, sql, *args, fields=FIELDS):
    """Gives the SQLSTATE with which both failed, or None."""
    try:
        statement = await oracle.prepare(sql)
        rows = await statement.fetch(*args)
    except asyncpg.PostgresError as expected:
        with pytest.raises(asyncexec.Error) as raised:
            await executor.run(sql, *args)
        got = [getattr(raised.value, name) for name in fields]
        assert got == [getattr(expected, name) for name in fields], sql
        return expected.sqlstate
    result = await executor.run(sql, *args)
    assert_same_rows(result.rows(), rows)
    if (count := statement.get_statusmsg().split()[-1]).isdigit():
        assert result.rowcount == int(count), sql
    return None


async def outcomes(fleet, script, *, through=None):
    """Each line is a statement, after the SQLSTATE that it is to fail with, or `ok`."""
    for line in filter(None, map(str.strip, script.splitlines())):
        expected, sql = line.split(maxsplit=1)
        state = await same_outcome(fleet.oracle, through or fleet.executor, sql)
        assert (state or "ok") == expected, sql
