"""Runs each `nnsched.Function`: on the CPU, or on hardware that the function drives itself.

The functions of an exclusive device share one process. So they share their imported modules, wait for each other's
`__init__`, and are all made afresh if one crashes.
"""

import importlib
import platform
from collections.abc import Mapping
from typing import Any, Literal, get_args

from nnsched import driver

from .function import LoadedFunction

DeviceType = Literal["cpu", "gpu", "accelerator", "other"]


class PythonDriver(driver.Driver):
    """With a `type` other than "cpu", calls take turns on the device rather than on the cores.

    The functions of a device that is `exclusive` all live in one process.
    """

    def __init__(self, type: DeviceType = "cpu", exclusive: bool = False) -> None:
        if type not in get_args(DeviceType):
            raise driver.InvalidRequestError(f"type is {type!r}; expected one of {', '.join(get_args(DeviceType))}")
        if not isinstance(exclusive, bool):
            raise driver.InvalidRequestError(f"exclusive is {exclusive!r}; expected True or False")
        if exclusive and type == "cpu":
            raise driver.InvalidRequestError("a CPU cannot be exclusive; give a `type` too, such as 'accelerator'")
        self._type, self._is_exclusive = type, exclusive

    @classmethod
    def discover(cls) -> Mapping[str, Mapping[str, Any]]:
        return {"python": {}}

    @classmethod
    def preload(cls) -> None:
        importlib.import_module("threadpoolctl")

    def describe(self) -> driver.Description:
        return driver.Description(
            version=platform.python_version(),
            type=self._type,
            level=driver.Level.L5,
            formats=(driver.FUNCTION,),
            exclusive=self._is_exclusive,
        )

    def load(self, model: driver.WholeModel, options: driver.PrepareOptions) -> driver.LoadedModel:
        return LoadedFunction(model, options, shares_its_process=self._is_exclusive)
