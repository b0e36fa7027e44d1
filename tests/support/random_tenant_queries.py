"""Seeded queries of `tenant_shop`, in which tenants' rows meet only by ids of one kind."""

import random
from itertools import count

# Each column's kind of id, or None for a plain integer.
_TABLES = {
    "users": {"id": "user", "boss_id": "user", "plan": None},
    "orders": {"id": "order", "user_id": "user", "agent_id": "user", "status": None, "total": None},
    "items": {"order_id": "order", "product_id": "product", "quantity": None},
    "products": {"id": "product", "category": None, "price": None},
}


class _Generator:
    """A relation is its SQL, and the kinds of its columns by name."""

    def __init__(self, seed):
        self.rng, self.numbers, self.ctes = random.Random(seed), count(), []

    def chance(self, share):
        return self.rng.random() < share

    def item(self, depth, kind=None):
        """One with an id of this kind. Its columns are qualified."""
        while True:
            if depth and self.chance(0.5):
                sql, columns = self.query(depth - 1)
                sql = f"({sql})"
                if self.chance(0.25):
                    self.ctes.append(f"w{next(self.numbers)} AS {sql}")
                    sql = self.ctes[-1].split()[0]
            else:
                sql, columns = self.rng.choice([*_TABLES.items()])
            if kind in columns.values() or kind is None:
                alias = f"t{next(self.numbers)}"
                return f"{sql} {alias}", {f"{alias}.{name}": k for name, k in columns.items()}

    def pick(self, columns, kind):
        return self.rng.choice([name for name, own in columns.items() if own == kind] or ["1"])

    def link(self, depth, columns):
        """Another item, with a column of each side that may be compared."""
        ours = self.rng.choice([name for name, kind in columns.items() if kind])
        sql, more = self.item(depth, columns[ours])
        return sql, more, ours, self.pick(more, columns[ours])

    def rows(self, depth):
        (sql, columns), conditions = self.item(depth), []
        for _ in range(self.rng.choice([0, 0, 1, 1, 2]) if any(columns.values()) else 0):
            other, more, ours, theirs = self.link(depth, columns)
            how = self.rng.choice(["", "", "LEFT", "LEFT", "RIGHT", "FULL"])
            extra = f" AND {self.pick(more, None)} > 1" if self.chance(0.2) else ""
            sql, columns = f"{sql} {how} JOIN {other} ON {ours} = {theirs}{extra}", columns | more
        if self.chance(0.15):
            alias, plain = f"t{next(self.numbers)}", self.pick(columns, None)
            totals = "SELECT status, count(*) AS n FROM orders GROUP BY 1"
            sql += f" LEFT JOIN ({totals}) {alias} ON {alias}.status = {plain}"
            columns |= {f"{alias}.n": None}
        while self.chance(0.35):
            conditions.append(self.condition(depth, columns))
        return sql + f" WHERE {' AND '.join(conditions)}" * bool(conditions), columns

    def condition(self, depth, columns):
        plain = self.pick(columns, None)
        if not any(columns.values()) or self.chance(0.2):
            return self.rng.choice([f"{plain} > 1", f"{plain} < (SELECT avg(price) FROM products)"])
        sql, more, ours, theirs = self.link(depth, columns)
        test = f"{self.pick(more, None)} % 2 = {self.rng.randrange(2)}"
        return self.rng.choice(
            [
                f"{ours} IN (SELECT {theirs} FROM {sql} WHERE {test})",
                f"({plain} = 1 OR {ours} IN (SELECT {theirs} FROM {sql} GROUP BY 1))",
                f"{ours} > 0 AND {ours} NOT IN (SELECT {theirs} FROM {sql} WHERE {theirs} > 0)",
                f"EXISTS (SELECT FROM {sql} WHERE {theirs} = {ours} AND {test})",
                f"NOT EXISTS (SELECT FROM {sql} WHERE {ours} = {theirs} AND {test})",
                f"(SELECT count(*) FROM {sql} WHERE {theirs} = {ours}) < 2",
            ]
        )

    def query(self, depth, kinds=None):
        """With outputs of these `kinds`, as far as it has such columns."""
        rows, columns = self.rows(depth)
        chosen = self.rng.sample([*columns], min(len(columns), self.rng.randint(1, 3)))
        if kinds:
            rows, columns = self.item(depth, kinds[0])
            chosen = [self.pick(columns, kinds[0]), self.pick(columns, None)]
        outputs, rest = [(name, columns.get(name)) for name in chosen], ""
        plain, any_one = self.pick(columns, None), self.rng.choice([*columns])
        form = self.rng.choice(["plain", "DISTINCT"] + ["group", "window", "value"] * (not kinds))
        if form == "group":
            keys = ", ".join(chosen)
            rest = f" GROUP BY ROLLUP ({keys})" if self.chance(0.15) else f" GROUP BY {keys}"
            outputs += [(f"count(DISTINCT {any_one})", None), (f"sum({plain})::int", None)]
        elif form == "window":
            outputs.append((f"count(*) OVER (PARTITION BY {any_one})", None))
        elif form == "value" and any(columns.values()):
            sql, more, ours, theirs = self.link(depth, columns)
            value = f"max({self.pick(more, None)})"
            outputs.append((f"(SELECT {value} FROM {sql} WHERE {theirs} = {ours})", None))
        named = {f"c{n}{'_id' * bool(kind)}": kind for n, (_, kind) in enumerate(outputs)}
        values = ", ".join(f"{v} AS {name}" for (v, _), name in zip(outputs, named, strict=True))
        sql = f"SELECT {'DISTINCT ' * (form == 'DISTINCT')}{values} FROM {rows}{rest}"
        ids = [name for name, kind in named.items() if kind]
        if not kinds and len(ids) == 1 and self.chance(0.2):
            kind, how = (
                named[ids[0]],
                self.rng.choice(["UNION", "UNION ALL", "EXCEPT", "INTERSECT"]),
            )
            (left, named), (right, _) = (self.query(depth, [kind]) for _ in range(2))
            return f"({left}) {how} ({right})", named
        if len(ids) < 2 and self.chance(0.25):  # tenants' numbers break the ties of one id alike
            sql += f" ORDER BY {', '.join(sorted(named, key=ids.__contains__))} LIMIT 7"
        return sql, named


def random_query(seed):
    generator = _Generator(seed)
    sql, _ = generator.query(seed % 3)
    return f"WITH {', '.join(generator.ctes)} {sql}" if generator.ctes else sql
