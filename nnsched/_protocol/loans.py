"""Values that a program and its server lend each other, so that neither reuses memory that the other may still touch.

A segment's descriptor is sent once, and values in it are then named by their place. The lender keeps each value under a
ticket's number, until the last reference to the borrower's `Ticket` has gone. Tickets go back with the next message, or
within 50 ms. When a program leaves, what it has borrowed stays its own.
"""

import collections
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from nnsched._errors import InvalidRequestError, ResourceExhaustedError
from nnsched._graph import Shape
from nnsched._memory.allocator import Block
from nnsched._memory.pool import Segment
from nnsched._memory.values import PACKED, Borrowed, Handle, Inline, Ticket, Value
from nnsched._os.descriptors import Descriptor
from nnsched._protocol.client import Content, DeviceValue
from nnsched._wire import dtype_named

# Each segment costs the borrower two descriptors, and a part of its address space.
_MOST_SEGMENTS, _MOST_BYTES = 1024, 1 << 40
_NUMERIC = re.compile(r"bool|(u?int|b?float|complex)\w{1,16}|[<>][iufc]\d\d?")


class Lent(msgspec.Struct, frozen=True, array_like=True, gc=False, tag=2):
    """The handle's segment is the sender's or, inverted, one that the receiver has shared."""

    ticket: int
    handle: Handle


class OnDevice(msgspec.Struct, frozen=True, array_like=True, gc=False, tag=3):
    ticket: int
    shape: Shape


class Yours(msgspec.Struct, frozen=True, array_like=True, gc=False, tag=4):
    """What the receiver has lent."""

    ticket: int


Loan = Inline | Lent | OnDevice | Yours


class RemoteValue(DeviceValue):
    def __init__(self, ticket: Ticket, shape: Shape) -> None:
        self.ticket, self.shape = ticket, shape


class Loans:
    """One side's. `share` sends a segment. `hurry`, on any thread, asks for `returned` and `unshared` to be sent."""

    def __init__(self, share: Callable[[Segment], None], hurry: Callable[[], None]) -> None:
        self.returned: collections.deque[int] = collections.deque()
        self.unshared: collections.deque[int] = collections.deque()
        self.lent: dict[int, Any] = {}
        self._share, self._hurry, self._numbers = share, hurry, itertools.count()
        self._ours: dict[int, weakref.ref[Segment]] = {}
        self._theirs: dict[int, Segment] = {}  # by the other side's numbers
        self._their_numbers: dict[int, int] = {}  # by this side's
        self._borrowed: set[int] = set()

    @property
    def has_borrowed(self) -> bool:
        return bool(self._borrowed)

    def keep(self, thing: object) -> int:
        """Until the other side gives this ticket back."""
        ticket = next(self._numbers)
        self.lent[ticket] = thing
        return ticket

    def give_back(self, ticket: int) -> None:
        """On any thread, and in finalisers."""
        self._borrowed.discard(ticket)
        self.returned.append(ticket)
        self._hurry()

    def lend_all(self, contents: Mapping[str, Content]) -> dict[str, Loan]:
        return {name: each if type(each) is Inline else self.lend(each) for name, each in contents.items()}

    def lend(self, content: Content) -> Loan:
        if isinstance(content, Value):
            if isinstance(content.owner, Borrowed) and content.owner.lender is self:
                return Yours(content.owner.number)
            handle = content.handle
            theirs = self._their_numbers.get(handle.segment)
            if theirs is not None:
                handle = msgspec.structs.replace(handle, segment=~theirs)
            elif handle.segment not in self._ours:
                self._start_sharing(content.segment)
            return Lent(self.keep(content), handle)
        if isinstance(content, RemoteValue) and content.ticket.lender is self:
            return Yours(content.ticket.number)
        return content if isinstance(content, Inline) else OnDevice(self.keep(content), content.shape)

    def borrow_all(self, loans: Mapping[str, Loan]) -> dict[str, Any]:
        return {name: each if type(each) is Inline else self.borrow(each) for name, each in loans.items()}

    def borrow(self, loan: Loan) -> Any:
        """What it names lies within its segment, or this raises."""
        if isinstance(loan, Lent):
            handle = loan.handle
            segment = self._theirs[handle.segment] if handle.segment >= 0 else self._ours[~handle.segment]()
            if segment is None or not is_within(segment, handle.dtype, handle.shape, handle.offset, handle.strides):
                raise ValueError(f"{handle} is not within its segment")
            self._borrowed.add(loan.ticket)
            own = Handle(segment.id, handle.offset, handle.dtype, handle.shape, handle.strides)
            return Value(own, segment, Borrowed(self, loan.ticket, segment))
        if isinstance(loan, Yours):
            value = self.lent[loan.ticket]
            if not isinstance(value, Value | DeviceValue):
                raise ValueError(f"{loan} is no value")
            return value
        return loan if isinstance(loan, Inline) else RemoteValue(Ticket(self, loan.ticket), loan.shape)

    def map(self, number: int, file: Descriptor) -> None:
        """A segment of the other side's."""
        segment = Segment.adopt(file.detach())
        if len(self._theirs) >= _MOST_SEGMENTS or len(segment) + sum(map(len, self._theirs.values())) > _MOST_BYTES:
            raise ValueError(f"it has shared over {_MOST_SEGMENTS} pools, or over {_MOST_BYTES} bytes")
        self._theirs[number], self._their_numbers[segment.id] = segment, number

    def unmap(self, number: int) -> None:
        del self._their_numbers[self._theirs.pop(number).id]

    def end_lending(self) -> None:
        """The other side may go on reading what it has borrowed, so those blocks keep their pages."""
        for each in self.lent.values():
            if isinstance(each, Value) and isinstance(each.owner, Block):
                each.owner.give_away()
        self.lent.clear()

    def close(self) -> None:
        self.end_lending()
        self._theirs.clear()
        self._their_numbers.clear()

    def _start_sharing(self, segment: Segment) -> None:
        if len(self._ours) >= _MOST_SEGMENTS:
            raise ResourceExhaustedError(
                f"a server takes {_MOST_SEGMENTS} pools from a program; use fewer, larger ones"
            )
        number = segment.id

        def unshare(_: object) -> None:
            del self._ours[number]
            self.unshared.append(number)
            self._hurry()

        self._ours[number] = weakref.ref(segment, unshare)
        self._share(segment)


@functools.lru_cache(64)
def numeric_dtype(name: str) -> np.dtype[Any]:
    if not _NUMERIC.fullmatch(name):
        raise InvalidRequestError(f"the dtype {name!r} is not numeric")
    return dtype_named(name)


def is_within(memory: Any, dtype: str, shape: Shape, offset: int = 0, strides: tuple[int, ...] | None = None) -> bool:
    """numpy checks the bounds, and raises. It touches no memory."""
    if dtype == PACKED:
        return len(shape) == 1 and is_within(memory, "uint8", shape, offset)
    return np.ndarray(shape, numeric_dtype(dtype), memory, offset, strides).shape == shape
