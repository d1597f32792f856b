"""Real engines on the CPU, each with something wrong that it does not own up to."""

import numpy as np

from nnsched import driver

FLAWS = {
    "none": lambda x: False,
    "always": lambda x: True,
    "many rows": lambda x: x.shape[0] > 1,
    "odd columns": lambda x: x.shape[1] % 2,
    "negative numbers": lambda x: (x < 0).any(),
    "anything but blanks": lambda x: any(map(np.any, x)) if isinstance(x, list) else any(x.flat),
    "large numbers": lambda x: (x > 500).any(),
    "zeros": lambda x: not x.any(),
}


class Silent(driver.find_driver("simulated")):
    """OpenVINO, with no word of what it computes otherwise."""

    def __init__(self):
        super().__init__(wraps="openvino")

    def inexact_operations(self, model):
        return [None] * len(model.operations)


class Flawed(driver.Driver):
    """ONNX Runtime by another name. On the inputs that `when` names it adds `by` to its last output, or `refuses`."""

    def __init__(self, when, by=1, refuses=False, kind="cpu", steady=True, hides_nan=False):
        self.kind, self.steady, self.hides_nan = kind, steady, hides_nan
        self.engine, self.is_hit, self.by, self.refuses = driver.find_driver("onnxruntime")(), FLAWS[when], by, refuses

    def describe(self):
        capabilities = driver.Capabilities(time=0.1, power=0.1, steady=self.steady)
        return driver.Description(version="0", type=self.kind, level=driver.Level.L5, capabilities=capabilities)

    def supported_operations(self, model):
        return self.engine.supported_operations(model)

    def prepare(self, model, options):
        return Step(self, self.engine.prepare(model, options))


class Step(driver.PreparedStep):
    survives_errors = True

    def __init__(self, device, step):
        self.device, self.step = device, step

    def execute(self, inputs, outputs):
        *others, last = self.step.execute(inputs, [None] * len(outputs))
        if self.device.hides_nan:
            last = np.nan_to_num(last)
        if not self.device.is_hit(inputs[0]):
            return [*others, last]
        if self.device.refuses:
            raise ValueError("not this size")
        if self.device.by == "blanking":
            return [*others, np.zeros_like(last)]
        return [*others, np.asarray(last + self.device.by, last.dtype)]


class Half(driver.Driver):
    """Computes in float16, and says so with a `tolerance`, or else for each operation. It is `off` by that factor."""

    def __init__(self, tolerance=0.01, off=1):
        self.tolerance, self.off = tolerance, off

    def describe(self):
        able = driver.Capabilities(time=0.1, power=0.1)
        return driver.Description(version="1", type="accelerator", level=3, capabilities=able, tolerance=self.tolerance)

    def supported_operations(self, model):
        return [operation.type in ("MatMul", "Relu", "Min") for operation in model.operations]

    def inexact_operations(self, model):
        return [None if self.tolerance else driver.Hazard.ROUNDING] * len(model.operations)

    def prepare(self, model, options):
        return HalfStep(driver.find_driver("onnxruntime")().prepare(model, options), self.off)


class HalfStep(driver.PreparedStep):
    def __init__(self, exact, off):
        self.exact, self.off = exact, off

    def execute(self, inputs, outputs):
        def rounded(array):
            return array.astype(np.float16).astype(array.dtype)

        return [rounded(each * self.off) for each in self.exact.execute(list(map(rounded, inputs)), [None])]
