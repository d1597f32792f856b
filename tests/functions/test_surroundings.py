"""What a function prints, and the threads that its libraries take."""

import ctypes
import os
import pty
import select
import signal
import subprocess
import sys
import termios

import numpy as np
import pytest

import processes
from nnsched._os.machine import usable_cores
from tests.graphs import RELU

PRINTER = """
import os, sys, nnsched
def talk(x):
    print("." * int(x))
    return {"y": x}
with nnsched.BlockingRuntime(["python"]) as runtime:
    model = runtime.compile(nnsched.Function(talk, inputs={"x": (int, ())}, outputs={"y": (int, ())}))
    print(*runtime.devices["python"].pids, file=sys.stderr, flush=True)
    model.run({"x": int(sys.argv[1])})
"""


@pytest.mark.parametrize("device", ["python", "npu"])
async def test_what_it_prints_has_arrived_before_its_result(compile, capfd, device):
    class Talker:
        def __init__(self):
            print("made")

        def __call__(self, x):
            print("no newline", end="")
            sys.stdout.flush()
            ctypes.CDLL(None).printf(b", from C")
            print("complaint", end="", file=sys.stderr)
            return {"y": x}

    model = await compile(Talker, devices=[device])
    await model.run({"x": 0})
    assert capfd.readouterr() == ("made\nno newline, from C", "complaint")


async def test_functions_that_share_a_process_keep_their_own_streams_and_folders(compile, tmp_path, monkeypatch):
    def where(x):
        os.write(1, os.path.basename(os.getcwdb()))
        return {"y": os.getpid()}

    models, own = [], os.dup(1)
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        with open("printed", "w") as file:
            os.dup2(file.fileno(), 1)
        try:
            models.append(await compile(where, devices=["npu"]))
        finally:
            os.dup2(own, 1)
    os.close(own)
    assert len({int((await each.run({"x": 0}))["y"]) for each in models * 2}) == 1
    assert [(tmp_path / name / "printed").read_text() for name in "ab"] == ["aa", "bb"]


def test_a_pause_in_a_blocked_print_loses_nothing():
    command, environment = [sys.executable, "-c", PRINTER, "4000000"], os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as program:
        worker = int(program.stderr.readline())
        select.select([program.stdout], [], [])  # so it is inside a write that cannot end
        os.kill(worker, signal.SIGSTOP)
        while processes.state(worker) != "T":
            pass
        os.kill(worker, signal.SIGCONT)
        assert len(program.stdout.read()) == 4_000_001


def test_it_prints_to_a_terminal_that_stops_background_writers():
    near, far = pty.openpty()
    modes = termios.tcgetattr(far)
    modes[3] |= termios.TOSTOP
    termios.tcsetattr(far, termios.TCSANOW, modes)
    script = f"import os; os.login_tty({far})\n{PRINTER}"
    assert subprocess.run([sys.executable, "-c", script, "3"], pass_fds=[far]).returncode == 0
    printed = b""
    while not printed.endswith(b"...\r\n"):
        printed += os.read(near, 1000)
    os.close(near), os.close(far)


@pytest.mark.parametrize("threads", [1, 2, 10_000])
async def test_its_libraries_keep_to_its_threads(compile_locally, threads):
    def used(graph, x):
        import onnxruntime
        import threadpoolctl

        before = len(os.listdir("/proc/self/task"))
        session = onnxruntime.InferenceSession(graph)
        counts = [len(os.listdir("/proc/self/task")) - before + 1, session.run(None, {"x": np.float32([1])})[0].size]
        return {"y": [counts[0], *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())]}

    model = await compile_locally(used, outputs={"y": (int, (None,))}, args=[RELU.SerializeToString()], threads=threads)
    counts = (await model.run({"x": 0}))["y"].tolist()
    assert len(counts) >= 2 and set(counts) == {min(threads, usable_cores())}
