"""Triton's regions of system shared memory. They are copied, as a client that truncated a mapped one would kill us."""

import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from nnsched import InvalidRequestError, ResourceExhaustedError
from nnsched._os.descriptors import Descriptor
from nnsched._serve.inference.clients import Connection
from nnsched._serve.inference.exchange import Parameters, parameter
from nnsched._serve.inference.stock import Claim, Stock

_MOST_REGIONS, _LONGEST_NAME = 768, 255


class Region(NamedTuple):
    key: str
    offset: int
    byte_size: int
    file: Descriptor
    claim: Claim


class SharedMemory:
    def __init__(self, *, is_on: bool, most_bytes: int) -> None:
        self.is_on, self._most_bytes = is_on, most_bytes
        self._regions: dict[str, Region] = {}
        self._stock = Stock(_MOST_REGIONS)

    def register(self, name: str, *, key: str, offset: int, byte_size: int, connection: Connection) -> None:
        if not self.is_on:
            raise InvalidRequestError("system shared memory is off; start the server with --shared-memory")
        if name in self._regions or not 0 < len(name) <= _LONGEST_NAME:
            raise InvalidRequestError(f"the region's name is registered already, empty, or over {_LONGEST_NAME} long")
        if not self._stock.has_room(connection, 1):
            raise ResourceExhaustedError("this client has too many regions registered; unregister some")
        try:
            plain = key.lstrip("/")
            if "/" in plain:
                raise ValueError("it has a slash after its start")
            file = Descriptor(os.open(f"/dev/shm/{plain}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK))
        except (OSError, ValueError) as error:
            raise InvalidRequestError(f"cannot open the key {key!r}: {getattr(error, 'strerror', error)}") from None
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or min(offset, byte_size) < 0 or offset + byte_size > status.st_size:
            raise InvalidRequestError(f"{byte_size} bytes at {offset} are not within the {status.st_size} of {key!r}")
        self._regions[name] = Region(key, offset, byte_size, file, self._stock.claim(connection, 1))

    def unregister(self, name: str, connection: Connection) -> None:
        """With no name, all from its address. Triton's examples begin so, to clear what a crash has left."""
        for other, region in list(self._regions.items()):
            if other == name or (not name and region.claim.connection.client.machine == connection.client.machine):
                self._regions.pop(other).claim.release()

    def status(self, name: str) -> list[dict[str, str | int]]:
        regions = {name: self._region(name)} if name else self._regions
        return [
            {"name": its, "key": each.key, "offset": each.offset, "byte_size": each.byte_size}
            for its, each in regions.items()
        ]

    def bytes_in(self, inputs: Iterable[Parameters]) -> int:
        """Of a request. Its inputs may all name the same bytes, so a region's size is no bound."""
        size = sum(self.room_in(parameters) for parameters in inputs if "shared_memory_region" in parameters)
        if size > self._most_bytes:
            raise ResourceExhaustedError(
                f"the inputs have {size} bytes; the limit is {self._most_bytes}", transient=False
            )
        return size

    def room_in(self, parameters: Parameters) -> int:
        return self._span(parameters)[2]

    def read(self, parameters: Parameters) -> bytes:
        fd, start, size = self._span(parameters)
        return os.pread(fd, size, start)

    def write(self, parameters: Parameters, data: bytes) -> None:
        fd, start, size = self._span(parameters)
        if len(data) > size:
            raise InvalidRequestError(f"an output has {len(data)} bytes, and its shared memory {size}")
        os.pwrite(fd, data, start)

    def _region(self, name: str) -> Region:
        if name not in self._regions:
            raise InvalidRequestError(f"no region of shared memory is named {name!r}")
        return self._regions[name]

    def _span(self, parameters: Parameters) -> tuple[int, int, int]:
        name = parameter(parameters, "shared_memory_region", "")
        region = self._region(name)
        offset, size = (parameter(parameters, f"shared_memory_{each}", 0) for each in ("offset", "byte_size"))
        if offset + size > region.byte_size:
            raise InvalidRequestError(f"{size} bytes at {offset} are not within the {region.byte_size} of {name!r}")
        return region.file.fileno(), region.offset + offset, size
