"""PyTorch's modules and exported programs, against PyTorch's own answers. Nothing here needs a GPU."""

import asyncio
import collections
import contextlib
import dataclasses
import io
import os
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import nnsched
from nnsched import ExecutionError, InvalidModelError, InvalidRequestError, UnsupportedError, driver
from nnsched._api import torch_objects
from nnsched_devices.torch import TorchDriver
from tests.graphs import RELU

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from nnsched_devices.torch import cuda, module, whole  # noqa: E402
from tests.devices import fake_cuda  # noqa: E402

X = np.random.default_rng(0).standard_normal((3, 4), np.float32)
ROWS = {0: torch.export.Dim("rows", max=2000)}
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Found:
    scores: torch.Tensor
    absent: None
    more: tuple


@pytest.fixture(autouse=True)
def usual_switches():
    with fake_cuda.switches_put_back():
        yield


@pytest.fixture(scope="module")
async def runtime():
    """With the default devices. It keeps a model open, and so the worker, whose imports take seconds."""
    async with nnsched.Runtime() as runtime:
        first = await runtime.compile(nn.Identity(), sample={"input": X})
        yield runtime
        await first.aclose()


@contextlib.asynccontextmanager
async def opened(runtime, model, **options):
    async with contextlib.aclosing(await runtime.compile(model, **options)) as compiled:
        yield compiled


def made_of(forward, **attributes):
    """Its class has no name that a worker could import."""
    made = type("Made", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        made.register_buffer(name, value) if isinstance(value, torch.Tensor) else setattr(made, name, value)
    return made


def network():
    return nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 2))


def exported(model, *arguments):
    return torch.export.export(model, tuple(map(torch.tensor, arguments)), dynamic_shapes=[ROWS] * len(arguments))


def own_answer(model, *arguments):
    with torch.no_grad():
        return model(*map(torch.tensor, arguments)).numpy()


@pytest.fixture
def load(tmp_path):
    """In this process."""

    def load(model, *, on=None, threads=1, reduced_precision=False, **sample):
        (path := tmp_path / str(len(os.listdir(tmp_path)))).write_bytes(torch_objects.saved(model, "it", [sample]))
        file = driver.WholeModel(format=torch_objects.format_of(model), path=str(path))
        options = driver.PrepareOptions(threads=threads, reduced_precision=reduced_precision)
        if on is None:
            return TorchDriver("cpu").load(file, options)
        return whole.GpuModel(lambda: module.read(file, on), options, on)

    threads, path = torch.get_num_threads(), sys.path[:]
    yield load
    torch.set_num_threads(threads)
    sys.path[:] = path


@pytest.mark.parametrize("form", ["module", "program", "file"])
async def test_its_own_answers(runtime, tmp_path, form):
    model = network().eval()
    source = model if form == "module" else exported(model, X)
    if form == "file":
        torch.export.save(source, source := tmp_path / "model.pt2", extra_files={"labels": "cat dog"})
    async with opened(runtime, source, sample={"input": X}, max_batch=8, devices=["torch-cpu"]) as compiled:
        assert not isinstance(compiled.inputs["input"].shape[0], int) and list(compiled.outputs) == ["output"]
        assert dict(compiled.metadata) == ({"labels": "cat dog"} if form == "file" else {})
        batches = [X, X[:1], np.tile(X, (400, 1))]
        for x, result in zip(
            batches, await asyncio.gather(*(compiled.run({"input": x}) for x in batches)), strict=True
        ):
            np.testing.assert_allclose(result["output"], own_answer(model, x), 1e-5, 1e-6)
        with pytest.raises(ExecutionError if form == "module" else InvalidRequestError, match="shape"):
            await compiled.run({"input": X[:, :3]})


async def test_the_workers_copy_is_in_eval_mode_and_the_callers_is_left_alone(runtime):
    model = network()
    async with opened(runtime, model, sample={"input": torch.tensor(X, requires_grad=True)}) as compiled:
        assert model.training and model[1].num_batches_tracked == 0
        expected = own_answer(model.eval(), X)
        nn.init.zeros_(model[0].weight)
        np.testing.assert_allclose((await compiled.run({"input": X}))["output"], expected, 1e-5, 1e-6)


