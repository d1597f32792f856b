"""HTTP's bodies as bytes, on their way in and out."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from aiohttp import web
from aiohttp.http import HttpProcessingError

from nnsched import InvalidRequestError
from nnsched._serve.inference import compression
from nnsched._serve.inference.stock import Claim
from nnsched._serve.inference.transfers import SMALL, Transfers, check_size

_BYTES_A_WRITE = 1 << 18
Parts = Sequence[bytes | memoryview]


async def read(request: web.Request, bodies: Transfers, claim: Claim, limit: int) -> memoryview:
    """Unpacked."""
    coding, size = request.headers.get("Content-Encoding", "identity").strip().lower(), request.content_length
    check_size(size or 0, limit)
    chunks: AsyncIterator[bytes] = request.content.iter_any()
    if coding in compression.CODINGS:
        chunks, size = compression.unpacked(chunks, coding), None
    elif coding != "identity":
        raise InvalidRequestError(f"Content-Encoding is {coding!r}; expected gzip or deflate")
    try:
        return await bodies.gather(chunks, claim, most=limit if size is None else size)
    except (HttpProcessingError, web.RequestPayloadError) as error:
        raise InvalidRequestError(f"the body has broken off: {error}") from None


async def send(
    request: web.Request, parts: Parts, headers: Mapping[str, str], *, answers: Transfers, claim: Claim
) -> web.StreamResponse:
    """A large one has left when this returns, so it holds its room for as long as it holds its memory."""
    # Many clients offer several codings unasked, and on a local network packing takes longer than it saves.
    if (coding := request.headers.get("Accept-Encoding", "").strip().lower()) in compression.CODINGS:
        parts = await compression.packed(_cut(parts, compression.BYTES_TO_PACK), coding)
        headers = {**headers, "Content-Encoding": coding}
    size = sum(map(len, parts))
    if size <= SMALL:
        return web.Response(body=b"".join(parts), headers=headers)
    answers.hold(claim, max(size, claim.amount))
    response = web.StreamResponse(headers=headers)
    response.content_length = size
    with answers.waiting_for_client(claim), contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for piece in _cut(parts, _BYTES_A_WRITE):
            await response.write(piece)
            claim.connection.moved += len(piece)
            await asyncio.sleep(0)
        await response.write_eof()
    return response


def _cut(parts: Parts, size: int) -> Iterator[bytes]:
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
