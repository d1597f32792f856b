"""ONNX Runtime, on any of its execution providers.

It cannot exchange bfloat16 or narrower types with numpy. So it declines operations with such inputs or outputs, unless
it can run the whole model.

On any provider but the CPU's own:

- An operation that the provider would hand back to the CPU counts as not supported, and the planner cuts around it. The
  exception is cheap arithmetic on sizes, indices and masks, which it does on the host within its own session.
- Steps have guards against silent errors: see `_ort_guards`. An .ort file cannot be given any, so all of it is inexact.
- Integers may have only 32 bits, except on CUDA, so arithmetic on integers that depend on the data is inexact.
- Compiled steps are not cached.

On the CPU, the cache's files hold the repacked weights too, so that workers share those. They take up to twice the
model's size.
"""

import contextlib
import mmap
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime as ort

from nnsched import driver

from ._hazards import first_of, of_other_kernels
from ._memory import checked_memory, part_for_models
from ._ort_builds import rival_builds
from ._ort_options import OwnSettings
from ._ort_providers import CPU, Provider, default_providers
from ._ort_steps import GpuBuffer, Step

# The names of the attributes of If, Loop and Scan, as protobuf spells them.
_BODIES = b"\x0a\x0bthen_branch", b"\x0a\x04body"
_MOST_EMBEDDED = 1 << 24
_LEAST_PREPACKED = 1 << 18
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_NAME_LENGTH = 100
_SIZES = ("", "Shape"), ("", "Size")


