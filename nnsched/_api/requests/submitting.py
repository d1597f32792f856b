"""The way in for one model's requests: checks them, bounds their queue, and hands them to the connection."""

import functools
import math
import time
import warnings
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import anyio

from nnsched._api import arguments, defaults
from nnsched._api.client import Client
from nnsched._api.execution import NO_FENCES, ExecutionRecord, PendingOutput, kept_by_state
from nnsched._api.fence import Fence
from nnsched._api.requests.inputs import InputBinder
from nnsched._api.requests.queue_limit import QueueLimit
from nnsched._api.requests.targets import bind_targets
from nnsched._api.requests.waits import Waits
from nnsched._api.state import Carried, State, stream_of
from nnsched._connection import ModelInfo, PlanReport, Request, execution_numbers
from nnsched._errors import (
    ClosedError,
    DeadlineMissedError,
    Error,
    ResourceExhaustedError,
    WrongLoopError,
    internal_error,
    labelled,
)
from nnsched._loop import WRONG_LOOP
from nnsched._memory.allocator import Allocates
from nnsched._options import Priority
from nnsched._timing import Timing


class Submitter:
    def __init__(self, info: ModelInfo, client: Client, *, priority: Priority, max_queued: int) -> None:
        self.info, self.plan = info, info.plan
        self._client, self._priority, self._binder = client, priority, InputBinder(info, client)
        self._limits = {priority: QueueLimit(max_queued) for priority in Priority}
        self._by_key: dict[Hashable, ExecutionRecord] = {}  # the latest under way with each `supersede` key
        self._closed: str | None = None
        self._is_to_warn = bool(info.variables) or info.has_unreachable_state
        client.connection.allocator.for_requests(priority, has_deadline=False)  # so that its first finds room

    def begin(
        self,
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
        *,
        depth: int = 1,
    ) -> ExecutionRecord:
        """Check a request's arguments, on any thread. A timeout counts from this call.

        `depth` is the number of calls between the user's code and this one, for a warning to point there. The other
        arguments are passed by position, which is faster, since every request comes this way.
        """
        now = time.monotonic()
        if supersede is not None:
            arguments.key("supersede", supersede)
        given = defaults.current.get()
        if given:
            priority = given.priority if priority is None else priority
            label = given.label if label is None else label
            deadline = given.deadline if timeout is None and deadline is None else deadline
        priority = self._priority if priority is None else arguments.choice("priority", priority, Priority)
        due = math.inf if timeout is None and deadline is None else arguments.moment(now, timeout, deadline)
        is_fixed = due == deadline and due > 0  # no chain can have begun before the clock did
        after_fence = looping = math.inf
        if timeout_after_fence is not None or loop_timeout is not None:
            after_fence = arguments.duration("timeout_after_fence", timeout_after_fence)
            looping = arguments.duration("loop_timeout", loop_timeout)
        label = None if label is None else arguments.text("label", label)
        stream = None if state is None else stream_of(state, self.info)
        if self._is_to_warn and not stream:
            self._is_to_warn = False
            warnings.warn(
                f"{self.info.name} keeps state in variables, which start afresh in each request that has no state=; "
                "pass state=model.state() to carry them on",
                RuntimeWarning,
                stacklevel=depth + 2,
            )
        number = next(execution_numbers)
        request = Request(now, priority, due, label, after_fence, looping, is_fixed, execution=number)
        return ExecutionRecord(number, self._client, self.info, request, into, wait_for, supersede, stream)

    def state(self, carry: object, initial: object) -> State:
        """On any thread."""
        if self._closed:
            raise ClosedError(self._closed)
        self._client.connection.allocator.check_process()
        return State(Carried(self.info, self._client, carry, initial))

    def submit(self, record: ExecutionRecord, inputs: Mapping[str, Any]) -> None:
        """For a caller that keeps a handle, and cannot wait."""
        record.has_handle = True
        if not self.take_place(record):
            self._client.connection.catch_up()  # some may have left the queue
            if not self.take_place(record):
                raise self._unsent(record, self._refusal(record))
        self.send(record, inputs)

    def take_place(self, record: ExecutionRecord) -> bool:
        """In the queue, if there is room."""
        if self._closed:
            raise ClosedError(self._closed)
        if not self._client.loop.is_current():
            raise WrongLoopError(WRONG_LOOP)
        if record.state and record.state.entrance.is_full:
            return False
        limit = self._limits[record.request.priority]
        replaced = self._by_key.get(record.key)
        if limit.take(record.request.deadline, force=replaced is not None and replaced.place is limit):
            record.place = limit
        return record.place is not None

    async def wait_for_place(self, record: ExecutionRecord) -> None:
        request, entrance = record.request, record.state.entrance if record.state else QueueLimit(1)
        with anyio.move_on_after(request.deadline - time.monotonic()):
            await entrance.wait_and_take()
            try:
                await self._limits[request.priority].wait_and_take(request.deadline)
            finally:
                entrance.give_back()
            record.place = self._limits[request.priority]
            return
        raise self._unsent(record, self._missed_for_room(time.monotonic() - request.submitted))

    def send(self, record: ExecutionRecord, inputs: Mapping[str, Any]) -> None:
        """It has its place in the queue."""
        client, request, waits = self._client, record.request, None
        request.held_up = time.monotonic() - request.submitted
        try:
            if self._closed:
                raise ClosedError(self._closed)
            request.inputs, pending = self._binder.bind(inputs, request, record.state)
            if record.into is not None:
                self._bind_targets(record, inputs, pending)
            if pending or record.wait_for is not NO_FENCES:
                waits = Waits(client, self.info, wait_for=record.wait_for, pending=pending)
        except BaseException:
            record.leave_queue()
            raise
        if record.state:
            request.stream, record.carried, record.has_effects = record.state.handle(), record.state.outputs, True
        if record.targets:
            for name, destination in record.targets.items():
                destination.expect(record, name)
        if waits:
            waits.add_to(request)
        replaced = self._by_key.get(record.key)
        if replaced and replaced.place:
            request.replaces = replaced.number
        record.into, record.wait_for, record.state = None, NO_FENCES, None

        client.executions[record.number] = record
        try:
            client.connection.submit(self.info.number, request, record)
        except Exception as error:
            failure = internal_error(f"a request to {self.info.name}", error)
            record.ended(failure)
            client.connection.stop(record.number, failure)
        if waits:
            waits.watch(record)
        # A request that was refused on arrival has taken nobody's place.
        if record.key is not None and record.place:
            self._by_key[record.key] = record
            record.when_ended(functools.partial(self._forget_key, record))

    def _bind_targets(
        self, record: ExecutionRecord, inputs: Mapping[str, Any], pending: Mapping[str, PendingOutput]
    ) -> None:
        request, state = record.request, record.state
        assert record.into is not None
        record.targets = bind_targets(
            self.info, record.into, client=self._client, given=inputs, ready=request.inputs, pending=pending
        )
        kept = state.outputs & record.targets.keys() if state else None
        if kept:
            raise kept_by_state(self.info, min(kept))
        request.targets = {name: each.target for name, each in record.targets.items()} or None

    def _forget_key(self, record: ExecutionRecord) -> None:
        if self._by_key.get(record.key) is record:
            del self._by_key[record.key]

    def memory_for(self, priority: Priority, has_deadline: bool) -> Allocates:
        """Where the inputs of such a request are copied to."""
        return self._client.connection.allocator.for_requests(priority, has_deadline=has_deadline)

    async def caught_up(self) -> None:
        """Returns when every start that has happened has been heard of."""
        await self._client.connection.caught_up()

    def close(self) -> None:
        if self._closed is None:
            self._client.loop.check()
            self._client.close_model(self.info.number, f"{self.info.name} is closed")

    def close_after(self, handle: object) -> None:
        """When that has gone, and the requests that were made through it have ended."""
        weakref.finalize(handle, self._client.loop.call_soon, self._close_when_idle).atexit = False

    def _close_when_idle(self) -> None:
        record = next(self._client.executions_of(self.info.number), None)
        if record:
            record.when_ended(functools.partial(self._client.loop.call_soon, self._close_when_idle))
        else:
            self.close()

    def closed(self, reason: str) -> None:
        self._closed = reason
        for record in self._client.executions_of(self.info.number):  # so that those who wait for a place hear of it
            record.leave_queue()

    @property
    def is_loaded(self) -> bool:
        return self._client.connection.is_loaded(self.info.number)

    def expect_timeout(self, seconds: float) -> None:
        self._client.connection.expect_timeout(self.info.number, seconds)

    def plan_changed(self, plan: PlanReport) -> None:
        self.plan = plan

    def _refusal(self, record: ExecutionRecord) -> Error:
        priority = record.request.priority
        why = f"{self.info.name} has {self._limits[priority].size} requests waiting at priority {priority.name}"
        if record.state and record.state.entrance.is_full:
            why = f"an earlier request with this state of {self.info.name} is waiting for room in the queue"
        return ResourceExhaustedError(f"{why}; raise max_queued, or use run(), which waits for room")

    def _missed_for_room(self, waited: float) -> Error:
        name = self.info.name
        message = f"a request to {name} missed its deadline while waiting for room in the queue, behind its others"
        return DeadlineMissedError(message, phase="queued", timing=Timing(waited, 0.0, ()), behind={name: waited})

    def _unsent(self, record: ExecutionRecord, error: Error) -> Error:
        self._client.connection.count_unsent(self.info.number, record.request, error)
        return labelled(error, record.request.label)
