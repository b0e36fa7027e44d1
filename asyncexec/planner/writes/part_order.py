"""The order in which the parts of one statement run across shards.

One server checks foreign keys when the whole statement ends, and here each part is a statement.
So parents are inserted before their children, and deleted after them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from asyncexec.catalog import references
from asyncexec.catalog.references import Reference
from asyncexec.errors import UnsupportedError
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.sources import CteName
from asyncexec.planner.logical.writes import Delete, Insert, Merge, Modify, key_changes
from asyncexec.postgres.metadata_query import answers, question


@dataclass(frozen=True, eq=False)
class Part:
    """A write, or a query that is to run only once. `name` is that of its rows."""

    name: CteName
    block: Block
    counted: bool = False  # in the statement's `rowcount`
    # Of a DELETE whose rows are needed before they can go: it only locks and returns them, and a
    # later part `finishes` it.
    only_locks: bool = False
    finishes: bool = False
    premature: bool = False  # a foreign key may fail that a later part would have mended

    @property
    def write(self) -> Modify | None:
        return None if self.only_locks else self.block.find(Modify)


HINT = "Run its parts one by one in a transaction, or narrow it to one shard."


async def in_order(context: Context, parts: Sequence[Part]) -> list[Part]:
    """As near to their own order as their rows and the foreign keys allow."""
    keys = await _references(context, [part.write for part in parts if part.write])
    waiting, done = [*parts], list[Part]()

    def awaited(part: Part) -> list[bool]:
        others = (other for other in waiting if other is not part)
        return [acts for other in others for key in keys for acts in _precedes(other, part, key)]

    while waiting:
        unmade = {part.name for part in waiting if not part.finishes}
        ready = [part for part in waiting if unmade.isdisjoint(part.block.needs)]
        if not ready:
            raise UnsupportedError(
                "the parts of this statement refer to each other", sqlstate="0A000"
            )
        part = next((each for each in ready if not awaited(each)), None)
        part = part or next(filter(_can_be_put_off, ready), ready[0])
        place, early = waiting.index(part), awaited(part)
        if early and _can_be_put_off(part):
            waiting[place] = replace(part, finishes=True)
            done.append(replace(part, only_locks=True))
            continue
        if any(early):
            assert part.write is not None
            raise UnsupportedError(
                f'a foreign key would pass this change of "{part.write.target.table.name}" on to '
                "rows that a later part of the statement writes",
                sqlstate="0A000",
                hint=HINT,
            )
        del waiting[place]
        done.append(replace(part, premature=bool(early) or _is_replaced(part, waiting)))
    return done


async def _references(context: Context, writes: Sequence[Modify]) -> list[Reference]:
    """A foreign key is a trigger on both its tables, so a plan's guard covers them."""
    if len(writes) < 2:
        return []
    async with context.metadata_query(context.home, ("jit", "off")) as asking:
        await asking.ask(
            step := question(references.BETWEEN, {w.target.table.name for w in writes})
        )
    return [Reference(*row) for row in answers(step)]


def _precedes(first: Part, second: Part, key: Reference) -> Iterator[bool]:
    """Gives something if `first` should: whether the key would act if it did not, or just fail."""
    if not (first.write and second.write):
        return
    tables = first.write.target.table.name, second.write.target.table.name
    if tables == (key.parent, key.child) and key.referenced and not key.deferred:
        if _stores(first, key.referenced) and _stores(second, key.columns):
            yield False
    if tables == (key.child, key.parent):
        removals = [key.acts_on_delete] * second.write.deletes
        removals += [key.acts_on_update] * _sets(second, key.referenced)
        yield from (acts for acts in removals if acts or not key.deferred)


def _stores(part: Part, columns: Sequence[str]) -> bool:
    return _inserts(part.write) or _sets(part, columns)


def _inserts(write: Modify | None) -> bool:
    return isinstance(write, Insert) or (isinstance(write, Merge) and bool(write.doing("INSERT")))


def _sets(part: Part, columns: Sequence[str]) -> bool:
    assert part.write is not None
    key, changes = part.write.target.table.key, part.write.changes
    changed = [each for each in changes if each.name != key] + key_changes(part.block)
    return any(each.name in columns for each in changed)


def _can_be_put_off(part: Part) -> bool:
    """The copies of a replicated table number their rows differently."""
    write = part.write
    return isinstance(write, Delete) and not (part.finishes or write.target.table.replicated)


def _is_replaced(part: Part, later: Sequence[Part]) -> bool:
    """Whether a row that it deletes may be inserted again, for those that refer to it."""
    inserted = {p.write.target.table.name for p in later if p.write and _inserts(p.write)}
    return bool(part.write and part.write.deletes and part.write.target.table.name in inserted)
