"""The main paths on Trio and on uvloop."""

import threading

import anyio
import pytest

import nnsched
from nnsched import ClosedError, DeadlineMissedError, Device, ExecutionCancelledError, Fence, Gate
from tests.graphs import CHAIN, RELU_OF_X, X, layout

pytestmark = pytest.mark.both_kinds


async def main_paths():
    gate = Gate()
    with pytest.raises(KeyError):
        async with nnsched.Runtime([Device("simulated", ops=["Relu"], hold=gate), "onnxruntime"]) as runtime:
            with pytest.raises(DeadlineMissedError):
                await runtime.compile(CHAIN, timeout=0)
            model = await runtime.compile(CHAIN)
            assert layout(model) == [("simulated", ["Relu"]), ("onnxruntime", ["Neg"])]

            missing = {
                "running": model.submit(X, timeout=0.2),
                "queued": model.submit(X, timeout_after_fence=0.1),
                "fenced": model.submit(X, timeout=0.1, wait_for=[Fence()]),
            }
            for phase, execution in missing.items():
                with pytest.raises(DeadlineMissedError) as caught:
                    await execution
                assert caught.value.phase == phase

            abandoned = model.submit(X)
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
