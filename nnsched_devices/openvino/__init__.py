"""OpenVINO, on any of its targets, for its own IR and for ONNX and TFLite models.

It is imported late, unless the machine has a GPU or an NPU to ask about. The import takes longer than all the rest of a
runtime's start, and most programs never use it. So a broken installation may show only in `compile`.

Each worker repacks the weights, so a second one costs that memory again. A step with an input of unknown rank is
compiled by its first request.

What is known of how it differs from the home engines:

- It declines float64, uint32 and uint64, int64 constants beyond int32, and in TFLite all int64 inputs.
- Its integers have 32 bits, it divides them as floats, and it gives a plausible result for an index out of range.
- Quantised models drift with depth: by one unit over three layers, by 8 over an int8 MobileNetV2 with random weights,
  and by up to 16% in MiniLM int8.
- It agrees with LiteRT on MediaPipe's face, hand, pose and selfie models, except for the pose model's mask. There,
  values of up to 1,500 differ by up to 5, as they do between LiteRT's own two sets of kernels, so a race drops it.
- It has faults that only a sample can show. In 2026.5, Tile can give wrong values when its repeats are an input, and
  attributes from recent opsets may be ignored.
"""

import functools
import importlib.metadata
import importlib.util
import mmap
import os
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, Literal

import numpy as np

from nnsched import driver

from .._faults import raise_if_devices_fault, raise_if_out_of_memory
from .._hazards import first_of
from .._memory import checked_memory, part_for_models
from .engine import as_tensor, engine
from .graphs import is_quantised, read, stays_exact, unfuse_reductions
from .ir import IR, LoadedIr, read_ir, version_of
from .step import Step

# It builds kernels for each new shape, of about 125 kB each, and would keep 5,000.
_KERNELS_KEPT = 512
# What float16's 11 bits come to over the layers of a network, as a part of an output's largest value.
_FLOAT16_ERROR = 0.01
# Without one of these, its only target is the CPU: for GPUs, for NPUs, and for either under WSL.
_DEVICE_FILES = "/dev/dri", "/dev/accel", "/dev/dxg"

if not importlib.util.find_spec("openvino"):
    raise ModuleNotFoundError("No module named 'openvino'")


