"""The guide's programs and its scenario run as they are written, but for fewer turns."""

import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import real_models
from servers import server_process
from tests.graphs import parse

GUIDE = (Path(__file__).parents[2] / "docs/home-server.md").read_text()


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("(float[1, 3, 320, 320] x) => (float[1, 3, 320, 320] y) { y = Relu(x) }"), "detector.onnx")
    Path("silero_vad.onnx").symlink_to(real_models.silero_vad())


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_the_camera_and_the_assistant_get_results(monkeypatch):
    programs = re.findall(r"(?s)```python\n(.*?)```", GUIDE)
    assert len(programs) == 2
    with server_process() as server:
        monkeypatch.setenv("NNSCHED_SOCKET", str(server.path))
        for program in programs:
            short = re.sub(r"range\(\d+\)", "range(3)", program)
            patient = re.sub(r"timeout=[\d.]+", "timeout=60", short)
            done = python("-c", patient + '    print(runtime.stats()["requests"]["completed"])')
            assert (done.stdout, done.stderr) == ("3\n", "")


def test_the_scenario():
    Path("home.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", GUIDE)[1])
    done = python("-m", "nnsched", "load", "home.toml", "--duration=0.3")
    assert done.returncode in (0, 3) and "the models fit" in done.stdout  # 3 is for a machine that was too busy
