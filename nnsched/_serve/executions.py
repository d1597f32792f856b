"""One program's executions in the server: from its messages to requests, and from their ends to messages."""

import dataclasses
import time
from collections.abc import Mapping

import anyio
import msgspec

from nnsched._connection import DeviceValue, ModelInfo, Request, StreamHandle, Success, Target
from nnsched._connection.local import LocalConnection
from nnsched._errors import ClosedError, DeadlineMissedError, Error, ResourceExhaustedError, dependency_error
from nnsched._graph import ValueInfo
from nnsched._memory.values import INLINE_BYTES, Inline
from nnsched._protocol import to_server
from nnsched._protocol.link import Link
from nnsched._serve.checks import ModelChecks, check_times, require
from nnsched._serve.device_memory import Claim, DeviceMemory
from nnsched._serve.limits import Limits

_BITS = 48  # of a program's numbers for its executions. The server puts the program's own number in the bits above.
LARGEST_MESSAGE = 1 << 21  # bytes; with more for each input of its models, as a small one travels in the message
_ROOM_FOR_AN_INPUT = 2 * INLINE_BYTES
# A result or a state costs the server about so many bytes, however small its value is.
_BYTES_A_LOAN, _FEWEST_LOANS, _MOST_LOANS = 1024, 1 << 16, 1 << 20
_LOANS_ON_THEIR_WAY = 1 << 17  # beyond that limit, since even a refusal lends a receipt
_ENDED_IN_A_TURN = 64  # which take about a millisecond


class _Live(msgspec.Struct):
    """`lacking` has the inputs that its `fences` are still to bring. `claims` is for outputs that stay on a device."""

    owner: "ProgramExecutions"
    number: int  # the program's own
    model: ModelChecks
    fences: int = 0
    lacking: frozenset[str] = frozenset()
    stopped_by: Error | None = None
    claims: dict[str, Claim] | None = None

    def started(self) -> None:
        self.owner.link.post(to_server.Started(self.number))

    def ended(self, outcome: Success | Error) -> None:
        self.owner.report_end(self, outcome)


class _End(msgspec.Struct):
    """It is kept until the program has heard of it, as a request on its way may wait for it.

    `size` is the bytes of its small outputs, which are in no allocator's count.
    """

    owner: "ProgramExecutions"
    outcome: Success | Error
    size: int = 0

    def __del__(self) -> None:
        self.owner.bytes_unheard -= self.size


@dataclasses.dataclass
class _Stream:
    model: ModelChecks
    carry: Mapping[str, str]
    handle: StreamHandle


