"""How clients share the event loop. A request that runs waits for its model anyway; all other work waits here.

Large messages are read, parsed, copied, compressed and written in pieces of about a millisecond, and clients take
turns with their pieces. Refusals, and calls that run no model, are answered a few at a time. While a more urgent
request runs and no core is free, pieces wait for it, but for one every 20 ms. An upload has not said yet how urgent it
is, so it counts as its connection's last request did.

Copying to and from clients' shared memory is not divided, so 64 MiB there hold the others up for tens of milliseconds.
"""

import asyncio
import collections
import contextlib
import contextvars
import functools
import re
from collections.abc import Iterator
from pathlib import Path

from nnsched._os import machine
from nnsched._serve.inference.clients import Client, Urgency

client = contextvars.ContextVar[Client]("client")  # for whom a task works
urgency = contextvars.ContextVar[Urgency | None]("urgency", default=None)  # of its request, once there is a guess
# A piece takes under a millisecond, so work that gives way still gets about the share that starved jobs do.
_SECONDS_A_LOOK, _LOOKS_A_PIECE = 0.002, 10
_cores = functools.cache(machine.usable_cores)
_long_work = asyncio.Lock()
_running = collections.Counter[Urgency]()
_giving_way: collections.defaultdict[Urgency, asyncio.Lock] = collections.defaultdict(asyncio.Lock)


@contextlib.contextmanager
def running(its_urgency: Urgency) -> Iterator[None]:
    """Around a request's time in the runtime."""
    _running[its_urgency] += 1
    try:
        yield
    finally:
        _running[its_urgency] -= 1


async def after_urgent_requests() -> None:
    """Before each piece of work on a large message.

    The scheduler pauses other jobs for an urgent one, but the kernel would let this process take a core from it, and
    then the client that we write to.
    """
    own = urgency.get()
    if own is not None and _is_in_the_way(own):
        async with _giving_way[own]:
            for _ in range(_LOOKS_A_PIECE):
                if not _is_in_the_way(own):
                    break
                await asyncio.sleep(_SECONDS_A_LOOK)


def _is_in_the_way(own: Urgency) -> bool:
    return any(count and other > own for other, count in _running.items()) and _is_machine_full()


def _is_machine_full() -> bool:
    """Whether more threads can run, with this one, than we have cores. Where that is hidden, it is taken to be so."""
    runnable = re.search(r"(\d+)/", machine.setting(Path("/proc/loadavg")))
    return not runnable or not 0 < int(runnable[1]) <= _cores()


async def for_long_work() -> None:
    """Before each piece of long work, such as parsing. The loop does one in a round, for one client after another."""
    await after_urgent_requests()
    async with client.get().long_work[urgency.get()], _long_work:
        await asyncio.sleep(0)


async def for_short_work() -> None:
    """Before a refusal, or a stream's next message. The loop does a few for each client in a round."""
    async with client.get().short_work:
        await asyncio.sleep(0)
