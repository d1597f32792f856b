"""The names of models, the labels of requests, and options that are given as strings."""

import asyncio
import json

import onnx
import pytest
import structlog

import nnsched
from nnsched import InvalidRequestError
from tests.graphs import NEG, RELU, X

pytestmark = pytest.mark.both_kinds


async def test_priorities_and_preferences_may_be_spelt_as_in_scenario_files(held):
    runtime, gate, model = held
    executions = [model.submit(X, priority=priority) for priority in ("medium", "low", "HIGH")]
    gate.open()
    _, low, high = [(await each).timing.steps[0].start for each in executions]
    assert high < low
    other = await runtime.compile(NEG, priority="low", preference="low_power")
    assert other.plan.basis == "by declared power"
    with pytest.raises(InvalidRequestError, match=r"priority is 'urgent'; expected one of Priority.LOW \('low'\)"):
        model.submit(X, priority="urgent")


async def test_two_files_of_one_name_are_told_apart_everywhere(tmp_path):
    for folder, proto in ("a", RELU), ("b", NEG):
        (tmp_path / folder).mkdir()
        onnx.save(proto, tmp_path / folder / "model.onnx")
    async with nnsched.Runtime(["onnxruntime"], logger=(log := structlog.testing.CapturingLogger())) as runtime:
        first, second = await asyncio.gather(*(runtime.compile(tmp_path / each / "model.onnx") for each in "ab"))
        assert [first.name, second.name] == ["model.onnx", "model.onnx #1"]
        with pytest.raises(nnsched.DeadlineMissedError, match=r"to model\.onnx #1 "):
            await second.run(X, timeout=0)
        assert log.calls[-1].kwargs["model"] == second.name
        assert runtime.stats()["models"][second.name]["missed"] == 1


async def test_a_given_name_is_one_models_until_that_closes_or_fails_to_compile(runtime, tmp_path):
    with pytest.raises(nnsched.InvalidModelError, match=r"^vad \(.*absent\.onnx\): cannot read"):
        await runtime.compile(tmp_path / "absent.onnx", name="vad")
    model = await runtime.compile(RELU, name="vad")
    with pytest.raises(InvalidRequestError, match="has a model named 'vad'"):
        await runtime.compile(NEG, name="vad")
    with pytest.raises(InvalidRequestError, match=r"^vad takes"):
        model.submit({})
    await model.aclose()
    assert (await runtime.compile(NEG, name="vad")).name == "vad"


@pytest.mark.parametrize("name", ["", " ", "two\nlines", b"bytes", 7, "x" * 2000])
async def test_a_name_is_one_line_of_text(runtime, name):
    with pytest.raises(InvalidRequestError, match=r"^name "):
        await runtime.compile(RELU, name=name)


LABEL = 'mic "2"\n\udcff'
SPELT = 'mic "2"\n\\udcff'


async def test_a_label_follows_its_request_into_errors_logs_and_traces(tmp_path):
    async with nnsched.Runtime(["onnxruntime"], logger=(log := structlog.testing.CapturingLogger())) as runtime:
        model = await runtime.compile(RELU, max_queued=1)
        with runtime.trace(tmp_path / "run.json"), runtime.trace(tmp_path / "run.pftrace"):
            await model.run(X, priority="low", label="plain")
            late = model.submit(X, priority="high", timeout=0.5, wait_for=[nnsched.Fence()], label=LABEL)
            with pytest.raises(nnsched.ResourceExhaustedError, match=r"\[label 'third'\]$"):
                model.submit(X, priority="high", label="third")
            with pytest.raises(nnsched.DeadlineMissedError) as caught:
                await late
    assert str(caught.value).endswith(f"[label {SPELT!r}]") and caught.value.timing.total >= 0.5
    assert [call.kwargs["label"] for call in log.calls] == [SPELT]
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    first, second = (each["args"] for each in events if "outcome" in each.get("args", {}))
    assert first == {"label": "plain", "priority": "low", "outcome": "completed"}
    assert second.pop("error").startswith("a request to")
    assert second == {"label": SPELT, "priority": "high", "outcome": "missed (fenced)", "deadline_ms": 500}
    assert SPELT.encode() in (tmp_path / "run.pftrace").read_bytes()


@pytest.mark.parametrize("label", [7, b"bytes", "x" * 2000])
async def test_a_label_is_short_text(held, label):
    with pytest.raises(InvalidRequestError, match=r"^label "):
        held[2].submit(X, label=label)
