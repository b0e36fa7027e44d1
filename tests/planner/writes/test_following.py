"""Tables that have no shard key, and follow the rows that their foreign keys refer to."""

import asyncpg
import pyarrow as pa
import pytest

import asyncexec
from tests.support.sql import assert_all_answered

BLOG = """
CREATE TABLE orgs (id int PRIMARY KEY);
CREATE TABLE users (id int PRIMARY KEY, org int NOT NULL REFERENCES orgs, name text);
CREATE TABLE posts (id int8 PRIMARY KEY, user_id int8 NOT NULL REFERENCES users, score int);
CREATE TABLE comments (
    id int PRIMARY KEY, post_id int8 REFERENCES posts DEFERRABLE INITIALLY DEFERRED,
    reply_to int REFERENCES comments, body text DEFAULT 'x');
CREATE TABLE likes (user_id int REFERENCES users, post_id int8 REFERENCES posts);
CREATE TABLE drafts (post_id int8 REFERENCES posts, tag text, PRIMARY KEY (post_id, tag));
CREATE TABLE edits (tag varchar, post_id int, FOREIGN KEY (post_id, tag) REFERENCES drafts);
CREATE TABLE tasks (org int NOT NULL, owner int REFERENCES users);
INSERT INTO orgs SELECT g FROM generate_series(0, 2) g WHERE owns(g);
INSERT INTO users SELECT g, g % 3, 'u' || g FROM generate_series(1, 9) g WHERE owns(g);
INSERT INTO posts SELECT 10 * id + g, id, g * id FROM users, generate_series(1, id % 4) g;
INSERT INTO comments SELECT id + 1000, id FROM posts WHERE score > 3;
INSERT INTO drafts SELECT id, unnest('{a,b}'::text[]) FROM posts;
INSERT INTO edits SELECT tag, post_id FROM drafts WHERE post_id % 2 = 1;
INSERT INTO tasks SELECT org, nullif(id, 4) FROM users;
"""
PLACEMENT = {"keys": {"orgs": "id", "tasks": "org"}, "method": "modulo"}
TABLES = ("users", "posts", "comments", "likes", "drafts", "edits", "tasks")


@pytest.fixture
async def blog(fleet):
    return await fleet(BLOG, placements=[PLACEMENT], writable=True)


async def test_new_rows_go_to_their_parents(blog):
    for sql, *args in [
        ("INSERT INTO users VALUES (10, 1, 'a'), (11, 2, 'b')",),
        ("INSERT INTO posts VALUES ($1, $2, 0) RETURNING *", 200, 11),
        ("INSERT INTO posts VALUES (201, 1, DEFAULT), (202, 2, 5), (203, 3, DEFAULT) RETURNING *",),
        ("INSERT INTO posts SELECT 300 + g, g::numeric(5, 1) FROM generate_series(1, 11) g",),
        ("INSERT INTO posts SELECT 400 + id, id FROM users",),
        ("INSERT INTO posts SELECT 500 + id, 12 - id FROM users",),
        ("INSERT INTO posts VALUES (201, 1), (204, 2) ON CONFLICT (id) DO UPDATE SET score = 7",),
        ("INSERT INTO comments VALUES (1, 202), (2, NULL), (3, 201) RETURNING body",),
        ("INSERT INTO comments (id, reply_to) VALUES (4, 1), (5, 3), (6, 2)",),
        ("INSERT INTO comments VALUES (9, NULL, 8), (8, NULL, 7), (7, 202, NULL), (10, NULL, 10)",),
        ("INSERT INTO likes VALUES (1, 41 - 30), (NULL, 21), (5, NULL), (NULL, NULL)",),
        ("INSERT INTO likes DEFAULT VALUES",),
        ("INSERT INTO edits VALUES ('a', 22), ('b', 11), (NULL, 22), ('b', 31)",),
        ("INSERT INTO edits SELECT tag, post_id FROM drafts",),
        ("INSERT INTO posts SELECT 1, 1 WHERE false",),
        ("UPDATE comments SET post_id = 21 WHERE id = 1",),
    ]:
        await blog.executor.run(f"EXPLAIN {sql}", *args)
        assert await blog.agree(sql, *args) is not None, sql
    async with blog.executor.transaction() as tx:
        await blog.agree("INSERT INTO users VALUES (20, 2)", through=tx)
        await blog.agree("INSERT INTO posts VALUES (600, 20)", through=tx)
        await blog.agree("INSERT INTO comments VALUES (600, 600)", through=tx)
    # The first goes by COPY, and the second, which refers to itself, by INSERT.
    for table, rows in [
        ("posts", {"id": range(1000, 1500), "user_id": [n % 11 + 1 for n in range(500)]}),
        (
            "comments",
            {"id": [20, 21, 22], "post_id": [None, 1001, 1002], "reply_to": [21, None, 22]},
        ),
        ("edits", {"post_id": [22, 31], "tag": ["b", "a"]}),
    ]:
        await blog.executor.copy(table, pa.table({name: [*own] for name, own in rows.items()}))
        records = zip(*rows.values(), strict=True)
        await blog.oracle.copy_records_to_table(table, records=records, columns=[*rows])
    for table in TABLES:
        await blog.assert_same_rows(table)


