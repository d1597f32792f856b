"""How clients share the loop. A request that runs waits for its model anyway; all other work waits here."""

import asyncio
import contextvars

from nnsched._serve.inference.clients import Client

client = contextvars.ContextVar[Client]("client")  # for whom a task works
_long_work = asyncio.Lock()


async def for_a_piece() -> None:
    """Before each piece of long work, such as parsing. The loop does one in a round, for one client after another."""
    async with client.get().long_work, _long_work:
        await asyncio.sleep(0)


async def for_a_refusal() -> None:
    async with client.get().refusals:
        await asyncio.sleep(0)
