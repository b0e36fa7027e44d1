"""Keeps planning for many shards from blocking the event loop."""

import asyncio

# A pass over fewer shards than this takes a millisecond or two.
_MANY_SHARDS = 100


async def give_a_turn(shards: int) -> bool:
    """After work for so many shards. Whether other tasks have run."""
    if shards < _MANY_SHARDS:
        return False
    await asyncio.sleep(0)
    return True
