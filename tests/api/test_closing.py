"""However a program ends, it leaves no process, file or warning, and it connects nowhere."""

import asyncio
import os
import select
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest

import nnsched
import processes
from nnsched._os import process as linux
from tests.dispatch.test_control_flow import ENDLESS
from tests.graphs import RELU, RELU_OF_X, X
from tests.model.tflite.building import chain

pytestmark = pytest.mark.both_kinds

# It has no `__main__` guard, a running job, a paused one, and an execution that nobody awaits.
BODY = f"""
    model = await runtime.compile({ENDLESS.SerializeToString()!r})
    urgent = await runtime.compile({ENDLESS.SerializeToString()!r})
    result = await model.run({{"x": [1], "n": 1}})
    model.submit({{"x": [1], "n": 1}}, wait_for=[nnsched.Fence()])
    model.submit({{"x": [1], "n": 2**62}}, priority=nnsched.Priority.LOW)
    urgent.submit({{"x": [1], "n": 2**62}}, priority=nnsched.Priority.HIGH)
    print(runtime.stats()["devices"]["onnxruntime"]["preemptions"], flush=True)
    await asyncio.sleep(0)
"""
START = "import asyncio, atexit, sys, nnsched\nresult = None\natexit.register(lambda: print(result['y']))\n"
ASYNC = f"""{START}
async def work(runtime):
    global result{BODY}
    asyncio.get_running_loop().add_reader(0, (told := asyncio.Event()).set)
    await told.wait()
    if (order := sys.stdin.read()) == "cancel":
        asyncio.current_task().cancel()
        await asyncio.sleep(60)
    assert order != "raise"
async def main():
    async with nnsched.Runtime(["onnxruntime"], cache_dir=None) as runtime:
        await work(runtime)
asyncio.run(main())
"""
BLOCKING = f"""{START}
with nnsched.BlockingRuntime(["onnxruntime"], cache_dir=None) as runtime:{BODY.replace("await ", "").replace("asyncio.sleep(0)", "")}
    model.run({{"x": [1], "n": 2**62}})
"""  # noqa: E501
UNCLOSED = f"""{START}
runtime = nnsched.BlockingRuntime(["onnxruntime"], cache_dir=None).start()
if True:{BODY.replace("await ", "").replace("asyncio.sleep(0)", "sys.stdin.read()")}
"""
FORKING = UNCLOSED + "import os\nif not os.fork():\n    atexit._clear()\nelse:\n    os.wait()\n"


def in_shared_memory():
    """Other tests run meanwhile. Their own files there have this prefix, and a semaphore has a name for an instant."""
    return {name for name in os.listdir("/dev/shm") if not name.startswith(("nnsched-test-", "sem."))}


@pytest.mark.local_only("its program has a runtime of its own")
@pytest.mark.parametrize(
    ("program", "end", "last_words"),
    [
        (ASYNC, "return", None),
        (ASYNC, "raise", "AssertionError"),
        (ASYNC, "cancel", "asyncio.exceptions.CancelledError"),
        (ASYNC, signal.SIGINT, "KeyboardInterrupt"),
        (ASYNC, signal.SIGTERM, None),
        (ASYNC, signal.SIGKILL, None),
        (BLOCKING, signal.SIGINT, "KeyboardInterrupt"),
        (UNCLOSED, "return", None),
        (FORKING, "return", None),
    ],
    ids=["exit", "exception", "cancel", "Ctrl-C", "SIGTERM", "SIGKILL", "blocking Ctrl-C", "never closed", "forking"],
)
def test_nothing_is_left_behind(tmp_path, program, end, last_words):
    places = dict.fromkeys(("TMPDIR", "HOME", "XDG_CACHE_HOME"), str(tmp_path))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, shared = [sys.executable, "-Werror", "-Wignore:This process", "-c", program], in_shared_memory()
    with subprocess.Popen(
        command,
        **pipes,
        cwd=tmp_path,
        env=os.environ | places,
        text=True,
        process_group=0,
        preexec_fn=processes.heed_ctrl_c,
    ) as caller:
        assert caller.stdout.readline() == "1\n"
        pidfds = [linux.open_pidfd(pid) for pid in processes.descendants(caller.pid)]
        if isinstance(end, signal.Signals):
            os.killpg(caller.pid, end)  # as a terminal does
            caller.wait()
        try:
            printed, complaints = caller.communicate(end if isinstance(end, str) else None, timeout=20)
        finally:
            caller.kill()
    assert len(pidfds) >= 4
    for pidfd in pidfds:
        assert select.select([pidfd], [], [], 60)[0]
        os.close(pidfd)
    assert printed == ("" if end in (signal.SIGTERM, signal.SIGKILL) else "[1.]\n")
    assert (complaints.splitlines() or [None])[-1] == last_words
    assert not any(word in complaints for word in ("Warning", "Group", "ignored", "never retrieved"))
    until = time.monotonic() + 60
    while in_shared_memory() - shared and time.monotonic() < until:  # another test's files go when it ends
        time.sleep(0.1)
    assert (list(tmp_path.iterdir()), in_shared_memory() - shared) == ([], set())


