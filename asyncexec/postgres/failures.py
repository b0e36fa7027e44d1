"""Turns what went wrong on a connection into the errors that users see."""

from asyncexec.errors import ShardError, ShardUnavailable
from asyncexec.postgres.driver import ServerRefusal
from asyncexec.postgres.flight import Flight
from asyncexec.postgres.pool import Pool

_READ_ONLY_HINT = "The executor is read-only; connect with writable=True to write."


def connect_failure(cause: Exception, pool: Pool, shard: str, sql: str | None) -> ShardUnavailable:
    reason = pool.primary.describe(cause)
    sqlstate = cause.sqlstate if isinstance(cause, ServerRefusal) else "08001"
    return ShardUnavailable(f"could not connect: {reason}", sqlstate=sqlstate, shard=shard, sql=sql)


def flight_failure(flight: Flight, shard: str, sql: str) -> ShardError | None:
    if flight.error is None or (flight.lost is not None and flight.ignored):
        if flight.lost is None:
            return None
        reason = str(flight.lost) or type(flight.lost).__name__
        return ShardUnavailable(
            f"the connection was lost: {reason}", sqlstate="08006", shard=shard, sql=sql
        )
    fields = flight.error.fields
    error_class = ShardError if flight.lost is None else ShardUnavailable
    return error_class(
        fields.get("M", "unknown error"),
        sqlstate=flight.error.sqlstate,
        shard=shard,
        sql=sql,
        detail=fields.get("D"),
        hint=fields.get("H") or (_READ_ONLY_HINT if flight.error.sqlstate == "25006" else None),
        position=int(fields["P"]) if "P" in fields else None,
    )
