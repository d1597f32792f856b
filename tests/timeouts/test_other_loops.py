"""The main paths on Trio and on uvloop."""

import threading

import anyio
import pytest

import nnsched
from nnsched import ClosedError, DeadlineMissedError, Device, ExecutionCancelledError, Fence, Gate
from tests.graphs import CHAIN, RELU_OF_X, X, layout
from tests.misses import miss_of

pytestmark = pytest.mark.both_kinds


async def main_paths():
    gate = Gate()
    with pytest.raises(KeyError):
        async with nnsched.Runtime([Device("simulated", ops=["Relu"], hold=gate), "onnxruntime"]) as runtime:
            with pytest.raises(DeadlineMissedError):
                await runtime.compile(CHAIN, timeout=0)
            model = await runtime.compile(CHAIN)
            assert layout(model) == [("simulated", ["Relu"]), ("onnxruntime", ["Neg"])]

            running = await miss_of(lambda seconds: model.submit(X, timeout=seconds))
            abandoned = model.submit(X, priority="high")  # no deadline can overtake it
            queued = await miss_of(lambda seconds: model.submit(X, timeout_after_fence=seconds))
            fenced = await miss_of(lambda seconds: model.submit(X, timeout=seconds, wait_for=[Fence()]))
            assert (running.phase, queued.phase, fenced.phase) == ("running", "queued", "fenced")

            with anyio.move_on_after(0.01):
                await abandoned
            with pytest.raises(ExecutionCancelledError):
                await abandoned

            gate.open()
            captured = Fence()
            first = model.submit(X, wait_for=[captured])
            second = model.submit({"x": first["y"]})
            threading.Thread(target=captured.signal).start()
            await second.fence.wait()
            assert (-(await first)["y"]).tolist() == RELU_OF_X
            assert not (await second)["y"].any()

            left_over = model.submit(X, wait_for=[Fence()])
            raise KeyError
    with pytest.raises(ClosedError):
        await left_over


@pytest.mark.parametrize(("backend", "options"), [("trio", {}), ("asyncio", {"use_uvloop": True})])
def test_main_paths(backend, options):
    anyio.run(main_paths, backend=backend, backend_options=options)
