"""The SQL that stands for a system catalog, or for one of its functions, in a client's query."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Sequence

from asyncexec.server.schema.catalogs.measures import ESTIMATES, LAST_VALUE, SEQUENCE_DATA, SIZES
from asyncexec.server.schema.catalogs.stand_ins import StandIns
from asyncexec.server.schema.catalogs.survey import Survey
from asyncexec.sql.quote import identifier, literal

_SCHEMA_COLUMNS = {
    "pg_class": "relnamespace",
    "pg_type": "typnamespace",
    "pg_proc": "pronamespace",
    "pg_constraint": "connamespace",
    "pg_operator": "oprnamespace",
    "pg_opfamily": "opfnamespace",
    "pg_opclass": "opcnamespace",
    "pg_statistic_ext": "stxnamespace",
    "pg_conversion": "connamespace",
    "pg_ts_config": "cfgnamespace",
    "pg_ts_dict": "dictnamespace",
    "pg_collation": "collnamespace",
}
# A tenant's object hides the one in `public` that agrees with it in these.
_NAME_COLUMNS = {"pg_class": "relname", "pg_type": "typname", "pg_proc": "proname, proargtypes"}
_SYSTEM_COLUMNS = {"tableoid": "oid", "xmin": "xid", "xmax": "xid", "ctid": "tid"}
_PUBLIC_PREFIX = re.compile(r'^(public|"public")[.]')
_AS_REGCLASS = "({})::pg_catalog.oid::pg_catalog.regclass"
# For each function of privileges, where its table is among its arguments.
_TABLE_ARGUMENTS = {
    "has_table_privilege": -2,
    "has_any_column_privilege": -2,
    "has_column_privilege": -3,
}
OF_A_REGCLASS = {*SIZES, LAST_VALUE}
FUNCTIONS = {*_TABLE_ARGUMENTS, *OF_A_REGCLASS} | {
    *"""current_database current_schema current_schemas has_database_privilege pg_database_size
    to_regclass pg_get_serial_sequence has_schema_privilege pg_table_is_visible pg_get_viewdef
    pg_get_constraintdef pg_get_indexdef pg_get_expr obj_description col_description""".split()
}


class Overlay:
    """Each method gives None where the home database's own answer is right."""

    def __init__(self, survey: Survey, database: str) -> None:
        self._survey = survey
        self._database = database
        stand_ins = StandIns(survey)
        self._rows, self._facts = stand_ins.rows, stand_ins.facts
        oids = {**survey.measures.oids, **stand_ins.relations}
        for kind, values in survey.measures.values.items():
            self._facts[kind] = {str(oids[name]): values[name] for name in values if name in oids}

    def catalog(self, name: str, columns: Sequence[str], used: Collection[str]) -> str | None:
        """A query with a catalog's `columns`, and those of its system columns that are `used`."""
        changed, conditions = self._changes(name)
        for column in ESTIMATES.keys() & self._facts.keys() if name == "pg_class" else ():
            changed[column] = self._unless(column, "oid", f"({{}})::{ESTIMATES[column]}", column)
        if not (changed or conditions or self._rows.get(name)):
            return None
        system = [column for column in _SYSTEM_COLUMNS if column in used]
        source = f"pg_catalog.{name}"
        if rows := self._rows.get(name):
            values = {c: f"NULL::pg_catalog.{_SYSTEM_COLUMNS[c]}" for c in system}
            values["tableoid"] = f"{literal(source)}::pg_catalog.regclass::pg_catalog.oid"
            source = (
                f"(SELECT {', '.join(['*', *system])} FROM {source} UNION ALL "
                f"SELECT {', '.join(['*', *(values[c] for c in system)])} "
                f"FROM pg_catalog.json_populate_recordset(NULL::{source}, {_json(rows)}))"
            )
        outputs = (
            f"{changed[c]} AS {c}" if c in changed else identifier(c) for c in (*columns, *system)
        )
        where = " WHERE " + " AND ".join(conditions) if conditions else ""
        return f"SELECT {', '.join(outputs)} FROM {source} AS own{where}"

    def call(self, name: str, args: Sequence[str], original: str) -> str | None:
        """For a call of one of the `FUNCTIONS`. It may repeat the arguments."""
        survey = self._survey
        match name, args:
            case "current_database", []:
                return f"CAST({literal(self._database)} AS pg_catalog.name)"
            case "current_schema", [] if self._hides_the_path:
                return f"CAST({literal(survey.path[0])} AS pg_catalog.name)"
            case "current_schemas", [implicit] if self._hides_the_path:
                path = f"ARRAY[{', '.join(map(literal, survey.path))}]"
                first = f"CASE WHEN {implicit} THEN ARRAY['pg_catalog'] END"
                return f"CAST({first} || {path} AS pg_catalog.name[])"
            case ("has_database_privilege", [*_, it, _]) | ("pg_database_size", [it]):
                real = ", ".join(literal(survey.database) if arg is it else arg for arg in args)
                real = f"pg_catalog.{name}({real})"
                if name == "pg_database_size" and (size := survey.measures.database_size):
                    real = f"{size}::pg_catalog.int8"
                is_ours = f"({it})::text = {literal(self._database)}"
                return f"CASE WHEN {is_ours} THEN {real} ELSE {original} END"
            case _, [relation] | [relation, "'main'"] if name in SIZES:
                return self._unless(name, _oid_of(relation), "({})::int8", original)
            case "pg_sequence_last_value", [relation]:
                return self._unless(name, _oid_of(relation), "(({})::jsonb ->> 2)::int8", original)
            case "to_regclass", [text]:
                real = f"pg_catalog.to_regclass({self._unqualified(text)})"
                return self._unless("oid", text, _AS_REGCLASS, real)
            case "pg_get_serial_sequence", [table, column]:
                real = f"pg_catalog.{name}({self._unqualified(table)}, {column})"
                return self._unless("oid", table, "NULL", real)
            case "has_schema_privilege", [*_, schema, wanted]:
                return self._unless("schema", schema, f"({wanted}) ~* 'usage'", original)
            case "pg_table_is_visible", [oid]:
                return self._or("visible", original, oid, cast="::boolean")
            case "pg_get_constraintdef", [oid, *_]:
                return self._or("constraint", original, oid)
            case "pg_get_viewdef", [oid, *_]:
                return self._or("query", original, oid)
            case "pg_get_indexdef", [oid, *more]:
                if survey.merged:
                    own = literal(f" {identifier(survey.merged[0])}.")
                    original = f"pg_catalog.replace({original}, {own}, ' public.')"
                return self._or("index", original, oid, more[0] if more else "0")
            case "obj_description", [oid, *_]:
                return self._or("comment", original, oid, "0")
            case "col_description", [oid, number]:
                return self._or("comment", original, oid, number)
        if name in _TABLE_ARGUMENTS and len(args) >= -_TABLE_ARGUMENTS[name]:
            table = args[_TABLE_ARGUMENTS[name]]
            if survey.merged:  # whose names are shown with another schema
                own = f"pg_catalog.to_regclass({self._unqualified(table)})::pg_catalog.oid"
                real = ", ".join(own if arg is table else arg for arg in args)
                is_named = f"({table})::text ~ {literal(_PUBLIC_PREFIX.pattern)}"
                original = (
                    f"CASE WHEN {is_named} THEN pg_catalog.{name}({real}) ELSE {original} END"
                )
            held = f"({args[-1]}) ~* ({{}})"
            return self._unless("privileges", table, held, original)
        return None

    def sequence_data(self, relation: str) -> str | None:
        """A query for the row of `pg_get_sequence_data`."""
        if SEQUENCE_DATA not in self._facts:
            return None
        found = f"{_json(self._facts[SEQUENCE_DATA])}::jsonb -> {_oid_of(relation)}::text"
        return f"SELECT ({found} ->> 2)::int8 AS last_value, ({found} ->> 1)::bool AS is_called"

    def relation_named(self, text: str) -> str:
        """The text that the home database reads as the regclass which the client means."""
        if text in self._facts.get("oid", ()):
            return str(self._facts["oid"][text])
        return _PUBLIC_PREFIX.sub("", text) if self._survey.merged else text

    def relation_named_by(self, text: str) -> str | None:
        """Likewise for SQL that computes the text, but it gives the regclass."""
        if not (self._survey.merged or self._survey.absent):
            return None
        real = f"({self._unqualified(text)})::pg_catalog.regclass"
        return self._unless("oid", text, _AS_REGCLASS, real)

    def name_of(self, relation: str) -> str | None:
        """For the cast of a regclass to text."""
        real = f"({relation})::text"
        return self._unless("name", relation, "{}", real) if self._survey.absent else None

    @property
    def prints_defaults(self) -> bool:
        """Whether `pg_attrdef.adbin` is the default's text. No node tree can be made up."""
        return "default" in self._facts

    @property
    def _hides_the_path(self) -> bool:
        survey = self._survey
        return bool(survey.path and (survey.merged or not survey.has_own_tables))

    def _changes(self, name: str) -> tuple[dict[str, str], list[str]]:
        """The catalog's columns that are computed, and the conditions on its rows."""
        survey = self._survey
        shown = [*survey.schemas.values(), *(r["oid"] for r in self._rows.get("pg_namespace", ()))]
        if name == "pg_database":
            datname = f"{literal(self._database)}::pg_catalog.name"
            return {"datname": datname}, ["datname = pg_catalog.current_database()"]
        if name == "pg_namespace":
            return {}, [_among("oid", shown)]
        if name == "pg_attrdef" and self.prints_defaults:
            real = "pg_catalog.pg_get_expr(adbin, adrelid)"
            return {"adbin": self._or("default", real, "oid")}, []
        if (column := _SCHEMA_COLUMNS.get(name)) is None:
            return {}, []
        moved, conditions = list[int](), list[str]()
        public = survey.schemas.get("public")
        if survey.merged:
            moved.append(tenant := survey.merged[1])
            if names := _NAME_COLUMNS.get(name):
                conditions.append(
                    f"({column} <> {public} OR ({names}) NOT IN "
                    f"(SELECT {names} FROM pg_catalog.{name} WHERE {column} = {tenant}))"
                )
        if name == "pg_type" and survey.type_schema and public:
            moved.append(survey.type_schema)
        if name == "pg_class" and not survey.has_own_tables:
            own = _among("oid", (row["oid"] for row in self._rows.get(name, ())))
            conditions.append(f"(oid < 16384 OR relkind = 'c' OR {own})")
        conditions.append(_among(column, [*shown, *moved]))
        moves = f"CASE WHEN {_among(column, moved)} THEN {public}::pg_catalog.oid ELSE {column} END"
        return {column: moves} if moved else {}, conditions

    def _unqualified(self, text: str) -> str:
        if not self._survey.merged:
            return text
        return f"pg_catalog.regexp_replace(({text})::text, {literal(_PUBLIC_PREFIX.pattern)}, '')"

    def _or(self, fact: str, real: str, *key: str, cast: str = "") -> str:
        """For a function that gives NULL for an OID that it does not know."""
        if fact not in self._facts:
            return real
        found = f"{_json(self._facts[fact])}::jsonb ->> pg_catalog.concat_ws(' ', {', '.join(key)})"
        return f"coalesce({real}, ({found}){cast})"

    def _unless(self, fact: str, key: str, value: str, real: str) -> str:
        """For one that may fail. `value` has `{}` for the fact."""
        if fact not in self._facts:
            return real
        found = f"{_json(self._facts[fact])}::jsonb ->> ({key})::text"
        before, hole, after = value.rpartition("{}")
        value = f"{before}{found if hole else ''}{after}"
        return f"CASE WHEN {found} IS NOT NULL THEN {value} ELSE {real} END"


def _among(column: str, oids: Iterable[int]) -> str:
    return f"{column} = ANY ('{{{','.join(map(str, oids))}}}'::pg_catalog.oid[])"


def _oid_of(relation: str) -> str:
    return f"({relation})::pg_catalog.regclass::pg_catalog.oid"


def _json(value: object) -> str:
    return literal(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
