"""gRPC's messages, to inferences and from their answers."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2 as pb

from nnsched import InvalidRequestError
from nnsched._arrays import datatypes
from nnsched._serve.inference import exchange, turns
from nnsched._serve.inference.exchange import MOST_ENVELOPE, Answer, Inference, Parameters, RefusedError, Status
from nnsched._serve.inference.service import Service
from nnsched._serve.inference.stock import Claim
from nnsched._serve.inference.transfers import SMALL, Parts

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
# Protobuf's wire types. Strings and messages have a length.
_VARINT, _HAS_LENGTH, _GROUPS, _FIXED_SIZES = 0, 2, (3, 4), {1: 8, 5: 4}
_Path = tuple[int, ...]
_MOST_TYPED = 1 << 24  # bytes, which may take eight times as many once they are parsed
_MOST_FIELDS, _ELEMENTS_A_PIECE = 1 << 13, 1 << 13


def parsed(data: bytes | memoryview, kind: Any) -> Any:
    """One that is no inference."""
    if len(data) > MOST_ENVELOPE:
        raise exchange.envelope_too_large()
    try:
        return kind.FromString(bytes(data))
    except DecodeError:
        raise _not_a(kind) from None


async def request_in(data: bytes | memoryview) -> tuple[Any, Parts]:
    """With its raw contents, which in a large one are views of `data`."""
    if len(data) > SMALL:
        await turns.for_long_work()
    if len(data) <= MOST_ENVELOPE:
        request = parsed(data, pb.ModelInferRequest)
        return request, request.raw_input_contents
    try:
        rest, raw = _split(memoryview(data))
        return pb.ModelInferRequest.FromString(rest), raw
    except (DecodeError, IndexError):
        raise _not_a(pb.ModelInferRequest) from None


def _not_a(kind: Any) -> InvalidRequestError:
    return InvalidRequestError(f"the message is no {kind.DESCRIPTOR.name}")


def _split(data: memoryview) -> tuple[bytes, list[memoryview]]:
    """Two bytes can stand for a whole message, so what is left to parse is first seen to be mostly tensors."""
    rest, raw, taken, typed = [], [], 0, 0
    for count, (path, start, content) in enumerate(_fields(data, 0, len(data), ())):
        if path == (_RAW_CONTENTS,):
            rest.append(data[taken:start])
            raw.append(data[content])
            taken = content.stop
        elif path == (_INPUTS, _TYPED_CONTENTS):
            typed += content.stop - content.start
        if count > _MOST_FIELDS:
            raise exchange.envelope_too_large()
    if len(data) - sum(map(len, raw)) - typed > MOST_ENVELOPE:
        raise exchange.envelope_too_large()
    if typed > _MOST_TYPED:
        message = f"the inputs' contents have over {_MOST_TYPED} bytes; send them as raw_input_contents"
        raise RefusedError(Status.RESOURCE_EXHAUSTED, message)
    return b"".join([*rest, data[taken:]]), raw


def _fields(data: memoryview, at: int, end: int, parent: _Path) -> Iterator[tuple[_Path, int, slice]]:
    """Each field of a request, and each field of its inputs: its path, where it starts, and where its content is.

    A field that has no length is given the number 0, as the parser would not take it for one that we look for.
    """
    while at < end:
        start = at
        tag, at = _varint(data, at)
        number, wire_type = tag >> 3, tag & 7
        path = (*parent, number if wire_type == _HAS_LENGTH else 0)
        size = _FIXED_SIZES.get(wire_type, 0)
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type == _HAS_LENGTH:
            size, at = _varint(data, at)
        if wire_type in _GROUPS or at + size > end:  # the protocol has no groups
            raise DecodeError
        yield path, start, slice(at, at + size)
        if path == (_INPUTS,):
            yield from _fields(data, at, at + size, path)
        at += size


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 127) << 7 * place
        if data[at + place] < 128:
            return value, at + place + 1
    raise DecodeError


async def inference_of(request: Any, contents: Parts, service: Service, body: Claim, *, deadline: float) -> Inference:
    now = time.monotonic()
    exchange.check_tensors(request.inputs, request.outputs)
    await service.make_room_for_shared((_parameters(each) for each in request.inputs if each.parameters), body)
    inputs, raw = {}, iter(contents)
    for each in request.inputs:
        subject, shape = f"input {each.name!r}", list(each.shape)
        if "shared_memory_region" in each.parameters:
            inputs[each.name] = service.shared_input(_parameters(each), each.datatype, shape, subject)
            continue
        data = None if each.HasField("contents") else next(raw, None)
        if data is not None:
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
        deadline=deadline,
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


def written(response: Any, request: Inference, answer: Answer) -> Parts:
    """`response` once it has the answer, in parts, which are not joined since that would copy its tensors."""
    response.model_name, response.model_version, response.id = request.model, answer.version, request.id
    for name, value in answer.timing.items():
        response.parameters[name].int64_param = value
    raw: list[bytes | memoryview] = []
    for output in answer.outputs:
        response.outputs.add(name=output.name, datatype=output.datatype, shape=output.array.shape)
        contents = [] if output.is_in_shared_memory else [output.raw()]
        raw += as_field(pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, contents)
    return [response.SerializeToString(), *raw]


def as_field(number: int, parts: Parts) -> Parts:
    head, size = bytearray([number << 3 | _HAS_LENGTH]), sum(map(len, parts))
    while size >= 128:
        head.append(size & 127 | 128)
        size >>= 7
    return [bytes([*head, size]), *parts]
