"""Statistics, traces and log events."""

import asyncio
import json
import math
import types

import onnx
import pytest
import structlog
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

import nnsched
from nnsched import Device, Fence, Gate
from nnsched._observing.log import Log
from nnsched._observing.observer import ObservedProgram, Observer
from nnsched._terms import Terms
from nnsched._timing import StepTiming, Timing
from tests.graphs import CHAIN, RELU, X, alternating
from tests.scheduling.routes import Bench

pytestmark = pytest.mark.both_kinds

NAME = 'a "quoted" <b>é.onnx'


async def test_every_way_to_end_is_counted_and_only_trouble_is_logged():
    gate, log = Gate(), structlog.testing.CapturingLogger()
    async with nnsched.Runtime([Device("simulated", hold=gate)], logger=log) as runtime:
        model, _ = await runtime.compile(RELU, max_queued=2), await runtime.compile(RELU)
        executions = [model.submit(X), model.submit(X, timeout=0), model.submit(X, wait_for=[broken := Fence()])]
        broken.fail(OSError("no camera"))
        executions += [model.submit(X, supersede=1), model.submit(X, supersede=1), model.submit(X)]
        with pytest.raises(nnsched.ResourceExhaustedError):
            model.submit(X)
        executions[-1].cancel()
        assert runtime.stats()["requests"]["active"] == 2
        gate.open()
        outcomes = await asyncio.gather(*executions, return_exceptions=True)
        stats = json.loads(json.dumps(runtime.stats()))

    assert list(stats["models"]) == ["model 'test'", "model 'test' #1"]
    assert stats["models"]["model 'test'"] == stats["requests"] == runtime.stats()["requests"]
    fast, slow = sorted(outcomes[index].timing.total for index in (0, 4))
    assert stats["requests"] == {
        "submitted": 7,
        "active": 0,
        "completed": 2,
        "failed": 1,
        "cancelled": 1,
        "superseded": 1,
        "queue_full": 1,
        "missed": 1,
        "missed_by_phase": {"refused": 1, "fenced": 0, "queued": 0, "running": 0},
        "retried": 0,
        "jobs": {"simulated": 2},
        "latency": {"p50": fast, "p90": slow, "p99": slow, "max": slow},
    }
    assert stats["time"][model.name]["running"] == pytest.approx(stats["devices"]["simulated"]["busy"])
    assert stats["time"][model.name]["queued"] >= outcomes[4].timing.queued
    assert stats["devices"]["simulated"]["jobs"] == 2
    assert stats["devices"]["simulated"]["busy"] >= sum(outcomes[index].timing.on_device for index in (0, 4))
    assert [(call.method_name, *call.args) for call in log.calls] == [
        ("info", "deadline_missed"),
        ("warning", "request_failed"),
    ]


def read_protobuf(path):
    packets = Trace.FromString(path.read_bytes()).packet
    tracks = {
        each.track_descriptor.uuid: each.track_descriptor for each in packets if each.HasField("track_descriptor")
    }
    events = [each for each in packets if each.HasField("track_event")]
    for begin, end in zip(events[::2], events[1::2], strict=True):
        assert (begin.track_event.type, end.track_event.type) == (
            TrackEvent.TYPE_SLICE_BEGIN,
            TrackEvent.TYPE_SLICE_END,
        )
        row = tracks[end.track_event.track_uuid]
        yield tracks[row.parent_uuid].name, row.name, begin.track_event.name, begin.timestamp / 1e9, end.timestamp / 1e9


def read_json(path):
    events = json.loads(path.read_text())["traceEvents"]
    names = {each["tid"]: each["args"]["name"] for each in events if each["name"] in ("process_name", "thread_name")}
    for each in events:
        if each["ph"] == "X":
            yield (
                names[each["pid"]],
                names[each["tid"]],
                each["name"],
                each["ts"] / 1e6,
                (each["ts"] + each["dur"]) / 1e6,
            )


@pytest.mark.parametrize(("file", "read"), [("run.pftrace", read_protobuf), ("run.json", read_json)])
async def test_a_trace_has_each_request_and_each_job(tmp_path, file, read):
    onnx.save(CHAIN, tmp_path / NAME)
    async with nnsched.Runtime(["onnxruntime", nnsched.Device("onnxruntime", name="second")]) as runtime:
        model = await runtime.compile(tmp_path / NAME, placement=alternating("onnxruntime", "second"))
        with runtime.trace(tmp_path / file):
            first, _ = await asyncio.gather(model.submit(X), model.submit(X))
        await model.run(X)
    spans = sorted(read(tmp_path / file))
    assert [span[:3] for span in spans] == [
        *[(NAME, f"requests {row}", "completed") for row in range(2)],
        *[(device, "worker 0", NAME) for device in ("onnxruntime", "onnxruntime", "second", "second")],
    ]
    assert spans[2][3] <= first.timing.steps[0].start < first.timing.steps[0].end <= spans[2][4]


async def test_a_trace_that_cannot_be_written_harms_no_request(runtime, tmp_path):
    model = await runtime.compile(RELU)
    with pytest.raises(nnsched.InvalidRequestError, match="cannot write a trace"), runtime.trace(tmp_path):
        pass
    with pytest.raises(nnsched.ResourceExhaustedError, match="incomplete"), runtime.trace("/dev/full"):
        results = [await model.run(X) for _ in range(100)]
    assert len(results) == 100


def test_from_a_blocking_runtime(tmp_path):
    with nnsched.BlockingRuntime(["onnxruntime"]) as runtime, runtime.trace(tmp_path / "run.json"):
        runtime.compile(RELU).run(X)
        assert runtime.stats()["requests"]["completed"] == 1
    assert [span[2] for span in read_json(tmp_path / "run.json")] == ["model 'test'", "completed"]


def test_each_models_time_is_queued_or_running_and_its_share_is_of_the_last_seconds(monkeypatch):
    monkeypatch.setattr("nnsched._os.machine.usable_cores", lambda: 2)
    observer, narrow = Observer(Log(None)), Bench().variant("cpu", threads=1)
    observer.add_model(0, "m", program := ObservedProgram(), now=0)
    observer.job_started(
        types.SimpleNamespace(worker=7, members=[0], step=0, variant=narrow), 0, lane=0, is_paused=False, now=1
    )
    observer.process_paused(7, True, now=3)
    observer.process_paused(7, False, now=4)
    assert observer.stats(program, [], now=5)["time"] == {
        "m": {"queued": 1, "running": 3, "of_the_cores": 1.5, "share": 0.3}
    }
    observer.job_ended(7, now=6)
    timing = Timing(6, 0, (StepTiming("cpu", 1, 6),))
    observer.request_ended(0, Terms(0, nnsched.Priority.LOW, math.inf, None), None, timing)
    for second in range(7, 17):
        observer.tidy(second)
    assert observer.stats(program, [], now=17)["time"] == {
        "m": {"queued": 2, "running": 4, "of_the_cores": 2, "share": 0}
    }
