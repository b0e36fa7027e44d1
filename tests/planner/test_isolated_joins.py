"""`isolated="joins"`: one server's answer, as if the tenants' ids did not collide."""

import asyncio
import os
from pathlib import Path

import psycopg
import pytest
import uvloop
from sqlalchemy import (
    ForeignKey,
    ForeignKeyConstraint,
    NullPool,
    create_engine,
    event,
    func,
    select,
)
from sqlalchemy.dialects import postgresql
from sqlalchemy.orm import (
    DeclarativeBase,
    Session,
    joinedload,
    lazyload,
    mapped_column,
    relationship,
    selectinload,
    subqueryload,
)

import asyncexec
from tests.support import tenant_shop
from tests.support.random_tenant_queries import random_query
from tests.support.soak import SOAKING, share
from tests.support.tenant_shop import ID_SPAN, TENANTS, disagreement

_CORPUS = Path(__file__).parents[1] / "corpus" / "tenants" / "dashboard.sql"
DASHBOARD = [line for line in _CORPUS.read_text().splitlines() if not line.startswith("--")]


@pytest.fixture(scope="module")
def databases(cluster):
    """The oracle, the tenants as schemas, and each as a database."""
    scripts = [tenant_shop.ORACLE, tenant_shop.AS_SCHEMAS, *tenant_shop.AS_DATABASES]
    return [uvloop.run(cluster.create_database(f"joins{n}", s)) for n, s in enumerate(scripts)]


@pytest.fixture
async def one_server(databases, session):
    return await session(databases[0])


@pytest.fixture
async def schemas(databases, connect):
    shards = {name: {"dsn": databases[1], "schema": name} for name in TENANTS}
    return await connect(shards, isolated="joins", writable=True)


@pytest.fixture
async def apart(databases, connect):
    shards = dict(zip(TENANTS, databases[2:], strict=True))
    return (await connect(shards, replicated=["countries"])).using(isolated="joins")


async def assert_all_agree(one_server, cases):
    faults = [await disagreement(executor, one_server, sql) for executor, sql in cases]
    assert not any(faults), "\n".join(filter(None, faults))


async def test_a_dashboard(schemas, apart, one_server):
    cases = [(schemas, sql) for sql in share(DASHBOARD, 3, "schemas")]
    cases += ((apart, sql) for sql in share(DASHBOARD, 16, "databases"))
    await assert_all_agree(one_server, cases)


async def test_random_queries(schemas, apart, one_server):
    seeds = share(range(int(os.environ.get("ASYNCEXEC_SEEDS", 400))), 80, "joins")
    await assert_all_agree(one_server, [((schemas, apart)[n % 2], random_query(n)) for n in seeds])


async def test_an_id_keeps_its_tenant(schemas, one_server):
    each_user = "SELECT name, (SELECT count(*) FROM orders WHERE {}) FROM users u".format
    first = "(SELECT id FROM users ORDER BY id LIMIT 1)"
    queries = [
        "SELECT count(DISTINCT user_id * 2), count(DISTINCT (ARRAY[user_id])[1]), "
        "count(DISTINCT id / 1000), count(DISTINCT id - id) FROM orders",
        "SELECT count(DISTINCT x), count(DISTINCT y), count(DISTINCT n) FROM orders, LATERAL "
        "(VALUES (user_id)) v (x), unnest(ARRAY[agent_id]) WITH ORDINALITY a (y, n)",
        "SELECT count(DISTINCT p), max(r) FROM (SELECT lag(id) OVER (w ORDER BY total) p, "
        "dense_rank() OVER (ORDER BY user_id) r FROM orders WINDOW w AS (PARTITION BY user_id)) t",
        "SELECT (SELECT boss_id FROM users WHERE id = user_id) id, count(*) FROM orders GROUP BY 1",
        "SELECT count(DISTINCT d) FROM users u, LATERAL (SELECT jsonb_agg(id ORDER BY id) d "
        "FROM (SELECT * FROM orders WHERE user_id = u.id LIMIT 50) o) t",
        each_user("user_id BETWEEN u.id AND u.id"),
        each_user("CASE user_id WHEN u.id THEN true END OR agent_id - u.id = 0"),
        f"SELECT agent_id IS NOT DISTINCT FROM {first}, user_id > {first}, total FROM orders",
        "SELECT * FROM (orders JOIN visits USING (user_id)) j JOIN users ON users.id = j.user_id",
        "SELECT * FROM users JOIN spending ON user_id = id, generate_series(1, 2)",
    ]
    await assert_all_agree(one_server, [(schemas, sql) for sql in queries])


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id = mapped_column(postgresql.INTEGER, primary_key=True)
    name = mapped_column(postgresql.TEXT)
    orders = relationship("Order", back_populates="user")


class Order(Base):
    __tablename__ = "orders"
    id = mapped_column(postgresql.BIGINT, primary_key=True)
    user_id = mapped_column(ForeignKey("users.id"))
    total = mapped_column(postgresql.INTEGER)
    user = relationship(User, back_populates="orders")