class OpenVinoDriver(driver.Driver):
    def __init__(self, target: str = "CPU", memory: int | None = None) -> None:
        self._memory = checked_memory(memory, is_cpu=target == "CPU")
        available = ["CPU"] if target == "CPU" else self._core.available_devices
        if target not in available and f"{target}.0" not in available:  # they are numbered where there are several
            raise driver.UnsupportedError(f"OpenVINO has no target {target!r}, only {', '.join(available)}")
        self._target = target if target in available else f"{target}.0"

    @classmethod
    def discover(cls) -> Mapping[str, Mapping[str, Any]]:
        """It lists every vendor's OpenCL GPU, but is made for Intel's."""
        if not any(map(os.path.exists, _DEVICE_FILES)):
            return {"openvino": {"target": "CPU"}}
        core = engine().Core()
        return {
            "openvino" if target == "CPU" else f"openvino-{target.lower()}": {"target": target}
            for target in core.available_devices
            if not target.startswith("GPU") or "vendor=0x8086" in core.get_property(target, "DEVICE_ARCHITECTURE")
        }

    @classmethod
    def preload(cls) -> None:
        import onnx  # noqa: F401

        engine()

    def describe(self) -> driver.Description:
        return driver.Description(
            version=_version(),
            type="cpu" if self._target == "CPU" else "gpu" if self._target.startswith("GPU") else "accelerator",
            level=driver.Level.L5,
            extensions=("com.microsoft", "org.openvinotoolkit"),
            formats=("onnx", "tflite", IR),
            tolerance=_FLOAT16_ERROR if self._target.startswith("NPU") else None,
            hardware=None if self._target == "CPU" else self._pci_address(),
            memory=self._memory or part_for_models(self._card_bytes()),
        )

    def status(self) -> Literal["available", "offline"]:
        try:
            is_well = self._target == "CPU" or self._trial(np.array([-1, 2], np.float32))[0].tolist() == [0, 2]
        except RuntimeError:
            is_well = False
        return "available" if is_well else "offline"

    @classmethod
    def recognise(cls, file: BinaryIO) -> driver.WholeFormat | None:
        return None if version_of(file) is None else IR

    def load(self, model: driver.WholeModel, options: driver.PrepareOptions) -> driver.LoadedModel:
        def compile_graph(graph: Any) -> Any:
            try:
                return self._core.compile_model(graph, self._target, self._config(options))
            except RuntimeError as error:
                self._raise_if_at_fault(error)
                raise driver.UnsupportedError(f"OpenVINO cannot compile it for {self._target}: {error}") from None

        return LoadedIr(read_ir(self._core, model), model.shapes, compile_graph, self._raise_if_at_fault)

    def supported_operations(self, model: driver.Model) -> Sequence[bool]:
        # One question settles most models. One for each kind of operation is slower, and finds the culprits.
        whole = model.whole()
        takes_all = whole is not None and self._takes(whole)
        return model.probe(lambda step: stays_exact(step) and (takes_all or self._takes(step)))

    def inexact_operations(self, model: driver.Model) -> Sequence[str | None]:
        # Its integers have 32 bits, and it divides them as floats. It has its own order of ties, and its own rounding.
        differences = first_of(list(driver.Hazard), model)
        if self._target.startswith("NPU"):  # it computes in float16, whatever it is told
            return [each or driver.Hazard.ROUNDING for each in differences]
        return differences

    def prepare(self, model: driver.StepModel, options: driver.PrepareOptions) -> driver.PreparedStep:
        return Step(model, lambda ranks: self._compile(model, ranks, options), self._raise_if_at_fault)

    def cache_files_needed(self) -> tuple[int, int]:
        return 1, 0

    def prepare_to_cache(
        self, model: driver.StepModel, options: driver.PrepareOptions, files: driver.CacheFiles
    ) -> None:
        if all(value.shape is not None for value in model.inputs):  # else only a request can tell what to compile
            with open(files.model[0], "wb", closefd=False) as file:
                file.write(self._compile(model, (0,) * len(model.inputs), options).export_model().getbuffer())

    def prepare_from_cache(self, files: driver.CacheFiles, options: driver.PrepareOptions) -> driver.PreparedStep:
        # It refuses memory that is read-only. A private mapping is shared all the same, as nothing writes to it.
        blob = np.frombuffer(mmap.mmap(files.model[0], 0, access=mmap.ACCESS_COPY), np.uint8)
        load = functools.partial(self._core.import_model, as_tensor(blob), self._target, self._config(options))
        return Step(files, lambda _: load(), self._raise_if_at_fault)

    @functools.cached_property
    def _core(self) -> Any:
        return engine().Core()

    def _raise_if_at_fault(self, error: Exception) -> None:
        if self._target == "CPU":
            raise_if_out_of_memory(error)
        else:
            raise_if_devices_fault(error, self.status)

    @functools.cached_property
    def _trial(self) -> Any:
        ov = engine()
        x = ov.opset13.parameter([2], np.float32)
        return self._core.compile_model(ov.Model([ov.opset13.relu(x)], [x]), self._target)

    def _card_bytes(self) -> int | None:
        """For an integrated GPU, it is the part of the machine's memory that it may use."""
        name, target = "GPU_DEVICE_TOTAL_MEM_SIZE", self._target
        if not target.startswith("GPU") or name not in self._core.get_property(target, "SUPPORTED_PROPERTIES"):
            return None
        return int(self._core.get_property(target, name))

    def _pci_address(self) -> str | None:
        if "DEVICE_PCI_INFO" not in self._core.get_property(self._target, "SUPPORTED_PROPERTIES"):
            return None
        info = self._core.get_property(self._target, "DEVICE_PCI_INFO")
        return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.{info.function:x}"

    def _compile(self, model: driver.StepModel, ranks: tuple[int, ...], options: driver.PrepareOptions) -> Any:
        graph, config = read(self._core, model, ranks), self._config(options)
        if self._target == "CPU":
            unfuse_reductions(graph)
            if is_quantised(graph) and self._saturates:
                config["LP_TRANSFORMS_MODE"] = False  # so that it computes in floats
        return self._core.compile_model(graph, self._target, config)

    @functools.cached_property
    def _saturates(self) -> bool:
        """Without VNNI, it adds pairs of 8-bit products in 16 bits, which they overflow. Trying is the surest test."""
        ov = engine()
        ops, ones = ov.opset13, np.ones((1, 64, 1, 1), np.float32)
        x = ops.parameter(ones.shape, np.float32)
        quantised = ops.fake_quantize(x, *map(np.float32, (0, 1, 0, 1)), 256)
        weights = ops.convert(ops.constant(np.full((16, 64, 1, 1), 127, np.int8)), np.float32)
        y = ops.convolution(quantised, ops.multiply(weights, np.float32(1 / 127)), [1, 1], [0, 0], [0, 0], [1, 1])
        compiled = self._core.compile_model(ov.Model([y], [x]), "CPU", self._config(driver.PrepareOptions()))
        return not np.allclose(compiled(ones)[0], ones.size, rtol=1e-2)

    def _config(self, options: driver.PrepareOptions) -> dict[str, Any]:
        config: dict[str, Any] = {
            "PERFORMANCE_HINT": "LATENCY",
            # Left alone, it picks bfloat16 or float16 wherever the hardware has them.
            "EXECUTION_MODE_HINT": "PERFORMANCE" if options.reduced_precision else "ACCURACY",
        }
        if self._target == "CPU":
            config |= {"INFERENCE_NUM_THREADS": options.threads, "ENABLE_CPU_PINNING": False}
            config["CPU_RUNTIME_CACHE_CAPACITY"] = _KERNELS_KEPT
        return config

    def _takes(self, step: driver.StepModel) -> bool:
        # Inputs of unknown rank get theirs from the first request, so here any rank that works will do.
        guesses = (4, 3, 2, 1) if any(value.shape is None for value in step.inputs) else (0,)
        return any(self._takes_with_rank(step, rank) for rank in guesses)

    def _takes_with_rank(self, step: driver.StepModel, rank: int) -> bool:
        try:
            model = read(self._core, step, (rank,) * len(step.inputs))
            supported = self._core.query_model(model, self._target)
        except Exception:  # its errors share no other base
            return False
        return all(operation.friendly_name in supported for operation in model.get_ops())


def _version() -> str:
    try:
        return importlib.metadata.version("openvino")
    except importlib.metadata.PackageNotFoundError:  # it was installed from an archive
        return str(engine().__version__)
