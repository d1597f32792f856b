"""The server and its programs as processes, which start, are stopped and die."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys

import pytest

import nnsched
from nnsched import ClosedError, DeadlineMissedError, Fence
from processes import descendants, descriptors, heed_ctrl_c
from servers import server_process
from tests.graphs import NEG, RELU, RELU_OF_X, X

PROGRAM = f"""
import os, sys, numpy, nnsched
runtime = nnsched.BlockingRuntime.connect(sys.argv[1]).start()
model = runtime.compile({NEG.SerializeToString()!r}, name="odd [red]name")
kept = model.run({{"x": numpy.ones(1 << 20, "f")}})
model.submit({{"x": runtime.empty(9, "f")}}, wait_for=[nnsched.Fence()])
if not os.fork():
    sys.stdin.read()
    os._exit(0)
print(flush=True)
sys.stdin.read()
"""


def cli(*arguments):
    return subprocess.run([sys.executable, "-m", "nnsched", *arguments], capture_output=True, text=True)


@pytest.fixture
def server():
    with server_process() as server:
        yield server


async def test_a_program_that_is_killed_leaves_nothing_though_a_child_of_it_lives(server):
    async with nnsched.Runtime.connect(server.path) as runtime:
        await (model := await runtime.compile(RELU)).run(X)
        before, pipe = (descriptors(server.pid), runtime.devices["onnxruntime"].pids), subprocess.PIPE
        with subprocess.Popen(
            [sys.executable, "-Wignore", "-c", PROGRAM, server.path], stdin=pipe, stdout=pipe
        ) as program:
            program.stdout.readline()
            _, listed = json.loads(cli("status", "--socket", server.path, "--json").stdout)["programs"]
            assert (listed["pid"], listed["active"], listed["completed"]) == (program.pid, 1, 1)
            assert re.search(r"odd \[red\]name +\d+% +[\d.]+ +1 +1 +0", cli("status", "--socket", server.path).stdout)
            program.send_signal(signal.SIGSTOP)
            assert (await model.run(X))["y"].tolist() == RELU_OF_X
            program.kill()
            while descriptors(server.pid) > before[0] or runtime.devices["onnxruntime"].pids != before[1]:
                await asyncio.sleep(0.01)


async def test_if_the_server_dies_requests_end_and_results_stay_and_its_socket_is_replaced(server):
    async with nnsched.Runtime.connect(server.path) as runtime:
        result = await (model := await runtime.compile(RELU)).run(X)
        waiting = model.submit(X, wait_for=[Fence()])
        compiling = asyncio.ensure_future(runtime.compile(NEG))
        server.kill()
        for each in waiting, compiling, model.run(X):
            with pytest.raises(ClosedError, match="the server at .* has gone|no server listens") as lost:
                await each
            assert lost.value.transient
        assert result["y"].tolist() == RELU_OF_X and "requests" in runtime.stats()
    server.wait()
    with pytest.raises(ClosedError, match="no server listens at .*`nnsched serve`"):
        await nnsched.Runtime.connect(server.path).start()
    with server_process(path=server.path):
        refused = cli("serve", "--socket", server.path)
        assert refused.returncode == 1 and refused.stderr.endswith("a server is listening there already\n")
        assert cli("status", "--socket", server.path).stdout.endswith("No program is connected.\n")


async def test_a_deadline_holds_while_the_server_is_stopped(server):
    async with nnsched.Runtime.connect(server.path) as runtime:
        model = await runtime.compile(RELU)
        server.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.pid, os.WSTOPPED | os.WNOWAIT)
        with pytest.raises(DeadlineMissedError, match="the server has said nothing"):
            await model.run(X, timeout=0.01)
        server.send_signal(signal.SIGCONT)
        assert (await model.run(X))["y"].tolist() == RELU_OF_X


async def test_sigterm_finishes_the_work_under_way(server):
    async with nnsched.Runtime.connect(server.path) as runtime:
        model, fence = await runtime.compile(RELU), Fence()
        waiting, children = model.submit(X, wait_for=[fence]), descendants(server.pid)
        runtime.stats()  # so the server has it
        server.terminate()
        while server.path.exists():
            await asyncio.sleep(0.01)
        with pytest.raises(ClosedError, match="shutting down") as refused:
            await model.run(X)
        assert refused.value.transient
        fence.signal()
        assert (await waiting)["y"].tolist() == RELU_OF_X
        assert await asyncio.to_thread(server.wait) == 0
    assert not any(os.path.exists(f"/proc/{pid}/fd/0") for pid in children)


def test_watch_gives_a_line_a_second_until_it_is_interrupted(server):
    command = [sys.executable, "-m", "nnsched", "status", "--watch", "--json"]
    environment = os.environ | {"NNSCHED_SOCKET": server.path}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, preexec_fn=heed_ctrl_c) as watching:
        assert [json.loads(watching.stdout.readline())["pid"] for _ in range(2)] == [server.pid] * 2
        watching.send_signal(signal.SIGINT)
        assert watching.wait() == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--socket", __file__], "not a socket"),
        (["--socket", "x" * 120], "too long"),
        (["--program-memory", "lots"], "such as 512M"),
        (["--model-memory", "0G"], "such as 512M"),
        (["--unload-after", "soon"], "or never"),
        (["--group", "no such group"], "no such group"),
        (["--device", "{driver: 1}"], "expected JSON"),
        (["--device", '{"driver": "onnxruntime", "custom_ops": ["absent.so"]}'], "cannot load the custom_ops"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NNSCHED_SOCKET", "socket")
    (line,) = cli("serve", *arguments).stderr.splitlines()
    assert message in line and not list(tmp_path.iterdir())
