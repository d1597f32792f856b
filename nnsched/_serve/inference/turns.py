"""How clients share the loop. A request that runs waits for its model anyway; all other work waits here."""

import asyncio
import contextvars

from nnsched import Priority
from nnsched._serve.inference.clients import Client

client = contextvars.ContextVar[Client]("client")  # for whom a task works
priority = contextvars.ContextVar[Priority | None]("priority", default=None)
_long_work = asyncio.Lock()


async def for_a_transfer() -> None:
    await asyncio.sleep(0)


async def for_long_work() -> None:
    """Before each piece of long work, such as parsing. The loop does one in a round, for one client after another."""
    async with client.get().long_work, _long_work:
        await asyncio.sleep(0)


async def for_short_work() -> None:
    """Before a refusal, or a stream's next message. The loop does a few for each client in a round."""
    async with client.get().short_work:
        await asyncio.sleep(0)
