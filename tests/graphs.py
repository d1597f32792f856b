"""Small models, written in ONNX's text form, and the checks that most tests share."""

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper


def parse(text, *, opset=17, domains="", **weights):
    """`text` starts at the graph's signature, and may end with functions. Keywords are initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> test {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


RELU = parse("(float[N] x) => (float[N] y) { y = Relu(x) }")
NEG = parse("(float[N] x) => (float[N] y) { y = Neg(x) }")
CHAIN = parse("(float[N] x) => (float[N] y) { a = Relu(x) y = Neg(a) }")
CUSTOM = ', "com.example": 1'
DOUBLE = parse("(float[4] x) => (float[4] y) { y = com.example.Double(x) }", domains=CUSTOM)
X = {"x": np.array([-1, 2, -3, 4], np.float32)}
RELU_OF_X = [0, 2, 0, 4]


def plain_session(model):
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it would take a core from other tests
    return onnxruntime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else model, settings)


def plain_run(model, inputs):
    """The uncut model on plain ONNX Runtime."""
    session = model if isinstance(model, onnxruntime.InferenceSession) else plain_session(model)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def assert_matches(result, expected):
    assert list(result) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(result[name], value, rtol=1e-3, atol=1e-4, strict=True, err_msg=name)


def layout(model):
    return [(step.device, [operation.type for operation in step.operations]) for step in model.plan.steps]


def alternating(*devices):
    return lambda operation: devices[operation.index % len(devices)]


def where(result):
    return [step.device for step in result.timing.steps]
