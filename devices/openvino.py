"""OpenVINO, on any of its targets, for ONNX and TFLite models.

It is imported late. That takes longer than all the rest of a runtime's start, and most programs never use it.
"""

import ctypes
import functools
import importlib.metadata
import importlib.util
import math
import mmap
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nnsched import driver

from ._faults import raise_if_devices_fault, raise_if_out_of_memory
from ._hazards import first_of

_MFD_CLOEXEC = 1
# The external location whose offset the ONNX front end takes as an address in this process.
_IN_MEMORY = "*/_ORT_MEM_ADDR_/*"
# It accepts float64, uint32 and uint64 too, but computes them in float32 and int32 without a word.
_EXACT_TYPES = {np.dtype(name) for name in ("bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32")}
_INT32 = np.iinfo(np.int32)
# Exporters write the ends of int64's range for "no bound". Cutting those to int32's keeps their meaning.
_UNBOUNDED = (1 << 63) - 2
# It builds kernels for each new shape, of about 125 kB each, and would keep 5,000.
_KERNELS_KEPT = 512
_NEVER_FUSED = {"Convolution", "GroupConvolution", "MatMul"}  # into a reduction before them
# Without one of these, its only target is the CPU: for GPUs, for NPUs, and for either under WSL.
_DEVICE_FILES = "/dev/dri", "/dev/accel", "/dev/dxg"

if not importlib.util.find_spec("openvino"):
    raise ModuleNotFoundError("No module named 'openvino'")


@functools.cache
def _ov() -> Any:
    import openvino

    return openvino


class OpenVinoDriver(driver.Driver):
    def __init__(self, target: str = "CPU") -> None:
        available = ["CPU"] if target == "CPU" else self._core.available_devices
        if target not in available and f"{target}.0" not in available:  # they are numbered where there are several
            raise driver.UnsupportedError(f"OpenVINO has no target {target!r}, only {', '.join(available)}")
        self._target = target if target in available else f"{target}.0"

    @classmethod
    def discover(cls) -> Mapping[str, Mapping[str, Any]]:
        """It lists every vendor's OpenCL GPU, but is made for Intel's."""
        if not any(map(os.path.exists, _DEVICE_FILES)):
            return {"openvino": {"target": "CPU"}}
        core = _ov().Core()
        return {
            "openvino" if target == "CPU" else f"openvino-{target.lower()}": {"target": target}
            for target in core.available_devices
            if not target.startswith("GPU") or "vendor=0x8086" in core.get_property(target, "DEVICE_ARCHITECTURE")
        }

    @classmethod
    def preload(cls) -> None:
        import onnx  # noqa: F401

        _ov()

    def describe(self) -> driver.Description:
        return driver.Description(
            version=_version(),
            type="cpu" if self._target == "CPU" else "gpu" if self._target.startswith("GPU") else "accelerator",
            level=driver.Level.L5,
            extensions=("com.microsoft", "org.openvinotoolkit"),
            formats=("onnx", "tflite"),
            hardware=None if self._target == "CPU" else self._pci_address(),
        )

    def status(self) -> Literal["available", "offline"]:
        try:
            is_well = self._target == "CPU" or self._trial(np.array([-1, 2], np.float32))[0].tolist() == [0, 2]
        except RuntimeError:
            is_well = False
        return "available" if is_well else "offline"

    def supported_operations(self, model: driver.Model) -> Sequence[bool]:
        # One question settles most models. One for each kind of operation is slower, and finds the culprits.
        whole = model.whole()
        takes_all = whole is not None and self._takes(whole)
        return model.probe(lambda step: _stays_exact(step) and (takes_all or self._takes(step)))

    def inexact_operations(self, model: driver.Model) -> Sequence[str | None]:
        # Its integers have 32 bits, and it divides them as floats. It has its own order of ties, and its own rounding.
        differences = first_of(list(driver.Hazard), model)
        if self._target.startswith("NPU"):  # it computes in float16, whatever it is told
            return [each or driver.Hazard.ROUNDING for each in differences]
        return differences

    def prepare(self, model: driver.StepModel, options: driver.PrepareOptions) -> driver.PreparedStep:
        return _Step(model, lambda ranks: self._compile(model, ranks, options), self._raise_if_at_fault)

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
        load = functools.partial(self._core.import_model, _tensor(blob), self._target, self._config(options))
        return _Step(files, lambda _: load(), self._raise_if_at_fault)

    @functools.cached_property
    def _core(self) -> Any:
        return _ov().Core()

    def _raise_if_at_fault(self, error: Exception) -> None:
        if self._target == "CPU":
            raise_if_out_of_memory(error)
        else:
            raise_if_devices_fault(error, self.status)

    @functools.cached_property
    def _trial(self) -> Any:
        ov = _ov()
        x = ov.opset13.parameter([2], np.float32)
        return self._core.compile_model(ov.Model([ov.opset13.relu(x)], [x]), self._target)

    def _pci_address(self) -> str | None:
        if "DEVICE_PCI_INFO" not in self._core.get_property(self._target, "SUPPORTED_PROPERTIES"):
            return None
        info = self._core.get_property(self._target, "DEVICE_PCI_INFO")
        return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.{info.function:x}"

    def _compile(self, model: driver.StepModel, ranks: tuple[int, ...], options: driver.PrepareOptions) -> Any:
        graph, config = self._read(model, ranks), self._config(options)
        if self._target == "CPU":
            _unfuse_reductions(graph)
            if _is_quantised(graph) and self._saturates:
                config["LP_TRANSFORMS_MODE"] = False  # so that it computes in floats
        return self._core.compile_model(graph, self._target, config)

    @functools.cached_property
    def _saturates(self) -> bool:
        """Without VNNI, it adds pairs of 8-bit products in 16 bits, which they overflow. Trying is the surest test."""
        ov = _ov()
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
            model = self._read(step, (rank,) * len(step.inputs))
            supported = self._core.query_model(model, self._target)
        except Exception:  # its errors share no other base
            return False
        return all(operation.friendly_name in supported for operation in model.get_ops())

    def _read(self, step: driver.StepModel, ranks: tuple[int, ...]) -> Any:
        """`ranks` has an entry for each input, used where the step leaves the rank open."""
        if step.format == "tflite":
            return _read_tflite(step)
        import onnx

        proto = onnx.ModelProto.FromString(step.graph)
        base = np.frombuffer(step.weights, np.uint8).ctypes.data
        for tensor in proto.graph.initializer:
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = _IN_MEMORY
                elif entry.key == "offset":
                    entry.value = str(base + int(entry.value))
        for value, info, rank in zip(proto.graph.input, step.inputs, ranks, strict=True):
            if info.shape is None and info.kind == "tensor":
                value.type.tensor_type.shape.CopyFrom(onnx.TensorShapeProto(dim=[{}] * rank))
        return self._core.read_model(proto.SerializeToString())


