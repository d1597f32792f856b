"""Finds the runtime for a process's sessions: again after its server has gone, and again in a forked child.

Unlike other users of `SharedRuntime`, a session can run plainly while it waits for a server. So it gets no runtime of
its own under `exec`, or once it has had a server, and it takes a later server only from the user of the first.
"""

import os
from pathlib import Path

from nnsched._api import shared_runtime
from nnsched._api.blocking import BlockingRuntime, connect_once, has_closed, server_path, server_user
from nnsched._connection.remote.dialling import NoServerError
from nnsched._notice import is_open_to_any_server
from nnsched._ort import forks
from nnsched._ort.setting import Setting
from nnsched._os import sockets

_runtime: BlockingRuntime | None = None
_inherited: list[BlockingRuntime | None] = []  # their threads are gone, so they must not be finalised
_user: int | None = None  # of the first server, who alone may be trusted with the program's models again


def _start_afresh() -> None:
    global _runtime
    _inherited.append(_runtime)
    _runtime = None


os.register_at_fork(after_in_child=_start_afresh)


def socket_of(setting: Setting) -> Path:
    of_its_runtime = setting.runtime and server_path(setting.runtime)
    return of_its_runtime or sockets.named_path(setting.socket) or sockets.find_server()


def runtime_for(setting: Setting) -> BlockingRuntime:
    """Raises `ClosedError` while the server is away."""
    global _runtime
    if setting.runtime:
        return setting.runtime
    with forks.held_back:  # since starting one imports more
        if _runtime and has_closed(_runtime):
            _runtime.close()
            _runtime = None
        _runtime = _runtime or _start(setting)
        return _runtime


def _start(setting: Setting) -> BlockingRuntime:
    global _user
    path = socket_of(setting)
    user = os.geteuid() if _user is None and not is_open_to_any_server(path) else _user
    try:
        runtime = connect_once(path, user=user).start()
    except NoServerError:
        if setting.is_under_exec or _user is not None:
            raise
        return shared_runtime.shared.get()
    if _user is None:
        _user = server_user(runtime)
    return runtime
