"""Opens a model's files for the server, which opens no path for a program."""

import os
import stat
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nnsched._errors import InvalidModelError, InvalidRequestError, ResourceExhaustedError, refusal
from nnsched._memory import values
from nnsched._os.descriptors import Descriptor, Memfd, write_whole
from nnsched._os.held import HeldFile
from nnsched._protocol.client import ModelData, path_of
from nnsched._protocol.to_server import MOST_FILES


class OpenFiles:
    """They stay the same files, whatever becomes of their paths. Every call may block.

    A small file is kept as bytes, which spares a descriptor.
    """

    def __init__(self, model: ModelData, samples: list[Mapping[str, Any]]) -> None:
        self._name, self._external = model.name, dict[str, HeldFile]()
        self._path: str | None = None
        self.streams = model.streams
        if isinstance(model.content, str):
            self._name, self._model = model.where, self._open(model.content, f"{model.where}: cannot read it")
            self._path = os.path.join(os.getcwd(), model.content)
        else:
            self._model = HeldFile(self._in_memory(model.content))
        try:
            packed = values.pack([{name: _plain(each) for name, each in sample.items()} for sample in samples])
        except (TypeError, ValueError, BufferError, OverflowError, RuntimeError) as error:
            raise InvalidRequestError(f"a sample of {model.name} cannot be read as arrays: {error}") from None
        self._samples = HeldFile(self._in_memory(packed))

    @property
    def external(self) -> list[str] | None:
        return None if self._path is None else list(self._external)

    def descriptors(self) -> list[Descriptor]:
        contents = (file.content for file in (self._model, self._samples, *self._external.values()))
        return [*(each if isinstance(each, Descriptor) else self._in_memory(each) for each in contents), *self.streams]

    def add(self, locations: Iterable[str]) -> None:
        wanted = self._external.keys() | locations
        if len(wanted) > MOST_FILES:
            raise InvalidModelError(
                f"{self._name}: its weights are in {len(wanted)} files, and a server takes {MOST_FILES}; "
                "save it with all_tensors_to_one_file=True"
            )
        for location in wanted - self._external.keys():
            # The server has checked this too, but may be another user's.
            path = None if self._path is None else path_of(location, self._path)
            if path is None:
                raise InvalidModelError(f"{self._name}: the external file {location!r} is outside the model's folder")
            self._external[location] = self._open(path, f"{self._name}: cannot read the external file {path!r}")

    def _open(self, path: str, subject: str) -> HeldFile:
        try:
            file = Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # a pipe would wait for a writer
            mode = os.fstat(file.fileno()).st_mode
            if stat.S_ISREG(mode):
                return HeldFile(file)
        except (OSError, ValueError) as error:
            raise refusal(subject, error, InvalidModelError) from None
        kind = "a folder, or directory" if stat.S_ISDIR(mode) else "not a regular file"
        raise InvalidModelError(f"{subject}: it is {kind}")

    def _in_memory(self, data: Any) -> Descriptor:
        try:
            file = Memfd("source")
            write_whole(file.fileno(), data)
        except OSError as error:
            raise ResourceExhaustedError(f"cannot copy {self._name}: {error}") from None
        return file


def _plain(value: Any) -> Any:
    """Python's own numbers stay as they are, since they may take any type."""
    if isinstance(value, np.ndarray | np.generic | list | tuple | Mapping | str | int | float | None):
        return np.asarray(value) if isinstance(value, np.generic) else value
    return np.from_dlpack(value) if hasattr(value, "__dlpack__") else np.asarray(value)
