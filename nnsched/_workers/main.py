"""Where a child process starts."""

import contextlib
import ctypes
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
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
    # When memory runs out, the kernel should pick a process that can be replaced, rather than the caller.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # Each mapping holds a descriptor, so a worker needs as many as the caller has pools, and more.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    control = ChildEnd(control_fd, messages.Request)
    # Each role imports only what it needs: onnx alone is a third of a worker's memory.
    if role == "helper":
        from nnsched._workers.helper import Helper

        Helper(control, ChildEnd(jobs_fd, messages.JobRequest)).serve()
    elif role == "finder":
        from nnsched._workers import finder

        finder.serve(control)
    else:
        from nnsched._workers.worker import Worker

        Worker(control, ChildEnd(jobs_fd, messages.JobRequest), _run_to_the_end).serve()


if __name__ == "__main__":
    _run_to_the_end(lambda: main(sys.argv[1], *map(int, sys.argv[2:])))
