"""SQL text to trees, within stated limits of size and depth."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import postgast
from postgast import pg_query_pb2
from postgast.errors import check_error
from postgast.native import lib

from asyncexec.errors import PlanError
from asyncexec.runtime.time_slices import checkpoint, in_thread, paced
from asyncexec.sql.tree import Tree, without

T = TypeVar("T")

MAX_CHARS = 4 << 20
MAX_CHARS_WITH_LISTS = 32 << 20  # of literals, which are taken out before it is parsed
# Operators or set operations in a row. PostgreSQL's own stack ends at a few times this.
MAX_CHAIN = 2000
# Levels of the tree, of which a nested call takes three and a nested subquery about six.
MAX_LEVELS = 240
MAX_PARAMETERS = 65_535  # the protocol counts them in 16 bits

# The parser recurses in C with no guard. This much text cannot nest deeply enough to crash it.
ALWAYS_SAFE_CHARS = 10_000
_MAX_UNPACED_JSON = 100_000  # characters, which are read in a millisecond
_NESTING = (dict, list)
_MAX_INLINE_CHARS = 20_000  # which the parser reads in a few milliseconds
_MAX_UNFLATTENED_CHAIN = 16
_MAX_UNFLATTENED_LITERALS = 64
_COMMENTS = (pg_query_pb2.SQL_COMMENT, pg_query_pb2.C_COMMENT)
_CONSTANTS = {getattr(pg_query_pb2, f"{kind}CONST") for kind in ("S", "US", "I", "F", "B", "X")}
_POSITIONS = frozenset(
    {"location", "name_location", "list_start", "list_end", "rexpr_list_start", "rexpr_list_end"}
)
_FLAT_SEPARATORS = frozenset({b",", b"AND", b"OR", b"WHEN", b"SELECT", b";"})
_NESTING_SEPARATORS = frozenset({b"UNION", b"INTERSECT", b"EXCEPT", b"JOIN"})
# A server prints the marks of a view's CYCLE clause as casts, which the grammar does not take.
_CAST_MARK = re.compile(r"( (?:TO|DEFAULT) )('(?:[^']|'')*')::(.+?)(?= DEFAULT | USING )")
_CYCLE_CLAUSE = re.compile(r"^ *\) (?:SEARCH .* )?CYCLE .*$", re.MULTILINE)
_JSON_TOKEN = re.compile(r'[][{}]|"(?:[^"\\]|\\.)*"|[^][{},:\s"]+')


class Token(NamedTuple):
    text: bytes
    end: int  # in bytes


def check_text(sql: object) -> str:
    if not isinstance(sql, str):
        raise PlanError(f"SQL must be text, not {type(sql).__name__}")
    # The server and the parser would both take a NUL for the end of the statement.
    if "\0" in sql:
        raise PlanError("SQL cannot contain a NUL character", sqlstate="22021")
    if not sql.isascii():
        try:
            sql.encode()
        except UnicodeEncodeError:
            raise PlanError("SQL must be valid Unicode", sqlstate="22021") from None
    return sql


def check_parameter(number: int) -> int:
    if number > MAX_PARAMETERS:
        raise PlanError(
            f"a statement can have at most {MAX_PARAMETERS} parameters, with those that are "
            "added to it for now(), a LIMIT and the rows that it is sent",
            sqlstate="54000",
            hint="Pass long lists as array parameters: = ANY($1), or unnest($1, $2) for rows.",
        )
    return number


def parse(sql: str, *, generated: bool = False) -> list[Tree]:
    """The statements in `sql`. One that was `generated` from a checked one may be a bit larger."""
    if not generated:
        if len(check_text(sql)) > MAX_CHARS:
            raise PlanError(
                f"a statement can have at most {MAX_CHARS} characters, or "
                f"{MAX_CHARS_WITH_LISTS} with its IN and VALUES lists of plain literals",
                sqlstate="54000",
                hint="Pass long lists as one array parameter: = ANY($1).",
            )
        if len(sql) > ALWAYS_SAFE_CHARS:
            _check_nesting(sql)
    elif " CYCLE " in sql:
        sql = _CYCLE_CLAUSE.sub(lambda clause: _CAST_MARK.sub(r"\1\3 \2", clause[0]), sql)
    room = MAX_LEVELS + (MAX_LEVELS // 2 if generated else 0)
    return [_flatten(raw, room) for raw in raw_statements(sql)]


def raw_statements(sql: str) -> list[Tree]:
    """As the parser gives them, with locations. The caller answers for their depth."""
    statements: list[Tree] = _load_json(_call_parser(_parse_to_json, sql))["stmts"]
    return [raw["stmt"] for raw in statements]


def split(script: str) -> list[str]:
    parse(script)  # for its limits, and the position of a mistake
    statements: list[str] = postgast.split(script)
    return statements


@lru_cache(maxsize=256)
def expression_tree(sql: str) -> Tree:
    """Of an expression of ours. It is shared, and must not be changed."""
    tree: Tree = parse(f"SELECT {sql}")[0]["SelectStmt"]["targetList"][0]["ResTarget"]["val"]
    return tree


def tokens(sql: str) -> list[Token]:
    """Without the comments."""
    scanned, text = paced(_call_parser(postgast.scan, sql).tokens), sql.encode()
    return [Token(text[t.start : t.end], t.end) for t in scanned if t.token not in _COMMENTS]


def without_constants(sql: str) -> str:
    """With `?` for each, and no comments. Of text that breaks off, as much as is surely safe."""
    try:
        scanned, text = _call_parser(postgast.scan, sql).tokens, sql.encode()
    except PlanError:
        return re.split(r"""['"$\d]|/\*|--""", sql, maxsplit=1)[0] + "?"
    parts, end = [], 0
    for token in scanned:
        if token.token not in _COMMENTS:
            word = b"?" if token.token in _CONSTANTS else text[token.start : token.end]
            parts += [b" " * (token.start > end), word]
            end = token.end
    return b"".join(parts).decode().strip()


def too_deep() -> PlanError:
    return PlanError(
        f"the statement is nested too deeply: the limits are {MAX_CHAIN} operators or set "
        f"operations in a row, and {MAX_LEVELS} levels of its parse tree",
        sqlstate="54001",
    )


def _check_nesting(sql: str) -> None:
    """Refuses by an upper bound on the depth: the tokens that are not in a flat list."""
    levels = [[0, 0]]  # for each open bracket: separators that nest, and tokens since a flat one
    depth = 0
    for token in paced(tokens(sql)):
        word, level = token.text.upper(), levels[-1]
        if word in (b"(", b"["):
            levels.append([1, 0])
            depth += 1
        elif word in (b")", b"]") and len(levels) > 1:
            depth -= sum(levels.pop())
        elif word in _FLAT_SEPARATORS:
            depth -= level[1]
            level[1] = 0
        else:
            level[word not in _NESTING_SEPARATORS] += 1
            depth += 1
        if depth > 8 * MAX_CHAIN:
            raise too_deep()


def _call_parser(function: Callable[[str], T], sql: str) -> T:
    try:
        return in_thread(function, sql) if len(sql) > _MAX_INLINE_CHARS else function(sql)
    except postgast.PgQueryError as error:
        raise _syntax_error(error, sql) from None


def _parse_to_json(sql: str) -> str:
    """JSON, because protobuf refuses a tree of a hundred levels."""
    result = lib.pg_query_parse(sql.encode())
    try:
        check_error(result)
        document: str = result.parse_tree.decode()
        return document
    finally:
        lib.pg_query_free_parse_result(result)


def _after_a_checkpoint(fields: Tree) -> Tree:
    checkpoint()
    return fields


def _load_json(text: str) -> Any:
    try:
        return json.loads(
            text, object_hook=_after_a_checkpoint if len(text) > _MAX_UNPACED_JSON else None
        )
    except RecursionError:
        pass
    stack: list[list[Any]] = [[]]
    for token in (match[0] for match in paced(_JSON_TOKEN.finditer(text))):
        if token in "[{":
            stack.append([])
        elif token in "]}":
            items = stack.pop()
            stack[-1].append(
                items if token == "]" else dict(zip(items[::2], items[1::2], strict=True))
            )
        else:
            stack[-1].append(json.loads(token))
    return stack[0][0]


def _flatten(value: Any, room: int) -> Any:
    if not isinstance(value, _NESTING):
        return value
    if not room:
        raise too_deep()
    if isinstance(value, list):
        return [_flatten(item, room - 1) for item in paced(value)]
    if "String" in value and room > 1:
        return value
    if "larg" in value and "op" in value:
        value = _flatten_set_operation(value)
    elif "A_Expr" in value:
        value = _flatten_operators(value)
    flat: Tree = {
        name: v if type(v) is str else _flatten(v, room - 1)
        for name, v in value.items()
        if name not in _POSITIONS
    }
    if flat.get("kind") == "AEXPR_IN":
        items = flat["rexpr"]["List"]["items"]
        if len(items) > _MAX_UNFLATTENED_LITERALS and all("A_Const" in item for item in items):
            flat["rexpr"] = {"List": {"items": [{"Literals": {"items": tuple(items)}}]}}
    return flat


def _flatten_set_operation(fields: Tree) -> Tree:
    """Each branch but the first says in `joined_by` how it meets those before it."""
    branches = []
    left = fields
    while True:
        operator = left["op"].removeprefix("SETOP_") + (" ALL" if left.get("all") else "")
        branches.append({"joined_by": operator, "query": {"SelectStmt": left["rarg"]}})
        left = left["larg"]
        if "larg" not in left or left.keys() - {"op", "all", "larg", "rarg", "limitOption"}:
            break
    if len(branches) > MAX_CHAIN:
        raise too_deep()
    branches.append({"query": {"SelectStmt": left}})
    return without(fields, "larg", "rarg", "all") | {"op": "SETOP_NONE", "branches": branches[::-1]}


def _flatten_operators(node: Tree) -> Tree:
    operands, operators = [], []
    left = node
    while (link := left.get("A_Expr", {})).get("kind") == "AEXPR_OP" and "lexpr" in link:
        if len(link["name"]) > 1:
            break
        operands.append(link["rexpr"])
        operators.append(link["name"][0]["String"]["sval"])
        left = link["lexpr"]
    if len(operators) <= _MAX_UNFLATTENED_CHAIN:
        return node
    if len(operators) > MAX_CHAIN:
        raise too_deep()
    return {"OperatorChain": {"operands": [left, *operands[::-1]], "operators": operators[::-1]}}


def _syntax_error(error: postgast.PgQueryError, sql: str) -> PlanError:
    if "memory exhausted" in error.message:  # the parser's own stack
        return too_deep()
    return PlanError(error.message, sqlstate="42601", sql=sql, position=error.cursorpos or None)