async def test_a_key_that_is_left_out_is_filled_by_a_trigger_or_is_postgresqls_error(blog):
    for sql in ("INSERT INTO users (id) VALUES (30)", "INSERT INTO tasks VALUES (1), (NULL)"):
        with pytest.raises(asyncpg.NotNullViolationError) as theirs:
            await blog.oracle.execute(sql)
        with pytest.raises(asyncexec.Error) as ours:
            await blog.executor.run(sql)
        for field in ("sqlstate", "message", "schema_name", "table_name", "column_name"):
            assert getattr(ours.value, field) == getattr(theirs.value, field)

    await blog.migrate("""
        CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            SELECT org + NEW.off INTO NEW.org FROM users WHERE id = NEW.owner; RETURN NEW; END $$;
        DELETE FROM tasks; ALTER TABLE tasks ALTER owner SET NOT NULL, ADD off int DEFAULT 0;
        CREATE TRIGGER fill BEFORE INSERT ON tasks FOR EACH ROW EXECUTE FUNCTION fill()""")
    for rows in ("VALUES (2)", "VALUES (1), (3), (5)", "SELECT id FROM users"):
        assert await blog.agree(f"INSERT INTO tasks (owner) {rows} RETURNING *") is not None
    await blog.executor.copy("tasks", pa.table({"owner": [7, 8]}))
    await blog.oracle.execute("INSERT INTO tasks (owner) VALUES (7), (8)")
    for rows, cause in [
        ("(owner, off) VALUES (1, 1)", "belongs on"),
        ("(off) VALUES (0)", "trigger"),
    ]:
        with pytest.raises(asyncexec.Error, match=cause):
            await blog.executor.run(f"INSERT INTO tasks {rows}")
    await blog.assert_same_rows("tasks")


async def test_a_missing_parent_is_postgresqls_error(blog):
    for sql in [
        "INSERT INTO users VALUES (30, 7)",
        "INSERT INTO posts VALUES (700, 1), (701, 99)",
        "INSERT INTO comments VALUES (700, 99)",
        "INSERT INTO likes VALUES (2, 99)",
        "INSERT INTO edits VALUES ('c', 11)",
        "INSERT INTO posts VALUES (700, NULL)",
        "UPDATE posts SET user_id = 99 WHERE id = 11",
        "DELETE FROM drafts WHERE post_id = 11",
    ]:
        with pytest.raises(asyncpg.PostgresError) as theirs:
            await blog.oracle.execute(sql)
        with pytest.raises(asyncexec.ShardError) as ours:
            await blog.executor.run(sql)
        for name in ("sqlstate", "message", "detail", "hint", "constraint_name", "table_name"):
            assert getattr(ours.value, name) == getattr(theirs.value, name), sql
    await blog.assert_same_rows("posts")


async def test_a_row_moves_to_its_new_parent(blog):
    for sql, *args in [
        ("UPDATE comments SET post_id = $1, body = $2 WHERE id = 1022 RETURNING *", 11, "y"),
        ("UPDATE comments SET post_id = 11, reply_to = NULL WHERE id = 1022",),
        ("UPDATE comments SET post_id = NULL, reply_to = 1022 WHERE id = 1031",),
        ("UPDATE edits SET post_id = 21 WHERE tag = 'a' RETURNING post_id",),
        (
            "MERGE INTO edits USING (VALUES ('b')) v(t) ON tag = t "
            "WHEN MATCHED THEN UPDATE SET post_id = 32",
        ),
    ]:
        assert await blog.agree(sql, *args) is not None, sql
    for table in ("comments", "edits"):
        await blog.assert_same_rows(table)


async def test_a_key_that_would_span_shards_is_refused(blog):
    for sql in [
        "INSERT INTO likes VALUES (1, 11), (1, 21)",
        "INSERT INTO tasks VALUES (0, 1)",
        "UPDATE posts SET user_id = 2 WHERE id = 11",
        "UPDATE tasks SET owner = 2 WHERE owner = 1",
    ]:
        with pytest.raises(asyncexec.UnsupportedError, match=r"cannot (span shards|move)"):
            await blog.executor.run(sql)
    with pytest.raises(asyncexec.UnsupportedError, match="cannot span shards"):
        async with blog.executor.transaction() as tx:
            await tx.run("INSERT INTO users VALUES (40, 1)")
            await tx.run("UPDATE tasks SET owner = 40 WHERE owner = 2")
    with pytest.raises(asyncexec.ShardError, match="Insert a parent before"):
        async with blog.executor.transaction() as tx:
            await tx.run("INSERT INTO comments VALUES (800, 800)")
            await tx.run("INSERT INTO posts VALUES (800, 1)")
    for table in TABLES:
        await blog.assert_same_rows(table)


