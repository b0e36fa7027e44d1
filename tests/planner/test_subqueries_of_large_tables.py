"""Uncorrelated subqueries that are joined, since too many rows would be sent to meet them."""

import random

import pytest

from asyncexec.planner.estimates import groups
from asyncexec.planner.joins import mark_join
from tests.support.soak import share
from tests.support.spilling import SMALL
from tests.support.sql import PLACED, assert_all_answered, without_rules

# With NULLs on either side, repeats, no rows, and types that a join must not take.
TESTS = [
    ("o.product_id", "SELECT quantity FROM orders"),
    ("o.product_id", "SELECT quantity * 2 FROM orders WHERE quantity IS NOT NULL"),
    ("o.quantity", "SELECT nullif(product_id, 3) FROM orders WHERE product_id % 2 = 1"),
    ("o.quantity", "SELECT product_id FROM orders WHERE id + 1 < 0"),
    ("o.id", "SELECT max(id) FROM orders GROUP BY product_id"),
    ("o.id", "SELECT id FROM orders ORDER BY total, id LIMIT 300"),
    ("o.status", "SELECT status FROM orders WHERE status <> 'paid'"),
    ("o.total", "SELECT total * 2.0 FROM orders WHERE total IS NOT NULL"),
    ("o.weight", "SELECT quantity FROM orders"),
    ("o.quantity + 1", "SELECT product_id FROM orders"),
]
ROWS = [
    *["orders o"] * 3,
    "orders o JOIN products p ON p.id = o.product_id",
    "products p LEFT JOIN orders o ON p.id = o.product_id AND o.id < 30",
    "products p FULL JOIN orders o ON p.id = o.id",
    "(SELECT * FROM orders ORDER BY id LIMIT 200) o",
    "orders o, LATERAL (SELECT count(*) FROM products p WHERE p.id < o.quantity) l",
]
VALUES = ["avg(total) FROM orders", "total FROM orders WHERE id = 7", "1 FROM orders WHERE id < 0"]


@pytest.fixture(autouse=True)
def large(monkeypatch):
    monkeypatch.setattr(groups, "MIN_COSTLY_GROUPS", 1)
    monkeypatch.setattr(mark_join, "MIN_COSTLY_GROUPS", 1)


def random_query(rng):
    column, listed = rng.choice(TESTS)
    test = f"{column} {rng.choice(['IN', 'IN', 'NOT IN', '<> ALL', '> ANY'])} ({listed})"
    rows, value = rng.choice(ROWS), f"(SELECT {rng.choice(VALUES)})"
    key = rng.choice(["o.product_id", "o.customer_id", "o.status, o.gift"])
    return rng.choice(
        [
            f"SELECT o.id, {test} FROM {rows}",
            f"SELECT {test} AS t, count(*) FROM {rows} GROUP BY {rng.choice(['1', 'ROLLUP (1)'])}",
            f"SELECT {key}, count(*) FILTER (WHERE {test}) FROM {rows} GROUP BY {key}",
            f"SELECT count(*), sum(CASE WHEN {test} THEN o.id END) FROM {rows}",
            f"SELECT count(*) FROM {rows} WHERE o.gift OR {test}",
            f"SELECT {column}, {test} FROM {rows} WHERE o.gift OR {test} GROUP BY 1",
            f"SELECT {column}, count(*) FROM {rows} GROUP BY 1 HAVING {test}",
            f"SELECT o.id, count(*) FILTER (WHERE {test}) OVER (ORDER BY o.id) FROM {rows}",
            f"SELECT {key} FROM {rows} GROUP BY {key} HAVING avg(o.total) > {value}",
            f"SELECT {key}, sum(o.total) - {value} FROM {rows} GROUP BY {key} HAVING count(*) > 1",
        ]
    )


@pytest.mark.slow
async def test_random_ones_agree_with_the_oracle(connect, oracle):
    variants = [
        await connect(**PLACED),
        without_rules(await connect(**PLACED, memory_limit=SMALL * 16), "broadcast"),
    ]
    seeds = share(range(200), 20, "large subqueries")
    cases = [(variants[seed % 2], random_query(random.Random(seed))) for seed in seeds]
    await assert_all_answered(oracle.connection, cases)


@pytest.mark.needs_rule("plan_joins")
@pytest.mark.needs_rule("decorrelate")
async def test_no_server_searches_a_long_list_for_each_row(connect):
    executor = await connect(**PLACED)
    test = "id IN (SELECT product_id FROM orders)"
    plan = await executor.explain(f"SELECT count(*) FILTER (WHERE {test}) FROM orders")
    assert " IN (" not in str(plan)
