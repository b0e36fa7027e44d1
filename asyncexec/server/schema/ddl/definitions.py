"""Reads what a utility statement is about, and whether it can be run at all."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

from asyncexec.errors import UnsupportedError
from asyncexec.sql.deparse import Holes, deparse
from asyncexec.sql.tree import Tree, is_node, strings, unwrap, walk, without


class Extent(Enum):
    """What has its own copy of an object."""

    SHARD = "shard"
    DATABASE = "database"
    SERVER = "server"


class Subject(NamedTuple):
    """An object that a statement names."""

    catalog: str  # which lists such objects
    schema: str | None
    name: str

    @property
    def spellings(self) -> set[str]:
        """By which the configuration may name it."""
        full = f"{self.schema or 'public'}.{self.name}"
        return {full, self.name} if self.schema in (None, "public") else {full}


class Definition(NamedTuple):
    """A statement that the shards run as it is."""

    sql: str
    kind: str
    fields: Tree
    extent: Extent = Extent.SHARD
    subjects: tuple[Subject, ...] = ()  # which decide where it runs
    creates: bool = False  # its subject
    refusal: tuple[str, str] | None = None  # a message and a hint

    @property
    def query(self) -> str | None:
        """That whose rows fill a new table."""
        if self.kind != "CreateTableAsStmt" or self.fields["objtype"] != "OBJECT_TABLE":
            return None
        return deparse(self.fields["query"], Holes()).fill(str)

    @property
    def commits_by_itself(self) -> bool:
        """It cannot run in a transaction, or leaves nothing that anyone would want undone."""
        fields = self.fields
        detaches = (f.get("concurrent") for k, f in walk(fields.get("cmds")) if k == "PartitionCmd")
        is_concurrent = fields.get("concurrent") and self.kind != "RefreshMatViewStmt"
        return bool(self.kind in _MAINTENANCE or is_concurrent or any(detaches))

    def refuse(self) -> None:
        if self.refusal is not None:
            raise UnsupportedError(self.refusal[0], sqlstate="0A000", hint=self.refusal[1])


def _words(text: str, suffix: str = "", prefix: str = "") -> frozenset[str]:
    return frozenset(f"{prefix}{word}{suffix}" for word in text.split())


_MAINTENANCE = _words("Vacuum Cluster Reindex CheckPoint", "Stmt")
# For each kind of statement, the field with its subjects, and their catalog unless it says that.
_CREATE = {
    "CreateStmt": ("relation", "pg_class"),
    "ViewStmt": ("view", "pg_class"),
    "CreateSeqStmt": ("sequence", "pg_class"),
    "CreateTableAsStmt": ("into", "pg_class"),
    "CompositeTypeStmt": ("typevar", "pg_type"),
    "CreateEnumStmt": ("typeName", "pg_type"),
    "CreateRangeStmt": ("typeName", "pg_type"),
    "CreateDomainStmt": ("domainname", "pg_type"),
    "CreateFunctionStmt": ("funcname", "pg_proc"),
    "CreateConversionStmt": ("conversion_name", "pg_conversion"),
    "CreateOpClassStmt": ("opclassname", "pg_opclass"),
    "CreateOpFamilyStmt": ("opfamilyname", "pg_opfamily"),
    "DefineStmt": ("defnames", ""),
}
_CHANGE = {
    **dict.fromkeys(
        _words("AlterTable Index CreateTrig Rule Cluster Reindex RefreshMatView", "Stmt"),
        ("relation", "pg_class"),
    ),
    **dict.fromkeys(_words("Truncate Lock CreateStats", "Stmt"), ("relations", "pg_class")),
    **dict.fromkeys(_words("CreatePolicy AlterPolicy", "Stmt"), ("table", "pg_class")),
    **dict.fromkeys(_words("AlterEnum AlterDomain AlterType", "Stmt"), ("typeName", "pg_type")),
    **dict.fromkeys(
        _words("Rename AlterObjectSchema AlterOwner AlterObjectDepends Comment SecLabel", "Stmt"),
        ("object", ""),
    ),
    **dict.fromkeys(_words("Drop Grant", "Stmt"), ("objects", "")),
    "AlterSeqStmt": ("sequence", "pg_class"),
    "VacuumStmt": ("rels", "pg_class"),
    "AlterFunctionStmt": ("func", "pg_proc"),
    "AlterOperatorStmt": ("opername", "pg_operator"),
    "AlterOpFamilyStmt": ("opfamilyname", "pg_opfamily"),
    "AlterCollationStmt": ("collname", "pg_collation"),
    "AlterStatsStmt": ("defnames", "pg_statistic_ext"),
    "AlterTSConfigurationStmt": ("cfgname", "pg_ts_config"),
    "AlterTSDictionaryStmt": ("dictname", "pg_ts_dict"),
}
_CODE = _words("Do Call", "Stmt")
_OF_A_DATABASE = _words(
    "CreateSchema CreateExtension AlterExtension AlterExtensionContents CreateCast CreateTransform "
    "CreatePLang CreateAm CreateEventTrig AlterEventTrig AlterDefaultPrivileges DropOwned "
    "ReassignOwned CreatePublication AlterPublication CreateFdw AlterFdw CreateForeignServer "
    "AlterForeignServer CreateUserMapping AlterUserMapping DropUserMapping",
    "Stmt",
)
_OF_A_SERVER = _words("CreateRole AlterRole AlterRoleSet DropRole GrantRole CheckPoint", "Stmt")

_ONE_BY_ONE = "Connect to each shard's own server for this."
_NO_DATABASES = "databases and their settings cannot be changed through asyncexec", _ONE_BY_ONE
_NO_SERVERS = "a server's settings and tablespaces cannot be changed through asyncexec", _ONE_BY_ONE
_NO_COPIES = "every shard would get the same remote rows, and a query would count them all"
_REFUSED = {
    **dict.fromkeys(
        _words("Createdb Dropdb AlterDatabase AlterDatabaseSet AlterDatabaseRefreshColl", "Stmt"),
        _NO_DATABASES,
    ),
    **dict.fromkeys(
        _words(
            "AlterSystem CreateTableSpace DropTableSpace AlterTableSpaceOptions AlterTableMoveAll "
            "Load",
            "Stmt",
        ),
        _NO_SERVERS,
    ),
    **dict.fromkeys(
        _words(
            "CreateSubscription AlterSubscription DropSubscription CreateForeignTable "
            "ImportForeignSchema",
            "Stmt",
        ),
        (_NO_COPIES, _ONE_BY_ONE),
    ),
}
_NO_TEMPORARY = (
    "temporary objects are not supported, since a client keeps no connection to a shard",
    "Use a common table expression, or create an unlogged table and drop it afterwards.",
)
_REFUSED_OBJECTS = {
    "OBJECT_DATABASE": _NO_DATABASES,
    "OBJECT_TABLESPACE": _NO_SERVERS,
    "OBJECT_PARAMETER_ACL": _NO_SERVERS,
    "OBJECT_SUBSCRIPTION": (_NO_COPIES, _ONE_BY_ONE),
    "OBJECT_LARGEOBJECT": ("large objects are not supported", _ONE_BY_ONE),
}

# These are named after their table, or their domain.
_PARTS = _words("COLUMN TABCONSTRAINT TRIGGER RULE POLICY", prefix="OBJECT_")
_CATALOGS = {
    **dict.fromkeys(
        _PARTS | _words("TABLE VIEW MATVIEW INDEX SEQUENCE FOREIGN_TABLE", prefix="OBJECT_"),
        "pg_class",
    ),
    **dict.fromkeys(_words("TYPE DOMAIN DOMCONSTRAINT ATTRIBUTE", prefix="OBJECT_"), "pg_type"),
    **dict.fromkeys(_words("FUNCTION PROCEDURE ROUTINE AGGREGATE", prefix="OBJECT_"), "pg_proc"),
    "OBJECT_OPERATOR": "pg_operator",
    "OBJECT_OPCLASS": "pg_opclass",
    "OBJECT_OPFAMILY": "pg_opfamily",
    "OBJECT_COLLATION": "pg_collation",
    "OBJECT_CONVERSION": "pg_conversion",
    "OBJECT_STATISTIC_EXT": "pg_statistic_ext",
    "OBJECT_TSCONFIGURATION": "pg_ts_config",
    "OBJECT_TSDICTIONARY": "pg_ts_dict",
    "OBJECT_SCHEMA": "pg_namespace",
}
_OBJECT_FIELDS = ("removeType", "renameType", "objectType", "objtype", "kind")


def read_definition(sql: str, statement: Tree) -> Definition | None:
    """None for a statement that is not one."""
    kind, fields = unwrap(statement)
    if kind == "SelectStmt" and (as_create := _as_create_table(fields)):
        kind, fields = "CreateTableAsStmt", as_create
    definition = Definition(sql, kind, fields)
    if refusal := _REFUSED.get(kind) or _refusal(kind, fields):
        return definition._replace(refusal=refusal)
    if kind in _OF_A_SERVER or _object_type(fields) == "OBJECT_ROLE":
        return definition._replace(extent=Extent.SERVER)
    if kind in _CREATE or kind in _CHANGE:
        subjects = tuple(_subjects(kind, fields))
        if any((subject.schema or "").startswith("pg_temp") for subject in subjects):
            return definition._replace(refusal=_NO_TEMPORARY)
        extent = Extent.SHARD if subjects else Extent.DATABASE
        creates = kind in _CREATE and "partbound" not in fields
        return definition._replace(extent=extent, subjects=subjects, creates=creates)
    if kind in _OF_A_DATABASE:
        return definition._replace(extent=Extent.DATABASE)
    return definition if kind in _CODE else None


def _refusal(kind: str, fields: Tree) -> tuple[str, str] | None:
    if kind not in _CREATE and kind not in _CHANGE:
        return _NO_DATABASES if kind == "AlterRoleSetStmt" and "database" in fields else None
    made = fields.get(_CREATE[kind][0]) if kind in _CREATE else None
    if isinstance(made, dict) and made.get("rel", made).get("relpersistence") == "t":
        return _NO_TEMPORARY
    if kind == "CreateTableAsStmt" and "SelectStmt" not in fields["query"]:
        return "a table cannot be created from EXECUTE", "Give the query itself."
    if fields.get("kind") in ("REINDEX_OBJECT_DATABASE", "REINDEX_OBJECT_SYSTEM"):
        return _NO_DATABASES if "name" in fields else None
    return _REFUSED_OBJECTS.get(_object_type(fields))


def _as_create_table(query: Tree) -> Tree | None:
    """The fields of the CREATE TABLE AS that a SELECT INTO means."""
    if "intoClause" in query:
        rest = {"SelectStmt": without(query, "intoClause")}
        return {"query": rest, "into": query["intoClause"], "objtype": "OBJECT_TABLE"}
    first, *others = query.get("branches", [None])
    if not (first and (found := _as_create_table(first["query"]["SelectStmt"]))):
        return None
    branches = [first | {"query": found["query"]}, *others]
    return found | {"query": {"SelectStmt": query | {"branches": branches}}}


def _object_type(fields: Tree) -> str:
    return next((fields[name] for name in _OBJECT_FIELDS if name in fields), "")


def _subjects(kind: str, fields: Tree) -> Iterator[Subject]:
    field, catalog = _CREATE.get(kind) or _CHANGE[kind]
    object_type = _object_type(fields)
    catalog = catalog or _CATALOGS.get(object_type, "")
    named = fields.get(field)
    if "partbound" in fields:  # a partition goes where its table is
        named = fields["inhRelations"]
    elif field == "object" and "relation" in fields:
        named, catalog, object_type = fields["relation"], "pg_class", ""
    elif kind == "RenameStmt" and object_type == "OBJECT_SCHEMA":
        named = {"String": {"sval": fields["subname"]}}
    elif fields.get("targtype") == "ACL_TARGET_ALL_IN_SCHEMA":
        catalog = "pg_namespace"
    if not (named and catalog):
        return
    is_a_list = field in ("relations", "rels", "objects") or "partbound" in fields
    for one in named if is_a_list else [named]:
        path = _path(one)
        if object_type in _PARTS or (
            object_type == "OBJECT_DOMCONSTRAINT" and kind != "RenameStmt"
        ):
            path = path[:-1] or path
        elif object_type in ("OBJECT_OPCLASS", "OBJECT_OPFAMILY"):
            path = path[1:]  # after its access method
        yield Subject(catalog, path[-2] if len(path) > 1 else None, path[-1])


def _path(named: Any) -> list[str]:
    """The parts of a name, in any of the forms that the grammar gives it."""
    if isinstance(named, list):
        return [part for item in named for part in _path(item)]
    if "String" in named:
        return strings([named])
    fields = unwrap(named)[1] if is_node(named) else named
    if "relname" in fields:
        return [*filter(None, [fields.get("schemaname")]), fields["relname"]]
    inner = ("items", "names", "objname", "relation", "rel")
    return _path(next(fields[name] for name in inner if name in fields))
