"""Tests that every driver must pass. Its author runs them with pytest:

    class TestMine(nnsched.conformance.DriverTests):
        device = nnsched.Device(MyDriver)

`DriverTests` is for one that runs operations of ONNX or TFLite, and `WholeModelTests` for one with a format of its own.
They go through a real runtime, so its checks of the contract apply too.

Floats must be within `rtol=1e-3, atol=1e-4` of what a case expects, and other types must be equal. A device that
declares a `tolerance` may also be off by that fraction of the largest value, in floats and integers. One with no
tolerance that calls some of the model's operations inexact may be off by 5% of the largest value, in floats.
"""

from nnsched.conformance._case import Case
from nnsched.conformance._operations import DriverTests
from nnsched.conformance._whole_models import WholeModelTests

__all__ = ["Case", "DriverTests", "WholeModelTests"]
