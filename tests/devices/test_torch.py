"""The torch driver. What needs a GPU is in `scripts/bench gpu`, apart from the conformance kit."""

import concurrent.futures
import contextlib
import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import nnsched
import real_models
from nnsched import Device, DeviceLostError, ExecutionError, UnsupportedError, _model, driver
from nnsched._os.descriptors import create_sealable
from nnsched.conformance import DriverTests
from tests.api.test_real_models import detector_inputs, minilm_inputs
from tests.graphs import assert_matches, layout, parse, plain_run, plain_session

torch = pytest.importorskip("torch")
from nnsched_devices.torch import cuda, operations, program, steps  # noqa: E402
from tests.devices import fake_cuda  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
GATHER = parse("(int64[N] i) => (float[N] y) { y = Gather(w, i) }", w=np.float32([1, 2]))
MODELS = {
    "ResNet-50": (real_models.resnet50, lambda numbers: {"image": numbers.random((1, 3, 224, 224), np.float32)}),
    "MiniLM": (real_models.minilm, minilm_inputs),
    "PP-OCR detection": (real_models.ocr_detector, detector_inputs),
}


class TestOnTheCpu(DriverTests):
    device = Device("torch", target="cpu")


class TestOnAGpu(DriverTests):
    __test__ = torch.cuda.is_available()
    device = Device("torch")


@pytest.fixture(autouse=True)
def usual_switches():
    with fake_cuda.switches_put_back():
        yield


@pytest.fixture(scope="module")
async def both():
    async with nnsched.Runtime([Device("torch", target="cpu"), "onnxruntime"], cache_dir=None) as runtime:
        yield runtime


def as_step(source):
    """The whole model, or None if the driver declines some of it."""
    with open(create_sealable("model")) as memory:
        model = _model.load(source, file := _model.ModelFile(memory.fileno()))
        cutter, positions = model.cutter(file.view()), range(len(model.graph.nodes))
    if not all(_model.Query(model, cutter, positions).probe(program.can_run)):
        return None
    return cutter.cut(positions, model.graph.inputs, list(model.graph.outputs.values()))


def test_the_table_against_onnxs_node_cases(monkeypatch):
    """Through the steps for the GPU, so each case runs once as it comes, and then from a recording if it can."""
    fake_cuda.install(monkeypatch)
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    passed, wrong = [], {}
    for case in cases:
        kinds = {node.op_type for node in case.model.graph.node}
        if kinds - {"Constant"} <= operations.TABLE.keys() and (step := as_step(case.model.SerializeToString())):
            inputs, expected = (
                [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in arrays]
                for arrays in case.data_sets[0]
            )
            try:
                prepared = steps.GpuStep(step, driver.PrepareOptions(), torch.device("cpu"))
                for _ in range(3):
                    for result, value in zip(prepared.execute(inputs, [None] * len(expected)), expected, strict=True):
                        rtol, atol = (1e-2, 1e-3) if value.dtype == np.float16 else (1e-3, 1e-4)
                        np.testing.assert_allclose(result, value, rtol, atol, strict=True)
                passed.append(kinds)
            except Exception as error:
                wrong[case.name] = " ".join(repr(error).split())[:150]
    assert not wrong, "\n".join(map(str, wrong.items()))
    assert len(passed) >= 600 and operations.TABLE.keys() - set().union(*passed) == {"LayerNormalization"}


@pytest.mark.parametrize("scale", [(3, 4), (4,)])
async def test_layer_normalisation_whose_node_cases_all_ask_for_more_outputs(both, scale):
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((2, 3, 4), scale))
    proto = parse("(float[2, 3, 4] x) => (float[2, 3, 4] y) { y = LayerNormalization<axis = 1>(x, w, w) }", w=w)
    assert_matches(await (await both.compile(proto, devices=["torch"])).run({"x": x}), plain_run(proto, {"x": x}))


