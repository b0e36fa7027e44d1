"""The corpus gives one server's bytes, in text and in binary, under several settings."""

import math
import re
import struct

import pytest

from asyncexec.postgres.protocol.messages import Field
from tests.support.soak import share
from tests.support.sql import CORPUS, PLACED, is_ordered
from tests.support.wire import answer, logged_in, simple_answer

SETTINGS = [
    "SET TimeZone = UTC",
    "SET TimeZone = 'America/New_York'",
    "SET TimeZone = 'Asia/Kathmandu'; SET DateStyle = 'SQL, DMY'",
    "SET TimeZone = 'Australia/Lord_Howe'; SET DateStyle = 'Postgres, MDY'",
]
FLOATS = {700: "!f", 701: "!d"}
SUMS = re.compile(r"\b(sum|avg|corr|(stddev|var|covar|regr)\w*)\(", re.IGNORECASE)
USER_TYPES = "SELECT typname, oid FROM pg_type WHERE oid > 16383"


def comparable(given, sql, binary):
    """A sum of floats depends on the order of its terms, so those agree to nine figures."""

    def rounded(value, field):
        if value is None or field.type_oid not in FLOATS or not SUMS.search(sql):
            return value
        number = struct.unpack(FLOATS[field.type_oid], value)[0] if binary else float(value)
        return f"{number:.9g}" if math.isfinite(number) else repr(number)

    rows = [[*map(rounded, row, given.fields)] for row in given.rows]
    return given._replace(rows=rows if is_ordered(sql) else sorted(rows, key=repr))


def with_oids(given, oids):
    """As if the oracle's types had the OIDs of the home shard's."""

    def replaced(value):
        for old, new in oids.items() if value else ():
            value = value.replace(old.to_bytes(4), new.to_bytes(4))
        return value

    return given._replace(
        fields=tuple(
            Field(f.name, oids.get(f.type_oid, f.type_oid), f.typmod) for f in given.fields
        ),
        rows=[
            [
                replaced(v) if f.type_oid in oids else v
                for v, f in zip(row, given.fields, strict=True)
            ]
            for row in given.rows
        ],
    )


@pytest.mark.parametrize("settings", SETTINGS)
async def test_the_corpus(settings, cluster, dsns, connect, serve):
    served = await serve(await connect(**PLACED))
    async with (
        logged_in(served.dsn) as client,
        logged_in(cluster.dsn("oracle")) as oracle,
        logged_in(dsns[0]) as home,
    ):
        theirs, ours = [dict((await answer(one, USER_TYPES)).rows) for one in (oracle, home)]
        oids = {int(oid): int(ours[name]) for name, oid in theirs.items()}
        for one in (client, oracle):
            assert (await simple_answer(one, settings)).error is None
        faults = []
        for sql in share(CORPUS, 80, settings):
            for binary in (False, True):
                expected = with_oids(await answer(oracle, sql, binary=binary), oids)
                found = await (
                    answer(client, sql, binary=True) if binary else simple_answer(client, sql)
                )
                if comparable(found, sql, binary) != comparable(expected, sql, binary):
                    faults.append(f"{sql}\n  gave {str(found)[:600]}\n  not {str(expected)[:600]}")
        assert not faults, "\n".join(faults)
