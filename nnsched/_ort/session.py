"""ONNX Runtime's InferenceSession, whose model a runtime of nnsched's runs."""

import contextvars
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from nnsched._api import defaults, shared_runtime
from nnsched._api.blocking import BlockingModel, BlockingRuntime, info_of, run_unless
from nnsched._errors import Error, ExecutionCancelledError, UnsupportedError
from nnsched._ort import backend, description, errors, options
from nnsched._ort.binding import IOBinding

_CPU = "CPUExecutionProvider"
_ON_THE_CPU = _CPU, "AzureExecutionProvider"  # the second is in every build, and takes no ordinary operation
_NVIDIA = "CUDAExecutionProvider", "TensorrtExecutionProvider"


class _Loaded(NamedTuple):
    runtime: BlockingRuntime
    model: BlockingModel


class InferenceSession(onnxruntime.InferenceSession):
    """It takes ONNX Runtime's arguments, gives its types and raises its exceptions. Any thread may use it.

    It runs on the runtime of the `patched` that it is made in. Outside one, that is the server if there is one, and
    otherwise a runtime that all the sessions of the process share.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        # Under these two names, as some libraries read them.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if self._model_bytes is not None else os.fsdecode(path_or_bytes)
        if self._model_path is not None and not os.path.exists(self._model_path):
            raise errors.status(errors.NO_SUCH_FILE, f"Load model from {self._model_path} failed. File doesn't exist")
        self._source = path_or_bytes if self._model_path is None else os.path.join(os.getcwd(), self._model_path)
        self._setting = backend.in_force[-1] if backend.in_force else backend.Setting()
        self._options = sess_options or onnxruntime.SessionOptions()
        options.check_session_options(self._options)
        self.set_providers(providers, provider_options)
        if ignored := ", ".join(options.ignored(self._options, kwargs)):
            warnings.warn(
                f"for {self._info.name}, nnsched ignores {ignored}, so results may be rounded otherwise; "
                "to set them, give a runtime or a server a Device with session_options",
                RuntimeWarning,
                stacklevel=2,
            )

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        names = [each if isinstance(each, str) else each[0] for each in providers or ()]
        # ONNX Runtime passes over those that it lacks.
        usable = [name for name in names if name in onnxruntime.get_available_providers() or name in _NVIDIA]
        self._provider = usable[0] if usable and usable[0] not in _ON_THE_CPU else _CPU
        self._overridden: tuple[str, ...] = ()
        self._loaded = self._load()
        self._info = info_of(self._loaded.model)
        self._edges = self._info.inputs | {each.name: each for each in self._info.header.with_default}

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([self._provider, _CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> Any:
        return self._options

    def get_inputs(self) -> list[description.NodeArg]:
        info = self._info
        return [description.node_arg(info, each) for name, each in info.inputs.items() if name not in info.defaults]

    def get_outputs(self) -> list[description.NodeArg]:
        return [description.node_arg(self._info, each) for each in self._info.outputs.values()]

    def get_overridable_initializers(self) -> list[description.NodeArg]:
        return [description.node_arg(self._info, each) for each in self._info.header.with_default]

    def get_modelmeta(self) -> description.ModelMetadata:
        return description.metadata(self._info)

    def end_profiling(self) -> str:
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        return self._run(self._outputs(output_names), self._inputs(input_feed), run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        self._check_complete(input_feed)
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, failure = self._run(self._outputs(output_names), self._inputs(feed), run_options), ""
            except Exception as error:
                results, failure = [], str(error)
            callback(results, user_data, failure)

        # Not in a pool, which would take no more once the main thread has returned.
        threading.Thread(target=contextvars.copy_context().run, args=(work,), name="nnsched-run-async").start()

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        results = self._run(self._outputs(output_names), self._inputs(input_dict_ort_values), run_options)
        return list(map(onnxruntime.OrtValue.ortvalue_from_numpy, results))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        try:
            iobinding.run_with(lambda names, feed: self._run(self._outputs(names), self._inputs(feed), run_options))
        except Error:
            raise
        except Exception as error:  # it has only this class for them here
            raise RuntimeError(f"Error in execution: {error}") from error

    @property
    def _sess(self) -> Any:
        raise AttributeError("this part of ONNX Runtime's session is not there on nnsched")

    def _load(self, overridden: tuple[str, ...] = ()) -> _Loaded:
        try:
            runtime = self._setting.runtime or shared_runtime.shared.get()
            settings = dict(self._setting.compile_options)
            if not settings.keys() & {"devices", "sample", "placement"}:
                settings["devices"] = self._devices(runtime)
            if overridden:
                settings |= {"name": None, "overridable": [*(settings.get("overridable") or ()), *overridden]}
            return _Loaded(runtime, runtime.compile(self._source, **settings))
        except errors.NeedsTheEngineError:
            raise
        except Error as error:
            if isinstance(error, UnsupportedError) and options.has_custom_ops(self._options):
                raise errors.NeedsTheEngineError(f"{error}; give the runtime a Device with custom_ops") from None
            raise errors.translated(error) from None

    def _devices(self, runtime: BlockingRuntime) -> list[str] | None:
        """ONNX Runtime's, so that the answers are the very same."""
        own = {name: info.type for name, info in runtime.devices.items() if info.driver == "onnxruntime"}
        if self._provider in _NVIDIA and "gpu" in own.values():
            return list(own)
        if self._provider != _CPU and self._provider in onnxruntime.get_available_providers():
            raise errors.NeedsTheEngineError(f"nnsched has no device for {self._provider}")
        self._provider = _CPU
        return [name for name, kind in own.items() if kind == "cpu"][:1] or None

    def _outputs(self, names: Sequence[str] | None) -> Sequence[str]:
        if unknown := [name for name in names or () if name not in self._info.outputs]:
            raise errors.status(errors.INVALID_ARGUMENT, f"Invalid output name:{unknown[0]}")
        return names or list(self._info.outputs)

    def _check_complete(self, given: Iterable[str]) -> None:
        inputs, defaulted = self._info.inputs, self._info.defaults
        lacking = [name for name in inputs if name not in given and name not in defaulted]
        if required := [name for name in lacking if inputs[name].kind != "optional"]:
            raise ValueError(f"Required inputs ({required}) are missing from input feed ({list(given)}).")

    def _inputs(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        self._check_complete(feed)
        inputs: dict[str, Any] = {name: None for name, info in self._info.inputs.items() if info.kind == "optional"}
        for name, given in feed.items():
            if (info := self._edges.get(name)) is None:
                raise errors.status(errors.INVALID_ARGUMENT, f"Invalid input name: {name}")
            value = inputs[name] = given.numpy() if isinstance(given, onnxruntime.OrtValue) else given
            if isinstance(value, np.ndarray) and info.is_numeric and value.dtype != info.dtype:
                text = f"Unexpected input data type. Actual: ({value.dtype}) , expected: ({info.dtype}) for {name!r}"
                raise errors.status(errors.INVALID_ARGUMENT, text)
        return inputs

    def _model_for(self, inputs: Mapping[str, Any]) -> BlockingModel:
        """It is loaded again for an input that has been a weight so far, in a forked child, and on another server."""
        loaded = self._loaded
        is_current = self._setting.runtime or loaded.runtime is shared_runtime.shared.get()
        if is_current and inputs.keys() <= loaded.model.inputs.keys():
            return loaded.model
        wanted = dict.fromkeys([*self._overridden, *(name for name in inputs if name not in self._info.inputs)])
        self._loaded = loaded = self._load(overridden := tuple(wanted))
        self._overridden = overridden
        return loaded.model

    def _run(self, names: Sequence[str], inputs: Mapping[str, Any], run_options: Any) -> list[Any]:
        terms = defaults.current.get()
        timeout = None if terms and terms.deadline < math.inf else self._setting.timeout
        try:
            model = self._model_for(inputs)
            if run_options is None:
                result = model.run(inputs, timeout=timeout)
            else:
                options.check_run_options(run_options)
                result = run_unless(lambda: run_options.terminate, model, inputs, timeout=timeout)
        except ExecutionCancelledError:
            raise errors.status(errors.FAIL, "Exiting due to terminate flag being set to true.") from None
        except Error as error:
            raise errors.translated(error) from None
        # Copies, as a result in shared memory would count against a limit, and be shared with a forked child.
        return [np.array(each) if isinstance(each := result[name], np.ndarray) else each for name in names]
