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

    With no `runtime` that is the server if there is one, and otherwise a runtime of the process's own. A forked child
    connects by itself. A model that a worker cannot run exactly stays a plain session, and the logger `nnsched.ort`
    says why. Import `nnsched.ort` before you make `SessionOptions` or call `set_seed`, since only later calls are seen.

    `compile_options` are those of `Runtime.compile`. With `name`, `priority`, `preference`, `max_queued`, `cache_token`
    or `timeout`, results keep every bit. Any other asks for nnsched's own plan, without the session's optimisations.

    A run that misses its deadline raises `DeadlineMissedError`, and one that crashes its worker `DeviceLostError`. Each
    is also ONNX Runtime's `Fail`. Any other run that a worker fails is tried again in the program, so that the error is
    the engine's own. So is one whose `RunOptions` have an adapter, and any while the server is away.

    A session keeps the model that it opened, whatever becomes of its file. Its options for threads, memory and logs are
    left to the scheduler, and it gains the entry `session.force_spinning_stop` unless you have chosen how it spins. The
    program gains a few descriptors, which only a forked child may close, and daemon threads, which never end.
    """
    if not isinstance(runtime, BlockingRuntime | None):
        raise InvalidRequestError(
            f"runtime is a {type(runtime).__name__}; expected a BlockingRuntime, as sessions block"
        )
    _self, _model, *known = inspect.signature(Runtime.compile).parameters
    unknown = compile_options.keys() - known
    if unknown:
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
