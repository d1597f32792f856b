"""A compiled model as its user holds it."""

import types
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from nnsched._api.execution import NO_FENCES, Execution
from nnsched._api.fence import Fence
from nnsched._api.requests.submitting import Submitter
from nnsched._api.result import Result
from nnsched._api.state import State
from nnsched._connection import PlanReport
from nnsched._graph import ValueInfo
from nnsched._options import Priority


class CompiledModel:
    """A model that is ready to run. `Runtime.compile` makes it.

    One that is dropped closes itself, once its requests have ended.
    """

    name: str
    inputs: Mapping[str, ValueInfo]
    outputs: Mapping[str, ValueInfo]
    metadata: Mapping[str, str]

    def __init__(self, submitter: Submitter) -> None:
        info, self._submitter = submitter.info, submitter
        self.inputs, self.outputs = types.MappingProxyType(info.inputs), types.MappingProxyType(info.outputs)
        self.name, self.metadata = info.name, info.metadata
        submitter.close_after(self)

    @property
    def plan(self) -> PlanReport:
        """How new requests are run. It changes when a device fails, is back, or passes its check on a request."""
        return self._submitter.plan

    @property
    def loaded(self) -> bool:
        """Whether it has its workers now. If not, its next request loads it again, and takes that much longer."""
        return self._submitter.is_loaded

    def state(self, carry: Mapping[str, str] | None = None, *, initial: Mapping[str, Any] | None = None) -> State:
        """What one stream carries from request to request: pass it to each as `state`.

        `carry` maps an input to the output that feeds it next time; a TFLite model's own variables need none.
        `initial` has the inputs' first values. The default is zeros, where the shape is fixed.
        """
        return self._submitter.state(carry, initial)

    def submit(
        self,
        inputs: Mapping[str, Any],
        *,
        into: Mapping[str, Any] | None = None,
        priority: Priority | str | None = None,
        timeout: float | None = None,
        deadline: float | None = None,
        wait_for: Iterable[Fence] = NO_FENCES,
        timeout_after_fence: float | None = None,
        loop_timeout: float | None = None,
        supersede: Hashable = None,
        label: str | None = None,
        state: State | None = None,
    ) -> Execution:
        """Start a request, and return at once. Raises for a bad request or a full queue.

        An ordinary input is copied now. One in a pool is not: leave it alone until the execution ends.
        `timeout` counts from now, `deadline` is a moment on `time.monotonic()`, and `timeout_after_fence` counts from
        when `wait_for` and all pending inputs are signalled; the earliest holds. `loop_timeout` bounds each run of a
        Loop. A request with a `supersede` key takes the place of one with that key that has not started. `label`
        follows it into errors, logs and traces. A `state` gives the inputs that it carries, and takes their next ones.
        """
        record = self._submitter.begin(
            into, priority, timeout, deadline, wait_for, timeout_after_fence, loop_timeout, supersede, label, state
        )
        self._submitter.submit(record, inputs)
        return Execution(record)

    async def run(
        self,
        inputs: Mapping[str, Any],
        *,
        into: Mapping[str, Any] | None = None,
        priority: Priority | str | None = None,
        timeout: float | None = None,
        deadline: float | None = None,
        wait_for: Iterable[Fence] = NO_FENCES,
        timeout_after_fence: float | None = None,
        loop_timeout: float | None = None,
        supersede: Hashable = None,
        label: str | None = None,
        state: State | None = None,
    ) -> Result:
        """`submit`, then wait. If the queue is full, it first waits for room, until its deadline."""
        record = self._submitter.begin(
            into, priority, timeout, deadline, wait_for, timeout_after_fence, loop_timeout, supersede, label, state
        )
        try:
            if not self._submitter.take_place(record):
                await self._submitter.wait_for_place(record)
            self._submitter.send(record, inputs)
        finally:
            del inputs  # or the traceback of an error would hold them
        return await record.wait(check_loop=False)

    async def aclose(self) -> None:
        """End its executions with `ClosedError`, and free what the devices hold for it."""
        self._submitter.close()

    def __repr__(self) -> str:
        return f"<CompiledModel {self.name}>"


def submitter_of(model: CompiledModel) -> Submitter:
    return model._submitter
