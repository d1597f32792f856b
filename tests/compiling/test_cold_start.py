"""A cold compile serves from its first load. The cache is written afterwards."""

import asyncio
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnsched
from nnsched._compiling import writer
from tests.compiling.test_cache import INPUTS, large, warm
from tests.graphs import assert_matches, parse, plain_run
from tests.logs import Log
from tests.supervision.test_footprint import idle_until, pids

EXPECTED = plain_run(large(), INPUTS)


def parts(folder):
    return list(folder.glob("parts/*"))


def maps_the_cache(pid, folder):
    return str(folder / "parts") in Path(f"/proc/{pid}/maps").read_text()


async def is_warm(folder, model):
    async with nnsched.Runtime(["onnxruntime"], cache_dir=folder) as runtime:
        compiled = await runtime.compile(model)
        assert_matches(await compiled.run(INPUTS), EXPECTED)
        return warm(compiled) == [True]


@pytest.mark.usefixtures("usual_timers")
async def test_a_model_moves_to_the_shared_weights_while_it_serves(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_CHECKS_UNTIL_IDLE", 1000)
    async with nnsched.Runtime(["onnxruntime"], cache_dir=tmp_path, logger=(log := Log())) as runtime:
        model = await runtime.compile(large(), preference="throughput")
        (first,) = pids(runtime)
        assert not parts(tmp_path) and not maps_the_cache(first, tmp_path)

        async def call_until_moved():
            while first in pids(runtime):
                assert_matches(await model.run(INPUTS), EXPECTED)

        await asyncio.gather(call_until_moved(), idle_until(runtime, lambda: first not in pids(runtime), seconds=200))
        await idle_until(runtime, lambda: all(maps_the_cache(pid, tmp_path) for pid in pids(runtime)))
        assert_matches(await model.run(INPUTS), EXPECTED)
        assert len(parts(tmp_path)) == 1 and not log.of("worker_lost")


async def test_closing_ends_requests_and_then_writes_even_for_a_closed_model(tmp_path):
    async with nnsched.Runtime(["onnxruntime"], cache_dir=tmp_path) as runtime:
        await (await runtime.compile(large())).aclose()
        waiting = (await runtime.compile(large(1))).submit(INPUTS, wait_for=[nnsched.Fence()])
        closing = asyncio.create_task(runtime.aclose())
        with pytest.raises(nnsched.ClosedError):
            await waiting
        assert len(parts(tmp_path)) < 2
        await closing
    assert len(parts(tmp_path)) == 2 and await is_warm(tmp_path, large())


async def test_a_program_that_is_interrupted_does_not_wait_for_the_cache(tmp_path):
    async def program():
        async with nnsched.Runtime(["onnxruntime"], cache_dir=tmp_path) as runtime:
            await runtime.compile(large())
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    await asyncio.wait([asyncio.create_task(program())])
    assert not parts(tmp_path) and not writer._unwritten


@pytest.mark.parametrize(
    "program",
    [
        "nnsched.BlockingRuntime(['onnxruntime'], cache_dir='.').start().compile('model.onnx')",
        "async def main():\n"
        "    await (await nnsched.Runtime(['onnxruntime'], cache_dir='.').start()).compile('model.onnx')\n"
        "asyncio.run(main())",
    ],
    ids=["blocking", "async"],
)
async def test_a_normal_exit_writes_for_a_runtime_that_was_never_closed(tmp_path, program):
    onnx.save(large(), path := tmp_path / "model.onnx")
    command = [sys.executable, "-c", f"import asyncio, nnsched\n{program}"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert len(parts(tmp_path)) == 1 and await is_warm(tmp_path, path)


@pytest.fixture(scope="module")
async def uncached():
    async with nnsched.Runtime(["onnxruntime"], cache_dir=None) as runtime:
        yield runtime


async def serves_from_the_source(runtime, model, **options):
    """A step that was cut points into the model file, which is in memory. The file's own session has no need of it."""
    compiled = await runtime.compile(model, **options)
    (worker,) = pids(runtime)
    assert_matches({"y": (await compiled.run(INPUTS))["y"]}, EXPECTED)
    mapped = Path(f"/proc/{worker}/smaps").read_text().partition("nnsched-model")[2]
    touched = int(mapped.partition("Rss:")[2].split()[0]) << 10
    await compiled.aclose()
    return touched < 1 << 19


@pytest.mark.parametrize("preference", ["latency", "throughput"])
async def test_the_first_load_is_of_the_callers_own_file(uncached, preference):
    assert await serves_from_the_source(uncached, large(), preference=preference)


async def test_it_is_not_used_where_the_step_is_another_model(uncached, tmp_path):
    (echoing := large()).graph.output.append(echoing.graph.input[0])
    assert not await serves_from_the_source(uncached, echoing)
    assert not await serves_from_the_source(uncached, large(), shapes={"x": [2, 32]})
    (outside := large()).doc_string = "x" * (1 << 19)
    onnx.save(outside, path := tmp_path / "model.onnx", save_as_external_data=True)
    assert not await serves_from_the_source(uncached, path)


async def test_a_bad_model_gets_its_error_and_leaves_no_worker(uncached):
    (bad := large()).graph.node[0].input[0] = "nothing"
    with pytest.raises(nnsched.InvalidModelError, match="nothing produces the value 'nothing'"):
        await uncached.compile(bad)
    (short := large()).graph.initializer[0].raw_data = bytes(1 << 19)
    with pytest.raises(nnsched.InvalidModelError, match="weight 'w' has 524288 bytes"):
        await uncached.compile(short)
    with pytest.raises(nnsched.InvalidModelError, match="truncated"):
        await uncached.compile(large().SerializeToString()[:-1000])
    assert not pids(uncached)


async def test_a_stale_declared_shape_does_not_mix_the_rows_of_a_cold_model(uncached):
    proto = parse(
        """(float[N,32] x) => (float[N,8192] y) { a = MatMul(x, w)  s = Shape(a)  n = Gather(s, zero)
        t = Concat<axis = 0>(n, rest)  f = Reshape(a, t)  p = Softmax<axis = 1>(f)  y = Reshape(p, back) }""",
        w=np.zeros((32, 8192), np.float32),
        zero=np.array([0]),
        rest=np.array([-1]),
        back=np.array([-1, 8192]),
    )
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [1, 8192]))
    model = await uncached.compile(proto)
    np.testing.assert_allclose((await model.run(INPUTS))["y"].sum(axis=1), [1, 1], rtol=1e-3)
    await model.aclose()
