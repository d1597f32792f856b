"""Programs that abuse a server's socket, one way each. The chaos script and the benchmarks run them beside a neighbour.

    with running("never reads", server.path):
        ...

Each of `KINDS` takes the socket's path and an event, and runs until that is set. Those that get values check them.
Give the server a `--program-memory`, as one of them fills that, and a `--cache-dir` that may be filled too.
"""

import asyncio
import contextlib
import itertools
import math
import multiprocessing
import os
import random
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser

import nnsched
from nnsched._graph import LoadOptions
from nnsched._memory import values
from nnsched._notice import GREETING, MARK
from nnsched._os.descriptors import Memfd, write_whole
from nnsched._protocol import to_server
from nnsched._protocol.channel import Framer, frame
from nnsched._protocol.link import Packet
from nnsched._protocol.messages import Failure
from nnsched._terms import Terms
from nnsched.driver import PrepareOptions

Kind = Callable[[Path, Event], None]
FORK = multiprocessing.get_context("fork")
SECONDS_TO_END = 60
X = np.float32([-1, 2, -3, 4])
HELLO = GREETING.pack(MARK, to_server.VERSION)


def parse(graph: str) -> bytes:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> rude {graph}').SerializeToString()


ABS = parse("(float[N] x) => (float[N] y) { y = Abs(x) }")
# The lowest integer divided by -1 does not fit, and x86 processors trap on it.
CRASHING = parse("(int64[1] a, int64[1] b) => (int64[1] y) { y = Div(a, b) }")


class RawProgram:
    """It speaks the protocol itself, and so is held to none of the manners of `Runtime.connect`."""

    def __init__(self, end: socket.socket) -> None:
        self.end, self._framer = end, Framer(Packet[to_server.FromServer])
        end.sendall(HELLO)
        end.recv(GREETING.size, socket.MSG_WAITALL)
        data, descriptors, _, _ = socket.recv_fds(end, 1 << 16, 1)
        if not descriptors:
            raise ConnectionRefusedError
        self.questions = socket.socket(fileno=descriptors[0])
        self._framer.feed(data)

    def receive(self) -> list[Any]:
        """Descriptors that come with them are dropped."""
        if not (data := self.end.recv(1 << 16)):
            raise ConnectionResetError
        return [message for packet in self._framer.feed(data) for message in packet.messages]

    def compile(self, model: bytes) -> int:
        files = [Memfd("model"), Memfd("samples")]
        for file, content in zip(files, (model, values.pack([])), strict=True):
            write_whole(file.fileno(), content)
        request = to_server.Compile(
            "rude", LoadOptions(), None, None, PrepareOptions(), 1, True, {}, None, None, math.inf, {}
        )
        socket.send_fds(self.end, [frame(Packet([to_server.Call(0, request)]))], [each.fileno() for each in files])
        while not (replies := [each.outcome for each in self.receive() if isinstance(each, to_server.Reply)]):
            pass
        if not isinstance(replies[0], to_server.Compiled):
            raise ConnectionRefusedError
        return replies[0].info.number

    def requests(self) -> Iterator[bytes]:
        """Of a model that it compiles, a hundred at a time."""
        model, numbers, inputs = self.compile(ABS), itertools.count(), {"x": values.Inline.of(X)}
        unused = dict.fromkeys(["pending", "targets", "replaces", "label", "stream"])
        never = dict.fromkeys(["deadline", "after_fence", "loop_timeout"], math.inf)
        rest = {"priority": nnsched.Priority.MEDIUM, "producers": (), "fences": 0, "is_deadline_fixed": False}
        while True:
            fields: dict[str, Any] = {"inputs": inputs, "submitted": time.monotonic(), **unused, **never, **rest}
            yield b"".join(frame(Packet([to_server.Submit(model, next(numbers), **fields)])) for _ in range(100))


