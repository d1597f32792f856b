"""The memory of one job: the inputs that its worker reads, and the room that it writes to."""

import math

from nnsched._errors import Error
from nnsched._graph import Shape
from nnsched._memory.allocator import Allocator, Block
from nnsched._memory.pool import Segment
from nnsched._memory.values import Handle, Value
from nnsched._runtime.flight import Flight
from nnsched._scheduling.events import StartJob
from nnsched._workers import messages

# A result pins its whole block, so a large block is not spent on a result under a quarter of its size.
_SMALL_BLOCK = 1 << 16


class Job:
    """Holds all the memory that a worker was told of, until the worker has answered or is dead.

    That is the whole of quarantine: an execution may end first, but no block is reused while a job refers to it.
    In a batch, the inputs and the outputs of each execution follow those of the one before.
    """

    def __init__(self, command: StartJob, flights: list[Flight], allocator: Allocator) -> None:
        program, step = flights[0].program, command.step
        self.command, self._allocator = command, allocator
        self._infos, self._forecast = program.steps[step].outputs, program.forecasts[step]
        self.failure: Error | None = None  # why there was no room for its outputs
        self._inputs: list[Value] = []
        self._shapes: list[tuple[Shape, ...]] = []
        self._rooms: dict[int, Value | Block] = {}

        slots: list[messages.Slot | None] = []
        for flight in flights:
            inputs = flight.inputs_of(step)
            self._inputs += inputs
            self._shapes.append(shapes := tuple([value.handle.shape for value in inputs]))
            for info, likely, sure in zip(self._infos, *self._forecast.guess(shapes), strict=True):
                index, width = len(slots), info.dtype.itemsize if info.is_numeric else 1
                if target := flight.execution._into.get(info.name):
                    self._rooms[index], most = target, math.prod(target.handle.shape) * width
                    fits = sure is not None and math.prod(sure) * width <= most
                    slots.append(
                        messages.Slot(target.segment.id, target.handle.offset, 0, most, sure if fits else None)
                    )
                elif likely is not None:
                    slots.append(self._reserve(index, math.prod(likely) * width, sure if sure == likely else None))
                else:
                    slots.append(None)
        handles = [value.handle for value in self._inputs]
        self.request = messages.Run(command.job, program.number, step, command.deadline, handles, slots, command.rows)

    def segments(self) -> list[Segment]:
        return [each.segment for each in (*self._inputs, *self._rooms.values())]

    def make_room(self, sizes: dict[int, int]) -> messages.Store:
        for index in sizes:
            self._rooms.pop(index, None)
        return messages.Store({index: self._reserve(index, size, None) for index, size in sizes.items()})

    def outputs(self, member: int, reply: messages.Ran) -> dict[str, Value]:
        """Those of one of its executions."""
        values: dict[str, Value] = {}
        shapes: list[Shape | None] = []
        for index, info in enumerate(self._infos, member * len(self._infos)):
            room, (dtype, shape) = self._rooms[index], reply.outputs[index]
            offset, owner = (room.offset, room) if isinstance(room, Block) else (room.handle.offset, room.owner)
            values[info.name] = Value(Handle(room.segment.id, offset, dtype, shape), room.segment, owner)
            shapes.append(shape)
        self._forecast.learn(self._shapes[member], shapes)
        return values

    def _reserve(self, index: int, size: int, shape: Shape | None) -> messages.Slot:
        block = self._rooms[index] = self._allocator.allocate(size)
        least = block.size // 4 if block.size > _SMALL_BLOCK else 0
        return messages.Slot(block.segment.id, block.offset, least, block.size, shape)
