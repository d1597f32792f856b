"""Models that only their own engine can read: what nnsched adds to them, and how they share the cores with a camera."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np
import openvino

import nnsched
import real_models
from benchmarks import peers
from benchmarks.functions import Work, camera_beside, in_processes, in_threads
from benchmarks.harness import CannotRunError, medians, report
from benchmarks.planning import image

IMAGE = image(1, 3, 224, 224, name="pixel_values")


@contextlib.contextmanager
def with_pytorch() -> Iterator[None]:
    if not importlib.util.find_spec("torch"):
        raise CannotRunError("PyTorch is not installed")
    with real_models.finding_transformers():
        yield


def eagerly(module: Any, pixel_values: Any) -> Any:
    import torch

    with torch.inference_mode():
        return module(torch.from_numpy(pixel_values)).logits.numpy()


def _make_resnet(threads: int) -> Work:
    import torch

    module = real_models.trained_resnet50()

    def work(pixel_values: Any) -> Any:
        if torch.get_num_threads() != threads:  # each thread has a count of its own
            torch.set_num_threads(threads)
        return eagerly(module, pixel_values)

    return work


async def own_engines(rounds: int = 30) -> None:
    """Each engine is called directly, in this process, with its default threads and at float32."""
    with with_pytorch():
        import torch

        ir, pt2 = real_models.trained_resnet50_ir(), real_models.trained_resnet50_pt2()
        module = real_models.trained_resnet50()
        request = openvino.Core().compile_model(ir, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
        forms = {
            "IR": (ir, lambda: request.infer(IMAGE, share_inputs=True, share_outputs=True)[0]),
            ".pt2": (pt2, functools.partial(eagerly, torch.export.load(pt2).module(), **IMAGE)),
            "a module": (module, functools.partial(eagerly, module, **IMAGE)),
        }
        async with nnsched.Runtime() as runtime:
            on_cpu = [name for name, device in runtime.devices.items() if device.type == "cpu"]
            for form, (source, own) in forms.items():
                async with contextlib.aclosing(await runtime.compile(source, sample=IMAGE, devices=on_cpu)) as model:
                    ms = await medians({"ours": lambda: model.run(IMAGE), "own": own}, rounds=rounds, repeats=3)
                    error = np.abs((await model.run(IMAGE))["logits"] - own()).max()
                detail = f"{ms['ours']:.1f} ms against {ms['own']:.1f}"
                report(f"ResNet-50 as {form} against its own engine", ms["ours"] / ms["own"], detail, at_most=1.05)
                report(
                    "its largest difference from that, in millionths", 1e6 * error, "of a logit", at_most=100, unit=""
                )


async def camera_beside_pytorch(**lengths: Any) -> None:
    """The peers have one thread for each run and a run for each core, which is the most that PyTorch gets done."""
    make = functools.partial(_make_resnet, 1)
    with with_pytorch(), in_threads(make, peers.CORES) as threads, in_processes(make, peers.CORES) as pool:
        others = {"plain threads": threads, "a process pool": pool}
        module = real_models.trained_resnet50()
        await camera_beside("a PyTorch model", module, IMAGE, others, sample=IMAGE, devices=["torch-cpu"], **lengths)


BENCHMARKS = own_engines, camera_beside_pytorch
