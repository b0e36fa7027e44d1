"""The catalog rows that stand for the tables which the home database lacks."""

from __future__ import annotations

from collections import defaultdict
from zlib import crc32

from asyncexec.server.schema.catalogs.absent import DEFAULT_COLLATION, AbsentTable, Row
from asyncexec.server.schema.catalogs.survey import Survey
from asyncexec.sql import quote

# Far above what a server is likely to have given out, and still within an int4.
_FIRST_OID, _OIDS = 7 << 28, 1 << 28
_FIRST_UNSTABLE_OID = 10_000  # those below it mean the same in every database
_PG_CLASS = 1259
_AS_TEXT = {"atttypid": 25, "atttypmod": -1, "attlen": -1, "attstorage": "x"}
# What a stand-in has no rows for.
_LEFT_OUT = dict.fromkeys(
    "relhasrules relhassubclass relrowsecurity relforcerowsecurity".split(), False
) | dict.fromkeys("reltype reloftype reltablespace reltoastrelid relrewrite".split(), 0)


class StandIns:
    """Their `rows` by catalog, and the `facts` that the catalogs' functions give by OID.

    An OID is a hash of names, so it is the same in each query and in each worker.
    """

    def __init__(self, survey: Survey) -> None:
        self.rows: defaultdict[str, list[Row]] = defaultdict(list)
        self.facts: defaultdict[str, dict[str, object]] = defaultdict(dict)
        self.relations: dict[tuple[str, str], int] = {}
        self._survey = survey
        self._oids: dict[tuple[str, ...], int] = {}
        self._taken: set[int] = set()
        self._schemas = dict(survey.schemas)
        self._tables = {**survey.tables}
        self._tables |= {(t.schema, t.name): self._oid(t.schema, t.name) for t in survey.absent}
        for table in survey.absent:
            self._add(table)

    def _oid(self, *names: str) -> int:
        if names not in self._oids:
            number = crc32("\0".join(names).encode()) % _OIDS
            while number in self._taken:
                number = (number + 1) % _OIDS
            self._taken.add(number)
            self._oids[names] = _FIRST_OID + number
        return self._oids[names]

    def _add(self, table: AbsentTable) -> None:
        oid = self._add_relation(table, table.relation)
        names = [str(oid), quote.qualified(table.schema, table.name)]
        names += [f'"{table.schema}"."{table.name}"']
        if table.schema in self._survey.path:
            names += [quote.identifier(table.name), f'"{table.name}"']
        for name in names:
            self.facts["oid"][name] = oid
            self.facts["privileges"][name] = "|".join(table.privileges) or "^$"
        self._comment(oid, 0, table.comment)
        if table.query is not None:
            self.facts["query"][str(oid)] = table.query
        for column in table.columns:
            self._add_column(table, oid, column)
        indexes = {
            index["indexrelid"]: self._add_index(table, oid, index) for index in table.indexes
        }
        for row in table.constraints:
            own = self._oid(table.schema, table.name, "constraint", row["conname"])
            self.facts["constraint"][str(own)] = row["definition"]
            self.rows["pg_constraint"].append(
                row
                | {"oid": own, "conrelid": oid, "connamespace": self._schemas[table.schema]}
                | {"conindid": indexes.get(row["conindid"], 0), "conparentid": 0}
                | {"confrelid": self._tables.get(tuple(row["references"] or ()), 0)}
            )

    def _add_relation(self, table: AbsentTable, row: Row) -> int:
        roles, oid = self._survey.role_oids, self._oid(table.schema, row["relname"])
        if table.schema not in self._schemas:
            self._schemas[table.schema] = own = self._oid(table.schema)
            self.facts["schema"] |= {str(own): True, table.schema: True}
            self.rows["pg_namespace"].append(
                {"oid": own, "nspname": table.schema, "nspowner": roles[""]}
            )
        self.relations[table.schema, row["relname"]] = oid
        place = {"oid": oid, "relnamespace": self._schemas[table.schema], "relfilenode": oid}
        owner = {"relowner": roles.get(table.owner, roles[""])}
        # psql and pg_dump look for foreign keys only where there are triggers.
        refers = row is table.relation and any(k["contype"] == "f" for k in table.constraints)
        self.rows["pg_class"].append(row | _LEFT_OUT | place | owner | {"relhastriggers": refers})
        self.facts["visible"][str(oid)] = is_visible = table.schema in self._survey.path
        path = [table.schema, row["relname"]][is_visible:]
        self.facts["name"][str(oid)] = ".".join(map(quote.identifier, path))
        return oid

    def _add_column(self, table: AbsentTable, oid: int, column: Row) -> None:
        number, row = column["attnum"], column | {"attrelid": oid, "atthasmissing": False}
        if own_type := self._survey.types.get(column["type"]):
            row = own_type | row | {"atttypid": own_type["atttypid"]}
        else:
            row |= _AS_TEXT
        if int(row["attcollation"]) >= _FIRST_UNSTABLE_OID:
            row["attcollation"] = DEFAULT_COLLATION
        self.rows["pg_attribute"].append(row)
        self._comment(oid, number, column.get("comment"))
        if default := column.get("default"):
            own = self._oid(table.schema, table.name, "default", column["attname"])
            self.facts["default"][str(own)] = default
            self.rows["pg_attrdef"].append({"oid": own, "adrelid": oid, "adnum": number})

    def _add_index(self, table: AbsentTable, oid: int, index: Row) -> int:
        own = self._add_relation(table, index["class"])
        for column in index["columns"]:
            self._add_column(table, own, column)
        vectors = {
            name: " ".join(map(str, value)) if isinstance(value := index[name], list) else value
            for name in ("indkey", "indcollation", "indclass", "indoption")
        }
        self.rows["pg_index"].append(index | vectors | {"indexrelid": own, "indrelid": oid})
        for number, text in enumerate(index["definitions"]):
            self.facts["index"][f"{own} {number}"] = text
        return own

    def _comment(self, oid: int, column: int, text: str | None) -> None:
        if text is not None:
            self.facts["comment"][f"{oid} {column}"] = text
            self.rows["pg_description"].append(
                {"objoid": oid, "classoid": _PG_CLASS, "objsubid": column, "description": text}
            )
