"""One runtime for code that is given none: the machine's server if there is one, and otherwise the process's own."""

import os
import threading
from typing import Any

from nnsched._api.blocking import BlockingRuntime, connect_once, has_closed
from nnsched._connection.remote.dialling import NoServerError


class SharedRuntime:
    """It starts when it is first needed, and again in a forked child, or if its server has gone."""

    def __init__(self, socket: str | os.PathLike[str] | None = None, **own_options: Any) -> None:
        self._socket, self._own_options = socket, own_options
        self._inherited: list[BlockingRuntime | None] = []  # their threads are gone, so they must not be finalised
        self._runtime: BlockingRuntime | None = None
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def get(self) -> BlockingRuntime:
        with self._lock:
            if self._runtime and has_closed(self._runtime):
                self._runtime.close()
                self._runtime = None
            if self._runtime is None:
                try:
                    self._runtime = connect_once(self._socket).start()
                except NoServerError:
                    self._runtime = BlockingRuntime(**self._own_options).start()
            return self._runtime

    def close(self) -> None:
        if self._runtime:
            self._runtime.close()

    def _start_afresh(self) -> None:
        self._inherited.append(self._runtime)
        self._runtime, self._lock = None, threading.Lock()


shared = SharedRuntime()
