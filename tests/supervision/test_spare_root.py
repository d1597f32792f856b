"""The process that `import nnsched` starts for the first runtime."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="with one core there is no spare")

START = """
import os, threading, nnsched, processes
(spare,) = processes.children()
"""
RUNTIME = """
with nnsched.BlockingRuntime(["reference"]):
    (root,) = processes.children()
"""


def run(program):
    scripts = Path(__file__).parents[2] / "scripts"
    command = [sys.executable, "-W", "error", "-c", program + "\nassert not processes.children()"]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=scripts)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_the_first_runtime_takes_it():
    run(f"{START}{RUNTIME}assert root == spare")


@pytest.mark.parametrize(
    "change",
    ["os.environ['CUDA_VISIBLE_DEVICES'] = 'none'", "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"],
)
def test_it_is_replaced_if_it_would_now_inherit_something_else(change):
    run(f"{START}{change}{RUNTIME}assert root != spare")


@pytest.mark.parametrize("sign", ["nnsched.Runtime.connect('nowhere')", "os.waitpid(os.fork() or os._exit(0), 0)"])
def test_it_goes_with_its_thread_when_the_program_will_not_use_it(sign):
    run(f"{START}{sign}\nassert threading.active_count() == 1")


def test_it_goes_by_itself():
    run(f"""{START}
from nnsched._supervision import root
root.dismiss_spare()
root._SECONDS_A_SPARE_WAITS = 0.1
root.start_spare()
for thread in threading.enumerate()[1:]:
    thread.join()
""")
