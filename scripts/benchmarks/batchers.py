"""Real texts, and the batchers that one would write by hand for them."""

import asyncio
import collections
import concurrent.futures
import pydoc_data.topics
import re
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

import real_models
from benchmarks import peers

Inputs = dict[str, Any]
_Waiting = tuple[Inputs, asyncio.Future[Any]]


def sentences() -> list[Inputs]:
    """Those of Python's language reference, as MiniLM takes them. Most have 13 to 53 tokens, and a few over 100."""
    tokenizer = tokenizers.Tokenizer.from_file(str(real_models.minilm_tokenizer()))
    tokenizer.padding = tokenizer.truncation = None
    paragraphs = [each.strip("\n") for topic in pydoc_data.topics.topics.values() for each in topic.split("\n\n")]
    prose = [" ".join(each.split()) for each in paragraphs if each[:1].isalpha() and each.endswith(".")]
    texts = dict.fromkeys(sentence for each in prose for sentence in re.split(r"(?<=[.?]) (?=[A-Z])", each))
    encoded = [np.int64([each.ids[:512]]) for each in tokenizer.compile().encode_batch(list(texts))]
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)} for ids in encoded
    ]


class ByHand:
    """Whenever a session is free it takes up to `most` waiting texts, pads them to the longest, and cuts the results.

    One that `sorts` takes all that wait, and orders them by length before it cuts them into batches, as
    sentence-transformers does with a list.
    """

    def __init__(self, model: Path, *, threads: int, most: int, sorts: bool) -> None:
        self._session, self._most, self._sorts = peers.session(model, threads), most, sorts
        self._free = peers.CORES // threads
        self._pool = concurrent.futures.ThreadPoolExecutor(self._free)
        self._waiting: collections.deque[_Waiting] = collections.deque()
        self._sorted: collections.deque[_Waiting] = collections.deque()

    async def run(self, inputs: Inputs) -> Any:
        self._waiting.append((inputs, future := asyncio.get_running_loop().create_future()))
        if self._free:  # after the other callers of this turn of the loop
            future.get_loop().call_soon(self._start)
        return await future

    def _start(self) -> None:
        while self._free and (self._waiting or self._sorted):
            if self._sorts and not self._sorted:
                self._sorted.extend(sorted(self._waiting, key=lambda each: each[0]["input_ids"].size))
                self._waiting.clear()
            queue, self._free = self._sorted or self._waiting, self._free - 1
            batch = [queue.popleft() for _ in range(min(self._most, len(queue)))]
            running = asyncio.get_running_loop().run_in_executor(self._pool, self._infer, [each for each, _ in batch])
            running.add_done_callback(lambda done, batch=batch: self._finish(batch, done.result()))

    def _infer(self, batch: list[Inputs]) -> list[Any]:
        lengths = [inputs["input_ids"].size for inputs in batch]
        padded = {name: np.zeros((len(batch), max(lengths)), np.int64) for name in batch[0]}
        for row, inputs in enumerate(batch):
            for name, array in inputs.items():
                padded[name][row, : array.size] = array[0]
        (states,) = self._session.run(None, padded)
        return [states[row : row + 1, :length] for row, length in enumerate(lengths)]

    def _finish(self, batch: list[_Waiting], results: list[Any]) -> None:
        for (_, future), result in zip(batch, results, strict=True):
            future.set_result(result)
        self._free += 1
        asyncio.get_running_loop().call_soon(self._start)