async def test_a_second_runtime_in_a_thread_that_ends_first(runtime):
    model = await runtime.compile(RELU)

    async def use_another():
        async with nnsched.Runtime(["simulated"]) as other:
            return await (await other.compile(RELU)).run({"x": (await first)["y"]})

    first = asyncio.sleep(0, await model.run(X))
    result = await asyncio.to_thread(asyncio.run, use_another())
    assert (await model.run({"x": result["y"]}))["y"].tolist() == RELU_OF_X


def test_a_forked_child_is_refused_at_once_and_harms_nothing():
    with nnsched.BlockingRuntime(["simulated"]) as runtime:
        model = runtime.compile(RELU)
        result, waiting = model.run(X), model.submit(X, wait_for=[nnsched.Fence()])
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            refused = 0
            try:
                inner = model._model
                for call in (
                    lambda: model.run(X),
                    lambda: inner.submit(X),
                    lambda: runtime.empty(1, "f"),
                    waiting.result,
                ):
                    with pytest.raises(nnsched.Error, match="process"):
                        call()
                    refused += 1
                runtime.close()
            finally:
                os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 4
        assert result["y"].tolist() == model.run(X)["y"].tolist() == RELU_OF_X


# The filter is inherited by every child. It kills any process that asks for a socket that is not a Unix one.
NO_NETWORK = f"""
import ctypes, os, platform, socket, struct, sys
SOCKET = {{"x86_64": 41, "aarch64": 198}}[platform.machine()]
LOAD, IF_EQUAL, RETURN, KILL, ALLOW = 0x20, 0x15, 0x06, 0x80000000, 0x7FFF0000
code = [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 4, SOCKET), (LOAD, 0, 0, 16), (IF_EQUAL, 1, 0, socket.AF_INET)]
code += [(IF_EQUAL, 0, 1, socket.AF_INET6), (RETURN, 0, 0, KILL), (RETURN, 0, 0, ALLOW)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
prctl, number = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert not prctl(38, number(1), number(0), number(0), number(0))
assert not prctl(22, number(2), struct.pack("HP", len(code), ctypes.addressof(program)))

import nnsched
with nnsched.BlockingRuntime() as runtime:
    models = {{"onnx": {RELU.SerializeToString()!r}, "tflite": {bytes(chain("RELU", shape=(1,)))!r}}}
    for name, device in runtime.devices.items():
        for kind in models.keys() & device.formats:
            runtime.compile(models[kind], devices=[name]).run({{"x": [1]}})
    lost = sum(each["workers_lost"] for each in runtime.stats()["devices"].values())
    print(sorted(runtime.devices), lost, flush=True)
socket.socket()
"""


@pytest.mark.local_only("its program has a runtime of its own")
def test_a_default_run_opens_no_network_socket():
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and name != "CI"}
    finished = subprocess.run([sys.executable, "-c", NO_NETWORK], env=environment, capture_output=True, text=True)
    assert "'litert', 'onnxruntime', 'openvino', 'python', 'reference'" in finished.stdout, finished.stderr
    assert finished.stdout.endswith("] 0\n")
    assert finished.returncode == -signal.SIGSYS, "the filter would not have noticed"


async def test_children_do_not_inherit_the_slow_protobuf_that_a_library_has_asked_for(monkeypatch):
    monkeypatch.setenv("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "python")
    async with nnsched.Runtime(["onnxruntime"]) as runtime:
        model = await runtime.compile(RELU)
        (pid,) = runtime.devices["onnxruntime"].pids
        assert model and b"PROTOCOL_BUFFERS" not in Path(f"/proc/{pid}/environ").read_bytes()


async def test_children_outlive_the_sigterm_of_a_whole_service(held):
    runtime, gate, model = held
    execution, pids = model.submit(X), runtime.devices["held"].pids
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
    gate.open()
    assert (await execution)["y"].tolist() == RELU_OF_X
    assert runtime.devices["held"].pids == pids
