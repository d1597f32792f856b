"""The memory of one job: the inputs that its worker reads, and the room that it writes to."""

from collections.abc import Mapping

from nnsched._errors import Error
from nnsched._memory.allocator import Allocator
from nnsched._memory.pool import Segment
from nnsched._memory.values import Handle, Held, Inline, Value
from nnsched._runtime.flight import Flight
from nnsched._runtime.reservation import Reservation
from nnsched._runtime.resident import Resident
from nnsched._scheduling.events import StartJob
from nnsched._workers import messages
from nnsched._workers.link import WorkerLink


class Job:
    """Holds all the memory that a worker was told of, until the worker has answered or is dead.

    That is the whole of quarantine: an execution may end first, but no block is reused while a job refers to it.
    In a batch, the inputs and the outputs of each execution follow those of the one before.
    """

    abandoned: tuple[int, ...] = ()  # executions that have started again without it
    failure: Error | None = None  # why there was no room for its outputs
    _kept: Mapping[int, Resident] = {}  # by output

    def __init__(self, command: StartJob, flights: list[Flight], worker: WorkerLink, allocator: Allocator) -> None:
        program, step = flights[0].program, command.step
        self.command, self.program, self.worker, self._forecast = command, program, worker, program.forecasts[step]
        self.segments: list[Segment] = []
        self._inputs: list[Value | Resident] = []
        self._reservations: list[Reservation] = []

        keep = None
        if flights[0].buffers and (kept := flights[0].kept(step)):
            outputs = enumerate(self._forecast.outputs)
            self._kept = {index: Resident(worker, kept[info.name]) for index, info in outputs if info.name in kept}
            keep = {index: (each.handle.buffer, each.capacity.fixed_shape or ()) for index, each in self._kept.items()}

        slots: list[messages.Slot | None] = []
        handles: list[Handle | Inline | Held] = []
        for flight in flights:
            shapes = []
            for value in flight.inputs_of(step):
                shapes.append(value.shape)
                if isinstance(value, Inline):
                    handles.append(value)
                    continue
                if isinstance(value, Value) or value.worker is not worker or len(flights) > 1:
                    value = value if isinstance(value, Value) else value.shared()
                    self.segments.append(value.segment)
                self._inputs.append(value)
                handles.append(value.handle)
            reservation = self._forecast.reserve(tuple(shapes), flight.execution._into, self._kept, allocator)
            self._reservations.append(reservation)
            self.segments += reservation.segments
            slots += reservation.slots
        self.request = messages.Run(
            command.job, program.number, step, command.deadline, handles, slots, command.rows, keep
        )

    def reserve_ahead(self, allocator: Allocator) -> None:
        self._forecast.reserve_ahead(self._reservations[0], allocator)

    def make_room(self, sizes: dict[int, int]) -> messages.Store:
        slots = {}
        for index, size in sizes.items():
            member, output = divmod(index, len(self._forecast.outputs))
            slots[index] = self._reservations[member].make_room(output, size)
            self.segments.append(self._reservations[member].segments[-1])
        return messages.Store(slots)

    def outputs(self, member: int, reply: messages.Ran) -> Mapping[str, Value | Resident]:
        """Those of one of its executions."""
        count = len(self._forecast.outputs)
        values = self._reservations[member].values(reply.outputs[member * count : (member + 1) * count])
        if not self._kept:
            return values
        for index, resident in self._kept.items():
            resident.shape = reply.outputs[index][1]
        return {**values, **{self._forecast.outputs[index].name: each for index, each in self._kept.items()}}
