"""The report's page names streams: those on one file, those that share a compiled model, and functions."""

import collections
import html
import json
import re
import subprocess
import sys

import onnx

from nnsched._loadtest import jobs, page, summary
from nnsched._loadtest.loading import Loading
from nnsched._loadtest.scenario import Periodic, Scenario, Stream
from nnsched._loadtest.traffic import Run
from nnsched._timing import StepTiming, Timing
from tests.graphs import RELU

ODD = "</title><script>&amp;\u202e"
FUNCTION = """
import nnsched
numbers = {"x": ("float32", (None,))}
same = nnsched.Function(lambda x: {"x": x}, inputs=numbers, outputs=numbers)
"""


def test_every_job_is_named_for_its_stream(tmp_path):
    onnx.save(RELU, tmp_path / "m.onnx")
    (tmp_path / "mine.py").write_text(FUNCTION)
    streams = {
        "queries": 'model = "m.onnx"\npriority = "high"',
        "paused": 'model = "m.onnx"',  # which shares its compiled model
        "ingest": 'model = "m.onnx"\npreference = "throughput"',
        ODD: 'model = "mine:same"',
    }
    text = 'duration = 0.4\nwarmup = 1\ndevices = ["onnxruntime", "python"]\n'
    for count, (name, settings) in enumerate(streams.items(), start=1):
        text += f"[[streams]]\nname = {json.dumps(name)}\n{settings}\nshapes = {{ x = [4] }}\n"
        text += f'arrivals = {{ kind = "bursts", size = {count}, every = 9, offset = {count / 20} }}\n'
    (tmp_path / "test.toml").write_text(text)
    command = [sys.executable, "-m", "nnsched", "load", "test.toml", "--baseline=threads", "--report=page.html"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    whole = (tmp_path / "page.html").read_text()
    key, *timelines = whole.partition("<h2>Timeline")[2].split("<h3>")
    names = ["queries", "paused", "ingest", "</title><script>&amp;\\u202e"]
    assert list(map(html.unescape, re.findall("</i>(.*?)</span>", key))) == [*names, "a job that is paused"]
    assert len(timelines) == 2 and "<script>" not in whole and "\u202e" not in whole
    for timeline in timelines:
        bars = re.findall(r'<title>([^<]*): [\d.]+ ms</title><rect class="c(\d)"', timeline)
        drawn = collections.Counter((html.unescape(name), int(colour)) for name, colour in bars)
        assert set(drawn) == {(name, colour) for colour, name in enumerate(names)}
        # A job that was paused has several bars.
        assert all(drawn[name, colour] > colour for colour, name in enumerate(names))


def test_jobs_of_one_model_that_overlap_go_to_their_own_streams(tmp_path):
    def bar(worker, start, end, name="m"):
        arguments = {"model": "m", "step": 0}
        return {"ph": "X", "name": name, "pid": 1, "tid": worker, "ts": start, "dur": end - start, "args": arguments}

    events = [{"ph": "M", "tid": number, "args": {"name": name}} for number, name in {1: "cpu", 2: "a", 3: "b"}.items()]
    events += bar(2, 0, 100), bar(3, 110, 200), bar(2, 100, 210, "paused"), bar(2, 210, 300)
    events += bar(2, 300, 400), bar(3, 310, 390)
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    steps = jobs.StreamSteps()
    for stream, start, end in ("low", 5, 295), ("high", 115, 195), ("low", 305, 395), ("high", 305, 395):
        steps.add(stream, "m", Timing(0, 0, (StepTiming("cpu", start / 1e6, end / 1e6),)))

    spans = steps.spans_in(tmp_path / "trace.json", {"m": ["high", "low", "failing"]})
    assert [(span.worker, span.streams, span.is_pause) for span in spans] == [
        ("a", ("low",), False),
        ("a", ("low",), True),
        ("b", ("high",), False),
        ("a", ("low",), False),
        ("a", ("high", "low"), False),  # a batch
        ("b", ("high", "low", "failing"), False),  # no request has told of it
    ]


def test_only_bad_news_is_marked_as_failed_whatever_a_stream_is_called():
    scenario = Scenario([Stream("passed", "", Periodic(1))])
    run = Run("run", 1, outcomes={"passed": []}, errors={"passed": "it broke"}, loading=Loading(2, 1, True, []))
    text = page.render(summary.summarise("", scenario, [run]), scenario, [run])
    assert '<p class="failed">passed (run): it broke' in text and '<p class="passed">the models fit' in text
