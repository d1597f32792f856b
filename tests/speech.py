"""Something for the examples to listen to."""

import json
import wave

import numpy as np

import real_models
from tests.graphs import plain_run


def save_clip(path):
    """Piper says "The camera is working today", with two seconds of silence on either side."""
    ids = json.loads(real_models.piper_settings().read_text())["phoneme_id_map"]
    sounds = [number for each in "^ðə kˈæmɹə ɪz wˈɜːkɪŋ tədˈeɪ.$" for number in ids[each] + ids["_"]]  # noqa: RUF001
    inputs = {"input": np.int64([sounds]), "input_lengths": np.int64([len(sounds)]), "scales": np.float32([0, 1.1, 0])}
    said = plain_run(real_models.piper(), inputs)["output"].ravel()
    resampled = np.interp(np.arange(0, len(said), 22050 / 16000), np.arange(len(said)), said)
    with wave.open(str(path), "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes(np.int16(np.pad(resampled, 32000) * 30000).tobytes())