def _version() -> str:
    try:
        return importlib.metadata.version("openvino")
    except importlib.metadata.PackageNotFoundError:  # it was installed from an archive
        return str(_ov().__version__)


def _is_quantised(graph: Any) -> bool:
    narrow = _ov().Type.i8, _ov().Type.u8
    return any(port.element_type in narrow for node in graph.get_ops() for port in node.outputs())


def _unfuse_reductions(graph: Any) -> None:
    """It fuses a reduction with the arithmetic after it, and then reads a constant of several elements wrongly.

    A value that is also an output is not fused. These come after the step's own.
    """
    variable: set[str] = set()
    latest: dict[str, Any] = {}  # for a node that only continues the work of a reduction: that reduction
    exposed = {}
    for node in graph.get_ordered_ops():
        kind, sources = node.get_type_name(), [port.get_source_output() for port in node.inputs()]
        varying = [source.node.name for source in sources if source.node.name in variable]
        if varying or kind == "Parameter":
            variable.add(node.name)
        if varying and kind.startswith("Reduce"):
            latest[node.name] = node
        elif len(varying) == 1 and varying[0] in latest and kind not in _NEVER_FUSED:
            latest[node.name] = reduction = latest[varying[0]]
            constants = (source.partial_shape for source in sources if source.node.name not in variable)
            if any(shape.is_dynamic or math.prod(shape.to_shape()) > 1 for shape in constants):
                exposed[reduction.name] = reduction
    graph.add_results([_ov().opset13.result(reduction) for reduction in exposed.values()])


def _read_tflite(step: driver.StepModel) -> Any:
    # It reads only a path that ends in .tflite. So there is a link, for no longer than the reading takes.
    front_end = _tflite_front_end()
    with open(ctypes.CDLL(None).memfd_create(b"step", _MFD_CLOEXEC), "wb") as file:
        file.write(step.graph)
        file.flush()
        with tempfile.TemporaryDirectory(prefix="nnsched-") as folder:
            os.symlink(f"/proc/self/fd/{file.fileno()}", path := f"{folder}/step.tflite")
            loaded = front_end.load(path)
    model = front_end.convert(loaded)
    for ports, values in (model.inputs, step.inputs), (model.outputs, step.outputs):
        for port, value in zip(ports, values, strict=True):
            if port.element_type.to_dtype() != value.dtype:
                raise ValueError(f"OpenVINO makes {value.name!r} {port.element_type.to_dtype()}, not {value.dtype}")
    return model


@functools.cache
def _tflite_front_end() -> Any:
    return _ov().frontend.FrontEndManager().load_by_framework("tflite")


