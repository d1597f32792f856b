"""An inference, from its parsed request to its outputs."""

import asyncio
import collections
import contextlib
import dataclasses
import math
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from nnsched import Error, InvalidRequestError, Result
from nnsched._api.model import submitter_of
from nnsched._arrays import datatypes
from nnsched._loop import in_thread
from nnsched._os import machine
from nnsched._serve.inference import statistics, turns
from nnsched._serve.inference.clients import Urgency
from nnsched._serve.inference.exchange import Answer, Inference, Output, RefusedError, Status, Terms, status_of
from nnsched._serve.inference.queued import Queued
from nnsched._serve.inference.repository import Repository
from nnsched._serve.inference.sequences import Sequence, Sequences, is_in_a_sequence
from nnsched._serve.inference.served import Served, own_terms
from nnsched._serve.inference.shared_memory import SharedMemory
from nnsched._serve.inference.stock import Claim, Stock
from nnsched._serve.inference.time_limits import WaitLimit
from nnsched._serve.inference.transfers import SMALL, Transfers

_LONGEST_LABEL, _COPIED_AT_ONCE = 1024, 1 << 20
_LEAST_PLACES = 48  # in the runtime's queue
_ANSWERS_REMEMBERED, _FIRST_GUESS = 16, 1 << 20


class _Use:
    """How one version is being used. Requests beyond its `places` wait here, where clients take turns."""

    def __init__(self, served: Served) -> None:
        # Enough for one connection to keep every core in whole batches.
        count = max(_LEAST_PLACES, 6 * machine.usable_cores() * served.most_in_a_batch)
        # By urgency, so that none waits here behind what it would overtake there.
        self.places: Mapping[Urgency, Stock] = collections.defaultdict(lambda: Stock(count))
        self.queued = Queued(served)
        self.sizes: collections.deque[int] = collections.deque(maxlen=_ANSWERS_REMEMBERED)
        self.declared = sum(port.fixed_bytes or _FIRST_GUESS for port in served.outputs.values())


@dataclasses.dataclass(slots=True)
class Admitted:
    """A request that has room for its answer."""

    request: Inference
    served: Served
    terms: Terms
    room: Claim


