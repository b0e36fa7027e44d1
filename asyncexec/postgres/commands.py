"""The statements with which a `LocalTransaction` begins, keeps its savepoint and ends."""

from asyncexec.postgres.mode import ISOLATION_LEVELS
from asyncexec.postgres.protocol import messages

BEGIN_A_READ = "BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY"
BEGIN = {
    # A lone statement sees one snapshot anyway, and takes it after its locks.
    (False, False): messages.command(BEGIN_A_READ),
    (True, False): messages.command("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"),
    (False, True): messages.command("BEGIN"),
    (True, True): messages.command("BEGIN ISOLATION LEVEL REPEATABLE READ"),
}
# A write that waited for a row must go on with the new one, so its level is never raised for it.
BEGIN_AT = {
    (level, writable): messages.command(
        "BEGIN"
        + (f" ISOLATION LEVEL {level.replace('_', ' ')}" if level else "")
        + ("" if writable else " READ ONLY")
    )
    for level in (None, *ISOLATION_LEVELS)
    for writable in (False, True)
}
SAVEPOINT = messages.command("SAVEPOINT asyncexec")
RELEASE = messages.command("RELEASE asyncexec")
RELEASE_BESIDE = messages.command_beside("RELEASE asyncexec")
ROLLBACK_TO = messages.command("ROLLBACK TO asyncexec")
COMMIT = messages.command("COMMIT")
# No end of a transaction frees a session's advisory locks, and the next borrower must not get them.
UNLOCK = messages.command("SELECT pg_catalog.pg_advisory_unlock_all()")
RESET = (
    *(messages.command(f"RESET {x}") for x in ("ALL", "SESSION AUTHORIZATION", "ROLE")),
    messages.command("DISCARD TEMP"),
    UNLOCK,
)
# What else a function can leave in a session. The executor's own statements stay prepared.
SWEEP = messages.command("""DO $$ DECLARE kept text; BEGIN
FOR kept IN SELECT name FROM pg_catalog.pg_prepared_statement() WHERE from_sql LOOP
    EXECUTE pg_catalog.format('DEALLOCATE %I', kept);
END LOOP;
EXECUTE 'CLOSE ALL'; UNLISTEN *; END $$""")
# A read ends this way too, which undoes any setting that it changed.
ROLLBACK = messages.command("ROLLBACK")
ASK_PID = messages.command("SELECT pg_catalog.pg_backend_pid()")
CHAIN = messages.command("ROLLBACK AND CHAIN")
# A commit that gave up waiting for its standby says so only in a warning. The notices of
# deferred triggers come then too.
SHOW_WARNINGS = messages.command("SET LOCAL client_min_messages = notice")
ASK_XID = messages.command(
    "SELECT pg_catalog.pg_current_xact_id_if_assigned(), "
    "pg_catalog.to_json(pg_catalog.now()) #>> '{}'"
)
