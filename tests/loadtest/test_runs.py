import asyncio
import html.parser
import json
import shutil
import subprocess
import sys

import onnx
import pytest

from nnsched import Device, UnsupportedError
from nnsched._loadtest import engines, summary, traffic
from nnsched._loadtest.scenario import Periodic, Scenario, Stream
from tests import vendor_driver
from tests.graphs import RELU
from tests.loading.models import heavy

NAME = "<script>alert(1)</script> & [b]é"
SCENARIO = f"""
duration = 0.5
warmup = 0
devices = ["onnxruntime", {{ driver = "simulated", name = "<i>stuck", options = {{ delay = 100 }} }}]

[[streams]]
name = "{NAME}"
model = "<u>relu.onnx"
devices = ["onnxruntime"]
shapes = {{ x = [4] }}
max_miss_rate = 0
arrivals = {{ kind = "periodic", rate = 20 }}

[[streams]]
name = "doomed"
model = "<u>relu.onnx"
devices = ["<i>stuck"]
values = {{ x = [1, 2] }}
timeout = 0.4
max_queued = 1
arrivals = {{ kind = "bursts", size = 3, every = 9 }}
"""


@pytest.fixture
def load(tmp_path):
    onnx.save(RELU, tmp_path / "<u>relu.onnx")

    def run(text, *arguments):
        (tmp_path / "test.toml").write_text(text)
        command = [sys.executable, "-m", "nnsched", "load", tmp_path / "test.toml", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_figures_baseline_and_page(load, tmp_path):
    done = load(SCENARIO, "--json", "--baseline", "threads", "--report", tmp_path / "page.html")
    report = json.loads(done.stdout)
    assert (done.returncode, report["version"], report["passed"]) == (0, 1, True)
    assert "nnsched: " in done.stderr
    assert [[stream["sent"] for stream in run["streams"]] for run in report["runs"]] == [[10, 3]] * 2
    steady, doomed = report["runs"][0]["streams"]
    assert (steady["name"], steady["completed"], steady["misses"]) == (NAME, 10, {})
    assert (doomed["misses"], doomed["latency"]["p99"]) == ({"dropped": 1, "queued": 1, "running": 1}, None)
    assert report["runs"][0]["loading"]["fits"] and report["runs"][1]["loading"] is None
    assert 0 < report["runs"][0]["device_use"]["onnxruntime"] < report["runs"][0]["device_use"]["<i>stuck"] <= 1

    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert {"script", "u", "link", "img"}.isdisjoint(tag for tag, _ in tags)
    assert {"src", "href"}.isdisjoint(name for _, attributes in tags for name, _ in attributes)
    assert {NAME, "<i>stuck worker 0"} <= set(texts)


def test_a_miss_limit_sets_the_exit_status(load):
    done = load("max_miss_rate = 0.5" + SCENARIO)
    assert done.returncode == 3
    assert "FAILED: doomed missed 3 of 3, over its limit of 50%" in done.stdout


def test_models_that_do_not_fit_in_the_budget_take_turns(load, tmp_path):
    text = 'duration = 0.1\nwarmup = 1\ndevices = ["onnxruntime"]\nmodel_memory = "1K"\n'
    for number in range(2):
        onnx.save(heavy(number + 1, megabytes=32), tmp_path / f"{number}.onnx")
        text += f"""[[streams]]\nname = "s{number}"\nmodel = "{number}.onnx"\nshapes = {{ x = [1, 256] }}
            arrivals = {{ kind = "periodic", rate = 1 }}\n"""
    (run,) = json.loads(load(text, "--json", "--model-memory", "60M").stdout)["runs"]
    loading, first = run["loading"], run["loading"]["models"][0]
    assert [stream["completed"] for stream in run["streams"]] == [1, 1]
    assert (loading["budget"], loading["fits"], first["streams"], first["loads"]) == (60 << 20, False, ["s0"], 1)
    assert first["seconds"] > 0 and first["waited"] > 0


def test_a_wrong_input_names_its_stream(load):
    done = load(SCENARIO.replace("shapes = { x = [4] }", ""))
    assert (done.returncode, done.stdout) == (1, "")
    assert f"\nInvalidRequestError: stream '{NAME}': input 'x' has shape (N,); give its sizes" in done.stderr


async def test_latency_counts_from_the_intended_arrival():
    stream, run = Stream("s", "", Periodic(1), timeout=5), traffic.Run("run", 0.001)
    # The first was due long before it could be sent.
    await traffic.Player(run, [stream], {"s": lambda *_: asyncio.sleep(0, {})}).play({"s": [-10, 0]}, lambda: None)
    (figures,) = summary.summarise("", Scenario([stream]), [run]).runs[0].streams
    assert (figures.completed, figures.misses) == (1, {"late": 1})
    assert figures.latency["max"] >= 10


WHOLE = """
duration = 0.2
warmup = 1
devices = ["acme:Vendor", "python"]

[[streams]]
name = "vendor"
model = "model.any"
shapes = { x = [2] }
arrivals = { kind = "periodic", rate = 20 }

[[streams]]
name = "function"
model = "mine:check"
feed = { x = "y" }
arrivals = { kind = "after", stream = "vendor" }
"""
CHECK = """
import nnsched

class Check:
    def __init__(self, log):
        with open(log, "a") as file:
            file.write("made ")

    def __call__(self, x):
        assert x.tolist() == [0, 0]
        return {"x": x}

numbers = {"x": ("float32", (None,))}
check = nnsched.Function("mine:Check", args=[__file__ + ".log"], inputs=numbers, outputs=numbers)
"""


def test_a_vendors_file_and_a_function_from_beside_the_scenario_with_their_baseline(load, tmp_path):
    shutil.copy(vendor_driver.__file__, tmp_path / "acme.py")
    vendor_driver.save(tmp_path / "model.any", 0)
    (tmp_path / "mine.py").write_text(CHECK)
    finished = load(WHOLE, "--json", "--baseline", "threads")
    assert finished.returncode == 0, finished.stderr
    runs = json.loads(finished.stdout)["runs"]
    assert [[each["completed"] for each in run["streams"]] for run in runs] == [[4, 4], [4, 4]]
    assert (tmp_path / "mine.py.log").read_text() == "made made "  # once for each run


def test_where_there_can_be_no_baseline(tmp_path):
    stream, path = Stream("s", "", Periodic(1)), vendor_driver.save(tmp_path / "model.any")
    for source, message in (
        (path, "its device has no driver that can read model.any"),
        ({}, "save it as a file"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            engines.load(source, stream, [Device("simulated")], on=None, spins=True)
