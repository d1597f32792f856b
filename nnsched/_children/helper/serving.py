"""The helper process: loads, places and cuts models, where a stall or a crash harms nobody."""

import contextlib
import functools
import gc
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from nnsched import _model
from nnsched._children.adapter import AdaptedDriver
from nnsched._children.helper.planner import Planner, at_home, presumable
from nnsched._children.helper.recognising import recognise
from nnsched._children.helper.remote_driver import RemoteDriver
from nnsched._children.helper.splitter import SplitContext
from nnsched._errors import DeviceLostError, FilesWantedError, InvalidModelError, InvalidRequestError
from nnsched._memory import values
from nnsched._os import process as linux
from nnsched._os.descriptors import Memfd
from nnsched._planning.setup import DeviceConfig
from nnsched._protocol import messages, questions, to_helper
from nnsched._protocol.channel import BlockingEnd

# What parsing and checking may take: so much, and so many times the file.
_MEMORY, _MEMORY_PER_BYTE = 4 << 30, 4


class HelperLoop:
    """It works on one model at a time, from `Load` until `Forget`."""

    def __init__(self, control_fd: int, reports_fd: int) -> None:
        self._control = BlockingEnd(control_fd, to_helper.Request)
        self._reports = BlockingEnd(reports_fd, questions.Answer | messages.Failure)
        self._answers = iter(self._reports)
        self._descriptors: list[int] = []  # of the loaded model
        self._configs: dict[str, tuple[DeviceConfig, list[int]]] = {}
        self._driver = functools.cache(self._open)
        self._loaded: tuple[_model.View, _model.ModelFile] | None = None
        self._planner: Planner | None = None

    def serve(self) -> None:
        linux.give_way()
        gc.freeze()
        linux.keep_freed_memory()
        for request in self._control:
            try:
                reply = self._handle(request)
            except Exception as error:
                reply = messages.Failure.of(error, InvalidModelError)
            self._control.send(reply)

    def _handle(self, request: to_helper.Request) -> to_helper.Reply:
        match request:
            case DeviceConfig():
                self._configs[request.name] = request, self._take(len(request.descriptor_options))
            case to_helper.Load():
                return self._load(request)
            case to_helper.Validate():
                assert self._loaded is not None
                return to_helper.Validated(_model.requirements(self._loaded[0]))
            case to_helper.Declare():
                assert self._loaded is not None
                model, file = self._loaded
                presumed = presumable(model, request.setup) if request.may_presume else None
                self._planner = Planner(
                    model, SplitContext(file, file.view(), request.setup, self._consult, request.context, presumed)
                )
                return to_helper.Proposed([self._planner.declared()])
            case to_helper.Propose():
                return self._propose(request)
            case to_helper.Expect():
                assert self._planner is not None
                results = self._planner.expected(values.unpack(request.inputs))
                return to_helper.Expected(values.pack(results).tobytes())
            case to_helper.Forget():
                self._forget()
        return messages.Ok()

    def _take(self, count: int) -> list[int]:
        return [self._control.descriptors.popleft() for _ in range(count)]

    def _forget(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
        self._loaded = self._planner = None
        gc.collect()  # a planner has cycles, and holds the model's weights

    def _open(self, device: str) -> AdaptedDriver | RemoteDriver:
        """The helper is sent the configuration only of devices that it may open. The others are asked in a worker."""
        return AdaptedDriver(*self._configs[device]) if device in self._configs else RemoteDriver(self._ask_a_worker)

    def _ask_a_worker(self, question: Memfd) -> questions.Answer | messages.Failure:
        self._reports.send(questions.Consult(), [question.fileno(), self._descriptors[0]])
        answer: questions.Answer | messages.Failure = next(self._answers)
        return answer

    @contextlib.contextmanager
    def _consult(self, device: str) -> Iterator[AdaptedDriver | RemoteDriver]:
        self._reports.send(to_helper.Asking(device))
        try:
            yield self._driver(device)
        except DeviceLostError as error:
            raise DeviceLostError(f"device {device!r}: {error}") from None
        finally:
            self._reports.send(to_helper.Asking(None))

    def _load(self, request: to_helper.Load) -> to_helper.Loaded:
        if self._descriptors:
            self._forget()
        fd, given, *held = self._descriptors = self._take(2 + len(request.held))
        folder = None if request.folder is None else Path(os.fsdecode(request.folder))
        external = _model.ExternalData(folder, dict(zip(request.held, held, strict=True)), can_ask=request.can_ask)
        try:
            data, file = _model.read_model(given, os.fsdecode(request.name)), _model.ModelFile(fd)
            with _model.memory_cap(_MEMORY + _MEMORY_PER_BYTE * len(data)):
                model = _model.load(data, file, external, options=request.options, at_home=at_home)
        except (InvalidModelError, InvalidRequestError):
            # Only now, since asking drivers takes importing them.
            summary = recognise(given, request.devices) if stat.S_ISREG(os.fstat(given).st_mode) else None
            if summary:
                return to_helper.Loaded(summary, {})
            raise
        except FilesWantedError as wanted:
            return to_helper.Loaded(to_helper.Summary("onnx", [], wanted.locations), {})
        self._loaded = model, file
        operations = [node.operation for node in model.graph.nodes if not node.implicit]
        summary = to_helper.Summary(
            model.format, sorted(operations, key=lambda each: each.index), sorted(external.seen)
        )
        return to_helper.Loaded(summary, external.seen)

    def _propose(self, request: to_helper.Propose) -> to_helper.Proposed:
        planner = self._planner
        assert planner is not None
        if request.narrow is not None:
            return to_helper.Proposed([planner.narrow(request.narrow)])
        plans = (
            planner.combined(request.shapes, request.speeds) if request.speeds else planner.by_device(request.shapes)
        )
        return to_helper.Proposed([plan for plan in plans if plan])
