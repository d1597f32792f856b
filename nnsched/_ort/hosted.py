"""Takes the place of ONNX Runtime's native session, behind the engine's own Python class."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as engine

from nnsched._ort import mirrors, options
from nnsched._ort.background import Background
from nnsched._ort.binding import Binding
from nnsched._ort.errors import UnsupportedError
from nnsched._ort.mirrors import Edge
from nnsched._ort.runner import NotHostedError, Runner
from nnsched._os import machine

# What these give is taken from the first plain session, and never changes.
_CONSTANT_METHODS = "is_webgpu_graph_capture_enabled", "get_providers", "get_provider_options", "end_profiling"
_CONSTANT_ATTRIBUTES = "session_options", "get_profiling_start_time_ns"
# Methods that start so change nothing, so a plain session can answer and be freed. Any other keeps it plain for good.
_READ_ONLY = "get_", "create_ortvalue_", "webgpu_context_id"


class HostedSession:
    """`inputs` includes those with a default."""

    def __init__(
        self, first: Any, runner: Runner, *, inputs: Sequence[Edge], outputs: Sequence[Edge], must_be_hosted: bool
    ) -> None:
        self._runner, self._must_be_hosted = runner, must_be_hosted
        self._dtypes, self._outputs = {edge.name: edge.dtype for edge in inputs}, outputs
        self._output_names = {edge.name for edge in outputs}
        self._absent = {edge.name: None for edge in inputs if edge.type.startswith("optional")}
        self._has_numeric_outputs = all(edge.dtype is not None for edge in outputs)
        self.echo = mirrors.echo(inputs)
        for name in filter(functools.partial(hasattr, first), _CONSTANT_METHODS):
            setattr(self, name, _giving(getattr(first, name)()))
        for name in filter(functools.partial(hasattr, first), _CONSTANT_ATTRIBUTES):
            setattr(self, name, getattr(first, name))
        self.session_options: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(engine.InferenceSession, name):
            raise AttributeError(name)
        if name.startswith(_READ_ONLY) or isinstance(getattr(engine.InferenceSession, name), property):
            return getattr(self._runner.plain(), name)
        return getattr(self._leave(f"the program has used its {name}"), name)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle '{engine.__name__}.InferenceSession' object")

    def run(self, names: Any, feed: Any, run_options: Any) -> list[Any]:
        if isinstance(names, Iterable) and not isinstance(names, list | str | bytes):
            names = list(names)  # it may have to be read twice
        try:
            return self._run_hosted(names, feed, run_options)
        except NotHostedError as error:
            reason = str(error)
        results: list[Any] = self._runner.plain().run(names, feed, run_options)
        self._runner.list_as_plain(reason)
        return results

    def run_async(
        self, names: Any, feed: Any, callback: Callable[[list[Any], Any, str], None], user_data: Any, run_options: Any
    ) -> None:
        if self.session_options.intra_op_num_threads == 1 and not self._must_be_hosted:  # the engine refuses that
            self._runner.plain().run_async(names, feed, callback, user_data, run_options)
            return
        names, feed = list(names), dict(feed)
        with contextlib.suppress(engine.InvalidArgument):  # which is for the callback, unlike a failure to convert
            feed = self._converted(feed)

        def work() -> None:
            try:
                results, failure = self.run(names, feed, run_options), ""
            except Exception as error:
                results, failure = [], str(error).split(" : ", 3)[-1]
            callback(results, user_data, failure)

        self._background.start(work)

    def run_with_ort_values(self, feed: Mapping[str, Any], names: Any, run_options: Any) -> Any:
        if not self._has_numeric_outputs:  # only a session can make an OrtValue of anything else
            results = self._runner.plain().run_with_ort_values(feed, names, run_options)
            self._runner.list_as_plain("the program wants OrtValues that are not tensors of numbers")
            return results
        names, wrapped = list(names), {name: onnxruntime.OrtValue(value) for name, value in feed.items()}
        arrays = self._all_outputs(wrapped, run_options)
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
        sources = {mirrors.source_of(name): value._get_c_value() for name, value in values.items()}
        return self._relay.run_with_ort_values(sources, names, None)

    def binding(self) -> Any:
        if self._has_numeric_outputs:
            return Binding(self.echo, self._relay)
        return engine.SessionIOBinding(self._leave("the program binds outputs that are not all tensors of numbers"))

    def run_with_iobinding(self, binding: Any, run_options: Any) -> None:
        if isinstance(binding, Binding):
            binding.run(lambda feed: self._all_outputs(feed, run_options))
        else:
            self._runner.plain().run_with_iobinding(binding, run_options)

    @functools.cached_property
    def _background(self) -> Background:
        """As many threads as the engine's own pool would have."""
        return Background(max(1, (self.session_options.intra_op_num_threads or machine.usable_cores()) - 1))

    @functools.cached_property
    def _relay(self) -> Any:
        return mirrors.relay(self._outputs)

    def _all_outputs(self, feed: Mapping[str, Any], run_options: Any) -> dict[str, Any]:
        names = [edge.name for edge in self._outputs]
        return dict(zip(names, self.run(names, feed, run_options), strict=True))

    def _leave(self, reason: str) -> Any:
        if self._must_be_hosted:
            raise UnsupportedError(reason)
        return self._runner.leave(reason)

    def _run_hosted(self, names: Any, feed: Any, run_options: Any) -> list[Any]:
        try:
            if not isinstance(names, list) or not self._output_names.issuperset(names):
                raise ValueError("it has no such output")
            if run_options is not None:
                options.check_run_options(run_options)
            inputs = self._absent | self._converted(feed)
        except Exception as error:  # the engine's errors share no other base
            if isinstance(error, UnsupportedError) and self._must_be_hosted:
                raise
            raise NotHostedError(str(error)) from None
        return self._runner.run(inputs, names, run_options)

    def _converted(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """As the engine would read them. It takes None for an input that is left out."""
        ready, others = {}, {}
        for name, value in feed.items():
            dtype = self._dtypes.get(name)
            if type(value) is np.ndarray and dtype is not None and value.dtype == dtype:
                ready[name] = value
            elif value is not None:
                others[name] = value
        if others:
            ready.update(zip(others, self.echo.run(list(others), others, None), strict=True))
        return ready


def _giving(answer: Any) -> Callable[[], Any]:
    return lambda: answer
