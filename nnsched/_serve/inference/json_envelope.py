"""Takes the tensors' data out of a large JSON request, a piece at a time, so that what is left is quick to parse."""

import re

import msgspec
import numpy as np

from nnsched import InvalidRequestError
from nnsched._serve.inference import turns
from nnsched._serve.inference.exchange import MOST_ENVELOPE, envelope_too_large

# A quote within a string has a backslash before it. Any letter of a key may be written as its code.
_DATA = re.compile(rb'(?<!\\)"(?:d|\\u0064)(?:a|\\u0061)(?:t|\\u0074)(?:a|\\u0061)"\s*:\s*\[')
_BYTES_A_PIECE = 1 << 15
_MOST_ITEMS_WITH_STRINGS = 400_000  # the strings that a request may have, and the lists around them


async def split(text: memoryview) -> tuple[bytes, list[msgspec.Raw]]:
    """The JSON with [0], [1] and so on in the places of its arrays of data, and those arrays."""
    arrays: list[msgspec.Raw] = []
    kept, at = bytearray(), 0
    while found := _DATA.search(text[: at + MOST_ENVELOPE - len(kept)], at):
        start = found.end() - 1
        kept += b"%s[%d]" % (text[at:start], len(arrays))
        at = await _end_of_array(text, start)
        arrays.append(msgspec.Raw(text[start:at]))
    if len(kept) + len(text) - at > MOST_ENVELOPE:
        raise envelope_too_large()
    return bytes(kept + text[at:]), arrays


async def _end_of_array(text: memoryview, at: int) -> int:
    """Where the array that starts `at` there ends. It counts brackets with numpy, a piece at a time.

    Escapes are blanked first. A byte is then within a string if an odd number of quotes has come up to it.
    """
    depth = quotes = items = 0
    size = 256  # since a request may have a thousand short ones
    while at < len(text):
        await turns.for_long_work()
        piece = bytes(text[at : at + size]).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if piece.endswith(b"\\") and len(piece) > 1:
            piece = piece[:-1]  # what it escapes is in the next one
        codes = np.frombuffer(piece, np.uint8)
        counted = quotes + np.cumsum(codes == ord('"'))
        codes = np.where(counted % 2, 0, codes)
        opens = (codes == ord("[")) | (codes == ord("{"))
        depths = depth + np.cumsum(opens.astype(np.int8) - ((codes == ord("]")) | (codes == ord("}"))))
        if not depths.all():
            return at + int(np.argmax(depths == 0)) + 1
        depth, quotes = int(depths[-1]), int(counted[-1])
        items += int(np.count_nonzero(opens | (codes == ord(","))))
        if quotes and items > _MOST_ITEMS_WITH_STRINGS:
            raise InvalidRequestError("an input's data has too many strings, or has them among numbers")
        at, size = at + len(piece), min(2 * size, _BYTES_A_PIECE)
    raise InvalidRequestError("the JSON ends within an input's data")
