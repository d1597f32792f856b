"""A voice assistant that repeats what it hears, on a machine that also watches a camera and indexes documents:

    python assistant.py clip.wav reply.wav silero_vad.onnx openai/whisper-tiny voice.onnx detector.onnx minilm.onnx

The clip stands for a microphone, and is 16-bit mono at 16 kHz. The voice is one of Piper's, with its .onnx.json beside
it. The detector takes an image "x". Frames and documents here are noise. It needs PyTorch, transformers and piper-tts.
"""

import asyncio
import collections
import itertools
import json
import sys
import time
import wave
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nnsched

RATE, CHUNK, CONTEXT, QUIET_CHUNKS = 16000, 512, 64, 15
FRAMES_A_SECOND, FRESH_FOR = 10, 0.1
Sound = NDArray[np.float32]


class Transcriber:
    """Made once, in a worker. So only that process imports PyTorch."""

    def __init__(self, name: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.processor = transformers.WhisperProcessor.from_pretrained(name)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    def __call__(self, sound: Sound) -> dict[str, Any]:
        features = self.processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = self.model.generate(features, language="en", task="transcribe")
        return {"text": self.processor.decode(tokens[0], skip_special_tokens=True).strip()}


class Answerer:
    """Decides what to say, and spells it in the voice's phonemes. A language model would go here."""

    def __init__(self, numbers: dict[str, list[int]]) -> None:
        from piper.phonemize_espeak import EspeakPhonemizer

        self.numbers, self.phonemiser = numbers, EspeakPhonemizer()

    def __call__(self, text: NDArray[Any]) -> dict[str, Any]:
        sentences = self.phonemiser.phonemize("en-us", f"You said: {text.item()}")
        phonemes = ["^", *(each for sentence in sentences for each in [*sentence, " "] if each in self.numbers), "$"]
        ids = [number for each in phonemes for number in self.numbers[each] + self.numbers["_"]]
        return {"ids": [ids], "lengths": [len(ids)]}


async def listen(vad: nnsched.CompiledModel, sound: Sound) -> Sound:
    """Takes the sound as it would come from a microphone, until someone has spoken and stopped."""
    heard = vad.state({"state": "stateN"}, initial={"state": np.zeros((2, 1, 128), np.float32)})
    padded, began, spoken = np.pad(sound, (CONTEXT, CHUNK)), time.monotonic(), []
    for start in range(0, len(sound), CHUNK):
        await asyncio.sleep(began + (start + CHUNK) / RATE - time.monotonic())
        result = await vad.run({"input": padded[None, start : start + CONTEXT + CHUNK], "sr": RATE}, state=heard)
        if result["output"].item() > 0.5:
            spoken.append(start)
        elif spoken and start - spoken[-1] > QUIET_CHUNKS * CHUNK:
            break
    return sound[max(spoken[0] - 4 * CHUNK, 0) : spoken[-1] + 4 * CHUNK] if spoken else sound[:0]


async def watch(detector: nnsched.CompiledModel, counts: collections.Counter[str]) -> None:
    sensor, began = np.random.default_rng(), time.monotonic()
    for number in itertools.count():
        taken = began + number / FRAMES_A_SECOND
        await asyncio.sleep(taken - time.monotonic())
        try:
            await detector.run({"x": sensor.random((1, 3, 320, 320), np.float32)}, deadline=taken + FRESH_FOR)
            counts["frames in time"] += 1
        except nnsched.DeadlineMissedError:
            counts["frames too late"] += 1


async def index(embedder: nnsched.CompiledModel, counts: collections.Counter[str]) -> None:
    """It would take the whole machine, and gets what the others leave."""
    while True:
        ids = np.random.default_rng().integers(1000, 20000, (4, 128))
        await embedder.run({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids})
        counts["documents indexed"] += len(ids)


async def main(clip: str, reply: str, silero: str, whisper: str, voice: str, detection: str, minilm: str) -> None:
    with wave.open(clip) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            sys.exit(f"{clip} is not 16-bit mono at 16 kHz")
        sound = np.frombuffer(file.readframes(30 * RATE), np.int16) / np.float32(32768)
    settings, text = json.loads(Path(f"{voice}.json").read_text()), {"text": (str, ())}
    transcriber = nnsched.Function(
        Transcriber, args=[whisper], threads=2, inputs={"sound": ("float32", (None,))}, outputs=text
    )
    phonemes = {"ids": ("int64", (1, None)), "lengths": ("int64", (1,))}
    answerer = nnsched.Function(Answerer, args=[settings["phoneme_id_map"]], inputs=text, outputs=phonemes)
    counts = collections.Counter({"frames in time": 0, "frames too late": 0, "documents indexed": 0})

    async with nnsched.Runtime() as runtime, asyncio.TaskGroup() as tasks:
        vad, transcribe, answer, speak, detector, embedder = await asyncio.gather(
            runtime.compile(silero, priority="high"),
            runtime.compile(transcriber),
            runtime.compile(answerer),
            runtime.compile(voice),
            runtime.compile(detection, priority="high"),
            runtime.compile(minilm, priority="low"),
        )
        others = [tasks.create_task(each) for each in (watch(detector, counts), index(embedder, counts))]
        if len(speech := await listen(vad, sound)):
            # All three are submitted at once. Each starts when the one before it has ended, with no word from here.
            with nnsched.defaults(timeout=60):
                heard = transcribe.submit({"sound": speech})
                answered = answer.submit({"text": heard["text"]})
                scales = [settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
                said = speak.submit({"input": answered["ids"], "input_lengths": answered["lengths"], "scales": scales})
            print("heard:", (await heard)["text"].item())
            samples = (await said)["output"].clip(-1, 1)
            with wave.open(reply, "wb") as file:
                file.setparams((1, 2, settings["audio"]["sample_rate"], 0, "NONE", ""))
                file.writeframes(np.int16(samples * 32767).tobytes())
        else:
            print("nobody speaks")
        for each in others:
            each.cancel()
    print("meanwhile:", ", ".join(f"{count} {what}" for what, count in counts.items()))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
