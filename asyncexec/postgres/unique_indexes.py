"""SQL that describes a unique index in pieces, and SQL made of those that looks keys up in it.

A *candidate* is the text of the columns from which a key is computed. The server computes the key,
and compares it by the index's own operators and collations.
"""

ROW_NUMBER = '"asyncexec row"'  # of a candidate, from 0
_KEY = '"asyncexec key"'

_BASE_TYPE = """(WITH RECURSIVE base(oid, modifier) AS (
    SELECT {0}.atttypid, {0}.atttypmod UNION ALL
    SELECT typbasetype, typtypmod FROM base JOIN pg_catalog.pg_type USING (oid) WHERE typtype = 'd')
    SELECT pg_catalog.format_type(oid, {1}) FROM base JOIN pg_catalog.pg_type USING (oid)
    WHERE typtype <> 'd')"""
_COLLATE = "CASE WHEN {0} NOT IN (0, 100) THEN ' COLLATE ' || {0}::pg_catalog.regcollation END"
_NULLS_ARE_EQUAL = "pg_catalog.to_jsonb(i) @> '{\"indnullsnotdistinct\": true}'"
# Equal keys must hash alike on every shard. A part that cannot promise so is left out.
_HASHED = """CASE WHEN o.oprleft = 'pg_catalog.anyenum'::pg_catalog.regtype AND o.oprcanhash
    THEN 'k' || n || '::text'
    WHEN (SELECT typtype = 'p' FROM pg_catalog.pg_type WHERE oid = o.oprleft) OR NOT EXISTS (
        SELECT FROM pg_catalog.pg_amop JOIN pg_catalog.pg_opclass h ON opcfamily = amopfamily
        JOIN pg_catalog.pg_amproc ON (amprocfamily, amproclefttype) = (opcfamily, opcintype)
        WHERE amopopr = o.oid AND opcintype = o.oprleft AND opcdefault AND amprocnum = 2
          AND opcmethod = (SELECT oid FROM pg_catalog.pg_am WHERE amname = 'hash')) THEN NULL
    WHEN o.oprleft = 25 AND pg_catalog.getdatabaseencoding() <> 'UTF8' AND l.collisdeterministic
    THEN 'pg_catalog.convert_to(k' || n || ', ''UTF8'')'
    ELSE 'k' || n || '::' || pg_catalog.format_type(o.oprleft, -1) END"""
_PARTS = f"""
SELECT n, a.attname, {_HASHED} AS hashed, o.oprname,
    CASE WHEN a.attname IS NULL THEN pg_catalog.pg_get_indexdef(i.indexrelid, n, true)
    ELSE pg_catalog.quote_ident(a.attname) END AS title,
    pg_catalog.concat('(',
        CASE WHEN a.attname IS NULL THEN pg_catalog.pg_get_indexdef(i.indexrelid, n, false)
        ELSE pg_catalog.quote_ident(a.attname) || '::' || {_BASE_TYPE.format("a", "-1")} END,
        ')', {_COLLATE.format("i.indcollation[n - 1]")}) AS value,
    pg_catalog.format('OPERATOR(%s.%s)', o.oprnamespace::pg_catalog.regnamespace, o.oprname)
        AS test,
    o.oprname = '=' AND coalesce(l.collisdeterministic, true) AS is_equality
FROM pg_catalog.generate_series(1, i.indnkeyatts) AS n
JOIN pg_catalog.pg_opclass class ON class.oid = i.indclass[n - 1]
JOIN pg_catalog.pg_operator o ON o.oid = coalesce(k.conexclop[n], (
    SELECT amopopr FROM pg_catalog.pg_amop WHERE amopfamily = opcfamily AND amopstrategy = 3
       AND amoplefttype = opcintype AND amoprighttype = opcintype))
LEFT JOIN pg_catalog.pg_collation l ON l.oid = i.indcollation[n - 1]
LEFT JOIN pg_catalog.pg_attribute a ON (a.attrelid, a.attnum) = (i.indrelid, i.indkey[n - 1])"""
_USED = r"""(SELECT pg_catalog.unnest((i.indkey::int2[])[0 : i.indnkeyatts - 1]) EXCEPT SELECT 0
    UNION SELECT hit[1]::int2 FROM pg_catalog.regexp_matches(
        pg_catalog.concat(i.indexprs, i.indpred), ':varattno ([0-9]+)', 'g') AS hit)"""

