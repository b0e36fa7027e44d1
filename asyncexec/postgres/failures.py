"""Turns what went wrong on a connection into the errors that users see."""

from asyncexec.errors import (
    SERVER_FIELDS,
    Error,
    LockTimeout,
    Option,
    Phrase,
    ShardError,
    ShardUnavailable,
    UnknownOutcome,
)
from asyncexec.postgres.connect import refusals
from asyncexec.postgres.connect.driver import ServerRefusal
from asyncexec.postgres.local_transaction import Ending
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol.pipeline import PipelinedRequest, Step

_HINTS = {
    "25006": Phrase("The executor is read-only; connect with ", Option.WRITABLE, " to write."),
    "25001": Phrase("Run it with ", Option.EACH_NOT_ATOMIC, ", outside a transaction."),
}
_LOCK_HINT = "The setting lock_timeout limits the wait."


def connect_failure(cause: Exception, pool: Pool, shard: str, sql: str | None) -> ShardUnavailable:
    reason = pool.primary.describe(cause)
    sqlstate = cause.sqlstate if isinstance(cause, ServerRefusal) else "08001"
    return ShardUnavailable(f"could not connect: {reason}", sqlstate=sqlstate, shard=shard, sql=sql)


def request_failure(request: PipelinedRequest, shard: str, sql: str | None) -> Error | None:
    if request.unreplicated:
        return UnknownOutcome.unreplicated(shard)
    if request.error is None or (request.lost is not None and request.ignored):
        if request.lost is None:
            return None
        reason = str(request.lost) or type(request.lost).__name__
        return ShardUnavailable(
            f"the connection was lost: {reason}", sqlstate="08006", shard=shard, sql=sql
        )
    fields = request.error.fields
    error_class = ShardError if request.lost is None else ShardUnavailable
    hint = fields.get("H") or _HINTS.get(request.error.sqlstate)
    # NOWAIT has the same code, and the message may be in any language.
    if request.error.sqlstate == "55P03" and fields.get("R") == "ProcessInterrupts":
        error_class, hint = LockTimeout, _LOCK_HINT
    return error_class(
        fields.get("M", "unknown error"),
        sqlstate=request.error.sqlstate,
        shard=shard,
        sql=sql,
        detail=fields.get("D"),
        hint=hint,
        position=int(fields["P"]) if "P" in fields else None,
        **{name: fields[letter] for letter, name in SERVER_FIELDS.items() if letter in fields},
    )


def may_have_run(request: PipelinedRequest, step: Step) -> bool:
    """Whether a step that got no answer may have taken effect, or may yet.

    Only the server's own error proves that it has not. A pooler's, which names no routine, does not
    show how far the server got. A FATAL one can strike a commit that is already durable.
    """
    if request.error is None:
        return request.lost is not None
    fields, failed = request.error
    if "R" not in fields:
        return refusals.at_first_use(fields.get("M", "")) is None  # else it lent no server
    return failed is step if fields.get("V") != "ERROR" else failed not in request.steps


def doubt_about(
    request: PipelinedRequest, commit: Step, shard: str, cause: BaseException | None
) -> UnknownOutcome | None:
    """None if the server has said that `commit` succeeded, or that it failed."""
    if request.unreplicated:
        return UnknownOutcome.unreplicated(shard)
    if commit.tag is None and may_have_run(request, commit):
        return UnknownOutcome.of(shard, cause)
    return None


def doubt_after_lone(
    ending: Ending, shard: str, error: BaseException, *, writes: bool
) -> UnknownOutcome | None:
    """For a failed query whose COMMIT went with its statement. Even a SELECT may have written."""
    request, commit = ending
    doubt = doubt_about(request, commit, shard, error)
    if doubt is None and writes and commit.tag not in (None, b"ROLLBACK"):
        return UnknownOutcome(
            "the write is committed, but its result was lost",
            sqlstate="08007",
            shard=shard,
            detail=getattr(error, "message", None),
        )
    return doubt
