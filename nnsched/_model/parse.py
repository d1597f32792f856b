"""From a file to a parsed model, or to a quick word on what the file is instead."""

import os
import re
import stat

from google.protobuf.message import DecodeError
from onnx import ModelProto

from nnsched._errors import InvalidModelError, refusal
from nnsched._model import limits

# A model that any library wrote starts with its IR version, which none of these does.
_OTHER_FILES = (
    (rb"version https://git-lfs", "a Git LFS pointer; fetch the model itself with `git lfs pull`"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--|\?xml)",
        "an HTML or XML page; the download may have failed",
    ),
    (rb"(?s)PK\x03\x04.*\.pkl", "a PyTorch checkpoint; export it with torch.onnx.export"),
    (rb"\x80[\x02-\x05]", "a pickle, such as an old PyTorch checkpoint; export it to ONNX"),
    (rb"PK\x03\x04|\x1f\x8b", "a zip or gzip archive, such as a PyTorch or Keras checkpoint"),
    (rb'(?s).{4}\0{4}\{\s*"', "a safetensors file, which has weights but no graph"),
    (rb"(?s).{4}TFL3", "a TFLite model"),
    (rb"(?s).{4}ORTM", "in ONNX Runtime's own format; pass the .onnx file that it was made from"),
    (rb"GGUF", "a GGUF file"),
    (rb"\x89HDF", "an HDF5 file, such as a Keras checkpoint"),
    (rb'\s*\{\s*"[ -~]+"\s*:', "JSON"),
)
_HEAD_BYTES = 512


def read_model(fd: int) -> bytes:
    """`fd` need not be open for reading."""
    status = os.fstat(fd)
    if stat.S_ISDIR(status.st_mode):
        raise InvalidModelError("it is a folder, or directory; pass the model's file")
    if not stat.S_ISREG(status.st_mode):
        raise InvalidModelError("it is not a regular file; read it, and pass the bytes")
    try:
        with open(f"/proc/self/fd/{fd}", "rb") as file:
            _check_head(file.peek(_HEAD_BYTES)[:_HEAD_BYTES], status.st_size)
            return file.read()
    except OSError as error:
        raise refusal("cannot read it", error, InvalidModelError) from None


def _check_head(head: bytes, size: int) -> None:
    for pattern, kind in _OTHER_FILES:
        if not head.startswith(b"\x08") and re.match(pattern, head):
            raise InvalidModelError(f"it is not an ONNX model but {kind}")
    if size > limits.GRAPH_BYTES:
        raise InvalidModelError(f"it has {size} bytes, past the limit of 2 GiB; save weights as external data")


def parse(source: bytes) -> ModelProto:
    if not source:
        raise InvalidModelError("it is empty")
    try:
        proto: ModelProto = ModelProto.FromString(source)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise limits.too_deep() from None
        raise InvalidModelError("it is not an ONNX model, or it is truncated") from None
    if not proto.HasField("graph"):
        raise InvalidModelError("it has no graph: it is not an ONNX model, or it is truncated")
    if not proto.graph.output:
        raise InvalidModelError("it has no outputs")
    if not proto.opset_import and proto.ir_version >= 3:
        raise InvalidModelError("it imports no opset; it may be truncated")
    limits.check_structure(proto)
    return proto
