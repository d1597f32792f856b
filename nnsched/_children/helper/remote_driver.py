"""In the helper: stands for a driver that is asked in a worker, as opening its device is dear or would be refused."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nnsched import _model, _wire
from nnsched._os.descriptors import Memfd, write_whole
from nnsched._protocol import messages
from nnsched._protocol.questions import Answer, Operations, Piece, Question
from nnsched.driver import StepModel


class RemoteDriver:
    def __init__(self, ask: Callable[[Memfd], Answer | messages.Failure]) -> None:
        self._ask = ask

    def assess(self, model: _model.Query) -> tuple[list[bool], list[str | None]]:
        (steps, alike), whole = model.distinct(), model.whole()
        operations = Operations(
            format=model.format,
            operations=list(model.operations),
            hazards=list(model.hazards),
            whole=Piece.of(whole) if whole else None,
            pieces=list(map(Piece.of, steps)),
            alike=alike,
        )
        answer = self._answer(Question(operations=operations))
        return answer.supported, answer.differences

    def infer_types(self, model: StepModel) -> list[np.dtype[Any]]:
        return self._answer(Question(untyped=Piece.of(model))).types

    def cache_files_needed(self) -> tuple[int, int]:
        return self._cache_files

    @functools.cached_property
    def _cache_files(self) -> tuple[int, int]:
        return self._answer(Question()).cache_files

    def _answer(self, question: Question) -> Answer:
        file = Memfd("question")
        write_whole(file.fileno(), _wire.encode(question))
        answer = self._ask(file)
        if isinstance(answer, messages.Failure):
            raise answer.error()
        return answer