async def test_results_are_named_after_their_places(runtime):
    def forward(self, x, *, scale, unused=None):
        return {
            "found": Found(x * scale, None, (x, Pair(x + 1, "text"))),
            "top": x.max(1),
            "rows": len(x),
            "top_values": 2.5,
        }

    async with opened(runtime, made_of(forward), sample={"scale": 1.0, "x": X}) as compiled:
        result = await compiled.run({"x": X[:2], "scale": 2})
    expected = {"found_scores": X[:2] * 2, "found_more_0": X[:2], "found_more_1_left": X[:2] + 1}
    expected |= {"top_values": X[:2].max(1), "top_indices": X[:2].argmax(1), "rows": 2, "top_values_1": np.float32(2.5)}
    assert list(result) == list(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(result[name], value, strict=True)


async def test_a_program_with_keywords_constants_and_classes_that_the_worker_has_never_heard_of(runtime):
    torch.export.register_dataclass(Found, serialized_type_name="nowhere.Found")
    torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="nowhere.Pair")

    def forward(self, pixelValues, pair, *, factor, count):
        return Found(pixelValues * factor + pair[0], None, (Pair(pair[1].repeat(count), pixelValues.shape[0]),))

    shapes = {"pixelValues": ROWS, "pair": [ROWS, None], "factor": None, "count": torch.export.Dim.DYNAMIC}
    arguments = torch.tensor(X), [torch.tensor(X), torch.ones(1)]
    program = torch.export.export(made_of(forward), arguments, {"factor": 3, "count": 4}, dynamic_shapes=shapes)
    async with opened(runtime, program) as compiled:
        inputs = {"pixelValues": X[:2], "pair_0": X[:2], "pair_1": [7], "count": 2}
        assert list(compiled.inputs) == list(inputs)
        result = await compiled.run(inputs)
        assert list(result) == ["scores", "more_0_left", "more_0_right"]
        np.testing.assert_allclose(result["scores"], X[:2] * 4, 1e-6)
        assert (result["more_0_left"].tolist(), result["more_0_right"]) == ([7, 7], 2)
        with pytest.raises(ExecutionError, match="Guard failed"):  # it would broadcast, which the export ruled out
            await compiled.run(inputs | {"pair_0": X[:1]})


@pytest.mark.parametrize("form", ["module", "program"])
async def test_one_that_writes_to_its_buffer_keeps_state_and_leaves_the_callers_array_alone(runtime, form):
    model = made_of(lambda self, x: self.total.add_(x.add_(1).sum()) * 1, total=torch.zeros(()))
    x = runtime.empty(2000, "float32")
    x[...] = 1
    async with opened(runtime, model if form == "module" else exported(model, x), sample={"x": x}) as compiled:
        executions = [compiled.submit({"x": x}) for _ in range(4)]
        assert [(await each)["output"] for each in executions] == [4000, 8000, 12000, 16000]
    assert (x == 1).all() and model.total == 0


@pytest.mark.parametrize(
    ("change", "keeps_state"),
    [
        (lambda self, x: self.layers(x), False),
        (lambda self, x: self.buffer.data.add_(1), True),
        (lambda self, x: self.large[5:].add_(1), True),
        (lambda self, x: setattr(self, "buffer", x), True),
        (lambda self, x: setattr(self.layers[0], "count", 1), True),
        (lambda self, x: self.history["x"].append(x), True),
    ],
)
def test_what_counts_as_state(load, change, keeps_state):
    layers = nn.Sequential(network(), nn.LSTM(2, 2))
    held = {"layers": layers, "buffer": torch.zeros(1), "large": torch.zeros(300_000), "history": {"x": []}}
    assert load(made_of(lambda self, x: (change(self, x), x)[1], **held), x=X).keeps_state is keeps_state


def test_a_lazy_module_has_one_instance_since_each_would_draw_its_own_weights(load):
    assert load(nn.LazyLinear(2), input=X).keeps_state


async def test_bfloat16_and_a_parametrised_layer(runtime):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)).bfloat16()
    x = torch.tensor(X).bfloat16()
    async with opened(runtime, model, sample={"input": x}) as compiled:
        result = (await compiled.run({"input": X}))["output"]
    np.testing.assert_array_equal(result, model(x).detach().float().numpy().astype(ml_dtypes.bfloat16), strict=True)


