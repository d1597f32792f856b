"""What a function has of its program: the standard streams and the working folder. And its threads."""

import contextlib
import ctypes
import os
import sys
import weakref
from collections.abc import Sequence
from typing import TextIO

from .threads import limit_threads

_STREAMS = 1, 2
_flush_c_streams = ctypes.CDLL(None).fflush


class Surroundings:
    """Entered around the function's code. By the time that it is left, all that the code printed has been written.

    If it `takes_turns` with those of other functions, it is undone each time. Otherwise it stays in place.
    """

    def __init__(self, folder: bytes, streams: Sequence[int], *, threads: int, takes_turns: bool) -> None:
        self._folder, self._threads, self._takes_turns = folder, threads, takes_turns
        self._descriptors, self._of_the_worker = self._keep(streams or _STREAMS), self._keep(_STREAMS)
        self._files = _whole_lines(1), _whole_lines(2)
        self._is_in_place = False

    def __enter__(self) -> None:
        if self._is_in_place:
            return
        _redirect(self._descriptors)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = self._files  # type: ignore[misc, assignment]
        with contextlib.suppress(OSError):  # a server's user may not be let in
            os.chdir(self._folder)
        limit_threads(self._threads)
        self._is_in_place = True

    def __exit__(self, *exception: object) -> None:
        self.flush()
        if self._takes_turns:
            _redirect(self._of_the_worker)  # or a program's pipe would stay open after that program has gone
            with contextlib.suppress(OSError):
                self._folder = os.getcwdb()
            self._is_in_place = False

    def flush(self) -> None:
        for file in self._files:
            try:  # noqa: SIM105
                file.flush()
            except (OSError, ValueError):  # nobody reads it any more, or the function has closed it
                pass
        _flush_c_streams(None)

    def _keep(self, descriptors: Sequence[int]) -> list[int]:
        duplicates = list(map(os.dup, descriptors))
        for fd in duplicates:
            weakref.finalize(self, os.close, fd)
        return duplicates


def _redirect(descriptors: Sequence[int]) -> None:
    for fd, stream in zip(descriptors, _STREAMS, strict=True):
        os.dup2(fd, stream)


def _whole_lines(fd: int) -> TextIO:
    """A pause cuts a blocked write short. A buffered file writes the rest, and one under PYTHONUNBUFFERED does not."""
    return open(fd, "w", buffering=1, errors="backslashreplace", closefd=False)
