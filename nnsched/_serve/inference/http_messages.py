"""HTTP's bodies, to inferences and from their answers: JSON, and the binary tensors that may follow it."""

import codecs
import math
import time
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from nnsched import InvalidRequestError
from nnsched._arrays import datatypes
from nnsched._serve.inference import exchange, json_envelope, json_tensors, turns
from nnsched._serve.inference.exchange import MOST_ENVELOPE, Answer, Inference, parameter
from nnsched._serve.inference.served import Served
from nnsched._serve.inference.service import Service
from nnsched._serve.inference.stock import Claim
from nnsched._serve.inference.transfers import SMALL

JSON_LENGTH = "Inference-Header-Content-Length"
_TEXT_FOR_A_BYTE = 6  # about, of a tensor that is answered as JSON
Shape = TypeVar("Shape")


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any] | None = None
    data: msgspec.Raw = msgspec.Raw()


class _Wanted(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Wanted] | None = None
    parameters: dict[str, Any] | None = None
    id: str | None = None


def decoded(body: memoryview, shape: type[Shape]) -> Shape:
    if len(body) > MOST_ENVELOPE:
        raise exchange.envelope_too_large()
    try:
        return msgspec.json.decode(body[3:] if bytes(body[:3]) == codecs.BOM_UTF8 else body or b"{}", type=shape)
    except RecursionError:
        raise InvalidRequestError("the JSON is nested too deeply") from None
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"the JSON is not as the protocol has it: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequestError(f"{error}; NaN and Infinity are no JSON, and need binary data") from None


async def read_inference(request: web.Request, body: memoryview, service: Service, claim: Claim) -> Inference:
    """Its time counts from now, as over gRPC, since its upload is no wait in a queue."""
    model, version, now = request.match_info["model"], request.match_info.get("version", ""), time.monotonic()
    length = request.headers.get(JSON_LENGTH, str(len(body))).strip()
    if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
        raise InvalidRequestError(f"{JSON_LENGTH} is {length!r:.100}, and the body has {len(body)} bytes")
    if body and not int(length):
        inputs = _only_input(body, await service.repository.checked(model, version))
        return Inference(model, version, "", {"binary_data_output": True}, inputs, {}, now)
    given, binary = await _request_in(body[: int(length)]), body[int(length) :]
    exchange.check_tensors(given.inputs, given.outputs or ())
    await service.make_room_for_shared((each.parameters for each in given.inputs if each.parameters), claim)
    inputs = {}
    for each in given.inputs:
        subject, parameters = f"input {each.name!r}", each.parameters or {}
        if "shared_memory_region" in parameters:
            inputs[each.name] = service.shared_input(parameters, each.datatype, each.shape, subject)
        elif "binary_data_size" in parameters:
            size = parameter(parameters, "binary_data_size", 0)
            inputs[each.name] = datatypes.from_raw(binary[:size], each.datatype, each.shape, subject)
            binary = binary[size:]
        elif each.data:
            inputs[each.name] = await json_tensors.read(each.data, each.datatype, each.shape, subject)
        else:
            raise InvalidRequestError(f"{subject} has no data")
    if binary:
        raise InvalidRequestError(f"{len(binary)} bytes of the body belong to no input")
    outputs = {each.name: each.parameters or {} for each in given.outputs or ()}
    inference = Inference(model, version, given.id or "", given.parameters or {}, inputs, outputs, now)
    wanted = outputs or {"": {}}  # with none named, the request's own parameter decides for all
    if not all(_is_binary(inference, name) or "shared_memory_region" in its for name, its in wanted.items()):
        inference.answer_expansion = _TEXT_FOR_A_BYTE
    return inference


async def _request_in(text: memoryview) -> _Request:
    if len(text) > SMALL:
        await turns.for_long_work()
    if len(text) <= MOST_ENVELOPE:
        return decoded(text, _Request)
    envelope, arrays = await json_envelope.split(text)
    request = decoded(memoryview(envelope), _Request)
    for each in request.inputs:
        if bytes(each.data).startswith(b"["):
            each.data = arrays[int(bytes(each.data)[1:-1])]
    return request


def _is_binary(request: Inference, output: str) -> bool:
    return bool(
        request.outputs.get(output, {}).get("binary_data", request.parameters.get("binary_data_output") is True)
    )


def _only_input(body: memoryview, served: Served) -> dict[str, Any]:
    """A body with no JSON is one row of a model's one input."""
    name, port = next(iter(served.inputs.items()), ("", None))
    if len(served.inputs) > 1 or port is None or port.shape is None:
        raise InvalidRequestError(f"{served.name} does not have one input of known rank, so a request needs its JSON")
    shape = [1, *port.shape[1:]] if served.config.max_batch_size > 0 else list(port.shape)
    if port.datatype == "BYTES":
        return {name: datatypes.shaped(datatypes.from_strings([body], name), [abs(size) for size in shape], name)}
    if -1 in shape:
        width = datatypes.dtype_for(port.datatype, name).itemsize * abs(math.prod(shape))
        shape[shape.index(-1)] = len(body) // max(1, width)
    return {name: datatypes.from_raw(body, port.datatype, shape, f"input {name!r}")}


async def written(request: Inference, answer: Answer) -> tuple[list[bytes | memoryview], dict[str, str]]:
    """The parts of its body, which are not joined since that would copy them, and its headers."""
    fields = {"model_name": request.model, "model_version": answer.version, "id": request.id}
    head = [msgspec.json.encode(fields | {"parameters": answer.timing})[:-1], b',"outputs":[']
    binary: list[bytes | memoryview] = []
    for number, output in enumerate(answer.outputs):
        entry: dict[str, Any] = {"name": output.name, "datatype": output.datatype, "shape": output.array.shape}
        data = []
        if output.is_in_shared_memory:
            entry["parameters"] = request.outputs[output.name]
        elif _is_binary(request, output.name):
            binary.append(output.raw())
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            data = [b',"data":', *await json_tensors.write(output.array)]
        head += [b"," if number else b"", msgspec.json.encode(entry)[:-1], *data, b"}"]
    head.append(b"]}")
    headers = {
        "Content-Type": "application/octet-stream" if binary else "application/json",
        "Server-Timing": ", ".join(f"{name[:-3]};dur={each / 1000}" for name, each in answer.timing.items()),
    }
    if binary:
        headers[JSON_LENGTH] = str(sum(map(len, head)))
    return [*head, *binary], headers