def raw(abuse: Callable[[RawProgram, Event], None]) -> Kind:
    """It comes back whenever it is dropped."""

    def kind(path: Path, stop: Event) -> None:
        while not stop.is_set():
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as end:
                end.connect(os.fspath(path))
                with (program := RawProgram(end)).questions:
                    abuse(program, stop)
            stop.wait(0.01)

    return kind


def with_runtime(abuse: Callable[[nnsched.Runtime, Event], Any]) -> Kind:
    """It starts again after any error of nnsched's."""

    async def kind(path: Path, stop: Event) -> None:
        while not stop.is_set():
            with contextlib.suppress(nnsched.Error):
                async with nnsched.Runtime.connect(path) as runtime:
                    await abuse(runtime, stop)
            await asyncio.sleep(0.01)

    return lambda path, stop: asyncio.run(kind(path, stop))


def pour(end: socket.socket, chunks: Iterator[bytes], stop: Event) -> None:
    """As fast as the server takes them."""
    end.settimeout(0.1)
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            if stop.is_set():
                return
            with contextlib.suppress(TimeoutError):
                rest = rest[end.send(rest) :]


def drain(end: socket.socket) -> None:
    """On a thread, until the socket closes."""

    def read() -> None:
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(TimeoutError):
                    if not end.recv(1 << 20):
                        return

    end.settimeout(0.1)
    threading.Thread(target=read, daemon=True).start()


async def together(count: int, work: Callable[[], Any]) -> None:
    for outcome in await asyncio.gather(*(work() for _ in range(count)), return_exceptions=True):
        if outcome is not None:
            raise outcome


async def run_checked(model: nnsched.CompiledModel, x: Any = X) -> nnsched.Result:
    result = await model.run({"x": x})
    if not np.array_equal(result["y"], np.abs(x)):
        raise AssertionError("a wrong value")
    return result


async def saturate(runtime: nnsched.Runtime, stop: Event) -> None:
    model = await runtime.compile(ABS)

    async def call() -> None:
        while not stop.is_set():
            await run_checked(model)

    await together(16, call)


def never_read(program: RawProgram, stop: Event) -> None:
    pour(program.end, program.requests(), stop)


def flood_requests(program: RawProgram, stop: Event) -> None:
    """It reads its answers, but gives nothing back."""
    requests = program.requests()
    first = next(requests)
    drain(program.end)
    pour(program.end, itertools.chain([first], requests), stop)


def flood_questions(program: RawProgram, stop: Event) -> None:
    drain(program.questions)
    never_read_answers(program, stop)


def never_read_answers(program: RawProgram, stop: Event) -> None:
    questions = b"".join(frame(to_server.Question(0, about)) for about in ("stats", "status", "devices"))
    pour(program.questions, itertools.repeat(questions * 100), stop)


def send_huge_messages(program: RawProgram, stop: Event) -> None:
    """Just small enough to be taken, and as slow to decode as may be."""
    request = Terms(0.0, nnsched.Priority.MEDIUM, math.inf, None)
    unsent = to_server.Unsent(-1, request, Failure("Error", ""), {f"{n:x}": 0.0 for n in range(130_000)})
    pour(program.end, itertools.repeat(frame(Packet([unsent]))), stop)


def send_rubbish(path: Path, stop: Event) -> None:
    numbers = random.Random(0)
    while not stop.is_set():
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as end:
            end.settimeout(1)
            end.connect(os.fspath(path))
            body = numbers.randbytes(numbers.choice([1, 50, 5000]))
            size = numbers.choice([len(body), 1 << 31])
            end.sendall(numbers.choice([HELLO, HELLO, b"GET / HTTP/1.1"]) + size.to_bytes(4, "little") + body)
            while end.recv(1 << 16):
                pass


def hold_connections(first_words: bytes) -> Kind:
    """It opens one after another without end, and keeps the first 300 and the latest 300."""

    def kind(path: Path, stop: Event) -> None:
        ends: list[socket.socket] = []
        while not stop.is_set():
            ends.append(end := socket.socket(socket.AF_UNIX))
            end.setblocking(False)
            try:
                end.connect(os.fspath(path))
                end.send(first_words)
            except OSError:
                time.sleep(0.001)
            if len(ends) > 600:
                ends.pop(300).close()
        for end in ends:
            end.close()

    return kind


