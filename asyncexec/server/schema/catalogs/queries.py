"""Tells the queries that are about the schema from those that are about rows."""

from __future__ import annotations

import re
from typing import NamedTuple

from asyncexec.catalog.queries import SYSTEM_SCHEMAS
from asyncexec.planner.checks.unions import ACTIVITY
from asyncexec.planner.logical.sources import SHARD
from asyncexec.sql.relations import table_references
from asyncexec.sql.tree import Tree, strings, walk

#: Every catalog query has one of these in its text, in lower case.
HINT = re.compile(
    r"pg_|information_schema|_privilege|format_type|_description|current_(?:dat|cat|sch)"
    r"|reg(?:class|type|proc|oper|namespace|role|collation|config|dictionary)"
)

# Those of pg_catalog. An application may have a table of its own whose name starts with `pg_`.
_SYSTEM_RELATIONS = re.compile(
    "pg_(?:stat_(?:all|sys|user|xact|progress|database|subscription|replication)\\w*|statio_\\w+|"
    + "|".join(
        """aggregate aios am amop amproc attrdef attribute auth_members authid
        available_extension_versions available_extensions backend_memory_contexts cast class
        collation config constraint conversion cursors database db_role_setting default_acl depend
        description enum event_trigger extension file_settings foreign_data_wrapper foreign_server
        foreign_table group hba_file_rules ident_file_mappings index indexes inherits init_privs
        language largeobject largeobject_metadata locks matviews namespace opclass operator
        opfamily parameter_acl partitioned_table policies policy prepared_statements prepared_xacts
        proc publication publication_namespace publication_rel publication_tables range
        replication_origin replication_origin_status replication_slots rewrite roles rules seclabel
        seclabels sequence sequences settings shadow shdepend shdescription shmem_allocations
        shmem_allocations_numa shseclabel stat_activity stat_archiver stat_bgwriter
        stat_checkpointer stat_gssapi stat_io stat_recovery_prefetch stat_slru stat_ssl stat_wal
        stat_wal_receiver statistic statistic_ext statistic_ext_data stats stats_ext
        stats_ext_exprs subscription subscription_rel tables tablespace timezone_abbrevs
        timezone_names transform trigger ts_config ts_config_map ts_dict ts_parser ts_template type
        user user_mapping user_mappings views wait_events""".split()
    )
    + ")"
)
_CATALOG_FUNCTIONS = re.compile(
    r"pg_get_\w+|to_reg\w+|has_\w+_privilege|pg_\w+_is_(?:visible|updatable)|pg_has_role"
    r"|format_type|(?:obj|col|shobj)_description|pg_(?:describe|identify)_object"
    r"|pg_(?:relation|table|total_relation|indexes|database)_size|pg_partition_\w+"
    r"|pg_sequence_last_value|current_database|current_schemas?"
)
_CATALOG_VALUES = ("SVFOP_CURRENT_CATALOG", "SVFOP_CURRENT_SCHEMA")
_OID_TYPES = re.compile(r"reg(?:class|type|proc|procedure|oper|operator|namespace|role|collation)")
# These change something, or read the rows of tables, so the planner has to see them.
_NOT_AT_HOME = re.compile(
    r"(?:next|set|curr|last)val|set_config|pg_(?:try_)?advisory_\w+|pg_notify|\w+_to_xml\w*"
    r"|ts_stat|pg_(?:cancel|terminate)_backend"
)
# Those that drivers read as they connect, or meet a new type.
_NOT_OF_TABLES = frozenset(
    "pg_type pg_enum pg_range pg_proc pg_settings pg_database pg_roles pg_extension".split()
)
_NAMES_A_TABLE = re.compile(
    r"regclass|_privilege|_description|pg_get_|pg_table_|_size|pg_sequence_", re.IGNORECASE
)
_CHANGES = frozenset({"InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt", "LockingClause"})


class CatalogQuery(NamedTuple):
    """A query that reads nothing but the system catalogs."""

    sql: str
    tree: Tree
    functions: frozenset[str]  # that it calls
    may_see_tables: bool  # else the other shards have nothing to add


def system_name(reference: Tree) -> tuple[str, str] | None:
    """The schema and the name of the system relation that a RangeVar's fields name."""
    schema, name = reference.get("schemaname"), reference["relname"]
    if schema is None and _SYSTEM_RELATIONS.fullmatch(name):
        schema = "pg_catalog"
    return (schema, name) if schema in SYSTEM_SCHEMAS and "catalogname" not in reference else None


def read_catalog_query(sql: str, statement: Tree) -> CatalogQuery | None:
    """None also for one that names a shard, or asks only what the servers are doing."""
    names = [*map(system_name, table_references(statement))]
    if "SelectStmt" not in statement or None in names:
        return None
    functions, asks = set[str](), False
    for kind, fields in walk(statement):
        if kind in _CHANGES or (kind == "String" and fields.get("sval") == SHARD):
            return None
        if kind == "FuncCall":
            functions.add(strings(fields["funcname"])[-1])
        elif kind == "TypeCast":
            asks |= bool(_OID_TYPES.fullmatch(strings(fields["typeName"]["names"])[-1]))
        elif kind == "SQLValueFunction":
            asks |= fields["op"] in _CATALOG_VALUES
    if names:
        asks = not all(name and name[1].startswith(ACTIVITY) for name in names)
    else:
        asks |= any(map(_CATALOG_FUNCTIONS.fullmatch, functions))
    if not asks or any(map(_NOT_AT_HOME.fullmatch, functions)):
        return None
    lists_tables = any(name and name[1] not in _NOT_OF_TABLES for name in names)
    may_see_tables = lists_tables or bool(_NAMES_A_TABLE.search(sql))
    return CatalogQuery(sql, statement, frozenset(functions), may_see_tables)
