"""The memory of one job: the inputs that its worker reads, and the room that it writes to."""

from nnsched._errors import Error
from nnsched._memory.allocator import Allocator
from nnsched._memory.pool import Segment
from nnsched._memory.values import Handle, Inline, Value
from nnsched._runtime.flight import Flight
from nnsched._runtime.reservation import Reservation
from nnsched._scheduling.events import StartJob
from nnsched._workers import messages


class Job:
    """Holds all the memory that a worker was told of, until the worker has answered or is dead.

    That is the whole of quarantine: an execution may end first, but no block is reused while a job refers to it.
    In a batch, the inputs and the outputs of each execution follow those of the one before.
    """

    __slots__ = ("_forecast", "_inputs", "_reservations", "command", "failure", "request", "segments")

    def __init__(self, command: StartJob, flights: list[Flight], allocator: Allocator) -> None:
        program, step = flights[0].program, command.step
        self.command, self._forecast = command, program.forecasts[step]
        self.failure: Error | None = None  # why there was no room for its outputs
        self.segments: list[Segment] = []
        self._inputs: list[Value] = []
        self._reservations: list[Reservation] = []

        slots: list[messages.Slot | None] = []
        handles: list[Handle | Inline] = []
        for flight in flights:
            shapes = []
            for value in flight.inputs_of(step):
                if isinstance(value, Value):
                    self._inputs.append(value)
                    self.segments.append(value.segment)
                    handles.append(value.handle)
                else:
                    handles.append(value)
                shapes.append(value.shape)
            reservation = self._forecast.reserve(tuple(shapes), flight.execution._into, allocator)
            self._reservations.append(reservation)
            self.segments += reservation.segments
            slots += reservation.slots
        self.request = messages.Run(command.job, program.number, step, command.deadline, handles, slots, command.rows)

    def reserve_ahead(self, allocator: Allocator) -> None:
        self._forecast.reserve_ahead(self._reservations[0], allocator)

    def make_room(self, sizes: dict[int, int]) -> messages.Store:
        slots = {}
        for index, size in sizes.items():
            member, output = divmod(index, len(self._forecast.outputs))
            slots[index] = self._reservations[member].make_room(output, size)
            self.segments.append(self._reservations[member].segments[-1])
        return messages.Store(slots)

    def outputs(self, member: int, reply: messages.Ran) -> dict[str, Value]:
        """Those of one of its executions."""
        count = len(self._forecast.outputs)
        return self._reservations[member].values(reply.outputs[member * count : (member + 1) * count])
