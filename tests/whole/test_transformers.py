"""Models from transformers, and the example that has one. scripts/test-transformers runs these."""

import contextlib
import importlib.util
import re
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

import nnsched
import real_models
from tests.speech import save_clip

if not all(map(importlib.util.find_spec, ["torch", "transformers"])):
    pytest.skip("it needs torch, and transformers: run scripts/test-transformers", allow_module_level=True)


def test_the_assistant_example_hears_and_answers(tmp_path):
    save_clip(clip := tmp_path / "clip.wav")
    real_models.piper_settings()
    models = (
        real_models.silero_vad,
        real_models.whisper,
        real_models.piper,
        real_models.ocr_detector,
        real_models.minilm,
    )
    example = Path(__file__).parents[2] / "docs/examples/assistant.py"
    command = [sys.executable, example, clip, reply := tmp_path / "reply.wav", *(fetch() for fetch in models)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    heard, meanwhile = finished.stdout.splitlines()
    assert heard == "heard: The camera is working today."
    in_time, late, _ = map(int, re.findall(r"\d+", meanwhile))
    assert in_time + late
    with wave.open(str(reply)) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        assert 1 < len(sound) / file.getframerate() < 10 and sound.std() > 300


async def test_an_encoder_with_free_axes_as_a_module_and_as_a_program():
    import torch
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    module = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()

    def text(rows, length):
        return {
            "input_ids": torch.randint(50, (rows, length)),
            "attention_mask": torch.ones(rows, length).tril(3).long(),
        }

    free = {name: dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for name in text(1, 1)}
    program = torch.export.export(module, (), text(2, 8), dynamic_shapes=free)
    async with nnsched.Runtime([nnsched.Device("torch", target="cpu")]) as runtime:
        for source in module, program:
            async with contextlib.aclosing(await runtime.compile(source, sample=text(2, 8))) as model:
                assert not model.plan.steps[0].keeps_state
                for inputs in text(3, 20), text(2, 5):
                    result, expected = await model.run(inputs), module(**inputs)
                    assert list(result) == list(expected) == ["last_hidden_state", "pooler_output"]
                    for name, value in expected.items():
                        np.testing.assert_allclose(result[name], value.detach(), 1e-4, 1e-5)
