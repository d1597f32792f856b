"""Tests that every driver must pass. Its author runs them with pytest:

    class TestMine(nnsched.conformance.DriverTests):
        device = nnsched.Device(MyDriver)

`DriverTests` is for one that runs operations of ONNX or TFLite, and `WholeModelTests` for one with a format of its own.
They go through a real runtime, so its checks of the contract apply too.
"""

from nnsched.conformance._case import Case
from nnsched.conformance._operations import DriverTests
from nnsched.conformance._whole_models import WholeModelTests

__all__ = ["Case", "DriverTests", "WholeModelTests"]
