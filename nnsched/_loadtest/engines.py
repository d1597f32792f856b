"""The engines as they come, for the baselines. Nowhere else does one run in the caller's process."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from nnsched import Device, Function, UnsupportedError
from nnsched._api.function import function_target
from nnsched._loadtest.scenario import Stream
from nnsched._loadtest.traffic import Values
from nnsched._os.machine import usable_cores
from nnsched.driver import Driver, PrepareOptions, WholeFormat, WholeModel, find_driver, installed_drivers

Infer = Callable[[Values], Values]


def load(source: object, stream: Stream, devices: Sequence[Device] | None, *, on: str | None, spins: bool) -> Infer:
    """A whole model goes `on` the device that nnsched has put it on, if that is known."""
    if isinstance(source, Function):
        return _on_python(source)
    if not isinstance(source, Path):
        raise UnsupportedError(f"there is none for a {type(source).__name__}; save it as a file")
    with source.open("rb") as file:
        head = file.read(8)
    if head.endswith(b"TFL3"):
        return _on_litert(source, stream.signature)
    # An ONNX file starts with its first field's tag, and ONNX Runtime's own format has an identifier as TFLite does.
    if head.startswith(b"\x08") or head.endswith(b"ORTM") or source.suffix == ".onnx":
        return _on_onnx_runtime(source, stream.outputs, spins=spins)
    for device in _default_devices() if devices is None else devices:
        found = _recognised(source, device) if on in (None, device.name) else None
        if found:
            driver, format = found
            return _on_its_driver(source.absolute(), format, driver(**device.options), stream)
    raise UnsupportedError(f"its device has no driver that can read {source.name} by itself")


def _default_devices() -> Iterator[Device]:
    for driver in installed_drivers():
        with contextlib.suppress(UnsupportedError):  # its engine is not installed
            yield from (
                Device(driver, name=name, **options) for name, options in find_driver(driver).discover().items()
            )


def _on_python(function: Function) -> Infer:
    target, args = function_target(function)
    # An instance may keep state, so it serves one thread at a time.
    lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if isinstance(target, type):
        target, args, lock = target(*args), (), threading.Lock()

    def infer(inputs: Values) -> Values:
        with lock:
            return dict(target(*args, **inputs))

    return infer


def _recognised(path: Path, device: Device) -> tuple[type[Driver], WholeFormat] | None:
    # A driver may lack its engine, or stumble over a file that is none of its business.
    with contextlib.suppress(Exception), path.open("rb") as file:
        kind = find_driver(device.driver) if isinstance(device.driver, str) else device.driver
        format = kind.recognise(file)
        if format:
            return kind, format
    return None


def _on_its_driver(path: Path, format: WholeFormat, driver: Driver, stream: Stream) -> Infer:
    """Nothing else knows how to run a whole model."""
    companions = {suffix: os.fspath(path.with_name(path.stem + suffix)) for suffix in format.companions}
    options = PrepareOptions(threads=usable_cores(), reduced_precision=stream.reduced_precision)
    model = driver.load(WholeModel(format=format, path=os.fspath(path), companions=companions), options)
    lock = threading.Lock()

    def infer(inputs: Values) -> Values:
        given = [np.asarray(inputs[info.name], order="C") for info in model.inputs]
        with lock:  # it runs one request at a time, and may use its outputs' memory again
            results = model.execute(given, [None] * len(model.outputs))
            return {info.name: np.array(each) for info, each in zip(model.outputs, results, strict=True)}

    return infer


def _on_onnx_runtime(path: Path, outputs: Sequence[str] | None, *, spins: bool) -> Infer:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    settings = onnxruntime.SessionOptions()
    if not spins:
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, settings)
    names = list(outputs or (output.name for output in session.get_outputs()))
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def _on_litert(path: Path, signature: str | None) -> Infer:
    from ai_edge_litert.interpreter import Interpreter

    interpreter, lock = Interpreter(os.fspath(path), num_threads=usable_cores()), threading.Lock()
    interpreter.allocate_tensors()
    signatures = list(interpreter.get_signature_list())
    name = signature or ("serving_default" if len(signatures) > 1 else None)
    runner = interpreter.get_signature_runner(name) if signatures else None
    taken = {each["name"]: each["index"] for each in interpreter.get_input_details()}
    given = {each["name"]: each["index"] for each in interpreter.get_output_details()}

    def infer(inputs: Values) -> Values:
        with lock:  # an interpreter serves one thread at a time
            if runner:
                return dict(runner(**inputs))
            for name, index in taken.items():
                interpreter.resize_tensor_input(index, inputs[name].shape)
            interpreter.allocate_tensors()
            for name, index in taken.items():
                interpreter.set_tensor(index, inputs[name])
            interpreter.invoke()
            return {name: interpreter.get_tensor(index) for name, index in given.items()}

    return infer
