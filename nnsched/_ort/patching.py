"""Has the sessions that other people's code makes run on nnsched."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

from nnsched._api import arguments
from nnsched._api.blocking import BlockingRuntime
from nnsched._api.runtime import Runtime
from nnsched._errors import InvalidRequestError
from nnsched._options import Priority
from nnsched._ort.setting import Setting, in_force


@contextlib.contextmanager
def patched(runtime: BlockingRuntime | None = None, **compile_options: Any) -> Iterator[None]:
    """Inside it, on any thread, `onnxruntime.InferenceSession` makes sessions that run on nnsched, and stay there.

    With no `runtime` that is the server if there is one, and otherwise a runtime of the process's own.
    `compile_options` are those of `Runtime.compile`. One that nnsched cannot run exactly stays a plain one.
    """
    if not isinstance(runtime, BlockingRuntime | None):
        raise InvalidRequestError(
            f"runtime is a {type(runtime).__name__}; expected a BlockingRuntime, as sessions block"
        )
    if unknown := compile_options.keys() - (known := list(inspect.signature(Runtime.compile).parameters)[2:]):
        raise InvalidRequestError(f"{min(unknown)!r} is no option of a compile; expected some of {', '.join(known)}")
    arguments.choice("priority", compile_options.get("priority", Priority.MEDIUM), Priority)
    outer = in_force[-1] if in_force else Setting()
    options = {**outer.compile_options, **compile_options}
    own = dataclasses.replace(outer, runtime=runtime or outer.runtime, compile_options=options)
    in_force.append(own)
    try:
        yield
    finally:
        in_force.remove(own)
