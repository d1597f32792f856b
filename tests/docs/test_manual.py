"""The code in the README and the manual runs, on small models with the names that it uses."""

import ast
import asyncio
import contextlib
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest
from fastapi.testclient import TestClient

import nnsched
import nnsched.conformance
import nnsched.dask
import nnsched.driver
import nnsched.ort
import real_models
from servers import server_process
from tests.graphs import RELU, X, parse
from tests.model.tflite.building import quantised
from tests.speech import save_clip

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.stem} {number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))
}
# A block that starts with a file's name is run from that file, beside the others of its page.
FILES = {name: named[1] for name, code in BLOCKS.items() if (named := re.match(r"# (\w+\.py)\n", code))}
MODELS = {
    "model": RELU,
    "detector": parse("(float[1, 3, 320, 320] x) => (float[1, 3, 320, 320] map) { map = Relu(x) }"),
    "reader": parse("(float[1, 3, 320, 320] map) => (float text) { text = ReduceMax<keepdims = 0>(map) }"),
    "recurrent": parse("(float[2] state) => (float[2] next) { next = Cos(state) }"),
}


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with (
        contextlib.chdir(tmp_path_factory.mktemp("manual")),
        server_process() as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("NNSCHED_SOCKET", str(server.path))
        for name, proto in MODELS.items():
            onnx.save(proto, f"{name}.onnx")
        Path("minilm.onnx").symlink_to(real_models.minilm())
        patch.setenv("HF_HUB_CACHE", huggingface_hub.constants.HF_HUB_CACHE)
        patch.setenv("HF_HUB_OFFLINE", "1")
        Path("model.tflite").write_bytes(bytes(quantised()))
        yield


@pytest.fixture(scope="module")
async def context(folder):
    """What a fragment takes for granted."""
    async with nnsched.Runtime() as runtime:
        models = {name: await runtime.compile(f"{name}.onnx", devices=["onnxruntime"]) for name in MODELS}
        yield {
            "nnsched": nnsched,
            "np": np,
            "runtime": runtime,
            "frame": runtime.empty((1, 3, 320, 320), "f"),
            **models,
        }


def run(*arguments):
    finished = subprocess.run([sys.executable, "-Werror", *arguments], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout


@pytest.mark.parametrize("name", [name for name in BLOCKS if name not in FILES])
async def test_a_block_of_code(context, name):
    if "import torch" in BLOCKS[name]:
        pytest.importorskip("torch")
    if "asyncio.run(" in BLOCKS[name]:
        assert await asyncio.to_thread(run, "-c", BLOCKS[name])
        return
    context["frame"][...] = 0
    code, scope = compile(BLOCKS[name], name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), dict(context)
    if running := eval(code, scope):
        await running


def save_files(page, folder):
    for name in (name for name in FILES if name.split()[0] == page):
        (folder / FILES[name]).write_text(BLOCKS[name])


def pasted(page, folder):
    """Gives the output of plain `pytest`, in a folder with only the page's files."""
    save_files(page, folder)
    finished = subprocess.run([sys.executable, "-m", "pytest"], cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout
    return finished.stdout


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("first.py", r"\(1, 4, 384\)\n"),
        ("deadline.py", r"query: .* s; batch: .* s\na request to search missed its deadline .* behind indexer .*\n"),
        ("chain.py", r"\(1, 384\)\n"),
        ("totals.py", r"\[1\.\]\n\[3\.\]\n\[6\.\]\n"),
        ("two_devices.py", r"(?s)step +device.*\n\{(?=.*'npu': [1-9])(?=.*'onnxruntime': [1-9]).*\}\n"),
    ],
)
def test_the_tutorial_prints_what_it_says(program, expected):
    save_files("tutorial", Path())
    assert re.fullmatch(expected, run(program))


def test_the_page_on_timeouts_can_be_pasted_and_run(tmp_path):
    assert "2 passed" in pasted("testing-timeouts", tmp_path)


def test_the_vendors_format_from_start_to_end(tmp_path):
    assert "13 passed, 2 skipped" in pasted("drivers", tmp_path)
    with contextlib.chdir(tmp_path):
        assert run("acme.py") == "[[31. 42.]]\n"
        # With -P the folder is not on the path, as for the installed command.
        command = re.search(r"`(nnsched run .*?)`", (ROOT / "docs/drivers.md").read_text())[1]
        assert "on acme" in run("-P", "-m", *command.split())


@pytest.mark.parametrize(("page", "stream"), [("load-testing", "camera")])
def test_the_scenario(page, stream):
    Path("scenario.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", (ROOT / f"docs/{page}.md").read_text())[1])
    command = [sys.executable, "-m", "nnsched", "load", "scenario.toml", "--duration=0.3"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode in (0, 3) and stream in finished.stdout  # 3 is for a machine that was too busy


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """From the pages that are not part of the site. scripts/docs checks the rest."""
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_camera_example_accounts_for_every_frame():
    lines = run(ROOT / "docs/examples/camera.py", "detector.onnx").splitlines()
    assert sum(int(line.split()[0]) for line in lines) == 60 and any(line.endswith("detected") for line in lines)


def test_the_producer_example():
    printed = run(ROOT / "docs/examples/producer.py", "detector.onnx")
    assert printed.splitlines() == [f"frame {number}: map has the mean {number}" for number in range(3)]


def test_the_transcribing_example_writes_down_what_piper_says():
    save_clip("clip.wav")
    whisper = real_models.whisper_encoder(), real_models.whisper_decoder(), real_models.whisper_tokenizer()
    printed = run(ROOT / "docs/examples/transcribe.py", "clip.wav", real_models.silero_vad(), *whisper)
    assert re.fullmatch(r"from (1\.[89]|2\.[01]) s: The camera is working today\.\n", printed)


def test_the_server_example(monkeypatch):
    monkeypatch.setenv("MODEL", "model.onnx")
    with TestClient(runpy.run_path(ROOT / "docs/examples/server.py")["app"]) as client:
        assert client.post("/run?timeout=60", json={"x": [1, -2]}).json() == {"y": [1, 0]}
        assert client.post("/run?timeout=0", json={"x": [1]}).status_code == 504
        assert client.post("/run", json={"z": [1]}).status_code == 422


@pytest.mark.parametrize(
    "module",
    [nnsched, nnsched.driver, nnsched.conformance, nnsched.ort, nnsched.dask],
    ids=lambda module: module.__name__,
)
def test_every_public_name_has_a_docstring(module):
    bare = []
    for name in module.__all__:
        thing = getattr(module, name)
        members = {key: value for key, value in getattr(thing, "__dict__", {}).items() if not key.startswith("_")}
        calls = {key: each for key, each in members.items() if inspect.isroutine(each) or isinstance(each, property)}
        bare += [f"{name}.{key}" for key, each in ({"": thing} | calls).items() if not each.__doc__]
    assert not bare


def test_nothing_is_public_by_accident():
    modules = {"conformance", "dask", "driver", "ort"}
    # Where pytest rewrites the package's asserts, it adds names such as "@pytest_ar".
    public = {name for name in vars(nnsched) if name.isidentifier() and not name.startswith("_")}
    assert public == {*nnsched.__all__, *modules}


async def test_a_pending_output_shows_nothing_of_its_insides(runtime):
    execution = (await runtime.compile(RELU)).submit(X)
    assert [name for name in dir(execution["y"]) if not name.startswith("_")] == []
    await execution
