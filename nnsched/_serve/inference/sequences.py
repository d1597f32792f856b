"""Triton's sequences: requests that go on from one another, by an id that their client chooses.

A sequence belongs to one version of a model, and its requests run one at a time. A request that is refused or fails
leaves it as it was, even with `sequence_start` or `sequence_end`. The exception is an answer that cannot be delivered
after the model has run, such as one too large for its shared memory: the state has moved on, so the sequence ends.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator

from nnsched import InvalidRequestError
from nnsched._serve.inference.clients import Connection
from nnsched._serve.inference.exchange import Inference, RefusedError, Status, parameter
from nnsched._serve.inference.sequence_inputs import Memory
from nnsched._serve.inference.served import Served
from nnsched._serve.inference.stock import Claim, Stock

_MOST_SEQUENCES, _LONGEST_ID, _SECONDS_IDLE = 20_000, 128, 60
_Key = tuple[str, int | str]  # a model and an id


@dataclasses.dataclass(slots=True)
class Sequence:
    """It keeps to the version that it began on. If it `began_on_latest`, requests that name no version find it."""

    served: Served
    memory: Memory
    began_on_latest: bool
    claim: Claim
    is_lost: bool = False  # its state has moved on with a request that then failed
    expires: float = 0.0


@dataclasses.dataclass(slots=True)
class _Line:
    """The requests with one key, which take turns. So each knows what has become of the one before."""

    turn: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    requests: int = 0


class Sequences:
    def __init__(self, most: int = _MOST_SEQUENCES) -> None:
        self._open: dict[_Key, dict[str, Sequence]] = {}  # and then by version
        self._lines: dict[_Key, _Line] = {}
        self._stock = Stock(most)

    def __len__(self) -> int:
        return self._stock.total

    def continued_by(self, request: Inference) -> Sequence | None:
        given = request.parameters.get("sequence_id")
        if type(given) not in (int, str) or request.parameters.get("sequence_start") is True:
            return None
        versions = self._open.get((request.model, request.parameters["sequence_id"]), {})
        if request.version:
            return versions.get(request.version)
        return next((each for each in versions.values() if each.began_on_latest), None)

    @contextlib.asynccontextmanager
    async def turn(self, request: Inference, served: Served, connection: Connection) -> AsyncIterator[Sequence]:
        """Turns come in the order of the calls. Nothing starts or ends unless the request succeeds."""
        key = request.model, _id_of(request)
        line = self._lines.setdefault(key, _Line())
        line.requests += 1
        try:
            async with line.turn:
                is_end = parameter(request.parameters, "sequence_end", False)
                sequence = self._find(key, request, served, connection)
                try:
                    yield sequence
                    sequence.is_lost = False
                    self._keep(key, sequence)
                    if is_end:
                        self._close(key, sequence)
                finally:
                    idle = sequence.served.config.sequence_batching.max_sequence_idle_microseconds / 1e6
                    sequence.expires = time.monotonic() + (idle or _SECONDS_IDLE)
                    if sequence.is_lost or self._open.get(key, {}).get(sequence.served.version) is not sequence:
                        self._close(key, sequence)
        finally:
            line.requests -= 1
            if not line.requests:
                del self._lines[key]

    def expire(self, now: float) -> None:
        idle = ((key, each) for key, its in self._open.items() if key not in self._lines for each in its.values())
        for key, sequence in [(key, each) for key, each in idle if each.expires <= now]:
            self._close(key, sequence)

    def forget(self, model: str) -> None:
        for key in [key for key in self._open if key[0] == model]:
            for sequence in list(self._open[key].values()):
                self._close(key, sequence)

    def _find(self, key: _Key, request: Inference, served: Served, connection: Connection) -> Sequence:
        known = self._open.get(key, {}).get(served.version)
        if not parameter(request.parameters, "sequence_start", False):
            sequence = self.continued_by(request) or known
            if sequence:
                return sequence
            raise InvalidRequestError(
                f"version {served.version} of {served.name} has no sequence {key[1]!r}: "
                "it has ended, was idle too long, or lacks sequence_start"
            )
        if not (known or self._stock.has_room(connection, 1)):
            raise RefusedError(Status.UNAVAILABLE, "this client has too many sequences open; end some")
        memory = served.sequence_inputs.new_memory()
        return Sequence(served, memory, began_on_latest=not request.version, claim=self._stock.claim(connection, 1))

    def _keep(self, key: _Key, sequence: Sequence) -> None:
        """In place of any that its requests would have found."""
        if not sequence.claim.amount:  # its model has been unloaded meanwhile
            return
        for other in list(self._open.get(key, {}).values()):
            is_rival = other.began_on_latest and sequence.began_on_latest
            if other is not sequence and (is_rival or other.served.version == sequence.served.version):
                self._close(key, other)
        self._open.setdefault(key, {})[sequence.served.version] = sequence

    def _close(self, key: _Key, sequence: Sequence) -> None:
        sequence.claim.release()
        versions = self._open.get(key, {})
        if versions.get(sequence.served.version) is sequence:
            del versions[sequence.served.version]
            if not versions:
                del self._open[key]


def is_in_a_sequence(request: Inference, served: Served) -> bool:
    """As in Triton, a model with nothing to carry takes no notice of the parameters."""
    if not served.takes_sequences:
        return False
    flags = (parameter(request.parameters, name, False) for name in ("sequence_start", "sequence_end"))
    if not _id_of(request) and (served.needs_sequence or any(flags)):
        raise InvalidRequestError(f"this request to {served.name} needs the parameter sequence_id")
    return bool(_id_of(request))


def _id_of(request: Inference) -> int | str:
    given: int | str = request.parameters.get("sequence_id", 0)
    is_number = type(given) is int and 0 <= given < 1 << 64
    if not is_number and not (isinstance(given, str) and len(given) <= _LONGEST_ID):
        expected = f"a whole number of up to 64 bits, or up to {_LONGEST_ID} characters"
        raise InvalidRequestError(f"sequence_id is {given!r:.200}; expected {expected}")
    return given
