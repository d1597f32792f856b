"""From a file to a model of either format, or to a quick word on what the file is instead."""

import mmap
import os
import re
import stat

import msgspec

from nnsched._errors import InvalidModelError, InvalidRequestError, UnsupportedError, refusal
from nnsched._graph import Format, LoadOptions
from nnsched._model import limits
from nnsched._model.external import ExternalData
from nnsched._model.file import ModelFile
from nnsched._model.onnx.reading.load import load as load_onnx
from nnsched._model.onnx.verbatim import VerbatimView
from nnsched._model.onnx.view import OnnxView
from nnsched._model.ort.view import OrtView
from nnsched._model.view import AtHome, View
from nnsched.driver import PreparedStep, StepModel

# An ONNX model that any library wrote starts with its IR version, which none of these does.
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
    (rb"GGUF", "a GGUF file"),
    (rb"\x89HDF", "an HDF5 file, such as a Keras checkpoint"),
    (rb'\s*\{\s*"[ -~]+"\s*:', "JSON"),
)
_HEAD_BYTES = 512
_IDENTIFIERS: dict[bytes, Format] = {b"TFL3": "tflite", b"ORTM": "ort"}
_AS_IT_IS = LoadOptions()
Source = bytes | memoryview


def read_model(fd: int) -> Source:
    """`fd` need not be open for reading."""
    status = os.fstat(fd)
    if stat.S_ISDIR(status.st_mode):
        raise InvalidModelError("it is a folder, or directory; pass the model's file")
    if not stat.S_ISREG(status.st_mode):
        raise InvalidModelError("it is not a regular file; read it, and pass the bytes")
    try:
        with open(f"/proc/self/fd/{fd}", "rb") as file:
            _check_head(file.peek(_HEAD_BYTES)[:_HEAD_BYTES], status.st_size)
            return memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | mmap.MAP_POPULATE, mmap.PROT_READ))
    except OSError as error:
        raise refusal("cannot read it", error, InvalidModelError) from None


def _check_head(head: bytes, size: int) -> None:
    for pattern, kind in _OTHER_FILES:
        if not head.startswith(b"\x08") and format_of(head) == "onnx" and re.match(pattern, head):
            raise InvalidModelError(f"it is not an ONNX or TFLite model but {kind}")
    if not size:
        raise InvalidModelError("it is empty")
    if size > limits.GRAPH_BYTES:
        advice = "; save weights as external data" if format_of(head) == "onnx" else ""
        raise InvalidModelError(f"it has {size} bytes, past the limit of 2 GiB{advice}")


def format_of(source: Source) -> Format:
    return _IDENTIFIERS.get(bytes(source[4:8]), "onnx")


def _no_engine(step: StepModel) -> PreparedStep:
    raise UnsupportedError("there is no engine to ask")


def load(
    source: Source,
    file: ModelFile,
    external: ExternalData | None = None,
    *,
    options: LoadOptions = _AS_IT_IS,
    at_home: AtHome = _no_engine,
) -> View:
    """Parse a model, and hold it to the rules. An ONNX model's weights move into `file`."""
    if (kind := format_of(source)) != "tflite":
        if options.signature is not None:
            raise InvalidRequestError(f"signature is {options.signature!r}, but only TFLite models have signatures")
        if kind == "ort":
            return OrtView(bytes(source), options)
        external = external or ExternalData(None)
        view: View
        if options.verbatim:
            view = VerbatimView(source, file, external, options)
        else:
            view = OnnxView(load_onnx(source, file, external, options=options, at_home=at_home))
        view.header = msgspec.structs.replace(view.header, files=tuple(external.seen))
        return view
    try:
        from nnsched._model.tflite.load import load as load_tflite
        from nnsched._model.tflite.view import TfliteView
    except ImportError as error:
        raise UnsupportedError(f"it is a TFLite model; install the extra 'litert' of nnsched ({error})") from None
    return TfliteView(load_tflite(bytes(source), options, at_home), at_home)