def _stays_exact(step: driver.StepModel) -> bool:
    if not all(value.kind == "tensor" and value.dtype in _EXACT_TYPES for value in (*step.inputs, *step.outputs)):
        return False
    if step.format == "tflite":  # its constants are out of sight here, and its ranks cannot be set
        return all(value.dtype != np.int64 and value.shape is not None for value in step.inputs)
    import onnx

    constants = [
        onnx.numpy_helper.to_array(tensor)
        for tensor in onnx.ModelProto.FromString(step.graph).graph.initializer
        if tensor.data_type == onnx.TensorProto.INT64 and not tensor.external_data
    ]
    return not any(_too_wide(constant).size for constant in constants)


def _too_wide(array: NDArray[np.int64]) -> NDArray[np.int64]:
    """The values that its 32-bit integer arithmetic would get wrong."""
    wide = array[(array < _INT32.min) | (array > _INT32.max)]
    return wide[(wide > -_UNBOUNDED) & (wide < _UNBOUNDED)]


def _narrowed(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.dtype != np.int64 or not array.size or (_INT32.min <= array.min() and array.max() <= _INT32.max):
        return array
    if (wide := _too_wide(array)).size:
        raise ValueError(f"{name!r} holds {wide[0]}, and OpenVINO computes integers in 32 bits")
    return np.asarray(array.clip(_INT32.min, _INT32.max))


class _Step(driver.PreparedStep):
    # After a cancel or a failure, some nodes of the compiled model have the new shapes while they remember the old
    # ones. A request of the old size then gets the failed one's results. A new infer request does not cure that.
    survives_errors = False

    def __init__(
        self,
        model: driver.StepModel | driver.CacheFiles,
        compile_for: Callable[[tuple[int, ...]], Any],
        raise_if_at_fault: Callable[[Exception], None],
    ) -> None:
        self._model, self._raise_if_at_fault = model, raise_if_at_fault
        self._request: Any = None

        @functools.lru_cache(maxsize=8)
        def variant(ranks: tuple[int, ...]) -> tuple[Any, list[tuple[int, ...] | None], bool]:
            compiled = compile_for(ranks)
            taken = {name for port in compiled.inputs for name in port.names}
            ports = compiled.outputs[: len(model.outputs)]
            return (
                compiled.create_infer_request(),
                [_shape_to_bind(port, taken) for port in ports],
                _has_one_thread(compiled),
            )

        self._variant = variant
        shapes = [value.shape for value in model.inputs if value.shape is not None]
        if len(shapes) == len(model.inputs):
            variant(tuple(map(len, shapes)))

    def execute(self, inputs: Sequence[Any], outputs: Sequence[NDArray[Any] | None]) -> Sequence[Any]:
        try:
            return self._execute(inputs, outputs)
        except RuntimeError as error:
            self._raise_if_at_fault(error)
            raise

    def _execute(self, inputs: Sequence[Any], outputs: Sequence[NDArray[Any] | None]) -> Sequence[Any]:
        request, shapes, has_one_thread = self._variant(tuple(array.ndim for array in inputs))
        self._request = request
        # Some are copies, which the request does not keep alive.
        names = (info.name for info in self._model.inputs)
        given = [np.require(array, requirements="W") for array in map(_narrowed, inputs, names)]
        for index, array in enumerate(given):
            request.set_input_tensor(index, _tensor(array))
        results: list[NDArray[Any] | None] = []
        for index, (shape, offer, info) in enumerate(zip(shapes, outputs, self._model.outputs, strict=True)):
            # A binding lasts, so an output is bound every time or never.
            if shape:
                target = offer if offer is not None and offer.shape == shape else np.empty(shape, info.dtype)
                request.set_output_tensor(index, _tensor(target))
                results.append(target)
            else:
                results.append(None)
        if has_one_thread:  # then `infer` drops every error and cancellation, and leaves the last run's results
            request.start_async()
            request.wait()
        else:
            request.infer(share_outputs=True)
        return [
            request.get_output_tensor(index).data if bound is None else bound for index, bound in enumerate(results)
        ]

    def trim(self) -> None:
        if self._request is not None:
            self._request.get_compiled_model().release_memory()

    def abort(self) -> None:
        if self._request is not None:
            self._request.cancel()


def _has_one_thread(compiled: Any) -> bool:
    """It may have fewer than it was told to use."""
    name = "INFERENCE_NUM_THREADS"
    return name in compiled.get_property("SUPPORTED_PROPERTIES") and compiled.get_property(name) == 1


def _shape_to_bind(port: Any, input_names: set[str]) -> tuple[int, ...] | None:
    """The shape of an output, if it is safe to have the engine write it in place."""
    # It does not check the size of an output that it is given. And where it has dropped an operation that does
    # nothing, one tensor serves two ports: binding the output would then replace an input.
    if not port.partial_shape.is_static or len(port.names) > 1 or port.names & input_names or not all(port.shape):
        return None
    return tuple(port.shape)


def _tensor(array: NDArray[Any]) -> Any:
    return _ov().Tensor(array, shared_memory=bool(array.size and array.ndim))
