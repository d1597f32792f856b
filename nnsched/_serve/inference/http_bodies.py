"""The bodies of HTTP requests and responses: compression, JSON, and the binary tensors that may follow it."""

import asyncio
import codecs
import contextlib
import math
import zlib
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from nnsched import InvalidRequestError
from nnsched._arrays import datatypes
from nnsched._loop import in_thread
from nnsched._serve.inference import json_tensors
from nnsched._serve.inference.exchange import Answer, Inference, RefusedError, Status, parameter
from nnsched._serve.inference.service import MOST_TENSORS, Service

JSON_LENGTH = "Inference-Header-Content-Length"
_WINDOWS = {"gzip": 31, "deflate": 15}
_FULL_BODIES_AT_ONCE, _SECONDS_TO_SEND = 16, 60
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


class Bodies:
    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0

    @contextlib.asynccontextmanager
    async def of(self, request: web.Request) -> AsyncIterator[memoryview]:
        """Unpacked. It counts towards the bytes of all bodies for as long as this lasts."""
        coding, body, held = request.headers.get("Content-Encoding", "identity").strip().lower(), bytearray(), 0
        if coding not in (*_WINDOWS, "identity"):
            raise InvalidRequestError(f"Content-Encoding is {coding!r}; expected gzip or deflate")
        self._check(request.content_length or 0)
        unpacker = zlib.decompressobj(_WINDOWS[coding]) if coding in _WINDOWS else None
        try:
            try:
                async with asyncio.timeout(_SECONDS_TO_SEND):
                    async for chunk in request.content.iter_any():
                        if unpacker:
                            chunk = await in_thread(unpacker.decompress, chunk, self._limit - held + 1)
                        body += chunk
                        self._held, held = self._held + len(chunk), held + len(chunk)
                        self._check(held)
                        if unpacker and unpacker.unused_data:
                            raise zlib.error("more follows its end")
                if unpacker and not unpacker.eof:
                    raise zlib.error("it ends too soon")
            except zlib.error as error:
                raise InvalidRequestError(f"the body is not {coding}: {error}") from None
            except TimeoutError:
                raise InvalidRequestError(f"the body has not come in {_SECONDS_TO_SEND} s") from None
            yield memoryview(body)
        finally:
            self._held -= held

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise RefusedError(Status.RESOURCE_EXHAUSTED, f"the body has over {self._limit} bytes, which is the limit")
        if self._held > _FULL_BODIES_AT_ONCE * self._limit:
            raise RefusedError(Status.UNAVAILABLE, "the server holds too many large bodies")


def decoded(body: memoryview, shape: type[Shape]) -> Shape:
    try:
        return msgspec.json.decode(body[3:] if bytes(body[:3]) == codecs.BOM_UTF8 else body or b"{}", type=shape)
    except RecursionError:
        raise InvalidRequestError("the JSON is nested too deeply") from None
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"the JSON is not as the protocol has it: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequestError(f"{error}; NaN and Infinity are no JSON, and need binary data") from None


async def read_inference(request: web.Request, body: memoryview, service: Service, received: float) -> Inference:
    model, version = request.match_info["model"], request.match_info.get("version", "")
    length = request.headers.get(JSON_LENGTH, str(len(body))).strip()
    if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
        raise InvalidRequestError(f"{JSON_LENGTH} is {length!r:.100}, and the body has {len(body)} bytes")
    if body and not int(length):
        return Inference(
            model, version, "", {"binary_data_output": True}, _only_input(body, service, model, version), {}, received
        )
    given, binary = decoded(body[: int(length)], _Request), body[int(length) :]
    if max(len(given.inputs), len(given.outputs or ())) > MOST_TENSORS:
        raise InvalidRequestError(f"a request has at most {MOST_TENSORS} inputs, and as many outputs")
    inputs = {}
    for each in given.inputs:
        subject, parameters = f"input {each.name!r}", each.parameters or {}
        if each.name in inputs:
            raise InvalidRequestError(f"{subject} is given twice")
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
    return Inference(model, version, given.id or "", given.parameters or {}, inputs, outputs, received)


def _only_input(body: memoryview, service: Service, model: str, version: str) -> dict[str, Any]:
    """A body with no JSON is one row of a model's one input."""
    served = service.repository.served(model, version)
    (name, port), *others = served.inputs.items() or [("", None)]
    if others or port is None or port.shape is None:
        raise InvalidRequestError(f"{model} does not have one input of known rank, so a request needs its JSON")
    shape = [1, *port.shape[1:]] if served.config.max_batch_size > 0 else list(port.shape)
    if port.datatype == "BYTES":
        return {name: datatypes.shaped(datatypes.from_strings([body], name), [abs(size) for size in shape], name)}
    if -1 in shape:
        width = datatypes.dtype_for(port.datatype, name).itemsize * abs(math.prod(shape))
        shape[shape.index(-1)] = len(body) // max(1, width)
    return {name: datatypes.from_raw(body, port.datatype, shape, f"input {name!r}")}


async def response_to(request: Inference, answer: Answer, headers: Mapping[str, str]) -> web.Response:
    described, binary = [], []
    all_binary = request.parameters.get("binary_data_output") is True
    for output in answer.outputs:
        entry: dict[str, Any] = {"name": output.name, "datatype": output.datatype, "shape": output.array.shape}
        described.append(entry)
        if output.is_in_shared_memory:
            continue
        if request.outputs.get(output.name, {}).get("binary_data", all_binary):
            binary.append(datatypes.to_raw(output.array))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            entry["data"] = await json_tensors.write(output.array)
    fields = {"model_name": request.model, "model_version": answer.version, "id": request.id}
    head = msgspec.json.encode(fields | {"parameters": answer.timing, "outputs": described})
    body, own = b"".join([head, *binary]), {JSON_LENGTH: str(len(head))} if binary else {}
    own["Server-Timing"] = ", ".join(f"{name[:-3]};dur={each / 1000}" for name, each in answer.timing.items())
    # Many clients offer several codings unasked, and on a local network packing takes longer than it saves.
    if (coding := headers.get("Accept-Encoding", "").strip().lower()) in _WINDOWS:
        body, own["Content-Encoding"] = await in_thread(zlib.compress, body, 1, _WINDOWS[coding]), coding
    kind = "application/octet-stream" if binary else "application/json"
    return web.Response(body=body, headers=own, content_type=kind)