async def test_a_rank_that_varies_takes_samples_of_both(runtime):
    model = made_of(lambda self, *inputs: inputs[0].squeeze())
    async with opened(runtime, model, sample={"x": X[:1]}) as compiled:
        with pytest.raises(ExecutionError, match="with 2 axes, and with 1 for its sample; compile it with a list"):
            await compiled.run({"x": X})
    async with opened(runtime, model, sample=[{"x": X[:1]}, {"x": X}]) as compiled:
        assert [(await compiled.run({"x": x}))["output"].shape for x in (X, X[:1], X[:1, :1])] == [(3, 4), (4,), ()]


@pytest.mark.parametrize(
    ("model", "sample", "error", "words"),
    [
        (nn.Linear(4, 2), None, InvalidRequestError, "Linear is an nn.Module, so it needs a sample"),
        (nn.Linear(4, 2), {"x": X}, InvalidRequestError, r"the sample has \['x'\], and `forward` takes input"),
        (nn.Linear(5, 2), {"input": X}, InvalidRequestError, "fails on its sample: RuntimeError: mat1 and mat2"),
        (nn.Linear(4, 2), {"input": "text"}, InvalidRequestError, "input 'input' is no array of numbers"),
        (nn.Linear(4, 2), [{"input": X}, {"x": X}], InvalidRequestError, "samples differ in the names"),
        (made_of(lambda self, x: "text"), {"x": X}, InvalidModelError, "gives no tensor or number"),
        (made_of(None, lock=threading.Lock()), {"x": X}, InvalidModelError, "cannot be sent to a worker.*lock"),
    ],
)
async def test_what_is_wrong_with_a_module(runtime, model, sample, error, words):
    with pytest.raises(error, match=words):
        await runtime.compile(model, sample=sample)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
async def test_modules_that_pytorch_cannot_pickle_say_what_to_do(runtime):
    with pytest.raises(InvalidModelError, match="pass the program"):
        await runtime.compile(exported(nn.ReLU(), X).module(), sample={"input": X})
    with pytest.raises(InvalidModelError, match="is TorchScript.*nnsched.Function"):
        await runtime.compile(torch.jit.script(nn.ReLU()), sample={"input": X})


@pytest.fixture(scope="module")
def pt2():
    torch.export.save(exported(network().eval(), X), file := io.BytesIO())
    return file.getvalue()


def rewritten(pt2, change):
    """`change` gets a member's name and content, and gives another content, or None to leave it out."""
    with zipfile.ZipFile(io.BytesIO(pt2)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            if (content := change(name, old.read(name))) is not None:
                new.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda name, data: None if "/models/" in name else data, UnsupportedError, "holds no exported program"),
        (lambda name, data: data.replace(b"aten.linear", b"nowhere.linear"), UnsupportedError, "needs nowhere::linear"),
        (lambda name, data: None if name.endswith("weight_0") else data, InvalidModelError, "weight_0"),
    ],
)
async def test_what_is_wrong_with_a_file(runtime, pt2, change, error, words):
    with pytest.raises(error, match=words):
        await runtime.compile(rewritten(pt2, change))


async def test_a_file_without_the_inputs_that_it_was_exported_on(runtime, pt2):
    bare = rewritten(pt2, lambda name, data: b"" if "sample_inputs" in name else data)
    async with opened(runtime, bare) as compiled, opened(runtime, pt2) as original:
        np.testing.assert_array_equal(*[(await each.run({"input": X}))["output"] for each in (compiled, original)])


def test_only_an_exported_program_is_taken_for_one(pt2):
    torch.save(network().state_dict(), checkpoint := io.BytesIO())
    assert TorchDriver.recognise(io.BytesIO(pt2)).runs_code
    for other in checkpoint.getvalue(), pt2[:-100], b"PK\x03\x04", b"":
        assert TorchDriver.recognise(io.BytesIO(other)) is None


