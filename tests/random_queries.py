"""Seeded random queries over the corpus's tables. `python -m tests.fuzz` runs many of them.

Each has one right answer: a LIMIT follows a total order, and no value shown has an equal that looks
different. None can fail on one row, since whether that row is reached depends on the plan.
"""

import random

TABLES = {
    "orders": {
        "int": ["customer_id", "product_id", "quantity", "id"],
        "numeric": ["total"],
        "text": ["status"],
        "bool": ["gift"],
        "other": ["placed", "weight"],
    },
    "customers": {
        "int": ["id"],
        "numeric": ["balance"],
        "text": ["name", "country"],
        "other": ["tier", "joined", "tags"],
    },
    "products": {"int": ["id"], "numeric": ["price"], "text": ["category", "title"]},
    "paid_orders": {"int": ["customer_id", "quantity"], "numeric": ["total"], "bool": ["gift"]},
    "countries": {"text": ["code", "region"]},
    "nothing": {"int": ["id"], "numeric": ["amount"], "text": ["label"]},
}
KEYS = {"orders": "customer_id", "paid_orders": "customer_id", "countries": None}
CONSTANTS = {
    "int": ["0", "1", "2", "5", "17", "(-3)", "NULL::int"],
    "numeric": ["0.5", "99.95", "(-20.125)"],
    "text": ["'paid'::text", "'DE'::text", "'é'::text", "NULL::text"],
    "bool": ["true", "NULL::bool"],
}
KINDS = list(CONSTANTS)


