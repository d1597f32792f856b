"""The memory of a simulated card, which all of a runtime's workers draw on.

Each claim is the name of an abstract socket, on which nothing listens. Every worker can list those, and the kernel
drops them with their process, however that ends, as it would a real card's memory.
"""

import os
import re
import socket
import uuid
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from nnsched import driver

_Step = TypeVar("_Step", bound=driver.PreparedStep)


def prepared_on_card(prepare: Callable[[], _Step], size: int, *, card: str, capacity: int) -> _Step:
    """The step holds `size` bytes for as long as it lives."""
    # The workers of one runtime have one parent.
    prefix = f"nnsched-card-{os.getppid()}-{zlib.crc32(card.encode())}"
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0{prefix}-{uuid.uuid4().hex}-{size}")
        claims = dict(re.findall(rf"@{prefix}-(\w+)-(\d+)", Path("/proc/net/unix").read_text(errors="replace")))
        taken = sum(map(int, claims.values()))
        if taken > capacity:
            raise driver.DeviceLostError(
                f"out of memory: {size:,} bytes are needed, {taken - size:,} of {capacity:,} taken"
            )
        step = prepare()
    except BaseException:
        claim.close()
        raise
    weakref.finalize(step, claim.close)
    return step