async def compile_without_end(runtime: nnsched.Runtime, stop: Event) -> None:
    """Each model is new to the cache, and slow to parse."""
    chain = " ".join(f"x{n + 1} = Abs(x{n})" for n in range(1000))
    model = parse(f"(float[N] x) => (float[N] y) {{ x0 = Neg(x) {chain} y = Abs(x1000) }}")

    async def compile_some() -> None:
        while not stop.is_set():
            with contextlib.suppress(nnsched.DeadlineMissedError):
                compiled = await runtime.compile(model, cache_token=os.urandom(8), timeout=2)
                await run_checked(compiled)
                await compiled.aclose()

    await together(16, compile_some)


async def abandon_compiles(runtime: nnsched.Runtime, stop: Event) -> None:
    """Of a file that takes seconds to hash."""
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(1 << 30)
        while not stop.is_set():
            with contextlib.suppress(nnsched.DeadlineMissedError):
                await runtime.compile(file.name, timeout=0.02)


async def crash_workers(runtime: nnsched.Runtime, stop: Event) -> None:
    model = await runtime.compile(CRASHING)
    while not stop.is_set():
        with contextlib.suppress(nnsched.DeviceLostError, nnsched.ExecutionError, nnsched.DeadlineMissedError):
            await model.run({"a": [np.iinfo(np.int64).min], "b": [-1]}, timeout=5)


def hoard_results(size: int) -> Kind:
    async def abuse(runtime: nnsched.Runtime, stop: Event) -> None:
        model, x, hoard = await runtime.compile(ABS), np.resize(X, size), []

        async def call() -> None:
            while not stop.is_set():
                with contextlib.suppress(nnsched.ResourceExhaustedError):
                    hoard.append(await run_checked(model, x))
                await asyncio.sleep(0)

        await together(4, call)
        if not all(np.array_equal(each["y"], np.abs(x)) for each in hoard):
            raise AssertionError("a result has changed")

    return with_runtime(abuse)


async def hoard_pools(runtime: nnsched.Runtime, stop: Event) -> None:
    """Each costs the server descriptors and a mapping."""
    model, hoard = await runtime.compile(ABS), []
    while not stop.is_set():
        with contextlib.suppress(nnsched.ResourceExhaustedError):
            x = nnsched.MemoryPool(1 << 20).array(X.shape, X.dtype)
            x[:] = X
            await run_checked(model, x)
            hoard.append(x)
        await asyncio.sleep(0)


KINDS: dict[str, Kind] = {
    "polite": with_runtime(saturate),  # what the others are compared with
    "never reads": raw(never_read),
    "floods requests": raw(flood_requests),
    "floods questions": raw(flood_questions),
    "never reads answers": raw(never_read_answers),
    "huge messages": raw(send_huge_messages),
    "rubbish": send_rubbish,
    "half-open connections": hold_connections(HELLO[:3]),
    "many connections": hold_connections(HELLO),
    "endless compiles": with_runtime(compile_without_end),
    "abandoned compiles": with_runtime(abandon_compiles),
    "crashing model": with_runtime(crash_workers),
    "hoards small results": hoard_results(4),
    "hoards large results": hoard_results(1 << 18),
    "hoards pools": with_runtime(hoard_pools),
}


@contextlib.contextmanager
def running(kind: str, path: Path) -> Iterator[int]:
    """In a forked process, whose id it gives. It raises if that has failed, or does not end when it is told to."""
    stop = FORK.Event()
    (process := FORK.Process(target=KINDS[kind], args=(path, stop), daemon=True)).start()
    try:
        assert process.pid is not None
        yield process.pid
    finally:
        stop.set()
        process.join(SECONDS_TO_END)
        status = process.exitcode
        process.kill()
        process.join()
    if status != 0:
        raise ChildProcessError(f"the program that is {kind!r} has ended with {status}")
