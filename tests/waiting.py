"""For what the runtime does of its own accord, and tells nobody of."""

import asyncio


async def until(condition):
    """pytest's own timeout bounds it."""
    while not condition():
        await asyncio.sleep(0.005)
