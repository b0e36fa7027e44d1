"""One query's `memory_limit`, shared by everything in it that holds rows.

Nobody ever waits for memory, so it cannot cause a deadlock: whoever is refused uses the file.
"""

from __future__ import annotations

from typing import Self

from asyncexec.errors import ResourceError
from asyncexec.runtime.stats import NodeStats, QueryStats

# With less than this, a node would move its rows through the file a handful at a time.
_MIN_ROOM_BYTES = 512 << 10
# An allocator cannot fit every new array into the gaps that freed ones leave.
_RESIDENT_PER_ALLOCATED = 1.5
# Arrow cannot hold 2 GiB of one text column, and a workspace counts its rows at least twice.
_MAX_WORKSPACE_BYTES = 3 << 30
_SMALL_LIMIT_BYTES = 256 << 20
_MIN_SCAN_BATCH_BYTES = 64 << 10
_MIN_BATCH_BYTES = 256 << 10
_MAX_BATCH_BYTES = 8 << 20


class Memory:
    """The budget. Used only from the event loop."""

    def __init__(self, limit: int, stats: QueryStats, scans: int) -> None:
        self.limit = limit
        # Each scan has up to four batches on their way, which get an eighth of the limit in all.
        self.scan_batch_bytes = max(limit // (32 * scans or 1), _MIN_SCAN_BATCH_BYTES)
        self.used = 0
        self.stats = stats
        self.workspaces: set[Workspace] = set()

    @property
    def scarce(self) -> bool:
        """Whether what allocators keep for speed would be felt beside the limit."""
        return self.limit <= _SMALL_LIMIT_BYTES or self.stats.spilled_bytes > 0

    @property
    def batch_bytes(self) -> int:
        """The size of a batch that a node makes. Batches on their way up are not counted."""
        return min(max(self.limit // 64, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES)

    @property
    def share(self) -> int:
        """What each open workspace is sure to get. Together they are sure of half the limit."""
        return self.limit // (2 * len(self.workspaces) or 1)

    def holding(self, stats: NodeStats) -> Holding:
        return Holding(self, stats)

    def workspace(self, stats: NodeStats) -> Workspace:
        return Workspace(self, stats)

    def free_for(self, holding: Holding) -> int:
        share = self.share
        promised = sum(max(share - w.nbytes, 0) for w in self.workspaces if w is not holding)
        return self.limit - self.used - promised


class Holding:
    """The part of the budget that one run of a node has taken. Leaving it releases all."""

    def __init__(self, memory: Memory, stats: NodeStats) -> None:
        self.nbytes = 0
        self._memory = memory
        self._stats = stats

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def available(self) -> int:
        return self._memory.free_for(self)

    def try_grow(self, nbytes: int) -> bool:
        """False, with nothing taken, if the budget has no room."""
        if nbytes > 0 and nbytes > self.available:
            return False
        self.grow(nbytes)
        return True

    def grow(self, nbytes: int) -> None:
        """Count bytes that are held whether or not there is room."""
        memory, node = self._memory, self._stats
        self.nbytes += nbytes
        memory.used += nbytes
        node.memory_bytes += nbytes
        node.peak_memory_bytes = max(node.peak_memory_bytes, node.memory_bytes)
        memory.stats.peak_memory_bytes = max(memory.stats.peak_memory_bytes, memory.used)

    def resize(self, nbytes: int) -> None:
        self.grow(nbytes - self.nbytes)

    def release(self, nbytes: int | None = None) -> None:
        """Give back `nbytes`, or all."""
        self.grow(-(self.nbytes if nbytes is None else nbytes))


class Workspace(Holding):
    """The holding of a node that spills. While it is entered, others leave it its share.

    So a node below, which fills up first, cannot reduce one above to spilling every batch.
    """

    def __enter__(self) -> Self:
        self._memory.workspaces.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._memory.workspaces.discard(self)
        self.release()

    @property
    def available(self) -> int:
        free = max(super().available, self._memory.share - self.nbytes)
        return min(free, _MAX_WORKSPACE_BYTES - self.nbytes)

    def try_reserve(self, cost: int) -> bool:
        """Hold enough for work that allocates `cost` bytes, in place of what is held."""
        return self.try_grow(int(cost * _RESIDENT_PER_ALLOCATED) - self.nbytes)

    @property
    def fair_room(self) -> int:
        """What work may allocate in an equal part of the limit."""
        return _room_in(min(2 * self._memory.share, _MAX_WORKSPACE_BYTES))

    def claim_room(self) -> int:
        """Exchange what is held for as much as can be had of the fair room."""
        room = min(self.fair_room, _room_in(self.nbytes + self.available))
        self.resize(int(room * _RESIDENT_PER_ALLOCATED))
        return room


def _room_in(nbytes: int) -> int:
    return max(int(nbytes / _RESIDENT_PER_ALLOCATED), _MIN_ROOM_BYTES)


def result_too_large(limit: int) -> ResourceError:
    return ResourceError(
        f"the result is larger than memory_limit ({limit:,} bytes), so it cannot be collected",
        sqlstate="53200",
        hint="Read it a batch at a time with `executor.stream`, or raise memory_limit.",
    )