def _sql_of(dsn, statements):
    """All that SQLAlchemy sends to run them, with the values written in."""
    engine = create_engine(dsn.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool)
    sent = []

    @event.listens_for(engine, "before_cursor_execute")
    def note(connection, cursor, sql, parameters, *_):
        sent.append(psycopg.ClientCursor(cursor.connection).mogrify(sql, parameters))

    for statement in statements:
        with Session(engine) as orm:
            orm.execute(statement).unique().all()
    return sent


async def test_sqlalchemy(schemas, one_server, databases):
    page, large = select(User).order_by(User.name).limit(10), Order.total > 200
    counts = select(Order.user_id, func.count().label("n")).group_by(Order.user_id).subquery()
    sent = _sql_of(
        databases[0],
        [
            page.options(joinedload(User.orders)),
            page.offset(3).options(subqueryload(User.orders)),
            select(Order).order_by(Order.total).limit(7).options(joinedload(Order.user)),
            select(User).join(User.orders).where(large).distinct(),
            select(func.count()).select_from(select(User).join(User.orders).distinct().subquery()),
            select(func.count()).select_from(page.subquery()),
            select(User).where(User.orders.any(large)),
            select(User).where(~User.orders.any()),
            select(Order).where(Order.user.has(User.name > "c")),
            select(User, counts.c.n).outerjoin(counts, counts.c.user_id == User.id),
        ],
    )
    # The ORM orders only by the parent's columns, so its children may come in any order.
    await assert_all_agree(one_server, [(schemas, f"SELECT * FROM ({sql}) t") for sql in sent])
    # Its second query lists ids, which name no tenant.
    _, children = _sql_of(databases[2], [page.options(selectinload(User.orders))])
    assert len(await schemas.only("t0").fetch(children)) == 12


class Spanning(DeclarativeBase):
    """Mapped as the docs say, for objects of several tenants."""

    tenant = mapped_column("_shard", postgresql.TEXT, primary_key=True)
    id = mapped_column(postgresql.INTEGER, primary_key=True)


class AnyUser(Spanning):
    __tablename__ = "users"
    name = mapped_column(postgresql.TEXT)
    orders = relationship("AnyOrder")


class AnyOrder(Spanning):
    __tablename__ = "orders"
    __table_args__ = (ForeignKeyConstraint(["_shard", "user_id"], ["users._shard", "users.id"]),)
    user_id = mapped_column(postgresql.INTEGER)
    total = mapped_column(postgresql.INTEGER)


def _totals(dsn, user, load):
    engine = create_engine(dsn.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool)
    with Session(engine) as orm:
        page = select(user).order_by(user.name).limit(12).options(load(user.orders))
        return [(u.name, sorted(o.total for o in u.orders)) for u in orm.scalars(page).unique()]


async def test_objects_of_several_tenants(schemas, serve, databases):
    dsn, expected = (await serve(schemas)).dsn, _totals(databases[0], User, selectinload)
    for load in (selectinload, joinedload, subqueryload, lazyload):
        assert await asyncio.to_thread(_totals, dsn, AnyUser, load) == expected


WRITES = [
    "UPDATE orders SET total = plan FROM users u WHERE u.id = user_id AND plan > 1 AND {orders}",
    "UPDATE users SET plan = (SELECT count(*) FROM orders WHERE user_id = users.id) WHERE {users}",
    "UPDATE users SET plan = (SELECT count(DISTINCT user_id) FROM orders) WHERE id IN "
    "(SELECT user_id FROM orders ORDER BY day, id LIMIT 6) AND {users}",
    "DELETE FROM orders WHERE NOT EXISTS (SELECT FROM items WHERE order_id = id) AND {orders}",
    "DELETE FROM orders USING spending s WHERE s.user_id = orders.user_id AND spent < 99 AND {orders}",
    "WITH gone AS (DELETE FROM orders WHERE status = 0 AND {orders} RETURNING user_id) "
    "SELECT name, count(*) FROM gone JOIN users ON id = user_id GROUP BY 1",
    "MERGE INTO users USING (SELECT user_id, max(status) AS top FROM orders GROUP BY 1) o "
    "ON user_id = id AND {users} WHEN MATCHED THEN UPDATE SET plan = top",
]