# Of the rows `i` of pg_index, `c` of its table, and `k` of its constraint if it has one.
# An index of a constant is given one column all the same, by which its candidates are counted.
PIECES = f"""(SELECT pg_catalog.json_build_object(
    'columns', (
        SELECT pg_catalog.json_agg(ARRAY[attname::text, pg_catalog.concat(
            {_BASE_TYPE.format("a", "modifier")}, {_COLLATE.format("attcollation")})
        ] ORDER BY attname) FROM pg_catalog.pg_attribute a
        WHERE attrelid = i.indrelid AND attnum > 0 AND NOT attisdropped
          AND (attnum IN {_USED} OR 0 IN {_USED} OR NOT EXISTS {_USED} AND attname = (
            SELECT pg_catalog.min(attname::text) FROM pg_catalog.pg_attribute
            WHERE attrelid = i.indrelid AND attnum > 0 AND NOT attisdropped))),
    'values', pg_catalog.string_agg(value || ' AS k' || n, ', ' ORDER BY n),
    'match', pg_catalog.string_agg(pg_catalog.format(CASE WHEN {_NULLS_ARE_EQUAL}
        THEN '(%1$s %2$s %3$s OR %1$s IS NULL AND %3$s IS NULL)' ELSE '%s %s %s' END,
        value, test, '{_KEY}.k' || n), ' AND ' ORDER BY n),
    'predicate', coalesce(pg_catalog.pg_get_expr(i.indpred, i.indrelid), 'true'),
    'hashed', coalesce(pg_catalog.string_agg(hashed, ', ' ORDER BY n), '0'),
    'titles', pg_catalog.array_agg(title ORDER BY n),
    'equal_columns', pg_catalog.array_remove(
        pg_catalog.array_agg(CASE WHEN is_equality THEN attname END), NULL),
    'nulls_are_equal', {_NULLS_ARE_EQUAL},
    'can_be_checked', NOT 0 IN {_USED} AND pg_catalog.bool_and(
        NOT i.indisexclusion OR oprname IN ('=', '&&', '~=')))
FROM ({_PARTS}) AS part)"""
# Of `c`. The index of a table with children by inheritance does not cover theirs.
SOURCE = """pg_catalog.format(CASE c.relkind WHEN 'p' THEN '%s.%I' ELSE 'ONLY %s.%I' END,
    c.relnamespace::pg_catalog.regnamespace, c.relname)"""
INDEXES = """pg_catalog.pg_index i JOIN pg_catalog.pg_class c ON c.oid = i.indrelid
    AND (i.indisunique OR i.indisexclusion) AND i.indisready
LEFT JOIN pg_catalog.pg_constraint k ON (k.conindid, k.conrelid) = (i.indexrelid, i.indrelid)
    AND k.contype IN ('p', 'u', 'x')"""


def candidates(typed: str) -> str:
    """`typed` unnests the arrays in the parameter $1 into columns of their own types."""
    count = "pg_catalog.cardinality(($1::text[])[1]::text[])"
    return f"(SELECT pg_catalog.generate_series(0, {count} - 1) AS {ROW_NUMBER}, {typed})"


def keys(rows: str, values: str, predicate: str) -> str:
    """Of those `rows` that the index would hold, as k1, k2, …."""
    return f"(SELECT {ROW_NUMBER}, {values} FROM {rows} AS given WHERE {predicate} OFFSET 0)"


def holders(keys: str, source: str, match: str, predicate: str, locking: str) -> str:
    """For each row that has one of the `keys`: the candidate's number, and the row's version."""
    return (
        f"SELECT {_KEY}.{ROW_NUMBER}, found.* FROM {keys} AS {_KEY}, LATERAL ("
        f"SELECT tableoid, ctid, xmin, xmax FROM {source} WHERE {match} AND {predicate} "
        f"OFFSET 0 {locking}) AS found(relation, tid, inserter, deleter)"
    )
