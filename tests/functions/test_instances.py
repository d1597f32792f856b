"""A function keeps state and has effects: how many there are of it, and what a fault costs."""

import asyncio
import builtins
import linecache
import os
import platform
import random
import resource
import signal
import subprocess
import sys
import time

import anyio
import pytest

import nnsched
import processes
from nnsched._os.machine import usable_cores
from nnsched_devices.python import signals
from tests.functions.targets import COUNTED, Counter


@pytest.fixture
async def counter(compile, pipes):
    return await compile(Counter, outputs=COUNTED, args=[each.path for each in pipes])


async def count_of(model, **options):
    return int((await model.run({"x": Counter.WELL}, **options))["y"])


async def test_one_instance_serves_every_priority_and_no_call_is_repeated(counter, pipes):
    started, go = pipes
    first = counter.submit({"x": Counter.WAITS}, priority="low")
    await started.heard()
    rest = [counter.submit({"x": Counter.WELL}, priority="high") for _ in range(20)]
    go.tell()
    assert [int((await each)["y"]) for each in (first, *rest)] == list(range(1, 22))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such setting")
async def test_a_call_reuses_the_memory_that_the_last_one_freed(compile):
    def fill(x):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        blocks = [b"x" * (int(x) << 20) for _ in range(48)]
        return {"y": resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, "pid": len(blocks)}

    model = await compile(fill, outputs=COUNTED)
    first, *later = [int((await model.run({"x": 1}))["y"]) for _ in range(4)]
    assert min(later) < first / 10  # page faults


@pytest.mark.skipif(usable_cores() < 2, reason="both instances have to run at once")
async def test_replicas_are_instances_with_their_own_random_numbers(compile, pipes):
    started, go = pipes
    waiter = Counter(started.path, go.path)
    model = await compile(lambda x: {"y": waiter(x)["y"], "pid": random.getrandbits(60)}, outputs=COUNTED, replicas=2)
    both = [model.submit({"x": Counter.WAITS}) for _ in range(2)]
    await started.heard(), await started.heard()
    go.tell(), go.tell()
    one, other = await asyncio.gather(*both)
    assert one["y"] == other["y"] == 1 and one["pid"] != other["pid"]


@pytest.mark.parametrize("device", ["python", "npu"])
async def test_no_two_compiles_share_an_instance(code_server, device):
    function = nnsched.Function(Counter, inputs={"x": (int, ())}, outputs=COUNTED)
    async with nnsched.Runtime.connect(code_server.path) as one, nnsched.Runtime.connect(code_server.path) as other:
        models = [await each.compile(function, devices=[device]) for each in (one, one, other)]
        results = [await each.run({"x": Counter.WELL}) for each in models]
    assert [each["y"] for each in results] == [1, 1, 1]
    assert len({int(each["pid"]) for each in results}) == (1 if device == "npu" else 3)


async def test_an_exception_comes_with_the_users_traceback_and_costs_only_its_request(counter):
    with pytest.raises(nnsched.ExecutionError, match="ValueError: as asked") as raised:
        await counter.run({"x": Counter.RAISES})
    lines = str(raised.value).splitlines()
    assert lines[1] == "Traceback (most recent call last):" and "targets.py" in lines[2]
    assert [line.strip() for line in lines[3:]] == ['raise ValueError("as asked")', "ValueError: as asked"]
    assert await count_of(counter) == 2


async def test_a_traceback_quotes_a_notebooks_cell(compile, monkeypatch):
    cell, scope = "def fail(x):\n    return int(x) // 0\n", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(cell), None, cell.splitlines(keepends=True), "<cell 1>"))
    exec(builtins.compile(cell, "<cell 1>", "exec"), scope)
    with pytest.raises(nnsched.ExecutionError, match=r'"<cell 1>", line 2, in fail\n +return int\(x\) // 0'):
        await (await compile(scope["fail"])).run({"x": 0})


async def test_no_exception_is_more_than_that(compile):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    errors = [SystemExit(1), KeyboardInterrupt(), MemoryError(), nnsched.DeviceLostError("far"), OSError("\udcff")]
    errors += [Unprintable(), ValueError("long" * 1_000_000)]

    def fail(x):
        if errors:
            raise errors.pop(0)
        return {"y": 1}

    model = await compile(fail)
    for error in errors:
        with pytest.raises(nnsched.ExecutionError, match=type(error).__name__) as raised:
            await model.run({"x": 0})
        assert len(str(raised.value)) < 10_000
    assert (await model.run({"x": 0}))["y"] == 1


@pytest.mark.parametrize(
    ("target", "args", "said"),
    [
        ("no_such_module:thing", [], "ModuleNotFoundError: No module named 'no_such_module'"),
        ("math:pi", [], "'float' object is not callable"),
        (Counter, [1, 2, 3], "TypeError: .* positional arguments"),
        (type("Broken", (Counter,), {"__init__": lambda _: 1 / 0}), [], "(?s)Traceback.*test_instances.py.*1 / 0"),
        (lambda frame: {}, [], r"cannot take the inputs \['x'\]: missing .* 'frame'"),
    ],
)
async def test_a_target_that_cannot_be_made_fails_the_compile(compile, target, args, said):
    with pytest.raises(nnsched.InvalidModelError, match=said):
        await compile(target, args=args)


