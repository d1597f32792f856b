"""The one door between the public objects and all that does the work. Only plain data passes through it."""

from nnsched._compiling.validation import check_model
from nnsched._connection.interface import Connection
from nnsched._connection.local import LocalConnection
from nnsched._planning.report import PlanReport
from nnsched._planning.setup import DeviceConfig
from nnsched._protocol.client import (
    AskPlacement,
    CompileOptions,
    Content,
    DeviceInfo,
    DeviceValue,
    Home,
    ModelData,
    ModelInfo,
    Request,
    Role,
    Settings,
    StreamHandle,
    Success,
    Target,
    execution_numbers,
)
from nnsched._supervision.root import dismiss_spare

__all__ = [
    "AskPlacement",
    "CompileOptions",
    "Connection",
    "Content",
    "DeviceConfig",
    "DeviceInfo",
    "DeviceValue",
    "Home",
    "LocalConnection",
    "ModelData",
    "ModelInfo",
    "PlanReport",
    "Request",
    "Role",
    "Settings",
    "StreamHandle",
    "Success",
    "Target",
    "check_model",
    "dismiss_spare",
    "execution_numbers",
]
