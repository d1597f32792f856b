"""What measured placement and the cache gain, and what planning costs."""

import functools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import openvino

import nnsched
import real_models
from benchmarks import peers
from benchmarks.harness import medians, remark, report, tokens
from nnsched import Device, _model
from nnsched._os.descriptors import create_sealable
from nnsched._planning.placement import Candidate, place
from nnsched._planning.steps import form_steps

RACED = ["onnxruntime", "openvino"]
NUMBERS = np.random.default_rng(0)
RESNET = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"
SPEECH = {"input": NUMBERS.integers(3, 60, (1, 40)), "input_lengths": np.array([40]), "scales": np.float32([0, 1, 0])}


def image(*shape: int, name: str = "x") -> dict[str, Any]:
    return {name: NUMBERS.random(shape, np.float32)}


MODELS: dict[str, tuple[Callable[[], Path], dict[str, Any]]] = {
    "MiniLM": (real_models.minilm, tokens(1, 128)),
    "MiniLM int8": (real_models.minilm_int8, tokens(1, 128)),
    "PP-OCR detection": (real_models.ocr_detector, image(1, 3, 320, 320)),
    "PP-OCR recognition": (real_models.ocr_recogniser, image(1, 3, 48, 320)),
    "ResNet-50": (lambda: RESNET, image(1, 3, 224, 224, name="gpu_0/data_0")),
    "Piper": (real_models.piper, SPEECH),
}

_CLASSIFIER = "ch_ppocr_mobile_v2.0_cls_infer.onnx"
SHORT_MODELS: dict[str, tuple[Callable[[], Path], dict[str, Any]]] = {
    "MiniLM on 16 tokens": (real_models.minilm, tokens(1, 16)),
    "PP-OCR detection at 160": (real_models.ocr_detector, image(1, 3, 160, 160)),
    "PP-OCR direction": (lambda: real_models.ocr_detector().with_name(_CLASSIFIER), image(6, 3, 48, 192)),
    "SqueezeNet": (lambda: RESNET.with_name("light_squeezenet.onnx"), image(1, 3, 224, 224, name="data_0")),
    "ShuffleNet": (lambda: RESNET.with_name("light_shufflenet.onnx"), image(1, 3, 224, 224, name="gpu_0/data_0")),
}


async def placement() -> None:
    await _against_the_faster_engine(MODELS)


async def placement_of_short_models() -> None:
    """They take 2 to 8 ms, so the trip to the worker counts."""
    await _against_the_faster_engine(SHORT_MODELS)


async def _against_the_faster_engine(models: Mapping[str, tuple[Callable[[], Path], dict[str, Any]]]) -> None:
    means: dict[tuple[str, str], list[float]] = {}
    async with nnsched.Runtime(RACED, cache_dir=None) as runtime:
        for name, (fetch, inputs) in models.items():
            exact = await runtime.compile(fetch(), sample=inputs)
            with warnings.catch_warnings(action="ignore"):
                reduced = await runtime.compile(fetch(), sample=inputs, reduced_precision=True)
            config = {"PERFORMANCE_HINT": "LATENCY", "EXECUTION_MODE_HINT": "ACCURACY"}
            request = openvino.Core().compile_model(fetch(), "CPU", config).create_infer_request()
            calls = {
                "float32": functools.partial(exact.run, inputs),
                "ONNX Runtime": functools.partial(peers.session(fetch()).run, None, inputs),
                "reduced precision": functools.partial(reduced.run, inputs),
                "OpenVINO": functools.partial(request.infer, inputs, share_inputs=True),
            }
            ms = await medians(calls, rounds=16, repeats=7)
            times = f"ONNX Runtime {ms['ONNX Runtime']:.1f}, OpenVINO {ms['OpenVINO']:.1f}"
            detail = f"{ms['float32']:.1f} ms on {'+'.join(step.device for step in exact.plan.steps)}; {times}"
            is_right = _agree(calls["OpenVINO"]().values(), calls["ONNX Runtime"]())
            best = min(ms["ONNX Runtime"], ms["OpenVINO"]) if is_right else ms["ONNX Runtime"]
            detail += "" if is_right else ", which is wrong"
            report(f"{name} against the faster engine that is right", ms["float32"] / best, detail, at_most=1.1)
            for ours in "float32", "reduced precision":
                for engine in "ONNX Runtime", "OpenVINO":
                    means.setdefault((ours, engine), []).append(ms[ours] / ms[engine])
            await exact.aclose(), await reduced.aclose()
    for (ours, engine), ratios in means.items():
        remark(f"geometric mean in {ours}, against {engine} in float32: {statistics.geometric_mean(ratios):.2f}x")


