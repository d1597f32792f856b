"""Runs a session's model on a runtime when it can, and otherwise on a plain session in the program."""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime

from nnsched import _errors
from nnsched._api import defaults
from nnsched._api.blocking import BlockingModel, BlockingRuntime, info_of, run_unless
from nnsched._api.portal import is_on_a_runtimes_thread
from nnsched._api.source import SessionModel
from nnsched._ort import errors, options, runtimes
from nnsched._ort.files import FileChangedError, OpenedModel
from nnsched._ort.green import GREEN, has_green_threads
from nnsched._ort.setting import Setting
from nnsched._os import process

_SECONDS_TO_KEEP_PLAIN = 30  # after its last use, in case another run needs it
# Between tries at being hosted. They are far longer than a worker's, as the plain session serves meanwhile.
_LEAST_WAIT, _MOST_WAIT = 1.0, 600.0
_IN_THE_NEXT_RUN, _NEVER = 0.0, math.inf  # as the time of the next try
_SEEDED = "it has random operations, and the program has called set_seed"
_inside: set[int] = set()  # the threads that are waiting for a runtime


class NotHostedError(Exception):
    """This run is for the plain session. The message says why."""


class Runner:
    """`load` makes a plain session like the `first`, from the model's path or bytes.

    It is hosted while it has a `_model`. Otherwise `_absence` says why not, and `_next_try` when to try again.
    """

    def __init__(
        self,
        first: Any,
        *,
        name: str,
        opened: OpenedModel,
        load: Callable[[str | bytes], Any],
        setting: Setting,
        terms: str,
    ) -> None:
        self._name, self._opened, self._load = name, opened, load
        self._setting, self._terms, self._is_random = setting, terms, False
        self._plain, self._plain_used = first, 0.0
        self._model: BlockingModel | None = None
        self._overridden: tuple[str, ...] = ()
        self._absence, self._next_try, self._wait = "", _IN_THE_NEXT_RUN, _LEAST_WAIT
        self._loading, self._joining = threading.RLock(), threading.Lock()
        _runners.add(self)

    def start(self) -> None:
        """Raises if it can never be hosted. If it only cannot be now, it stays plain until it can."""
        try:
            self._host()
        except (_errors.UnsupportedError, _errors.InvalidModelError, _errors.DeviceLostError) as error:
            raise errors.UnsupportedError(str(error)) from None
        except _errors.InvalidRequestError:  # the caller's options for the compile
            raise
        except Exception as error:
            is_away = isinstance(error, _errors.ClosedError)
            if not is_away and (self._setting.must_be_hosted or not errors.is_of_hosting(error)):
                raise
            self._put_off(error)
            self.list_as_plain(self._absence)

    def run(self, inputs: Mapping[str, Any], names: Sequence[str], run_options: Any) -> list[Any]:
        """Whatever fails here is tried plainly, so that the program gets the engine's own answer or its own error.

        The exceptions are what the caller has asked for: a deadline, an early end, and shelter from a crash.
        """
        # A signal handler or a finalizer may run a session in the middle of another run, or on the runtime's thread.
        thread = threading.get_ident()
        if thread in _inside or is_on_a_runtimes_thread():
            raise NotHostedError("it was run from a signal handler or a finalizer")
        try:
            _inside.add(thread)
            return self._run(inputs, names, run_options)
        finally:
            _inside.discard(thread)

    def _run(self, inputs: Mapping[str, Any], names: Sequence[str], run_options: Any) -> list[Any]:
        in_force = defaults.current.get()
        timeout = None if in_force and in_force.deadline < math.inf else self._setting.timeout
        model = self._model_for(inputs)
        try:
            if run_options is None:
                result = model.run(inputs, timeout=timeout)
            else:
                result = run_unless(lambda: run_options.terminate, model, inputs, timeout=timeout)
        except _errors.ExecutionCancelledError:
            raise errors.terminated() from None
        except (_errors.ClosedError, _errors.WrongLoopError) as error:
            if self._model is model:
                self._model = None
                self._put_off(error)
            raise NotHostedError(str(error)) from None
        except _errors.DeadlineMissedError as error:
            raise errors.as_a_fail(error) from None
        except _errors.DeviceLostError as error:
            if self._setting.is_under_exec:  # the program has not asked for shelter, and knows no such error
                raise NotHostedError(str(error)) from None
            raise errors.as_a_fail(error) from None
        except _errors.Error as error:
            raise NotHostedError(str(error)) from None
        if self._plain and time.monotonic() > self._plain_used + _SECONDS_TO_KEEP_PLAIN:
            self.free_plain()
        unknown = [name for name in names if name not in result]
        if unknown:
            raise NotHostedError(f"its output {unknown[0]!r} was not compiled")
        return [_own(result[name]) for name in names]

    def plain(self) -> Any:
        """The engine's own session, which is loaded again if it has been freed."""
        self._plain_used = time.monotonic()
        with self._loading:
            while (session := self._plain) is None:
                with contextlib.suppress(FileChangedError):  # the next turn reads the copy
                    with self._opened.source() as source:
                        loaded = self._load(source)
                    self._plain = loaded
            return session

    def list_as_plain(self, reason: str) -> None:
        """For `nnsched status`, until the plain session is freed."""
        self._setting.plain_sessions.add(self, self._name, reason)
        if self._plain is None:  # another thread has just hosted the model again, and freed it
            self._setting.plain_sessions.remove(self)

    def leave(self, reason: str) -> Any:
        """Stop being hosted, for good. Gives the plain session."""
        self._model, self._absence, self._next_try = None, reason, _NEVER
        session = self.plain()
        self.list_as_plain(reason)
        return session

    def free_plain(self) -> None:
        """Unless the model is not hosted, and so needs it."""
        if self._model and self._next_try != _NEVER:
            self._plain = None
            self._setting.plain_sessions.remove(self)
            process.give_back_freed_memory()

    def _model_for(self, inputs: Mapping[str, Any]) -> BlockingModel:
        if has_green_threads():  # they were brought in after the session was made
            raise NotHostedError(GREEN)
        if self._is_random and options.is_seeded:  # some operations read the seed at each run
            self.leave(_SEEDED)
        model = self._model
        if model is None and self._next_try == _IN_THE_NEXT_RUN:  # as in a forked child
            with self._joining:
                self._try_to_host()
        elif model is None:
            self._rejoin_in_background()
        elif not inputs.keys() <= model.inputs.keys():  # it overrides what has been a weight so far
            with self._joining:
                wanted = inputs.keys() - model.inputs.keys() - set(self._overridden)
                if wanted:
                    self._overridden, self._model = (*self._overridden, *sorted(wanted)), None
                    self._try_to_host()
        model = self._model
        if model is None:
            raise NotHostedError(self._absence)
        return model

    def _rejoin_in_background(self) -> None:
        """A compile may take seconds, and no run is to wait for that."""

        def rejoin() -> None:
            with self._joining:
                self._try_to_host()

        if time.monotonic() > self._next_try and not self._joining.locked():
            self._next_try = time.monotonic() + self._wait
            with contextlib.suppress(RuntimeError):  # Python is shutting down
                threading.Thread(target=rejoin, name="nnsched-rejoin", daemon=True).start()

    def _try_to_host(self) -> None:
        try:
            if self._model is None:
                self._host()
                self.free_plain()
        except Exception as error:
            if not errors.is_of_hosting(error):
                raise
            self._put_off(error)

    def _put_off(self, error: Exception) -> None:
        # Looking for a server costs little, but a compile that fails may cost much.
        self._wait = _LEAST_WAIT if isinstance(error, _errors.ClosedError) else min(2 * self._wait, _MOST_WAIT)
        self._absence = _errors.describe(error)
        self._next_try = max(self._next_try, time.monotonic() + self._wait)  # so that never stays never

    def _host(self) -> None:
        runtime, given = runtimes.runtime_for(self._setting), dict(self._setting.compile_options)
        if not given.keys() & {"devices", "sample", "placement"}:
            given["devices"] = [_own_engine(runtime)]
        if self._overridden:
            given |= {"name": None, "overridable": [*(given.get("overridable") or ()), *self._overridden]}
        with self._opened.source() as source:
            model = runtime.compile(SessionModel(source, self._terms) if self._setting.is_exact else source, **given)
        header = info_of(model).header
        self._is_random = header.is_random
        if self._is_random and options.is_seeded:
            raise errors.UnsupportedError(_SEEDED)
        self._opened.keep(header.files)
        if self._next_try != _NEVER:
            self._model = model

    def _start_afresh(self) -> None:
        """In a forked child. Freeing a session there would wait for threads that the child lacks."""
        _inherited.append((self._model, self._plain))
        self._loading, self._joining = threading.RLock(), threading.Lock()
        if self._model:
            self._model, self._next_try = None, _IN_THE_NEXT_RUN


def _own_engine(runtime: BlockingRuntime) -> str:
    """The device that gives the same bits as the program's own ONNX Runtime would."""
    own = {name: info for name, info in runtime.devices.items() if (info.driver, info.type) == ("onnxruntime", "cpu")}
    if not own:
        raise errors.UnsupportedError("the runtime has no device for ONNX Runtime on the CPU")
    name, info = next(iter(own.items()))
    version = info.version.partition("+")[0]
    if version != onnxruntime.__version__.partition("+")[0]:
        raise errors.UnsupportedError(f"the program has ONNX Runtime {onnxruntime.__version__}, the server {version}")
    return name


def _own(value: Any) -> Any:
    """A copy, as a result in shared memory would count against a limit, and be shared with a forked child."""
    if isinstance(value, list):
        return list(map(_own, value))
    if isinstance(value, np.ndarray):
        return value if value.flags.owndata else np.array(value)
    return dict(value) if isinstance(value, dict) else value


_runners: weakref.WeakSet[Runner] = weakref.WeakSet()
_inherited: list[object] = []  # what a forked child must never free


def _start_all_afresh() -> None:
    _inside.clear()
    for runner in _runners:
        runner._start_afresh()


os.register_at_fork(after_in_child=_start_all_afresh)