class OnnxRuntimeDriver(driver.Driver):
    def __init__(
        self,
        provider: str = CPU,
        index: int = 0,
        provider_options: Mapping[str, Any] | None = None,
        custom_ops: Sequence[str] | str = (),
        session_options: Mapping[str, Any] | None = None,
        memory: int | None = None,
    ) -> None:
        """`index` picks one of the provider's GPUs."""
        # It takes its seed as it is imported, so all the workers of one parent would draw the same numbers.
        ort.set_seed(int.from_bytes(os.urandom(4)))
        # From its second run of a shape, it would take one block beside those of the first. That doubles its working
        # memory, and on the CPU it gains at most 3%.
        self._own = OwnSettings(custom_ops, session_options, defaults={"enable_mem_pattern": provider != CPU})
        self._provider = Provider(provider, index, provider_options)
        self._memory = checked_memory(memory, is_cpu=self._provider.type == "cpu")

    @classmethod
    def discover(cls) -> Mapping[str, Mapping[str, Any]]:
        providers = default_providers()
        found: dict[str, Mapping[str, Any]] = {"onnxruntime": {}}
        for place, provider in enumerate(providers):
            with contextlib.suppress(driver.UnsupportedError):
                index = providers[:place].count(provider)
                cls(provider, index)
                name = f"onnxruntime-{provider.removesuffix('ExecutionProvider').lower()}{index}"
                found[name] = {"provider": provider, "index": index}
        return found

    @classmethod
    def preload(cls) -> None:
        """A process's first session builds the table of all kernels, which workers can share. It starts no thread."""
        rival_builds()
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = 1
        with contextlib.suppress(ImportError, FileNotFoundError):  # a build may leave its examples out
            from onnxruntime.datasets import get_example

            Provider(CPU, 0, None).session(get_example("sigmoid.onnx"), settings)

    def describe(self) -> driver.Description:
        provider = self._provider
        return driver.Description(
            version=self._own.version,
            type=provider.type,
            level=driver.Level.L5,
            # A plug-in's GPU is as often slower than the CPU as faster, so only measuring puts work there.
            capabilities=driver.Capabilities(time=0.2, power=2) if provider.is_nvidia else driver.Capabilities(),
            extensions=("ai.onnx.ml", "com.microsoft"),
            formats=("onnx", "ort"),
            cautions=rival_builds(),
            hardware=provider.hardware,
            exclusive=provider.is_exclusive,
            memory=self._memory or part_for_models(provider.card_bytes),
        )

    def status(self) -> Literal["available", "offline"]:
        return self._provider.status()

    def supported_operations(self, model: driver.Model) -> Sequence[bool]:
        # The kernel registry is wrong about one operation in five. Loading the operation is not.
        if self._provider.is_home:
            return self._supported_at_home(model)
        from ._ort_guards import can_guard

        def is_safe(step: driver.StepModel) -> bool:
            return step.format != "onnx" or can_guard(step.graph, self._provider.most_bytes)

        own = model.probe(lambda step: is_safe(step) and self._takes(step))
        if all(own) or not any(own):
            return own
        # A provider leaves sizes, indices and masks to the host within its session. That costs far less than a cut.
        on_host = model.probe(
            lambda step: _reads_only_indices(step) and is_safe(step) and self._try(step, on_host=True) is not None
        )
        answers = zip(own, on_host, model.operations, strict=True)
        return [one or other or (each.domain, each.type) in _SIZES for one, other, each in answers]

    def _supported_at_home(self, model: driver.Model) -> Sequence[bool]:
        flags = model.probe(self._takes)
        # Narrow values are no obstacle while they stay inside a step.
        if not all(flags) and not all(model.probe(_can_exchange)):
            whole = model.whole()
            if whole and self._takes(whole):
                return [True] * len(flags)
        return flags

    def inexact_operations(self, model: driver.Model) -> Sequence[str | None]:
        provider = self._provider
        if provider.is_home:
            return [None] * len(model.operations)
        if model.format != "onnx":  # which cannot be given guards
            return ["indices that are out of range"] * len(model.operations)
        if provider.has_wide_integers:
            return of_other_kernels(model)
        narrow = first_of(list(driver.Hazard), model)
        if not provider.leaves_integers_to_the_host:
            return narrow
        from ._ort_guards import is_guarded_indexing

        on_device = model.probe(lambda step: _computes_with_integers(step) and self._takes(step))
        answers = zip(narrow, of_other_kernels(model), on_device, model.operations, strict=True)
        return [
            at_worst if is_on_device and not is_guarded_indexing(operation.type) else at_best
            for at_worst, at_best, is_on_device, operation in answers
        ]

    def allocate(self, value: driver.ValueInfo) -> driver.Buffer | None:
        can_hold = self._provider.memory and value.dtype.type.__module__ == "numpy"
        return GpuBuffer(self._provider, value) if can_hold else None

    def infer_types(self, model: driver.StepModel) -> Sequence[np.dtype[Any]] | None:
        session = self._try(model)
        if session is None or not all(output.type.startswith("tensor(") for output in session.get_outputs()):
            return None
        names = [output.type.removeprefix("tensor(").removesuffix(")") for output in session.get_outputs()]
        return [np.dtype({"float": "float32", "string": "object"}.get(name, name)) for name in names]

    def prepare(self, model: driver.StepModel, options: driver.PrepareOptions) -> driver.PreparedStep:
        _check_exchange(model)
        graph, guards = model.graph, None
        if not self._provider.is_home and model.format == "onnx":
            from ._ort_guards import Guards

            guards = Guards(graph, self._provider.most_bytes)
            graph = guards.graph
        session = self._session(graph, model.weights, self._settings(options), reduced=options.reduced_precision)
        step = Step(self._provider, session, model, model.weights, guards)
        step.survives_errors = self._provider.survives_errors
        return step

    def load_source(self, fd: int, options: driver.PrepareOptions) -> Callable[[driver.StepModel], Step | None]:
        """For the CPU, before a model's own file has been cut. Gives what makes that its one step, if they match."""
        settings = self._settings(options)
        settings.add_session_config_entry("session.load_model_format", "ONNX")
        session = self._session(f"/proc/self/fd/{fd}", None, settings)

        def adopt(model: driver.StepModel) -> Step | None:
            _check_exchange(model)
            edges = (session.get_inputs(), model.inputs), (session.get_outputs(), model.outputs)
            is_alike = all({each.name for each in own} == {each.name for each in wanted} for own, wanted in edges)
            return Step(self._provider, session, model, None) if is_alike else None

        return adopt

    def cache_files_needed(self) -> tuple[int, int]:
        # Other providers compile to nodes that cannot be saved.
        return (1, 1) if self._provider.is_home else (0, 0)

    def prepare_to_cache(
        self, model: driver.StepModel, options: driver.PrepareOptions, files: driver.CacheFiles
    ) -> None:
        """The optimised graph, followed by the name under which it looks for its weights, and those weights."""
        _check_exchange(model)
        (graph,), (data,) = files.model, files.data
        if model.format == "ort":  # it is compiled already, and the workers need no copy of it if it is a file
            with open(graph, "wb", closefd=False) as file:
                file.write(model.graph)
            os.ftruncate(data, 1)
            return
        settings, name = self._settings(options), _padded(str(data))
        settings.optimized_model_filepath = f"/proc/self/fd/{graph}"
        settings.add_session_config_entry("session.save_model_format", "ONNX")
        # It would look for a body's weights on disk. So those of such a graph stay inside it, if they are few.
        if not any(field in model.graph for field in _BODIES):
            settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", name)
            if _path_of(data) and len(model.weights) > _LEAST_PREPACKED:
                settings.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
        elif len(model.weights) > _MOST_EMBEDDED:
            return
        self._session(model.graph, model.weights, settings)
        os.pwrite(graph, name.encode(), os.fstat(graph).st_size)
        os.ftruncate(data, os.fstat(data).st_size or 1)  # an empty file cannot be mapped

    def prepare_from_cache(self, files: driver.CacheFiles, options: driver.PrepareOptions) -> driver.PreparedStep:
        if os.pread(files.model[0], 4, 4) == b"ORTM":
            as_it_is = self._settings(options)
            as_it_is.add_session_config_entry("session.load_model_format", "ORT")
            return Step(self._provider, self._session(f"/proc/self/fd/{files.model[0]}", None, as_it_is), files, None)
        with open(files.model[0], "rb", closefd=False) as file:
            saved = file.read()
        graph, name = saved[:-_NAME_LENGTH], saved[-_NAME_LENGTH:]

        def settings() -> Any:
            optimised = self._settings(options)
            optimised.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            return optimised

        # Only from a file that it opens by name does it take the repacked weights. Otherwise each worker has its own.
        path = _path_of(files.data[0])
        if path:
            by_name = settings()
            by_name.add_session_config_entry(_WEIGHTS_FOLDER, str(path.parent))
            with contextlib.suppress(Exception):  # the file has just lost its name
                return Step(
                    self._provider,
                    self._session(graph.replace(name, _padded(path.name).encode()), None, by_name),
                    files,
                    None,
                )
        weights = memoryview(mmap.mmap(files.data[0], 0, access=mmap.ACCESS_READ))
        plain = "w" * _NAME_LENGTH  # older releases do not find a name that starts with "./" in memory
        return Step(
            self._provider,
            self._session(graph.replace(name, plain.encode()), weights, settings(), plain),
            files,
            weights,
        )

    def _settings(self, options: driver.PrepareOptions) -> Any:
        settings = self._own.make_like(options.session) if options.session else self._own.make()
        settings.intra_op_num_threads = options.threads
        # Threads may spin between the operations of a run, but give their cores back when it ends.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        # They also spin as the session is made, by default for 40 ms, which takes cores from the rest of a compile.
        settings.add_session_config_entry("session.intra_op.spin_duration_us", "4000")
        if options.preference is not driver.Preference.LATENCY:
            settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return settings

    def _takes(self, step: driver.StepModel) -> bool:
        return _can_exchange(step) and self._try(step) is not None

    def _try(self, model: driver.StepModel, *, on_host: bool = False) -> Any:
        settings = self._own.make()
        settings.intra_op_num_threads = 1
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.add_session_config_entry("session.disable_prepacking", "1")
        if not (self._provider.is_home or on_host):
            settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        try:
            return self._session(model.graph, model.weights, settings)
        except Exception:  # its errors share no other base
            return None

    def _session(
        self,
        graph: bytes | str,
        data: memoryview | None,
        settings: Any,
        location: str = driver.StepModel.WEIGHTS,
        *,
        reduced: bool = False,
    ) -> Any:
        if data is not None:
            weights = np.frombuffer(data, np.uint8)
            settings.add_external_initializers_from_files_in_memory([location], [weights], [weights.size])
            settings.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        return self._provider.session(graph, settings, reduced=reduced)