def _agree(results: Iterable[Any], expected: Iterable[Any]) -> bool:
    pairs = zip(results, expected, strict=True)
    return all(one.shape == other.shape and np.allclose(one, other, rtol=1e-3, atol=1e-4) for one, other in pairs)


async def coverage() -> None:
    """MiniLM int8 is much faster on ONNX Runtime. A Swish of a domain that only OpenVINO knows is put at its end."""
    proto, inputs = onnx.load(real_models.minilm_int8()), tokens(1, 128)
    last = next(node for node in proto.graph.node if proto.graph.output[0].name in node.output)
    proto.graph.node.append(onnx.helper.make_node("Swish", ["before"], [last.output[0]], domain="org.openvinotoolkit"))
    proto.graph.value_info.add(name="before", type=proto.graph.output[0].type)
    proto.opset_import.add(domain="org.openvinotoolkit", version=1)
    last.output[0] = "before"
    async with nnsched.Runtime(["onnxruntime", Device("openvino")], cache_dir=None) as runtime:
        split, whole = await runtime.compile(proto, sample=inputs), await runtime.compile(proto, devices=["openvino"])
        ms = await medians(
            {"split": lambda: split.run(inputs), "whole": lambda: whole.run(inputs)}, rounds=5, repeats=10
        )
    detail = f"{ms['split']:.1f} ms on {'+'.join(step.device for step in split.plan.steps)} against {ms['whole']:.1f}"
    report("a model that the faster device lacks one operation of, split", ms["split"] / ms["whole"], detail, at_most=1)


async def warm_compile() -> None:
    for name in "MiniLM", "PP-OCR detection", "Piper":
        fetch, inputs = MODELS[name]
        for devices, sample in (RACED, inputs), (["onnxruntime"], None):
            seconds = []
            with tempfile.TemporaryDirectory() as folder:
                for _ in "cold", "warm":
                    async with nnsched.Runtime(devices, cache_dir=folder) as runtime:
                        await _start_processes(runtime)
                        start = time.perf_counter()
                        await runtime.compile(fetch(), sample=sample)
                        seconds.append(time.perf_counter() - start)
            ratio, detail = seconds[1] / seconds[0], f"{seconds[1]:.2f} s against {seconds[0]:.2f}"
            if sample:
                report(f"a warm compile of {name} against a cold one", ratio, detail, at_most=0.3)
            else:
                remark(f"on ONNX Runtime alone, where a cold compile measures nothing: {ratio:.2f}x ({detail})")


async def _start_processes(runtime: nnsched.Runtime) -> None:
    for device in {name for name, info in runtime.devices.items() if "onnx" in info.formats} - {"reference"}:
        await runtime.compile(_chain(1), devices=[device], sample={"x": np.ones(4, np.float32)})


def _chain(length: int) -> bytes:
    body = " ".join(f"v{index + 1} = {('Relu', 'Neg')[index % 2]}(v{index})" for index in range(length))
    text = f'<ir_version: 8, opset_import: ["": 17]> chain(float[N] x) => (float[N] v{length}) {{ v0 = Abs(x) {body} }}'
    return onnx.parser.parse_model(text).SerializeToString()


def _load_place_and_cut(read: Callable[[], bytes]) -> None:
    """As the helper process does, in ten stretches on two devices that support everything."""
    with open(create_sealable("model")) as memory:
        model = _model.load(read(), file := _model.ModelFile(memory.fileno()))
        count, cutter = len(model.graph.nodes), model.cutter(file.view())
        candidates = [Candidate(name, 1, lambda: [True] * count) for name in "ab"]
        pins = {position: "ab"[position * 10 // count % 2] for position in range(count)}
        for cut in form_steps(model.graph, place(model.graph, candidates, pins)):
            file.append([cutter.cut(cut.positions, cut.inputs, cut.outputs).graph])


async def planning_time() -> None:
    path, small, large = real_models.piper(), _chain(3000), _chain(30_000)
    calls = {
        "ours": lambda: _load_place_and_cut(path.read_bytes),
        "engine": lambda: peers.session(path),
        "small": lambda: _load_place_and_cut(lambda: small),
        "large": lambda: _load_place_and_cut(lambda: large),
    }
    ms = await medians(calls, rounds=1, repeats=3)
    detail = f"{ms['ours']:.0f} ms against {ms['engine']:.0f}"
    report(
        "loading, placing and cutting Piper against ONNX Runtime's load", ms["ours"] / ms["engine"], detail, at_most=2
    )
    detail = f"{ms['large']:.0f} ms against {ms['small']:.0f}"
    report("the same for 30,000 operations against 3,000", ms["large"] / ms["small"], detail, at_most=15)


BENCHMARKS = placement, placement_of_short_models, coverage, warm_compile, planning_time
