"""What `init` and `check` make of foreign keys, and `--isolated=joins`."""

# ruff: noqa: ASYNC240

import re
from pathlib import Path

from tests.support.cli import shard_flags

APP = """
CREATE TABLE orgs (id int PRIMARY KEY);
CREATE TABLE users (id int PRIMARY KEY, org_id int NOT NULL REFERENCES orgs);
CREATE TABLE logs (org_id int NOT NULL);
CREATE TABLE "Posts" (id int PRIMARY KEY, user_id int REFERENCES users);
CREATE TABLE comments (post_id int REFERENCES "Posts");
INSERT INTO orgs SELECT g FROM generate_series(0, 8) g WHERE owns(g);
INSERT INTO users SELECT 10 + id, id FROM orgs;
INSERT INTO "Posts" SELECT 10 + id, id FROM users;
"""


async def test_init_proposes_a_placement_that_check_accepts(cli, fleet, monkeypatch):
    app = await fleet(APP, placements=[])
    monkeypatch.delenv("ASYNCEXEC_SHARDS")
    shards = shard_flags(**{f"s{n}": dsn for n, dsn in enumerate(app.dsns)})
    pairs = "SELECT count(*) FROM orgs a, orgs b"
    for flags in (["--isolated", "joins"], ["--isolated=joins"]):
        assert (await cli("query", *shards, *flags, pairs)).out == "count\n27\n"

    text = (await cli("init", *shards, "-o-")).out
    assert '# isolated = "joins"' in text and '"comments" follows "Posts"' in text
    keys = 'keys = { orgs = "id", users = "org_id", logs = "org_id" }'
    assert text.endswith(f'# [[placements]]\n# {keys}\n# method = "modulo"\n')
    path = Path("asyncexec.toml")
    path.write_text(re.sub(r"(?m)^# (keys|method|\[\[)", r"\1", text))
    done = await cli("check")
    assert done.code == 0 and '"Posts" follows users; comments follows' in " ".join(
        done.out.split()
    )

    await app.shards[0].execute("""
        ALTER TABLE comments DROP CONSTRAINT comments_post_id_fkey;
        INSERT INTO comments VALUES (21);
        ALTER TABLE comments ADD FOREIGN KEY (post_id) REFERENCES "Posts" NOT VALID""")
    path.write_text(f'isolated = "joins"\n{path.read_text()}follows = {{ comments = "users" }}')
    done = await cli("check")
    assert done.code == 1 and "leaves 1 row on s0 with no parent" in done.out
    assert "comments is said to follow users" in done.out
