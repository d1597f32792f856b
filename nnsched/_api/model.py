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

    If you drop it, it closes itself once its requests have ended.

    Attributes:
        name: What it is called in errors, logs, statistics and traces.
        inputs: The dtype and shape of each input, by name.
        outputs: The dtype and shape of each output, by name.
        metadata: The keys and values that its file holds.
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
        """Where new requests run, and why. Print it for a table. It can change, as when a device fails or is back."""
        return self._submitter.plan

    @property
    def loaded(self) -> bool:
        """Whether it is in a worker. If not, its next request loads it again, and takes that much longer."""
        return self._submitter.is_loaded

    def state(self, carry: Mapping[str, str] | None = None, *, initial: Mapping[str, Any] | None = None) -> State:
        """Make a `State` for one stream. Pass it to each of that stream's requests as `state`.

        Args:
            carry: Maps an input to the output that feeds it in the next request. A TFLite model's own variables are
                carried without being named.
            initial: The first value of each carried input. The default is zeros, so an input with no fixed shape needs
                one.

        Raises:
            InvalidRequestError: A name is unknown, an output does not suit its input, or a first value is missing.
            UnsupportedError: A TFLite model has a variable tensor inside control flow.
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
        """Start a request, and return its `Execution` at once.

        If several limits on time are given, the earliest holds. A request that passes it ends with
        `DeadlineMissedError`.

        Args:
            inputs: A value for each input, by name. See "Inputs" below.
            into: Arrays or device buffers to put outputs in, by name. See "Targets" below.
            priority: A `Priority`, or "low", "medium" or "high". The default is that of any `defaults`, or else the
                model's.
            timeout: The seconds that it may take from now, up to a year.
            deadline: The moment on `time.monotonic()` by which it must end.
            wait_for: Fences that must be signalled before it starts.
            timeout_after_fence: The seconds that it may take once all its fences and pending inputs are ready.
            loop_timeout: The seconds that each Loop in the model may take. They count from the start of the loop, or of
                the step that holds it whole.
            supersede: Any hashable key. If this model has a request with the same key that has not started, this one
                takes its place, and that one ends with `SupersededError`.
            label: Up to 1,024 characters that appear with it in errors, logs and traces.
            state: Gives the inputs that it carries, and takes their next values from this request.

        Raises:
            InvalidRequestError: An argument is wrong. For a value that is read later, the execution raises it instead.
            ResourceExhaustedError: The queue is full, or the inputs would pass `memory_limit`.
            ClosedError: The model or the runtime is closed.

        **Inputs.** An input is one of these:

        - An ordinary array in any layout or byte order, a DLPack tensor, a number, or nested lists. It is copied in
          this call, even with `wait_for`.
        - An array in shared memory, or any view of one: from `Runtime.empty`, from a `MemoryPool`, or an output of over
          4 kB from `run`. The worker reads it in place, so leave it alone until the execution ends.
        - `execution[name]`, another request's output. This request waits for it, and reads it in place. If it has
          already gone to a target in shared memory, that is copied in this call.
        - A `DeviceBuffer`.
        - Strings as an array or a list of `str`, a sequence as a list, a map as a dict, or an empty optional as None.
          These are always copied.

        An array of another width, such as float64 for float32, is converted if its values fit: floats may round but not
        overflow, and integers must stay exact. For Python's numbers and lists only the values count. bfloat16 and the
        narrower types are those of `ml_dtypes`. Dimensions that share a name are not compared; the engine judges those.

        **Targets.** An array in `into` must have the output's dtype. It is filled by a copy when the execution
        succeeds, and is untouched after any other end. Targets may not overlap each other, or an input in shared
        memory.

        A target may have room to spare. The result then holds a view of the part that was filled: the first elements of
        a contiguous target, or the leading corner of any other. For an output with no fixed shape, a flat target will
        do. One that is too small ends the execution with `OutputTooSmallError`.

        The output still counts towards `memory_limit`: until the copy if the target is in shared memory, and otherwise
        while you hold the `Execution`.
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
        """Make a request, and wait for its `Result`. The arguments are those of `submit`.

        If the queue is full, it waits for room until its deadline, and copies no inputs before it has some. Callers get
        room in the order of their deadlines. One that is due before some of the queue is let in at once, up to twice
        `max_queued`.

        Cancelling the task cancels the request.
        """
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
