"""Has ONNX Runtime load a model's own file, while a helper is still checking it.

Most models end as one step on that engine, and the check takes as long as the load. No request reaches that session
unless the check passes, and its plan is the one that was foreseen. So `compile` raises the same errors either way.

It is tried only if all devices are CPUs, and there is no `sample`, `placement`, `outputs`, `shapes` or `overridable`.
The session is thrown away if the model turns out to have external weights, dead operations, or declared shapes of inner
values, which may be stale.
"""

import contextlib

import anyio

from nnsched._compiling.source import Source
from nnsched._errors import Error
from nnsched._loop import LateScope, Tasks, in_thread
from nnsched._planning.plan import Plan, Step
from nnsched._protocol import to_worker
from nnsched._supervision.step_set import StepSet
from nnsched.driver import PrepareOptions


class HeadStart:
    def __init__(self, source: Source, tasks: Tasks) -> None:
        self._source, self._tasks = source, tasks
        self._step_set: StepSet | None = None
        self._scope, self._has_ended, self._has_loaded = LateScope(), anyio.Event(), False

    def begin(self, step_set: StepSet, options: PrepareOptions, *, name: str) -> None:
        """`step_set` is closed with this, unless it is taken."""
        if not step_set.is_alone:  # an unchecked file might crash another model's worker
            step_set.close()
            return
        self._step_set, self._threads = step_set, options.threads
        step = Step(device=step_set.device.name, operations=(), inputs=(), outputs=(), threads=options.threads)
        request = to_worker.Prepare(
            step_set.number, name, {0: step}, options, files={}, contents=[None], save=False, is_source=True
        )

        async def load() -> None:
            try:
                # If the engine cannot load it, preparing the real step will tell why.
                with self._scope.open(), contextlib.suppress(Error):
                    await anyio.lowlevel.checkpoint_if_cancelled()
                    await step_set.load_source(request, self._source.file)
                    self._has_loaded = True
            finally:
                self._has_ended.set()

        self._tasks.start(load)

    async def take(self, plan: Plan) -> StepSet | None:
        """The step set, if its worker has loaded just what that plan needs. Otherwise the load is thrown away."""
        if self._step_set is None:
            return None
        steps = [(step.device, step.threads, step.format, step.is_seeded) for step in plan.steps]
        # The weights in other files are read by the helper alone, which knows what paths a model may name.
        is_whole_file = plan.header.is_as_written and not plan.header.files
        if is_whole_file and steps == [(self._step_set.device.name, self._threads, "onnx", False)]:
            await self._has_ended.wait()
            if self._has_loaded and await in_thread(self._source.is_untouched):
                taken, self._step_set = self._step_set, None
                return taken
        self.close()
        return None

    def close(self) -> None:
        self._scope.cancel()
        if self._step_set:
            self._step_set.close()
            self._step_set = None
