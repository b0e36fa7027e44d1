"""Random scripts and pipelines about transactions, settings, statements and cursors, on `t`."""

import random

from tests.support.transcripts import bind, close, describe, execute, parse, run

_MOVES = "NEXT, 2, ALL, PRIOR, FIRST, LAST, ABSOLUTE 3, RELATIVE -1, BACKWARD 2, 0".split(", ")


def _statement(pick):
    key, name, point = pick(range(1, 14)), pick("ab"), pick("xy")
    return pick(
        (
            *("BEGIN", "BEGIN", "COMMIT", "ROLLBACK", "ROLLBACK", "COMMIT AND CHAIN"),
            *(f"SAVEPOINT {point}", f"RELEASE {point}", f"ROLLBACK TO {point}"),
            f"INSERT INTO t VALUES ({key}, 0), ({key + 20}, 0)",
            f"INSERT INTO t VALUES ({key}, 0) ON CONFLICT DO NOTHING RETURNING k",
            f"UPDATE t SET a = a + 1 WHERE k > {key}",
            f"DELETE FROM t WHERE k % 20 = {key}",
            f"SELECT k, a FROM t WHERE k >= {key} ORDER BY k",
            f"SELECT a FROM t WHERE k = {key}",
            f"SELECT sum(a) / {key - 1} FROM t WHERE k < 0 OR true",
            f"SET {pick(('', 'LOCAL'))} TimeZone = 'Etc/GMT+{key % 3}'",
            f"SET {pick(('', 'LOCAL'))} application_name = n{key}",
            f"SELECT set_config('application_name', 'c{key}', {pick(('true', 'false'))})",
            "SELECT current_setting('application_name'), timestamptz 'epoch'::text",
            *("SHOW TimeZone", "RESET ALL", "RESET TimeZone"),
            f"PREPARE {name} (int) AS SELECT k FROM t WHERE k > $1 ORDER BY k",
            *(f"EXECUTE {name} ({key})", f"DEALLOCATE {name}"),
            f"DECLARE {name} SCROLL CURSOR WITH HOLD FOR SELECT k, a FROM t ORDER BY k",
            *(f"{verb} {pick(_MOVES)} FROM {name}" for verb in ("FETCH", "FETCH", "MOVE")),
            f"CLOSE {pick((name, 'ALL'))}",
        )
    )


def _messages(pick):
    # Only some versions warn of SET LOCAL in a pipeline.
    name, portal, sql = pick("ab"), pick(("", "p", "q")), _statement(pick).replace("LOCAL", "")
    return pick(
        (
            *(run(sql), run(sql), run(sql), run(sql, rows=pick((1, 2)))),
            parse("SELECT k FROM t WHERE k > $1 ORDER BY k", name) + describe("S", name),
            bind(pick(range(9)), statement=name, portal=portal),
            *(execute(pick("pq"), pick(range(4))), describe("P", pick("pq"))),
            *(close("P", portal), close("S", name)),
        )
    )


def steps(seed, count):
    """For `Twins.agree`. They end outside a transaction."""
    pick = random.Random(seed).choice
    for _ in range(count):
        parts = range(pick((1, 1, 1, 2, 3)))
        if pick((True, False)):
            yield "; ".join(_statement(pick) for _ in parts)
        else:
            yield b"".join(_messages(pick) for _ in parts)
    yield "ROLLBACK"
