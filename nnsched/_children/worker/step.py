"""A driver's prepared step, checked against the contract, and kept from passing anything on between requests.

After an abort or an error, the step is prepared again, unless its driver says that it `survives_errors`. OpenVINO, for
one, would answer the next request with the failed one's data. Preparing is dear, so a run that is expected to end
sooner than that would take is left to end rather than aborted.

A guest is refused inputs with NaN or infinity, on which engines differ most; the request then goes to the home engine.
Minus infinity may still come from an earlier step, because attention masks hold it.
"""

import math
import threading
import time
from collections.abc import Callable, Container, Sequence
from typing import Any, cast

import numpy as np

from nnsched._arrays.odd_numbers import has_odd_numbers
from nnsched._children import contract
from nnsched._errors import DeviceLostError, ExecutionError, describe
from nnsched._graph import Interface, Shape
from nnsched._memory.values import INLINE_BYTES, PACKED, pack
from nnsched._planning.padding import Padding
from nnsched._wire import dtype_name
from nnsched.driver import Level, LoadedModel, PreparedStep, StepModel

# Seconds for which an abort may be held back. Well within the time after which an aborted job's worker is killed.
_LONGEST_REPRIEVE = 0.25


class AdaptedStep:
    """After an abort or an error, a step that does not survive those is *spoilt* until it has been prepared again."""

    def __init__(
        self,
        prepare: Callable[[], PreparedStep],
        model: StepModel | None,
        level: Level,
        *,
        check_files: Callable[[], None] | None = None,
        is_single_use: bool = False,
        is_at_home: bool = False,
        masks: Container[str] | None = None,
        padding: Padding | None = None,
    ) -> None:
        """`check_files` raises if the files that the engine has mapped are not what they were.

        Only a guest has `masks`: see `Step`. With no `model`, `prepare` gives a `LoadedModel`, whose word on itself
        becomes `interface`.
        """
        self._masks, self.is_guest = masks, masks is not None
        self._check_files, self._is_single_use, self._is_at_home = check_files, is_single_use, is_at_home
        start = time.monotonic()
        prepared = prepare()
        self._reprieve = min(time.monotonic() - start, _LONGEST_REPRIEVE)
        self._prepared: PreparedStep | None = prepared
        edges = model or contract.interface(cast(LoadedModel, prepared))
        self.interface = edges if isinstance(edges, Interface) else None
        self.keeps_state = self.interface is not None and self.interface.keeps_state
        self.survives_errors = self.keeps_state or getattr(prepared, "survives_errors", False)
        self._prepare = prepare
        self._renewing = threading.Lock()
        self.is_spoilt = False

        self._model = model  # the engine may point into its weights
        self.inputs, self.outputs, self.padding = edges.inputs, edges.outputs, padding
        self.dtype_names = [dtype_name(info.dtype) if info.is_numeric else PACKED for info in self.outputs]
        # These get no shared memory, but a driver may count on an offer for every output whose shape is fixed.
        self.small_and_fixed = [
            (index, shape)
            for index, info in enumerate(self.outputs)
            if info.is_numeric
            and (shape := info.fixed_shape) is not None
            and math.prod(shape) * info.dtype.itemsize <= INLINE_BYTES
        ]
        self.can_abort = level >= Level.L4 and _has_own(prepared, "abort")
        self.is_timed = level >= Level.L3 and _has_own(prepared, "timing")
        # The home engine may give another shape than onnx inferred, and is right. So any offer to it is only a guess.
        doubts_shapes = is_at_home and self.survives_errors
        self._dynamic = [doubts_shapes or output.fixed_shape is None for output in self.outputs]
        self._checked: list[Shape | None] = [None] * len(self.outputs)
        self._takes_guesses = not self.keeps_state  # a wrong one costs a second run
        self._aborted = False
        self._largest_quick = -1  # the most input elements of a run that took less than `_reprieve`
        self._spared_until = -math.inf

    def renew(self) -> None:
        """Prepare it again, if it is spoilt. From any thread, while it is not running."""
        with self._renewing:
            if not self.is_spoilt:
                return
            self._prepared = None  # first, as a device may have no room for both
            try:
                self._prepared = self._prepare()
            except Exception as error:
                raise DeviceLostError(f"the step cannot be prepared again: {describe(error)}") from None
            self.is_spoilt = False

    def execute(self, inputs: Sequence[Any], offers: Sequence[Any]) -> list[Any]:
        """An array for each output, or the buffer that was offered. Those that are not numeric come packed."""
        if self._masks is not None:
            self._refuse_odd_numbers(inputs, self._masks)
        try:
            return self._execute(inputs, offers)
        except MemoryError:
            # After one, ONNX Runtime's arena asks for as much again, for any request.
            self.is_spoilt = not self.keeps_state
            raise
        finally:
            self.is_spoilt |= self._is_single_use
            if self._check_files:
                self._check_files()

    def _refuse_odd_numbers(self, inputs: Sequence[Any], masks: Container[str]) -> None:
        for given, info in zip(inputs, self.inputs, strict=True):
            if has_odd_numbers(given, may_mask=info.name in masks):
                raise ExecutionError(f"{info.name!r} holds NaN or infinity, which only the home engine is given")

    def _execute(self, inputs: Sequence[Any], offers: Sequence[Any]) -> list[Any]:
        self._aborted = False
        if not self._takes_guesses:
            offers = self._without_guesses(offers)
        try:
            given = self._attempt(inputs, offers)
        except (DeviceLostError, MemoryError):
            raise
        except Exception:
            guessed = any(offer is not None and dynamic for offer, dynamic in zip(offers, self._dynamic, strict=True))
            if self._aborted or not guessed:
                raise
            given = self._attempt(inputs, [None] * len(offers))
            # So the guess was to blame. If each wrong one costs a compile, copying is cheaper.
            self._takes_guesses = self.survives_errors
        return self._check(contract.results(given, len(self.outputs)), offers)

    def trim(self) -> None:
        with self._renewing:
            if self._prepared is not None and not self.is_spoilt and _has_own(self._prepared, "trim"):
                self._prepared.trim()

    def memory(self) -> int | None:
        prepared = self._prepared
        return contract.memory(prepared.memory()) if prepared and _has_own(prepared, "memory") else None

    def timing(self, elapsed: float) -> float | None:
        assert self._prepared is not None
        return contract.timing(self._prepared.timing(), elapsed)

    def abort(self) -> None:
        """A run that should end sooner than the step could be prepared again is left to end."""
        self._aborted = True
        with self._renewing:
            if self._prepared is not None and time.monotonic() >= self._spared_until:
                self.is_spoilt = not self.survives_errors
                self._prepared.abort()

    def _attempt(self, inputs: Sequence[Any], offers: Sequence[Any]) -> Sequence[Any]:
        if self.survives_errors:
            assert self._prepared is not None
            return self._prepared.execute(inputs, offers)
        self.renew()
        assert self._prepared is not None
        start, size = time.monotonic(), sum(math.prod(getattr(each, "shape", ())) for each in inputs)
        self._spared_until = start + self._reprieve if size <= self._largest_quick else -math.inf
        try:
            given = self._prepared.execute(inputs, offers)
        except Exception:
            self.is_spoilt = True
            raise
        if time.monotonic() - start < self._reprieve and not self.is_spoilt:
            self._largest_quick = max(size, self._largest_quick)
        return given

    def _without_guesses(self, offers: Sequence[Any]) -> list[Any]:
        pairs = zip(offers, self._dynamic, strict=True)
        return [None if dynamic and isinstance(offer, np.ndarray) else offer for offer, dynamic in pairs]

    def _check(self, results: list[Any], offers: Sequence[Any]) -> list[Any]:
        for index, info in enumerate(self.outputs):
            result = results[index]
            if self.dtype_names[index] == PACKED:
                contract.not_numeric(result, info)
                results[index] = pack(result)
                continue
            if result is None or result is not offers[index]:
                result = results[index] = np.asarray(result)
                if result.dtype != info.dtype:
                    raise contract.breach(f"returned {result.dtype} for {info.name!r}; expected {info.dtype}")
            if not self._is_at_home and result.shape != self._checked[index]:
                contract.shape(tuple(result.shape), info)
                self._checked[index] = result.shape
        return results


def _has_own(prepared: PreparedStep, method: str) -> bool:
    return getattr(type(prepared), method, None) not in (None, getattr(PreparedStep, method))