@pytest.mark.parametrize("chosen", [(0, 2), *[(1,)] * SOAKING])
async def test_writes(schemas, one_server, chosen):
    names, numbers = ", ".join(f"'t{n}'" for n in chosen), ", ".join(map(str, chosen))
    ours = {table: f"{table}._shard IN ({names})" for table in ("users", "orders")}
    theirs = {table: f"{table}.id % {ID_SPAN} IN ({numbers})" for table in ours}
    await one_server.execute("BEGIN")
    with pytest.raises(ZeroDivisionError):
        async with schemas.transaction() as tx:
            for sql in WRITES:
                expected = await one_server.fetch(sql.format(**theirs))
                assert sorted(await tx.fetch(sql.format(**ours))) == sorted(map(tuple, expected))
                await assert_all_agree(one_server, [(tx, "TABLE users"), (tx, "TABLE orders")])
            copied = "INSERT INTO visits ({}user_id, page) SELECT {}u.id, count(*) FROM users u "
            copied += "JOIN orders ON user_id = u.id GROUP BY {}u.id"
            await one_server.execute(copied.format("", "", ""))
            await tx.run(copied.format("_shard, ", "u._shard, ", "u._shard, "))
            await assert_all_agree(one_server, [(tx, "TABLE visits")])
            raise ZeroDivisionError


async def test_a_write_names_its_tenants(databases, connect):
    shards = dict(zip(TENANTS, databases[2:], strict=True))
    executor = await connect(shards, isolated="joins", writable=True)
    with pytest.raises(asyncexec.PlanError, match="in every tenant"):
        await executor.run("DELETE FROM visits WHERE user_id = 1")


async def test_work_stays_in_the_tenants(apart):
    for sql, scans in [
        ("SELECT name, total FROM users u LEFT JOIN orders ON user_id = u.id", 3),
        ("SELECT name FROM users WHERE id NOT IN (SELECT user_id FROM orders)", 3),
        (next(sql for sql in DASHBOARD if "RECURSIVE" in sql), 3),
        ("SELECT * FROM users u JOIN spending ON user_id = id WHERE u._shard = 't1'", 1),
        ("SELECT * FROM users WHERE _shard = 't1' AND id IN (SELECT user_id FROM orders)", 1),
        ("SELECT array_agg(DISTINCT user_id) FROM orders WHERE _shard = 't1'", 1),
    ]:
        plan = await apart.explain(sql)
        assert plan.count("ForeignScan") == scans and "Evaluate" not in plan, plan
    assert "count(DISTINCT id)" in await apart.explain("SELECT count(DISTINCT id) FROM orders")


async def test_rows_of_different_tenants_never_pair(schemas):
    users = [5, 6, 7]
    for sql in [
        "SELECT count(*) FROM users a, users b",
        "SELECT count(*) FROM users a JOIN users b ON a.name <> b.name OR a.name = b.name",
    ]:
        assert await schemas.fetchval(sql) == sum(n * n for n in users)
    named = "SELECT count(*) FROM t0.users a JOIN t2.users b USING (id)"
    assert await schemas.fetchval(named) == users[0]
    page = "SELECT count(*) FROM (SELECT id FROM users LIMIT 2) t"
    assert await schemas.fetchval(page) == 2
    assert await schemas.using(isolated=True).fetchval(page) == 2 * len(TENANTS)


async def test_what_cannot_be_told_apart_is_refused(schemas):
    for sql in [
        "SELECT array_agg(DISTINCT user_id) FROM orders",
        "SELECT row_to_json(t) FROM (SELECT id FROM users) t JOIN orders ON user_id = t.id",
        "SELECT * FROM (users JOIN visits ON user_id = id) j (a, b)",
        "SELECT FROM users WHERE id IN (SELECT unnest(array_agg(user_id)) FROM orders)",
        "SELECT FROM users, (SELECT ARRAY(SELECT user_id FROM orders) a) t WHERE id = ANY(a)",
        "SELECT DISTINCT lag(user_id) OVER (ORDER BY total) FROM orders",
        "SELECT FROM orders WHERE user_id = coalesce((SELECT id FROM users LIMIT 1), 0)",
        "SELECT id FROM users EXCEPT SELECT 1",
    ]:
        with pytest.raises(asyncexec.UnsupportedError, match='isolated="joins"'):
            await schemas.run(sql)
    assert await schemas.fetchval("SELECT array_agg(DISTINCT _shard) FROM users") == [*TENANTS]
    with pytest.raises(asyncexec.PlanError, match="42703"):
        await schemas.run("SELECT FROM users JOIN orders USING (name)")
    with pytest.raises(asyncexec.ConfigurationError, match='or "joins"'):
        schemas.using(isolated="join")


async def test_a_new_foreign_key_is_noticed(connect, new_database, session):
    script = "CREATE SCHEMA {0} CREATE TABLE p (id int PRIMARY KEY) CREATE TABLE c (p int);"
    script += "INSERT INTO {0}.p VALUES (1); INSERT INTO {0}.c VALUES (1);"
    dsn = await new_database(script.format("a") + script.format("b"))
    executor = await connect({n: {"dsn": dsn, "schema": n} for n in "ab"}, isolated="joins")
    for _ in range(3):
        assert await executor.fetchval("SELECT count(DISTINCT p) FROM c") == 1
    key = "ALTER TABLE {0}.c ADD FOREIGN KEY (p) REFERENCES {0}.p;"
    await (await session(dsn)).execute(key.format("a") + key.format("b"))
    assert await executor.fetchval("SELECT count(DISTINCT p) FROM c") == 2
