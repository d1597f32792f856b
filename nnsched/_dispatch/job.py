"""The memory of one job: the inputs that its worker reads, and the slots that it writes to."""

from collections.abc import Mapping

from nnsched._dispatch.builds import Build
from nnsched._dispatch.device_memory import Resident
from nnsched._dispatch.execution import ExecutionState
from nnsched._dispatch.reservation import Reservation
from nnsched._graph import Shape, ValueInfo
from nnsched._memory.pool import Segment
from nnsched._memory.values import Handle, Held, Inline, Value
from nnsched._protocol import to_worker
from nnsched._protocol.client import Content, DeviceValue
from nnsched._scheduling import events
from nnsched._supervision.worker import Worker


class Job:
    """Holds all the memory that a worker was told of, until the worker has answered or is dead.

    That is the whole of quarantine: an execution may end first, but no block is reused while a job refers to it.
    In a batch, the inputs and the outputs of each execution follow those of the one before.
    """

    _kept: Mapping[int, Resident] = {}  # by output
    build: Build | None = None

    def __init__(self, command: events.StartJob, executions: list[ExecutionState], worker: Worker) -> None:
        first, step = executions[0], command.step
        self.worker, self.step, self.prepared, self.model = worker, step, first.prepared, first.model
        self.caller, self.variant = first.caller, command.variant
        step_set, device = command.variant.holders.step_set, command.variant.device
        self._members = [(execution, execution.attempt) for execution in executions]
        self._forecast = first.prepared.forecasts[step]
        self._segments: list[Segment] = []
        self._inputs: list[Content] = []
        self._reservations: list[Reservation] = []

        keep = self._keep(first.kept(step)) if first.has_device_targets else None
        slots: list[to_worker.Slot | None] = []
        handles: list[Handle | Inline | Held] = []
        for execution in executions:
            shapes = []
            for value in execution.inputs_of(step):
                shapes.append(value.shape)
                handles.append(value if isinstance(value, Inline) else self._hold(value))
            reservation = self._forecast.reserve(tuple(shapes), self._kept, execution.memory)
            self._reservations.append(reservation)
            self._segments += reservation.segments
            slots += reservation.slots
        is_on_replica = device != first.prepared.plan.steps[step].device
        if (first.prepared.replicas[device] if is_on_replica else first.prepared).plan.steps[step].may_build:
            sizes = [shape for each in self._reservations for shape in each.inputs]
            self.build = Build.of(worker, (step_set, step), sizes)
        can_carry = first.stream and not command.rows and command.variant.home is not None
        carry = first.carry(step, command.job) if can_carry else ()
        self._request = to_worker.Run(
            command.job, step_set, step, command.deadline, handles, slots, command.rows, keep, carry
        )

    def _keep(self, capacities: Mapping[str, Shape]) -> dict[int, tuple[int, Shape]]:
        self._kept = {
            index: Resident(self.worker, ValueInfo("", info.dtype, capacities[info.name]))
            for index, info in enumerate(self._forecast.outputs)
            if info.name in capacities
        }
        return {index: (each.handle.buffer, each.capacity.fixed_shape or ()) for index, each in self._kept.items()}

    def _hold(self, value: Value | DeviceValue) -> Handle | Held:
        if not isinstance(value, Value):
            assert isinstance(value, Resident)
            if value.worker is self.worker and len(self._members) == 1:
                self._inputs.append(value)
                return value.handle
            value = value.shared()
        self._inputs.append(value)
        self._segments.append(value.segment)
        return value.handle

    def send(self) -> None:
        self.worker.run(self._request, self._segments)

    def recall(self, number: int) -> None:
        self._members = []
        self.worker.abort(number, is_displaced=True)

    def waiting(self) -> list[tuple[int, ExecutionState]]:
        """The executions that still want its outputs, each with its place in the batch."""
        return [
            (member, execution)
            for member, (execution, attempt) in enumerate(self._members)
            if execution.attempt == attempt and not execution.has_ended
        ]

    def reserve_ahead(self) -> None:
        self._forecast.reserve_ahead(self._reservations[0])

    def send_slots(self, sizes: dict[int, int]) -> None:
        """For the outputs that fitted none."""
        slots, places = {}, {index: divmod(index, len(self._forecast.outputs)) for index in sizes}
        for member, output in places.values():
            self._reservations[member].drop_slot(output)
        for index, (member, output) in places.items():
            slots[index] = self._reservations[member].add_slot(output, sizes[index])
            self._segments.append(self._reservations[member].segments[-1])
        self.worker.run(to_worker.Store(slots), self._segments)

    def outputs(self, member: int, reply: to_worker.Ran) -> Mapping[str, Value | Resident]:
        """Those of one of its executions."""
        count = len(self._forecast.outputs)
        values = self._reservations[member].values(reply.outputs[member * count : (member + 1) * count])
        if not self._kept:
            return values
        for index, resident in self._kept.items():
            resident.note_written(reply.outputs[index][1])
        return {**values, **{self._forecast.outputs[index].name: each for index, each in self._kept.items()}}
