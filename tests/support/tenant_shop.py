"""Tenants whose ids collide, and an oracle that holds all their rows with ids that do not.

The oracle's ids are `ID_SPAN * id + the tenant's number`.
"""

import random
from datetime import date, timedelta

from tests.support.servers import assert_same_rows
from tests.support.sql import answer, is_ordered, oracle_answer

TENANTS = ("t0", "t1", "t2")
ID_SPAN = 10
SHARED = """
CREATE TABLE public.countries (code text PRIMARY KEY, region text);
INSERT INTO public.countries VALUES ('de', 'eu'), ('fr', 'eu'), ('us', 'am'), ('jp', 'as');
"""
TABLES = """
CREATE TABLE users (id int PRIMARY KEY, name text COLLATE "C" NOT NULL, plan int,
    country text REFERENCES public.countries, boss_id int REFERENCES users);
CREATE TABLE products (id int PRIMARY KEY, category int NOT NULL, price int NOT NULL);
CREATE TABLE orders (id int8 PRIMARY KEY, user_id int NOT NULL REFERENCES users, status int,
    day date NOT NULL, total int NOT NULL, agent_id int REFERENCES users);
CREATE TABLE items (order_id int8 REFERENCES orders ON DELETE CASCADE, line int,
    product_id int NOT NULL REFERENCES products, quantity int, PRIMARY KEY (order_id, line));
CREATE TABLE visits (user_id int, page int);
CREATE VIEW spending AS SELECT user_id, sum(total) AS spent FROM orders GROUP BY 1;
CREATE VIEW best AS SELECT max(total) AS total FROM orders;
"""


def rows_of(number, *, apart):
    """One tenant's INSERTs. Names and totals are unique among all the tenants."""
    rng = random.Random(number)

    def key(value):
        return ID_SPAN * value + number if apart and value else value

    def some(count, *, nullable=False):
        return key(rng.choice([*range(1, count + 1), *[None] * (count // 2 * nullable)]))

    users, orders = 5 + number, 12 + 2 * number
    totals = rng.sample(range(100), orders)
    tables = {
        "users": [
            (
                key(n),
                f"{rng.choice('abcdef')}{n}{number}",
                rng.choice([1, 2, 3, None]),
                rng.choice(["de", "fr", "us", None]),
                some(n - 1, nullable=True) if n > 1 else None,
            )
            for n in range(1, users + 1)
        ],
        "products": [(key(n), rng.randrange(3), rng.randrange(50)) for n in range(1, 5)],
        "orders": [
            (
                key(n),
                some(users - 1),
                rng.choice([0, 1, 2, None]),
                str(date(2030, 1, 1) + timedelta(rng.randrange(5))),
                3 * totals[n - 1] + number,
                some(3, nullable=True),
            )
            for n in range(1, orders + 1)
        ],
        "items": [
            (key(n), line, some(4), rng.randrange(1, 5))
            for n in range(1, orders + 1)
            for line in range(rng.randrange(3))
        ],
        "visits": [(some(users), rng.randrange(3)) for _ in range(6)],
    }
    return "".join(
        f"INSERT INTO {name} VALUES {', '.join(map(repr, rows))};".replace("None", "NULL")
        for name, rows in tables.items()
    )


ORACLE = SHARED + TABLES + "".join(rows_of(n, apart=True) for n in range(len(TENANTS)))
AS_SCHEMAS = SHARED + "".join(
    f"CREATE SCHEMA {name}; SET search_path = {name}; {TABLES} {rows_of(n, apart=False)}"
    for n, name in enumerate(TENANTS)
)
AS_DATABASES = [SHARED + TABLES + rows_of(n, apart=False) for n in range(len(TENANTS))]


async def disagreement(executor, oracle, sql, *args):
    """None if the tenants give the oracle's answer. Outputs whose names end in "id" hold ids."""
    expected = await oracle_answer(oracle, sql, *args)
    assert not isinstance(expected, str), f"{sql} raised {expected}"
    names, rows = expected
    ids = [name.rstrip("_0123456789").endswith("id") for name in names]
    rows = [
        tuple(v // ID_SPAN if is_id and v else v for v, is_id in zip(row, ids, strict=True))
        for row in rows
    ]
    try:
        columns, found = await answer(executor, sql, *args)
    except Exception as error:
        return f"{sql}\n  raised {error!r} {error}"
    try:
        assert columns == names
        assert_same_rows(found, rows, ordered=is_ordered(sql))
    except AssertionError:
        return f"{sql}\n  gave {len(found)}: {found[:4]}\n  not {len(rows)}: {rows[:4]}"
    return None
