"""Turns what went wrong on a connection into the errors that users see."""

from asyncexec.errors import LockTimeout, ShardError, ShardUnavailable
from asyncexec.postgres.driver import ServerRefusal
from asyncexec.postgres.flight import Flight
from asyncexec.postgres.pool import Pool

_HINTS = {
    "25006": "The executor is read-only; connect with writable=True to write.",
    "25001": "Run it with each(…, atomic=False), outside a transaction.",
}
_LOCK_HINT = "It may be in a deadlock with another shard. The setting lock_timeout limits the wait."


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
    hint = fields.get("H") or _HINTS.get(flight.error.sqlstate)
    # NOWAIT has the same code, and the message may be in any language.
    if flight.error.sqlstate == "55P03" and fields.get("R") == "ProcessInterrupts":
        error_class, hint = LockTimeout, _LOCK_HINT
    return error_class(
        fields.get("M", "unknown error"),
        sqlstate=flight.error.sqlstate,
        shard=shard,
        sql=sql,
        detail=fields.get("D"),
        hint=hint,
        position=int(fields["P"]) if "P" in fields else None,
    )
