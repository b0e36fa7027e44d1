"""EXPLAIN's options, and a plan in each of its formats."""

import json
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

from asyncexec.errors import PlanError
from asyncexec.execution import explain
from asyncexec.execution.plan_state import PlanState
from asyncexec.nodes.base import Operator, estimated_rows, label_of
from asyncexec.runtime.stats import QueryStats
from asyncexec.sql.tree import Tree, unwrap
from asyncexec.values import types
from asyncexec.values.types import Column, Columns, Kind, PgType

_TYPES = {
    "text": types.TEXT,
    "json": types.JSON,
    "yaml": types.TEXT,
    "xml": PgType(Kind.OTHER, "xml"),
}
_FLAGS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_NEED_ANALYZE = ("timing", "wal")
# The shards' own buffers, settings and so on are not in the executor's plan.
_OPTIONS = frozenset(
    "analyze costs timing summary verbose buffers wal settings memory generic_plan".split()
)


class ExplainOptions(NamedTuple):
    analyze: bool
    format: str
    shown: explain.Shown

    @property
    def columns(self) -> Columns:
        return (Column("QUERY PLAN", _TYPES[self.format]),)

    def render(self, root: PlanState, measured: QueryStats | None) -> str:
        if self.format == "text":
            return explain.render(root, measured, self.shown)
        whole: dict[str, Any] = {"Plan": _node(root, None, measured is not None, self.shown)}
        if measured is not None and self.shown.summary:
            whole["Execution Time"] = _milliseconds(measured.elapsed_seconds)
        if self.format == "json":
            return json.dumps([whole], indent=2, ensure_ascii=False)
        if self.format == "yaml":
            return "\n".join(_yaml([whole]))
        query = "".join(f"  {line}\n" for line in _xml("Query", whole))
        return f'<explain xmlns="http://www.postgresql.org/2009/explain">\n{query}</explain>'

    def rows(self, rendered: str) -> list[str]:
        return rendered.split("\n") if self.format == "text" else [rendered]


def read_options(given: list[Tree]) -> ExplainOptions:
    flags, chosen = dict[str, bool](), "text"
    for option in (node["DefElem"] for node in given):
        name = option["defname"]
        value = next(iter(unwrap(option["arg"])[1].values()), 0) if "arg" in option else None
        if name == "format" and value is not None:
            if (chosen := str(value)) not in _TYPES:
                message = f'unrecognized value for EXPLAIN option "format": "{value}"'
                raise PlanError(message, sqlstate="22023")
        elif name in _OPTIONS:
            if (flag := _FLAGS.get("on" if value is None else str(value).lower())) is None:
                raise PlanError(f"{name} requires a Boolean value", sqlstate="42601")
            flags[name] = flag
        elif name != "serialize":
            raise PlanError(f'unrecognized EXPLAIN option "{name}"', sqlstate="42601")
    analyze = flags.get("analyze", False)
    for name in _NEED_ANALYZE:
        if flags.get(name) and not analyze:
            raise PlanError(f"EXPLAIN option {name.upper()} requires ANALYZE", sqlstate="22023")
    shown = explain.Shown(*(flags.get(name, True) for name in explain.Shown._fields))
    return ExplainOptions(analyze, chosen, shown)


def _node(
    state: PlanState, role: str | None, analyzed: bool, shown: explain.Shown
) -> dict[str, Any]:
    """Under PostgreSQL's names where it has them, for the tools that draw a plan."""
    node, stats, scan = state.node, state.stats, state.stats.scan
    estimate = estimated_rows(node) if shown.costs else None
    fields: dict[str, Any] = {"Node Type": label_of(node), "Parent Relationship": role}
    roles = node.child_titles() if isinstance(node, Operator) else ()
    if isinstance(node, Operator):
        fields |= {"Details": node.details() or None, "Notes": "\n".join(node.notes()) or None}
    fields["Shard"] = state.use and state.use.shard
    fields["Plan Rows"] = None if estimate is None else round(estimate)
    if analyzed:
        if shown.timing and stats.first_batch_at is not None and stats.last_batch_at is not None:
            fields["Actual Startup Time"] = _milliseconds(stats.first_batch_at)
            fields["Actual Total Time"] = _milliseconds(stats.last_batch_at)
        fields["Actual Rows"] = round(stats.rows / (stats.loops or 1))
        fields["Actual Loops"] = stats.loops
        fields["Peak Memory Bytes"] = stats.peak_memory_bytes or None
        fields["Spilled Bytes"] = stats.spilled_bytes or None
        if scan is not None:
            fields |= {"Received Bytes": scan.bytes_received, "Round Trips": scan.round_trips}
    children = zip_longest(state.children, roles)
    fields["Plans"] = [
        _node(child, own or None, analyzed, shown) for child, own in children
    ] or None
    return {name: value for name, value in fields.items() if value is not None}


def _yaml(value: list[Any] | dict[str, Any]) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from (("  " if n else "- ") + line for n, line in enumerate(_yaml(item)))
        return
    for name, field in value.items():
        if isinstance(field, list | dict):
            yield f"{name}: "
            yield from ("  " + line for line in _yaml(field))
        else:
            yield f"{name}: {json.dumps(field, ensure_ascii=False)}"


def _xml(name: str, value: object) -> Iterator[str]:
    tag = name.replace(" ", "-")
    if not isinstance(value, list | dict):
        yield f"<{tag}>{escape(explain.printable(str(value)))}</{tag}>"
        return
    yield f"<{tag}>"
    for child in value.items() if isinstance(value, dict) else (("Plan", one) for one in value):
        yield from ("  " + line for line in _xml(*child))
    yield f"</{tag}>"


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 3)
