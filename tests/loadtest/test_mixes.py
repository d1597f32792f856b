"""Chains, state, searches and baselines."""

import asyncio
import itertools
import json
import math
import os
import pty
import subprocess
import sys

import msgspec
import numpy as np
import onnx
import pytest

from nnsched import InvalidRequestError
from nnsched._graph import ValueInfo
from nnsched._loadtest import baseline, search, traffic, workload
from nnsched._loadtest.scenario import After, Periodic, Range, Scenario, Stream
from nnsched._loadtest.shares import StreamWork
from tests.graphs import RELU, parse
from tests.model.tflite.building import chain

# It fails unless the mask has grown with the cache.
DECODER = parse(
    "(float[1] x, float[P] past_0, float[P] past_1, float[M] mask)"
    "=> (float[Q] present_0, float[Q] present_1, float[Q] y)"
    "{ present_0 = Concat<axis = 0>(past_0, x)  present_1 = Concat<axis = 0>(past_1, x)  y = Mul(present_0, mask) }"
)
MIX = """
duration = 0.3
devices = ["onnxruntime", "litert"]

[[streams]]
name = "speech"
model = "relu.onnx"
shapes = { x = [1] }
arrivals = { kind = "periodic", rate = 20 }

[[streams]]
name = "words"
model = "decoder.onnx"
arrivals = { kind = "after", stream = "speech", every = 2 }
feed = { x = "y" }
shapes = { "past_*" = [2], mask = [3] }
state = { "past_*" = "present_*" }
turns = 3
growing = ["mask"]
timeout = 60

[[streams]]
name = "lite"
model = "neg.tflite"
priority = "low"
arrivals = { kind = "periodic", rate = 10 }
"""
SLOW = """
duration = 0.3
warmup = 0
devices = [{ driver = "simulated", options = { delay = 0.5 } }]

[[streams]]
name = "hog"
model = "relu.onnx"
shapes = { x = [1] }
max_queued = 9
arrivals = { kind = "bursts", size = 1, every = 9 }

[[streams]]
name = "victim"
model = "relu.onnx"
shapes = { x = [1] }
timeout = 0.3
max_miss_rate = 0
arrivals = { kind = "periodic", rate = 1, offset = 0.1 }
"""


@pytest.fixture
def load(tmp_path):
    onnx.save(RELU, tmp_path / "relu.onnx")
    onnx.save(DECODER, tmp_path / "decoder.onnx")
    (tmp_path / "neg.tflite").write_bytes(bytes(chain("NEG")))

    def run(text, *arguments, stderr=subprocess.PIPE):
        (tmp_path / "test.toml").write_text(text)
        command = [sys.executable, "-m", "nnsched", "load", tmp_path / "test.toml", "--json", *arguments]
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=os.environ | {"TERM": "xterm"}
        )

    return run


def test_a_chain_into_a_decoder_and_a_tflite_model_on_every_server(load):
    done = load(MIX, "--baseline", "threads", "--baseline", "nice")
    assert done.returncode == 0, done.stderr
    runs = json.loads(done.stdout)["runs"]
    assert [run["name"] for run in runs] == ["nnsched", "threads", "nice"]
    assert [[each["completed"] for each in run["streams"]] for run in runs] == [[6, 3, 3]] * 3
    assert all(1e7 < run["memory"]["steady"] <= run["memory"]["peak"] for run in runs)
    shares = [each["share"] for each in runs[0]["streams"]]
    assert min(shares) > 0 and sum(shares) <= 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('growing = ["mask"]', "", "stream 'words': step 0 of decoder.onnx failed"),
        ('priority = "low"', 'signature = "nope"', "it has no signature 'nope'"),
        ("turns = 3", 'turns = 3\noutputs = ["y"]', "no output 'present_0'"),
        ('x = "y"', 'x = "z"', "feed has 'z', but 'speech' gives ['y']"),
        ('stream = "speech"', 'stream = "lite"', "it is after 'lite'; expected a stream above it"),
        ('"past_*" = [2]', "past.0 = [2]", "put a name that has a dot in quotes"),
        ('"past_*" = [2]', '"pest*" = [2]', "'pest*' matches none of the model's inputs"),
    ],
)
def test_a_mistake_is_named(load, old, new, message):
    done = load(MIX.replace(old, new))
    assert done.returncode == 1 and message in done.stderr, done.stderr


def test_a_miss_names_the_stream_that_it_was_behind_and_a_terminal_gets_a_table(load):
    near, far = pty.openpty()
    done = load(SLOW, stderr=far)
    hog, victim = json.loads(done.stdout)["runs"][0]["streams"]
    assert (done.returncode, hog["behind"], list(victim["behind"])) == (3, {}, ["hog"])
    os.close(far)
    with open(near, "rb", buffering=0) as terminal:
        shown = terminal.read(1 << 16).decode()
    assert "compiling the model of hog" in shown and "stream  done  missed" in shown


