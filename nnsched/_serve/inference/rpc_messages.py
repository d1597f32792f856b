"""gRPC's messages, to inferences and from their answers."""

import math
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2 as pb

from nnsched import InvalidRequestError
from nnsched._arrays import datatypes
from nnsched._serve.inference import compression, exchange, turns
from nnsched._serve.inference.exchange import MOST_ENVELOPE, Answer, Inference, Parameters, RefusedError, Status
from nnsched._serve.inference.rpc_relay import Relay
from nnsched._serve.inference.service import Service
from nnsched._serve.inference.stock import Claim
from nnsched._serve.inference.transfers import SMALL

_CONTENTS = {
    "BOOL": "bool",
    "INT64": "int64",
    "UINT64": "uint64",
    "FP32": "fp32",
    "FP64": "fp64",
    "BYTES": "bytes",
    **{f"{sign}INT{bits}": f"{sign.lower()}int" for sign in ("", "U") for bits in (8, 16, 32)},
}
_INPUTS, _RAW_CONTENTS = (
    pb.ModelInferRequest.INPUTS_FIELD_NUMBER,
    pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER,
)
_TYPED_CONTENTS = pb.ModelInferRequest.InferInputTensor.CONTENTS_FIELD_NUMBER
COPIES_OF_AN_ANSWER = 2  # ours and the library's, until it has been sent
# The library does not say whether a message is compressed, but none of the protocol's can begin as these do.
_CODINGS = {b"\x1f": "gzip", b"\x78": "deflate"}
_MOST_TYPED = 1 << 24  # bytes, which may take eight times as many once they are parsed
_MOST_FIELDS, _ELEMENTS_A_PIECE = 1 << 13, 1 << 13


async def placed(data: bytes, service: Service, relay: Relay, body: Claim) -> bytes:
    """Unpacked, once it has room."""

    async def chunks() -> AsyncIterator[bytes]:
        for start in range(0, len(data), SMALL):
            yield data[start : start + SMALL]

    with relay.holding(len(data)):
        if coding := _CODINGS.get(data[:1]):
            unpacked = compression.unpacked(chunks(), coding)
            return bytes(await service.bodies.gather(unpacked, body, most=service.options.body_limit))
        if len(data) > body.amount:
            await service.bodies.make_room(body, len(data))
    service.bodies.hold(body, len(data))
    return data


async def parsed(data: bytes, kind: Any) -> Any:
    """Two bytes can stand for a whole message, so a large one is first seen to be mostly tensors."""
    try:
        if len(data) > SMALL:
            await turns.for_long_work()
        if len(data) > MOST_ENVELOPE:
            if kind is not pb.ModelInferRequest:
                raise exchange.envelope_too_large()
            _check_mostly_tensors(data)
        return kind.FromString(data)
    except (DecodeError, IndexError):
        raise InvalidRequestError(f"the message is no {kind.DESCRIPTOR.name}") from None


def _check_mostly_tensors(data: bytes) -> None:
    raw = typed = 0
    for count, (path, size) in enumerate(_fields(data, 0, len(data), ())):
        raw += size if path == (_RAW_CONTENTS,) else 0
        typed += size if path == (_INPUTS, _TYPED_CONTENTS) else 0
        if count > _MOST_FIELDS:
            raise exchange.envelope_too_large()
    if len(data) - raw - typed > MOST_ENVELOPE:
        raise exchange.envelope_too_large()
    if typed > _MOST_TYPED:
        message = f"the inputs' contents have over {_MOST_TYPED} bytes; send them as raw_input_contents"
        raise RefusedError(Status.RESOURCE_EXHAUSTED, message)


def _fields(data: bytes, at: int, end: int, parent: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], int]]:
    """The path and the size of each field of a request, and of each field of its inputs."""
    while at < end:
        tag, at = _varint(data, at)
        path, size = (*parent, tag >> 3), {1: 8, 5: 4}.get(tag & 7, 0)
        if tag & 7 == 0:
            _, at = _varint(data, at)
        elif tag & 7 == 2:
            size, at = _varint(data, at)
        if tag & 7 in (3, 4) or at + size > end:  # the protocol has no groups
            raise DecodeError
        yield path, size
        if path == (_INPUTS,):
            yield from _fields(data, at, at + size, path)
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 127) << 7 * place
        if data[at + place] < 128:
            return value, at + place + 1
    raise DecodeError


async def inference_of(request: Any, service: Service, body: Claim, seconds_left: float | None) -> Inference:
    now = time.monotonic()
    exchange.check_tensors(request.inputs, request.outputs)
    await service.make_room_for_shared((_parameters(each) for each in request.inputs if each.parameters), body)
    inputs, raw = {}, iter(request.raw_input_contents)
    for each in request.inputs:
        subject, shape = f"input {each.name!r}", list(each.shape)
        if "shared_memory_region" in each.parameters:
            inputs[each.name] = service.shared_input(_parameters(each), each.datatype, shape, subject)
        elif not each.HasField("contents") and (data := next(raw, None)) is not None:
            inputs[each.name] = datatypes.from_raw(data, each.datatype, shape, subject)
        else:
            inputs[each.name] = await _from_contents(each, shape, subject)
    if next(raw, None) is not None:
        raise InvalidRequestError("raw_input_contents has more entries than there are inputs without contents")
    return Inference(
        model=request.model_name,
        version=request.model_version,
        id=request.id,
        parameters=_parameters(request),
        inputs=inputs,
        outputs={each.name: _parameters(each) for each in request.outputs},
        received=now,
        deadline=math.inf if seconds_left is None else now + seconds_left,
        swelling=COPIES_OF_AN_ANSWER,
    )


def _parameters(message: Any) -> Parameters:
    chosen = ((name, each, each.WhichOneof("parameter_choice")) for name, each in message.parameters.items())
    return {name: getattr(each, field) for name, each, field in chosen if field}


async def _from_contents(tensor: Any, shape: list[int], subject: str) -> NDArray[Any]:
    dtype, count = datatypes.dtype_for(tensor.datatype, subject), datatypes.count_of(shape, tensor.datatype, subject)
    if tensor.datatype not in _CONTENTS:
        raise InvalidRequestError(f"{subject} is {tensor.datatype}, which can come only in raw_input_contents")
    values = getattr(tensor.contents, f"{_CONTENTS[tensor.datatype]}_contents")
    if len(values) != count:
        raise InvalidRequestError(f"{subject} has {len(values)} elements; its shape {shape} needs {count}")
    flat = np.empty(count, dtype)
    for start in range(0, count, _ELEMENTS_A_PIECE):
        if start:
            await turns.for_long_work()
        piece = values[start : start + _ELEMENTS_A_PIECE]
        try:
            flat[start : start + len(piece)] = datatypes.from_strings(piece, subject) if dtype.kind == "O" else piece
        except OverflowError as error:
            raise InvalidRequestError(f"{subject} has data that is not {tensor.datatype}: {error}") from None
    return flat.reshape(shape)


def fill(response: Any, request: Inference, answer: Answer) -> None:
    response.model_name, response.model_version, response.id = request.model, answer.version, request.id
    for name, value in answer.timing.items():
        response.parameters[name].int64_param = value
    for output in answer.outputs:
        response.outputs.add(name=output.name, datatype=output.datatype, shape=output.array.shape)
        response.raw_output_contents.append(b"" if output.is_in_shared_memory else datatypes.to_raw(output.array))
