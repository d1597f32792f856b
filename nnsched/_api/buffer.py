"""Device buffers: named places for values that go from one execution to the next.

A buffer holds one value at a time, and no value is changed once written. So a request that reads it never has to wait
for, or hold up, a later one that writes it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched._api.client import Client
from nnsched._api.execution import ExecutionRecord, PendingOutput, source_of
from nnsched._arrays import conform
from nnsched._connection import Content, DeviceValue, Home, ModelInfo, Role, Target
from nnsched._errors import InvalidRequestError
from nnsched._graph import ValueInfo
from nnsched._memory import values
from nnsched._memory.pool import ShapeLike, checked_layout


class DeviceBuffer:
    """A tensor that stays on its device between requests. `Runtime.device_buffer` makes it.

    Pass it as an input, or in `into`. A request reads what it holds at `submit`; if an earlier request is to write it,
    this one waits for that.

    It is an `InvalidRequestError` to use it outside its roles, as both an input and an output of one request, or while
    it is unwritten. It is unwritten at first, after the request that was to write it has failed, and after the loss of
    its worker or of the server.

    Attributes:
        dtype: The type of its elements.
        shape: Its capacity, or None if it takes any size.
        device: The name of the device that holds it, or None for shared memory.
    """

    def __init__(self, roles: Mapping[Role, ValueInfo], capacity: ValueInfo, home: Home | None, client: Client) -> None:
        self.dtype, self.shape = capacity.dtype, capacity.fixed_shape
        self.device = home[0] if home else None
        self._state = BufferState(roles, capacity, home, client)

    async def read(self) -> NDArray[Any]:
        """Return a copy of what it holds. If a request is to write it, this waits for that."""
        return await self._state.read()

    async def write(self, array: Any) -> None:
        """Copy an array in. Requests that were submitted before this still read what it held."""
        await self._state.write(array)

    def __repr__(self) -> str:
        return f"<DeviceBuffer {self.dtype} {self.shape} in {self.device or 'shared memory'}>"


def state_of(buffer: DeviceBuffer) -> "BufferState":
    return buffer._state


class BufferState:
    """What a device buffer holds, or is about to."""

    def __init__(self, roles: Mapping[Role, ValueInfo], capacity: ValueInfo, home: Home | None, client: Client) -> None:
        self.target = Target(shape=capacity.fixed_shape, home=home)
        self._roles, self._capacity, self._client = roles, capacity, client
        self._content: Content | PendingOutput | None = None
        self._servers_lost = 0  # the client's count of those, when this was last written

    async def read(self) -> NDArray[Any]:
        self._client.loop.check()
        content = self.current("the device buffer")
        if isinstance(content, PendingOutput):
            producer, output = source_of(content)
            await producer.latch.wait()
            error = producer.latch.error
            if error:
                raise InvalidRequestError(f"the device buffer is unwritten, as its run failed: {error}")
            content = producer.outputs[output]
        if isinstance(content, DeviceValue):
            content = await self._client.connection.download(content)
        return np.array(content.read())

    async def write(self, array: Any) -> None:
        self._client.loop.check()
        subject, dtype, connection = "the array for a device buffer", self._capacity.dtype, self._client.connection
        given = conform.converted(conform.as_array(array, dtype, subject), dtype, subject)
        for info in self._roles.values():
            conform.check_shape(given.shape, info, subject)
        if not self.target.fits(given.shape):
            raise InvalidRequestError(
                f"{subject} has shape {given.shape}; the buffer's capacity is {self.target.shape}"
            )
        self._content = shared = values.copy_in(given, dtype, connection.allocator)
        self._servers_lost = self._client.servers_lost
        # If the device cannot take it, shared memory serves as well.
        uploaded = self.target.home and await connection.upload(self.target.home, self._capacity, shared)
        if uploaded and self._content is shared:
            self._content = uploaded

    def check_role(self, role: Role, subject: str, client: Client) -> None:
        if role not in self._roles or client is not self._client:
            named = ", ".join(f"{'output' if is_output else 'input'} {name!r}" for _, is_output, name in self._roles)
            raise InvalidRequestError(f"{subject} is a device buffer that was not made for this role, only for {named}")

    def current(self, subject: str) -> Content | PendingOutput:
        if isinstance(self._content, DeviceValue) and self._client.connection.is_lost(self._content):
            raise InvalidRequestError(f"{subject} is unwritten, since the worker that held it was lost; write it again")
        # Wherever it lay, so that a program meets the same on a CPU as on a device with memory of its own.
        if isinstance(self._content, Content) and self._servers_lost != self._client.servers_lost:
            raise InvalidRequestError(f"{subject} is unwritten, since the server was lost; write it again")
        if self._content is None:
            raise InvalidRequestError(
                f"{subject} is unwritten: nothing has written it, or the run that should has failed"
            )
        return self._content

    def expect(self, record: ExecutionRecord, name: str) -> None:
        """That execution is to write it."""
        pending = self._content = PendingOutput(record, name)

        def settle() -> None:
            if self._content is pending:
                self._content, self._servers_lost = record.outputs.get(name), self._client.servers_lost

        record.when_ended(settle)


def check_roles(
    given: Sequence[object], models: Sequence[ModelInfo], shape: ShapeLike | None
) -> tuple[dict[Role, ValueInfo], ValueInfo]:
    """The roles, and the capacity that they agree on."""
    known = {
        id(info): (model.number, is_output, name)
        for model in models
        for is_output, infos in ((False, model.inputs), (True, model.outputs))
        for name, info in infos.items()
    }
    roles = {}
    for role in given or [None]:  # no role at all gets the same error as a wrong one
        if not isinstance(role, ValueInfo) or id(role) not in known:
            raise InvalidRequestError(
                f"a role is model.inputs[name] or model.outputs[name] of an open model, not {role!r}"
            )
        if not role.is_numeric:
            raise InvalidRequestError(f"the role {role.name!r} is not a numeric tensor, which a device buffer holds")
        roles[known[id(role)]] = role
    infos = list(roles.values())
    first = infos[0]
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
