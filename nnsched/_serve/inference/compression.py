"""gzip and deflate, a piece at a time."""

import zlib
from collections.abc import AsyncIterator, Iterable

from nnsched import InvalidRequestError
from nnsched._serve.inference import turns

CODINGS = {"gzip": 31, "deflate": 15}  # as zlib knows them
BYTES_TO_PACK, _BYTES_UNPACKED = 1 << 15, 1 << 17  # in one piece


async def unpacked(chunks: AsyncIterator[bytes], coding: str) -> AsyncIterator[bytes]:
    unpacker = zlib.decompressobj(CODINGS[coding])
    try:
        async for chunk in chunks:
            is_full = True
            while chunk or is_full:
                await turns.for_long_work()
                piece = unpacker.decompress(chunk, _BYTES_UNPACKED)
                yield piece
                if unpacker.unused_data:
                    raise zlib.error("more follows its end")
                chunk, is_full = unpacker.unconsumed_tail, len(piece) == _BYTES_UNPACKED
        if not unpacker.eof:
            raise zlib.error("it ends too soon")
    except zlib.error as error:
        raise InvalidRequestError(f"the body is not {coding}: {error}") from None


async def packed(chunks: Iterable[bytes], coding: str) -> list[bytes]:
    packer, parts = zlib.compressobj(1, wbits=CODINGS[coding]), []
    for chunk in chunks:
        await turns.for_long_work()
        parts.append(packer.compress(chunk))
    return [*parts, packer.flush()]