class Inferences:
    """A request is first admitted, which gives it room for its answer, and then run. Both raise `RefusedError`."""

    def __init__(self, repository: Repository, shared_memory: SharedMemory, answers: Transfers) -> None:
        self._repository, self._shared_memory, self._answers = repository, shared_memory, answers
        self.sequences = Sequences()
        self.counts: collections.defaultdict[tuple[str, str], statistics.Counts]
        self.counts = collections.defaultdict(statistics.Counts)
        self._uses: weakref.WeakKeyDictionary[Served, _Use] = weakref.WeakKeyDictionary()
        self._classifying = asyncio.Lock()

    def is_busy(self) -> bool:
        return any(each.pending for each in self.counts.values())

    async def admit(self, request: Inference, room: Claim) -> Admitted:
        """An answer's size is not known before it exists, so it is taken to be that of the largest of late."""
        if self._repository.hurry(request.model, to_run=True):
            await self._wait_for_check(request)
        sequence = self.sequences.continued_by(request)
        served = sequence.served if sequence else self._repository.served(request.model, request.version)
        with self._counted(request, served):
            terms, use = served.terms(request), self._use(served)
            request.deadline, room.connection.urgency = terms.deadline, terms.urgency
            turns.urgency.set(terms.urgency)
            size = max(use.sizes, default=use.declared) * request.answer_expansion
            if size > SMALL:
                async with WaitLimit(served.name, use.queued, terms):
                    await self._answers.make_room(room, size)
        return Admitted(request, served, terms, room)

    async def run(self, admitted: Admitted) -> Answer:
        """A request joins its sequence before this first awaits, so a stream's requests keep their order."""
        request, served = admitted.request, admitted.served
        with self._counted(request, served):
            async with WaitLimit(served.name, self._use(served).queued, admitted.terms) as limit:
                if not is_in_a_sequence(request, served):
                    return await self._run(admitted, limit, None)
                async with self.sequences.turn(request, served, admitted.room.connection) as sequence:
                    return await self._run(admitted, limit, sequence)

    async def _wait_for_check(self, request: Inference) -> None:
        terms = own_terms(request)
        limit = min(terms.start_by, terms.deadline)
        try:
            async with asyncio.timeout(limit - time.monotonic() if limit < math.inf else None):
                await self._repository.checked(request.model, request.version)
        except TimeoutError:
            status = Status.DEADLINE_EXCEEDED if limit == terms.deadline else Status.UNAVAILABLE
            raise RefusedError(status, f"{request.model} is still loading, and the request's time is up") from None

    async def _run(self, admitted: Admitted, limit: WaitLimit, sequence: Sequence | None) -> Answer:
        request, terms = admitted.request, admitted.terms
        served = sequence.served if sequence else admitted.served  # a sequence keeps to the version that it began on
        wanted = served.wanted(request)
        inputs, rows = served.inputs_for(request)
        self._check_shared_outputs(request, served, wanted)
        use = self._use(served)
        places, connection = use.places[terms.urgency], admitted.room.connection
        if not places.has_room(connection, 1) and places.total + places.waiting >= served.most_queued:
            raise use.queued.full()
        with places.claim(connection) as place:
            await place.grow_to(1)
            for name, array in inputs.items():
                if array is not None and array.nbytes > _COPIED_AT_ONCE and array.dtype.kind != "O":
                    inputs[name] = await _copied_to_pool(array, served, terms)
            await use.queued.check_room(terms.priority)
            with turns.running(terms.urgency):
                result = await limit.watching(
                    served.model.submit(
                        {**inputs, **sequence.memory.shown} if sequence else inputs,
                        priority=terms.priority,
                        # A timeout, so that a miss says whether a retry could help.
                        timeout=max(0.0, terms.deadline - time.monotonic()),
                        label=request.id[:_LONGEST_LABEL] or None,
                        state=sequence.memory.state if sequence else None,
                    )
                )
        del inputs
        if sequence:
            sequence.is_lost = sequence.memory.state is not None  # until the request has succeeded
        size = sum(_bytes_in(result[name]) for name in served.outputs)
        use.sizes.append(size)
        try:
            self._hold_answer(admitted.room, size * request.answer_expansion)
            outputs = await self._outputs(request, served, result, wanted)
        except Error as error:
            if sequence and sequence.is_lost:
                raise RefusedError(status_of(error), f"{error}; the model had run, so its sequence has ended") from None
            raise
        if sequence:
            sequence.memory = served.sequence_inputs.after(sequence.memory, result)
        timing, seconds = result.timing, time.monotonic() - request.received
        self.counts[served.name, served.version].succeed(timing, rows, seconds)
        spans = {"total": seconds, "queued": seconds - timing.on_device, "on_device": timing.on_device}
        return Answer(served.version, outputs, {f"{name}_us": round(each * 1e6) for name, each in spans.items()})

    def _hold_answer(self, room: Claim, size: int) -> None:
        expected = room.amount
        self._answers.hold(room, size)
        if room.amount > expected and self._answers.stock.is_overdrawn_by(room):
            message = "the answer is larger than its model's others, and this client has too many that it has not read"
            raise RefusedError(Status.UNAVAILABLE, message)

    def _check_shared_outputs(self, request: Inference, served: Served, wanted: Mapping[str, int]) -> None:
        """As far as can be done before it runs, and moves its sequence on."""
        for name, parameters in request.outputs.items():
            if "shared_memory_region" in parameters:
                room, needed = self._shared_memory.room_in(parameters), served.outputs[name].fixed_bytes
                if needed > room and not wanted[name]:
                    raise InvalidRequestError(f"output {name!r} has {needed} bytes, and its shared memory {room}")

    async def _outputs(
        self, request: Inference, served: Served, result: Result, wanted: Mapping[str, int]
    ) -> list[Output]:
        outputs = []
        for name, classes in wanted.items():
            if classes and result[name].nbytes > SMALL:
                async with self._classifying:  # one thread, however many ask
                    output = await in_thread(served.output, name, result[name], classes)
            else:
                output = served.output(name, result[name], classes)
            parameters = request.outputs.get(name, {})
            if "shared_memory_region" in parameters:
                self._shared_memory.write(parameters, datatypes.to_raw(output.array))
                output.is_in_shared_memory = True
            outputs.append(output)
        return outputs

    def _use(self, served: Served) -> _Use:
        return self._uses.get(served) or self._uses.setdefault(served, _Use(served))

    @contextlib.contextmanager
    def _counted(self, request: Inference, served: Served) -> Iterator[None]:
        counts = self.counts[served.name, served.version]
        counts.pending += 1
        try:
            yield
        except Error as error:
            status = status_of(error, request.deadline)
            counts.fail(error, status, time.monotonic() - request.received)
            raise RefusedError(status, str(error)) from None
        except asyncio.CancelledError as error:
            counts.fail(error, None, time.monotonic() - request.received)
            raise
        finally:
            counts.pending -= 1


async def _copied_to_pool(array: NDArray[Any], served: Served, terms: Terms) -> NDArray[Any]:
    """In pieces, whereas `submit` would copy it at once."""
    copy = submitter_of(served.model).memory_for(*terms.urgency).allocate(array.nbytes).array(array.shape, array.dtype)
    source, target, step = array.reshape(-1), copy.reshape(-1), _COPIED_AT_ONCE // array.itemsize
    for start in range(0, array.size, step):
        await turns.for_long_work()
        target[start : start + step] = source[start : start + step]
    return copy


def _bytes_in(array: Any) -> int:
    return sum(map(len, array.flat)) + array.nbytes if array.dtype.kind == "O" else int(array.nbytes)
