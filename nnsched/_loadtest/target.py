"""Sends a scenario's streams to a server of the Open Inference Protocol, over HTTP."""

import asyncio
import contextlib
import functools
import io
import math
import os
import time
import urllib.parse
from collections.abc import AsyncIterator
from pathlib import Path, PurePosixPath
from typing import Any

import aiohttp
import msgspec
import numpy as np

from nnsched import InvalidRequestError
from nnsched._arrays import datatypes
from nnsched._errors import describe
from nnsched._graph import ValueInfo
from nnsched._loadtest import traffic, workload
from nnsched._loadtest.progress import Progress
from nnsched._loadtest.scenario import Scenario, Stream, beside, blaming
from nnsched._loadtest.traffic import Miss, Values
from nnsched._loadtest.workload import Inputs, Workload

_PRIORITIES = {"high": 1, "medium": 2, "low": 3}
_MISSES = {429: "refused", 503: "refused", 504: "timed out"}
_SECONDS_TO_PREPARE = 60


class _Tensor(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]


class _Metadata(msgspec.Struct):
    inputs: list[_Tensor] = []
    extensions: list[str] = []


class _Request:
    """One stream's. Only its timeout and its sizes change."""

    def __init__(self, url: str, work: Workload, expected: list[_Tensor], *, is_binary: bool) -> None:
        self.url, self.stream, self._expected, self._is_binary = url, work.stream, expected, is_binary
        self._requests = work.requests()
        self._fixed = None if work.shapes else self._encode(work.inputs)  # with no range of sizes, all are the same

    def _encode(self, inputs: Inputs) -> tuple[msgspec.Raw, bytes]:
        described, raw = [], []
        for each in self._expected:
            array = np.asarray(inputs[each.name], _info(each).dtype)
            entry: dict[str, Any] = {"name": each.name, "datatype": each.datatype, "shape": array.shape}
            described.append(entry)
            if self._is_binary:
                raw.append(datatypes.to_raw(array))
                entry["parameters"] = {"binary_data_size": len(raw[-1])}
            else:
                entry["data"] = array.ravel().tolist()
        return msgspec.Raw(msgspec.json.encode(described)), b"".join(raw)

    async def send(self, session: aiohttp.ClientSession, seconds: float) -> tuple[int, bytes]:
        inputs, raw = self._fixed or self._encode(next(self._requests))
        parameters: dict[str, Any] = {"priority": _PRIORITIES[self.stream.priority]}
        if seconds < math.inf:  # Triton knows only the first, and nnsched stops a running request only for the second
            parameters["timeout"] = parameters["deadline_us"] = max(1, round(seconds * 1e6))
        if self._is_binary:
            parameters["binary_data_output"] = True
        head = msgspec.json.encode({"parameters": parameters, "inputs": inputs})
        headers = {"Inference-Header-Content-Length": str(len(head))} if self._is_binary else {}
        headers["Content-Type"] = "application/octet-stream" if self._is_binary else "application/json"
        async with session.post(self.url, data=io.BytesIO(head + raw), headers=headers) as response:
            return response.status, await response.read()


@contextlib.asynccontextmanager
async def sending(url: str, scenario: Scenario, path: Path, progress: Progress) -> AsyncIterator["TargetService"]:
    token, no_limit = os.environ.get("NNSCHED_TOKEN", "").strip(), aiohttp.ClientTimeout()
    headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=no_limit) as session:
        service = TargetService(url, session, scenario, progress)
        for stream in scenario.streams:
            with blaming(stream):
                await service.add(stream, path)
        yield service


class TargetService:
    def __init__(self, url: str, session: aiohttp.ClientSession, scenario: Scenario, progress: Progress) -> None:
        self.name, self._session, self._scenario, self._progress = url, session, scenario, progress
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v2") + "/v2"
        self.workloads: dict[str, Workload] = {}
        self._serves: dict[str, traffic.Serve] = {}

    async def add(self, stream: Stream, path: Path) -> None:
        if stream.feed or stream.state is not None or stream.turns:
            raise InvalidRequestError("--target sends the same request each time, so it takes no feed, state or turns")
        is_binary = "binary_tensor_data" in (await _metadata(self._session, self._url)).extensions
        model = f"{self._url}/models/{urllib.parse.quote(_model_name(stream.model, path), safe='')}"
        expected = (await _metadata(self._session, model)).inputs
        infos = {each.name: _info(each) for each in expected}
        work = self.workloads[stream.name] = workload.make(stream, infos, path=path, seed=self._scenario.seed, fed={})
        request = _Request(f"{model}/infer", work, expected, is_binary=is_binary)
        serve = self._serves[stream.name] = functools.partial(_send, self._session, request)
        for _ in range(self._scenario.warmup):
            try:
                await serve(time.monotonic() + _SECONDS_TO_PREPARE, {})
            except Miss as miss:
                if miss.error:
                    raise InvalidRequestError(miss.error) from None

    async def play(self, run: traffic.Run, offsets: traffic.Offsets) -> None:
        player = traffic.Player(run, self._scenario.streams, self._serves)
        await player.play(offsets, lambda: self._progress.playing(run))


async def _metadata(session: aiohttp.ClientSession, url: str) -> _Metadata:
    try:
        async with asyncio.timeout(_SECONDS_TO_PREPARE), session.get(url) as response:
            if response.status != 200:
                raise InvalidRequestError(f"{url} answers {response.status}: {await response.read()!r:.300}")
            return msgspec.json.decode(await response.read(), type=_Metadata)
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        raise InvalidRequestError(f"{url} does not answer as the protocol has it: {describe(error)}") from None


async def _send(session: aiohttp.ClientSession, request: _Request, deadline: float, fed: Values) -> Values:
    try:
        async with asyncio.timeout(deadline - time.monotonic() if deadline < math.inf else None):
            status, body = await request.send(session, deadline - time.monotonic())
    except TimeoutError:
        raise Miss("timed out") from None
    except aiohttp.ClientError as error:
        raise Miss("failed", error=describe(error)) from None
    if status in _MISSES:
        raise Miss(_MISSES[status])
    if status != 200:
        raise Miss("failed", error=f"{status}: {body[:300].decode(errors='replace')}")
    return {}


def _model_name(model: str, scenario: Path) -> str:
    """A name as it is; or that which a server gives this file, alone or in a repository."""
    path = PurePosixPath(model)
    if path.suffix.lower() not in (".onnx", ".ort", ".tflite") and not os.path.isfile(beside(scenario, model)):
        return model
    return path.parts[-3] if len(path.parts) > 2 and path.parts[-2].isdecimal() else path.stem


def _info(tensor: _Tensor) -> ValueInfo:
    dtype = datatypes.dtype_for(tensor.datatype, f"input {tensor.name!r}")
    return ValueInfo(tensor.name, dtype, tuple(None if size < 0 else size for size in tensor.shape))
