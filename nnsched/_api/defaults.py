"""Default arguments for requests, including those that other people's code makes."""

import contextlib
import contextvars
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from nnsched._api import arguments
from nnsched._options import Priority


class Defaults(NamedTuple):
    priority: Priority | None = None
    deadline: float = math.inf
    label: str | None = None


current: contextvars.ContextVar[Defaults | None] = contextvars.ContextVar("nnsched.defaults", default=None)


@contextlib.contextmanager
def defaults(
    *,
    priority: Priority | str | None = None,
    timeout: float | None = None,
    deadline: float | None = None,
    label: str | None = None,
) -> Iterator[None]:
    """A context manager that gives defaults to the requests made inside it, including those of ONNX Runtime's sessions.

    It holds for this task or thread, and for the tasks that it starts. A request's own argument comes first. Inside
    another `defaults`, the earlier deadline holds.

    Args:
        priority: As for `CompiledModel.submit`.
        timeout: Seconds from entering the block. All the requests share the one deadline.
        deadline: A moment on `time.monotonic()`.
        label: As for `CompiledModel.submit`.
    """
    outer = current.get() or Defaults()
    own = Defaults(
        outer.priority if priority is None else arguments.choice("priority", priority, Priority),
        min(outer.deadline, arguments.moment(time.monotonic(), timeout, deadline)),
        outer.label if label is None else arguments.text("label", label),
    )
    token = current.set(own)
    try:
        yield
    finally:
        current.reset(token)
