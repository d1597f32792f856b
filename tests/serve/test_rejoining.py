"""A connected runtime outlives its server, and goes on with the next."""

import asyncio
import contextlib
import gc
import json
import os
import tempfile
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnsched
from nnsched import ClosedError, DeadlineMissedError, Device, Fence, InvalidModelError, InvalidRequestError
from nnsched._api.blocking import connect_once, has_closed, server_user
from nnsched._api.settings import checked_settings
from nnsched._memory.pool import segment_at
from nnsched._os import sockets
from nnsched._protocol import to_server
from processes import descriptors
from servers import server_process
from tests.graphs import CHAIN, DOUBLE, NEG, RELU, RELU_OF_X, X, alternating, layout, parse
from tests.logs import Log
from tests.serving import ThreadedServer

COUNTER = parse("(int64[1] n) => (int64[1] next, int64[1] seen) { next = Add(n, one)  seen = Identity(n) }", one=[1])
LARGE = 1 << 17  # floats, which are too many for a file to be kept as bytes


class Servers:
    """One after another, at one path."""

    def __init__(self, path):
        self.path, self.log, self._running, self._count = path, Log(), contextlib.ExitStack(), 0

    def start(self, devices=("onnxruntime",), **limits):
        self._server = self._running.enter_context(ThreadedServer(checked_settings(devices), path=self.path, **limits))

    def end(self):
        self._server.stop()  # so that leaving, which stops it again, waits for no request
        self._running.close()

    async def lose(self):
        """Until the runtime that has `log` knows."""
        self.end()
        self._count += 1
        await self.log.until("server_lost", self._count)

    async def restart(self, *devices):
        await self.lose()
        self.start(*devices)

    def connect(self):
        return nnsched.Runtime.connect(self.path, logger=self.log)


@pytest.fixture
def servers():
    with tempfile.TemporaryDirectory() as folder:
        yield (servers := Servers(Path(folder, "socket")))
        servers.end()


def adding(value, size):
    return parse(f"(float[{size}] x) => (float[{size}] y) {{ y = Add(x, w) }}", w=np.full(size, value, np.float32))


async def test_after_a_kill_the_same_handles_work_and_nothing_that_was_held_has_changed(tmp_path):
    x, log = np.arange(LARGE, dtype=np.float32), Log()
    with server_process() as first:
        async with nnsched.Runtime.connect(first.path, logger=log) as runtime:
            model, pooled = await runtime.compile(NEG, name="neg"), runtime.empty(LARGE, "f")
            pooled[:] = x
            ended = model.submit({"x": x})
            result = await ended
            waiting = model.submit({"x": x}, wait_for=[Fence()])
            chained = model.submit({"x": waiting["y"]})
            with runtime.trace(tmp_path / "trace.json"):
                first.kill()
                for each in waiting, chained:
                    with pytest.raises(ClosedError, match="has gone") as lost:
                        await each
                    assert lost.value.transient
                first.wait()
                for call in model.run(X), runtime.compile(RELU), runtime.device_buffer(model.inputs["x"]):
                    with pytest.raises(ClosedError, match="no server listens") as lost:
                        await call
                    assert lost.value.transient
                assert "neg" in runtime.stats()["models"].keys() & runtime.stats()["loading"].keys()
                assert {"workers", "model_memory"} <= runtime.stats()["memory"].keys()
                assert [(each.status, each.pids) for each in runtime.devices.values()] == [("offline", ())]
                later = runtime.empty(LARGE, "f")
                later[:] = 7
                # A worker of the dead server may have been reading there.
                assert segment_at(later.ctypes.data) is not segment_at(pooled.ctypes.data)
                with server_process(path=first.path):
                    for given, expected in (pooled, -x), (result["y"], x), (ended["y"], x), (later, -7):
                        assert np.all((await model.run({"x": given}, label="again"))["y"] == expected)
                    assert runtime.stats()["models"]["neg"]["completed"] == 4
                    assert runtime.devices["onnxruntime"].status == "available"
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(each["args"].get("label") == "again" for each in events if "args" in each) == 4
    assert np.array_equal(result["y"], -x) and len(log.of("server_rejoined")) == 1


