"""Where a child process starts."""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from nnsched._workers import messages
from nnsched._workers.channel import ChildEnd

_PR_SET_PDEATHSIG = 1


def _run_to_the_end(serve: Callable[[], None]) -> NoReturn:
    """Leave without waiting for an engine's threads or destructors."""
    try:
        serve()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def main(role: str, parent: int, control_fd: int, jobs_fd: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # it died before the request took effect
        return
    control = ChildEnd(control_fd, messages.Request)
    # Each role imports only what it needs: onnx alone is a third of a worker's memory.
    if role == "helper":
        from nnsched._workers.helper import Helper

        Helper(control).serve()
    elif role == "finder":
        from nnsched._workers import finder

        finder.serve(control)
    else:
        from nnsched._workers.worker import Worker

        Worker(control, ChildEnd(jobs_fd, messages.JobRequest), _run_to_the_end).serve()


if __name__ == "__main__":
    _run_to_the_end(lambda: main(sys.argv[1], *map(int, sys.argv[2:])))
