"""Which of a folder's files are whole models. Only drivers can tell, and they are asked in a helper process."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from nnsched import Device, InvalidModelError, UnsupportedError
from nnsched._api.device import configure
from nnsched._compiling.validation import recognise_model
from nnsched._connection import DeviceInfo, ModelData
from nnsched._graph import LoadOptions, WholeFormat


class Whole(NamedTuple):
    format: WholeFormat
    driver: str
    has_device: bool


class Recogniser:
    def __init__(self, devices: Mapping[str, DeviceInfo]) -> None:
        drivers = dict.fromkeys(info.driver for info in devices.values())
        self._configs = [configure(Device(driver))[0] for driver in drivers]
        self._formats = {format for info in devices.values() for format in info.formats}
        # Any client may ask for the index, and is not to start a helper with that.
        self._known: dict[Path, tuple[tuple[int, ...], Whole | str]] = {}

    def __call__(self, path: Path) -> Whole | str:
        """Or why it is none. It blocks."""
        try:
            status = path.stat()
        except OSError as error:
            return f"{path}: cannot read it: {error.strerror}"
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if path not in self._known or self._known[path][0] != stamp:
            self._known[path] = stamp, self._ask(path)
        return self._known[path][1]

    def _ask(self, path: Path) -> Whole | str:
        try:
            summary = recognise_model(ModelData(path.name, str(path), LoadOptions()), self._configs)
        except (InvalidModelError, UnsupportedError) as error:
            return str(error)
        format = summary.format
        if not isinstance(format, WholeFormat):
            return f"{path}: it is served only if its name ends in .{format}"
        return Whole(format, summary.driver or "", format.name in self._formats)
