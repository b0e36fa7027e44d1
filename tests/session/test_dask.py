import datetime
import os
import pickle
import time

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa
from distributed import Client, LocalCluster

from asyncexec import Error, PlanError, QueryTimeout, ShardError, sync
from asyncexec.dask import read_sql
from asyncexec.nodes import Append, ForeignScan

PLACED = [{"keys": {"customers": "id", "orders": "customer_id"}, "method": "modulo"}]


def assert_same(frame, result, *, ordered=False, **options):
    """Computed in this process, which is enough wherever the workers are not the point."""
    ours, theirs = frame.compute(scheduler="sync"), result.to_pandas(**options)
    assert frame.map_partitions(lambda part: part).dtypes.equals(frame.dtypes)
    assert ours.dtypes.equals(frame.dtypes)
    assert list(map(str, ours.dtypes)) == [
        str(t).replace("string[pyarrow]", "string") for t in theirs.dtypes
    ]
    ours, theirs = (
        list(map(repr, pa.table(side).select(result.columns).to_pylist()))
        for side in (ours, theirs)
    )
    assert ours == theirs if ordered else sorted(ours) == sorted(theirs)


@pytest.fixture
async def executor(connect):
    return await connect(placements=PLACED, replicated=["countries"])


@pytest.mark.slow
def test_worker_processes_read_from_the_shards(cluster, dsns, tmp_path, capfd):
    def password():
        (tmp_path / str(os.getpid())).touch()
        return secret

    secret = cluster.password
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path / "dask",
            env={"TZ": "Asia/Tokyo"},
        ) as workers,
        Client(workers) as client,
        sync.connect(dsns, password=password) as executor,
    ):
        client.run(time.tzset)
        sockets = [
            s
            for p in [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
            for s in p.net_connections()
        ]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
        sql = "SELECT *, now() AS at FROM orders WHERE placed >= $1"
        since = datetime.datetime(2024, 2, 1)
        orders = read_sql(executor, sql, since)
        assert orders.npartitions == 3
        revenue = orders.groupby("status").total.sum().compute().to_dict()
        sums = "SELECT status, sum(total) FROM orders WHERE placed >= $1 AND status > '' GROUP BY 1"
        assert revenue == dict(executor.fetch(sums, since))
        assert orders["at"].nunique().compute() == 1
        groups = "SELECT product_id, count(*), now() FROM orders WHERE placed >= $1 GROUP BY 1"
        hashed = read_sql(executor, groups, since, npartitions=2).compute()
        assert sorted(hashed["count"]) == sorted(row[1] for row in executor.fetch(groups, since))
        assert hashed["now"].nunique() == 1

        customers = read_sql(executor, "SELECT id AS customer_id, tags, joined FROM customers")
        orders, customers = client.persist([orders, customers])
        shuffled = orders.merge(customers.drop(columns="tags"), broadcast=False).compute()
        kept = orders.merge(customers, broadcast=False, shuffle_method="tasks").compute()
        assert kept.dtypes.to_dict() == {**orders.dtypes, **customers.dtypes}
        assert customers["joined"].max().compute() == executor.fetchval(
            "SELECT max(joined) FROM customers"
        )
        assert shuffled["total"].sum() == orders["total"].sum().compute()
        assert shuffled.dtypes.drop(["joined", "total"]).equals(orders.dtypes.drop("total"))

        count = "SELECT count(*) AS n FROM orders WHERE placed >= $1"
        assert read_sql(executor, count, since).compute()["n"][0] == executor.fetchval(count, since)

        pids = client.run(os.getpid)
        for address, pid in pids.items():
            client.compute(
                read_sql(executor, "SELECT code FROM countries"), workers=[address]
            ).result()
            assert pid != os.getpid() and (tmp_path / str(pid)).exists()
        assert len(pids) == 2

        with sync.connect(dsns) as plain, pytest.raises(ShardError, match="by zero") as failure:
            read_sql(plain, "SELECT 1 / (id - 7) AS n FROM customers").compute()
        assert failure.value.shard == "s1" and failure.value.sqlstate == "22012"
        assert secret not in f"{client.get_worker_logs()}{capfd.readouterr()}"


@pytest.mark.parametrize(
    ("sql", "args", "partitions"),
    [
        ("SELECT * FROM paid_orders WHERE id < 500", (), 3),
        ("SELECT _shard, id, tier, tags, profile, joined FROM customers WHERE id > $1", (298,), 3),
        ("SELECT id, raw, share, clock, address FROM exotic WHERE raw <> $1", (b"\\",), 3),
        ("SELECT id FROM orders WHERE customer_id = ANY($1)", ([3, 4],), 2),
        ("SELECT id FROM orders WHERE false", (), 3),
        ("SELECT customer_id, count(*) FROM orders GROUP BY 1", (), 3),
        ("SELECT o.id, name FROM orders o JOIN customers c ON c.id = customer_id", (), 3),
        ("SELECT * FROM countries", (), 1),
        ("SELECT status, count(*) FROM orders WHERE id > $1 GROUP BY 1", (9,), 1),
        ("SELECT count(*) FROM orders WHERE customer_id = ANY($1)", ([3, 4],), 1),
        ("SELECT id FROM orders WHERE total > (SELECT avg(total) FROM orders)", (), 1),
        ("SELECT o.id, title FROM orders o JOIN products p ON p.id = product_id", (), 4),
        ("SELECT product_id, count(*) FROM orders WHERE id > $1 GROUP BY 1", (9,), 4),
        ("SELECT id, rank() OVER (ORDER BY total) FROM orders", (), 1),
        ("SELECT id, name FROM customers ORDER BY name, id", (), 1),
        ("SELECT id FROM orders ORDER BY id DESC LIMIT $1", (5,), 1),
    ],
)
@pytest.mark.one_in(4)
async def test_the_answer_is_the_executors(executor, sql, args, partitions):
    frame = read_sql(executor, sql, *args)
    assert frame.npartitions == partitions
    assert_same(frame, await executor.run(sql, *args), ordered=" ORDER BY" in sql)


async def test_statements_plans_and_restricted_executors(executor):
    statement = (
        sa.select(sa.column("id")).select_from(sa.table("orders")).where(sa.column("id") < 9)
    )
    halves = Append(
        [ForeignScan("s0", "SELECT id FROM orders WHERE id % 2 = $1", [n]) for n in (0, 1)]
    )
    unbound = await executor.plan("SELECT id FROM orders WHERE id < $1")
    bound = await executor.plan("SELECT id FROM orders WHERE id < $1 ORDER BY id", 9)
    for source, query, args, partitions in [
        (executor, statement, (), 3),
        (executor, halves, (), 2),
        (executor, unbound, (9,), 3),
        (executor, bound, (), 1),
        (executor.only("s1", "s2"), "SELECT id FROM customers", (), 2),
        (executor.only("s1", "s2"), "SELECT count(*) FROM customers", (), 1),
    ]:
        frame = read_sql(source, query, *args)
        assert frame.npartitions == partitions
        assert_same(frame, await source.run(query, *args))


async def test_a_query_over_files(connect, tmp_path):
    pq.write_table(pa.table({"id": [-1, -2]}), tmp_path / "old.parquet")
    executor = await connect(files={"old": tmp_path / "*.parquet", "new": pa.table({"id": [0]})})
    sql = "SELECT id FROM products UNION ALL TABLE old UNION ALL TABLE new"
    for count in (1, 2):
        frame = pickle.loads(pickle.dumps(read_sql(executor, sql, npartitions=count)))
        assert frame.npartitions == count
        assert_same(frame, await executor.run(sql))


async def test_tenants_and_settings(server, cluster, new_database):
    def tenant(name, number):
        return f"""CREATE SCHEMA {name}; CREATE TYPE {name}.mood AS ENUM ('ok');
                   CREATE TABLE {name}.t AS SELECT {number} AS id, 'ok'::{name}.mood AS mood,
                                                   timestamptz '2024-01-01 23:00Z' AS at;"""

    first = await new_database(tenant("t_a", 1) + tenant("t_b", 2))
    second = await new_database(tenant("t_c", 3))
    await cluster.execute(f"ALTER DATABASE {second.rpartition('/')[2]} SET TimeZone = 'Asia/Tokyo'")
    sql = "SELECT _shard, id, mood, at::date AS day FROM t"
    with sync.connect(discover=[{"dsn": d, "schemas": "t_*"} for d in (first, second)]) as executor:
        for fuse, partitions in [(True, 2), (False, 3)]:
            frame = read_sql(executor, sql, fuse=fuse)
            assert frame.npartitions == partitions
            assert_same(frame, executor.run(sql))
            assert set(frame["day"].compute(scheduler="sync")) == {datetime.date(2024, 1, 1)}
        sql = "SELECT mood, at::date AS day, count(*) FROM t GROUP BY 1, 2"
        assert_same(read_sql(executor, sql, npartitions=2), executor.run(sql))
    with sync.connect([first], settings={"TimeZone": "Asia/Tokyo"}) as executor:
        days = read_sql(executor, "SELECT at::date AS day FROM t_a.t").compute(scheduler="sync")
        assert list(days["day"]) == [datetime.date(2024, 1, 2)]


async def test_a_numeric_with_no_scale_needs_a_type(executor):
    sql = "SELECT customer_id, sum(total) AS spent FROM orders WHERE id < 99 GROUP BY 1"
    with pytest.raises(PlanError, match='"spent" is a numeric with no scale'):
        read_sql(executor, sql)
    for numeric in (pa.decimal128(18, 2), pa.float64()):
        frame = read_sql(executor, sql, numeric=numeric)
        assert_same(frame, await executor.run(sql), numeric=numeric)


async def test_a_task_shows_no_password_and_knows_one_shard(executor, cluster):
    frame, again = (read_sql(executor, "SELECT id FROM orders") for _ in range(2))
    graph = dict(frame.optimize().dask)
    shown = f"{frame!r} {frame.expr!r} {frame.expr.operands} {graph} {frame.expr.tree_repr()}"
    assert cluster.password not in shown
    assert frame._name != again._name
    for task in map(pickle.dumps, graph.values()):
        assert sum(database in task for database in (b"shard0", b"shard1", b"shard2")) == 1


async def test_it_never_writes_or_misreads(connect, new_database):
    dsn = await new_database(
        """CREATE TABLE t AS SELECT 1 AS a;
           CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM t RETURNING a'"""
    )
    executor = await connect([dsn], writable=True)
    for query in (
        "DELETE FROM t RETURNING a",
        ForeignScan("s0", "DELETE FROM t RETURNING a"),
        "SELECT wipe()",
    ):
        with pytest.raises(Error, match="read-only"):
            read_sql(executor, query).compute(scheduler="sync")
    assert await executor.fetchval("SELECT count(*) FROM t") == 1
    frames = [read_sql(executor, q) for q in ("SELECT a FROM t", ForeignScan("s0", "TABLE t"))]
    frames.append(read_sql(executor, "SELECT DISTINCT a FROM t", npartitions=2))
    await executor.each("ALTER TABLE t ALTER a TYPE text")
    for frame in frames:
        with pytest.raises(PlanError, match="call read_sql again"):
            frame.compute(scheduler="sync")


async def test_mistakes_are_named(executor, dsns):
    for source, query, message in [
        (dsns[0], "SELECT 1", "takes an executor first, not str"),
        (executor, "SELECT id, id FROM orders", '2 columns are named "id"'),
        (executor, "SELECT FROM orders", "at least one column"),
        (executor, "EXPLAIN SELECT 1", "takes a query"),
        (executor, "SELECT id FROM orders WHERE id = $1", "takes 1 parameter"),
        (executor, "SELECT nope FROM orders", '"nope" does not exist'),
    ]:
        with pytest.raises(Error, match=message):
            read_sql(source, query)
    for count in (0, 2.0, True):
        with pytest.raises(Error, match="npartitions must be a whole number"):
            read_sql(executor, "SELECT 1", npartitions=count)
    slow = read_sql(executor, ForeignScan("s0", "SELECT 1 AS a FROM pg_sleep(60)"), timeout=2)
    with pytest.raises(QueryTimeout):
        slow.compute(scheduler="sync")
