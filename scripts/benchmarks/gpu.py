"""The torch driver on a real GPU."""

import asyncio
import copy
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx.parser

import nnsched
import real_models
from benchmarks import peers
from benchmarks.harness import CannotRunError, closed_loop, medians, open_loop, p99_ms, remark, report, tokens
from benchmarks.planning import image
from benchmarks.whole import IMAGE, eagerly, with_pytorch
from nnsched import Priority


async def gpu() -> None:
    async with nnsched.Runtime(cache_dir=None) as runtime:
        device = next(
            (name for name, info in runtime.devices.items() if (info.driver, info.type) == ("torch", "gpu")), None
        )
        if device is None:
            raise CannotRunError("PyTorch finds no CUDA device")
        remark(runtime.devices[device].version)
        for part in _agreement, _placement, _latency, _recurring_shapes, _priority, _own_models:
            await part(runtime, device)


async def _agreement(runtime: nnsched.Runtime, device: str) -> None:
    for name, path, inputs in (
        ("ResNet-50", real_models.resnet50(), image(1, 3, 224, 224, name="image")),
        ("MiniLM", real_models.minilm(), tokens(2, 128)),
        ("PP-OCR detection", real_models.ocr_detector(), image(1, 3, 320, 320)),
    ):
        expected, wrong = peers.session(path).run(None, inputs), 0
        for placement in lambda _: device, lambda operation: (device, "onnxruntime")[operation.index // 90 % 2]:
            model = await runtime.compile(path, placement=placement)
            for _ in "eager", "captured", "replayed":
                pairs = zip((await model.run(inputs)).values(), expected, strict=True)
                wrong += sum(np.count_nonzero(~np.isclose(*pair, rtol=1e-3, atol=1e-4)) for pair in pairs)
            await model.aclose()
        report(f"elements of {name} that differ from the CPU's", wrong, "whole and cut", at_most=0, unit="")


async def _placement(runtime: nnsched.Runtime, device: str) -> None:
    tiny = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> t (float[4] x) => (float[4] y) {y=Neg(x)}')
    large = real_models.resnet50(), image(8, 3, 224, 224, name="image")
    types = []
    for source, sample in (tiny, image(4)), large:
        model = await runtime.compile(source, sample=sample)
        types.append({runtime.devices[step.device].type for step in model.plan.steps})
        await model.aclose()
    right = (types[0] == {"cpu"}) + (types[1] == {"gpu"})
    report("a tiny model on the CPU, and a large one on the GPU", right, str(types), at_least=2, unit="")


def _frames(runtime: nnsched.Runtime, count: int) -> dict[str, Any]:
    (frames := runtime.empty((count, 3, 224, 224), "float32"))[...] = image(3, 224, 224)["x"]
    return {"image": frames}


async def _latency(runtime: nnsched.Runtime, device: str) -> None:
    model = await runtime.compile(real_models.resnet50(), devices=[device], reduced_precision=True)
    eager, replay = _by_hand((inputs := _frames(runtime, 1))["image"])
    calls = {"ours": functools.partial(model.run, inputs), "eager": eager, "replay": replay}
    ms = await medians(calls, rounds=10, repeats=50)
    detail = ", ".join(f"{name} {value:.2f} ms" for name, value in ms.items())
    report("ResNet-50 against a hand-written CUDA graph", ms["ours"] / ms["replay"], detail, at_most=1.3)
    report("eager PyTorch against that", ms["eager"] / ms["ours"], detail, at_least=2)
    await model.aclose()


async def _recurring_shapes(runtime: nnsched.Runtime, device: str) -> None:
    """More shapes than a step keeps graphs for, so none of them is ever replayed."""
    model, session = await runtime.compile(real_models.minilm(), devices=[device]), peers.session(real_models.minilm())
    texts = [tokens(8, length) for length in range(20, 220, 4)]

    async def ours() -> None:
        for text in texts:
            await model.run(text)

    ms = await medians({"ours": ours, "cpu": lambda: [session.run(None, text) for text in texts]}, rounds=3, repeats=2)
    detail = f"{ms['ours']:.0f} ms for all, {ms['cpu']:.0f} on the CPU"
    report("MiniLM over 50 recurring shapes, against the CPU", ms["ours"] / ms["cpu"], detail, at_most=1)
    await model.aclose()


async def _priority(runtime: nnsched.Runtime, device: str) -> None:
    compile_at = functools.partial(runtime.compile, real_models.resnet50(), devices=[device], reduced_precision=True)
    urgent, background = await compile_at(priority=Priority.HIGH), await compile_at(priority=Priority.LOW)
    frame, batch = _frames(runtime, 1), functools.partial(background.run, _frames(runtime, 128))
    for _ in range(3):
        await urgent.run(frame), await batch()

    async def p99(seconds: int = 10) -> float:
        arrivals = [turn / 100 for turn in range(100 * seconds)]
        return p99_ms([each for each in await open_loop(lambda _: urgent.run(frame), arrivals) if each is not None])

    alone, capacity, start = await p99(), await closed_loop(batch, 2, 3), time.monotonic()
    beside, rate = await asyncio.gather(p99(), closed_loop(batch, 2, 10))
    report("urgent p99 beside saturating work", beside / alone, f"{beside:.2f} ms, {alone:.2f} alone", at_most=1.5)
    remark(f"the background ran {rate:.1f} batches a second for {time.monotonic() - start:.0f} s; {capacity:.1f} alone")


async def _own_models(runtime: nnsched.Runtime, device: str) -> None:
    with with_pytorch():
        import torch

        module = real_models.trained_resnet50()
        expected, on_gpu = eagerly(module, **IMAGE), copy.deepcopy(module).cuda()
        torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "ieee"
        torch.backends.cudnn.benchmark = False

        @torch.inference_mode()
        def eager() -> Any:
            return on_gpu(torch.from_numpy(IMAGE["pixel_values"]).cuda()).logits.cpu().numpy()

        for form, source in ("a module", module), (".pt2", real_models.trained_resnet50_pt2()):
            model = await runtime.compile(source, sample=IMAGE, devices=[device])
            wrong = np.count_nonzero(~np.isclose((await model.run(IMAGE))["logits"], expected, rtol=1e-3, atol=1e-4))
            report(f"logits of ResNet-50 as {form} that differ from the CPU's", wrong, "float32", at_most=0, unit="")
            ms = await medians({"ours": functools.partial(model.run, IMAGE), "eager": eager}, rounds=10, repeats=50)
            detail = f"{ms['ours']:.2f} ms against {ms['eager']:.2f}"
            report(f"ResNet-50 as {form} against eager PyTorch", ms["ours"] / ms["eager"], detail, at_most=1.05)
            await model.aclose()


def _by_hand(frame: Any) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """ResNet-50 in TF32, from `frame` through pinned memory to an array: eagerly, and as a CUDA graph."""
    import torch
    from torch import nn

    def conv(before: int, after: int, size: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)]

    class Block(nn.Module):
        def __init__(self, before: int, width: int, stride: int) -> None:
            super().__init__()
            inner = *conv(before, width, 1), nn.ReLU(True), *conv(width, width, 3, stride), nn.ReLU(True)
            self.main = nn.Sequential(*inner, *conv(width, 4 * width, 1))
            self.short = nn.Sequential(*conv(before, 4 * width, 1, stride) * (before != 4 * width))

        def forward(self, x: Any) -> Any:
            return self.main(x).add_(self.short(x)).relu_()

    widths = [16, *[64] * 3, *[128] * 4, *[256] * 6, *[512] * 3]
    blocks = [Block(4 * last, width, 1 + (64 <= last < width)) for last, width in itertools.pairwise(widths)]
    stem, head = (*conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)), (nn.AvgPool2d(7), nn.Flatten())
    network = nn.Sequential(*stem, *blocks, *head, nn.Linear(2048, 1000)).eval().requires_grad_(False).cuda()
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "tf32"
    torch.backends.cudnn.benchmark = True
    staged, fetched = torch.empty(frame.shape, pin_memory=True), torch.empty((1, 1000), pin_memory=True)
    x, graph = torch.zeros(frame.shape, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(3):
        network(x)
    with torch.cuda.graph(graph):
        y = network(x)

    def run(compute: Callable[[], Any]) -> Any:
        staged.numpy()[...] = frame
        x.copy_(staged, non_blocking=True)
        fetched.copy_(compute(), non_blocking=True)
        torch.cuda.synchronize()
        return fetched.numpy().copy()

    return functools.partial(run, lambda: network(x)), functools.partial(run, lambda: graph.replay() or y)


BENCHMARKS = (gpu,)
