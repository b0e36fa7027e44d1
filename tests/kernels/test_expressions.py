"""Filter and Project against the server: the same values, types and errors."""

import datetime
import random
from decimal import Decimal

import asyncpg
import pytest

import asyncexec
from asyncexec.nodes import Filter, ForeignScan, Project
from tests.support import random_values
from tests.support.servers import gather
from tests.support.soak import SOAKING

EXPRESSIONS = """
quantity + 1, id * quantity, id / quantity, -id % 7, -quantity, 2147483648 + id
total * 1.19, total / 3, total / quantity, total % 7, 1.0 / id, id - total, -total, 1e3 * id
weight * 2, weight / 3 + total, id::float4 * weight::float4, weight::int, total::int8
weight::numeric, total::float8, total::text, '5'::int + id, reference::text, gift::text
total > 500, total = 77.17, quantity IN (1, 2, NULL), quantity NOT IN (1, 2), weight <= '12.5'
status < 'paid', status || '-' || id, status LIKE 'p_id', status NOT LIKE '%o%', 'a%' LIKE 'a\\%'
id::text LIKE quantity || '%', round(total, 1), round(total / 3), round(id, -1), abs(500 - total)
gift AND quantity > 4, gift OR quantity > 4, NOT gift, gift IS NOT FALSE, gift IS UNKNOWN
quantity BETWEEN 2 AND 4, total NOT BETWEEN 1 AND 500, status IS DISTINCT FROM 'paid'
total IS NULL, quantity IS NOT DISTINCT FROM product_id, gift = 'yes', NULL, 'x', true
coalesce(total, 0), coalesce(status, 'none'), coalesce(quantity, id), nullif(quantity, 3)
CASE WHEN gift THEN total WHEN quantity > 3 THEN 1 END
CASE status WHEN 'paid' THEN 'y' ELSE status END
CASE WHEN quantity <> 3 THEN 10 / (quantity - 3) END, quantity = 3 OR 10 / (quantity - 3) > 1
placed > '2024-06-01 00:00+02', placed < 'infinity', reference = 'c4ca4238a0b923820dcc509a6f75849b'
""".strip().splitlines()


def split_list(targets):
    depth, items = 0, [""]
    for character in targets:
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return items


@pytest.mark.parametrize("targets", EXPRESSIONS)
async def test_projections(executor, oracle, targets):
    source = "SELECT * FROM orders WHERE id < 400"
    result = await executor.run(Project(gather(source), ["id", *split_list(targets)]))
    await oracle.check(result, f"SELECT id, {targets} FROM ({source}) t")


@pytest.mark.parametrize("operator", ["+", "-", "*", "/", "%", "<", "="])
@pytest.mark.parametrize(
    "types",
    [
        ("int2", "int2"),
        ("int4", "int8"),
        ("numeric", "numeric"),
        ("numeric(12,2)", "numeric(17,9)"),
        ("numeric(38,0)", "int8"),
        ("float4", "float4"),
        ("float8", "numeric"),
    ],
    ids=str,
)
@pytest.mark.one_in(2)
async def test_operators_on_awkward_numbers(executor, oracle, operator, types):
    rng = random.Random(repr((operator, types)))
    source = f"SELECT $1::text::{types[0]} AS a, $2::text::{types[1]} AS b"
    for _ in range(40 if SOAKING else 15):
        args = [random_values.value(rng, name) for name in types]
        plan = Project(ForeignScan("s0", source, args), [f"a {operator} b"])
        sql = f"SELECT a {operator} b FROM ({source}) t"
        try:
            await oracle.connection.fetch(sql, *args)
        except asyncpg.PostgresError as expected:
            with pytest.raises(asyncexec.Error) as raised:
                await executor.run(plan)
            assert raised.value.sqlstate == expected.sqlstate, args
        else:
            await oracle.check(await executor.run(plan), sql, *args)


@pytest.mark.parametrize(
    ("condition", "args"),
    [
        ("tier > 'basic' AND name <> 'Bob 4'", []),
        ("joined >= $1 AND balance < $2", [datetime.date(2021, 1, 1), Decimal("100.5")]),
        ("country = $1 OR id = $2 OR $3", ["DE", 3, None]),
        ("joined < $1", [datetime.date.max]),
    ],
)
async def test_filters(executor, oracle, condition, args):
    result = await executor.run(Filter(gather("SELECT * FROM customers"), condition, args))
    await oracle.check(result, f"SELECT * FROM customers WHERE {condition}", *args)


async def test_names_from_a_dict_stay_text(executor):
    plan = Project(ForeignScan("s0", 'SELECT 1 AS "A"'), {'x", y': '"A" + 1 -- note'})
    assert [dict(row) for row in (await executor.run(plan)).rows()] == [{'x", y': 2}]


@pytest.mark.parametrize(
    ("condition", "error", "message"),
    [
        ("idd > 1", asyncexec.PlanError, 'did you mean "id"'),
        ("id >", asyncexec.PlanError, "syntax error"),
        ("id > 1; SELECT 1", asyncexec.PlanError, "one expression"),
        ("id", asyncexec.PlanError, "must be boolean"),
        ("id = name", asyncexec.PlanError, "mixes integer and text"),
        ("id = $1", asyncexec.PlanError, r"no parameter \$1"),
        ("1" + " + 1" * 200 + " > 0", asyncexec.PlanError, "at most 100 deep"),
        ("1" + "+1" * 9000 + " > 0", asyncexec.PlanError, "deep"),
        ("id = 'x'", asyncexec.DataError, "invalid input"),
        ("tier = 'gold'", asyncexec.DataError, "invalid input"),
        ("lower(name) = 'x'", asyncexec.UnsupportedError, "cases of letters"),
        ("initcap(name) = 'x'", asyncexec.UnsupportedError, r"initcap\(text\)"),
        ("joined::timestamptz IS NULL", asyncexec.UnsupportedError, "settings"),
        ("name < 'm'", asyncexec.UnsupportedError, "collation"),
        ("team = 'red'", asyncexec.UnsupportedError, "caseless"),
        ("joined > '01/02/2020'", asyncexec.UnsupportedError, "only a server"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_bad_conditions(executor, condition, error, message):
    with pytest.raises(error, match=message):
        await executor.run(Filter(gather("SELECT * FROM customers"), condition))
