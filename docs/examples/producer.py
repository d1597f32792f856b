"""Another process fills frames in a shared pool, and fences say whose turn it is: python producer.py detector.onnx

The model takes an image "x" of shape (1, 3, 320, 320). No frame is copied, and only descriptors cross the socket.
"""

import asyncio
import math
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import nnsched

SHAPE, FRAMES = (1, 3, 320, 320), 3


def send(channel: socket.socket, shared: nnsched.MemoryPool | nnsched.Fence) -> None:
    socket.send_fds(channel, [b"."], [shared.fileno()])


def receive(channel: socket.socket, from_fd: Callable[[int], Any]) -> Any:
    _, (fd,), _, _ = socket.recv_fds(channel, 1, 1)
    try:
        return from_fd(fd)
    finally:
        os.close(fd)


def produce(channel: socket.socket) -> None:
    """It needs no runtime."""
    send(channel, pool := nnsched.MemoryPool(4 * math.prod(SHAPE)))
    frame = pool.array(SHAPE, "float32")
    for number in range(FRAMES):
        send(channel, filled := nnsched.Fence())
        consumed = receive(channel, nnsched.Fence.from_fd)
        frame[...] = number
        filled.signal()
        asyncio.run(consumed.wait())
    channel.close()


def consume(channel: socket.socket, path: str) -> None:
    with nnsched.BlockingRuntime() as runtime:
        detector = runtime.compile(path)
        frame = receive(channel, nnsched.MemoryPool.from_fd).array(SHAPE, "float32")
        for number in range(FRAMES):
            # The request is queued before its frame exists. The timeout covers a producer that dies.
            execution = detector.submit({"x": frame}, wait_for=[receive(channel, nnsched.Fence.from_fd)], timeout=30)
            send(channel, execution.fence)
            print(f"frame {number}:", *(f"{name} has the mean {y.mean():g}" for name, y in execution.result().items()))


if __name__ == "__main__":
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            producer = multiprocessing.get_context("spawn").Process(target=produce, args=(theirs,), daemon=True)
            producer.start()
        consume(ours, sys.argv[1])
        producer.join()