def test_finding_the_device_and_recognising_a_file_import_no_torch(tmp_path, pt2):
    (tmp_path / "model.pt2").write_bytes(pt2)
    program = """if True:
        import sys, nnsched
        from nnsched_devices import torch as package
        package.count_gpus = lambda: 0
        device = package.TorchDriver(**package.TorchDriver.discover()["torch-cpu"])
        print(device.status(), "onnx" in device.describe().formats, device.recognise(open("model.pt2", "rb")).name)
        print("torch" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"available False pt2\nFalse\n"


async def test_the_default_device_on_the_cpu_takes_no_onnx(runtime):
    with pytest.raises(UnsupportedError):
        await runtime.compile(RELU, devices=["torch-cpu"])


@pytest.mark.parametrize("form", ["module", "program"])
def test_the_weights_lie_in_the_file(load, tmp_path, form):
    model = network().eval()
    loaded = load(model if form == "module" else exported(model, X), input=X)
    lines = (line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line)
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    weights = list(loaded._runnable.module.parameters())
    assert len(weights) == 6 and all(any(each.data_ptr() in part for part in mapped) for each in weights)


def test_each_model_has_its_own_threads_on_whichever_thread_runs_it(load):
    models = [load(made_of(lambda self: torch.get_num_threads()), threads=count) for count in (3, 1)]
    counts = []
    thread = threading.Thread(target=lambda: counts.extend(each.execute([], [None])[0] for each in models * 2))
    thread.start()
    thread.join()
    assert counts == [3, 1, 3, 1]


@pytest.mark.parametrize("form", ["module", "program"])
def test_an_abort_ends_one_run_and_leaves_no_trace(load, form):
    class Aborting(torch.overrides.TorchFunctionMode):
        """It stands for another thread, which aborts during the first operation."""

        def __torch_function__(self, function, types, arguments=(), options=None):
            if "linear" in str(function):
                layers.append(function)
                loaded.abort()
            return function(*arguments, **(options or {}))

    model, layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))), []
    loaded = load(model if form == "module" else exported(model, X), input=X)
    with pytest.raises(InterruptedError), Aborting():
        loaded.execute([X], [None])
    loaded.abort()
    assert len(layers) < 20 and loaded.survives_errors
    np.testing.assert_allclose(loaded.execute([X], [None])[0], own_answer(model, X), 1e-5, 1e-6)


@pytest.mark.parametrize("reduced", [False, True])
def test_on_a_gpu_tf32_is_used_only_on_request(load, monkeypatch, reduced):
    def forward(self):
        libraries = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
        return [each.fp32_precision == "tf32" for each in libraries]

    fake_cuda.install(monkeypatch)
    on_gpu = [load(made_of(forward), on=torch.device("cpu"), reduced_precision=each) for each in (reduced, not reduced)]
    assert on_gpu[0].execute([], [None] * 3) == [reduced] * 3


@pytest.mark.parametrize("reduced", [False, True])
def test_on_a_gpu_a_model_may_use_pytorchs_older_switches(load, monkeypatch, reduced):
    def forward(self):
        with torch.backends.cudnn.flags(enabled=False):
            return [torch.backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision() == "high"]

    fake_cuda.install(monkeypatch)
    loaded = load(made_of(forward), on=torch.device("cpu"), reduced_precision=reduced)
    assert loaded.execute([], [None] * 2) == [reduced] * 2


def test_on_a_gpu_buffers_stay_there_and_its_faults_are_its_own(load, monkeypatch):
    def forward(self, x):
        if not len(x):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x.mul_(2)

    fake_cuda.install(monkeypatch)
    loaded = load(made_of(forward), on=(device := torch.device("cpu")), x=X[0])
    given, offered, small = (cuda.allocate(driver.ValueInfo("", X.dtype, (size,)), device) for size in (4, 4, 1))
    given.write(X[0])
    assert loaded.execute([given], [offered]) == [offered]
    np.testing.assert_array_equal([given.read() * 2, offered.read(), *loaded.execute([given], [small])], [X[0] * 2] * 3)
    with pytest.raises(nnsched.DeviceLostError, match="out of memory"):
        loaded.execute([X[0, :0]], [None])
    with pytest.raises(UnsupportedError, match="fails on its sample"):  # so that the CPU is tried
        load(nn.Linear(5, 2), on=device, input=X)