@pytest.mark.parametrize("name", MODELS)
async def test_real_models_whole_and_cut(both, name):
    path, numbers = MODELS[name][0](), np.random.default_rng(0)
    session, samples = plain_session(path), [MODELS[name][1](numbers) for _ in range(2)]
    cases = [(inputs, plain_run(session, inputs)) for inputs in samples]
    for placement, count in (lambda _: "torch", 1), (lambda op: ("torch", "onnxruntime")[op.index // 90 % 2], 2):
        model = await both.compile(path, placement=placement)
        assert len({step.device for step in model.plan.steps}) == count
        for inputs, expected in cases * 2:
            assert_matches(await model.run(inputs), expected)
        await model.aclose()


@pytest.mark.parametrize("name", MODELS)
def test_real_models_need_nothing_from_the_host_once_traced(name):
    """A tensor on the device "meta" has no elements, so reading one back, or mixing it with the host's, raises."""
    step, inputs = as_step(MODELS[name][0]().read_bytes()), MODELS[name][1](np.random.default_rng(0))
    arrays = [inputs[value.name] for value in step.inputs]
    traced = program.Program(step, torch.device("meta"))
    trace = program.Trace(traced, traced.settings(arrays))
    assert trace.is_static and not traced.settings(arrays)
    for _ in range(2):
        (result,), _ = trace([torch.from_numpy(array).to("meta") for array in arrays])
        assert result.is_meta and result.shape[0] == len(arrays[0])


async def test_what_it_lacks_is_split_around_and_a_bad_index_fails_one_request(both):
    proto = parse("(float[N] x) => (float[N] y) { a = Relu(x) y = Sinh(a) }")
    model = await both.compile(proto, placement=lambda op: "torch" if op.type == "Relu" else None)
    assert layout(model) == [("torch", ["Relu"]), ("onnxruntime", ["Sinh"])]
    with pytest.raises(UnsupportedError, match="no device runs Sinh"):
        await both.compile(proto, devices=["torch"])
    model = await both.compile(GATHER, devices=["torch"])
    with pytest.raises(ExecutionError, match="out of range"):
        await model.run({"i": [2]})
    assert (await model.run({"i": [-1]}))["y"] == 2


async def test_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(UnsupportedError, match="there is no 'cuda:99'"):
        await nnsched.Runtime([Device("torch", target="cuda:99")]).start()


@pytest.fixture
def gpu_step(monkeypatch):
    fake_cuda.install(monkeypatch)

    def prepare(proto, **options):
        step = steps.GpuStep(as_step(proto.SerializeToString()), driver.PrepareOptions(**options), torch.device("cpu"))
        return step, lambda *inputs: step.execute([np.asarray(each) for each in inputs], [None])[0].tolist()

    return prepare


def test_a_bounded_number_of_recurring_shapes_are_captured(gpu_step):
    _, run = gpu_step(GATHER)
    assert (run([0]), len(fake_cuda.Graph.alive)) == ([1], 0)
    assert (run([1]), run([0]), run([-1]), len(fake_cuda.Graph.alive)) == ([2], [1], [2], 1)
    with pytest.raises(IndexError):
        run([2])
    for size in range(2, 20):
        assert (run([0] * size), run([1] * size)) == ([1] * size, [2] * size)
    assert len(fake_cuda.Graph.alive) == steps.MOST_TRACES


def test_trimming_frees_the_graphs_and_what_pytorch_has_kept(gpu_step, monkeypatch):
    alive_then = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: alive_then.append(len(fake_cuda.Graph.alive)))
    step, run = gpu_step(GATHER)
    assert (run([0]), run([1]), len(fake_cuda.Graph.alive)) == ([1], [2], 1)
    step.trim()
    assert (alive_then, run([0])) == ([0], [1])


def test_steps_share_two_streams_and_graphs_no_workspace(gpu_step):
    cuda.streams.cache_clear()
    for _ in range(40):
        _, run = gpu_step(GATHER)
        assert run([0]) == run([0]) == [1] and not fake_cuda.Graph.workspace
    assert torch.cuda.Stream.call_count == 2


def test_a_thread_captures_only_what_it_has_run(gpu_step):
    """A compile tries ones, which this Gather refuses, and on another thread than requests."""
    proto = parse("(int64[1] i) => (float[1] y) { y = Gather(w, i) }", w=np.float32([7]))
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        _, run = other_thread.submit(gpu_step, proto).result()
    assert (run([0]), len(fake_cuda.Graph.alive)) == ([7], 0)
    assert (run([0]), len(fake_cuda.Graph.alive)) == ([7], 1)


def test_sizes_from_the_data(gpu_step):
    _, run = gpu_step(parse("(int64[2] s) => (float[N, M] y) { y = Reshape(w, s) }", w=np.float32([1, 2])))
    assert [run(shape) for shape in [[1, 2], [2, 1]] * 3] == [[[1, 2]], [[1], [2]]] * 3
    _, run = gpu_step(parse("(int64[N] x) => (float[M] y) { n = ReduceSum(x) y = ConstantOfShape(n) }"))
    assert [len(run([count] * 20)) for count in (1, 1, 2, 3)] == [20, 20, 40, 60]


def test_buffers_stay_on_the_device(gpu_step):
    step, _ = gpu_step(parse("(float[N] x) => (float[N] y) { y = Add(x, x) }"))
    room = functools.partial(driver.ValueInfo, "", np.dtype("float32"))
    old, new, small = (cuda.allocate(room((size,)), torch.device("cpu")) for size in (4, 4, 1))
    old.write(np.float32([1, 2]))
    for _ in range(4):
        assert step.execute([old], [new]) == [new]
        old, new = new, old
    assert old.read().tolist() == [16, 32]
    assert step.execute([old], [small])[0].tolist() == [32, 64]


@pytest.mark.parametrize("reduced", [False, True])
def test_tf32_only_on_request_and_lack_of_memory_is_the_devices_fault(gpu_step, monkeypatch, reduced):
    _, run = gpu_step(GATHER, reduced_precision=reduced)
    run([0])
    assert torch.backends.cudnn.conv.fp32_precision == ("tf32" if reduced else "ieee")
    with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setattr(torch, "empty", fake_cuda.out_of_memory)
        stack.enter_context(pytest.raises(DeviceLostError, match="out of memory"))
        run([0, 0])
    assert run([0, 1]) == [1, 2]