async def test_a_model_is_the_one_that_was_opened_whatever_became_of_its_files(servers, tmp_path):
    devices = ["onnxruntime", Device("onnxruntime", name="second")]
    servers.start(devices)
    async with servers.connect() as runtime:
        asked = []

        def placement(operation):
            asked.append(operation)
            return alternating("second", "onnxruntime")(operation)

        placed = await runtime.compile(CHAIN, placement=placement, name="placed")
        sizes = {"replaced": LARGE, "external": LARGE, "small": 4, "overwritten": LARGE, "spoilt": LARGE}
        for name, size in sizes.items():
            onnx.save(adding(1, size), tmp_path / name, save_as_external_data=name == "external", location="weights")
        models = {name: await runtime.compile(tmp_path / name) for name in sizes}
        await servers.lose()
        before = (tmp_path / "overwritten").stat()
        for name in "replaced", "external", "weights":
            (tmp_path / name).unlink()
        for name in "replaced", "small", "overwritten":
            onnx.save(adding(2, sizes[name]), tmp_path / name)
        os.utime(tmp_path / "overwritten", ns=(before.st_atime_ns, before.st_mtime_ns))
        (tmp_path / "spoilt").write_bytes(b"rubbish")
        servers.start(devices)
        for name in "overwritten", "spoilt", "overwritten":
            with pytest.raises(InvalidModelError, match=f"{name} cannot be opened on the new server"):
                await models[name].run({"x": np.zeros(LARGE, "f")})
        for name in "replaced", "external", "small":
            assert set((await models[name].run({"x": np.zeros(sizes[name], "f")}))["y"]) == {1}
        assert [step.device for step in (await placed.run(X)).timing.steps] == ["second", "onnxruntime"]
        assert layout(placed)[0][0] == "second" and len(asked) == 2
        assert runtime.stats()["models"]["placed"]["completed"] == 1


async def test_a_state_that_has_moved_is_lost_until_it_is_reset_and_buffers_are_unwritten(servers):
    servers.start(devices := ["onnxruntime", Device("simulated", name="card", ops=["Relu"])])
    async with servers.connect() as runtime:
        counter, relu = await runtime.compile(COUNTER), await runtime.compile(RELU, devices=["card"])
        moved, unmoved, unused = (counter.state({"n": "next"}, initial={"n": [5]}) for _ in range(3))
        await counter.run({}, state=moved)
        cut_off = counter.submit({}, state=unmoved, wait_for=[Fence()])
        buffers = [await runtime.device_buffer(relu.inputs["x"], shape=shape) for shape in (4, None)]
        assert [each.device for each in buffers] == ["card", None]
        for buffer in buffers:
            await buffer.write(X["x"])
        await servers.restart(devices)
        with pytest.raises(ClosedError) as lost:
            await cut_off
        assert lost.value.transient
        for _ in range(2):  # before the model is open again, and after
            with pytest.raises(nnsched.StateLostError, match=r"reset\(\)"):
                await counter.run({}, state=moved)
            await counter.run({"n": [0]})
        moved.reset()
        for state in moved, unmoved, unused:
            assert [(await counter.run({}, state=state))["seen"][0] for _ in range(2)] == [5, 6]
        for buffer in buffers:
            with pytest.raises(InvalidRequestError, match="unwritten, since the server was lost"):
                await buffer.read()
            await buffer.write(X["x"])
            assert (await relu.run({"x": buffer}))["y"].tolist() == RELU_OF_X


async def test_requests_keep_their_meaning_while_their_model_is_opened_again(servers):
    started, hold = Fence(), Fence()
    servers.start(["onnxruntime", "scripted"])
    async with servers.connect() as runtime:
        slow, closed = [await runtime.compile(DOUBLE, devices=["scripted"], name=name) for name in ("slow", "closed")]
        quick = await runtime.compile(NEG, devices=["onnxruntime"])
        await servers.restart(["onnxruntime", Device("scripted", act="stall in prepare", started=started, hold=hold)])
        await started.wait()
        first = quick.submit(X)
        second = slow.submit({"x": first["y"]}, wait_for=[fence := Fence()])
        await first  # which has not waited for the others
        third = quick.submit({"x": second["y"]})
        fence.signal()
        cancelled, superseded, latest = slow.submit(X), *(slow.submit(X, supersede=0) for _ in range(2))
        abandoned = closed.submit(X)
        cancelled.cancel()
        await closed.aclose()
        for execution, error in [
            (cancelled, nnsched.ExecutionCancelledError),
            (superseded, nnsched.SupersededError),
            (abandoned, ClosedError),
            (slow.submit(X, timeout=0.01), DeadlineMissedError),
            (slow.submit(X, timeout_after_fence=0.01, wait_for=[quick.submit(X).fence]), DeadlineMissedError),
        ]:
            with pytest.raises(error):
                await execution
        hold.signal()
        assert (await third)["y"].tolist() == (await latest)["y"].tolist() == (2 * X["x"]).tolist()
        assert "closed" not in runtime.stats()["models"]


