"""The bytes of requests and of answers that are in memory, and the clients that are too slow in moving them."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Iterator, Sequence

import numpy as np

from nnsched._serve.inference import turns
from nnsched._serve.inference.exchange import RefusedError, Status
from nnsched._serve.inference.stock import Claim, Stock

SMALL = 1 << 15  # bytes. Such a message never waits for room: the limits on connections and calls bound them all.
PIECE = 1 << 18  # bytes of a large message that are moved at once
_BODIES_AT_ONCE, _SECONDS_AT_MOST = 8, 60
_SECONDS_A_LOOK, _LEAST_MOVED = 2, 1 << 20
Parts = Sequence[bytes | memoryview]


@dataclasses.dataclass(eq=False, slots=True)
class _Transfer:
    claim: Claim
    began: float
    looked: float
    moved: int  # by its connection, at that look


class Transfers:
    """Those of one direction."""

    def __init__(self, body_limit: int) -> None:
        self.stock = Stock(_BODIES_AT_ONCE * body_limit)
        self._moving: set[_Transfer] = set()

    async def make_room(self, claim: Claim, size: int) -> None:
        if size > SMALL:
            await claim.grow_to(size)

    def hold(self, claim: Claim, size: int) -> None:
        """For bytes that exist already."""
        claim.resize(size if size > SMALL else 0)

    async def gather(self, chunks: AsyncIterator[bytes], claim: Claim, *, most: int) -> memoryview:
        """Room is taken only once it turns out large, so it costs a client more than a header to hold some."""
        body, size = memoryview(bytearray(min(SMALL, most))), 0
        with contextlib.ExitStack() as waiting:
            waiting.enter_context(self.waiting_for_client(claim))
            async for chunk in chunks:
                claim.connection.moved += len(chunk)
                end = size + len(chunk)
                check_size(end, most)
                if end > len(body):
                    waiting.close()  # this wait is not of its making
                    await claim.grow_to(most)
                    waiting.enter_context(self.waiting_for_client(claim))
                    # Its pages come as they are filled, whereas a buffer that grew would be copied again and again.
                    start, body = body, np.empty(most, np.uint8).data
                    body[:size] = start[:size]
                body[size:end], size = chunk, end
                if size // PIECE > (size - len(chunk)) // PIECE:
                    await turns.after_urgent_requests()
        self.hold(claim, size)
        return body[:size]

    @contextlib.contextmanager
    def waiting_for_client(self, claim: Claim) -> Iterator[None]:
        now = time.monotonic()
        transfer = _Transfer(claim, now, now, claim.connection.moved)
        self._moving.add(transfer)
        claim.connection.awaited += 1
        try:
            yield
        finally:
            claim.connection.awaited -= 1
            self._moving.discard(transfer)

    def close_stalled(self, now: float) -> None:
        """A slow client is left alone, for a while, unless it holds room that someone is waiting for."""
        for transfer in [each for each in self._moving if now - each.looked >= _SECONDS_A_LOOK]:
            connection = transfer.claim.connection
            is_slow = connection.moved - transfer.moved < _LEAST_MOVED
            if (is_slow and self.stock.is_in_the_way(connection)) or now - transfer.began >= _SECONDS_AT_MOST:
                connection.close()
            transfer.looked, transfer.moved = now, connection.moved


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RefusedError(Status.RESOURCE_EXHAUSTED, f"the body has over {limit} bytes, which is the limit")


async def pieces(parts: Parts) -> AsyncIterator[bytes]:
    """Of an answer, each in its turn."""
    left = sum(map(len, parts))
    if left >= PIECE:
        await turns.after_urgent_requests()
    for piece in cut(parts, PIECE):
        yield piece
        left -= len(piece)
        if left:
            await asyncio.sleep(0)
            await turns.after_urgent_requests()


def cut(parts: Parts, size: int) -> Iterator[bytes]:
    """Copies, since a transport keeps what it could not send, and a view would keep its whole tensor."""
    piece: list[memoryview] = []
    room = size
    for part in (memoryview(each) for each in parts):
        while len(part) >= room:
            yield b"".join([*piece, part[:room]])
            part, piece, room = part[room:], [], size
        piece.append(part)
        room -= len(part)
    if room < size:
        yield b"".join(piece)