async def test_a_doubt_about_the_parent(blog, connect):
    await blog.migrate("ALTER TABLE posts ALTER user_id SET DEFAULT 2")
    for rows in ["(id) VALUES (2)", "VALUES (3, DEFAULT), (4, DEFAULT)", "(id) SELECT 5"]:
        assert await blog.agree(f"INSERT INTO posts {rows} RETURNING *")
    await blog.executor.copy("posts", pa.table({"id": [6]}))
    assert await blog.shards[2].fetchval("SELECT count(*) FROM posts WHERE id < 10") == 5
    with pytest.raises(asyncexec.UnsupportedError, match="only a shard would compute"):
        await blog.executor.run("INSERT INTO posts VALUES (1, DEFAULT), (7, 1)")
    await blog.shards[0].execute("INSERT INTO users VALUES (1, 0)")
    with pytest.raises(asyncexec.UnsupportedError, match="several shards have"):
        await blog.executor.run("INSERT INTO posts VALUES (1, 1)")
    assert await blog.agree("INSERT INTO likes VALUES (1, 11) RETURNING *")
    follows = {"likes": "post_id", "drafts": "users"}
    told = await connect(blog.dsns, placements=[PLACEMENT | {"follows": follows}], writable=True)
    assert "Locate by posts\n" in await told.explain("INSERT INTO likes VALUES (1, 11)")
    with pytest.raises(asyncexec.ConfigurationError, match='"drafts" follows "users"'):
        await told.run("INSERT INTO drafts VALUES (11, 'z')")


ALONG_KEYS = [
    "SELECT name, score FROM users u JOIN posts p ON p.user_id = u.id",
    "SELECT u.id, count(c.id) FROM users u LEFT JOIN posts p ON p.user_id = u.id "
    "LEFT JOIN comments c ON c.post_id = p.id GROUP BY 1",
    "SELECT * FROM users u FULL JOIN tasks t ON t.owner = u.id",
    "SELECT * FROM users WHERE id IN (SELECT user_id FROM posts WHERE score > 5)",
    "SELECT * FROM users WHERE id NOT IN (SELECT user_id FROM posts)",
    "SELECT * FROM posts p WHERE NOT EXISTS (SELECT FROM comments WHERE post_id = p.id)",
    "SELECT id, (SELECT max(score) FROM posts WHERE user_id = u.id) FROM users u",
    "SELECT * FROM drafts JOIN edits USING (post_id, tag)",
    "SELECT * FROM drafts WHERE (tag, post_id) IN (SELECT tag, post_id FROM edits)",
    "SELECT * FROM drafts JOIN comments USING (post_id)",
    "SELECT * FROM users JOIN (SELECT user_id, sum(score) FROM posts GROUP BY 1) s ON id = user_id",
    "SELECT * FROM orgs o JOIN users u ON u.org = o.id JOIN tasks t ON t.org = u.org",
]
ACROSS_KEYS = [
    "SELECT count(*) FROM drafts JOIN edits USING (tag)",
    "SELECT count(*) FROM users u JOIN posts p ON p.score = u.id",
    "SELECT * FROM users WHERE id NOT IN (SELECT owner FROM tasks WHERE owner > 5 OR owner IS NULL)",
    "SELECT post_id, count(*) FROM users u LEFT JOIN posts p ON p.user_id = u.id "
    "LEFT JOIN comments c ON c.post_id = p.id GROUP BY 1",
]


async def test_a_join_along_a_key_stays_on_the_shards(blog):
    executor = blog.executor
    await assert_all_answered(blog.oracle, [(executor, sql) for sql in ALONG_KEYS + ACROSS_KEYS])
    for sql in ALONG_KEYS:
        assert (await executor.explain(sql)).count("ForeignScan") == 3, sql
    narrowed = f"{ALONG_KEYS[0]} JOIN comments c ON c.post_id = p.id WHERE u.org = 2"
    assert (await executor.explain(narrowed)).count("ForeignScan") == 1
    assert await blog.agree(narrowed)
    await blog.agree("UPDATE posts SET score = org FROM users u WHERE u.id = user_id")
    await blog.assert_same_rows("posts")


@pytest.mark.parametrize(
    "again", ["", "ALTER TABLE posts ADD FOREIGN KEY (user_id) REFERENCES users NOT VALID"]
)
async def test_a_plan_notices_that_its_key_no_longer_holds(blog, again):
    for _ in range(3):
        await blog.agree(ALONG_KEYS[0])
    for database in (blog.oracle, blog.shards[0]):
        await database.execute(
            "ALTER TABLE posts DROP CONSTRAINT posts_user_id_fkey;"
            f"INSERT INTO posts VALUES (900, 1, 900); {again}"
        )
    assert ("u1", 900) in await blog.agree(ALONG_KEYS[0])