class ProgramExecutions:
    def __init__(self, link: Link, connection: LocalConnection, *, program: int, limits: Limits) -> None:
        self.models: dict[int, ModelChecks] = {}
        self.refusal: str | None = None  # why it takes no more
        self.link, self._loans, self._connection = link, link.loans, connection
        self._base, self._limits = program << _BITS, limits
        self._most_loans = min(max(limits.memory // _BYTES_A_LOAN, _FEWEST_LOANS), _MOST_LOANS)
        self.device_memory = DeviceMemory(limits.memory)
        self._live: dict[int, _Live] = {}
        self.bytes_unheard = 0

    def __len__(self) -> int:
        return len(self._live)

    def add_model(self, info: ModelInfo) -> None:
        model = self.models[info.number] = ModelChecks(info, self._connection.all_inputs(info.number))
        framer = self.link.end.framer
        framer.largest = max(framer.largest, LARGEST_MESSAGE + len(model.inputs) * _ROOM_FOR_AN_INPUT)

    def open_stream(self, message: to_server.OpenStream) -> None:
        require(message.ticket < 0, "a state is misnumbered")
        require(len(self._loans.lent) < self._most_loans + _LOANS_ON_THEIR_WAY, "it holds too many states")
        model, initial = self.models[message.model], self._loans.borrow_all(message.initial)
        model.check_carry(message.carry, initial)
        handle = self._connection.open_stream(message.carry, initial)
        self._loans.lent[message.ticket] = _Stream(model, message.carry, handle)

    def submit(self, message: to_server.Submit) -> None:
        number = message.execution
        require(0 <= number < 1 << _BITS and number not in self._live, "an execution is misnumbered")
        require(len(self._loans.lent) < self._most_loans + _LOANS_ON_THEIR_WAY, "it gives back no receipts")
        request = Request(
            message.submitted,
            message.priority,
            message.deadline,
            message.label,
            message.after_fence,
            message.loop_timeout,
            message.is_deadline_fixed,
            held_up=max(0.0, time.monotonic() - message.submitted),
            execution=self._base + number,
            fences=message.fences,
        )
        check_times(request)
        live = self._live[number] = _Live(self, number, self.models[message.model], message.fences)
        try:
            self._complete(request, message, live)
        except Error as error:
            self._connection.count_unsent(message.model, request, error)
            live.ended(error.with_traceback(None))
        else:
            self._connection.submit(message.model, request, live)

    def settle(self, message: to_server.Settle) -> None:
        # The state may have been dropped since. Then no request waits for it.
        stream = self._loans.lent.get(message.stream)
        if isinstance(stream, _Stream):
            self._connection.settle(stream.handle, self._base + message.execution, is_accepted=message.is_accepted)

    def signal(self, message: to_server.Signal) -> None:
        inputs = self._loans.borrow_all(message.inputs)
        live = self._live.get(message.execution)
        if live:
            require(live.fences > 0 and inputs.keys() <= live.lacking, "a fence was signalled twice")
            live.fences, live.lacking = live.fences - 1, live.lacking - inputs.keys()
            require(live.fences or not live.lacking, "a request lacks inputs")
            try:
                live.model.check_inputs(inputs)
            except Error as error:
                self._connection.stop(self._base + message.execution, error.with_traceback(None))
            else:
                self._connection.fence_signalled(self._base + message.execution, inputs)

    def stop(self, message: to_server.Stop) -> None:
        live = self._live.get(message.execution)
        if live:
            live.stopped_by = message.failure.error()
            self._connection.stop(self._base + message.execution, live.stopped_by)

    def count_unsent(self, message: to_server.Unsent) -> None:
        check_times(message.request)
        error = message.failure.error()
        if isinstance(error, DeadlineMissedError):
            error.phase, error.behind = "queued", message.behind
        if message.model in self.models:
            self._connection.count_unsent(message.model, message.request, error)

    async def end_most(self, reason: str) -> None:
        """All but so few that one turn of the loop can end them. The latest first, as they may wait for the others."""
        numbers = [self._base + number for number in self._live]
        while len(numbers) > _ENDED_IN_A_TURN:
            self._connection.close_executions(numbers[-_ENDED_IN_A_TURN:], reason)
            del numbers[-_ENDED_IN_A_TURN:]
            await anyio.lowlevel.cancel_shielded_checkpoint()

    def report_end(self, live: _Live, outcome: Success | Error) -> None:
        number = live.number
        del self._live[number]
        end = self._loans.lent[to_server.RECEIPTS + number] = _End(self, outcome)
        if isinstance(outcome, Success):
            self.link.send(to_server.Succeeded(number, self._loans.lend_all(outcome.outputs), outcome.timing))
            end.size = sum([len(each.data) for each in outcome.outputs.values() if type(each) is Inline])
            self.bytes_unheard += end.size
            for name, claim in live.claims.items() if live.claims else ():
                value = outcome.outputs.get(name)
                if isinstance(value, DeviceValue):
                    claim.keep_with(value)
        else:
            if isinstance(outcome, ClosedError) and live.model.info.number in self.models:
                outcome.transient = True  # the program has not closed the model, so it is the server that ends
            fault = None if outcome is live.stopped_by else to_server.Fault.of(outcome)
            self.link.send(to_server.Failed(number, fault))

    def _complete(self, request: Request, message: to_server.Submit, live: _Live) -> None:
        # Borrowed first, so that it goes back whatever follows.
        inputs, model = self._loans.borrow_all(message.inputs), live.model
        request.inputs = inputs
        if self.refusal:
            raise ClosedError(self.refusal)
        if len(self._live) > self._limits.requests:
            raise ResourceExhaustedError(f"the server allows a program {self._limits.requests} requests under way")
        if len(self._loans.lent) > self._most_loans:
            raise ResourceExhaustedError(f"the server allows a program to hold {self._most_loans} results and states")
        if self.bytes_unheard > self._limits.memory:
            raise ResourceExhaustedError(f"the program has yet to read over {self._limits.memory} bytes of results")
        if message.replaces in self._live:
            request.replaces = self._base + message.replaces
        require(message.replaces != message.execution and message.fences >= 0, "a request waits for itself")
        if message.producers:
            self._wait_for_producers(request, message, model)
        model.check_inputs(inputs)
        if message.targets:
            request.targets = self._checked_targets(message.targets, live)
        if message.stream is None and len(inputs) == len(model.inputs) and not request.pending:
            return
        given = [*inputs, *(request.pending or ())]
        if message.stream is not None:
            stream: _Stream = self._loans.lent[message.stream]
            require(stream.model is model, "a state is another model's")
            request.stream, given = stream.handle, [*given, *stream.carry]
        live.lacking = frozenset(model.inputs.keys() - given)
        require(len(given) + len(live.lacking) == len(model.inputs), "an input is given twice")
        require(message.fences or not live.lacking, "a request lacks inputs")

    def _checked_targets(self, targets: Mapping[str, Target], live: _Live) -> dict[str, Target]:
        checked, live.claims = dict(targets), {}
        for name, target in targets.items():
            live.model.check_target(name, target)
            if target.home is None:
                continue
            claim = self.device_memory.claim(ValueInfo("", live.model.info.outputs[name].dtype, target.shape))
            if claim:
                live.claims[name] = claim
            else:
                checked[name] = Target(shape=target.shape, is_flat=target.is_flat)
        return checked

    def _wait_for_producers(self, request: Request, message: to_server.Submit, model: ModelChecks) -> None:
        """Some may have ended while the message was on its way."""
        ended: dict[int, Success] = {}
        require(message.execution not in message.producers, "a request waits for itself")
        for number in (each for each in message.producers if each not in self._live):
            outcome = self._loans.lent[to_server.RECEIPTS + number].outcome
            if isinstance(outcome, Error):
                raise dependency_error(model.info.name, outcome)
            ended[number] = outcome
        pending = {}
        for name, (number, output) in (message.pending or {}).items():
            if number in ended:
                request.inputs[name] = ended[number].outputs[output]
            else:
                require(number in message.producers, "an input comes from nowhere")
                model.check_feed(self._live[number].model.info.inferred[output], name)
                pending[name] = self._base + number, output
        request.pending = pending
        request.producers = tuple(self._base + each for each in dict.fromkeys(message.producers) if each not in ended)