def _path_of(fd: int) -> Path | None:
    """None for a file in memory, or one that has been deleted."""
    with contextlib.suppress(OSError):
        path = Path(os.readlink(f"/proc/self/fd/{fd}"))
        if os.path.samestat(path.stat(), os.fstat(fd)) and len(path.name) < _NAME_LENGTH - 1:
            return path
    return None


def _padded(name: str) -> str:
    """The same relative path, at a fixed length, so that one can replace another in a serialised graph."""
    return "." + name.rjust(_NAME_LENGTH - 1, "/")


def _can_exchange(step: driver.StepModel) -> bool:
    """It loads a model with bfloat16 or narrower inputs and outputs, but cannot pass them to or from numpy."""
    return all(value.dtype.type.__module__ == "numpy" for value in (*step.inputs, *step.outputs))


def _check_exchange(step: driver.StepModel) -> None:
    if not _can_exchange(step):
        raise driver.UnsupportedError("it cannot take or give a value of bfloat16 or a narrower type")


def _reads_only_indices(step: driver.StepModel) -> bool:
    return _can_exchange(step) and all(value.dtype in (np.int64, np.int32, np.bool_) for value in step.inputs)


def _computes_with_integers(step: driver.StepModel) -> bool:
    return any("int" in value.dtype.name for value in (*step.inputs, *step.outputs))
