"""The protocol's calls, apart from how they travel. Answers that have no tensors are Triton's own messages."""

import asyncio
import collections
import hmac
import importlib.metadata
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray
from prometheus_client.core import Metric
from tritonclient.grpc import service_pb2 as pb

from nnsched import Error, InvalidRequestError
from nnsched._arrays import datatypes
from nnsched._loop import in_thread
from nnsched._serve.front import FrontOptions
from nnsched._serve.inference import statistics
from nnsched._serve.inference.exchange import Answer, Inference, Parameters, RefusedError, Status, parameter, status_of
from nnsched._serve.inference.repository import Repository
from nnsched._serve.inference.sequences import Sequences
from nnsched._serve.inference.served import Served
from nnsched._serve.inference.shared_memory import SharedMemory

MOST_CONNECTIONS, MOST_TENSORS = 1024, 1024
_EXTENSIONS = (
    *("binary_tensor_data", "classification", "model_configuration", "model_repository", "schedule_policy"),
    *("sequence", "statistics"),
)
_LONGEST_LABEL = 1024


class Service:
    def __init__(self, repository: Repository, options: FrontOptions) -> None:
        self.repository, self.options, self.sequences = repository, options, Sequences()
        self.shared_memory = SharedMemory(is_on=options.shared_memory, most_bytes=options.body_limit)
        self._counts: collections.defaultdict[tuple[str, str], statistics.Counts]
        self._counts = collections.defaultdict(statistics.Counts)

    def check_token(self, authorization: str) -> None:
        if (token := self.options.token) is not None:
            scheme, _, given = authorization.partition(" ")
            is_right = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise RefusedError(Status.UNAUTHENTICATED, "this server needs `Authorization: Bearer TOKEN`")

    def server_metadata(self) -> Any:
        extensions = (*_EXTENSIONS, "system_shared_memory") if self.shared_memory.is_on else _EXTENSIONS
        return pb.ServerMetadataResponse(
            name="nnsched", version=importlib.metadata.version("nnsched"), extensions=extensions
        )

    def model_metadata(self, name: str, version: str) -> Any:
        served = self.repository.served(name, version)
        inputs, outputs = (
            [
                {"name": name, "datatype": port.datatype, "shape": [-1] if port.shape is None else port.shape}
                for name, port in ports.items()
            ]
            for ports in (served.inputs, served.outputs)
        )
        versions, platform = list(self.repository.entries[name].versions), served.config.platform
        return pb.ModelMetadataResponse(name=name, versions=versions, platform=platform, inputs=inputs, outputs=outputs)

    def model_statistics(self, name: str, version: str) -> Any:
        if name:
            self.repository.served(name, version)
        chosen = [key for key in self._loaded() if name in ("", key[0]) and version in ("", key[1])]
        listed = [{"name": key[0], "version": key[1], **self._counts[key].as_tritons()} for key in chosen]
        return pb.ModelStatisticsResponse(model_stats=listed)

    def collect(self) -> Iterator[Metric]:
        counts = {key: self._counts[key] for key in (*self._loaded(), *self._counts)}
        return statistics.metrics(counts, sequences=len(self.sequences))

    async def index(self, *, only_ready: bool) -> Any:
        models = [{"name": name, "version": version, "state": "READY"} for name, version in self._loaded()]
        for name in () if only_ready else await in_thread(self.repository.names):
            if (entry := self.repository.entries.get(name)) is None:
                models.append({"name": name, "state": "UNAVAILABLE", "reason": "not loaded"})
            elif not entry.versions:
                models.append({"name": name, "state": entry.state, "reason": entry.reason})
        return pb.RepositoryIndexResponse(models=sorted(models, key=lambda each: each["name"]))

    async def load(self, name: str, parameters: Collection[str]) -> None:
        if any(each == "config" or each.startswith("file:") for each in parameters):
            raise InvalidRequestError("this server takes no model or config from a client; put them in its folder")
        await self.repository.load(name)

    async def unload(self, name: str) -> None:
        await self.repository.unload(name)
        self.sequences.forget(name)

    def shared_input(self, parameters: Parameters, datatype: str, shape: Sequence[int], subject: str) -> NDArray[Any]:
        return datatypes.from_raw(self.shared_memory.read(parameters), datatype, shape, subject)

    async def infer(self, request: Inference) -> Answer:
        """It submits before it first awaits, so a stream's requests keep their order. Errors have their status."""
        served = self.sequences.served_for(request) or self.repository.served(request.model, request.version)
        counts = self._counts[served.name, served.version]
        counts.pending += 1
        try:
            return await self._infer(request, served, counts)
        except Error as error:
            status = status_of(error, request.deadline)
            counts.fail(error, status, time.monotonic() - request.received)
            raise RefusedError(status, str(error)) from None
        except asyncio.CancelledError as error:
            counts.fail(error, None, time.monotonic() - request.received)
            raise
        finally:
            counts.pending -= 1

    async def _infer(self, request: Inference, served: Served, counts: statistics.Counts) -> Answer:
        priority, request.deadline = served.terms(request)
        wanted = served.wanted(request)
        classes = {name: parameter(parameters, "classification", 0) for name, parameters in wanted.items()}
        with self.sequences.state_for(request, served) as state:
            inputs, rows = served.inputs_for(request)
            label = request.id[:_LONGEST_LABEL] or None
            timeout = max(0.0, request.deadline - time.monotonic())  # so that a miss says whether a retry could help
            result = await served.model.submit(inputs, priority=priority, timeout=timeout, label=label, state=state)
        outputs = [served.output(name, result[name], classes[name]) for name in wanted]
        for output in outputs:
            if "shared_memory_region" in (parameters := wanted[output.name]):
                self.shared_memory.write(parameters, datatypes.to_raw(output.array))
                output.is_in_shared_memory = True
        timing, seconds = result.timing, time.monotonic() - request.received
        counts.succeed(timing, rows, seconds)
        spans = {"total": seconds, "queued": timing.total - timing.on_device, "on_device": timing.on_device}
        return Answer(served.version, outputs, {f"{name}_us": round(each * 1e6) for name, each in spans.items()})

    def _loaded(self) -> list[tuple[str, str]]:
        return [(name, version) for name, entry in self.repository.entries.items() for version in entry.versions]
