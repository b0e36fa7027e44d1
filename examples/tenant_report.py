"""A report over a schema for each tenant, from a plain script. The tenants' ids collide."""

import asyncio

import asyncexec
from asyncexec.testing import Cluster

TENANT = """
CREATE SCHEMA {name};
CREATE TABLE {name}.users AS
    SELECT id, (ARRAY['free', 'team'])[1 + id % 2] AS plan FROM generate_series(1, {users}) id;
CREATE TABLE {name}.invoices AS
    SELECT 1 + n % {users} AS user_id, (n * 2.5)::numeric(8, 2) AS amount, n % 3 > 0 AS paid
    FROM generate_series(1, {users} * 3) n;
"""
PLANS = "CREATE TABLE plans (plan, seats) AS VALUES ('free', 1), ('team', 10);"
USERS = {"tenant_acme": 8, "tenant_birch": 3, "tenant_cobalt": 5, "tenant_template": 1}

# `users` and `invoices` are each tenant's own, and `plans` is the one table in `public`.
REPORT = """
SELECT coalesce(u._shard, 'all') AS tenant, count(DISTINCT (u._shard, u.id)) AS users,
       sum(amount) AS billed, sum(amount) FILTER (WHERE NOT paid) AS owed
FROM users u JOIN invoices i ON i.user_id = u.id JOIN plans USING (plan)
WHERE seats > $1
GROUP BY ROLLUP (u._shard)
ORDER BY billed
"""


def report(dsn):
    tenants = {"dsn": dsn, "schemas": "tenant_*", "exclude": ["tenant_template"]}
    # Isolated, so that one tenant's user 1 never meets another's invoices.
    with asyncexec.sync.connect(discover=tenants, isolated="joins") as executor:
        result = executor.run(REPORT, 1)
    for row in [result.columns, *result.rows()]:
        print("{:<14}{:>6}{:>9}{:>8}".format(*("-" if v is None else str(v) for v in row)))


with Cluster() as cluster:
    script = PLANS + "".join(TENANT.format(name=name, users=n) for name, n in USERS.items())
    report(asyncio.run(cluster.create_database("app", script)))

# Prints:
# tenant         users   billed    owed
# tenant_birch       2    82.50   45.00
# tenant_cobalt      3   195.00   90.00
# tenant_acme        4   390.00  150.00
# all                9   667.50  285.00
