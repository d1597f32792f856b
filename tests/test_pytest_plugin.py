"""The plug-in in other people's projects. The page on timeouts covers pytest-asyncio as it comes."""

import subprocess
import sys

PROJECT = """
import sys
import pytest

@pytest.fixture
def nnsched_devices():
    return ["python"]

@pytest.fixture
def anyio_backend():
    return "trio"

def test_nothing_is_imported_until_it_is_used():
    assert not {"nnsched", "pytest_asyncio"} & set(sys.modules)

def test_blocking(nnsched_runtime):
    assert (type(nnsched_runtime).__name__, list(nnsched_runtime.devices)) == ("BlockingRuntime", ["python"])

@pytest.mark.anyio
async def test_on_another_loop(nnsched_runtime):
    import nnsched
    model = await nnsched_runtime.compile(nnsched.Function(lambda: {"y": 1}, inputs={}, outputs={"y": (int, ())}))
    assert (await model.run({}))["y"] == 1
"""


def test_without_pytest_asyncio(tmp_path):
    (tmp_path / "test_it.py").write_text(PROJECT)
    command = [sys.executable, "-m", "pytest", "-Werror", "-p", "no:asyncio", "-p", "no:randomly"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0 and "3 passed" in finished.stdout, finished.stdout
