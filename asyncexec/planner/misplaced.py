"""Plans without a placement that the rows do not follow, and refuses what cannot do without it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.catalog.samples import MisplacedKey
from asyncexec.config.placement.placements import Placement
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.sources import SHARD
from asyncexec.planner.logical.writes import Insert, Merge
from asyncexec.planner.pruning import Kept, Pruner
from asyncexec.topology.shard import Shard


class MisplacedTables:
    """For a statement that names a table of such a placement."""

    def __init__(
        self,
        misplaced: Mapping[Placement, MisplacedKey],
        bind_to: Callable[[Sequence[Table]], Bound],
        bound: Bound,
        catalog: Catalog,
        shards: Mapping[str, Shard],
    ) -> None:
        self._misplaced = misplaced
        self._tables = tables = [source.table for source in bound.tables]
        self._narrowed = shards is not catalog.all_shards
        inserts = [write for write in bound.writes if isinstance(write, Insert)]
        self._inserts = bool(inserts) or any(
            isinstance(w, Merge) and w.doing("INSERT") for w in bound.writes
        )
        named = bool(inserts) and all(SHARD in insert.fillable for insert in inserts)
        self._names_its_shard = named or len(shards) == 1
        doubted = [replace(t, misplaced=t.placement in misplaced) for t in tables]
        self._by_name = Pruner(bind_to(doubted), catalog)

    def kept(self, by_key: Sequence[Kept], args: Sequence[object]) -> tuple[Kept, ...]:
        """The shards that are kept by name alone."""
        by_name = self._by_name.kept(args)
        for table, keyed, named in zip(self._tables, by_key, by_name, strict=True):
            key = table.placement and self._misplaced.get(table.placement)
            if key and not table.named_shard:
                if table.written and self._inserts:
                    relies = not self._names_its_shard
                else:
                    relies = keyed is not None and named is None and not self._narrowed
                if relies:
                    raise key.refusal()
        return by_name

    def without_placement(self, table: Table) -> Table:
        """New rows must still go where it says, and a key still cannot be updated."""
        if table.placement not in self._misplaced or (table.written and self._inserts):
            return table
        if table.written:
            return replace(table, misplaced=True)
        return replace(table, placement=None, key=None)
