"""Decode loops, whose key-value cache grows by a token with each request."""

import asyncio
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import nnsched
import real_models
from benchmarks.harness import report
from benchmarks.peers import session

Arrays = dict[str, Any]
# Gets the latest token and its position. Gives the inputs that are not carried.
Turn = Callable[[int, int], Arrays]


async def _compare(name: str, path: Path, turn: Turn, initial: Arrays, *, tokens: int, rounds: int) -> None:
    """Greedy decoding. Both sides ask only for the logits and the cache that grows."""
    carry = {each: each.replace("past_key_values", "present") for each in initial}
    wanted, plain = ["logits", *carry.values()], session(path)

    def by_hand() -> list[int]:
        said, cache = [1], initial
        for position in range(1, tokens + 1):
            logits, *present = plain.run(wanted, turn(said[-1], position) | cache)
            cache = dict(zip(carry, present, strict=True))
            said.append(int(logits[0, -1].argmax()))
        return said

    async with nnsched.Runtime() as runtime:
        model = await runtime.compile(path, outputs=wanted)

        async def with_state() -> list[int]:
            said, state = [1], model.state(carry, initial=initial)
            for position in range(1, tokens + 1):
                result = await model.run(turn(said[-1], position), state=state)
                said.append(int(result["logits"][0, -1].argmax()))
            return said

        ours, theirs = [], []
        for _ in range(rounds + 1):
            await asyncio.sleep(0.1)
            start, expected = time.perf_counter(), by_hand()
            theirs.append(tokens / (time.perf_counter() - start))
            await asyncio.sleep(0.1)
            start, said = time.perf_counter(), await with_state()
            ours.append(tokens / (time.perf_counter() - start))
            assert said == expected
    ratio = statistics.median(one / other for one, other in zip(ours[1:], theirs[1:], strict=True))
    detail = f"{statistics.median(ours[1:]):.1f} tokens a second against {statistics.median(theirs[1:]):.1f}"
    report(f"{name}'s decode loop against plain ONNX Runtime", 100 * ratio, detail, at_least=97, unit="%")


async def whisper_decoding() -> None:
    numbers, decoder = np.random.default_rng(0), session(path := real_models.whisper_decoder())
    (heard,) = session(real_models.whisper_encoder()).run(
        ["last_hidden_state"], {"input_features": numbers.standard_normal((1, 80, 3000), np.float32)}
    )
    past = [each.name for each in decoder.get_inputs() if each.name.startswith("past")]
    given = {"encoder_hidden_states": heard, "input_ids": np.int64([[50258]]), "use_cache_branch": np.array([False])}
    empty = dict.fromkeys(past, np.zeros((1, 6, 0, 64), np.float32))
    first = decoder.run([each.replace("past_key_values", "present") for each in past], given | empty)
    del decoder
    # What stays the same lies in a pool, as the first request's results would. The plain session reads it there too.
    constant = {"encoder_hidden_states": heard} | {
        name: array for name, array in zip(past, first, strict=True) if ".encoder." in name
    }
    for name, array in constant.items():
        constant[name] = nnsched.MemoryPool(array.nbytes).array(array.shape, array.dtype)
        constant[name][...] = array
    constant["use_cache_branch"] = np.array([True])
    initial = {name: array for name, array in zip(past, first, strict=True) if ".decoder." in name}
    turn: Turn = lambda token, _: constant | {"input_ids": np.int64([[token]])}  # noqa: E731
    await _compare("Whisper tiny", path, turn, initial, tokens=64, rounds=15)


async def language_model_decoding() -> None:
    def turn(token: int, position: int) -> Arrays:
        mask = np.ones((1, position), np.int64)
        return {"input_ids": np.int64([[token]]), "attention_mask": mask, "position_ids": np.int64([[position - 1]])}

    names = [f"past_key_values.{layer}.{part}" for layer in range(30) for part in ("key", "value")]
    initial = dict.fromkeys(names, np.zeros((1, 3, 0, 64), np.float32))
    await _compare("SmolLM2", real_models.smollm2(), turn, initial, tokens=64, rounds=7)


BENCHMARKS = [whisper_decoding, language_model_decoding]
