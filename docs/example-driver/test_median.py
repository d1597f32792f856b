import numpy as np
import onnx.parser

import nnsched
from nnsched.conformance import Case, DriverTests

HEADER = '<ir_version: 8, opset_import: ["": 17, "com.example": 1]>'
X = np.float32([[1, -9, 2], [5, 4, -6]])


def parse(body):
    return onnx.parser.parse_model(f"{HEADER} example (float[2, 3] x) => (float[2] y) {{ {body} }}")


class TestConformance(DriverTests):
    device = nnsched.Device("median")
    cases = (Case("Median", parse("y = com.example.Median<axis = 1>(x)"), {"x": X}, {"y": np.float32([1, 4])}),)


def test_the_other_steps_run_on_onnx_runtime():
    with nnsched.BlockingRuntime(cache_dir=None) as runtime:
        proto = parse("a = Abs(x)  m = com.example.Median<axis = 1>(a)  y = Neg(m)")
        model = runtime.compile(proto, devices=["onnxruntime", "median"])
        assert [step.device for step in model.plan.steps] == ["onnxruntime", "median", "onnxruntime"]
        assert model.run({"x": X})["y"].tolist() == [-2, -5]
