"""Keeps a client of a read-only server from lifting that on a shard.

Before version 16, PostgreSQL lets code reset `transaction_read_only`. The executor would roll back
what is then written, but that does not move a sequence back.
"""

from collections.abc import Sequence
from contextlib import suppress

from asyncexec.errors import read_only
from asyncexec.session.functions.calls import calls_in, constant
from asyncexec.session.setting import READ_ONLY
from asyncexec.sql.code import ANY_SETTING, read_code
from asyncexec.sql.tree import Tree


def check_query(sql: str, args: Sequence[object]) -> None:
    calls = calls_in(sql)
    for call in calls.by_name.get("set_config", ()) if calls else ():
        name, value, *_ = [*(_known(one, args) for one in call.get("args", ())), None, None]
        if (name or "").lower() == READ_ONLY or (name is None and value is None):
            raise read_only(f"this statement may change {READ_ONLY}")


def check_block(sql: str) -> None:
    """For a DO."""
    code = read_code(sql)
    if code.dynamic or not code.settings.isdisjoint((READ_ONLY, ANY_SETTING)):
        raise read_only(f"this block may change {READ_ONLY}")


def _known(argument: Tree, args: Sequence[object]) -> str | None:
    with suppress(LookupError):
        if isinstance(value := constant(argument, args), str):
            return value
    return None
