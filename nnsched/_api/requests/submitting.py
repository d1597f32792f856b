"""The way in for one model's requests: checks them, bounds their queue, and hands them to the connection."""

import functools
import math
import time
import warnings
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import anyio
import msgspec

from nnsched._api import arguments, defaults
from nnsched._api.client import Client
from nnsched._api.execution import ExecutionRecord, kept_by_state
from nnsched._api.fence import Fence
from nnsched._api.requests.inputs import InputBinder
from nnsched._api.requests.queue_limit import QueueLimit
from nnsched._api.requests.targets import bind_targets
from nnsched._api.requests.waits import Waits
from nnsched._api.result import Result
from nnsched._api.state import Carried, State, StateStream, stream_of
from nnsched._connection import ModelInfo, PlanReport, Request, RequestInfo
from nnsched._errors import (
    ClosedError,
    DeadlineMissedError,
    Error,
    InvalidRequestError,
    ResourceExhaustedError,
    labelled,
)
from nnsched._options import Priority
from nnsched._timing import Timing

NO_FENCES = ()


class Terms(msgspec.Struct, frozen=True):
    """A request's arguments, apart from its inputs. Those that are plain have been checked."""

    submitted: float
    priority: Priority
    deadline: float
    is_deadline_fixed: bool
    after_fence: float
    loop_timeout: float
    key: Hashable
    into: Mapping[str, Any] | None
    wait_for: Iterable[Fence]
    label: str | None
    state: StateStream | None


