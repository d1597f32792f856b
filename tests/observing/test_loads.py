"""What the log, a trace and a miss say of loading."""

import json

import pytest

import nnsched
from nnsched._options import Keep
from tests.graphs import RELU, X
from tests.logs import Log
from tests.waiting import until


async def test_a_load_is_in_the_log_and_in_the_trace(tmp_path):
    async with nnsched.Runtime(["onnxruntime"], logger=(log := Log())) as runtime:
        model = await runtime.compile(RELU, name="relu", keep_loaded=Keep.ON_DEMAND)
        await until(lambda: not model.loaded)
        with runtime.trace(path := tmp_path / "trace.json"):
            result = await model.run(X)
            await until(lambda: log.of("model_loaded"))
        (event,) = log.of("model_loaded")
    spans = {each["name"]: each for each in json.loads(path.read_text())["traceEvents"] if each["ph"] == "X"}
    assert event["model"] == "relu" and spans["loading"]["dur"] == pytest.approx(event["seconds"] * 1e6, abs=2)
    assert spans["completed"]["args"]["loading_ms"] == round(result.timing.loading * 1000, 3) > 0