async def test_a_constructor_that_outlasts_its_compile_does_not_block_an_exclusive_device(compile_locally):
    other = await compile_locally(Counter, outputs=COUNTED, devices=["npu"])
    assert await count_of(other) == 1
    slow = type("Slow", (Counter,), {"__init__": lambda _: time.sleep(1000)})
    with pytest.raises(nnsched.DeadlineMissedError):
        await compile_locally(slow, devices=["npu"], timeout=0.2)
    assert await count_of(other) == 2


@pytest.mark.parametrize(("how", "said"), [(Counter.CRASHES, "Segmentation fault"), (Counter.EXITS, "status 3")])
async def test_a_crash_is_not_repeated_and_the_calls_behind_it_get_a_fresh_instance(counter, how, said):
    assert await count_of(counter) == 1
    crashing, behind = counter.submit({"x": how}), counter.submit({"x": Counter.WELL})
    with pytest.raises(nnsched.DeviceLostError, match=said):
        await crashing
    assert (await behind)["y"] == 1


async def test_an_instance_that_cannot_be_made_again_is_no_fault_of_the_device(local, compile_locally, tmp_path):
    class Once(Counter):
        def __init__(self):
            super().__init__()
            (tmp_path / "mark").mkdir()

    model = await compile_locally(Once, outputs=COUNTED)
    with pytest.raises(nnsched.DeviceLostError):
        await model.run({"x": Counter.EXITS})
    with pytest.raises(nnsched.InvalidModelError, match="FileExistsError"):
        await count_of(model)
    assert local.devices["python"].status != "offline"
    assert await count_of(await compile_locally(Counter, outputs=COUNTED)) == 1


async def test_a_call_whose_worker_is_killed_is_not_repeated(counter, pipes):
    pid = (await counter.run({"x": Counter.WELL}))["pid"]
    waiting = counter.submit({"x": Counter.WAITS})  # a second run would wait for ever
    await pipes[0].heard()
    os.kill(pid, 9)
    with pytest.raises(nnsched.DeviceLostError):
        await waiting
    assert await count_of(counter) == 1


async def test_a_hang_costs_its_request_and_only_one_in_compiled_code_costs_the_instance(compile_locally, pipes):
    started, _ = pipes
    counts = {Counter.LOOPS: 2, Counter.SLEEPS: 12, Counter.IS_STUCK: 1}
    models = {how: await compile_locally(Counter, outputs=COUNTED, args=[started.path]) for how in counts}
    for how, model in models.items():
        hanging = model.submit({"x": how})
        await started.heard()
        hanging.cancel()
    assert {how: await count_of(model) for how, model in models.items()} == counts


def test_an_abort_that_is_handled_late_reaches_neither_the_worker_nor_the_next_call(monkeypatch):
    monkeypatch.setattr(signal, "pthread_kill", lambda *_: None)

    def handle():
        signals._raise_once(0, None)

    signals.interruptibly(signals.interrupt)
    handle()
    signals.interruptibly(handle)
    with pytest.raises(signals.Interrupted):
        signals.interruptibly(lambda: (signals.interrupt(), handle()))


async def test_a_call_that_nobody_waits_for_keeps_its_instance(counter, pipes):
    started, go = pipes
    late = counter.submit({"x": Counter.WAITS})
    await started.heard()
    late.cancel()
    go.tell()
    assert await count_of(counter) == 2


async def test_a_function_is_paused_for_urgent_work_and_goes_on(compile, pipes):
    started, go = pipes
    slow = await compile(Counter, outputs=COUNTED, args=[started.path, go.path], threads=10_000, priority="low")
    pid = int((await slow.run({"x": Counter.WELL}))["pid"])

    def until_stopped(x):
        while processes.state(pid) != "T":
            pass
        return {"y": 1}

    urgent = await compile(until_stopped, priority="high")
    waiting = slow.submit({"x": Counter.WAITS})
    await started.heard()
    await urgent.run({"x": 0})
    go.tell()
    assert (await waiting)["y"] == 2


async def test_a_function_may_fork(compile_locally):
    def forks(x):
        import multiprocessing

        if not (child := os.fork()):
            sys.exit(5)  # and is not to come back as a second worker
        with multiprocessing.get_context("fork").Pool(1) as pool:  # which ends its processes by SIGTERM
            return {"y": pool.apply(abs, [x]) + os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}

    assert (await (await compile_locally(forks)).run({"x": -10}))["y"] == 15


async def test_the_processes_that_a_function_has_started_end_with_its_worker(compile_locally, tmp_path):
    os.mkfifo(path := tmp_path / "held")

    def leaves_children(x):
        with open(path, "wb") as held:
            subprocess.Popen(["sleep", "1000"], stdout=held, close_fds=False)
            if not os.fork():
                time.sleep(1000)
        os._exit(1)

    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as held:
        with pytest.raises(nnsched.DeviceLostError):
            await (await compile_locally(leaves_children)).run({"x": 0})
        await anyio.wait_readable(held.fileno())
        assert held.read() == b""  # the end of the file, so nobody has it open any more


@pytest.mark.parametrize(
    ("options", "said"),
    [({"type": "npu"}, "type is 'npu'; expected one of"), ({"exclusive": True}, "a CPU cannot be exclusive")],
)
async def test_a_bad_device_is_refused(options, said):
    with pytest.raises(nnsched.InvalidRequestError, match=said):
        await nnsched.Runtime([nnsched.Device("python", **options)]).start()
