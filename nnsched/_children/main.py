"""Where a child process starts."""

import gc
import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from nnsched._children import finder, parent
from nnsched._children.worker.serving import WorkerLoop
from nnsched._os import process as linux


def _run_to_the_end(serve: Callable[[], None]) -> NoReturn:
    """Leave without waiting for an engine's threads or destructors."""
    try:
        serve()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def _become(kind: str, parent_pid: int, control_fd: int, jobs_fd: int) -> NoReturn:
    _run_to_the_end(lambda: _serve(kind, parent_pid, control_fd, jobs_fd))


def _serve(kind: str, parent_pid: int, control_fd: int, jobs_fd: int) -> None:
    linux.die_with_parent()
    if os.getppid() != parent_pid:  # it died before the request took effect
        return
    if kind == "helper":
        # Only now, as onnx and the code for models would be a third of every worker's memory.
        gc.disable()  # it would only go over a model's objects again and again; the helper collects after each
        from nnsched._children.helper.serving import HelperLoop

        HelperLoop(control_fd, jobs_fd).serve()
    elif kind == "finder":
        finder.serve(control_fd)
    elif kind == "parent":
        parent.serve(control_fd, jobs_fd, _become)
    else:
        WorkerLoop(control_fd, jobs_fd, _run_to_the_end).serve()


if __name__ == "__main__":
    # A service manager sends it to every process of a unit, and the caller may want to finish its requests first.
    linux.outlive_sigterm()
    # These processes can be replaced, and the caller cannot.
    linux.be_first_to_die_for_memory()
    # Each mapping holds a descriptor, so a worker needs as many as the caller has pools, and more.
    linux.allow_all_descriptors()
    linux.adopt_orphans()
    _become(sys.argv[1], *map(int, sys.argv[2:]))
