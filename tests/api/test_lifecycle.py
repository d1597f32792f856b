import asyncio
import copy
import gc
import os
import subprocess
import sys
import threading
import time

import anyio
import pytest

import nnsched
from nnsched import ClosedError, DeadlineMissedError, Device, Fence, InvalidRequestError, UnsupportedError
from processes import children
from tests.graphs import RELU, RELU_OF_X, X, layout, parse


def python(program, **options):
    return subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True, **options)


async def test_cells_of_a_notebook_and_what_is_left_afterwards():
    gc.collect()
    processes, descriptors = children(), set(os.listdir("/proc/self/fd"))
    runtime = nnsched.Runtime(["onnxruntime"])
    with pytest.raises(ClosedError, match="has not been started"):
        await runtime.compile(RELU)
    await asyncio.create_task(runtime.start())
    model = await asyncio.create_task(runtime.compile(RELU))
    result = await asyncio.create_task(model.run(X))
    await asyncio.create_task(runtime.aclose())
    await runtime.aclose()
    assert children() <= processes
    assert runtime.devices["onnxruntime"].status == "offline"
    assert result["y"].tolist() == RELU_OF_X
    del result
    # The threads of other tests' runtimes open a file now and then, for a moment.
    assert any(set(os.listdir("/proc/self/fd")) <= descriptors or time.sleep(0.01) for _ in range(100))
    for call in lambda: model.submit(X), lambda: runtime.empty(1, "uint8"):
        with pytest.raises(ClosedError):
            call()


async def test_a_cancelled_start_leaves_no_process():
    processes = children()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.05), nnsched.Runtime():
            await asyncio.Event().wait()
    assert children() <= processes


async def test_the_default_devices_and_the_warning_for_reference():
    async with nnsched.Runtime() as runtime:
        assert {"onnxruntime", "openvino", "reference"} <= runtime.devices.keys()
        assert "simulated" not in runtime.devices
        assert layout(await runtime.compile(RELU)) == [("onnxruntime", ["Relu"])]
        # Of free size, or it would be measured, and either engine might win.
        narrow = parse("(float[N] x) => (bfloat16[N] y) { a = Relu(x)  y = Cast<to = 16>(a) }")
        with pytest.warns(RuntimeWarning, match="runs Cast .* on the slow reference device"):
            model = await runtime.compile(narrow)
        assert layout(model) == [("onnxruntime", ["Relu"]), ("reference", ["Cast"])]
        assert "not supported by onnxruntime" in str(model.plan)
        assert (await model.run(X))["y"].tolist() == RELU_OF_X


@pytest.mark.parametrize(
    ("devices", "error", "message"),
    [
        (["onnxrutime"], UnsupportedError, "no driver is named 'onnxrutime'; installed: .*onnxruntime"),
        (["engineless"], UnsupportedError, "No module named 'no_such_engine'.*install the extra 'engineless'"),
        ([Device("onnxruntime", provider="CUDA")], UnsupportedError, "no provider 'CUDA'"),
        ([Device("simulated", dealy=1)], InvalidRequestError, "'dealy'; the options of driver 'simulated': .*delay"),
        ([Device("simulated", fail="often")], InvalidRequestError, "option fail is 'often'"),
        ([Device("simulated", delay=print)], InvalidRequestError, "option delay of device 'simulated'"),
        (["simulated", "simulated"], InvalidRequestError, "each with its own name"),
        ([], InvalidRequestError, "at least one"),
    ],
)
async def test_bad_devices(devices, error, message):
    processes = children()
    with pytest.raises(error, match=message):
        await nnsched.Runtime(devices).start()
    assert children() <= processes


async def test_the_async_classes_refuse_other_threads(runtime):
    model = await runtime.compile(RELU)
    for call in lambda: model.submit(X), model.submit(X).cancel, lambda: asyncio.run(runtime.compile(RELU)):
        with pytest.raises(nnsched.Error, match="BlockingRuntime"):
            await asyncio.to_thread(call)


