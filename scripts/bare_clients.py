"""Just enough of HTTP and of gRPC to call a server from a chosen address, and to stop at any point of a call."""

import asyncio
import collections
import contextlib
import itertools
import json
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2 as pb

DATA, HEADERS, RESET, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM, _ACK, _END_HEADERS, _INITIAL_WINDOW, _LARGEST_FRAME = 1, 1, 4, 4, 1 << 14
_WIDE = 1 << 22
BROKEN = OSError, asyncio.IncompleteReadError


@contextlib.asynccontextmanager
async def connected(address: str, source: str) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    """`source` is an address of loopback, by which the server tells its clients apart."""
    host, _, port = address.rpartition(":")
    reader, writer = await asyncio.open_connection(host, int(port), local_addr=(source, 0))
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def posting(path: str, body: bytes, *headers: str, length: int | None = None) -> bytes:
    lines = f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {length or len(body)}", *headers
    return "\r\n".join([*lines, "", ""]).encode() + body


def http_inference(model: str, x: list[float], **parameters: Any) -> bytes:
    inputs = [{"name": "x", "datatype": "FP32", "shape": [len(x)], "data": x}]
    return posting(f"/v2/models/{model}/infer", json.dumps({"inputs": inputs, "parameters": parameters}).encode())


async def http_answer(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    length = int(head.partition(b"\ncontent-length:")[2].split()[0])
    return int(head.split()[1]), await reader.readexactly(length)


def grpc_inference(model: str, x: list[float]) -> bytes:
    inputs, raw = [{"name": "x", "datatype": "FP32", "shape": [len(x)]}], [np.float32(x).tobytes()]
    return pb.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=raw).SerializeToString()


def message(data: bytes, *, is_compressed: bool = False) -> bytes:
    return bytes([is_compressed]) + len(data).to_bytes(4) + data


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


class Channel:
    """One connection of gRPC. Unless it `reads`, it gives the server no room for answers beyond the first 64 KB."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, reads: bool) -> None:
        self.writer, self._reader, self._reads = writer, reader, reads
        self._streams, self._first_window = itertools.count(1, 2), 65535
        self._spent = {0: 0}  # by stream, or 0 for all: the bytes sent, less those that the server has allowed since
        self._answers: dict[int, tuple[bytearray, asyncio.Future[bytes]]] = {}
        self._widened = asyncio.Event()
        self._read = collections.Counter[int]()  # likewise: the bytes that have come since we last made room
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        if reads:  # as widely as gRPC's library does
            writer.write(frame(SETTINGS, 0, 0, _INITIAL_WINDOW.to_bytes(2) + _WIDE.to_bytes(4)))
            writer.write(frame(WINDOW_UPDATE, 0, 0, _WIDE.to_bytes(4)))
        else:
            writer.write(frame(SETTINGS, 0, 0))

    def begin(self, method: str, coding: str = "identity") -> int:
        fields = {":method": "POST", ":scheme": "http", ":path": f"/inference.GRPCInferenceService/{method}"}
        fields |= {":authority": "localhost", "content-type": "application/grpc", "te": "trailers"}
        fields["grpc-encoding"] = coding
        block = b"".join(f"\0{len(name):c}{name}{len(text):c}{text}".encode() for name, text in fields.items())
        self._spent[stream := next(self._streams)] = 0
        self.writer.write(frame(HEADERS, _END_HEADERS, stream, block))
        return stream

    async def send(self, stream: int, data: bytes, *, is_last: bool = False) -> None:
        """It stops early if the server ends the call."""
        rest = memoryview(data)
        while rest and stream in self._spent:
            room = min(65535 - self._spent[0], self._first_window - self._spent[stream], _LARGEST_FRAME, len(rest))
            if room <= 0:
                self._widened.clear()
                await self._widened.wait()
                continue
            self.writer.write(frame(DATA, int(is_last and room == len(rest)), stream, bytes(rest[:room])))
            self._spent[0] += room
            self._spent[stream] += room
            rest = rest[room:]
            await self.writer.drain()

    async def call(self, method: str, data: bytes, coding: str = "identity") -> bytes:
        """The answer's message, or nothing if it has been refused."""
        stream, answer = self.begin(method, coding), asyncio.get_running_loop().create_future()
        self._answers[stream] = bytearray(), answer
        await self.send(stream, message(data, is_compressed=coding != "identity"), is_last=True)
        return (await answer)[5:]

    def cancel(self, stream: int) -> None:
        self._spent.pop(stream, None)
        self.writer.write(frame(RESET, 0, stream, (8).to_bytes(4)))

    async def listen(self) -> None:
        while True:
            head = await self._reader.readexactly(9)
            payload = await self._reader.readexactly(int.from_bytes(head[:3]))
            self._take(head[3], head[4], int.from_bytes(head[5:]), payload)
            self._widened.set()

    def _take(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind in (SETTINGS, PING) and not flags & _ACK:
            self.writer.write(frame(kind, _ACK, 0, payload if kind == PING else b""))
            for at in range(0, len(payload), 6) if kind == SETTINGS else ():
                if int.from_bytes(payload[at : at + 2]) == _INITIAL_WINDOW:
                    self._first_window = int.from_bytes(payload[at + 2 : at + 6])
        elif kind == WINDOW_UPDATE and stream in self._spent:
            self._spent[stream] -= int.from_bytes(payload)
        elif kind == DATA and payload and self._reads:
            self._make_room(0, len(payload))
            self._make_room(stream, len(payload))
            if stream in self._answers:
                self._answers[stream][0].extend(payload)
        elif kind == RESET or (kind == HEADERS and flags & _END_STREAM):
            self._spent.pop(stream, None)
            del self._read[stream]
            data, answer = self._answers.pop(stream, (b"", None))
            if answer and not answer.done():
                answer.set_result(bytes(data))

    def _make_room(self, stream: int, size: int) -> None:
        self._read[stream] += size
        if self._read[stream] >= _WIDE // 2:
            self.writer.write(frame(WINDOW_UPDATE, 0, stream, self._read.pop(stream).to_bytes(4)))


@contextlib.asynccontextmanager
async def channel(address: str, source: str, *, reads: bool = True) -> AsyncIterator[Channel]:
    """If the server closes it, that ends the block with a group of errors that are among `BROKEN`."""
    async with connected(address, source) as (reader, writer), asyncio.TaskGroup() as tasks:
        listening = tasks.create_task((opened := Channel(reader, writer, reads=reads)).listen())
        yield opened
        listening.cancel()
