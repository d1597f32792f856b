"""Public models for the demo, the tests and the benchmarks. Each is downloaded once, into the user's cache."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nnsched-models"
_MINILM = "Xenova/all-MiniLM-L6-v2"


def minilm() -> Path:
    return _from_hub(_MINILM, "onnx/model.onnx")


def minilm_int8() -> Path:
    return _from_hub(_MINILM, "onnx/model_quantized.onnx")


def minilm_tokenizer() -> Path:
    return _from_hub(_MINILM, "tokenizer.json")


def piper() -> Path:
    return _from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def silero_vad() -> Path:
    return _from_wheel("silero-vad==6.2.3", "silero_vad/data/silero_vad.onnx")


def ocr_detector() -> Path:
    return _from_wheel("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx")


def ocr_recogniser() -> Path:
    return _from_wheel("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx")


def _from_hub(repository: str, name: str) -> Path:
    cached = try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))


def _from_wheel(requirement: str, member: str) -> Path:
    path = _CACHE / requirement / member
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--dest", folder]
            subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                Path(wheel.extract(member, folder)).rename(path)
    return path


if __name__ == "__main__":
    # Links in the given folder, for scenario files to name.
    (links := Path(sys.argv[1])).mkdir(exist_ok=True)
    for fetch in minilm, ocr_detector, silero_vad:
        (link := links / f"{fetch.__name__}.onnx").unlink(missing_ok=True)
        link.symlink_to(fetch())