class Submitter:
    def __init__(self, info: ModelInfo, client: Client, *, priority: Priority, max_queued: int) -> None:
        self.info, self.plan = info, info.plan
        self._client, self._priority, self._binder = client, priority, InputBinder(info, client)
        self._limits = {priority: QueueLimit(max_queued) for priority in Priority}
        self._waiting: dict[int, tuple[Priority, float, Hashable]] = {}  # the executions that have not started
        self._by_key: dict[Hashable, int] = {}  # the latest of those with each `supersede` key
        self._closed: str | None = None
        self._is_to_warn = bool(info.variables) or info.has_unreachable_state
        client.connection.allocator.for_requests(priority, has_deadline=False)  # so that its first finds room

    def terms(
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
    ) -> Terms:
        """On any thread. A timeout counts from this call, which is `depth` calls below the user's code."""
        now = time.monotonic()
        try:
            hash(supersede)
        except TypeError:
            raise InvalidRequestError(f"supersede is a {type(supersede).__name__}; expected a hashable key") from None
        if given := defaults.current.get():
            priority, label = given.priority if priority is None else priority, given.label if label is None else label
            deadline = given.deadline if timeout is None and deadline is None else deadline
        priority = self._priority if priority is None else arguments.choice("priority", priority, Priority)
        due = arguments.moment(now, timeout, deadline)
        is_fixed = due == deadline and due > 0  # no chain can have begun before the clock did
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
        return Terms(now, priority, due, is_fixed, after_fence, looping, supersede, into, wait_for, label, stream)

    def state(self, carry: object, initial: object) -> State:
        """On any thread."""
        if self._closed:
            raise ClosedError(self._closed)
        self._client.connection.allocator.check_process()
        return State(Carried(self.info, self._client, carry, initial))

    def submit(self, inputs: Mapping[str, Any], terms: Terms) -> ExecutionRecord:
        if self._take_place(terms):
            return self._send(inputs, terms, has_handle=True)
        self._client.connection.catch_up()  # some may have left the queue
        if self._take_place(terms):
            return self._send(inputs, terms, has_handle=True)
        size, priority = self._limits[terms.priority].size, terms.priority.name
        why = f"{self.info.name} has {size} requests waiting at priority {priority}"
        if terms.state and terms.state.entrance.is_full:
            why = f"an earlier request with this state of {self.info.name} is waiting for room in the queue"
        raise self._unsent(
            terms, ResourceExhaustedError(f"{why}; raise max_queued, or use run(), which waits for room")
        )

    async def run(self, inputs: Mapping[str, Any], terms: Terms) -> Result:
        if not self._take_place(terms):
            with anyio.move_on_after(terms.deadline - time.monotonic()) as waiting:
                await self._wait_for_place(terms)
            if waiting.cancelled_caught:
                del inputs
                raise self._unsent(terms, self._missed_for_room(time.monotonic() - terms.submitted))
        record = self._send(inputs, terms, has_handle=False)
        del inputs  # or the traceback of an error would hold them
        return await record.wait(check_loop=False)

    def is_queued(self, execution: int) -> bool:
        """Whether it has yet to start. A server tells of a start only with its next message, so it is asked."""
        if execution in self._waiting:
            self._client.connection.catch_up()
        return execution in self._waiting

    def close(self) -> None:
        if self._closed is None:
            self._client.loop.check()
            self._client.close_model(self.info.number, f"{self.info.name} is closed")

    def close_after(self, handle: object) -> None:
        """When that has gone, and the requests that were made through it have ended."""
        weakref.finalize(handle, self._client.loop.call_soon, self._close_when_idle).atexit = False

    def _close_when_idle(self) -> None:
        if record := self._client.execution_of(self.info.number):
            record.when_ended(functools.partial(self._client.loop.call_soon, self._close_when_idle))
        else:
            self.close()

    def closed(self, reason: str) -> None:
        self._closed = reason
        for execution in list(self._waiting):  # so that those who wait for a place hear of it
            self.execution_started(execution)

    def plan_changed(self, plan: PlanReport) -> None:
        self.plan = plan

    def execution_started(self, execution: int) -> None:
        if place := self._waiting.pop(execution, None):
            priority, deadline, key = place
            if key is not None and self._by_key.get(key) == execution:
                del self._by_key[key]
            self._limits[priority].give_back(deadline)

    def _missed_for_room(self, waited: float) -> Error:
        name = self.info.name
        message = f"a request to {name} missed its deadline while waiting for room in the queue, behind its others"
        return DeadlineMissedError(message, phase="queued", timing=Timing(waited, 0.0, ()), behind={name: waited})

    def _unsent(self, terms: Terms, error: Error) -> Error:
        request = RequestInfo(terms.submitted, terms.priority, terms.deadline, terms.label)
        self._client.connection.count_unsent(self.info.number, request, error)
        return labelled(error, terms.label)

    def _take_place(self, terms: Terms) -> bool:
        if self._closed:
            raise ClosedError(self._closed)
        self._client.loop.check()
        if terms.state and terms.state.entrance.is_full:
            return False
        replaced = self._by_key.get(terms.key)
        frees_one = replaced is not None and self._waiting[replaced][0] is terms.priority
        return self._limits[terms.priority].take(terms.deadline, force=frees_one)

    async def _wait_for_place(self, terms: Terms) -> None:
        entrance = terms.state.entrance if terms.state else QueueLimit(1)
        await entrance.wait_and_take()
        try:
            await self._limits[terms.priority].wait_and_take(terms.deadline)
        finally:
            entrance.give_back()

    def _send(self, inputs: Mapping[str, Any], terms: Terms, *, has_handle: bool) -> ExecutionRecord:
        """The caller has taken a place in the queue."""
        client, held_up = self._client, time.monotonic() - terms.submitted
        try:
            if self._closed:
                raise ClosedError(self._closed)
            has_deadline = min(terms.deadline, terms.after_fence) < math.inf
            memory = client.connection.allocator.for_requests(terms.priority, has_deadline=has_deadline)
            ready, pending = self._binder.bind(inputs, memory, terms.state)
            into = {}
            if terms.into is not None:
                into = bind_targets(self.info, terms.into, client=client, given=inputs, ready=ready, pending=pending)
                if terms.state and (kept := terms.state.outputs & into.keys()):
                    raise kept_by_state(self.info, min(kept))
            waits = None
            if pending or terms.wait_for is not NO_FENCES:
                waits = Waits(client, self.info, wait_for=terms.wait_for, pending=pending)
        except BaseException:
            self._limits[terms.priority].give_back(terms.deadline)
            raise

        record = ExecutionRecord(self.info, into, client.loop, stop=client.connection.stop, label=terms.label)
        record.has_handle = has_handle
        self._waiting[record.number] = terms.priority, terms.deadline, terms.key
        request = Request(
            execution=record.number,
            submitted=terms.submitted,
            priority=terms.priority,
            deadline=terms.deadline,
            inputs=ready,
            after_fence=terms.after_fence,
            loop_timeout=terms.loop_timeout,
            targets={name: each.target for name, each in into.items()} if into else None,
            replaces=self._by_key.get(terms.key),
            held_up=held_up,
            label=terms.label,
            is_deadline_fixed=terms.is_deadline_fixed,
        )
        if terms.state:
            request.stream = terms.state.handle()
            record.move_state(terms.state.outputs, functools.partial(client.connection.settle, request.stream))
        for name, destination in into.items():
            destination.expect(record, name)
        client.submit(record, waits.added_to(request) if waits else request)
        if waits:
            waits.watch(record)
        # A request that was refused on arrival has taken nobody's place.
        if terms.key is not None and record.number in self._waiting:
            self._by_key[terms.key] = record.number
        return record