class Generator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.aliases = 0

    def pick(self, *options):
        chosen = self.rng.choice(options)
        return chosen() if callable(chosen) else chosen

    def maybe(self, chance):
        return self.rng.random() < chance

    def value(self, kind, columns, depth=2):
        known = columns.get(kind) or CONSTANTS.get(kind) or ["1"]
        if not depth or kind == "other" or (self.maybe(0.5) and kind != "bool"):
            return self.pick(*(known if kind == "other" or self.maybe(0.85) else CONSTANTS[kind]))

        def of(wanted):
            return self.value(wanted, columns, depth - 1)

        if kind == "int":
            return self.pick(
                lambda: f"({of('int')} {self.pick('+', '-')} {of('int')})",
                lambda: f"({of('int')} {self.pick('%', '/')} {self.pick(2, 3, 7)})",
                lambda: f"coalesce({of('int')}, {of('int')})",
                lambda: f"CASE WHEN {of('bool')} THEN {of('int')} END",
                lambda: f"length({of('text')})",
            )
        if kind == "numeric":
            return (
                f"round({of('numeric')} {self.pick('+', '*')} {of(self.pick('int', 'numeric'))}, 3)"
            )
        if kind == "text":
            return self.pick(
                lambda: f"upper({of('text')})", lambda: f"({of('text')} || {of('int')})"
            )
        compared = self.pick("int", "int", "numeric", "text")
        return self.pick(
            lambda: f"({of(compared)} {self.pick('=', '<>', '<', '>=')} {of(compared)})",
            lambda: (
                f"({of('int')} {self.pick('IN', 'NOT IN')} ({self.pick(*CONSTANTS['int'])}, 4))"
            ),
            lambda: f"({of('int')} = {self.rng.randrange(30)})",
            lambda: f"({of('bool')} {self.pick('AND', 'OR')} {of('bool')})",
            lambda: f"(NOT {of('bool')})",
            lambda: f"({of(self.pick(*KINDS))} IS {self.pick('', 'NOT ')}NULL)",
        )

    def source(self, depth):
        """An item of FROM, its columns by kind, and the column to join it by."""
        self.aliases += 1
        alias = f"t{self.aliases}"
        if depth and self.maybe(0.3):
            kinds = ["int", self.pick(*KINDS)]
            columns = {"int": [f"{alias}.c0"]}
            columns.setdefault(kinds[1], []).append(f"{alias}.c1")
            return f"({self.query(kinds, depth - 1)}) {alias}", columns, f"{alias}.c0"
        name = self.pick(*TABLES, "orders", "customers", "products")
        columns = {kind: [f"{alias}.{c}" for c in names] for kind, names in TABLES[name].items()}
        key = KEYS.get(name, "id")
        return f"{name} {alias}", columns, f"{alias}.{key}" if key else f"length({alias}.name)"

    def rows(self, depth):
        text, columns, key = self.source(depth)
        if self.maybe(0.3):
            name = self.pick("customers", "products", "countries", "nothing")
            self.aliases += 1
            alias = f"t{self.aliases}"
            theirs = f"length({alias}.name)" if name == "countries" else f"{alias}.id"
            for kind, names in TABLES[name].items():
                columns[kind] = columns.get(kind, []) + [f"{alias}.{c}" for c in names]
            extra = f" AND {self.value('bool', columns, 1)}" if self.maybe(0.4) else ""
            join = self.pick("JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN")
            text += f" {join} {name} {alias} ON {key} = {theirs}{extra}"
        conditions = [self.value("bool", columns) for _ in range(self.pick(0, 1, 1))]
        if self.maybe(0.2):
            conditions.append(f"{key} IN ({self.rng.randrange(20)}, {self.rng.randrange(20)})")
        if depth and self.maybe(0.25):
            inner, inner_columns, inner_key = self.source(0)
            test = self.value("bool", inner_columns, 1)
            conditions.append(
                self.pick(
                    lambda: f"{key} {self.pick('IN', 'NOT IN')} ({self.query(['int'], depth - 1)})",
                    f"{self.pick('', 'NOT ')}EXISTS (SELECT FROM {inner} "
                    f"WHERE {inner_key} = {key} AND {test})",
                    f"{key} < (SELECT count(*) FROM {inner} WHERE {test})",
                )
            )
        where = " WHERE " + " AND ".join(conditions) if conditions else ""
        return f"FROM {text}{where}", columns, key

    def aggregate(self, kind, columns):
        condition = f" FILTER (WHERE {self.value('bool', columns, 1)})" if self.maybe(0.2) else ""
        distinct = "DISTINCT " if self.maybe(0.2) else ""
        number = self.value(self.pick("int", "numeric"), columns, 1)
        if kind == "int":
            counted = self.pick("*", lambda: distinct + self.value(self.pick(*KINDS), columns, 1))
            integer = self.value("int", columns, 1)
            return (
                self.pick(f"count({counted})", f"max({integer})", f"bit_or({integer})") + condition
            )
        if kind == "numeric":
            function = self.pick("sum", "avg", "stddev", "var_pop", "var_samp", "stddev_pop")
            return f"{function}({distinct}{number}){condition}"
        function = self.pick("bool_and", "bool_or") if kind == "bool" else self.pick("min", "max")
        return (
            f"{function}({self.value(kind if kind != 'other' else 'text', columns, 1)}){condition}"
        )

    def select(self, kinds, depth):
        rows, columns, key = self.rows(depth)
        values = [key if k == "int" and self.maybe(0.3) else self.value(k, columns) for k in kinds]
        tail = ""
        if self.maybe(0.5):
            grouped = [
                i for i, v in enumerate(values) if "t" in v and "." in v and self.maybe(0.45)
            ]
            values = [
                v if i in grouped else self.aggregate(kinds[i], columns)
                for i, v in enumerate(values)
            ]
            if grouped:
                keys = ", ".join(self.pick(str(i + 1), values[i]) for i in grouped)
                tail = f" GROUP BY {keys}" if self.maybe(0.85) else f" GROUP BY ROLLUP ({keys})"
            if self.maybe(0.25):
                tail += f" HAVING {self.aggregate('int', columns)} > {self.rng.randrange(9)}"
        elif kinds[-1] == "int" and self.maybe(0.3):
            window = f"PARTITION BY {self.pick(key, self.value('text', columns, 0))} ORDER BY {key}"
            values[-1] = f"{self.pick('rank()', 'count(*)')} OVER ({window})"
        targets = ", ".join(f"{value} AS c{i}" for i, value in enumerate(values))
        return f"SELECT {'DISTINCT ' if self.maybe(0.15) else ''}{targets} {rows}{tail}"

    def query(self, kinds, depth):
        text = self.select(kinds, depth)
        if self.maybe(0.2):
            operator = self.pick("UNION ALL", "UNION ALL", "UNION", "EXCEPT", "INTERSECT ALL")
            text += f" {operator} {self.select(kinds, 0)}"
        if self.maybe(0.45):
            positions = self.rng.sample(range(1, len(kinds) + 1), len(kinds))
            ways = ("", " DESC", " NULLS FIRST", " DESC NULLS LAST")
            text += " ORDER BY " + ", ".join(f"{p}{self.pick(*ways)}" for p in positions)
            text += self.pick("", " LIMIT 7", " LIMIT 40 OFFSET 3", " OFFSET 2", " LIMIT 0")
        return text


def random_query(seed):
    generator = Generator(seed)
    kinds = [generator.pick(*KINDS, "int", "other") for _ in range(generator.pick(1, 2, 3))]
    return generator.query(kinds, 2)
