"""A function of the user's runs wherever that gives one server's answer."""

from pathlib import Path

import pytest

import asyncexec
from tests.support.sql import assert_all_answered

HERE = Path(__file__).parent
SCHEMA = (HERE / "schema.sql").read_text()
ANSWERED = [s for s in (HERE / "answered.sql").read_text().splitlines() if not s.startswith("--")]
KEYS = {"customers": "id", "orders": "customer_id", "visits": "customer_id"}
OPTIONS = {
    "replicated": ["rates", "private.flags"],
    "placements": [
        {"keys": KEYS, "method": "modulo"},
        {"keys": {"products": "id"}, "method": "modulo"},
    ],
}
REFUSED = {
    "SELECT share(3)": 'share() reads "orders"',
    "SELECT share(id) FROM customers WHERE id = 3": 'share() reads "orders"',
    "SELECT next_one(id) FROM customers": 'next_one() reads "customers"',
    "SELECT depth(8)": 'depth() reads "customers"',
    "SELECT rows_in('orders')": "builds with EXECUTE",
    "SELECT by_default()": 'by_default() reads "orders"',
    "SELECT of_all()": 'of_all() reads "orders"',
    "SELECT all_sold(id) FROM products": 'all_sold() reads "orders"',
    "SELECT @# id FROM products": 'reads the sharded table "orders"',
    "SELECT id::popular FROM products": 'reads the sharded table "orders"',
    "SELECT ROW(id)::product_ref::bigint FROM products": 'reads the sharded table "orders"',
    "SELECT h.* FROM customers c, history(c.referrer) h": 'history() reads "orders"',
    "SELECT forget()": 'forget() uses "visits"',
    "SELECT devalue()": 'writes the replicated table "rates"',
    "SELECT visit(1, 'a'), visit(2, 'b')": "visit() ",
    "SELECT visit(id, 'a') FROM customers ORDER BY id LIMIT 2": "visit() writes",
    "SELECT visit(referrer, 'a') FROM customers": "visit() uses",
}
WRITES = [
    "SELECT visit(4, 'a')",
    "SELECT * FROM visit(5, 'b')",
    "SELECT id, visit(id, 'c') FROM customers WHERE id > 3",
    "SELECT sum(visit(id, 'd')) FROM customers",
    "UPDATE orders SET total = in_eur(total, 'usd') + fib(3) WHERE is_big(customer_id) IS NOT NULL",
    "UPDATE rates SET rate = sold(2) WHERE code = 'gbp'",
    "INSERT INTO visits VALUES (1, slug('a1b')), (2, spent(3))",
    "INSERT INTO visits SELECT id, balance(id) FROM customers",
    "DELETE FROM visits WHERE spent(customer_id) > 130",
]


@pytest.fixture
async def shop(fleet):
    made = await fleet(SCHEMA, **OPTIONS)
    yield made
    await made.migrate("DROP SCHEMA private CASCADE")


async def test_calls_are_answered_or_refused(shop):
    await assert_all_answered(shop.oracle, [(shop.executor, sql) for sql in ANSWERED])
    for sql, reason in REFUSED.items():
        with pytest.raises(asyncexec.UnsupportedError) as refused:
            await shop.executor.run(sql)
        assert reason in refused.value.message, sql
    for sql in WRITES:
        assert await shop.agree(sql) is not None, sql
    for table in ("visits", "customers", "orders"):
        await shop.assert_same_rows(table)
