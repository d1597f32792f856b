"""The threads behind `run_async`."""

import collections
import contextvars
import functools
import threading
from collections.abc import Callable


class Background:
    """Starts calls in order, on at most so many threads. Python's pool takes none once the main thread has ended."""

    def __init__(self, most_threads: int) -> None:
        self._spare, self._lock = most_threads, threading.Lock()
        self._calls: collections.deque[Callable[[], None]] = collections.deque()

    def start(self, call: Callable[[], None]) -> None:
        with self._lock:
            self._calls.append(functools.partial(contextvars.copy_context().run, call))
            if not self._spare:
                return
            self._spare -= 1
        threading.Thread(target=self._work, name="nnsched-run-async").start()

    def _work(self) -> None:
        while call := self._next():
            try:
                call()
            except Exception as error:  # the program's callback has raised, and the other calls are still to be made
                threading.excepthook(threading.ExceptHookArgs([type(error), error, error.__traceback__, None]))

    def _next(self) -> Callable[[], None] | None:
        with self._lock:
            if self._calls:
                return self._calls.popleft()
            self._spare += 1
            return None
