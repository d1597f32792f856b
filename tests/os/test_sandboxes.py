"""No call or file that nnsched can do without is fatal."""

import os
import subprocess
import sys

from tests.graphs import RELU

# For the program and all its children.
SANDBOX = """
import errno, os, resource, sys, time

def refuse(*arguments):
    raise OSError(errno.ENOSYS, "refused")

def hide(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and (path := str(arguments[0])).startswith(("/proc/", "/sys/")):
        if not path.startswith("/proc/self/fd/"):
            raise PermissionError(errno.EACCES, "hidden", path)

os.sched_getscheduler = os.sched_getaffinity = os.getpriority = refuse
resource.setrlimit = time.clock_gettime = refuse
sys.addaudithook(hide)
"""
PROGRAM = f"""
import nnsched
for is_warm in False, True:
    with nnsched.BlockingRuntime(["onnxruntime"], cache_dir="cache") as runtime:
        model = runtime.compile({RELU.SerializeToString()!r})
        assert model.run({{"x": [-1, 2]}})["y"].tolist() == [0, 2] and model.plan.steps[0].from_cache == is_warm
        assert runtime.stats()["requests"]["completed"] == 1
"""


def test_a_model_runs_and_is_cached_with_most_of_proc_hidden_and_calls_refused(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SANDBOX)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True)
    assert (done.stderr.decode(), done.returncode) == ("", 0)