async def test_only_a_server_of_the_same_user_and_version_is_rejoined(servers, monkeypatch):
    peer_of, owner = sockets.peer_of, [4321]

    def as_the_program_sees_it(end):
        return peer_of(end) if end.getsockname() else peer_of(end)._replace(user=owner[0])

    async def newer(end):
        return to_server.VERSION + 1

    monkeypatch.setattr(sockets, "peer_of", as_the_program_sees_it)
    servers.start()
    async with servers.connect() as runtime:
        model = await runtime.compile(RELU)
        await servers.lose()
        owner[0] = 1234
        servers.start()
        with pytest.raises(ClosedError, match="that of user 1234; the one before was user 4321's") as refused:
            await model.run(X)
        assert not refused.value.transient
        with monkeypatch.context() as patch, pytest.raises(ClosedError, match="upgrade the program's") as refused:
            owner[0] = 0
            patch.setattr("nnsched._connection.remote.dialling.read_greeting", newer)
            await model.run(X)
        assert not refused.value.transient
        assert (await model.run(X))["y"].tolist() == RELU_OF_X


def test_a_blocking_runtime_rejoins_unless_it_was_to_connect_once(servers):
    servers.start()
    with nnsched.BlockingRuntime.connect(servers.path) as rejoining, connect_once(servers.path) as once:
        models = [runtime.compile(RELU) for runtime in (rejoining, once)]
        assert server_user(once) == os.geteuid()
        waiting = [model.submit(X, wait_for=[Fence()]) for model in models]
        servers.end()
        for execution, model in zip(waiting, models, strict=True):
            for call in execution.result, lambda model=model: model.run(X):
                with pytest.raises(ClosedError):
                    call()
        servers.start()
        assert models[0].run(X)["y"].tolist() == RELU_OF_X
        with pytest.raises(ClosedError) as closed:
            models[1].run(X)
        assert has_closed(once) and not closed.value.transient


async def test_restarts_leave_nothing_and_a_runtime_closes_while_the_server_is_away(servers):
    x, counts, joined = {"x": np.ones(LARGE, "f")}, [], weakref.WeakSet()
    servers.start()
    async with servers.connect() as runtime:
        model = await runtime.compile(NEG)
        for turn in range(3):
            await model.run(x)
            joined.add(runtime._client.connection.joining.server)
            retired = asyncio.Event()
            weakref.finalize(runtime._client.connection.allocator, runtime._client.loop.call_soon, retired.set)
            await servers.lose()
            with pytest.raises(ClosedError):
                await model.run(x)
            await retired.wait()  # a thread gives back the old pool
            gc.collect()
            counts.append(descriptors())
            if turn < 2:
                servers.start()
        # A leak would grow at every turn. Other tests' runtimes may take a descriptor at any one.
        assert len(joined) == 1 and not counts[0] < counts[1] < counts[2]
        waiting = model.submit(x)
    with pytest.raises(ClosedError, match="the runtime is closed") as closed:
        await waiting
    assert not closed.value.transient
    assert not [task for task in asyncio.all_tasks() if task is runtime._client.connection._loop._task]


async def test_a_restart_while_the_programs_loop_is_blocked_fails_no_request(servers, monkeypatch):
    monkeypatch.setattr("nnsched._connection.remote.connection._SECONDS_A_TICK", 0.001)  # any restart takes longer
    servers.start()
    async with servers.connect() as runtime:
        model = await runtime.compile(RELU)
        servers.end()
        servers.start()
        assert (await model.run(X))["y"].tolist() == RELU_OF_X


async def test_a_server_that_goes_as_soon_as_it_is_joined_is_only_away(servers, monkeypatch):
    servers.start()
    async with servers.connect() as runtime:
        await servers.lose()
        joining = runtime._client.connection.joining
        welcomed = joining.welcomed

        def lose_at_once(server, welcome):  # as when its farewell comes in the same read
            welcomed(server, welcome)
            server._part(ClosedError("it has gone again", transient=True))

        monkeypatch.setattr(joining, "welcomed", lose_at_once)
        servers.start()
        with pytest.raises(ClosedError, match="gone again") as lost:
            await runtime.compile(RELU)
        assert lost.value.transient


async def test_memory_is_still_kept_for_urgent_inputs_after_a_restart(servers):
    servers.start(memory=1 << 22)
    async with servers.connect() as runtime:
        models = [await runtime.compile(NEG, priority=priority) for priority in ("high", "medium")]
        await servers.lose()
        with pytest.raises(nnsched.ResourceExhaustedError, match="for more urgent ones"):
            models[1].submit({"x": np.zeros(7 * LARGE, "f")})
