"""HTTP's bodies as bytes, on their way in and out.

An answer is compressed only if `Accept-Encoding` names exactly one coding.
"""

import contextlib
from collections.abc import AsyncIterator, Mapping

from aiohttp import web
from aiohttp.http import HttpProcessingError

from nnsched import InvalidRequestError
from nnsched._serve.inference import compression
from nnsched._serve.inference.stock import Claim
from nnsched._serve.inference.transfers import PIECE, SMALL, Parts, Transfers, check_size, cut, pieces


async def read(request: web.Request, bodies: Transfers, claim: Claim, limit: int) -> memoryview:
    """Unpacked."""
    coding, size = request.headers.get("Content-Encoding", "identity").strip().lower(), request.content_length
    check_size(size or 0, limit)
    if coding == "identity" and size and size <= SMALL and request.content.is_eof():
        return memoryview(request.content.read_nowait())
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
    coding = request.headers.get("Accept-Encoding", "").strip().lower()
    if coding in compression.CODINGS:
        parts = await compression.packed(cut(parts, compression.BYTES_TO_PACK), coding)
        headers = {**headers, "Content-Encoding": coding}
    size = sum(map(len, parts))
    if size <= SMALL:
        return web.Response(body=b"".join(parts), headers=headers)
    answers.hold(claim, max(size, claim.amount))
    response: web.StreamResponse
    with answers.waiting_for_client(claim), contextlib.suppress(ConnectionError):
        if size < PIECE:  # which then leaves in one write with its headers
            response = web.Response(body=b"".join(parts), headers=headers)
            await response.prepare(request)
            claim.connection.moved += size
        else:
            response = web.StreamResponse(headers={**headers, "Content-Length": str(size)})
            await response.prepare(request)
            async for piece in pieces(parts):
                await response.write(piece)
                claim.connection.moved += len(piece)
        await response.write_eof()
    return response
