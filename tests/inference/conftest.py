import json

import numpy as np
import pytest

from servers import inference_server
from tests.graphs import RELU, parse
from tests.inference.clients import ALL_TYPES, write_model
from tests.inference.direct import Direct

ENDLESS = parse("""(float x) => (float y) { yes = Constant<value = bool {1}>()  y = Loop("", yes, x)
    <body = b (int64 i, bool c, float v) => (bool d, float w) { d = Identity(c)  w = Neg(v) }> }""")
ROWS = parse("(float[N, 3] x) => (float[N, 3] y, float[N, 3] z) { y = Relu(x)  z = Neg(x) }")
SUM = parse(
    """(int64[N, 1] x, int64[N, 1] sum, int64[N, 1] start) => (int64[N, 1] y, int64[N, 1] next) {
    t = Mul(sum, ten)  next = Add(t, x)  y = Add(next, start) }""",
    ten=np.int64(10),
)


@pytest.fixture(scope="package")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name, model in {"relu": RELU, "types": ALL_TYPES, "endless": ENDLESS}.items():
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
    (folder / "broken.onnx").write_text("<html>")
    config = """name: "rows"  platform: "onnxruntime_onnx"  max_batch_size: 8
        input [{ name: "x" data_type: TYPE_FP32 dims: [3] }]
        output [{ name: "y" data_type: TYPE_FP32 dims: [3] label_filename: "labels.txt" }]
        dynamic_batching { priority_levels: 5  max_queue_delay_microseconds: 100 }
        instance_group [{ count: 2 }]"""
    write_model(folder / "rows", ROWS, config)
    (folder / "rows/labels.txt").write_bytes("\ufeffcat\r\ndög\r\nbird".encode())
    config = """max_batch_size: 4  sequence_batching {
        control_input [{ name: "start" control [{ kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1000] }] }]
        state [{ input_name: "sum" output_name: "next" data_type: TYPE_INT64 dims: [1] }] }"""
    write_model(folder / "sum", SUM, config)
    config = """dynamic_batching { default_queue_policy { max_queue_size: 1 } }
        parameters { key: "keep_loaded" value { string_value: "true" } }
        parameters { key: "devices" value { string_value: "slow" } }"""
    write_model(folder / "slow", RELU, config)
    return folder


@pytest.fixture(scope="package")
def server(repository):
    slow = json.dumps({"driver": "simulated", "name": "slow", "ops": ["Relu"], "delay": 0.3})
    with inference_server(repository, "--body-limit", "4M", "--model-control", devices=["onnxruntime", slow]) as server:
        yield server
        assert not any("Traceback" in line for line in server.log), "".join(server.log)


@pytest.fixture
async def direct(runtime, tmp_path):
    yield (direct := Direct(runtime, tmp_path))
    for entry in direct.repository.entries.values():
        for served in entry.versions.values():
            await served.model.aclose()