def test_blocking_runtime_from_many_threads():
    results = {}
    with nnsched.BlockingRuntime(["onnxruntime"]) as runtime:
        model = runtime.compile(RELU)

        def capture(number):
            frame, filled = runtime.empty(4, "float32"), Fence()
            first = model.submit({"x": frame}, wait_for=[filled])
            second = model.submit({"x": first["y"]})
            frame[:] = number
            filled.signal()
            results[number] = model.run({"x": second.result()["y"]})["y"].tolist()

        threads = [threading.Thread(target=capture, args=(number,)) for number in range(16)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        with pytest.raises(DeadlineMissedError):
            model.run(X, wait_for=[Fence()], timeout=0.01)
        cancelled, left_over = (model.submit(X, wait_for=[Fence()]) for _ in range(2))
        cancelled.cancel()
        with pytest.raises(nnsched.ExecutionCancelledError):
            cancelled.result()
    assert results == {number: [number] * 4 for number in range(16)}
    for call in left_over.result, lambda: model.run(X):
        with pytest.raises(ClosedError):
            call()


SCRIPT = f"""
import asyncio, sys, nnsched
async def main():
    runtime = await nnsched.Runtime().start()
    model = await runtime.compile({RELU.SerializeToString()!r})
    model.submit({{"x": [1]}}, wait_for=[nnsched.Fence()])
    global result
    result = await model.run({{"x": [1]}})
    print(*(pid for device in runtime.devices.values() for pid in device.pids), flush=True)
    await asyncio.to_thread(sys.stdin.read)
asyncio.run(main())
print(result["y"], [name for name in ("onnx", "onnxruntime", "openvino", "nnsched_devices") if name in sys.modules])
"""


def test_a_script_that_never_closes_ends_quietly_and_imports_no_engine():
    finished = python(SCRIPT, input="")
    assert (finished.stdout.splitlines()[1:], finished.stderr) == (["[1.] []"], "")


def test_another_system_gets_one_clear_message():
    finished = python("import sys; sys.platform = 'darwin'; import nnsched")
    assert finished.stderr.splitlines()[-1].startswith("ImportError: nnsched runs only on Linux")


async def test_a_kernel_without_pidfd_is_named(monkeypatch):
    monkeypatch.setattr("nnsched._os.process._PIDFD_OPEN", 4000)  # no kernel has this call
    with pytest.raises(UnsupportedError, match="no pidfd .*Linux 5.3"):
        await nnsched.Runtime().start()


def test_a_frozen_application_is_not_launched_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    for start in nnsched.BlockingRuntime().start, lambda: nnsched.validate(RELU):
        with pytest.raises(UnsupportedError, match="frozen application"):
            start()


def test_a_blocking_runtime_says_how_to_start_it():
    runtime = nnsched.BlockingRuntime()
    for call in runtime.stats, lambda: runtime.compile(RELU):
        with pytest.raises(ClosedError, match="use `with nnsched.BlockingRuntime"):
            call()


def test_a_python_that_was_built_on_an_old_system():
    lacking = "import os, signal, fcntl\nfor module in os, signal, fcntl:\n for name in dir(module):\n"
    lacking += "  if any(part in name for part in ('memfd', 'pidfd', 'MFD_', 'SEAL')): delattr(module, name)\n"
    finished = python(lacking + SCRIPT, input="")
    assert (finished.stdout.splitlines()[1:], finished.stderr) == (["[1.] []"], "")


@pytest.mark.parametrize("name", [name for name in nnsched.__all__ if name.endswith("Error")])
def test_a_users_test_can_build_every_error(name):
    error = copy.copy(getattr(nnsched, name)("as a test would"))
    assert isinstance(error, nnsched.Error)
    assert str(error) == "as a test would"


OUTLIVING = f"""
import atexit, threading, nnsched
def ask():
    print(runtime.compile({RELU.SerializeToString()!r}).run({{"x": [-1, 2]}})["y"].tolist(), flush=True)
def serve():
    threading.main_thread().join()
    ask()
atexit.register(ask)
runtime = nnsched.BlockingRuntime(["onnxruntime"], cache_dir=None).start()
threading.Thread(target=serve).start()
"""


def test_threads_that_outlive_the_main_one_are_served_and_so_are_exit_handlers():
    done = python(OUTLIVING)
    assert (done.stdout, done.stderr, done.returncode) == ("[0.0, 2.0]\n" * 2, "", 0)


def test_a_runtime_that_is_closed_as_python_shuts_down_holds_nothing_up():
    program = "def frames():\n with nnsched.BlockingRuntime(['onnxruntime']): yield\nnext(left := frames())"
    done = python(f"import nnsched\n{program}")
    assert (done.stderr, done.returncode) == ("", 0)


async def test_it_needs_none_of_the_applications_threads():
    limiter = anyio.to_thread.current_default_thread_limiter()
    borrowers = range(int(limiter.available_tokens))
    for each in borrowers:
        limiter.acquire_on_behalf_of_nowait(each)
    try:
        async with nnsched.Runtime([nnsched.Device("simulated", fail="crash"), "onnxruntime"]) as runtime:
            assert (await (await runtime.compile(RELU)).run(X))["y"].tolist() == [0, 2, 0, 4]
    finally:
        for each in borrowers:
            limiter.release_on_behalf_of(each)
