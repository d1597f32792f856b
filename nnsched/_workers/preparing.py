"""In a worker: compiles steps from their graphs, or into or from cache files."""

import contextlib
import itertools
import mmap
import os
from collections.abc import Iterator

import msgspec

from nnsched._workers import messages
from nnsched._workers.adapter import AdaptedDriver, AdaptedStep
from nnsched.driver import CacheFiles, StepModel


def prepare(driver: AdaptedDriver, request: messages.Prepare, descriptors: list[int]) -> Iterator[AdaptedStep | None]:
    """Each step in turn. One that is only saved gives None."""
    remaining, file = iter(descriptors), None
    for number, code in request.steps.items():
        if file is None and request.has_model_file:
            file = mmap.mmap(next(remaining), 0, access=mmap.ACCESS_READ)
        with contextlib.ExitStack() as opened:
            counts = request.files.get(number, ())
            # Opened anew, so that this worker has its own position in each, and cannot write what others map.
            mode = os.O_RDWR if request.save else os.O_RDONLY
            own = []
            for fd in itertools.islice(remaining, sum(counts)):
                own.append(os.open(f"/proc/self/fd/{fd}", mode))
                opened.callback(os.close, own[-1])
            files = None
            if counts:
                model, data = tuple(own[: counts[0]]), tuple(own[counts[0] :])
                files = CacheFiles(model=model, data=data, inputs=code.inputs, outputs=code.outputs)
            step = _prepare_one(driver, request, code, file, files)
        yield step


def _prepare_one(
    driver: AdaptedDriver,
    request: messages.Prepare,
    code: messages.StepCode,
    file: mmap.mmap | None,
    files: CacheFiles | None,
) -> AdaptedStep | None:
    options = msgspec.structs.replace(request.options, threads=code.threads)
    if files and not request.save:
        return driver.restore(files, options)
    assert file is not None
    graph = file[code.offset : code.offset + code.length]
    model = StepModel(
        graph=graph, weights=memoryview(file), inputs=code.inputs, outputs=code.outputs, format=code.format
    )
    if files is None:
        return driver.prepare(model, options)
    driver.save(model, options, files)
    return None
