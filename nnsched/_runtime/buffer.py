"""Device buffers: named places for values that go from one execution to the next.

A buffer holds one value at a time, and no value is changed once written. So a request that reads it never has to wait
for, or hold up, a later one that writes it.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched._errors import DependencyError, DeviceLostError, InvalidRequestError
from nnsched._graph import Shape, ValueInfo
from nnsched._memory import conform, values
from nnsched._memory.allocator import Allocator
from nnsched._memory.pool import ShapeLike, checked_layout
from nnsched._runtime.execution import Execution, PendingOutput
from nnsched._runtime.loop import Loop
from nnsched._runtime.program import Home, Program
from nnsched._runtime.resident import Resident
from nnsched._workers.host import Host

Role = tuple[int, bool, str]  # a model's number, whether it is an output, and its name
Content = values.Value | values.Inline | Resident


class DeviceBuffer:
    """A tensor that stays on its device between executions. `Runtime.device_buffer` makes it.

    Pass it as an input, or in `into`, in its roles. `device` names where it lives, or is None for shared memory.
    `shape` is its capacity, or None if it takes any size.
    """

    def __init__(
        self,
        roles: Mapping[Role, ValueInfo],
        capacity: ValueInfo,
        host: Host | None,
        lane: int,
        allocator: Allocator,
        loop: Loop,
    ) -> None:
        self.dtype, self.shape = capacity.dtype, capacity.fixed_shape
        self.device = host.config.name if host else None
        self._home = (host.config.name, lane) if host else None
        self._roles, self._capacity, self._host, self._allocator, self._loop = roles, capacity, host, allocator, loop
        self._content: Content | PendingOutput | None = None

    async def read(self) -> NDArray[Any]:
        """A copy of what it holds. If an execution is writing it, this waits for that."""
        self._loop.check()
        content: Content | PendingOutput = self._current("the device buffer")
        if isinstance(content, PendingOutput):
            try:
                await content._execution.fence.wait()
            except DependencyError as error:
                raise InvalidRequestError(
                    f"the device buffer is unwritten, as its run failed: {error.__cause__}"
                ) from None
            content = content._value()
        if isinstance(content, Resident):
            await content.download(self._allocator)
        return np.array(content.read())

    async def write(self, array: Any) -> None:
        """Copy an array in. Requests that were submitted before this still read what it held."""
        self._loop.check()
        subject = "the array for a device buffer"
        given = conform.converted(conform.as_array(array, self.dtype, subject), self.dtype, subject)
        for info in self._roles.values():
            conform.check_shape(given.shape, info, subject)
        if not self._fits(given.shape):
            raise InvalidRequestError(f"{subject} has shape {given.shape}; the buffer's capacity is {self.shape}")
        self._content = shared = values.copy_in(given, self.dtype, self._allocator)
        workers = self._host.workers if self._host else []
        if worker := next((each for each in workers if (each.device, each.lane) == self._home), None):
            resident = Resident(worker, self._capacity)
            # If the device cannot take it, shared memory serves as well.
            with contextlib.suppress(DeviceLostError):
                if await resident.upload(shared.read()) and self._content is shared:
                    self._content = resident

    def __repr__(self) -> str:
        return f"<DeviceBuffer {self.dtype} {self.shape} in {self.device or 'shared memory'}>"

    def _fits(self, shape: Shape) -> bool:
        return self.shape is None or math.prod(shape) <= math.prod(self.shape)

    def _check_role(self, role: Role, subject: str, allocator: Allocator) -> None:
        if role not in self._roles or allocator is not self._allocator:
            named = ", ".join(f"{'output' if is_output else 'input'} {name!r}" for _, is_output, name in self._roles)
            raise InvalidRequestError(f"{subject} is a device buffer that was not made for this role, only for {named}")

    def _current(self, subject: str) -> Content | PendingOutput:
        if isinstance(self._content, Resident) and self._content.is_lost:
            raise InvalidRequestError(f"{subject} is unwritten, since the worker that held it was lost; write it again")
        if self._content is None:
            raise InvalidRequestError(
                f"{subject} is unwritten: nothing has written it, or the run that should has failed"
            )
        return self._content

    def _await(self, execution: Execution, name: str) -> None:
        """That execution is to write it."""
        pending = self._content = execution[name]

        def settle() -> None:
            if self._content is pending:
                self._content = execution._values.get(name)

        if execution._outcome is None:
            execution._waiters.append(settle)
        else:
            settle()


def check_roles(
    given: Sequence[object], programs: Sequence[Program], shape: ShapeLike | None
) -> tuple[dict[Role, ValueInfo], ValueInfo]:
    """The roles, and the capacity that they agree on. `programs` has those that the models' infos come from."""
    known = {
        id(info): (program.model, is_output, name)
        for program in programs
        for is_output, infos in ((False, program.inputs), (True, program.outputs))
        for name, info in infos.items()
    }
    roles = {}
    for role in given or [None]:
        if not isinstance(role, ValueInfo) or id(role) not in known:
            raise InvalidRequestError(
                f"a role is model.inputs[name] or model.outputs[name] of an open model, not {role!r}"
            )
        if not role.is_numeric:
            raise InvalidRequestError(f"the role {role.name!r} is not a numeric tensor, which a device buffer holds")
        roles[known[id(role)]] = role
    first, *_ = infos = list(roles.values())
    fixed = next((info.fixed_shape for info in infos if info.fixed_shape is not None), None)
    capacity = fixed if shape is None else checked_layout(shape, first.dtype)[0]
    for index, info in enumerate(infos):
        if info.dtype != first.dtype:
            raise InvalidRequestError(
                f"the roles {first.name!r} and {info.name!r} have dtypes {first.dtype} and {info.dtype}"
            )
        for other in infos[:index]:
            conform.check_shape(other.shape, info, f"beside the role {info.name!r}, the role {other.name!r}")
        conform.check_shape(capacity, info, f"for the role {info.name!r}, the buffer")
    return roles, ValueInfo("", first.dtype, capacity)


def common_home(roles: Mapping[Role, ValueInfo], programs: Callable[[int], Sequence[Program]]) -> Home | None:
    """The one worker that every role lands on, if there is one."""
    homes = {
        program.home_of_output(name) if is_output else program.home_of_input(name)
        for model, is_output, name in roles
        for program in programs(model)
    }
    return homes.pop() if len(homes) == 1 else None
