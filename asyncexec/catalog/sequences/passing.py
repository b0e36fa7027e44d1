"""Moves a sequence past values that were written explicitly, so that it never gives them."""

from asyncexec.sql import quote
from asyncexec.transactions.gate import LOCK_CLASS

# Up to so many values are skipped by drawing them. `setval` could undo a concurrent draw, unless
# it jumps further than the others can draw between its reading and its writing.
_MAX_DRAWN = 20_000
# Jumps take turns. The lock is the session's, since it must not last until the commit.
_TURN = f"({LOCK_CLASS}, -1)"


def passing_sql(sequence: str) -> str:
    """A query whose $1 is an int8[] of values. `sequence` is a name as SQL writes it.

    It gives a row with a value that it cannot pass, for lack of a privilege or because that would
    use up more than half of what is left. One with an increment of 1 is yet to be interleaved,
    which will pass every value, so it gives no such row. No sequence is ever moved back.
    """
    oid = f"{quote.literal(sequence)}::pg_catalog.regclass"
    draw = f"pg_catalog.nextval({oid})"

    def may(privileges: str) -> str:
        return f"pg_catalog.has_sequence_privilege({oid}, '{privileges}')"

    return f"""SELECT value FROM (
SELECT value, step, CASE
    WHEN last IS NULL OR steps > (bound - last) / step / 2 THEN NULL
    WHEN steps <= {_MAX_DRAWN} AND {may("USAGE, UPDATE")}
    THEN (SELECT pg_catalog.max({draw}) FROM pg_catalog.generate_series(1, steps::int))
    WHEN {may("UPDATE")} THEN (ARRAY[
        pg_catalog.length(pg_catalog.pg_advisory_lock{_TURN}::text),
        pg_catalog.setval({oid}, (sign * greatest(sign * value, sign * {draw}))::int8),
        pg_catalog.pg_advisory_unlock{_TURN}::int])[2] END AS reached
FROM (
    SELECT step, pg_catalog.sign(step::numeric) AS sign, start, low, high,
        CASE WHEN step > 0 THEN high ELSE low END AS bound,
        CASE WHEN {may("SELECT, USAGE")} THEN
            coalesce(pg_catalog.pg_sequence_last_value({oid}), start::numeric - step) END AS last
    FROM (
        SELECT start_value, minimum_value, maximum_value, increment
        FROM (SELECT WHERE {may("SELECT, USAGE")} OFFSET 0) AS allowed,
             LATERAL (SELECT (pg_catalog.pg_sequence_parameters({oid})).*) AS current
        UNION ALL
        SELECT seqstart, seqmin, seqmax, seqincrement FROM pg_catalog.pg_sequence
        WHERE seqrelid = {oid} AND NOT {may("SELECT, USAGE")}
    ) AS definition(start, low, high, step) OFFSET 0) AS own,
    LATERAL (SELECT (coalesce(last, start) % step)::int8 OFFSET 0) AS lane(remainder),
    LATERAL (
        SELECT CASE WHEN step > 0 THEN pg_catalog.max(v) ELSE pg_catalog.min(v) END
        FROM pg_catalog.unnest($1::int8[]) AS v
        WHERE (v % step - remainder) % step = 0 AND v BETWEEN low AND high) AS furthest(value),
    LATERAL (SELECT pg_catalog.div(value - coalesce(last, start::numeric - step), step)) AS d(steps)
WHERE steps > 0 OFFSET 0) AS moved
WHERE reached IS NULL AND step NOT IN (1, -1)"""
