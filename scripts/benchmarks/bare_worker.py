"""The floor for a request: a worker that runs one session on fixed shared memory, and is rung with one byte.

It has no checks, deadlines, queue or statistics, and survives no fault.
"""

import asyncio
import contextlib
import mmap
import multiprocessing
import os
import select
import socket
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers

_LINGER = 0.0005  # as our own workers do


def _views(file: int, arrays: list[Any]) -> list[Any]:
    os.ftruncate(
        file, len(arrays) * (room := mmap.PAGESIZE * (1 + max(each.nbytes for each in arrays) // mmap.PAGESIZE))
    )
    memory = mmap.mmap(file, 0)
    return [np.ndarray(each.shape, each.dtype, memory, place * room) for place, each in enumerate(arrays)]


def _serve(end: socket.socket, path: Path | bytes, names: list[str], arrays: list[Any]) -> None:
    views, session = _views(socket.recv_fds(end, 1, 1)[1][0], arrays), peers.session(path, 1)
    inputs, incoming, is_brisk = dict(zip(names, views, strict=False)), select.poll(), False
    incoming.register(end, select.POLLIN)
    while True:
        until = time.monotonic() + _LINGER
        while is_brisk and not incoming.poll(0) and time.monotonic() < until:
            os.sched_yield()
        if not end.recv(1):
            return
        is_brisk = time.monotonic() < until
        for view, result in zip(views[len(names) :], session.run(None, inputs), strict=True):
            view[...] = result
        end.send(b".")


def _relay(one: socket.socket, other: socket.socket) -> None:
    loop = asyncio.new_event_loop()

    def forward(source: socket.socket, sink: socket.socket) -> None:
        if data := source.recv(1):
            sink.send(data)
        else:
            loop.stop()

    loop.add_reader(one, forward, one, other)
    loop.add_reader(other, forward, other, one)
    loop.run_forever()


@contextlib.contextmanager
def bare_worker(
    path: Path | bytes, inputs: Mapping[str, Any], *, is_relayed: bool = False
) -> Iterator[Callable[[], Awaitable[list[Any]]]]:
    """If it `is_relayed`, each byte passes through the event loop of a third process, as through a server's."""
    arrays = [*inputs.values(), *peers.session(path, 1).run(None, inputs)]
    (ours, theirs), file, loop = socket.socketpair(), os.memfd_create("bare"), asyncio.get_running_loop()
    views, answers = _views(file, arrays), list[asyncio.Future[bytes]]()
    process = multiprocessing.get_context("spawn").Process
    children = [process(target=_serve, args=(theirs, path, list(inputs), arrays))]
    socket.send_fds(ours, [b"."], [file])
    ends = [ours, theirs]
    if is_relayed:
        ends += socket.socketpair()
        children.append(process(target=_relay, args=(ours, ends[-1])))
        ours = ends[-2]
    for child in children:
        child.start()
    loop.add_reader(ours, lambda: answers.pop().set_result(ours.recv(1)))

    async def run() -> list[Any]:
        for view, array in zip(views, inputs.values(), strict=False):
            view[...] = array
        answers.append(answer := loop.create_future())
        ours.send(b".")
        await answer
        return [view.copy() for view in views[len(inputs) :]]

    try:
        yield run
    finally:
        loop.remove_reader(ours)
        for end in ends:
            end.close()
        os.close(file)
        for child in children:
            child.join()
