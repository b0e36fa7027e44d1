"""`check` finds sequences that overlap or run out, and `setup` mends the first."""

from tests.support.cli import shard_flags


async def test_overlaps_are_found_and_mended(cli, fleet):
    own = await fleet("CREATE TABLE t (id smallserial); INSERT INTO t VALUES (30000)")
    shards = shard_flags(a=own.dsns[0], b=own.dsns[1])
    done = await cli("check", *shards)
    assert done.code == 1 and '"t_id_seq" gives the same values on a, b' in done.out
    planned, done = await cli("setup", "--dry-run", *shards), await cli("setup", *shards)
    assert planned.out == done.out and done.out.count("INCREMENT BY 3 START WITH 3000") == 2
    assert "running out" in done.err
    done = await cli("check", *shards)
    assert "same values" not in done.out and "room for 922 more values" in done.out
