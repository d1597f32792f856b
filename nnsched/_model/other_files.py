"""What a well-known file is that is neither ONNX nor TFLite, and what to do about it. A driver may yet take it."""

import contextlib
import os
import re
import zipfile
from typing import BinaryIO

_EXPORT = "export its model with torch.export or torch.onnx.export, or compile the module itself with a sample"


def _wrap(engine: str) -> str:
    return f"no installed driver takes that; run {engine} in an nnsched.Function, or install a driver for it"


def _convert(tool: str) -> str:
    return f"no installed driver takes that; convert it to {tool}"


_CHECKPOINT = f"a PyTorch checkpoint; {_EXPORT}"
_TENSORRT = f"a TensorRT engine; compile the ONNX model that it was built from instead, as {_wrap('TensorRT')}"
_SAVED_MODEL = f"a TensorFlow SavedModel; {_convert('TFLite, or to ONNX with tf2onnx')}"
_KERAS = _convert("TFLite or ONNX with Keras's `export`")
_CORE_ML = "a Core ML model, which runs only on Apple's systems; export its source to ONNX"

# By how they begin. An ONNX model that any library wrote begins with 8, the tag of its IR version.
_HEADS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model itself with `git lfs pull`",
    rb"(?s)(\xef\xbb\xbf)?\s*(<\?xml.*?\?>\s*)?(<!--.*?-->\s*)*<net\s": (
        "an OpenVINO IR; no installed driver takes that; install the extra 'openvino' of nnsched"
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--|\?xml)": "an HTML or XML page; the download may have failed",
    rb"\x80[\x02-\x05]": f"a pickle, such as an old PyTorch checkpoint; {_EXPORT}",
    rb'(?s).{4}\0{4}\{\s*"': f"a safetensors file, which has weights but no graph; {_wrap('their model')}",
    rb"GGUF": f"a GGUF file; {_wrap('llama.cpp')}",
    rb"lmgg": f"a ggml file; {_wrap('its engine, such as whisper.cpp,')}",
    rb"\x01HEF": f"a Hailo HEF; {_wrap('HailoRT')}",
    rb"RKNN\0{4}": f"a Rockchip RKNN model; {_wrap('the RKNN runtime')}",
    rb"ftrt": _TENSORRT,
    rb"(?s)[^\x08]...ET\d\d": f"an ExecuTorch program; {_wrap('ExecuTorch')}",
    rb"7767517\s": f"an ncnn model; {_wrap('ncnn')}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras checkpoint; {_KERAS}",
    rb"\x1f\x8b": "a gzip archive; unpack it",
    rb'\s*\{\s*"[ -~]+"\s*:': "JSON",
}
# By a file that they hold.
_ARCHIVES = {
    r"([^/]+/)?(archive_format|serialized_exported_program\.json)": (
        "a PyTorch .pt2 archive; no installed driver takes that; install the extra 'torch' of nnsched"
    ),
    r"[^/]+/constants\.pkl": f"a TorchScript archive; {_wrap('torch.jit.load')}",
    r"[^/]+/data\.pkl": _CHECKPOINT,
    r"model\.weights\.h5": f"a Keras model; {_KERAS}",
}
_FOLDERS = {"saved_model.pb": _SAVED_MODEL, "Manifest.json": _CORE_ML}
_HEAD_BYTES = 512


def describe_file(file: BinaryIO, name: str) -> str | None:
    """Its `name` counts only for the formats that have no mark of their own."""
    head = file.read(_HEAD_BYTES)
    if head.startswith(b"PK\x03\x04"):
        return _describe_archive(file, head)
    if kind := next((kind for pattern, kind in _HEADS.items() if re.match(pattern, head)), None):
        return kind
    if head[4:6] == b'{"':  # Ultralytics puts the length of some JSON, and then that, before its engines
        file.seek(4 + int.from_bytes(head[:4], "little"))
        if file.read(4) == b"ftrt":
            return _TENSORRT
    if name.endswith("saved_model.pb") and head.startswith(b"\x08\x01\x12"):
        return _SAVED_MODEL
    if name.endswith(".mlmodel"):
        return _CORE_ML
    if name.endswith(".bin") and not head.startswith(b"\x08"):
        return "a .bin file, which is likely to be only weights; for an OpenVINO IR, pass the .xml beside it"
    return None


def describe_folder(path: str) -> str:
    kinds = (kind for name, kind in _FOLDERS.items() if os.path.exists(os.path.join(path, name)))
    return next((f"a folder with {kind}" for kind in kinds), "a folder, or directory; pass the model's file")


def _describe_archive(file: BinaryIO, head: bytes) -> str:
    with contextlib.suppress(Exception):  # zipfile's errors share no other base
        names = zipfile.ZipFile(file).namelist()
        kinds = (kind for pattern, kind in _ARCHIVES.items() if any(re.fullmatch(pattern, each) for each in names))
        return next(kinds, "a zip archive; unpack it")
    kind = "a PyTorch checkpoint" if b".pkl" in head else "a zip archive"
    return f"{kind} that is damaged; the download may have failed"
