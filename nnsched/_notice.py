"""Tells a server something about this process, for `nnsched status` to show for as long as the process lives.

It needs no runtime, no thread and no answer, and imports only the standard library. So `nnsched exec` can use it with
no slow start, and so can a Python 3.8 that has no nnsched, which loads this file by its path.
"""

from __future__ import annotations

import json
import os
import socket
import struct

# Each side of a connection first sends this, whose form never changes, so that any two releases can tell each other's
# version. A notice has NOTICE for its version, and then a JSON object, up to the end of the stream.
GREETING, MARK = struct.Struct("<8sI"), b"nnsched\0"
NOTICE = 0xFFFF0001
LARGEST = 1 << 14


def send(path: str, fields: dict[str, object]) -> bool:
    """Whether a server listens at `path`. Each field replaces that of this process's earlier notices."""
    try:
        with socket.socket(socket.AF_UNIX) as end:
            end.setblocking(False)
            end.connect(os.fspath(path))
            end.send(GREETING.pack(MARK, NOTICE) + json.dumps(fields).encode(), socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True
