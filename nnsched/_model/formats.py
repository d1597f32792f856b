"""From a file to a model of either format, or to a quick word on what the file is instead."""

import mmap
import os
import stat

import msgspec

from nnsched._errors import InvalidModelError, InvalidRequestError, UnsupportedError, refusal
from nnsched._graph import Format, LoadOptions
from nnsched._model import limits, other_files
from nnsched._model.external import ExternalData
from nnsched._model.file import ModelFile
from nnsched._model.onnx.reading.load import load as load_onnx
from nnsched._model.onnx.verbatim import VerbatimView
from nnsched._model.onnx.view import OnnxView
from nnsched._model.ort.view import OrtView
from nnsched._model.view import AtHome, View
from nnsched.driver import PreparedStep, StepModel

_IDENTIFIERS: dict[bytes, Format] = {b"TFL3": "tflite", b"ORTM": "ort"}
_AS_IT_IS = LoadOptions()
Source = bytes | memoryview


def read_model(fd: int, name: str) -> Source:
    """`fd` need not be open for reading. `name` may help to tell what else the file is."""
    status, path = os.fstat(fd), f"/proc/self/fd/{fd}"
    if stat.S_ISDIR(status.st_mode):
        raise InvalidModelError(f"it is {other_files.describe_folder(path)}")
    if not stat.S_ISREG(status.st_mode):
        raise InvalidModelError("it is not a regular file; read it, and pass the bytes")
    try:
        with open(path, "rb") as file:
            head = file.peek(8)[:8]
            kind = other_files.describe_file(file, name) if format_of(head) == "onnx" else None
            if kind:
                raise InvalidModelError(f"it is {kind}")
            _check_size(head, status.st_size)
            return memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | mmap.MAP_POPULATE, mmap.PROT_READ))
    except OSError as error:
        raise refusal("cannot read it", error, InvalidModelError) from None


def _check_size(head: bytes, size: int) -> None:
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
    kind = format_of(source)
    if kind != "tflite":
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
