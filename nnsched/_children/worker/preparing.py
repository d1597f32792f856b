"""In a worker: compiles steps from their graphs, or into or from cache files."""

import contextlib
import functools
import itertools
import math
import mmap
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from nnsched._children.adapter import AdaptedDriver, Adopt
from nnsched._children.worker.step import AdaptedStep
from nnsched._errors import DeviceLostError
from nnsched._os.descriptors import Descriptor, Memfd, reopen, write_whole
from nnsched._os.held import Stamp, stamp
from nnsched._os.process import keep_freed_memory
from nnsched._planning.plan import Step
from nnsched._protocol import to_worker
from nnsched.driver import CacheFiles, PreparedStep, PrepareOptions, StepModel, WholeModel


class _File(NamedTuple):
    descriptor: Descriptor
    stamp: Stamp | None  # if other programs could write to it


def prepare(driver: AdaptedDriver, request: to_worker.Prepare, descriptors: list[int]) -> Iterator[AdaptedStep | None]:
    """Each step in turn. One that is only saved, or whose source is loaded, gives None."""
    if request.is_source:
        driver.load_source(request.model, descriptors[0], request.options)
        yield None
        return
    if request.whole:
        yield _load_whole(driver, request, request.whole, descriptors)
        return
    remaining, model_file = _files(request, descriptors), []
    weights = memoryview(b"")
    if request.has_model_file:
        model_file = [next(remaining)]
        _check(model_file)
        weights = memoryview(mmap.mmap(model_file[0].descriptor.fileno(), 0, access=mmap.ACCESS_READ))
    for number, step in request.steps.items():
        model_files, data_files = (
            list(itertools.islice(remaining, count)) for count in request.files.get(number, (0, 0))
        )
        exposed = [file for file in [*model_files, *data_files] or model_file if file.stamp]
        options = msgspec.structs.replace(request.options, threads=step.threads)
        recipe = _Recipe(driver, step, options, weights=weights, model_files=model_files, data_files=data_files)
        recipe.adopt = driver.take_source(request.model)
        if request.save:
            recipe.save()
            yield None
        else:
            check = functools.partial(_check, exposed) if exposed else None
            yield AdaptedStep(
                recipe.prepare,
                recipe.model,
                driver.description.level,
                check_files=check,
                is_single_use=step.is_single_use,
                is_at_home=step.is_at_home,
                masks=step.masks if step.is_guest else None,
                padding=step.padding,
            )


def _load_whole(
    driver: AdaptedDriver, request: to_worker.Prepare, whole: to_worker.Whole, descriptors: list[int]
) -> AdaptedStep:
    given = list(itertools.islice(_files(request, descriptors), len(request.contents) + whole.streams))
    files, streams = given[: len(request.contents)], given[len(request.contents) :]
    options = msgspec.structs.replace(request.options, threads=request.steps[0].threads)
    # PyTorch and numpy have no arena, so each run would take new pages for all its values. An idle worker is trimmed.
    keep_freed_memory(1 << 30)

    def load() -> PreparedStep:
        nonlocal options
        # Only the first time is a compile waiting, with its deadline.
        current, options = options, msgspec.structs.replace(options, deadline=math.inf)
        _check(files)
        path, *others = (f"/proc/self/fd/{file.descriptor.fileno()}" for file in files)
        model = WholeModel(
            format=whole.format,
            path=path,
            companions=dict(zip(whole.format.companions, others, strict=True)),
            shapes=whole.shapes,
            streams=tuple(file.descriptor.fileno() for file in streams),
        )
        return driver.load(model, current)

    exposed = [file for file in files if file.stamp]
    check = functools.partial(_check, exposed) if exposed else None
    return AdaptedStep(load, None, driver.description.level, check_files=check)


def _files(request: to_worker.Prepare, descriptors: list[int]) -> Iterator[_File]:
    remaining, contents = iter(descriptors), iter(request.contents)
    while True:
        content = next(contents, None)
        if isinstance(content, bytes):
            file = Memfd("step")
            write_whole(file.fileno(), content)
            yield _File(file, None)
        else:
            yield _File(Descriptor(os.dup(next(remaining))), content)


def _check(files: Sequence[_File]) -> None:
    for file in files:
        if file.stamp and file.stamp != stamp(file.descriptor.fileno()):
            raise DeviceLostError("another program has written to its file in the cache")


class _Recipe:
    """All that it takes to prepare one step, as often as that is needed."""

    adopt: Adopt | None = None  # for the first time, if the engine has loaded the model's source

    def __init__(
        self,
        driver: AdaptedDriver,
        step: Step,
        options: PrepareOptions,
        *,
        weights: memoryview,
        model_files: Sequence[_File],
        data_files: Sequence[_File],
    ) -> None:
        self._driver, self._step, self._options = driver, step, options
        self._model_files, self._data_files = model_files, data_files
        graph = bytes(weights[step.offset : step.offset + step.length])
        assert isinstance(step.format, str)
        self.model = StepModel(
            graph=graph, weights=weights, inputs=step.inputs, outputs=step.outputs, format=step.format
        )

    def save(self) -> None:
        with self._opened(os.O_RDWR) as files:
            self._driver.save(self.model, self._options, files)

    def prepare(self) -> PreparedStep:
        # Only the first time is a compile waiting, with its deadline.
        options, self._options = self._options, msgspec.structs.replace(self._options, deadline=math.inf)
        adopt, self.adopt = self.adopt, None
        adopted = adopt(self.model) if adopt else None
        del adopt  # with the engine's copy of the weights, if it was of no use
        if not self._model_files and not self._data_files:
            return adopted or self._driver.prepare(self.model, options)
        _check([*self._model_files, *self._data_files])
        with self._opened(os.O_RDONLY) as files:
            return self._driver.restore(files, options)

    @contextlib.contextmanager
    def _opened(self, mode: int) -> Iterator[CacheFiles]:
        """Anew, so that the driver has its own position in each, and cannot write what others map."""
        with contextlib.ExitStack() as opened:

            def open_one(file: _File) -> int:
                fd = reopen(file.descriptor.fileno(), mode)
                opened.callback(os.close, fd)
                return fd

            model, data = tuple(map(open_one, self._model_files)), tuple(map(open_one, self._data_files))
            yield CacheFiles(model=model, data=data, inputs=self._step.inputs, outputs=self._step.outputs)
