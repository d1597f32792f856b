"""Tells a server something about this process, for `nnsched status` to show for as long as the process lives.

It needs no runtime, no thread and no answer, and imports only the standard library. So `nnsched exec` can use it with
no slow start, and so can a Python 3.8 that has no nnsched, which loads this file by its path.
"""

from __future__ import annotations

import json
import os
import socket
import struct
import time

# Each side of a connection first sends this, whose form never changes, so that any two releases can tell each other's
# version. A notice has NOTICE for its version, and then a JSON object, up to the end of the stream.
GREETING, MARK = struct.Struct("<8sI"), b"nnsched\0"
NOTICE = 0xFFFF0001
LARGEST = 1 << 14
CREDENTIALS = struct.Struct("iII")  # of a socket's peer: its process, user and group
MACHINE_SOCKET = "/run/nnsched/socket"  # of a server for all users, such as docs/examples/nnsched.service starts
_LONGEST_TEXT, _LONGEST_LIST = 500, 64


def send(path: str | os.PathLike[str], fields: dict[str, object], *, is_named: bool = False) -> bool:
    """Whether a server listens at `path`. Each field replaces that of this process's earlier notices.

    A long text keeps its start, and a long list its end. Another user's server counts only if the path `is_named`, or
    is the one in NNSCHED_SOCKET, or the machine's: anyone could listen at a default path in /tmp.
    """
    try:
        data = GREETING.pack(MARK, NOTICE) + _encoded(fields)  # first, as the server waits only so long for it
        with socket.socket(socket.AF_UNIX) as end:
            end.setblocking(False)
            end.connect(os.fspath(path))
            _, user, _ = CREDENTIALS.unpack(end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
            if user not in (0, os.geteuid()) and not is_named and not is_open_to_any_server(path):
                return False
            end.send(data, socket.MSG_NOSIGNAL)
    except BlockingIOError:  # it listens, but has too many callers waiting
        return True
    except (OSError, ValueError):
        return False
    return True


def is_open_to_any_server(path: str | os.PathLike[str]) -> bool:
    """Whether a server of any user may be trusted there: this user has named the path, or root has made its folder."""
    return os.fspath(path) in (path_in_environment(), MACHINE_SOCKET)


def path_in_environment() -> str | None:
    named = os.environ.get("NNSCHED_SOCKET")
    return os.path.abspath(os.path.expanduser(named)) if named else None


def _encoded(fields: dict[str, object]) -> bytes:
    # Each notice has a connection of its own, so only its time tells the server which of two is the later.
    stamped = {**fields, "sent": time.monotonic_ns()}
    for items in range(_LONGEST_LIST, 0, -1):
        data = json.dumps(_shortened(stamped, items), ensure_ascii=False).encode(errors="replace")
        if len(data) <= LARGEST:
            break
    return data


def _shortened(value: object, items: int) -> object:
    if isinstance(value, dict):
        return {str(key): _shortened(each, items) for key, each in value.items()}
    if isinstance(value, list):
        return [_shortened(each, items) for each in value[-items:]]
    return value if value is None or isinstance(value, int) else str(value)[:_LONGEST_TEXT]