def test_a_search_reports_the_run_at_the_rate_that_it_found(load):
    """One request passes. A second cannot start in time, and comes within the duration from a rate of 10."""
    text = SLOW[: SLOW.index("[[streams]]")] + SLOW[SLOW.rindex("[[streams]]") :]
    text = text.replace("duration = 0.3", "duration = 0.1").replace("timeout = 0.3", "timeout = 0.89")
    text = text.replace("rate = 1, offset = 0.1", "rate = 9.6")
    report = json.loads(load(text, "--find", "victim").stdout)
    assert report["passed"] and 9.3 < report["found"]["rate"] < 10.01 and report["runs"][0]["streams"][0]["sent"] == 1
    assert "needs a rate to vary" in load(SLOW, "--find", "hog").stderr


@pytest.mark.parametrize("capacity", [0.1, 7, 30, 31, 900])
def test_the_search_closes_in(capacity):
    passed, rate = {}, 30
    while rate is not None:
        passed[rate] = rate <= capacity
        rate = search.next_rate(passed)
    best = max((rate for rate in passed if passed[rate]), default=None)
    assert best is None if capacity == 0.1 else capacity / 1.06 <= best <= capacity


async def test_a_chain_has_one_deadline_and_a_miss_is_passed_down():
    streams = [Stream("a", "", Periodic(1)), Stream("b", "", After("a", 2), timeout=50, feed={"x": "y"})]
    run, calls = traffic.Run("run", 0.001), []

    async def serve(deadline, fed):
        calls.append((deadline - run.start, fed))
        if math.isclose(deadline - run.start, 49):
            raise traffic.Miss("queued")
        return await asyncio.sleep(0, {"y": 7})

    await traffic.Player(run, streams, {"a": serve, "b": serve}).play({"a": [-4, -3, -2, -1]}, lambda: None)
    assert sorted((round(min(due, 99)), list(fed.values())) for due, fed in calls) == [
        (47, []), (47, [7]), (49, []), (99, []), (99, []),
    ]  # fmt: skip
    assert {round(each.arrival): each.miss for each in run.outcomes["b"]} == {-3: None, -1: "upstream"}
    assert baseline.less_urgent(Scenario([*streams, Stream("c", "", Periodic(1))])) == {"c"}


def test_a_name_comes_before_a_pattern_and_an_earlier_pattern_before_a_later():
    infos = {name: ValueInfo(name, np.dtype("f"), ("N",)) for name in ("k.0", "k.1", "v.0", "kx0")}
    stream = Stream("s", "", Periodic(1), shapes={"k.*": [1], "*": [2], "k.1": [3]}, state={"*.0": "new.*"})
    work = workload.make(stream, infos, path=None, seed=0, fed={})
    assert {name: len(each) for name, each in work.inputs.items()} == {"k.0": 1, "k.1": 3, "v.0": 2, "kx0": 2}
    assert work.carry == {"k.0": "new.k", "v.0": "new.v"}
    with pytest.raises(InvalidRequestError, match="as many"):
        workload.make(msgspec.structs.replace(stream, state={"*.0": "new"}), infos, path=None, seed=0, fed={})


def test_each_request_draws_its_sizes_and_equal_ranges_agree():
    infos = {name: ValueInfo(name, np.dtype("i8"), (1, None)) for name in ("ids", "mask", "sound")}
    stream = Stream("s", "", Periodic(1), shapes={"sound": [1, Range(32, 100, 32)], "*": [1, Range(2, 4)]})
    work = workload.make(stream, infos, path=None, seed=0, fed={})
    first, again = (
        [tuple(inputs[name].size for name in infos) for inputs in itertools.islice(work.requests(), 200)] for _ in "ab"
    )
    assert first == again and set(first) == {(size, size, sound) for size in (2, 3, 4) for sound in (32, 64, 96)}
    mistakes = {
        "it cannot have a range": {"state": {"ids": "y"}},
        r"\(0, 2\); expected": {"shapes": {"*": [Range(0, 1), 2]}},
    }
    for message, change in mistakes.items():
        with pytest.raises(InvalidRequestError, match=message):
            workload.make(msgspec.structs.replace(stream, **change), infos, path=None, seed=0, fed={})


def test_a_stream_with_a_range_of_sizes_is_padded(load, tmp_path):
    onnx.save(parse("(float[N,S] x) => (float[N,S] y) { y = Softmax(x) }"), tmp_path / "softmax.onnx")
    text = """duration = 0.1\ndevices = ["onnxruntime"]\n[[streams]]\nname = "s"\nmodel = "softmax.onnx"\nmax_batch = 8
        shapes = { x = [1, { min = 1, max = 9 }] }\narrivals = { kind = "bursts", size = 20, every = 1 }\n"""
    done = load(text + "pad = { x = -inf }", "--baseline", "threads")
    assert [run["streams"][0]["completed"] for run in json.loads(done.stdout)["runs"]] == [20, 20], done.stderr
    assert "stream 's': pad does not hold" in load(text + "pad = { x = 0 }").stderr


def test_a_paused_request_does_not_swell_its_streams_share():
    work = StreamWork()
    work.finished("bulk", 0.3)
    work.start_again()
    assert work.divide(0.9, ["bulk", "queries"]) == {"bulk": 0.45, "queries": 0.45}
    work.finished("bulk", 5.0)
    work.missed("bulk", 4.0)
    for _ in range(240):
        work.finished("queries", 0.01)
    assert work.divide(0.9, ["bulk", "queries"]) == pytest.approx({"bulk": 0.18, "queries": 0.72})
