"""Rude clients of every kind, one after another, at a server that a neighbour is using over HTTP and gRPC.

It exits with 1 if the neighbour is refused, gets a wrong value or is left hanging, if the server grows past its bound
or logs anything, or if it has not closed their connections and ended their requests once the clients have gone.
"""

import argparse
import asyncio
import contextlib
import os
import random
import re
import time
from pathlib import Path
from typing import Any

import bare_clients
import chaos_run
import processes
import rude_clients

SECONDS_TO_SETTLE = 20


async def neighbour(way: str, server: Any, until: float) -> int:
    """The count of its requests. It keeps connecting afresh, since that has to work too."""
    count = 0
    while not count or time.monotonic() < until:
        async with asyncio.timeout(chaos_run.HANGING), rude_clients.NEIGHBOURS[way](server) as call:
            for _ in range(10):
                await call()
                await asyncio.sleep(0.005)
        count += 10
    return count


async def beside(name: str, server: Any, seconds: float, most_memory: int) -> list[str]:
    with rude_clients.running(rude_clients.KINDS[name], server) as client:
        until, peak = time.monotonic() + seconds, 0
        calls = (neighbour(way, server, until) for way in rude_clients.NEIGHBOURS)
        outcomes = asyncio.gather(*calls, return_exceptions=True)
        while not outcomes.done():
            peak = max(peak, rude_clients.memory(server))
            await asyncio.sleep(0.2)
        faults = [f"the neighbour: {each!r}" for each in outcomes.result() if isinstance(each, BaseException)]
        if not client.is_alive():
            faults.append("the rude client has failed")
    if peak > most_memory:
        faults.append(f"the server grew to {peak >> 20} MiB")
    print(f"{name}: the neighbour's requests {outcomes.result()}, the server's memory {peak >> 20} MiB", flush=True)
    return [f"beside {name}, {each}" for each in faults]


async def pending(server: Any) -> int:
    async with bare_clients.connected(server.http, rude_clients.NEIGHBOUR) as (reader, writer):
        writer.write(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        _, text = await bare_clients.http_answer(reader)
    return sum(round(float(each)) for each in re.findall(rb"(?m)^nv_inference_pending_request_count\S* (.*)", text))


async def has_settled(server: Any, front: int, sockets: int) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(SECONDS_TO_SETTLE):
            while sockets_of(front) > sockets or await pending(server):
                await asyncio.sleep(0.1)
        return True
    return False


def sockets_of(pid: int) -> int:
    count = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += os.readlink(link).startswith("socket:")
    return count


async def spell(server: Any, names: list[str], seconds: float) -> list[str]:
    (front,) = (
        pid for pid in processes.children(server.pid) if b"inference" in Path(f"/proc/{pid}/cmdline").read_bytes()
    )
    await asyncio.gather(*(neighbour(way, server, 0) for way in rude_clients.NEIGHBOURS))
    sockets, lines, faults = sockets_of(front), len(server.log), []
    most_memory = rude_clients.memory(server) + rude_clients.MOST_GROWTH
    for name in names:
        faults += await beside(name, server, seconds, most_memory)
        if not await has_settled(server, front, sockets):
            faults.append(f"after {name}, the server still has its connections or its requests")
    return faults + [f"the server: {line.strip()}" for line in server.log[lines:]]


def main(options: argparse.Namespace) -> list[str]:
    names = [name for name in rude_clients.KINDS if options.only in name] * options.rounds
    random.Random(options.seed).shuffle(names)
    with rude_clients.server() as server:
        faults = asyncio.run(spell(server, names, options.seconds))
        server.terminate()
        if status := server.wait():
            faults.append(f"the server ended with {status}")
    return faults if names else [f"no kind has {options.only!r} in its name"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/chaos --network", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=6, help="for each kind")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", default="", help="the kinds with this in their names")
    chaos_run.conclude(main(parser.parse_args()))
